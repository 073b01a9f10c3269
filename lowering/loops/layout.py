"""Where in memory each stored array lies.

Going forwards, an array takes the order of dims of what it reads, so that a layout which a kernel
chose spreads through the graph. Going backwards, an array that is only copied into an output or a
concatenation is moved there, so that its producer writes it in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch

from lowering.loops import expr, views
from lowering.loops.arrays import (
    Array,
    Assembled,
    Buffer,
    Computed,
    Given,
    Index,
    Order,
    Result,
    Strided,
)
from lowering.loops.expr import Expr
from lowering.loops.fusion import Fusion
from passes.shapes import sizes
from passes.shapes.sizes import Size

Sample = Callable[[Size], int]  # a value for a size, on which only speed may depend


def stride_along(var: Expr, offset: Expr, typical: Sample) -> int:
    """Roughly how far a step of `var` moves an offset, or 0 if it does not."""
    steps = (abs(typical(c)) for term, c in expr.terms_of(offset)[0].items() if var in term.free)
    return min(steps, default=0)


class Layout:
    def __init__(self, fusion: Fusion, given: Mapping[Array, Buffer], typical: Sample) -> None:
        self.memory: dict[Array, Strided] = {}
        self._fusion, self._typical = fusion, typical
        self._settled: set[Array] = set(given)
        self._overwritten: set[Buffer] = set()
        narrowed = dict(self._read_in_half())
        for array in fusion.stored:
            for each in array.call.results if isinstance(array, Result) else [array]:
                dtype = narrowed.get(each, each.dtype)
                buffer = given.get(each) or Buffer(dtype, sizes.product(each.shape))
                room = (isinstance(each, Given) and each.room) or each.shape
                self.memory[each] = Strided.dense(buffer, room, self._order_for(each)).corner(
                    each.shape
                )

    def _read_in_half(self) -> Iterator[tuple[Array, torch.dtype]]:
        """An array that a kernel takes in half precision is stored so, which saves a copy."""
        for call in (array.call for array in self._fusion.stored if isinstance(array, Result)):
            for array in (o.array for o in call.operands.values() if o.may_round):
                element = self._fusion.inlined(array[expr.variables(array.shape)])
                if element.op == "cast" and isinstance(element.args[0].value, Computed):
                    yield element.args[0].value, array.dtype

    def place(self, outputs: Iterable[tuple[Array, Strided]]) -> None:
        for array, destination in outputs:
            self._move(array, destination)
        for array in reversed(self._fusion.stored):
            if isinstance(array, Assembled):
                self._place_pieces(array)

    def addressed(self, element: Expr) -> Expr:
        """The same value, with every read made a load."""

        def load(part: Expr) -> Expr:
            return self.memory[part.value][part.args].to(part.dtype) if part.op == "read" else part

        return expr.rewriter(load)(self._fusion.inlined(element))

    def strided(self, array: Array) -> Strided | None:
        """The memory that an array is a plain view of, if there is any."""
        index = expr.variables(array.shape)
        return Strided.of(self.addressed(array[index]), index, array.shape)

    def order_of(self, memory: Strided) -> Order:
        return _order(memory.shape, [abs(self._typical(step)) for step in memory.strides])

    def overlaid(self, array: Array, destination: Strided, order: Order) -> tuple[Index, Index]:
        """For each element of a stored array, the one of `destination` that it would be if that
        were dense in this order."""
        index = expr.variables(array.shape)
        return index, views.unraveled(self.memory[array][index].args[0], destination.shape, order)

    def can_move(self, array: Array, destination: Strided) -> bool:
        same_count = sizes.same(sizes.product(array.shape), sizes.product(destination.shape))
        return array not in self._settled and array.dtype == destination.buffer.dtype and same_count

    def settle(self, array: Array, memory: Strided) -> None:
        self.memory[array] = memory
        self._settled.add(array)

    def _order_for(self, array: Array) -> Order | None:
        if array.order or array.rank < 2 or isinstance(array, Given | Result):
            return array.order
        sources = [p.source for p in array.pieces] if isinstance(array, Assembled) else [array]
        sources.sort(key=lambda source: -self._typical(sizes.product(source.shape)))
        for source in (source for source in sources if source.rank == array.rank):
            index = expr.variables(source.shape)
            element = source[index] if source is not array else array.element(index)  # type: ignore[attr-defined]
            spanning = {var for var in index if var.op == "var"}
            loads = [
                part
                for part in expr.parts_of(self.addressed(element))
                if part.op == "load" and spanning <= part.free
            ]
            if loads and spanning:
                offset = max(loads, key=lambda load: load.value.role == "temporary").args[0]
                return _order(source.shape, [stride_along(i, offset, self._typical) for i in index])
        return None

    def _move(self, source: Array, destination: Strided) -> None:
        """If `source` is all of a stored array, rearranged, have that stored at `destination`."""
        read = self._fusion.inlined(source[expr.variables(source.shape)])
        if read.op != "read" or not self.can_move(array := read.value, destination):
            return
        view = self.strided(source)
        if view is None or view.offset != 0 or not view.is_dense(order := self.order_of(view)):
            return
        index, there = self.overlaid(array, destination, order)
        moved = Strided.of(destination[there], index, array.shape)
        is_private = self._fusion.is_read_once(array)
        if moved is None or (destination.buffer in self._overwritten and not is_private):
            return
        if isinstance(array, Result):
            is_welcome = array.accepts(moved)
        else:
            is_free = is_private and array.order is None
            is_welcome = is_free or self.order_of(moved) == self.order_of(self.memory[array])
        if is_welcome:
            self.settle(array, moved)

    def _place_pieces(self, array: Assembled) -> None:
        if not array.disjoint:
            self._overwritten.add(self.memory[array].buffer)
        elif array not in self._settled and self._is_in_place_already(array):
            return
        pieces = list(zip(array.pieces, array.targets, strict=True))
        for piece, target in pieces if array.disjoint else pieces[:1]:
            if (destination := self.strided(target)) is not None:
                self._move(piece.source, destination)

    def _is_in_place_already(self, array: Assembled) -> bool:
        """A concatenation whose parts lie side by side in a longer one is a view of that."""
        own, first = self.memory[array], self.strided(array.pieces[0].source)
        if first is None or first.buffer.role in ("input", "weight"):
            return False
        self.memory[array] = Strided(first.buffer, array.shape, first.strides, first.offset)
        for piece, target in zip(array.pieces, array.targets, strict=True):
            index = expr.variables(target.shape)
            if self.addressed(piece.source[index]) is not self.addressed(target[index]):
                self.memory[array] = own
                return False
        # Neither it nor its parts may move after this.
        self._settled |= {a for a, memory in self.memory.items() if memory.buffer is first.buffer}
        return True


def _order(shape: Sequence[Size], strides: Sequence[int]) -> Order:
    """Dims of size 1 keep their places, since their strides say nothing."""
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    by_stride = iter(sorted(dims, key=lambda dim: -strides[dim]))
    return tuple(dim if size == 1 else next(by_stride) for dim, size in enumerate(shape))
