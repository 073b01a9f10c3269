"""Ops that rearrange elements, and ops that make them from numbers."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from acc import acc_ops as ops
from lowering.kit.checks import has_dims, has_fixed_parts, is_number, repeats_evenly
from lowering.loops import expr, views
from lowering.loops.arrays import Array, Computed, Index
from lowering.loops.expr import Expr, apply, where
from lowering.loops.loop_builder import LoopBuilder
from lowering.loops.ops.table import is_floating, lowers, result, widened
from passes.core import analysis
from passes.shapes import sizes
from passes.shapes.inference import shape_of, symbolic
from passes.shapes.sizes import Shape, Size


@lowers(ops.clone, ops.contiguous, ops.detach, ops.laid_out)
def _identity(b: LoopBuilder, *, input: Array, **_: Any) -> Array:
    return input  # layouts are the schedule's choice, and each output gets memory of its own


@lowers(ops.to_dtype)
def _to_dtype(b: LoopBuilder, *, input: Array, dtype: torch.dtype | None, **_: Any) -> Array:
    return views.cast(input, dtype or input.dtype)


@lowers(ops.reshape, ops.flatten, ops.unflatten, ops.squeeze, ops.unsqueeze)
def _reshape(b: LoopBuilder, *, input: Array, **_: Any) -> Array:
    if not sizes.same(count := sizes.product(input.shape), sizes.product(b.result.shape)):
        b.expect_elements(count)  # where both are empty, their other sizes need not be related
    return views.reshaped(input, b.result.shape)


@lowers(ops.permute)
def _permute(b: LoopBuilder, *, input: Array, permutation: Sequence[int]) -> Array:
    return views.permuted(input, permutation)


@lowers(ops.expand)
def _expand(b: LoopBuilder, *, input: Array, **_: Any) -> Array:
    return views.broadcast(input, b.result.shape)


@lowers(ops.slice_tensor)
def _slice(b: LoopBuilder, *, input: Array, dim: int, start: Size, **_: Any) -> Array:
    shift = input.shape[dim] if b.assume("lt", start, 0) else 0
    return views.narrowed(input, dim, start + shift, b.result.shape[dim])


@lowers(ops.split, ops.chunk, requires=[has_fixed_parts])
def _split(b: LoopBuilder, *, input: Array, dim: int, **_: Any) -> list[Array]:
    lengths = [part.shape[dim] for part in symbolic(b.node)]
    starts = [0, *itertools.accumulate(lengths)]
    return [views.narrowed(input, dim, *span) for span in zip(starts, lengths, strict=False)]


@lowers(ops.tuple_construct)
def _tuple(b: LoopBuilder, *, tensors: Sequence[Array]) -> Sequence[Array]:
    return tensors


@lowers(ops.cat)
def _cat(b: LoopBuilder, *, tensors: Sequence[Array], dim: int) -> Array:
    shape, dtype = b.result.shape, b.result.dtype
    assert dtype is not None
    if _is_half_turn(b.node):
        return _half_turned(shape, *tensors)
    parts = [
        views.indexed(part, views.put(shape, dim % len(shape), part.shape[dim]), lambda i: i)
        for part in tensors
        if 0 not in part.shape and part.rank == len(shape)  # an empty vector goes with any rank
    ]
    if not parts:
        return views.filled(shape, 0, dtype)
    return views.concatenated([views.cast(part, dtype) for part in parts], dim)


def _is_half_turn(node: fx.Node) -> bool:
    """Whether it is the `cat([-b, a], -1)` of a rotary embedding."""
    first, *others = parts = analysis.argument(node, "tensors")
    if len(others) != 1 or not analysis.is_call(first, ops.neg) or not (shape := shape_of(first)):
        return False
    is_last = analysis.argument(node, "dim") in (-1, len(shape) - 1)
    is_even = len(set(map(symbolic, parts))) == 1 and sizes.is_static(shape[-1]) and 0 not in shape
    return is_last and is_even


def _half_turned(shape: Shape, first: Array, second: Array) -> Array:
    """A choice between the halves fuses into what reads it, where two copies would be two steps."""
    half = first.shape[-1]

    def element(index: Index) -> Expr:
        inside = (*index[:-1], index[-1] % half)
        negated = first.element(inside) if isinstance(first, Computed) else first[inside]
        return where(apply("eq", index[-1] // half, 0), negated, second[inside])

    return Computed(shape, first.dtype, element)


@lowers(ops.tile)
def _tile(b: LoopBuilder, *, input: Array, **_: Any) -> Array:
    def source(index: Index) -> list[Expr]:
        own = index[len(index) - input.rank :]
        return [i % size for i, size in zip(own, input.shape, strict=True)]

    return views.indexed(input, b.result.shape, source)


@lowers(ops.repeat_interleave, requires=[repeats_evenly])
def _repeat_interleave(b: LoopBuilder, *, input: Array, repeats: Size, dim: Any, **_: Any) -> Array:
    if dim is None or not input.rank:
        input, dim = views.reshaped(input, [sizes.product(input.shape)]), 0
    return views.mapped(input, dim, b.result.shape[dim], lambda i: i // repeats)


@lowers(ops.flip, requires=[is_number("dims")])
def _flip(b: LoopBuilder, *, input: Array, dims: Sequence[int]) -> Array:
    for dim in dims if input.rank else ():
        size = input.shape[dim]
        input = views.mapped(input, dim, size, lambda i, last=size - 1: -i + last)  # type: ignore[misc]
    return input


@lowers(ops.roll, requires=[is_number("dims")])
def _roll(b: LoopBuilder, *, input: Array, shifts: Sequence[Size], dims: Sequence[int]) -> Array:
    if 0 in input.shape or not input.rank:
        return input
    rolled = input if dims else views.reshaped(input, [sizes.product(input.shape)])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = rolled.shape[dim]
        start = -shift - sizes.floor_div(-shift, b.env.maximum(size, 1)) * size
        whole = views.mapped(rolled, dim, 2 * size, lambda i, size=size: i % size)  # type: ignore[misc]
        rolled = views.narrowed(whole, dim, start, size)
    return views.reshaped(rolled, input.shape)


def _pads_outward(node: Any) -> str | None:
    crops = any(isinstance(cells, int) and cells < 0 for cells in node.kwargs["pad"])
    return "it crops and pads at once" if crops and node.kwargs["mode"] == "circular" else None


@lowers(ops.pad, requires=[_pads_outward])
def _pad(b: LoopBuilder, *, input: Array, pad: Sequence[Size], mode: str, value: Any) -> Array:
    pairs = [(pad[at], pad[at + 1]) for at in reversed(range(0, len(pad), 2))]
    margins = [(0, 0)] * (input.rank - len(pairs)) + pairs
    value = 0 if value is None else value
    if mode == "constant" and all(b.env.decide("ge", cells, 0) for cells in pad):
        return views.padded(input, margins, value)
    b.expect_elements(*input.shape[input.rank - len(pairs) :])
    for cells in pad if mode == "circular" else ():
        b.expect("ge", cells, 0)

    def padded(index: Index, margins: Sequence[tuple[Size, Size]] = margins) -> Expr:
        inside, source = expr.const(True, torch.bool), []
        for i, size, (before, _) in zip(index, input.shape, margins, strict=True):
            at = i - before
            if mode == "constant":
                inside = inside & (at >= 0) & (at < size)
            elif mode == "circular":
                at = (at + size) % size
            elif mode == "reflect" and expr.clamped(at, size) is not at:
                at = -apply("abs", -apply("abs", at) + (size - 1)) + (size - 1)
            source.append(expr.clamped(at, size))
        return where(inside, input[source], value)

    whole = result(b, padded)
    if mode == "constant" or not all(sizes.is_static(cells) and cells > 0 for cells in pad[:2]):
        return whole
    # Between its edges, a line is a plain copy.
    width, inner = input.shape[-1], [*margins[:-1], (0, 0)]
    middle = Computed((*whole.shape[:-1], width), whole.dtype, lambda index: padded(index, inner))
    left, right = (views.narrowed(whole, -1, *at) for at in ((0, pad[0]), (pad[0] + width, pad[1])))
    return views.concatenated([left, middle, right], -1)


@lowers(ops.tril, ops.triu)
def _triangle(b: LoopBuilder, *, input: Array, diagonal: Size) -> Array:
    keeps = operator.le if b.node.target is ops.tril else operator.ge
    return result(b, lambda i: where(keeps(i[-1] - i[-2], diagonal), input[i], 0))


@lowers(ops.windows, requires=[has_dims])
def _windows(b: LoopBuilder, *, input: Array, dimension: int, step: Size, **_: Any) -> Array:
    dim = dimension % input.rank
    return views.indexed(
        input, b.result.shape, lambda i: views.put(i[:-1], dim, i[dim] * step + i[-1])
    )


@lowers(ops.diagonal)
def _diagonal(b: LoopBuilder, *, input: Array, offset: Size, dim1: int, dim2: int) -> Array:
    starts = {
        dim1 % input.rank: b.env.maximum(-offset, 0),
        dim2 % input.rank: b.env.maximum(offset, 0),
    }

    def source(index: Index) -> list[Expr]:
        others = iter(index)
        return [index[-1] + starts[d] if d in starts else next(others) for d in range(input.rank)]

    return views.indexed(input, b.result.shape, source)


@dataclasses.dataclass(frozen=True)
class Axis:
    """How a window slides along one dim."""

    size: Size
    kernel: Size
    stride: Size
    padding: Size
    dilation: Size = 1

    @property
    def places(self) -> Size:
        reach = self.dilation * (self.kernel - 1) + 1
        return sizes.floor_div(self.size + 2 * self.padding - reach, self.stride) + 1

    def cell(self, place: Expr, tap: Expr) -> Expr:
        return place * self.stride + tap * self.dilation - self.padding


def cell_or(array: Array, lead: Index, cells: Sequence[Expr], outside: float) -> Expr:
    """`array[*lead, *cells]`, or `outside` where the cells are not in it. It must have some."""
    inside, source = expr.const(True, torch.bool), list(lead)
    for cell, size in zip(cells, array.shape[len(lead) :], strict=True):
        inside = inside & (cell >= 0) & (cell < size)
        source.append(expr.clamped(cell, size))
    return where(inside, array[source], outside)


@lowers(ops.im2col)
def _im2col(
    b: LoopBuilder, *, input: Array, kernel_size: Any, dilation: Any, padding: Any, stride: Any
) -> Array:
    b.expect_elements(*input.shape[-2:])
    y, x = map(Axis, input.shape[-2:], kernel_size, stride, padding, dilation)

    def patch(index: Index) -> Expr:
        channel, i, j = views.unraveled(index[-2], (input.shape[-3], *kernel_size))
        row, column = views.unraveled(index[-1], (y.places, x.places))
        return cell_or(input, (*index[:-2], channel), [y.cell(row, i), x.cell(column, j)], 0)

    return result(b, patch)


def overlapped(patches: Array, axes: Sequence[Axis]) -> Array:
    """Undo the sliding of a window: add each tap of each place to the cell that it lies on.

    `patches` is [lead..., taps..., places...], and the result is [lead..., cells...].
    """
    rank, dtype = len(axes), patches.dtype
    # Without dilation, only every stride-th tap can lie on a given cell.
    steps = [axis.stride if axis.dilation == 1 else 1 for axis in axes]
    counts = [sizes.floor_div(a.kernel + s - 1, s) for a, s in zip(axes, steps, strict=True)]

    def total(index: Index) -> Expr:
        def term(turns: Index) -> Expr:
            inside, taps, places = expr.const(True, torch.bool), [], []
            for axis, step, turn, cell in zip(axes, steps, turns, index[-rank:], strict=True):
                taps.append((cell + axis.padding) % step + turn * step)
                # Kept from going negative, by a whole number of strides.
                spare = 0 if step == axis.stride == axis.kernel else axis.kernel * axis.dilation
                start = cell + axis.padding - taps[-1] * axis.dilation + spare * axis.stride
                places.append(start // axis.stride - spare)
                inside &= start % axis.stride <= 0
            value = cell_or(patches, index[:-rank], [*taps, *places], 0)
            return where(inside, value, 0).to(widened(dtype))

        return expr.reduce("add", counts, term).to(dtype)

    return Computed((*patches.shape[: -2 * rank], *(axis.size for axis in axes)), dtype, total)


@lowers(ops.col2im, requires=[is_floating])
def _col2im(b: LoopBuilder, *, input: Array, output_size: Any, **window: Any) -> Array:
    b.expect_elements(input.shape[-1])
    geometry = (window[name] for name in ("kernel_size", "stride", "padding", "dilation"))
    y, x = map(Axis, output_size, *geometry)
    shape = (*b.result.shape[:-2], y.kernel, x.kernel, y.places, x.places)
    return overlapped(views.reshaped(input, shape), [y, x])


@lowers(ops.full, ops.full_like)
def _full(b: LoopBuilder, *, fill_value: Any, **_: Any) -> Array:
    dtype: Any = b.result.dtype
    return views.filled(b.result.shape, fill_value, dtype)


def _holds_few_numbers(node: fx.Node) -> str | None:
    if any(map(analysis.dtype_of, node.all_input_nodes)):
        return "its data holds tensors"
    return None if sizes.product(symbolic(node).shape) <= 64 else "it lists over 64 numbers"


@lowers(ops.tensor, requires=[_holds_few_numbers])
def _tensor(b: LoopBuilder, *, data: Any, **_: Any) -> Array:
    dtype: Any = b.result.dtype

    def pick(items: Any, index: Index) -> Expr:
        if not index:
            return expr.const(items, dtype)
        chosen = pick(items[0], index[1:])
        for position, item in enumerate(items[1:], 1):
            chosen = where(apply("eq", index[0], position), pick(item, index[1:]), chosen)
        return chosen

    return result(b, lambda index: pick(data, index))


def _has_no_tensor_operand(node: fx.Node) -> str | None:
    return "its ends are tensors" if any(map(analysis.dtype_of, node.all_input_nodes)) else None


@lowers(ops.arange, requires=[_has_no_tensor_operand])
def _arange(b: LoopBuilder, *, start: Any, step: Any, **_: Any) -> Array:
    dtype: Any = b.result.dtype
    has_floats = isinstance(start, float) or isinstance(step, float)
    # For a range of integers, torch drops the fractions first.
    kind = torch.float32 if dtype.is_floating_point and has_floats else expr.INDEX
    return result(b, lambda i: i[0].to(kind) * step + start)


@lowers(ops.linspace, requires=[is_floating, _has_no_tensor_operand])
def _linspace(b: LoopBuilder, *, start: Any, end: Any, steps: Size, **_: Any) -> Array:
    first, last = (expr.const(x, torch.float32) for x in (start, end))
    step = (last - first) / b.env.maximum(steps - 1, 1)

    def point(index: Index) -> Expr:
        up, down = index[0].to(torch.float32), (-index[0] + (steps - 1)).to(torch.float32)
        # As in eager, a middle point is counted from the end, unless it is the only one.
        return where(up < apply("maximum", down, 1), first + step * up, last - step * down)

    return result(b, point)
