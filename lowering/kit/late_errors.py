"""Errors of a call that returned before its device had run it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from acc.errors import RunError

must_wait = ContextVar("must_wait", default=False)


class LateError(RunError):
    """An earlier call failed, so running this one in PyTorch instead would hide that."""


@contextlib.contextmanager
def raised_at_once() -> Iterator[None]:
    """Meanwhile, a program waits for its device, and raises its own errors."""
    token = must_wait.set(True)
    try:
        yield
    finally:
        must_wait.reset(token)
