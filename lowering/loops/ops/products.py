"""Products of any shape, in terms of the backend's batched matrix product."""

from __future__ import annotations

import functools
import math
import operator
import string
from collections.abc import Sequence
from typing import Any

import torch

from acc import acc_ops as ops
from lowering.loops import expr, views
from lowering.loops.arrays import Array, Computed, Index
from lowering.loops.loop_builder import LoopBuilder, is_empty
from lowering.loops.ops.pointwise import activated
from lowering.loops.ops.table import element, lowers, widened
from passes.shapes import sizes
from passes.shapes.rules.table import broadcast
from passes.shapes.sizes import Size


def _product(b: LoopBuilder, left: Array, right: Array) -> Array:
    """Of [batch..., m, k] and [batch..., k, n], whose batch dims broadcast."""
    batch = tuple(broadcast(b.env, left.shape[:-2], right.shape[:-2]))
    left, right = (views.broadcast(x, (*batch, *x.shape[-2:])) for x in (left, right))
    is_heavy = left.dtype.is_floating_point and not is_empty(left, right)
    return b.matmul(left, right) if is_heavy else in_loops(left, right)


def in_loops(left: Array, right: Array) -> Array:
    """The product as a reduction, of operands with equal batch dims."""

    def dot(i: Index) -> expr.Expr:
        return expr.reduce(
            "add", left.shape[-1:], lambda k: left[(*i[:-1], *k)] * right[(*i[:-2], *k, i[-1])]
        )

    return Computed((*left.shape[:-1], right.shape[-1]), left.dtype, dot)


@lowers(ops.matmul)
def matmul(b: LoopBuilder, *, input: Array, other: Array) -> Array:
    left = views.as_matrix(input) if input.rank == 1 or other.rank <= 2 else input
    right = views.reshaped(other, (*other.shape, 1)) if other.rank == 1 else other
    return views.reshaped(_product(b, left, right), b.result.shape)


def summed(array: Array, *addends: Array | None) -> Array:
    """The addends broadcast against the array."""
    terms, dtype = [array, *filter(None, addends)], array.dtype

    def total(index: Index) -> expr.Expr:
        values = (element(term, index, array.shape, widened(dtype)) for term in terms)
        return functools.reduce(operator.add, values).to(dtype)

    return Computed(array.shape, dtype, total) if len(terms) > 1 else array


@lowers(ops.linear, ops.fused_linear)
def linear(
    b: LoopBuilder,
    *,
    input: Array,
    weight: Array,
    bias: Any,
    residual: Any = None,
    activation: Any = None,
) -> Array:
    product = matmul(b, input=input, other=views.permuted(weight, range(weight.rank)[::-1]))
    return activated(summed(product, bias, residual), activation)


def by_head(
    b: LoopBuilder, query: Array, key: Array, value: Array, mask: Array | None
) -> tuple[Array, Array, Array, Array | None]:
    """The operands of attention as [batch][head][row][column]. Keys and values keep their heads."""
    *lead, heads, queries, _ = (1, *b.result.shape)

    def spread(array: Array, *inner: Size) -> Array:
        whole = views.broadcast(array, (*lead, *inner))
        return views.reshaped(whole, (sizes.product(lead), *inner))

    return (
        spread(query, heads, queries, query.shape[-1]),
        spread(key, *(1, *key.shape)[-3:]),
        spread(value, *(1, *value.shape)[-3:]),
        mask and spread(mask, heads, queries, key.shape[-2]),
    )


def additive(mask: Array) -> Array:
    """An attention mask as what is added to the scores."""
    if mask.dtype != torch.bool:
        return mask
    zero = expr.const(0, torch.float32)
    return Computed(mask.shape, torch.float32, lambda i: expr.where(mask[i], zero, -math.inf))


def _labels(equation: str, operands: Sequence[Array]) -> tuple[list[str], str]:
    """The subscripts of each operand and of the result, with digits in place of ellipses."""
    given, arrow, wanted = equation.partition("->")
    terms = given.split(",")
    hidden = [
        x.rank - len(term) + 3 for term, x in zip(terms, operands, strict=True) if "..." in term
    ]
    dots = string.digits[: max(hidden, default=0)]
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    spelled = [
        term.replace("...", dots[len(dots) - (x.rank - len(term) + 3) :])
        for term, x in zip(terms, operands, strict=True)
    ]
    return spelled, wanted.replace("...", dots)


@lowers(ops.einsum)
def _einsum(b: LoopBuilder, *, equation: str, operands: Sequence[Array]) -> Array:
    terms, wanted = _labels(equation, operands)
    operands = [views.cast(each, b.result.dtype) for each in operands]  # type: ignore[arg-type]
    extents: dict[str, Any] = {}
    for term, operand in zip(terms, operands, strict=True):
        for label, size in zip(term, operand.shape, strict=True):
            extents[label] = b.env.broadcast(extents.get(label, size), size)

    def arranged(array: Array, own: str, *groups: Sequence[str]) -> Array:
        """With a dim for each group of labels, and summed over the labels that are in none."""
        kept = [label for group in groups for label in group]
        dropped = [label for label in dict.fromkeys(own) if label not in kept]

        def total(index: Index) -> expr.Expr:
            def term(along: Index) -> expr.Expr:
                at = dict(zip([*kept, *dropped], (*index, *along), strict=True))
                full = tuple(extents[label] for label in own)
                return element(array, tuple(at[label] for label in own), full, widened(array.dtype))

            return expr.reduce("add", [extents[label] for label in dropped], term).to(array.dtype)

        whole = Computed(tuple(extents[label] for label in kept), array.dtype, total)
        return views.reshaped(whole, [sizes.product(extents[c] for c in group) for group in groups])

    total, own = operands[0], terms[0]
    for at, (operand, term) in enumerate(zip(operands[1:], terms[1:], strict=True), 2):
        later = wanted + "".join(terms[at:])
        batch, inner = (
            [c for c in extents if c in own and c in term and (c in later) == keep]
            for keep in (True, False)
        )
        rows = [c for c in dict.fromkeys(own) if c not in term and c in later]
        columns = [c for c in dict.fromkeys(term) if c not in own and c in later]
        left = arranged(total, own, *batch, rows, inner)
        product = _product(b, left, arranged(operand, term, *batch, inner, columns))
        own = "".join([*batch, *rows, *columns])
        total = views.reshaped(product, [extents[label] for label in own])
    return arranged(total, own, *wanted)
