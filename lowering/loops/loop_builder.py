"""The builder of a backend that is made on the loop IR. Its converters take and return arrays."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from acc.errors import RunError
from acc.ir import facts
from lowering.kit.backend import Builder, Partition
from lowering.kit.weights import Weight
from lowering.loops import expr, views
from lowering.loops.arrays import (
    Accepts,
    Array,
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
from lowering.loops.schedule import Schedule
from passes.core import analysis
from passes.core.builder import env_of
from passes.shapes import sizes
from passes.shapes.inference import symbolic
from passes.shapes.sizes import Shape, Size

_TYPICAL_SIZE = 64


@dataclass(frozen=True)
class Port:
    """An input or an output of a program. It is dense, with its dims in this order."""

    shape: Shape
    dtype: torch.dtype
    order: Order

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

    def __init__(self, partition: Partition) -> None:
        super().__init__(partition)
        module: Any = partition.nodes[0].graph.owning_module
        self.env = env_of(module)
        self.inputs = [Port.of(node) for node in partition.inputs]
        self.outputs = [Port.of(node) for node in partition.outputs]
        self.faults: list[Fault] = []
        self._given: list[Given] = []
        self._flags: list[Array] = []
        self._derived: dict[Any, Given] = {}
        self._typical_values = {
            symbol: max(
                value, int(min(self.env.ranges.get(symbol, (0, math.inf))[1], _TYPICAL_SIZE))
            )
            for symbol, value in self.env.samples.items()
        }

    @abc.abstractmethod
    def compile(self, schedule: Schedule) -> None: ...

    @abc.abstractmethod
    def matmul(self, left: Array, right: Array) -> Array:
        """The product of [batch..., m, k] and [batch..., k, n] floats, with equal batch dims."""

    def sample(self, size: Size) -> int:
        return _estimate(size, self.env.samples)

    def typical(self, size: Size) -> int:
        """The size on a call that is not small. A sample of 1 hides what is reused, and which
        stride is the longer."""
        sampled, value = self.sample(size), _estimate(size, self._typical_values)
        return sampled if value * sampled < 0 else max(sampled, value, key=abs)

    def expect_elements(self, *extents: Size) -> None:
        """Leave the calls on which one of these is 0 to PyTorch. An array that is always empty is
        never read, and needs nothing."""
        for extent in extents:
            if not sizes.is_static(extent):
                self.expect("gt", extent, 0)

    def input(self, node: fx.Node) -> Array:
        port = Port.of(node)
        self._given.append(Given(port.shape, port.dtype, "input", node, order=port.order))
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
        destinations = [
            Strided.dense(Buffer(p.dtype, sizes.product(p.shape), "output", at), p.shape, p.order)
            for at, p in enumerate(self.outputs)
        ]
        status = Buffer(torch.bool, len(self._flags), "status")
        destinations += [Strided(status, (), (), at) for at in range(len(self._flags))]
        # A shape that a converter worked out may differ in form from the one that was inferred.
        arrays = [
            views.indexed(array, memory.shape, lambda index: index)
            for array, memory in zip([*outputs, *self._flags], destinations, strict=True)
        ]
        self.compile(
            Schedule(self._given, list(zip(arrays, destinations, strict=True)), self.typical)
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
