"""The process's pool of arenas. A call borrows one, since fresh pages cost more than a small model.

The pool is a list, changed only by single operations, so a fork can leave no lock held.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref

from acc.errors import RunError
from acc.torch_private.addresses import address_of
from lowering.backends.cpu.runtime.blocks import allocate

_SPARE_BYTES = 32 << 20  # not worth giving back: in one arena, or in all the idle ones but one
# A larger arena goes when this many calls, or these seconds, have passed with no call that needed
# a quarter of it.
_MAX_CALLS = 256
_MAX_SECONDS = 10


class Arena:
    def __init__(self, length: int) -> None:
        try:
            self._block = allocate(length)
        except (MemoryError, RuntimeError) as error:
            raise too_large(f"{length:,} bytes") from error
        self.length, self.address = length, address_of(self._block)
        self.calls_unneeded = self.seconds_unneeded = 0
        if length > _SPARE_BYTES:
            watcher = threading.Thread(
                target=_expire, args=[weakref.ref(self)], name="acc arena", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # Python is exiting, or has no threads left
                watcher.start()


_idle: list[Arena] = []  # the last was used last, and may still be in cache

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def borrow(length: int) -> Arena:
    """One that is not given back is simply freed."""
    try:
        arena = _idle.pop()
    except IndexError:
        return Arena(length)
    if arena.length > _SPARE_BYTES:
        if 4 * length >= arena.length:
            arena.calls_unneeded = arena.seconds_unneeded = 0
        else:
            arena.calls_unneeded += 1
    if length <= arena.length and arena.calls_unneeded < _MAX_CALLS:
        return arena
    del arena  # before its successor is made
    return Arena(length)


def give_back(arena: Arena) -> None:
    _idle.append(arena)
    while len(_idle) > 1 and sum(each.length for each in _idle[:-1]) > _SPARE_BYTES:
        del _idle[:1]


def too_large(amount: str) -> RunError:
    return RunError(
        f"the intermediate results of this call need {amount}, which is more memory than there is",
        hint="call it on smaller inputs, or fewer of them at a time",
    )


def _expire(reference: weakref.ref[Arena]) -> None:
    while (arena := reference()) is not None:
        arena.seconds_unneeded += 1
        if arena.seconds_unneeded > _MAX_SECONDS:
            with contextlib.suppress(ValueError):  # a call has it
                _idle.remove(arena)
        del arena
        time.sleep(1)
