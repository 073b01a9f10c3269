"""From arrays to the steps that compute them, in order."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowering.loops import expr, views
from lowering.loops.arrays import (
    Array,
    Assembled,
    Buffer,
    Call,
    Computed,
    Given,
    Index,
    Operand,
    Piece,
    Result,
    Strided,
)
from lowering.loops.expr import Expr
from lowering.loops.fusion import Fusion
from lowering.loops.layout import Layout, Sample
from lowering.loops.nest import Loop, arranged
from passes.shapes import sizes
from passes.shapes.sizes import Shape

Element = Callable[[Index], Expr]


@dataclass(frozen=True)
class Launch:
    """A kernel call with its memory. The `epilogue` rewrites the result in place; its two
    variables are the row and the column, and are constants where there is only one."""

    kernel: Any
    operands: Mapping[str, Strided]
    results: Sequence[Strided]
    nodes: tuple[str, ...]
    epilogue: Loop | None = None


Step = Loop | Launch


def buffers_of(step: Step) -> Iterator[Buffer]:
    if isinstance(step, Loop):
        yield from (p.value for p in expr.parts_of(step.target, step.value) if p.op == "load")
        return
    yield from (memory.buffer for memory in (*step.operands.values(), *step.results))
    yield from buffers_of(step.epilogue) if step.epilogue else ()


def _is_kept(target: Expr, value: Expr) -> bool:
    is_copy = target.op == value.op == "load" and target.args == value.args
    return is_copy and target.value.overwrites(value.value)


def _apart(target: Expr) -> frozenset[Expr]:
    """The variables that each have a dim of the target to themselves."""
    dims = [list(expr.terms_of(index)[0].items()) for index in target.args]
    alone = [terms[0] for terms in dims if len(terms) == 1]
    return frozenset(term for term, factor in alone if term.op == "var" and sizes.is_static(factor))


class Schedule:
    """`steps` fill each output's memory with its array. `weights` are the arrays in the buffers
    of that role, by number. `stages` gives the loops that do the work of one."""

    def __init__(
        self,
        inputs: Sequence[Given],
        outputs: Sequence[tuple[Array, Strided]],
        typical: Sample,
        stages: Callable[[Loop], list[Loop]],
    ) -> None:
        self._stages = stages
        self._typical = typical
        self._fusion = Fusion([array for array, _ in outputs], typical)
        self.weights = [
            a for a in self._fusion.stored if isinstance(a, Given) and a.role == "weight"
        ]
        given: dict[Array, Buffer] = {
            array: Buffer(array.dtype, sizes.product(array.shape), array.role, number)
            for arrays in (inputs, self.weights)
            for number, array in enumerate(arrays)
        }
        self._layout = Layout(self._fusion, given, typical)
        self._layout.place(outputs)
        self._steps: dict[Any, Step] = {}  # a launch is found by its call
        self._copies: dict[tuple[Expr, Shape], Strided] = {}
        for array in self._fusion.stored:
            self._compute(array)
        for array, memory in outputs:
            self._fill(memory.__getitem__, array.__getitem__, array.shape)
        self.steps = list(self._steps.values())
        self.checked_by = 0  # if not 0, this many steps set the status, and none writes an input

    def _compute(self, array: Array) -> None:
        if isinstance(array, Computed):
            self._fill(array.__getitem__, array.element, array.shape, array.nodes)
        elif isinstance(array, Assembled):
            for piece, target in zip(array.pieces, array.targets, strict=True):
                source = piece.source
                self._fill(target.__getitem__, source.__getitem__, source.shape, array.nodes, piece)
        elif isinstance(array, Result) and (call := array.call) not in self._steps:
            operands = {name: self._operand(each, call) for name, each in call.operands.items()}
            results = [self._layout.memory[result] for result in call.results]
            self._steps[call] = Launch(call.kernel, operands, results, call.nodes)

    def _operand(self, operand: Operand, call: Call) -> Strided:
        array, accepts = operand.array, operand.accepts
        if (in_place := self._layout.strided(array)) and accepts(in_place):
            return in_place
        index = expr.variables(array.shape)
        element = self._fusion.inlined(array[index])
        varying = tuple(
            n if i in element.free else 1 for i, n in zip(index, array.shape, strict=True)
        )
        for shape in (varying, array.shape):  # a broadcast stays one, if the kernel can take that
            key = element, shape
            copy = self._copies.get(key) or Strided.dense(
                Buffer(array.dtype, sizes.product(shape)), shape
            )
            strides = tuple(0 if n == 1 else s for n, s in zip(shape, copy.strides, strict=True))
            if accepts(memory := Strided(copy.buffer, array.shape, strides)):
                break
        if key not in self._copies:
            self._copies[key] = copy
            self._fill(copy.__getitem__, array.__getitem__, shape, default=call.nodes)
        return memory

    def _fill(
        self,
        target: Element,
        source: Element,
        shape: Shape,
        nodes: tuple[str, ...] = (),
        piece: Piece | None = None,
        default: tuple[str, ...] = (),
    ) -> None:
        if 0 in shape:
            return
        index = expr.variables(shape)
        element = source(index)
        at, value = map(self._layout.addressed, (target(index), element))
        if at is value or _is_kept(at, value):  # its producer wrote it there
            return
        if at.op == "cast":  # the array is stored in a narrower dtype
            at, value = at.args[0], value.to(at.args[0].dtype)
        nodes = (*self._fusion.nodes_in(element), *nodes) or default
        loop = Loop(tuple(var for var in index if var.op == "var"), at, value, nodes)
        if piece is not None and piece.may_collide:
            apart = _apart(self._fusion.inlined(target(index)))
            loop = dataclasses.replace(loop, may_collide=True, combine=piece.combine, apart=apart)
        elif (memory := Strided.of(at, index, shape)) and self._add_epilogue(memory, source, nodes):
            return
        self._steps |= {object(): each for each in self._stages(arranged(loop, self._typical))}

    def _add_epilogue(self, destination: Strided, source: Element, nodes: tuple[str, ...]) -> bool:
        """If the loop maps a kernel's result element by element, have the kernel run it."""
        layout, fusion = self._layout, self._fusion
        parts = list(expr.parts_of(fusion.inlined(source(expr.variables(destination.shape)))))
        if any(part.op in ("reduce", "scan") for part in parts):
            return False
        results = [p.value for p in parts if p.op == "read" and isinstance(p.value, Result)]
        for result in sorted(results, key=lambda result: -result.serial):
            is_open = result.call.takes_epilogue and fusion.is_read_once(result)
            if not (is_open and layout.can_move(result, destination)):
                continue
            index, there = layout.overlaid(result, destination, layout.order_of(destination))
            element = fusion.inlined(source(there))
            reads = [p for p in expr.parts_of(element) if p.op == "read" and p.value is result]
            moved = Strided.of(destination[there], index, result.shape)
            in_step = [views.raveled(read.args, result.shape) for read in reads]
            if moved and result.accepts(moved) and in_step == [views.raveled(index, result.shape)]:
                layout.settle(result, moved)
                launch = self._steps.pop(result.call)
                assert isinstance(launch, Launch)
                self._steps[result.call] = dataclasses.replace(
                    launch,
                    results=[moved],
                    nodes=tuple(dict.fromkeys((*launch.nodes, *nodes))),
                    epilogue=Loop(index, moved[index], layout.addressed(element), nodes),
                )
                return True
        return False
