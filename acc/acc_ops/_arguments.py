"""Argument forms that several op families share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

Ints = tuple[int, ...]
Dims = int | Ints | None


def per_axis(value: Any, axes: int) -> tuple[Any, ...]:
    """`3`, `(3,)` or `(3, 3)` as one value per spatial axis."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * axes if len(values) == 1 else values


def variadic(given: tuple[Any, ...], *by_keyword: Any) -> tuple[Any, ...]:
    """The sizes of `f(2, 3)`, `f((2, 3))` or `f(size=(2, 3))`."""
    given = given or tuple(value for value in by_keyword if value is not None)
    if len(given) == 1 and isinstance(given[0], tuple | list):
        given = tuple(given[0])
    return tuple(map(number, given))


def number(value: Any) -> Any:
    """Torch takes a one-element tensor wherever it takes a number."""
    return value.item() if isinstance(value, Tensor) else value


def axis(dim: int, rank: int) -> int:
    """`dim` counted from the front. As in torch, a 0-dim tensor has the dims 0 and -1."""
    extent = max(rank, 1)
    if not -extent <= dim < extent:
        raise IndexError(f"Dimension out of range (expected -{extent} to {extent - 1}, got {dim})")
    return int(dim) % extent


def is_basic_index(entry: Any) -> bool:
    """Whether this entry of an index tuple gives a view, not a copy."""
    if isinstance(entry, bool):
        return False
    return entry is None or entry is Ellipsis or isinstance(entry, int | slice)


def placement(options: dict[str, Any], dtype: torch.dtype | None = None) -> dict[str, Any] | None:
    """The dtype and device among a factory's options, or None if it asks for anything unusual."""
    usual = (None, False, torch.strided, torch.preserve_format)
    ignored = ("dtype", "device", "requires_grad")
    if any(value not in usual for name, value in options.items() if name not in ignored):
        return None
    return {"dtype": options.get("dtype") or dtype, "device": options.get("device")}
