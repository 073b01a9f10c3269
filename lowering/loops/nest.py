"""The loops of one step: split so that no index divides, ordered by memory, and merged."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from lowering.loops import expr
from lowering.loops.expr import Expr
from lowering.loops.layout import Sample, stride_along
from passes.shapes import sizes
from passes.shapes.sizes import Size


@dataclass(frozen=True)
class Loop:
    """For every value of the variables, outermost first: store `value` where `target` would load.

    `may_collide` and `combine` are as in `arrays.Piece`, but elements that differ in a variable of
    `apart` never collide. Variables that a reduction does not depend on come after those that it
    does, so it can be hoisted out of their loops.
    """

    variables: tuple[Expr, ...]
    target: Expr
    value: Expr
    nodes: tuple[str, ...]
    may_collide: bool = False
    combine: str | None = None
    apart: frozenset[Expr] = frozenset()


def arranged(loop: Loop, typical: Sample) -> Loop:
    over, target, value = list(loop.variables), loop.target, loop.value
    if not loop.apart:
        over, (target, value) = _split(over, [target, value])
    if not loop.may_collide:
        shared = [part for part in expr.parts_of(value) if part.op in ("reduce", "scan")]

        def depth(var: Expr) -> tuple[int, int]:
            inside = sum(var is s.args[1] if s.op == "scan" else var not in s.free for s in shared)
            return inside, -stride_along(var, target.args[0], typical)

        over.sort(key=depth)
    if not loop.apart:
        over, (target, value) = _merged(over, [target, value])

    def arrange_reduction(part: Expr) -> Expr:
        if part.op != "reduce":
            return part
        inner, (body,) = _split(part.args[1:], [part.args[0]])
        offsets = [load.args[0] for load in expr.parts_of(body) if load.op == "load"]
        inner.sort(key=lambda v: -max((stride_along(v, at, typical) for at in offsets), default=0))
        inner, (body,) = _merged(inner, [body])
        return expr.reduction(part.value, body, inner)

    value = expr.rewriter(arrange_reduction)(value)
    return dataclasses.replace(loop, variables=tuple(over), target=target, value=value)


def _split(variables: Sequence[Expr], exprs: list[Expr]) -> tuple[list[Expr], list[Expr]]:
    over = list(variables)
    while found := _next_split(over, exprs):
        var, outer_extent, inner_extent = found
        outer, inner = expr.variables([outer_extent, inner_extent], fresh=True)
        at = over.index(var)
        over[at : at + 1] = outer, inner
        exprs = expr.substituted(exprs, {var: outer * inner_extent + inner})
    return over, exprs


def _next_split(over: list[Expr], exprs: list[Expr]) -> tuple[Expr, Size, Size] | None:
    parts = list(expr.parts_of(*exprs))
    scanned = {part.args[1] for part in parts if part.op == "scan"}
    for part in (part for part in parts if part.op == "quot"):
        for var, coefficient in expr.terms_of(part.args[0])[0].items():
            if var not in over or var in scanned:
                continue
            inner = expr.exactly(part.value, coefficient)
            # An index that runs backwards would give two negative extents.
            if inner in (None, 0, 1) or not any(map(expr.is_natural, (inner, coefficient))):
                continue
            if (outer := expr.exactly(var.extent, inner)) not in (None, 1):
                return var, outer, inner
    return None


def _merged(over: list[Expr], exprs: list[Expr]) -> tuple[list[Expr], list[Expr]]:
    """Two neighbouring loops are one if every index steps through them as one."""
    indices = _indices(exprs)
    groups = [[var] for var in over[:1]]
    for outer, inner in itertools.pairwise(over):
        if all(sizes.same(t.get(outer, 0), t.get(inner, 0) * inner.extent) for t in indices):
            groups[-1].append(inner)
        else:
            groups.append([inner])
    replacements: dict[Expr, Expr] = {}
    merged = []
    for *outers, inner in groups:
        if outers:
            extent = sizes.product(var.extent for var in (*outers, inner))
            replacements |= dict.fromkeys(outers, expr.const(0))
            replacements[inner] = expr.variables([extent], fresh=True)[0]
        merged.append(replacements.get(inner, inner))
    return merged, expr.substituted(exprs, replacements) if replacements else exprs


def _indices(exprs: list[Expr]) -> list[dict[Expr, Size]]:
    """The terms of each largest linear expression."""
    operands = [a for part in expr.parts_of(*exprs) if part.op != "linear" for a in part.args]
    return [expr.terms_of(index)[0] for index in (*exprs, *operands) if index.dtype == expr.INDEX]
