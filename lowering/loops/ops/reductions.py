"""Reductions and scans along dims."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from acc import acc_ops as ops
from lowering.kit.checks import is_number
from lowering.loops import expr, views
from lowering.loops.arrays import Array, Computed, Index
from lowering.loops.expr import Expr, apply, where
from lowering.loops.loop_builder import LoopBuilder
from lowering.loops.ops.pointwise import exp, is_nan, maximum, power
from lowering.loops.ops.table import is_floating, lowers, result, widened
from passes.shapes import sizes
from passes.shapes.inference import symbolic
from passes.shapes.sizes import Shape

_LONG = 128  # terms


class Fibre:
    """The elements of an array that differ from the one at `index` only along `dims`."""

    def __init__(self, array: Array, dims: Sequence[int], index: Index, dtype: Any) -> None:
        self._array, self._dims, self._index, self._dtype = array, dims, index, widened(dtype)
        self._extents = [array.shape[dim] for dim in dims]
        self.count = sizes.product(self._extents)

    def reduce(self, op: str, term: Callable[[Expr], Expr] = lambda x: x) -> Expr:
        return self.reduce_with_index(op, lambda x, _: term(x))

    def reduce_with_index(self, op: str, term: Callable[[Expr, Index], Expr]) -> Expr:
        return expr.reduce(op, self._extents, lambda along: term(self._at(along), along))

    def _at(self, along: Sequence[Expr | int]) -> Expr:
        replaced = dict(zip(self._dims, along, strict=True))
        return self._array[[replaced.get(d, i) for d, i in enumerate(self._index)]].to(self._dtype)

    def mean(self, term: Callable[[Expr], Expr] = lambda x: x) -> Expr:
        return self.reduce("add", term) / self.count

    def centre(self) -> Expr:
        """The mean, of a fibre that is not empty. It is measured from the first element, so that
        its error is small beside the spread, however small that is."""
        first = self._at([0] * len(self._dims))
        return first + self.mean(lambda x: x - first)

    def squared_deviations(self, mean: Expr) -> Expr:
        return self.reduce("add", lambda x: (x - mean) * (x - mean))


def dims_of(array: Array, dim: Any) -> list[int]:
    """None and an empty list mean all of them."""
    given = [dim] if isinstance(dim, int) else dim or range(array.rank)
    return sorted({each % array.rank for each in given}) if array.rank else []


def reduced(
    array: Array,
    dim: Any,
    shape: Shape,
    dtype: Any,
    value: Callable[[Fibre], Expr],
    kind: Any = None,
) -> Array:
    """The array of `value` for each fibre, whose elements are of dtype `kind`."""
    dims = dims_of(array, dim)
    kept = tuple(1 if d in dims else size for d, size in enumerate(array.shape))
    each = Computed(kept, dtype, lambda i: value(Fibre(array, dims, i, kind or dtype)).to(dtype))
    return views.reshaped(each, shape)


def total(b: LoopBuilder, input: Array, dim: Any, *, is_mean: bool) -> Array:
    """A long sum over several dims, such as an image's, first sums each line. Threads can then
    share the lines, as they did when they wrote them."""
    dims, dtype = dims_of(input, dim), b.result.dtype
    count = sizes.product(input.shape[each] for each in dims)
    outer, *inner = [each for each in dims if input.shape[each] != 1] or [0]
    if inner and b.typical(count) ** 2 >= max(b.typical(sizes.product(input.shape)), _LONG**2):
        shape = tuple(1 if each in inner else size for each, size in enumerate(input.shape))
        input = reduced(input, inner, shape, widened(dtype), lambda line: line.reduce("add"))  # type: ignore[arg-type]
        dims = [outer]

    def value(fibre: Fibre) -> Expr:
        return fibre.reduce("add") / count if is_mean else fibre.reduce("add")

    return reduced(input, dims, b.result.shape, dtype, value)


def _as_result(b: LoopBuilder, input: Array) -> Array:
    """A `dtype` argument rounds the input first, though halves are then added as float32."""
    return views.cast(input, b.result.dtype)  # type: ignore[arg-type]


@lowers(ops.sum, ops.mean)
def _sum(b: LoopBuilder, *, input: Array, dim: Any = None, **_: Any) -> Array:
    if b.node.target is ops.mean:
        return total(b, input, dim, is_mean=True)
    if b.result.dtype == torch.bool:
        return reduced(input, dim, b.result.shape, torch.bool, lambda f: f.reduce("maximum"))
    return total(b, _as_result(b, input), dim, is_mean=False)


def _lower_with(op: Any, value: Callable[[Fibre], Expr], *requires: Any) -> None:
    @lowers(op, requires=requires)
    def lower(b: LoopBuilder, *, input: Array, dim: Any = None, **_: Any) -> Array:
        return reduced(_as_result(b, input), dim, b.result.shape, b.result.dtype, value)


def _logsumexp(fibre: Fibre) -> Expr:
    top = fibre.reduce("maximum")
    shift = where(apply("eq", apply("abs", top), math.inf), 0, top)
    return apply("log", fibre.reduce("add", lambda x: exp(x - shift))) + shift


def _names_a_dim(node: fx.Node) -> str | None:
    return "its list of dims is empty" if node.kwargs["dim"] in ((), []) else None


_lower_with(ops.prod, lambda fibre: fibre.reduce("mul"))
_lower_with(ops.logsumexp, _logsumexp)
for _op in (ops.amax, ops.max_full_reduce):
    _lower_with(_op, lambda fibre: fibre.reduce("maximum"))
for _op in (ops.amin, ops.min_full_reduce):
    _lower_with(_op, lambda fibre: fibre.reduce("minimum"))


@lowers(ops.any, ops.all, requires=[_names_a_dim])
def _truth(b: LoopBuilder, *, input: Array, dim: Any = None, **_: Any) -> Array:
    op = "maximum" if b.node.target is ops.any else "minimum"
    shape, dtype = b.result.shape, b.result.dtype  # which is uint8 if the input is
    return reduced(input, dim, shape, dtype, lambda fibre: fibre.reduce(op), torch.bool)


@lowers(ops.var, ops.std, requires=[is_number("correction")])
def _moment(b: LoopBuilder, *, input: Array, dim: Any, correction: float, **_: Any) -> Array:
    is_root = b.node.target is ops.std
    b.expect_elements(*(input.shape[each] for each in dims_of(input, dim)))

    def moment(fibre: Fibre) -> Expr:
        freedom = maximum(expr.const(fibre.count, torch.float32) - correction, 0)
        variance = fibre.squared_deviations(fibre.centre()) / freedom
        return apply("sqrt", variance) if is_root else variance

    return reduced(input, dim, b.result.shape, b.result.dtype, moment)


def _is_a_vector_norm(node: Any) -> str | None:
    order, dim = node.kwargs["ord"], node.kwargs["dim"]
    count = (
        symbolic(node.kwargs["input"]).rank
        if dim is None
        else len([dim] if isinstance(dim, int) else dim)
    )
    return (
        None
        if node.target is ops.vector_norm or order is None or count == 1
        else "it is a matrix norm"
    )


@lowers(ops.vector_norm, ops.linalg_norm, requires=[is_number("ord"), _is_a_vector_norm])
def _norm(b: LoopBuilder, *, input: Array, ord: float | None, dim: Any, **_: Any) -> Array:
    order = 2 if ord is None else ord

    def norm(fibre: Fibre) -> Expr:
        if order == 0:
            return fibre.reduce("add", lambda x: apply("ne", x, 0).to(x.dtype))
        if math.isinf(order):
            return fibre.reduce("maximum" if order > 0 else "minimum", lambda x: apply("abs", x))
        return power(fibre.reduce("add", lambda x: power(apply("abs", x), order)), 1 / order)

    return reduced(input, dim, b.result.shape, b.result.dtype, norm)


def _needs_no_sort(node: fx.Node) -> str | None:
    return None if node.kwargs.get("first", True) else "it needs a sort, which has no kernel"


@lowers(ops.max_dim_reduce, ops.min_dim_reduce, ops.topk, requires=[_needs_no_sort])
def first_extreme(
    b: LoopBuilder, *, input: Array, dim: int, largest: bool | None = None, **_: Any
) -> tuple[Array, Array]:
    """The extreme value, and the first place at which it or a NaN stands."""
    op = "maximum" if largest or b.node.target is ops.max_dim_reduce else "minimum"
    shape = symbolic(b.node)[0].shape

    def place(fibre: Fibre) -> Expr:
        best = fibre.reduce(op)

        def candidate(x: Expr, along: Index) -> Expr:
            here = along[0] if along else expr.const(0)
            return where(apply("eq", x, best) | is_nan(x), here, fibre.count)

        return fibre.reduce_with_index("minimum", candidate)

    values = reduced(input, dim, shape, input.dtype, lambda fibre: fibre.reduce(op))
    return values, reduced(input, dim, shape, expr.INDEX, place, input.dtype)


@lowers(ops.cumsum, ops.cumprod)
def _scan(b: LoopBuilder, *, input: Array, dim: int, **_: Any) -> Array:
    op, dtype = "add" if b.node.target is ops.cumsum else "mul", widened(b.result.dtype)  # type: ignore[arg-type]
    input = _as_result(b, input)

    def running(index: Index) -> Expr:
        term = input[index].to(dtype)
        is_single = not index or index[dim].op == "const"
        return term if is_single else expr.make("scan", (term, index[dim]), dtype, op)

    return result(b, running, is_stored=True)


@lowers(ops.softmax, ops.log_softmax, requires=[is_floating])
def _softmax(b: LoopBuilder, *, input: Array, dim: int, **_: Any) -> Array:
    is_log, dtype = b.node.target is ops.log_softmax, widened(b.result.dtype)  # type: ignore[arg-type]
    input = _as_result(b, input)

    def share(index: Index) -> Expr:
        fibre = Fibre(input, dims_of(input, dim), index, dtype)
        top = fibre.reduce("maximum")
        total, here = fibre.reduce("add", lambda x: exp(x - top)), input[index].to(dtype) - top
        return here - apply("log", total) if is_log else exp(here) * (1 / total)

    return result(b, share, is_stored=True)
