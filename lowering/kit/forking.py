"""What a forked child must not inherit: held locks, and the belief that it has torch's threads."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator

import torch

_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
is_child = False


class Lock:
    """Re-entrant, and free in a child, where the thread that held it does not exist."""

    def __init__(self) -> None:
        self.inner = threading.RLock()
        _locks.add(self)

    @contextlib.contextmanager
    def held(self, *, wait: bool = True) -> Iterator[bool]:
        """Yields whether it was to be had."""
        inner = self.inner
        acquired = inner.acquire(wait)
        try:
            yield acquired
        finally:
            if acquired:
                inner.release()


@contextlib.contextmanager
def threads_that_exist() -> Iterator[None]:
    """In a child, a parallel op of torch's would wait for ever for its parent's pool."""
    threads = torch.get_num_threads()
    if not is_child or threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _after_fork() -> None:
    global is_child
    is_child = True
    for lock in _locks:
        lock.inner = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
