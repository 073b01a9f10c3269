"""Choosing the variable that a loop, or a reduction, takes a vector at a time.

Every choice is priced, in rough instructions at typical sizes, and the cheapest wins.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from acc.ir.rounding import HALVES
from lowering.backends.cpu.codegen import primitives
from lowering.backends.cpu.codegen.strides import is_adjacent, step_of, usual_step
from lowering.loops import expr
from lowering.loops.expr import Expr
from lowering.loops.layout import Sample
from lowering.loops.nest import Loop

_PRICES = {
    **dict.fromkeys((*expr.FLOAT_FUNCTIONS, "fmod"), 20),
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), 1),
    **dict.fromkeys(("div", "sqrt", "quot"), 4),
    **dict.fromkeys(("where", "maximum", "minimum", "clamp"), 2),
    **dict.fromkeys(("const", "var", "linear"), 0),
}
_A_LANE = 1.5  # to move one between memory and a vector
_A_SHUFFLE = 3  # a load that rearranges its lanes, tests its ends, or is of part of a vector
_A_LATENCY = 3  # of a sum of floats, where each term waits for the last
_LEAST_TILE = 8  # the side below which a transposed load is no faster through a tile
_MOST_TILES = 4  # in one loop, on its stack


def price_of(part: Expr) -> int:
    return _PRICES.get(part.op, 1)


@dataclass(frozen=True)
class Along:
    """If `is_packed`, every value that depends on the variable is a byte, and so is each lane."""

    var: Expr
    width: int
    is_packed: bool = False

    @property
    def step(self) -> str:
        return "BYTE_LANES" if self.is_packed else "LANES"

    def register(self, dtype: torch.dtype) -> primitives.Register:
        return primitives.register_for(dtype, is_packed=self.is_packed)

    def has_form(self, part: Expr) -> bool:
        """Whether a value is made as a vector, and not a lane at a time."""
        if self.is_packed and part.dtype.itemsize > 1:
            return False
        if part.op == "load":
            return (
                is_adjacent(part, self.var) if self.is_packed else bool(usual_step(part, self.var))
            )
        if part.op in ("reduce", "scan"):
            is_long_product = (part.op, part.value, part.dtype) == ("scan", "mul", torch.float32)
            is_plain = part.dtype not in HALVES and not is_long_product
            return is_plain and part.value in self.register(part.dtype).forms
        return part.op in ("var", "linear", "clamp") or self.form(part) is not None

    def form(self, part: Expr) -> str | None:
        return primitives.vector_form(part, is_packed=self.is_packed)


@dataclass(frozen=True)
class Tiling:
    """The `loads` run along `rows`, and the store along the vectors. They meet in tiles."""

    rows: Expr
    loads: tuple[Expr, ...]


class Vectorizer:
    def __init__(self, typical: Sample, lanes: int) -> None:
        self._typical, self._lanes = typical, lanes
        self._across: dict[Expr, Along | None] = {}

    def for_loop(self, loop: Loop, *, may_tile: bool) -> tuple[Along | None, Tiling | None]:
        scanned = {part.args[1] for part in expr.parts_of(loop.value) if part.op == "scan"}
        over = [var for var in reversed(loop.variables) if var.op == "var" and var not in scanned]
        if loop.may_collide:
            over = [v for v in over[:1] if v in loop.apart and is_adjacent(loop.target, v)]
        choices: list[tuple[Along | None, Tiling | None]] = [
            (along, self._tiling(loop, along) if may_tile else None)
            for var in over
            for along in self._ways(var, [loop.value], loop.target)
            if not loop.combine or loop.value.dtype != torch.bool
        ]
        return min([*choices, (None, None)], key=lambda choice: self._price(loop, *choice))

    def for_reduction(self, reduction: Expr) -> Along | None:
        """For one that gives a scalar."""
        if reduction not in self._across:
            body, inner = reduction.args[0], reduction.args[-1]
            ways = (w for w in self._ways(inner, [body]) if w.has_form(reduction))

            def price(along: Along | None) -> float:
                chosen = {along.var: along} if along else {}
                return self._price_within([body], chosen) + self._joining(reduction, chosen)

            self._across[reduction] = min([*ways, None], key=price)
        return self._across[reduction]

    def _ways(
        self, var: Expr, roots: Sequence[Expr], target: Expr | None = None
    ) -> Iterator[Along]:
        packed = Along(var, 4 * self._lanes, is_packed=True)
        values = [*_values(roots, var), *([] if target is None else [target])]
        if all(map(packed.has_form, values)) and all(r.dtype.itemsize == 1 for r in roots):
            yield packed
        along = Along(var, self._lanes)
        if all(along.has_form(part) for part in values if part.op in ("reduce", "scan")):
            yield along

    def _tiling(self, loop: Loop, along: Along) -> Tiling | None:
        parts, var = list(expr.parts_of(loop.value)), along.var
        if loop.may_collide or along.is_packed or any(p.op in ("reduce", "scan") for p in parts):
            return None
        if not is_adjacent(loop.target, var) or self._typical(var.extent) < _LEAST_TILE:
            return None
        strided = [
            part
            for part in _values([loop.value], var)
            if part.op == "load" and step_of(part.args[0], var) and not along.has_form(part)
        ]
        for rows in (v for v in loop.variables if self._typical(v.extent) >= _LEAST_TILE):
            if loads := [load for load in strided if is_adjacent(load, rows)]:
                return Tiling(rows, tuple(loads[:_MOST_TILES]))
        return None

    def _price(self, loop: Loop, along: Along | None, tiling: Tiling | None) -> float:
        chosen = {along.var: along} if along else {}
        store = self._moving(loop.target, along, is_store=True) * self._times(loop.target, chosen)
        return store + self._price_within([loop.value], chosen, tiling.loads if tiling else ())

    def _price_within(
        self, roots: Sequence[Expr], given: Mapping[Expr, Along], tiled: Sequence[Expr] = ()
    ) -> float:
        chosen, total = dict(given), 0.0
        for part in reversed(list(expr.parts_of(*roots))):  # so a reduction precedes its terms
            along = next((each for var, each in chosen.items() if var in part.free), None)
            if part.op == "reduce":
                if along is None and (across := self.for_reduction(part)):
                    chosen[across.var] = across
                total += self._joining(part, chosen)
                continue
            if part.op == "load":
                each = _A_SHUFFLE if part in tiled else self._moving(part, along)
            elif along and not (along.has_form(part) or part.op in ("var", "linear")):
                each = (price_of(part) + _A_LANE) * self._used(along)
            else:
                each = price_of(part) * (2 if along and part.dtype == expr.INDEX else 1)
            total += each * self._times(part, chosen)
        return total

    def _joining(self, reduction: Expr, chosen: Mapping[Expr, Along]) -> float:
        over, times = reduction.args[1:], self._times(reduction, chosen)
        terms = math.prod(self._steps(var, chosen) for var in over)
        if across := chosen.get(over[-1]):
            fold = (
                2 * math.log2(across.width) if reduction.dtype.is_floating_point else across.width
            )
            return times * (terms + fold)
        is_chain = reduction.dtype.is_floating_point and terms > _LEAST_TILE
        return times * terms * (_A_LATENCY if is_chain else 1)

    def _moving(self, load: Expr, along: Along | None, *, is_store: bool = False) -> float:
        if along is None:
            return 1
        if is_adjacent(load, along.var):
            return 1 if self._used(along) == along.width else _A_SHUFFLE
        if along.has_form(load) and not is_store and self._used(along) == along.width:
            return _A_SHUFFLE
        return _A_LANE * self._used(along)

    def _used(self, along: Along) -> int:
        return min(along.width, self._typical(along.var.extent))

    def _times(self, part: Expr, chosen: Mapping[Expr, Along]) -> int:
        return math.prod(self._steps(var, chosen) for var in part.free)

    def _steps(self, var: Expr, chosen: Mapping[Expr, Along]) -> int:
        count = max(self._typical(var.extent), 1)
        return -(-count // chosen[var].width) if var in chosen else count


def _values(roots: Sequence[Expr], var: Expr) -> list[Expr]:
    """The parts that depend on `var`, but for the offsets that step evenly."""
    found: dict[Expr, None] = {}
    pending = list(roots)
    while pending:
        if (part := pending.pop()) not in found and var in part.free:
            found[part] = None
            if part.op != "load" or step_of(part.args[0], var) is None:
                pending += part.args[:1] if part.op in ("reduce", "scan") else part.args
    return list(found)
