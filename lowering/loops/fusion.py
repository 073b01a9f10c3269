"""Deciding which arrays are stored, and writing the others into the expressions that read them.

The rule is that no arithmetic is done twice. Going from the outputs back, each array learns every
distinct place at which it is read. If those add up to more elements than it has, it is stored.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lowering.loops import expr
from lowering.loops.arrays import Array, Assembled, Computed, Result
from lowering.loops.expr import Expr
from passes.shapes import sizes
from passes.shapes.sizes import Size

_MAX_DEPTH = 48  # arrays fused one into the next, which bounds the size of a loop
_MAX_PLACES = 16  # copies of one array's expression
_MAX_DIVISIONS = 12  # in one index; each that does not cancel makes the next one's sum longer
_INDEX_OPS = ("const", "var", "linear", "quot", "clamp", "read")


@dataclass(frozen=True)
class _Use:
    times: int  # how often it is evaluated, at typical sizes
    depth: int
    is_reduced: bool


class Fusion:
    def __init__(self, outputs: Sequence[Array], typical: Callable[[Size], int]) -> None:
        self.stored: list[Array] = []  # oldest first
        self._typical = typical
        self._is_stored: set[Array] = set()
        self._uses: dict[Array, dict[tuple[Any, Expr], _Use]] = {}
        self._pending: list[tuple[int, Array]] = []
        self._elements: dict[Expr, Expr] = {}
        self._inline = expr.rewriter(self._expand)
        for index, output in enumerate(outputs):
            self._read_whole(index, output)
        while self._pending:
            self._decide(heapq.heappop(self._pending)[1])
        self.stored.reverse()

    def inlined(self, element: Expr) -> Expr:
        """The same value, reading only stored arrays."""
        return self._inline(element)

    def is_read_once(self, array: Array) -> bool:
        return len(self._uses[array]) == 1

    def nodes_in(self, element: Expr) -> tuple[str, ...]:
        """The graph nodes that have been fused into an expression."""
        names: dict[str, None] = {}
        pending, seen = [element], set()
        while pending:
            for read in expr.parts_of(pending.pop()):
                if read.op == "read" and read.value not in self._is_stored and read not in seen:
                    seen.add(read)
                    names |= dict.fromkeys(read.value.nodes)
                    pending.append(self._element(read))
        return tuple(reversed(names))

    def _expand(self, part: Expr) -> Expr:
        is_fused = part.op == "read" and part.value not in self._is_stored
        return self._inline(self._element(part)) if is_fused else part

    def _element(self, read: Expr) -> Expr:
        if read not in self._elements:
            self._elements[read] = read.value.element(read.args)
        return self._elements[read]

    def _count(self, array: Array) -> int:
        return self._typical(sizes.product(array.shape))

    def _read_whole(self, reader: Any, array: Array) -> None:
        element = array[expr.variables(array.shape)]
        self._note_reads(reader, element, _Use(self._count(array), 0, False))

    def _note_reads(self, reader: Any, element: Expr, use: _Use) -> None:
        for read in expr.parts_of(element):
            if read.op != "read" or read.value in self._is_stored:
                continue
            if read.value not in self._uses:
                heapq.heappush(self._pending, (-read.value.serial, read.value))
            bound = read.free - element.free
            times = use.times * self._typical(sizes.product(var.extent for var in bound))
            here = _Use(times, use.depth + 1, use.is_reduced or bool(bound))
            self._uses.setdefault(read.value, {})[reader, read] = here

    def _decide(self, array: Array) -> None:
        if isinstance(array, Computed) and not self._must_store(array):
            for (reader, read), use in self._uses[array].items():
                self._note_reads(reader, self._element(read), use)
            return
        self._is_stored.add(array)
        self.stored.append(array)
        if isinstance(array, Computed):
            element = array.element(expr.variables(array.shape))
            self._note_reads(array, element, _Use(self._count(array), 0, False))
        for reader, source in _sources(array):
            self._read_whole(reader, source)

    def _must_store(self, array: Computed) -> bool:
        uses = self._uses[array]
        if array.is_stored or array.order or max(use.depth for use in uses.values()) > _MAX_DEPTH:
            return True
        if any(_count_of("quot", read) > _MAX_DIVISIONS for _, read in uses):
            return True
        first = next(iter(uses))[1]
        if (element := self._element(first)).op in _INDEX_OPS:
            # A sum of integers is as cheap as a view, but multiplies the places of what it reads.
            return len(uses) > _MAX_PLACES and _count_of("read", element) > _count_of("read", first)
        work = [part for part in expr.parts_of(element) if part.op not in _INDEX_OPS]
        if any(part.op == "reduce" for part in work):
            # Two loops might add in different orders, and must not see different sums.
            if len(uses) > 1 or any(use.is_reduced for use in uses.values()):
                return True
        elif len(uses) <= _MAX_PLACES and all(part.op == "cast" for part in work):
            return False
        return len(uses) > _MAX_PLACES or sum(u.times for u in uses.values()) > self._count(array)


def _count_of(op: str, element: Expr) -> int:
    return sum(part.op == op for part in expr.parts_of(element))


def _sources(array: Array) -> Iterator[tuple[Any, Array]]:
    """What a stored array is made from, each with a key for the step that reads it."""
    if isinstance(array, Assembled):
        for number, piece in enumerate(array.pieces):
            yield (array, number), piece.source
            yield (array, number), array.targets[number]  # for the indices that it reads
    elif isinstance(array, Result):
        for name, operand in array.call.operands.items():
            yield (array.call, name), operand.array
