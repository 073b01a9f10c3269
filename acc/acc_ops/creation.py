"""Ops that make a tensor from numbers. `empty` gives zeros, so that runs are repeatable."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from acc.acc_ops._arguments import Ints, number, placement, variadic
from acc.ir.registry import acc_op, maps


@acc_op()
def full(*, size: Ints, fill_value: Any, dtype: torch.dtype, device: Any = None) -> Tensor:
    return torch.full(size, fill_value, dtype=dtype, device=device)


@acc_op()
def full_like(
    *, input: Tensor, fill_value: Any, dtype: torch.dtype | None = None, device: Any = None
) -> Tensor:
    return torch.full_like(input, fill_value, dtype=dtype, device=device)


def _dtype_of(value: Any) -> torch.dtype:
    if isinstance(value, bool):
        return torch.bool
    if isinstance(value, complex):
        return torch.get_default_dtype().to_complex()
    return torch.long if isinstance(value, int) else torch.get_default_dtype()


@maps("torch.full")
def _full(size: Any, fill_value: Any, **options: Any) -> Any:
    fill_value = number(fill_value)
    if (where := placement(options, _dtype_of(fill_value))) is None:
        return NotImplemented
    return full(size=variadic((size,)), fill_value=fill_value, **where)


@maps("torch.full_like")
def _full_like(input: Tensor, fill_value: Any, **options: Any) -> Any:
    if (where := placement(options)) is None:
        return NotImplemented
    return full_like(input=input, fill_value=number(fill_value), **where)


@maps("new_full")
def _new_full(input: Tensor, size: Any, fill_value: Any, **options: Any) -> Any:
    return _full(size, fill_value, **_like(input, options))


def _like(input: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    return options | {
        name: getattr(input, name) for name in ("dtype", "device") if options.get(name) is None
    }


def _map_constant(name: str, value: float) -> None:
    @maps(f"torch.{name}")
    def make(*sizes: Any, size: Any = None, **options: Any) -> Any:
        return _full(variadic(sizes, size), value, **options)

    @maps(f"torch.{name}_like")
    def make_like(input: Tensor, **options: Any) -> Any:
        return _full_like(input, value, **options)

    @maps(f"new_{name}")
    def make_new(input: Tensor, *sizes: Any, size: Any = None, **options: Any) -> Any:
        return _new_full(input, variadic(sizes, size), value, **options)


_map_constant("zeros", 0.0)
_map_constant("empty", 0.0)
_map_constant("ones", 1.0)


@maps("torch.scalar_tensor")
def _scalar_tensor(s: Any, **options: Any) -> Any:
    where = placement(options, torch.get_default_dtype())
    return NotImplemented if where is None else full(size=(), fill_value=number(s), **where)


@maps("fill")
def _fill(input: Tensor, value: Any) -> Any:
    if isinstance(value, Tensor):
        return NotImplemented if value.dim() else value.to(input.dtype).expand_as(input).clone()
    return full_like(input=input, fill_value=value)


@maps("zero")
def _zero(input: Tensor) -> Tensor:
    return full_like(input=input, fill_value=0)


@acc_op()
def tensor(*, data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    """`data` is a number or nested lists of them."""
    return torch.tensor(data, dtype=dtype, device=device)


@maps("torch.tensor")
def _tensor(data: Any, **options: Any) -> Any:
    if (where := placement(options)) is None:
        return NotImplemented
    if isinstance(data, np.ndarray):
        data = torch.from_numpy(data.copy())
    if isinstance(data, Tensor):
        return data.detach().to(**where, copy=True)
    return tensor(data=data, **where)


@maps("torch.as_tensor")
def _as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Any:
    if isinstance(data, Tensor):
        return data.to(dtype=dtype, device=device)
    return _tensor(data, dtype=dtype, device=device)


@maps("Tensor.new_tensor")
def _new_tensor(input: Tensor, data: Any, **options: Any) -> Any:
    return _tensor(data, **_like(input, options))


@acc_op()
def arange(
    *, start: Any, end: Any, step: Any, dtype: torch.dtype | None = None, device: Any = None
) -> Tensor:
    return torch.arange(start, end, step, dtype=dtype, device=device)


@maps("torch.arange")
def _arange(start: Any = 0, end: Any = None, step: Any = 1, **options: Any) -> Any:
    if (where := placement(options)) is None:
        return NotImplemented
    if end is None:
        start, end = 0, start
    return arange(start=number(start), end=number(end), step=number(step), **where)


@acc_op("torch.linspace")
def linspace(
    *, start: Any, end: Any, steps: int, dtype: torch.dtype | None = None, device: Any = None
) -> Tensor:
    return torch.linspace(start, end, steps, dtype=dtype, device=device)


@maps("torch.eye")
def _eye(n: int, m: int | None = None, **options: Any) -> Any:
    if (where := placement(options, torch.get_default_dtype())) is None:
        return NotImplemented
    rows, columns = (torch.arange(k, device=where["device"]) for k in (n, n if m is None else m))
    return (rows[:, None] == columns).to(where["dtype"])


@acc_op("torch.tril_indices")
def tril_indices(
    *, row: int, col: int, offset: int = 0, dtype: torch.dtype = torch.long, device: Any = None
) -> Tensor:
    return torch.tril_indices(row, col, offset, dtype=dtype, device=device)
