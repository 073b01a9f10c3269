"""Pooling and interpolation, with torch's choice of cells."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from acc import acc_ops as ops
from lowering.kit.checks import argument_in, is_number
from lowering.loops import expr, views
from lowering.loops.arrays import Array, Computed, Index
from lowering.loops.expr import Expr, apply, where
from lowering.loops.loop_builder import LoopBuilder
from lowering.loops.ops import reductions
from lowering.loops.ops.movement import Axis, cell_or
from lowering.loops.ops.pointwise import maximum, minimum
from lowering.loops.ops.table import is_floating, lowers, result, widened
from passes.shapes import shape_of, sizes
from passes.shapes.sizes import Size

FLOAT = torch.float32
_MAX_UNROLLED = 9


def _joined(op: str, extents: Sequence[Size], term: Callable[[Index], Expr]) -> Expr:
    """A small window is written out, so that its addresses are worked out once for all channels."""
    if not sizes.is_static(*extents) or math.prod(extents) > _MAX_UNROLLED:
        return expr.reduce(op, extents, term)
    terms = (term(tuple(map(expr.const, taps))) for taps in itertools.product(*map(range, extents)))
    return functools.reduce(functools.partial(apply, op), terms)


@lowers(ops.max_pool1d, ops.max_pool2d, ops.max_pool3d)
@lowers(ops.avg_pool1d, ops.avg_pool2d, ops.avg_pool3d, requires=[is_floating])
def pool(
    b: LoopBuilder, *, input: Array, kernel_size: Any, stride: Any, padding: Any, **options: Any
) -> Array:
    rank, is_max = len(kernel_size), "dilation" in options
    b.expect_elements(*input.shape[-rank:])
    dilation = options.get("dilation", (1,) * rank)
    axes = list(map(Axis, input.shape[-rank:], kernel_size, stride, padding, dilation))

    def pooled(index: Index) -> Expr:
        def cell(taps: Index) -> Expr:
            cells = list(map(Axis.cell, axes, index[-rank:], taps))
            outside = expr.identity("maximum", input.dtype).value if is_max else 0
            return cell_or(input, index[:-rank], cells, outside).to(widened(input.dtype))

        total = _joined("maximum" if is_max else "add", kernel_size, cell)
        if is_max:
            return total
        count = expr.const(1)
        for axis, place in zip(axes, index[-rank:], strict=True):
            margin = axis.padding if options["count_include_pad"] else 0
            start = axis.cell(place, expr.const(0))
            count *= minimum(start + axis.kernel, axis.size + margin) - maximum(start, -margin)
        return total / (options["divisor_override"] or count.to(total.dtype))

    return result(b, pooled)


@lowers(
    *(ops.adaptive_avg_pool1d, ops.adaptive_avg_pool2d, ops.adaptive_avg_pool3d),
    ops.adaptive_max_pool2d,
    requires=[is_floating],
)
def adaptive_pool(b: LoopBuilder, *, input: Array, output_size: Sequence[Size]) -> Array:
    rank, is_max = len(output_size), b.node.target is ops.adaptive_max_pool2d
    axes = list(zip(input.shape[-rank:], output_size, strict=True))
    if 0 in output_size:
        return result(b, lambda _: expr.const(0))
    b.expect_elements(*input.shape[-rank:], *output_size)
    if not is_max and all(places == 1 for places in output_size):
        return reductions.total(b, input, range(-rank, 0), is_mean=True)
    even = [expr.exactly(size, places) for size, places in axes]
    widest = [
        e or sizes.floor_div(n, places) + 2 for e, (n, places) in zip(even, axes, strict=True)
    ]

    def pooled(index: Index) -> Expr:
        spans = [
            (i * width, expr.const(width))
            if width
            else (start := i * size // places, (i * size + (size + places - 1)) // places - start)
            for i, width, (size, places) in zip(index[-rank:], even, axes, strict=True)
        ]

        def cell(taps: Index) -> Expr:
            inside, at = expr.const(True, torch.bool), list(index[:-rank])
            for tap, (start, length), (size, _) in zip(taps, spans, axes, strict=True):
                inside &= tap < length
                at.append(expr.clamped(start + tap, size))
            return where(inside, input[at].to(widened(input.dtype)), -math.inf if is_max else 0)

        total = expr.reduce("maximum" if is_max else "add", widest, cell)
        count = functools.reduce(operator.mul, (length for _, length in spans))
        return total if is_max else total / count.to(total.dtype)

    return result(b, pooled)


Taps = list[tuple[Expr, Expr | None]]  # each cell that an output blends, and its weight


def _taps(mode: str, i: Expr, size: Size, places: Size, factor: Any, align_corners: bool) -> Taps:
    if sizes.same(size, places):
        return [(i, None)]
    if mode == "nearest" and (whole := expr.exactly(places, size)) in (2, 4, 8):
        if factor in (None, whole):
            return [(i // whole, None)]
    if align_corners:
        scale = expr.const(size - 1, FLOAT) / maximum(expr.const(places - 1, FLOAT), 1)
    else:
        scale = expr.const(1 / factor, FLOAT) if factor else expr.const(size, FLOAT) / places
    at = i.to(FLOAT)
    if mode.startswith("nearest"):
        cell = (at if mode == "nearest" else at + 0.5) * scale
        return [(expr.clamped(cell.to(expr.INDEX), size), None)]
    source = at * scale if align_corners else (at + 0.5) * scale - 0.5
    source = source if mode == "bicubic" else maximum(source, 0)
    below = minimum(apply("floor", source), expr.const(size - 1, FLOAT))
    cell, t = below.to(expr.INDEX), minimum(source - below, 1)
    if mode == "bicubic":
        weights = enumerate(cubic_weights(t), start=-1)
        return [(expr.clamped(cell + step, size), weight) for step, weight in weights]
    # On a call that keeps the size, a NaN must not reach the neighbour that gives it a weight of 0.
    differs = apply("ne", expr.const(size), places).to(expr.INDEX)
    step = 1 if sizes.is_static(size, places) else differs
    return [(expr.clamped(cell, size), 1 - t), (expr.clamped(cell + step, size), t)]


def cubic_weights(t: Expr) -> list[Expr]:
    """Of four cells, for a place that is `t` past the second."""
    return [_cubic_far(t + 1), _cubic_near(t), _cubic_near(1 - t), _cubic_far(2 - t)]


# Keys' cubic convolution, with a = -0.75, at distances up to 1 and from 1 to 2.
def _cubic_near(x: Expr) -> Expr:
    return (x * 1.25 - 2.25) * x * x + 1


def _cubic_far(x: Expr) -> Expr:
    return ((x * -0.75 + 3.75) * x - 6) * x + 3


def _axes(node: fx.Node) -> list[tuple[Size, Size, Any]]:
    """The old size, the new size, and the factor that places the cells if the sizes do not."""
    old, new = shape_of(node.kwargs["input"])[2:], shape_of(node)[2:]
    factors = None if node.kwargs["recompute_scale_factor"] else node.kwargs["scale_factor"]
    each = factors if isinstance(factors, tuple | list) else [factors] * len(new)
    return list(zip(old, new, each, strict=True))


def _shortcuts(node: fx.Node) -> list[tuple[Size, Size]]:
    """Sizes that must differ. If a new size rounds down to the old one, or to twice that, some of
    torch's kernels ignore the factor, and others do not."""
    multiples = {"nearest": (1, 2), "area": ()}.get(str(node.kwargs["mode"]), (1,))
    return [
        (places, size * multiple)
        for size, places, factor in _axes(node)
        for multiple in multiples
        if factor and multiple < factor < multiple + 1
    ]


def _takes_no_shortcut(node: fx.Node) -> str | None:
    rounds = any(sizes.same(*pair) for pair in _shortcuts(node))
    return "its size rounds to a multiple that its factor is not" if rounds else None


_MODES = ("nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area")


@lowers(
    ops.interpolate,
    requires=[
        is_floating,
        argument_in("antialias", False),
        argument_in("mode", *_MODES),
        is_number("scale_factor"),
        _takes_no_shortcut,
    ],
)
def _interpolate(b: LoopBuilder, *, input: Array, mode: str, align_corners: Any, **_: Any) -> Array:
    if mode == "area":
        return adaptive_pool(b, input=input, output_size=b.result.shape[2:])
    axes = _axes(b.node)
    b.expect_elements(*input.shape[2:])
    for pair in _shortcuts(b.node):
        b.expect("ne", *pair)

    def along(array: Array, dims: Sequence[int]) -> Array:
        def blended(index: Index, dims: Sequence[int] = dims) -> Expr:
            if not dims:
                return array[index].to(widened(input.dtype))
            dim, *later = dims
            terms = []
            for cell, weight in _taps(mode, index[dim], *axes[dim - 2], bool(align_corners)):
                value = blended(views.put(index, dim, cell), later)
                terms.append(value if weight is None else value * weight)
            return functools.reduce(operator.add, terms)

        shape = tuple(b.result.shape[d] if d in dims else n for d, n in enumerate(array.shape))
        return Computed(shape, widened(input.dtype), blended)

    # With four taps to an axis, it pays to keep the rows that one has blended for the next.
    is_separate = mode == "bicubic"
    blend = along(along(input, [3]), [2]) if is_separate else along(input, range(2, input.rank))
    return views.cast(blend, input.dtype)
