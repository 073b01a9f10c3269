"""Building each partition, and the graph that runs them in turn with what is left to PyTorch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from acc import acc_ops
from acc.errors import AccError, BuildError
from acc.ir import facts, metadata
from acc.ir.registry import OPS
from lowering.build.handover import Handover, unguarded_conditions
from lowering.build.partition import Place, Plan
from lowering.kit.backend import Backend, Builder, Partition, Program
from lowering.kit.weights import Weight, Weights
from passes.core import analysis, derived
from passes.core.builder import env_of
from passes.shapes.inference import symbolic


def convert(partition: Partition, backend: Backend) -> Builder:
    """Run the converters over a partition, and return its finished builder."""
    builder = backend.builder(partition)
    values = {node: builder.input(node) for node in partition.inputs}

    def value_of(operand: fx.Node) -> Any:
        if operand not in values:
            is_weight = analysis.is_constant(operand)
            values[operand] = builder.constant(Weight(operand)) if is_weight else symbolic(operand)
        return values[operand]

    for node in partition.nodes:
        kwargs: Any = fx.map_arg(node.kwargs, value_of)
        builder.node = node
        env_of(node.graph.owning_module).source = facts.source[node]
        if analysis.is_element(node):
            values[node] = kwargs["input"][kwargs["idx"]]
            continue
        try:
            values[node] = backend.converters[node.target].convert(builder, **kwargs)  # type: ignore[index]
        except AccError:
            raise
        except Exception as error:
            raise BuildError(
                f"the {backend.name} backend's converter for {metadata.target_name(node)} "
                f"failed: {error!r}",
                facts.source[node],
                "report it to the backend's author; leave_to_pytorch=[op] avoids the converter",
            ) from error
    builder.finish([values[node] for node in partition.outputs])
    return builder


class Stitched:
    """`load` gives a function of the graph's placeholders that returns its outputs."""

    def __init__(self, module: fx.GraphModule, plan: Plan, backend: Backend) -> None:
        self.builders = [convert(partition, backend) for partition in plan.partitions]
        self.backend, self.plan, self._module = backend, plan, module
        self._graph = fx.Graph()
        self._copies: dict[fx.Node, fx.Node] = {}
        self._objects: list[Any] = []  # handovers, weights and the nodes of other attributes
        self._loaded = self._graph.placeholder("loaded")
        unguarded = unguarded_conditions(env_of(module))
        handovers = (Handover(builder, backend, unguarded) for builder in self.builders)
        for step in plan.steps:
            if isinstance(step, Partition):
                self._add_partition(step, next(handovers))
            elif step.op in ("call_module", "get_attr") and plan.places[step] is not Place.LOAD:
                self._add_attribute(step)
            elif plan.places[step] is not Place.LOAD:
                self._add_call(step)
        code = self._graph.python_code(root_module="self")
        scope = dict(code.globals)
        exec(compile(code.src, "<acc program>", "exec"), scope)
        self._function = scope["forward"]

    def _refer_to(self, value: Any) -> fx.Node:
        self._objects.append(value)
        return self._graph.call_function(operator.getitem, (self._loaded, len(self._objects) - 1))

    def _copy_of(self, node: fx.Node) -> fx.Node:
        if node not in self._copies:
            self._copies[node] = self._refer_to(Weight(node))
        return self._copies[node]

    def _add_call(self, node: fx.Node) -> None:
        """There may be hundreds of ops on sizes and containers, which no tracer needs to see."""
        self._copies[node] = call = self._graph.node_copy(node, self._copy_of)
        if node.target is acc_ops.size:
            call.target, call.args, call.kwargs = getattr, (call.kwargs["input"], "shape"), {}
        elif node.target is acc_ops.getitem and analysis.is_element(node):
            operands = call.kwargs["input"], call.kwargs["idx"]
            call.target, call.args, call.kwargs = operator.getitem, operands, {}
        elif callable(node.target) and node.target in OPS:
            if node in derived.argument or node not in facts.tensor_meta:
                call.target = OPS[node.target].run

    def _add_attribute(self, node: fx.Node) -> None:
        held = self._refer_to(node)
        if node.op == "call_module":
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._copy_of)
            held = self._graph.call_method("__call__", (held, *args), kwargs)
        self._copies[node] = held

    def _add_partition(self, partition: Partition, handover: Handover) -> None:
        operands = [self._copy_of(node) for node in handover.operands]
        results = self._graph.call_method("__call__", (self._refer_to(handover), *operands))
        for index, node in enumerate(partition.outputs):
            self._copies[node] = self._graph.call_function(operator.getitem, (results, index))

    def load(
        self, weights: Weights, program_of: Callable[[Handover, Weights], Program] = Handover.load
    ) -> Any:
        def loaded(value: Any) -> Any:
            if isinstance(value, Handover):
                return program_of(value, weights)
            if isinstance(value, Weight):
                return weights[value]
            return metadata.fetch_attribute(self._module, value.target)

        return functools.partial(self._function, None, [loaded(value) for value in self._objects])
