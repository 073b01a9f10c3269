"""Reductions, scans and orderings. Where onnxruntime would drop a NaN, it is put back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from acc import acc_ops as ops
from lowering import argument_in, dtype_in
from lowering.backends.onnx.onnx_builder import TYPES, OnnxBuilder, Value, converter, is_float32
from lowering.kit.checks import has_dims
from passes.core import analysis
from passes.core.builder import env_of
from passes.shapes import Shaped, shape_of, sizes

_LONGEST_TRANSFORM = 2048  # samples, whose matrix has 17 MB
_SHORT_SUM = 1024  # terms, whose float32 sum is at most 3e-5 off


def _dims(input: Value, dim: Any) -> list[int]:
    given = [] if dim is None else list(dim) if isinstance(dim, tuple | list) else [dim]
    return [d % input.rank for d in given] or list(range(input.rank)) if input.rank else []


def _any(b: OnnxBuilder, mask: str, dims: list[int], keepdim: bool = True) -> str:
    return b.cast(b.reduce("ReduceMax", b.cast(mask, torch.int32), dims, keepdim), torch.bool)


def _is_float(node: fx.Node) -> str | None:
    """onnxruntime's other reductions of integers go through floating point."""
    return None if analysis.dtype_of(node).is_floating_point else "it is a reduction of integers"


def _exact_sum(b: OnnxBuilder, x: str, dims: list[int]) -> str:
    """ReduceSum of integers may round or saturate; the last element of CumSum does not."""
    for dim in dims:
        x = b.narrow(b.op("CumSum", x, b.literal(dim)), dim, -1, 2**62)
    return x


def added_up(b: OnnxBuilder, kind: str, x: Value, dims: Sequence[int], keepdim: bool = True) -> str:
    """ReduceSum or ReduceMean. onnxruntime adds in one run, which drifts if it is long."""
    count = sizes.product(x.shape[dim] for dim in dims)
    if env_of(b.node.graph.owning_module).decide("le", count, _SHORT_SUM):
        return b.reduce(kind, x, dims, keepdim)
    return _in_float64(b, kind, x, dims, keepdim)


def centered(b: OnnxBuilder, x: Value, dims: Sequence[int]) -> Value:
    """The mean of equal values must be that value: a norm divides what is left by almost 0."""
    return x.named(b.op("Sub", x, _in_float64(b, "ReduceMean", x, dims, keepdim=True)))


def _in_float64(b: OnnxBuilder, kind: str, x: Value, dims: Sequence[int], keepdim: bool) -> str:
    return b.cast(b.reduce(kind, b.cast(x, torch.float64), dims, keepdim), x.dtype)


def _as_result(b: OnnxBuilder, x: Value) -> Value:
    return Value(b.cast(x, b.result.dtype), Shaped(x.shape, b.result.dtype))


@converter(ops.sum)
def _sum(b: OnnxBuilder, *, input: Value, dim: Any, keepdim: bool, **_: Any) -> str:
    dtype: Any = b.result.dtype
    if dtype.is_floating_point:
        return added_up(b, "ReduceSum", _as_result(b, input), _dims(input, dim), keepdim)
    total = _exact_sum(b, b.cast(b.cast(input, dtype), torch.int64), _dims(input, dim))
    return b.cast(b.reshape(total, b.result.shape), dtype)


@converter(ops.mean, ops.prod, requires=[_is_float])
def _mean_or_prod(b: OnnxBuilder, *, input: Value, dim: Any, keepdim: bool, **_: Any) -> str:
    x, dims = _as_result(b, input), _dims(input, dim)
    if b.node.target is ops.prod:
        return b.reduce("ReduceProd", x, dims, keepdim)
    return added_up(b, "ReduceMean", x, dims, keepdim)


def _extreme(b: OnnxBuilder, input: Value, largest: bool, dims: list[int], keepdim: bool) -> str:
    kind = "ReduceMax" if largest else "ReduceMin"
    if input.dtype == torch.bool:
        return b.cast(b.reduce(kind, b.cast(input, torch.int32), dims, keepdim), torch.bool)
    result = b.reduce(kind, input, dims, keepdim)
    if not input.dtype.is_floating_point:
        return result
    return b.where(_any(b, b.op("IsNaN", input), dims, keepdim), math.nan, result, input.dtype)


@converter(ops.amax, ops.amin, ops.max_full_reduce, ops.min_full_reduce)
def _amax(b: OnnxBuilder, *, input: Value, dim: Any = None, keepdim: bool = False) -> str:
    largest = b.node.target in (ops.amax, ops.max_full_reduce)
    return _extreme(b, input, largest, _dims(input, dim), keepdim)


def _first_extreme(
    b: OnnxBuilder, input: Value, largest: bool, dim: int, keepdim: bool
) -> list[str]:
    """The values and the indices. The first NaN wins, or else the first of a tie."""
    kept = _extreme(b, input, largest, [dim % input.rank], keepdim=True)
    found = b.op("Equal", input, kept)
    if input.dtype.is_floating_point:
        found = b.op("Or", found, b.op("IsNaN", input))
    indices = b.op("ArgMax", b.cast(found, torch.int32), axis=dim, keepdims=int(keepdim))
    return [kept if keepdim else b.op("Squeeze", kept, b.literal([dim])), indices]


@converter(ops.max_dim_reduce, ops.min_dim_reduce, requires=[has_dims])
def _max_dim(b: OnnxBuilder, *, input: Value, dim: int, keepdim: bool) -> list[str]:
    return _first_extreme(b, input, b.node.target is ops.max_dim_reduce, dim, keepdim)


@converter(
    ops.topk, ops.sort, requires=[has_dims, dtype_in(torch.float32, torch.int32, torch.int64)]
)
def _topk(b: OnnxBuilder, *, input: Value, dim: int, **options: Any) -> list[str]:
    largest = bool(options.get("largest", options.get("descending")))
    if options.get("first"):
        return _first_extreme(b, input, largest, dim, keepdim=True)
    keys: str = input
    if input.dtype.is_floating_point:  # in float64, infinity can be put below NaN
        finite = b.op("Min", b.cast(input, torch.float64), b.cast(1e300, torch.float64))
        keys = b.where(b.op("IsNaN", input), math.inf, finite, torch.float64)
    count = b.ints([options.get("k", input.shape[dim])])
    indices = b.ops(2, "TopK", keys, count, axis=dim, largest=int(largest))[1]
    return [b.op("GatherElements", input, indices, axis=dim), indices]


@converter(ops.any, ops.all)
def _logical(b: OnnxBuilder, *, input: Value, dim: Any, keepdim: bool) -> str:
    dims = [] if dim in ((), []) else _dims(input, dim)
    truth = Value(b.cast(input, torch.bool), b.result)
    return _extreme(b, truth, b.node.target is ops.any, dims, keepdim)


@converter(ops.var, ops.std, requires=[_is_float])
def _variance(b: OnnxBuilder, *, input: Value, dim: Any, correction: Any, keepdim: bool) -> str:
    dims = _dims(input, dim)
    spread = centered(b, input, dims)
    count = b.cast(sizes.product(input.shape[d] for d in dims), input.dtype)
    freedom = b.op(
        "Max", b.op("Sub", count, b.cast(correction, input.dtype)), b.cast(0, input.dtype)
    )
    squares = input.named(b.op("Mul", spread, spread))
    result = b.op("Div", added_up(b, "ReduceSum", squares, dims, keepdim), freedom)
    return b.op("Sqrt", result) if b.node.target is ops.std else result


@converter(ops.vector_norm, requires=[is_float32, argument_in("ord", 1, 2)])
def _norm(b: OnnxBuilder, *, input: Value, ord: int, dim: Any, keepdim: bool, **_: Any) -> str:
    terms = b.op("Mul", input, input) if ord == 2 else b.op("Abs", input)
    total = added_up(b, "ReduceSum", input.named(terms), _dims(input, dim), keepdim)
    return b.op("Sqrt", total) if ord == 2 else total


@converter(ops.logsumexp, requires=[dtype_in(torch.float32)])
def _logsumexp(b: OnnxBuilder, *, input: Value, dim: Any, **_: Any) -> str:
    dims = _dims(input, dim)
    peak = b.reduce("ReduceMax", input, dims)
    peak = b.where(b.op("IsInf", peak), 0, peak, input.dtype)
    total = added_up(b, "ReduceSum", input.named(b.op("Exp", b.op("Sub", input, peak))), dims)
    return b.reshape(b.op("Add", b.op("Log", total), peak), b.result.shape)


@converter(ops.cumsum, requires=[has_dims])
def _cumsum(b: OnnxBuilder, *, input: Value, dim: int, **_: Any) -> str:
    """torch adds float32 up in float64."""
    dtype: Any = b.result.dtype
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    return b.cast(b.op("CumSum", b.cast(b.cast(input, dtype), wide), b.literal(dim)), dtype)


def softmax(b: OnnxBuilder, x: str, dim: int, kind: str = "Softmax") -> str:
    """A row with a NaN, with infinity, or with nothing above minus infinity is all NaN in torch."""
    dims, dtype = [dim], torch.float32
    peak = b.reduce("ReduceMax", x, dims)
    broken = b.op("Or", _any(b, b.op("IsNaN", x), dims), b.op("IsInf", peak))
    return b.op("Add", b.op(kind, x, axis=dim), b.where(broken, math.nan, 0, dtype))


@converter(ops.softmax, ops.log_softmax, requires=[has_dims, is_float32])
def _softmax(b: OnnxBuilder, *, input: Value, dim: int, **_: Any) -> str:
    kind = "Softmax" if b.node.target is ops.softmax else "LogSoftmax"
    return softmax(b, b.cast(input, torch.float32), dim, kind)


@converter(ops.cdist, requires=[is_float32, argument_in("p", 2, 1)])
def _cdist(b: OnnxBuilder, *, input: Value, other: Value, p: float, **_: Any) -> str:
    """In float64, the terms of |x|² + |y|² - 2 x·y may cancel and still leave a float32."""
    if p == 1:
        left = b.op("Unsqueeze", input, b.literal([-2]))
        gaps = b.op("Sub", left, b.op("Unsqueeze", other, b.literal([-3])))
        return b.reduce("ReduceL1", gaps, [-1], keepdim=False)
    b.require_finite(input, other)
    columns = b.transpose(other, [*range(other.rank - 2), other.rank - 1, other.rank - 2])
    x, y = b.cast(input, torch.float64), b.op("Cast", columns, to=TYPES[torch.float64])
    squares = b.op(
        "Add", b.reduce("ReduceSumSquare", x, [-1]), b.reduce("ReduceSumSquare", y, [-2])
    )
    total = b.op("Sub", squares, b.op("MatMul", b.op("Add", x, x), y))
    return b.cast(b.op("Sqrt", b.op("Max", total, b.cast(0, torch.float64))), input.dtype)


def _has_a_short_length(node: Any) -> str | None:
    length = shape_of(node.kwargs["input"])[-1]
    is_short = sizes.is_static(length) and length <= _LONGEST_TRANSFORM
    return None if is_short else f"its length is dynamic, or over {_LONGEST_TRANSFORM}"


@converter(ops.rfft_pairs, requires=[is_float32, _has_a_short_length])
def _rfft(b: OnnxBuilder, *, input: Value, window: Value | None, norm: str | None) -> str:
    """As a product with the transform's matrix, which onnxruntime does faster than its DFT."""
    impulses = torch.eye(input.shape[-1], dtype=torch.float64, device="cpu")
    matrix = b.literal(ops.rfft_pairs(input=impulses, norm=norm).flatten(1), input.dtype)
    rows = input if window is None else b.op("Mul", input, window)
    return b.reshape(b.op("MatMul", rows, matrix), b.result.shape)
