"""Sharing out a long reduction. A program takes whole rows, so few rows leave a GPU idle."""

from __future__ import annotations

import dataclasses

from lowering.loops import expr, views
from lowering.loops.arrays import Buffer, Strided
from lowering.loops.expr import Expr
from lowering.loops.layout import Sample
from lowering.loops.nest import Loop
from passes.shapes import sizes

# Estimates, and not measured.
_LONG = 1 << 15  # terms, from which more launches pay
_PIECE = 1 << 12  # terms, at the least, for one program
_PROGRAMS = 512  # that fill a GPU


def split_reductions(loop: Loop, typical: Sample) -> list[Loop]:
    """Loops that reduce pieces, and then `loop`, which reduces their results."""
    before: list[Loop] = []
    if any(part.op == "scan" for part in expr.parts_of(loop.target, loop.value)):
        return [loop]

    def stored(value: Expr, over: list[Expr]) -> Strided:
        shape = tuple(var.extent for var in over)
        memory = Strided.dense(Buffer(value.dtype, sizes.product(shape)), shape)
        before.append(Loop(tuple(over), memory[over], value, loop.nodes))
        return memory

    def split(part: Expr) -> Expr:
        if part.op != "reduce" or not part.free <= set(loop.variables):
            return part
        rows = [var for var in loop.variables if var in part.free]
        count, terms = (
            typical(sizes.product(v.extent for v in vs)) for vs in (rows, part.args[1:])
        )
        pieces = min(terms // _PIECE, _PROGRAMS // max(count, 1))
        if terms < _LONG or pieces < 4:
            return part
        (piece,) = expr.variables([1 << pieces.bit_length() - 1], fresh=True)
        partial = stored(_piece_of(part, piece), [*rows, piece])
        whole = expr.reduce(part.value, [piece.extent], lambda at: partial[(*rows, *at)])
        # A loop that also maps the elements is shared out only once it has no reduction left.
        return whole if len(rows) == len(loop.variables) else stored(whole, rows)[rows]

    rewrite = expr.rewriter(split)
    last = dataclasses.replace(loop, target=rewrite(loop.target), value=rewrite(loop.value))
    return [*before, last]


def _piece_of(reduction: Expr, piece: Expr) -> Expr:
    body, *over = reduction.args
    shape = tuple(var.extent for var in over)
    count = sizes.product(shape)
    length = sizes.floor_div(count + piece.extent - 1, piece.extent)

    def term(along: tuple[Expr, ...]) -> Expr:
        flat = piece * length + along[0]
        index = views.unraveled(expr.clamped(flat, count), shape)
        (value,) = expr.substituted([body], dict(zip(over, index, strict=True)))
        return expr.where(flat < count, value, expr.identity(reduction.value, body.dtype))

    return expr.reduce(reduction.value, [length], term)
