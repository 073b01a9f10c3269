"""Autocast is ambient state, so a graph spells out what it did to each call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

Settings = tuple[tuple[str, torch.dtype], ...]  # (device type, dtype) wherever it is on
_DEVICE_TYPES = ("cpu", "cuda")


def settings() -> Settings:
    return tuple(
        [(d, torch.get_autocast_dtype(d)) for d in _DEVICE_TYPES if torch.is_autocast_enabled(d)]
    )


@contextlib.contextmanager
def switched(these: Settings, *, on: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device_type, dtype in these:
            stack.enter_context(torch.autocast(device_type, dtype, enabled=on))
        yield


class Autocast:
    """An opaque call, with the autocast settings that it was made under."""

    def __init__(self, function: Callable[..., Any] | str, these: Settings) -> None:
        self.function, self.settings = function, these
        self.__name__ = f"autocast_{getattr(function, '__name__', function)}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with switched(self.settings, on=True):
            if isinstance(self.function, str):
                return getattr(args[0], self.function)(*args[1:], **kwargs)
            return self.function(*args, **kwargs)
