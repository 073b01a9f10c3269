"""Reductions, scans and orderings along dims."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from acc.acc_ops._arguments import Dims, number
from acc.ir.registry import acc_op, maps, named

_DType = torch.dtype | None


@acc_op("sum")
def sum(*, input: Tensor, dim: Dims = None, keepdim: bool = False, dtype: _DType = None) -> Tensor:
    return torch.sum(input, dim, keepdim, dtype=dtype)


@acc_op("mean")
def mean(*, input: Tensor, dim: Dims = None, keepdim: bool = False, dtype: _DType = None) -> Tensor:
    return torch.mean(input, dim, keepdim, dtype=dtype)


@acc_op("prod")
def prod(
    *, input: Tensor, dim: int | None = None, keepdim: bool = False, dtype: _DType = None
) -> Tensor:
    if dim is None:
        return torch.prod(input, dtype=dtype)
    return torch.prod(input, dim, keepdim, dtype=dtype)


def _reduction(name: str, everything: Any, *aliases: str) -> Callable[..., Tensor]:
    function: Callable[..., Tensor] = getattr(torch, name)

    def op(*, input: Tensor, dim: Dims = everything, keepdim: bool = False) -> Tensor:
        return function(input, dim, keepdim)

    return acc_op(name, *aliases)(named(name, op))


amax = _reduction("amax", ())
amin = _reduction("amin", ())
any = _reduction("any", None)
all = _reduction("all", None, "Tensor._is_all_true")
logsumexp = _reduction("logsumexp", (), "special.logsumexp")


def _moment(name: str) -> Callable[..., Tensor]:
    function: Callable[..., Tensor] = getattr(torch, name)

    def run(
        *, input: Tensor, dim: Dims = None, correction: float = 1, keepdim: bool = False
    ) -> Tensor:
        return function(input, dim, correction=correction, keepdim=keepdim)

    op = acc_op()(named(name, run))

    @maps(name)
    def mapper(
        input: Tensor,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        correction = int(unbiased) if correction is None else correction
        return op(input=input, dim=dim, correction=correction, keepdim=keepdim)

    return op


var = _moment("var")
std = _moment("std")


@acc_op()
def max_full_reduce(*, input: Tensor) -> Tensor:
    return input.max()


@acc_op()
def min_full_reduce(*, input: Tensor) -> Tensor:
    return input.min()


@acc_op()
def max_dim_reduce(*, input: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return input.max(dim, keepdim)


@acc_op()
def min_dim_reduce(*, input: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return input.min(dim, keepdim)


def _map_extreme(
    name: str, full: Callable[..., Any], along: Callable[..., Any], pairwise: Callable[..., Any]
) -> None:
    @maps(name)
    def extreme(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if other is not None or isinstance(dim, Tensor):
            return pairwise(input, dim if other is None else other)
        return full(input=input) if dim is None else along(input=input, dim=dim, keepdim=keepdim)

    @maps(f"arg{name}")
    def position(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if not input.dim() or (dim is None and keepdim):
            return NotImplemented
        if dim is None:
            input, dim = input.flatten(), 0
        found = topk(input=input, k=1, dim=dim, largest=name == "max", first=True)[1]
        return found if keepdim else found.squeeze(dim)


_map_extreme("max", max_full_reduce, max_dim_reduce, torch.maximum)
_map_extreme("min", min_full_reduce, min_dim_reduce, torch.minimum)


@acc_op("topk")
def topk(
    *,
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    first: bool = False,
) -> tuple[Tensor, Tensor]:
    """With `first`, k is 1 and ties and NaN pick the index that argmax or argmin would."""
    if first:
        assert k == 1
        return input.max(dim, keepdim=True) if largest else input.min(dim, keepdim=True)
    return input.topk(k, dim, largest, sorted)


@acc_op("sort")
def sort(
    *, input: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = False
) -> tuple[Tensor, Tensor]:
    return torch.sort(input, stable=stable, dim=dim, descending=descending)


@maps("argsort")
def _argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    return sort(input=input, dim=dim, descending=descending, stable=stable)[1]


@acc_op("searchsorted")
def searchsorted(
    *,
    sorted_sequence: Tensor,
    input: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Tensor:
    return torch.searchsorted(sorted_sequence, input, out_int32=out_int32, right=right, side=side)


@acc_op("histc")
def histc(*, input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    return torch.histc(input, bins, min, max)


@acc_op("cumsum")
def cumsum(*, input: Tensor, dim: int, dtype: _DType = None) -> Tensor:
    return input.cumsum(dim, dtype=dtype)


@acc_op("cumprod")
def cumprod(*, input: Tensor, dim: int, dtype: _DType = None) -> Tensor:
    return input.cumprod(dim, dtype=dtype)


@acc_op("cummax")
def cummax(*, input: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return input.cummax(dim)


def _softmax(name: str) -> Callable[..., Tensor]:
    function: Callable[..., Tensor] = getattr(torch, name)

    def run(*, input: Tensor, dim: int, dtype: _DType = None) -> Tensor:
        return function(input, dim, dtype)

    op = acc_op()(named(name, run))

    @maps(name, f"special.{name}")
    def mapper(input: Tensor, dim: int | None = None, dtype: _DType = None) -> Tensor:
        implicit = 0 if input.dim() in (0, 1, 3) else 1
        return op(input=input, dim=implicit if dim is None else dim, dtype=dtype)

    return op


softmax = _softmax("softmax")
log_softmax = _softmax("log_softmax")


@acc_op("linalg.vector_norm")
def vector_norm(
    *, input: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: _DType = None
) -> Tensor:
    return torch.linalg.vector_norm(input, ord, dim, keepdim, dtype=dtype)


@acc_op("linalg.norm")
def linalg_norm(
    *, input: Tensor, ord: Any = None, dim: Dims = None, keepdim: bool = False, dtype: _DType = None
) -> Tensor:
    return torch.linalg.norm(input, ord, dim, keepdim, dtype=dtype)


@maps("norm")
def _norm(
    input: Tensor, p: Any = "fro", dim: Dims = None, keepdim: bool = False, dtype: _DType = None
) -> Any:
    if isinstance(p, str) and p != "fro":
        return NotImplemented
    order = 2 if p is None or isinstance(p, str) else number(p)
    return vector_norm(input=input, ord=order, dim=dim, keepdim=keepdim, dtype=dtype)
