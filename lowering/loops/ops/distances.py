"""The distances between all pairs of two sets of points."""

from __future__ import annotations

import math

import torch

from acc import acc_ops as ops
from lowering.kit.checks import dtype_in, is_number
from lowering.loops import expr, views
from lowering.loops.arrays import Array, Computed, Index
from lowering.loops.expr import Expr, apply, where
from lowering.loops.loop_builder import LoopBuilder
from lowering.loops.ops import products
from lowering.loops.ops.pointwise import is_nan, maximum, minimum, power
from lowering.loops.ops.table import lowers, result

_FEW = 25  # points in each set, up to which torch subtracts them


@lowers(ops.cdist, requires=[dtype_in(torch.float32), is_number("p")])
def _cdist(b: LoopBuilder, *, input: Array, other: Array, p: float, compute_mode: str) -> Array:
    *batch, rows, columns = shape = b.result.shape
    left, right = (views.broadcast(x, (*batch, *x.shape[-2:])) for x in (input, other))
    are_few = [b.env.decide("le", count, _FEW) for count in (rows, columns)]
    if_necessary = compute_mode.endswith("if_necessary")
    if p != 2 or compute_mode.startswith("donot") or (if_necessary and all(are_few)):
        return result(b, lambda i: _by_differences(left, right, i, p))
    by_product = _by_product(b, left, right)
    if not if_necessary or False in are_few:
        return by_product
    # The product cancels, so a call with few points must not take it. Those cost little.
    corner = (*batch, b.env.minimum(rows, _FEW), b.env.minimum(columns, _FEW))
    b.expect_elements(rows, columns)
    exact = Computed(corner, left.dtype, lambda i: _by_differences(left, right, i, p), True)
    is_small = (expr.const(rows) <= _FEW) & (expr.const(columns) <= _FEW)
    return result(
        b, lambda i: where(is_small, exact[views.spread(i, shape, corner)], by_product[i])
    )


def _by_differences(left: Array, right: Array, index: Index, p: float) -> Expr:
    *batch, row, column = index

    def term(k: Index) -> Expr:
        gap = apply("abs", left[(*batch, row, *k)] - right[(*batch, column, *k)])
        if math.isinf(p):
            return where(is_nan(gap), 0, gap)  # as torch has it
        return minimum(apply("ceil", gap), 1) if p == 0 else power(gap, p)

    if math.isinf(p):
        return maximum(expr.reduce("maximum", left.shape[-1:], term), 0)
    return power(expr.reduce("add", left.shape[-1:], term), 1 / (p or 1))


def _by_product(b: LoopBuilder, left: Array, right: Array) -> Array:
    """|x - y|² = |x|² + |y|² - 2 x·y"""

    def squares(points: Array) -> Array:
        def total(i: Index) -> Expr:
            return expr.reduce("add", points.shape[-1:], lambda k: power(points[(*i, *k)], 2))

        return Computed(points.shape[:-1], points.dtype, total)

    dots = products.matmul(b, input=left, other=views.moved(right, -1, -2))
    xx, yy = squares(left), squares(right)
    return result(
        b, lambda i: apply("sqrt", maximum(dots[i] * -2 + xx[i[:-1]] + yy[(*i[:-2], i[-1])], 0))
    )
