"""Sampling an image at the places that a grid names.

The cells and weights of each place are worked out once. An image that is read all over is read with
its channels last, so that each cell is a run of vectors.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from acc import acc_ops as ops
from lowering.kit.checks import dtype_in
from lowering.loops import expr, views
from lowering.loops.arrays import Array, Computed, Index
from lowering.loops.expr import Expr, apply, where
from lowering.loops.loop_builder import LoopBuilder
from lowering.loops.ops import resampling
from lowering.loops.ops.pointwise import is_nan, maximum, minimum
from lowering.loops.ops.table import lowers
from passes.shapes import sizes
from passes.shapes.sizes import Size

FLOAT = torch.float32
_TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}  # along each axis
FEW_CHANNELS = 4  # fewer are not worth a copy that puts them last


@dataclass(frozen=True)
class _Axis:
    """Torch has one kernel for images and one for volumes, which round and take NaN differently."""

    size: Size
    mode: str
    padding: str
    align_corners: bool
    in_volume: bool

    def tap(self, coordinate: Expr, number: int) -> tuple[Expr, Expr]:
        """The cell, or -1 if it is outside, and its weight."""
        at = self._in_cells(coordinate)
        if self.mode == "bicubic":
            below = apply("floor", at)
            cell = self._padded(below + (number - 1))
            weight = resampling.cubic_weights(at - below)[number]
        elif self.mode == "bilinear":
            below = apply("floor", at := self._padded(at))
            cell, weight = below + number, at - below if number else 1 - (at - below)
        else:
            cell, weight = apply("round", self._padded(at)), expr.const(1, FLOAT)
        is_inside = (cell >= 0) & (cell < expr.const(self.size, FLOAT))
        weight = where(is_inside, weight, 0) if self.in_volume else weight
        return where(is_inside, cell, -1).to(torch.int32), weight

    def _in_cells(self, coordinate: Expr) -> Expr:
        if self.align_corners:
            return (coordinate + 1) * (expr.const(self.size - 1, FLOAT) * 0.5)
        return (coordinate + 1) * (expr.const(self.size, FLOAT) * 0.5) - 0.5

    def _padded(self, at: Expr) -> Expr:
        last = expr.const(self.size - 1, FLOAT)
        if self.padding == "zeros":
            return at
        if self.padding == "reflection":
            edge = 0 if self.align_corners else -0.5
            period, away = (last - 2 * edge) * 2, apply("abs", at - edge)
            rest = away - apply("trunc", away / period) * period
            at = minimum(rest, period - rest) + edge
        return where(is_nan(at), last if self.in_volume else 0, minimum(maximum(at, 0), last))


@lowers(ops.grid_sample, requires=[dtype_in(FLOAT)])
def _grid_sample(
    b: LoopBuilder, *, input: Array, grid: Array, mode: str, padding_mode: str, align_corners: Any
) -> Array:
    (_, channels, *sides), places = input.shape, grid.shape[:-1]
    b.expect_elements(*sides)
    has_zeros = padding_mode == "zeros"

    def taps(number: int, size: Size) -> list[tuple[Array, Array]]:
        axis = _Axis(size, mode, padding_mode, bool(align_corners), len(sides) == 3)

        def part(tap: int, which: int, dtype: torch.dtype) -> Array:
            return Computed(places, dtype, lambda i: axis.tap(grid[(*i, number)], tap)[which])

        return [(part(n, 0, torch.int32), part(n, 1, FLOAT)) for n in range(_TAPS[mode])]

    # The grid names the innermost axis first.
    along = [taps(len(sides) - 1 - dim, size) for dim, size in enumerate(sides)]
    plane, reads = sizes.product(sides), sizes.product(places[1:]) * _TAPS[mode] ** len(sides)
    b.expect("lt", plane, 2**31)
    is_worth_a_copy = b.typical(channels) >= FEW_CHANNELS and b.typical(reads) >= b.typical(plane)
    order = (0, *range(2, input.rank), 1) if is_worth_a_copy else None
    image = Computed(input.shape, FLOAT, input.__getitem__, order=order)
    corners = itertools.product(*([cell for cell, _ in each] for each in along))
    offsets = {cells: _offsets(cells, sides) for cells in corners}

    def blended(index: Index, cells: tuple[Array, ...] = ()) -> Expr:
        place = (index[0], *index[2:])
        if len(cells) == len(sides):
            value = image[
                (*index[:2], *views.unraveled(offsets[cells][place].to(expr.INDEX), tuple(sides)))
            ]
            if not (has_zeros or mode == "bilinear"):  # which may reach one cell past the border
                return value
            return where(functools.reduce(operator.and_, (c[place] >= 0 for c in cells)), value, 0)
        terms = [(blended(index, (*cells, c)), w[place]) for c, w in along[len(cells)]]
        if mode == "nearest":
            return terms[0][0]
        return functools.reduce(operator.add, itertools.starmap(operator.mul, terms))

    return Computed(b.result.shape, FLOAT, blended, order=order)


def _offsets(cells: Sequence[Array], sides: Sequence[Size]) -> Array:
    """Where in a plane these cells meet. It is always inside, so a read needs no clamp."""

    def offset(place: Index) -> Expr:
        total = maximum(cells[0][place], 0)
        for cell, size in zip(cells[1:], sides[1:], strict=True):
            total = total * expr.const(size, torch.int32) + maximum(cell[place], 0)
        return total

    return Computed(cells[0].shape, torch.int32, offset)
