"""Keeping a model's eager calls apart from the runs of it that a build makes, and then undoes.

Such a run puts back all that the model can reach. An eager call beside it could lose what it had
just set up, or rely on what the run had, such as the hooks that collect hidden states.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

PATIENCE = 2.0  # seconds. A thread that stands still so long may be waiting for the one that waits
_POLL = 0.002


class Turns:
    """It has no lock, so a fork leaves none held. `Site` lets one thread build at a time."""

    def __init__(self) -> None:
        self._callers: set[int] = set()
        self._builder: int | None = None

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """For the model's own Python, in a call."""
        if (me := threading.get_ident()) in self._callers:
            yield
            return
        try:
            self._callers.add(me)
            while (builder := self._builder) is not None and builder != me:
                self._callers.discard(me)
                has_ended = _outwait(builder, lambda thread: self._builder == thread)
                self._callers.add(me)
                if not has_ended:
                    break
            yield
        finally:
            self._callers.discard(me)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """For a run that will be undone."""
        try:
            self._builder = me = threading.get_ident()
            for caller in self._callers - {me}:
                _outwait(caller, self._callers.__contains__)
            yield
        finally:
            self._builder = None


def _outwait(thread: int, is_busy: Callable[[int], bool]) -> bool:
    """False if the thread is gone or stands still, as when `forward` joins a thread of its own."""
    last: Any = None
    while is_busy(thread):
        if (frame := sys._current_frames().get(thread)) is None:
            return not is_busy(thread)
        if (place := (frame, frame.f_lasti)) != last:
            last, since = place, time.monotonic()
        elif time.monotonic() - since > PATIENCE:
            return False
        time.sleep(_POLL)
    return True
