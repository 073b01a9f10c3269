"""Splitting a loop into several steps, where that gives the threads or the caches less to wait for.

A piece's length never depends on the number of threads, so neither does any result.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from lowering.backends.cpu.codegen.vectors import price_of
from lowering.loops import expr, views
from lowering.loops.arrays import Buffer, Strided
from lowering.loops.expr import Expr
from lowering.loops.layout import Sample, stride_along
from lowering.loops.nest import Loop, arranged
from passes.shapes import sizes

# In elements. They were timed on Zen 3.
_PIECE = 4096  # fills half of the first cache
_LONG = 8 * _PIECE  # a reduction that pays for another step
_RUN = 64  # adjacent ones, which memory serves as fast as any
_STREAMS = 16  # rows that the prefetcher follows at once
_FEW_ROWS = 16
_LEAST_REUSE, _LEAST_PRICE = 8, 4  # of a value that is worth a table


@dataclass(frozen=True)
class _Cut:
    """A piece has `length` values of the reduction's variable number `at`, and all of the later
    ones. But the last `spared` stay whole, for the pieces to take a vector at a time."""

    at: int
    length: int
    spared: int = 0


@dataclass(frozen=True)
class Stages:
    """Each estimate gives a size its value: at the sample, on a usual call, and on a large one."""

    sample: Sample
    typical: Sample
    large: Sample

    def __call__(self, loop: Loop) -> list[Loop]:
        if loop.may_collide or any(part.op == "scan" for part in expr.parts_of(loop.value)):
            return [loop]
        steps = (step for each in self._in_pieces(loop) for step in self._with_tables(each))
        return list(map(self._reading_once, steps))

    def _reading_once(self, loop: Loop) -> Loop:
        """A few rows that each read all of a large matrix take turns at each part of it."""
        reductions, variables = _reductions(loop), loop.variables
        if len(reductions) != 1 or any(_shared_reductions(loop)):
            return loop
        load = self._main_load(reductions[0])
        for at, var in enumerate(variables):
            if load and var not in load.free and self.typical(var.extent) < _FEW_ROWS:
                if _count(load.free.difference(variables[:at]), self.typical) >= _LONG:
                    return dataclasses.replace(loop, variables=(*views.put(variables, at), var))
        return loop

    def _in_pieces(self, loop: Loop) -> list[Loop]:
        """Reductions that elements share get loops of their own, and long ones two."""
        if not any(self._cut(each, loop) for each in _reductions(loop)):
            return [loop]
        steps: list[Loop] = []
        while (shared := next(_shared_reductions(loop), None)) is not None:
            own, stored = self._stored(shared, loop.variables, loop)
            steps += self._in_pieces(own)
            loop = self._replaced(loop, {shared: stored})
        joined = {}
        for reduction in _reductions(loop):
            if cut := self._cut(reduction, loop):
                pieces, joined[reduction] = self._pieces(reduction, cut, loop)
                steps.append(pieces)
        loop = self._replaced(loop, joined)
        return [*steps, *dataclasses.replace(self, large=self.typical)._in_pieces(loop)]

    def _cut(self, reduction: Expr, loop: Loop) -> _Cut | None:
        over, rows = reduction.args[1:], list(reduction.free)
        # A dynamic size may be large. One more step costs little, but a norm would take five.
        estimate = self.typical if any(_shared_reductions(loop)) else self.large
        if (load := self._main_load(reduction)) is not None:
            strides = [stride_along(var, load.args[0], self.typical) for var in over]
            finest = min(filter(None, (self._stride(var, load) for var in rows)), default=None)
            outer = [at for at, stride in enumerate(strides) if finest and stride > finest]
            if outer and _count(over[outer[-1] + 1 :], self.typical) < _RUN:
                stride, down = strides[outer[-1]], over[: outer[-1] + 1]
                is_window = _count(load.free, self.typical) > 2 * self.typical(load.value.count)
                if not is_window and _count(down, estimate) * stride >= 2 * _LONG:
                    cut = _cut_for(down, max(_STREAMS, _PIECE // stride), estimate, self.typical)
                    return cut and dataclasses.replace(cut, spared=len(over) - len(down))
        is_surely_long = _count(over, self.typical) >= _LONG
        is_few = _count(rows, self.sample if is_surely_long else self.typical) < _FEW_ROWS
        if is_few and _count(over, estimate) >= _LONG:
            return _cut_for(over, _PIECE, estimate, self.typical)
        return None

    def _main_load(self, reduction: Expr) -> Expr | None:
        over = reduction.args[1:]
        loads = (p for p in expr.parts_of(reduction) if p.op == "load" and p.free & {*over})
        return max(loads, key=lambda load: _count(load.free, self.typical), default=None)

    def _stride(self, var: Expr, load: Expr) -> int:
        return stride_along(var, load.args[0], self.typical)

    def _pieces(self, reduction: Expr, cut: _Cut, loop: Loop) -> tuple[Loop, Expr]:
        """The loop over whole pieces, and the reduction of their results and of what is left."""
        (body, *over), op, length = reduction.args, reduction.value, cut.length
        end = len(over) - cut.spared
        outer, var, inner, spared = over[: cut.at], over[cut.at], over[cut.at + 1 : end], over[end:]
        count = sizes.floor_div(var.extent, length)
        extents = [count, length, sizes.simplest(var.extent - count * length)]
        piece, within, left = expr.variables(extents, fresh=True)

        def reduced(index: Expr, *along: Expr) -> Expr:
            (term,) = expr.substituted([body], {var: index})
            return expr.reduction(op, term, [each for each in along if each.op == "var"])

        partial = reduced(piece * length + within, within, *inner)
        order = [*loop.variables, *outer, piece, *spared]
        if (load := self._main_load(partial)) is not None:
            # What reads the same memory again goes just inside the piece, while that is in cache.
            order.sort(key=lambda v: -(self._stride(v, load) or self._stride(piece, load) - 0.5))
        pieces, stored = self._stored(partial, order, loop)
        whole = expr.reduction(
            op, stored, [*outer, piece, *spared] if count != 1 else [*outer, *spared]
        )
        if extents[-1] != 0:
            whole = expr.apply(
                op, whole, reduced(left + count * length, *outer, left, *inner, *spared)
            )
        return pieces, whole

    def _with_tables(self, loop: Loop) -> list[Loop]:
        """What the innermost loop computes again and again is looked up, such as a resize's taps.

        A short innermost loop may join the next, once both step through such tables as one.
        """
        if _count(loop.variables, self.typical) < _PIECE:
            return [loop]
        pair, last = loop.variables[-2:], loop.variables[-1:]
        if len(pair) == 2 and _count(last, self.typical) < _RUN:
            parts = [
                p for p in self._repeated(loop, pair) if p.op != "load" or not p.free >= {*pair}
            ]
            steps = self._looking_up(parts, loop, pair)
            if len(steps[-1].variables) < len(loop.variables):
                return steps
        return self._looking_up(filter(_is_dear, self._repeated(loop, last)), loop, last)

    def _repeated(self, loop: Loop, inner: Sequence[Expr]) -> Iterator[Expr]:
        """The largest parts that the inner variables change, and enough of the others do not."""
        pending, seen = [loop.value], set()
        while pending:
            if (part := pending.pop()) in seen or part.free.isdisjoint(inner):
                continue
            seen.add(part)
            others = [var for var in loop.variables if var not in (*inner, *part.free)]
            is_whole = part.op not in ("linear", "var") and part.free <= {*loop.variables}
            if is_whole and _count(others, self.typical) >= _LEAST_REUSE:
                yield part
            else:
                pending += part.args

    def _looking_up(self, parts: Iterable[Expr], loop: Loop, inner: Sequence[Expr]) -> list[Loop]:
        tables = {part: self._stored(part, loop.variables, loop, inner) for part in parts}
        if tables:
            loop = self._replaced(loop, {part: stored for part, (_, stored) in tables.items()})
        return [*(table for table, _ in tables.values()), loop]

    def _stored(
        self, value: Expr, order: Sequence[Expr], origin: Loop, also: Sequence[Expr] = ()
    ) -> tuple[Loop, Expr]:
        over = tuple(var for var in order if var in value.free or var in also)
        shape = tuple(var.extent for var in over)
        memory = Strided.dense(Buffer(value.dtype, sizes.product(shape)), shape)
        return arranged(Loop(over, memory[over], value, origin.nodes), self.typical), memory[over]

    def _replaced(self, loop: Loop, replacements: dict[Expr, Expr]) -> Loop:
        done: dict[Expr, Expr] = dict(replacements)
        for part in expr.parts_of(loop.value, skip=replacements):
            done[part] = expr.rebuilt(part, tuple(done[arg] for arg in part.args))
        return arranged(dataclasses.replace(loop, value=done[loop.value]), self.typical)


def _count(variables: Iterable[Expr], estimate: Sample) -> int:
    return math.prod(estimate(var.extent) for var in variables)


def _reductions(loop: Loop) -> list[Expr]:
    """Those that are no other's terms, each after any that it reads."""
    parts = expr.parts_of(loop.value)
    return [part for part in parts if part.op == "reduce" and part.free <= {*loop.variables}]


def _shared_reductions(loop: Loop) -> Iterator[Expr]:
    """Those whose result several elements read, or another reduction does."""
    reductions = _reductions(loop)
    read = set(expr.parts_of(*(each.args[0] for each in reductions)))
    return (each for each in reductions if each in read or len(each.free) < len(loop.variables))


def _cut_for(over: Sequence[Expr], terms: int, estimate: Sample, typical: Sample) -> _Cut | None:
    """Pieces of about so many terms. What is left of an inner variable would be much to leave to
    the last step, so that is cut only if it has many pieces."""
    for at in reversed(range(len(over))):
        extent = over[at].extent
        if (typical if at else estimate)(extent) >= (8 if at else 4) * terms or terms == 1:
            return _Cut(at, terms)
        terms = -(-terms // max(typical(extent), 1))
    return None


def _is_dear(value: Expr) -> bool:
    """An index that is loaded would hide that it mostly steps evenly."""
    parts = [part for part in expr.parts_of(value) if part.free]
    is_index = all(part.dtype in (expr.INDEX, torch.bool) for part in parts)
    return not is_index and sum(price_of(p) for p in parts if p.op != "load") >= _LEAST_PRICE
