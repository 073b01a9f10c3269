"""Reading and replacing elements by index. Positions that come from data are checked."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from acc import acc_ops as ops
from acc.ir.faults import can_fault
from lowering.kit.checks import (
    argument_in,
    dtype_in,
    has_dims,
    has_equal_ranks,
    index_entries,
    indexes_by_position,
    is_number,
)
from lowering.loops import expr, views
from lowering.loops.arrays import Array, Computed, Index, Piece
from lowering.loops.expr import Expr, apply, where
from lowering.loops.loop_builder import LoopBuilder
from lowering.loops.ops.table import as_array, lowers, result
from passes.core import analysis
from passes.shapes import Shaped, sizes
from passes.shapes.rules.indexing import slice_bounds, spelled_out
from passes.shapes.rules.table import broadcast
from passes.shapes.sizes import Shape, Size

_COMBINERS = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


def positions(b: LoopBuilder, index: Array, size: Size, *, wraps: bool = False) -> Array:
    """`index` as positions in a dim. The call fails if one is outside it, and none of these is."""
    b.expect_elements(size)
    index = views.cast(index, expr.INDEX)
    least = -size if wraps else 0
    problem = f"an index is out of range for a dim of size {size}"
    b.check(index.shape, lambda i: (index[i] < least) | (index[i] >= size), problem)

    def position(i: Index) -> Expr:
        return expr.clamped(
            where(index[i] < 0, index[i] + size, index[i]) if wraps else index[i], size
        )

    return Computed(index.shape, expr.INDEX, position)


def _selector(b: LoopBuilder, shape: Shape, idx: Any) -> Callable[[Array], Array]:
    """The function `array -> array[idx]`, for arrays of this shape."""
    given = idx if isinstance(idx, tuple) else (idx,)
    tensors = iter(entry for entry in given if isinstance(entry, Array))
    typed = tuple(Shaped(e.shape, e.dtype) if isinstance(e, Array) else e for e in given)
    kept: list[Size] = []  # the sizes that slices and new dims give
    sources: list[Any] = []  # for each dim: (number in `kept`, start, step), positions or a size
    places = set()  # where, among the kept dims, index tensors stand
    for entry in spelled_out(typed, len(shape)):
        if entry is None:
            kept.append(1)
            continue
        size = shape[len(sources)]
        if isinstance(entry, slice):
            start, length, step = slice_bounds(b.env, entry, size)
            sources.append((len(kept), start, step))
            kept.append(length)
        elif isinstance(entry, Shaped):
            sources.append(positions(b, next(tensors), size, wraps=True))
            places |= {len(kept)} if entry.rank else set()
        else:
            sources.append(where(expr.const(entry) < 0, entry + size, expr.const(entry)))
            if (is_negative := b.env.decide("lt", entry, 0)) is not None:
                sources[-1] = expr.const(entry + size if is_negative else entry)
    common = tuple(broadcast(b.env, *(s.shape for s in sources if isinstance(s, Array))))
    at = places.pop() if len(places) == 1 else 0  # index tensors that are apart go first

    def source(index: Index) -> list[Expr]:
        picked, own = index[at : at + len(common)], (*index[:at], *index[at + len(common) :])
        return [
            s[views.spread(picked, common, s.shape)]
            if isinstance(s, Array)
            else (s if isinstance(s, Expr) else own[s[0]] * s[2] + s[1])
            for s in sources
        ]

    return lambda array: views.indexed(array, (*kept[:at], *common, *kept[at:]), source)


@lowers(ops.getitem, requires=[indexes_by_position])
def _getitem(b: LoopBuilder, *, input: Array, idx: Any) -> Array:
    return _selector(b, input.shape, idx)(input)


def _is_one_mask(node: Any) -> bool:
    return [analysis.dtype_of(entry) for entry in index_entries(node)] == [torch.bool]


@lowers(
    ops.setitem,
    ops.index_accumulate,
    requires=[lambda node: None if _is_one_mask(node) else indexes_by_position(node)],
)
def _setitem(b: LoopBuilder, *, input: Array, idx: Any, value: Any) -> Array:
    entries = idx if isinstance(idx, tuple) else (idx,)
    source = as_array(value, input.dtype)
    combine = "add" if b.node.target is ops.index_accumulate else None
    if _is_one_mask(b.node):
        return _under_mask(b, input, entries[0], source, combine)
    select = _selector(b, input.shape, idx)
    shape = select(input).shape
    source = views.broadcast(_with_rank(source, len(shape)), shape)
    may_collide = any(isinstance(entry, Array) for entry in entries)
    return views.updated(input, Piece(select, source, may_collide, combine))


def _with_rank(array: Array, rank: int) -> Array:
    """With leading dims of size 1 added or dropped."""
    return views.reshaped(array, (*[1] * rank, *array.shape)[array.rank :])


def _ordinals(mask: Array) -> tuple[Array, Expr]:
    """For each true element, the number of those before it; and the number of them all."""
    flat = views.cast(views.reshaped(mask, [sizes.product(mask.shape)]), expr.INDEX)

    def before(i: Index) -> Expr:
        is_single = i[0].op == "const"
        return (flat[i] if is_single else expr.make("scan", (flat[i], *i), expr.INDEX, "add")) - 1

    ordinals = Computed(flat.shape, expr.INDEX, before, is_stored=True)
    return views.reshaped(ordinals, mask.shape), expr.reduce("add", flat.shape, flat.__getitem__)


def _under_mask(b: LoopBuilder, input: Array, mask: Array, source: Array, combine: Any) -> Array:
    """`source` has a row for each true element, or one for them all."""
    row = input.shape[mask.rank :]
    source = _with_rank(source, 1 + len(row))
    rows, (ordinals, count) = source.shape[0], _ordinals(mask)
    if rows != 1:
        b.expect_elements(rows)
        b.check(
            (),
            lambda _: apply("ne", count, rows) & apply("ne", expr.const(rows), 1),
            "the mask does not select as many places as there are values",
        )

    def element(i: Index) -> Expr:
        outer, inner = i[: mask.rank], i[mask.rank :]
        new = source[
            (expr.clamped(ordinals[outer], rows), *views.spread(inner, row, source.shape[1:]))
        ]
        if combine:
            new = apply("or" if input.dtype == torch.bool else combine, input[i], new)
        return where(mask[outer], new, input[i])

    return result(b, element)


@lowers(ops.masked_scatter)
def _masked_scatter(b: LoopBuilder, *, input: Array, mask: Array, source: Array) -> Array:
    input, mask = (views.broadcast(x, b.result.shape) for x in (input, mask))
    given, (ordinals, count) = sizes.product(source.shape), _ordinals(mask)
    flat = views.reshaped(source, [given])
    b.expect_elements(given)
    b.check((), lambda _: count > given, "the mask selects more places than there are values")
    return result(b, lambda i: where(mask[i], flat[(expr.clamped(ordinals[i], given),)], input[i]))


def _has_a_range(node: fx.Node) -> str | None:
    return "its range comes from its values" if can_fault(node) else None


def _has_a_finite_width(node: Any) -> str | None:
    ends = torch.tensor([node.kwargs["min"], node.kwargs["max"]], dtype=torch.float32, device="cpu")
    return None if ends.diff().isfinite() else "its range is wider than float32 holds"


@lowers(
    ops.histc,
    requires=[dtype_in(torch.float32), is_number("min", "max"), _has_a_range, _has_a_finite_width],
)
def _histc(b: LoopBuilder, *, input: Array, bins: Size, min: float, max: float) -> Array:
    flat = views.reshaped(input, [sizes.product(input.shape)])
    low, high = (expr.const(end, input.dtype) for end in (min, max))

    def is_inside(i: Index) -> Expr:
        return (flat[i] >= low) & (flat[i] <= high)

    def bin_of(i: Index) -> list[Expr]:
        at = where(is_inside(i), (flat[i] - low) * expr.const(bins, input.dtype) / (high - low), 0)
        return [expr.clamped(at.to(expr.INDEX), bins)]

    ones = Computed(flat.shape, input.dtype, lambda i: is_inside(i).to(input.dtype))
    counted = Piece(lambda whole: views.indexed(whole, flat.shape, bin_of), ones, True, "add")
    return views.updated(views.filled((bins,), 0, input.dtype), counted)


@lowers(ops.embedding)
def _embedding(b: LoopBuilder, *, input: Array, weight: Array) -> Array:
    rows = positions(b, input, weight.shape[0])
    return views.indexed(weight, b.result.shape, lambda i: (rows[i[:-1]], i[-1]))


def bag_bounds(b: LoopBuilder, input: Array, offsets: Array | None) -> Array:
    """Where each bag of an `embedding_bag` starts in its flattened input, and the last one ends."""
    bags, count = b.result.shape[0], sizes.product(input.shape)
    if offsets is None:
        return Computed((bags + 1,), expr.INDEX, lambda i: i[0] * input.shape[1])
    starts, given = views.cast(offsets, expr.INDEX), offsets.shape[0]
    b.expect_elements(given)

    def bound(at: Expr) -> Expr:
        return where(at < given, starts[(expr.clamped(at, given),)], expr.const(count))

    def is_bad(index: Index) -> Expr:
        is_late = apply("ne", bound(expr.const(0)), 0)
        return is_late | (bound(index[0]) > bound(index[0] + 1))

    b.check((given,), is_bad, "the offsets do not rise from 0 to at most the number of indices")
    return Computed((bags + 1,), expr.INDEX, lambda i: expr.clamped(bound(i[0]), count + 1))


def _along(b: LoopBuilder, input: Array, dim: int, index: Array) -> Callable[[Array], Array]:
    """The function `array -> array.index_select(dim, index)`."""
    rows = positions(b, views.reshaped(index, [sizes.product(index.shape)]), input.shape[dim])
    return lambda array: views.mapped(array, dim, rows.shape[0], lambda i: rows[(i,)])


@lowers(ops.index_select, requires=[has_dims])
def _index_select(b: LoopBuilder, *, input: Array, dim: int, index: Array) -> Array:
    return _along(b, input, dim, index)(input)


@lowers(ops.index_copy, ops.index_add, requires=[has_dims, argument_in("alpha", 1)])
def _index_update(
    b: LoopBuilder, *, input: Array, dim: int, index: Array, source: Array, **_: Any
) -> Array:
    select = _along(b, input, dim, index)
    combine = "add" if b.node.target is ops.index_add else None
    return views.updated(
        input, Piece(select, views.reshaped(source, select(input).shape), True, combine)
    )


def _gatherer(b: LoopBuilder, input: Array, dim: int, index: Array) -> Callable[[Array], Array]:
    chosen, dim = positions(b, index, input.shape[dim]), dim % input.rank
    return lambda array: views.indexed(array, index.shape, lambda i: views.put(i, dim, chosen[i]))


@lowers(ops.gather, requires=[has_equal_ranks])
def _gather(b: LoopBuilder, *, input: Array, dim: int, index: Array) -> Array:
    return _gatherer(b, input, dim, index)(input)


@lowers(
    ops.scatter,
    ops.scatter_reduce,
    requires=[
        has_equal_ranks,
        argument_in("reduce", *_COMBINERS),
        argument_in("include_self", True),
    ],
)
def _scatter(
    b: LoopBuilder, *, input: Array, dim: int, index: Array, src: Any, reduce: str = "", **_: Any
) -> Array:
    source = as_array(src, input.dtype)
    source = views.indexed(source, index.shape, lambda i, rank=source.rank: i[:rank])  # type: ignore[misc]
    target = _gatherer(b, input, dim, index)
    return views.updated(input, Piece(target, source, True, _COMBINERS.get(reduce)))


@lowers(ops.one_hot)
def _one_hot(b: LoopBuilder, *, input: Array, **_: Any) -> Array:
    classes = positions(b, input, b.result.shape[-1])
    return result(b, lambda i: apply("eq", classes[i[:-1]], i[-1]))
