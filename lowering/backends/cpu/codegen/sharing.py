"""Choosing how the threads divide a loop nest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lowering.backends.cpu.codegen.strides import step_of
from lowering.loops import expr
from lowering.loops.expr import Expr
from lowering.loops.layout import Sample
from lowering.loops.nest import Loop
from passes.shapes import sizes
from passes.shapes.sizes import Size

_ENOUGH_TURNS = 512  # for 64 threads to get nearly equal parts
_LEAST_WORK = 256  # elements, below which a turn is not divided further
_FEW_TURNS = 16
_LEAST_ROW = 32  # elements that pay for a test of their owner, which is hard to predict


@dataclass(frozen=True)
class Level:
    """One loop of a nest. It takes `unit` values of its variable in a turn, as C spells `step`."""

    var: Expr
    unit: int = 1
    step: str = "1"

    @property
    def turns(self) -> Size:
        return sizes.floor_div(self.var.extent + (self.unit - 1), self.unit)


def shared_levels(loop: Loop, levels: Sequence[Level], typical: Sample) -> list[Level]:
    """The loops whose turns are counted as one range, of which each thread takes a part. A dynamic
    size may be 1, so it never counts as enough."""
    parts = [part for part in expr.parts_of(loop.value) if part.op in ("reduce", "scan")]
    terms = sum(typical(sizes.product(v.extent for v in part.args[1:])) for part in parts)

    def is_independent(var: Expr) -> bool:
        is_own = (var is not p.args[1] if p.op == "scan" else var in p.free for p in parts)
        return all(is_own) and (var in loop.apart or not loop.may_collide)

    shared: list[Level] = []
    turns = 1
    for at, level in enumerate(levels):
        inside = sizes.product(inner.var.extent for inner in levels[at:])
        is_small = sizes.is_static(inside) and inside * (terms + 1) <= _LEAST_WORK
        if turns >= _ENOUGH_TURNS or (shared and is_small):
            break
        if is_independent(level.var):
            shared.append(level)
            turns *= level.turns if sizes.is_static(level.turns) else 1
    return shared


def owned_rows(loop: Loop, typical: Sample) -> int | None:
    """For a scatter of whole rows: the number of outer loops. Every thread runs those, and writes
    only the rows that it owns, so each row is still written in order."""
    ordered = [at for at, var in enumerate(loop.variables) if var not in loop.apart]
    if not (loop.may_collide and ordered):
        return None
    outer, row = loop.variables[: ordered[0]], loop.variables[ordered[-1] + 1 :]
    if any(step_of(loop.target.args[0], var) is None for var in row):
        return None  # each element has an index of its own, so the first does not speak for them
    turns, length = (typical(sizes.product(var.extent for var in each)) for each in (outer, row))
    return ordered[-1] + 1 if turns < _FEW_TURNS and length >= _LEAST_ROW else None
