"""Undoing a view: the new value of a tensor, given the new value of a view of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from acc.acc_ops._arguments import is_basic_index
from acc.acc_ops.scalars import SCALAR_FUNCTIONS
from passes.core import analysis
from passes.core.builder import ops
from passes.shapes.inference import symbolic

_IDENTITIES = (ops.copy_, ops.contiguous, ops.detach, ops.to_dtype)
_SPLITS = (ops.split, ops.chunk)


def is_invertible(view: fx.Node) -> bool:
    if view.target is ops.getitem and not analysis.is_element(view):
        idx = view.kwargs["idx"]
        entries = idx if isinstance(idx, tuple) else (idx,)
        return all(isinstance(entry, fx.Node) or is_basic_index(entry) for entry in entries)
    if view.target is ops.getitem:
        return analysis.is_call(view.kwargs["input"], *_SPLITS)
    return view.target in (
        *analysis.RESHAPES,
        *_IDENTITIES,
        *_SPLITS,
        ops.permute,
        ops.slice_tensor,
    )


def viewed(view: fx.Node) -> Any:
    """The tensor that `view` is a view of."""
    parent: Any = view.kwargs["input"]
    return parent.kwargs["input"] if analysis.is_element(view) else parent


def scatter(view: fx.Node, whole: fx.Node, part: fx.Node, size: Callable[[Any, int], Any]) -> Any:
    """`whole`, with what `view` selects from it replaced by `part`.

    `size(tensor, dim)` is a size that the new nodes can use.
    """
    kwargs: Any = view.kwargs
    if view.target in _IDENTITIES:
        return part
    if view.target in analysis.RESHAPES:
        return ops.reshape(
            input=part, shape=tuple(size(whole, d) for d in range(symbolic(whole).rank))
        )
    if analysis.is_call(view, ops.permute):
        order = [dim % len(kwargs["permutation"]) for dim in kwargs["permutation"]]
        return ops.permute(input=part, permutation=tuple(map(order.index, range(len(order)))))
    if view.target is ops.slice_tensor:
        dim, start = kwargs["dim"], kwargs["start"]
        if not (isinstance(start, int) and start >= 0):  # it may count from the end
            start = _arithmetic("mod", start, _arithmetic("max", size(whole, dim), 1))
    elif analysis.is_element(view):
        split = kwargs["input"]
        dim = split.kwargs["dim"]
        step = split.kwargs.get("split_size") or _ceil_div(size(whole, dim), split.kwargs["chunks"])
        index = kwargs["idx"]
        if not (isinstance(index, int) and index >= 0):
            count = _ceil_div(size(whole, dim), _arithmetic("max", step, 1))
            index = _arithmetic("mod", index, _arithmetic("max", count, 1))
        start = _arithmetic("mul", step, index)
    else:
        return ops.setitem(input=whole, idx=kwargs["idx"], value=part)
    lead = (slice(None),) * (dim % symbolic(whole).rank)
    span = slice(start, _arithmetic("add", start, size(part, dim)))
    return ops.setitem(input=whole, idx=(*lead, span), value=part)


def _ceil_div(a: Any, b: Any) -> Any:
    return _arithmetic("floordiv", _arithmetic("add", a, _arithmetic("sub", b, 1)), b)


def _arithmetic(op: str, a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        return SCALAR_FUNCTIONS[op](a, b)
    return ops.scalar(op=op, operands=(a, b))
