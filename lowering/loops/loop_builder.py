"""The builder of a backend that is made on the loop IR. Its converters take and return arrays."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from acc.errors import RunError
from acc.ir import facts
from lowering.kit.backend import Builder, Partition
from lowering.kit.weights import Weight
from lowering.loops import expr, overwriting, views
from lowering.loops.arrays import (
    Accepts,
    Array,
    Assembled,
    Buffer,
    Call,
    Computed,
    Given,
    Index,
    Operand,
    Order,
    Result,
    Strided,
)
from lowering.loops.expr import Expr
from lowering.loops.loaders import DerivedWeight, PlainWeight
from lowering.loops.nest import Loop
from lowering.loops.schedule import Schedule
from passes.core import analysis
from passes.core.builder import env_of
from passes.shapes import sizes
from passes.shapes.inference import symbolic
from passes.shapes.sizes import Shape, Size

_TYPICAL_SIZE, _LARGE_SIZE = 64, 2**16


@dataclass(frozen=True)
class Port:
    """An input or an output of a program. It is dense, with its dims in this order."""

    shape: Shape
    dtype: torch.dtype
    order: Order
    room: Shape | None = None  # if it is only a corner of dense memory, the shape of that

    @classmethod
    def of(cls, node: fx.Node) -> Port:
        return cls(symbolic(node).shape, symbolic(node).dtype, analysis.memory_order(node))


@dataclass(frozen=True)
class Fault:
    """What went wrong, if a program has set this element of its status buffer."""

    what: str
    at: Any

    def error(self) -> RunError:
        return RunError(self.what, self.at, "check the values that this line is given")


class LoopBuilder(Builder):
    """In a schedule, the source of each weight is a `Loader`, whose tensor must be made dense."""

    can_overwrite = False  # whether its programs can stop after `Schedule.checked_by` steps

    def __init__(self, partition: Partition) -> None:
        super().__init__(partition)
        module: Any = partition.nodes[0].graph.owning_module
        self.env = env_of(module)
        self.inputs = [Port.of(node) for node in partition.inputs]
        self.outputs = [Port.of(node) for node in partition.outputs]
        self.faults: list[Fault] = []
        self.homes: dict[int, int] = {}  # for an output that lies in an input's memory, which input
        self._sample_values = dict(self.env.samples)
        self._given: list[Given] = []
        self._flags: list[Array] = []
        self._derived: dict[Any, Given] = {}
        self._typical_values, self._large_values = map(
            self._values_from, (_TYPICAL_SIZE, _LARGE_SIZE)
        )

    def _values_from(self, least: int) -> dict[Any, int]:
        return {
            symbol: max(value, int(min(self.env.ranges.get(symbol, (0, math.inf))[1], least)))
            for symbol, value in self.env.samples.items()
        }

    @abc.abstractmethod
    def compile(self, schedule: Schedule) -> None: ...

    @abc.abstractmethod
    def matmul(self, left: Array, right: Array) -> Array:
        """The product of [batch..., m, k] and [batch..., k, n] floats, with equal batch dims."""

    def stages(self, loop: Loop) -> list[Loop]:
        """The steps that do a loop's work."""
        return [loop]

    def sample(self, size: Size) -> int:
        return _estimate(size, self._sample_values)

    def typical(self, size: Size) -> int:
        """The size on a call that is not small. A sample of 1 hides what is reused, and which
        stride is the longer."""
        if type(size) is int:
            return size
        sampled, value = self.sample(size), _estimate(size, self._typical_values)
        return sampled if value * sampled < 0 else max(sampled, value, key=abs)

    def large(self, size: Size) -> int:
        """The size on a large call, if its range has any."""
        return max(self.typical(size), _estimate(size, self._large_values))

    def own_symbol(self, name: str, like: Size) -> Size:
        """A size that the graph does not have, and that the builder's program must supply."""
        symbol = sympy.Symbol(name, integer=True, nonnegative=True)
        self._typical_values[symbol] = self.typical(like)
        self._large_values[symbol] = self.large(like)
        self._sample_values[symbol] = self.sample(like)
        return symbol

    def expect_elements(self, *extents: Size) -> None:
        """Leave the calls on which one of these is 0 to PyTorch. An array that is always empty is
        never read, and needs nothing."""
        for extent in extents:
            if not sizes.is_static(extent):
                self.expect("gt", extent, 0)

    def input(self, node: fx.Node) -> Array:
        port = self.inputs[len(self._given)]
        self._given.append(
            Given(port.shape, port.dtype, "input", node, port.room, order=port.order)
        )
        return self._given[-1]

    def constant(self, weight: Weight) -> Array:
        return Given(weight.shape, weight.dtype, "weight", PlainWeight(weight))

    def derived(
        self,
        shape: Shape,
        dtype: torch.dtype,
        compute: Callable[..., Tensor],
        *arguments: Any,
    ) -> Array:
        """The weight `compute(*arguments)`, made at load time with each array, which must be a
        weight, replaced by its tensor. Equal calls share one."""
        if (key := (compute, arguments)) not in self._derived:
            operands = tuple(a.source if isinstance(a, Given) else a for a in arguments)
            self._derived[key] = Given(shape, dtype, "weight", DerivedWeight(compute, operands))
        return self._derived[key]

    def call(
        self,
        kernel: Any,
        operands: Mapping[str, Operand | Array | None],
        *shapes: Shape,
        dtype: torch.dtype = torch.float32,
        accepts: Accepts = Strided.has_dense_rows,
        takes_epilogue: bool = False,
    ) -> list[Array]:
        """The results of a backend's own kernel, one for each shape. An operand may be empty on
        some calls, but not on all."""
        given = {
            name: operand if isinstance(operand, Operand) else Operand(operand)
            for name, operand in operands.items()
            if operand is not None
        }
        call = Call(kernel, given, (self.node.name,), takes_epilogue)
        call.results = [Result(shape, dtype, call, accepts) for shape in shapes]
        return list(call.results)

    def check(self, shape: Shape, is_bad: Callable[[Index], Expr], what: str) -> None:
        """Fail the call if `is_bad` holds anywhere in `shape`."""
        self._flags.append(
            Computed((), torch.bool, lambda _: expr.reduce("maximum", shape, is_bad))
        )
        self._flags[-1].nodes = (self.node.name,)
        self.faults.append(Fault(what, facts.source[self.node]))

    def finish(self, outputs: list[Array]) -> None:
        wanted = self._overwrites(outputs) if self.can_overwrite else {}
        while True:
            destinations = [self._destination(at, wanted) for at in range(len(outputs))]
            schedule = self._schedule(outputs, destinations)
            overwritten = [destinations[at].buffer for at in wanted]
            if not (early := wanted and overwriting.settle(schedule, overwritten)):
                break
            wanted = {
                at: home for at, home in wanted.items() if destinations[at].buffer not in early
            }
        self.homes |= wanted
        self.compile(schedule)

    def _overwrites(self, outputs: list[Array]) -> dict[int, int]:
        """Those that change a part of their input. The others gain too little."""
        partition = self.partition
        return {
            at: partition.inputs.index(partition.overwrites[node])
            for at, (node, array) in enumerate(zip(partition.outputs, outputs, strict=True))
            if node in partition.overwrites and isinstance(array, Assembled) and not array.disjoint
        }

    def _destination(self, output: int, overwrites: Mapping[int, int]) -> Strided:
        port, home = self.outputs[output], self.homes.get(output, overwrites.get(output))
        count = sizes.product(port.shape)
        if home is None:
            return Strided.dense(
                Buffer(port.dtype, count, "output", output), port.shape, port.order
            )
        buffer, host = Buffer(port.dtype, count, "input", home), self.inputs[home]
        return Strided.dense(buffer, host.room or port.shape, host.order).corner(port.shape)

    def _schedule(self, outputs: list[Array], destinations: list[Strided]) -> Schedule:
        status = Buffer(torch.bool, len(self._flags), "status")
        places = [*destinations, *(Strided(status, (), (), at) for at in range(len(self._flags)))]
        # A shape that a converter worked out may differ in form from the one that was inferred.
        arrays = [
            views.indexed(array, memory.shape, lambda index: index)
            for array, memory in zip([*outputs, *self._flags], places, strict=True)
        ]
        return Schedule(
            self._given, list(zip(arrays, places, strict=True)), self.typical, self.stages
        )


def _estimate(size: Size, values: Mapping[Any, int]) -> int:
    try:
        return sizes.evaluate(size, values)
    except ZeroDivisionError:  # the program is not built for these values, even the sample's
        return 0


def are_weights(*arrays: Array | None) -> bool:
    return all(a is None or (isinstance(a, Given) and a.role == "weight") for a in arrays)


def is_empty(*arrays: Array | Sequence[Size]) -> bool:
    return any(0 in (a.shape if isinstance(a, Array) else a) for a in arrays)
