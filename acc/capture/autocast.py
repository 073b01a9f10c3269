"""Autocast is ambient state, so a graph spells out what it did to each call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from acc import structure
from acc.registry import Op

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


def is_eligible(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


def explicit_cast(op: Op, kwargs: dict[str, Any]) -> tuple[bool, torch.dtype | None]:
    """(whether casts can stand for autocast on this call, the dtype to cast to if any).

    Which ops are cast differs by device and release, so this tries it rather than look it up.
    """
    expected = structure.tensors_in(op.run(**kwargs))
    for dtype in (None, *{tensor.dtype for tensor in expected if is_eligible(tensor)}):
        cast = _cast(kwargs, dtype) if dtype else kwargs
        with switched(settings(), on=False), contextlib.suppress(RuntimeError):
            if all(map(_identical, structure.tensors_in(op.run(**cast)), expected)):
                return True, dtype
    return False, None


def _cast(operands: Any, dtype: torch.dtype) -> Any:
    return structure.map_leaves(operands, lambda x: x.to(dtype) if is_eligible(x) else x)


def _identical(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and (a.is_meta or torch.allclose(a, b, 0, 0, equal_nan=True))
