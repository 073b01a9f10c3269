"""Dividing a graph between a backend and PyTorch.

The two take turns. On its turn, each runs every node that it can reach, so that the partitions
are as few and as large as the dependencies allow, and no cycle can form between them.
"""

from __future__ import annotations

import enum
import heapq
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from acc.ir import facts, metadata
from acc.ir.registry import Trait
from lowering.kit.backend import Backend, Binding, Partition
from passes.core import analysis, derived
from passes.core.builder import env_of
from passes.core.rewrite import Refusal
from passes.shapes.inference import symbolic


class Place(enum.Enum):
    BACKEND = "backend"
    PYTORCH = "pytorch"  # a fallback
    RUNTIME = "runtime"  # guards, sizes, arguments and write-backs, which are no backend's job
    LOAD = "load"  # computed once, from the weights


@dataclass
class Plan:
    steps: list[fx.Node | Partition] = field(default_factory=list)  # in the order that they run
    places: dict[fx.Node, Place] = field(default_factory=dict)
    reasons: dict[fx.Node, str] = field(default_factory=dict)  # for each fallback

    @property
    def partitions(self) -> list[Partition]:
        return [step for step in self.steps if isinstance(step, Partition)]


def refusals(backend: Backend, leave_to_pytorch: Collection[Any]) -> Refusal:
    def refusal(node: fx.Node) -> str | None:
        return (
            "it is in leave_to_pytorch"
            if node.target in leave_to_pytorch
            else backend.refusal(node)
        )

    return refusal


def plan(
    module: fx.GraphModule,
    backend: Backend,
    refusal: Refusal,
    min_size: int,
) -> Plan:
    result = Plan()
    for node in module.graph.nodes:
        result.places[node] = _place(node, result, refusal)
    for place, nodes in _turns(module.graph, result.places):
        size = sum(not analysis.is_element(node) for node in nodes)
        if place is Place.BACKEND and size >= min_size:
            result.steps.append(_partition(module, nodes, result.places, backend))
            continue
        if place is Place.BACKEND:
            for node in nodes:
                result.places[node] = Place.RUNTIME if analysis.is_element(node) else Place.PYTORCH
                if not analysis.is_element(node):
                    result.reasons[node] = f"its partition has {size} ops, under min_partition_size"
        result.steps += nodes
    interruption = _interruption(result)
    for partition in result.partitions:
        partition.interruption = interruption
    return result


def _interruption(plan: Plan) -> str | None:
    for node, reason in plan.reasons.items():
        return f"{metadata.target_name(node)} runs in PyTorch, at {facts.source[node]}: {reason}"
    return "the host has work to do between its partitions" if len(plan.partitions) > 1 else None


def _place(node: fx.Node, plan: Plan, refusal: Refusal) -> Place:
    if analysis.is_constant(node):
        return Place.LOAD
    if analysis.is_element(node):  # it goes with the op whose result it picks from
        whole = plan.places[analysis.argument(node, "input")]
        return (
            Place.BACKEND if whole is Place.BACKEND and node in facts.tensor_meta else Place.RUNTIME
        )
    traits = metadata.traits(node)
    computes_no_tensor = node not in facts.tensor_meta and not traits & Trait.OPAQUE
    if not node.op.startswith("call_") or computes_no_tensor or node in derived.for_caller:
        return Place.RUNTIME
    if (reason := refusal(node)) is None:
        return Place.BACKEND
    plan.reasons[node] = reason
    return Place.PYTORCH


def _dependencies(graph: fx.Graph) -> dict[fx.Node, set[fx.Node]]:
    """Operands, and the order of effects.

    A pure op may run before a guard that preceded it, since a failed guard discards its result.
    That keeps a guard on a tensor's value from cutting a partition in two.
    """
    dependencies = {}
    last_effect: list[fx.Node] = []
    guards: list[fx.Node] = []
    for node in graph.nodes:
        dependencies[node] = set(node.all_input_nodes)
        if metadata.traits(node) & Trait.RAISES:
            dependencies[node].update(last_effect, guards[-1:])
            guards.append(node)
        elif analysis.is_ordered(node):
            dependencies[node].update(last_effect, guards[-1:])
            if analysis.is_write_back(node) and not any(map(analysis.is_write_back, last_effect)):
                dependencies[node] = set(dependencies) - {node}  # all that read the old values
            last_effect = [node]
    dependencies[graph.output_node()] = set(dependencies) - {graph.output_node()}
    return dependencies


def _turns(graph: fx.Graph, places: dict[fx.Node, Place]) -> list[tuple[Place, list[fx.Node]]]:
    nodes = list(graph.nodes)
    position = {node: index for index, node in enumerate(nodes)}
    dependencies = _dependencies(graph)
    waiting = {node: len(before) for node, before in dependencies.items()}
    followers: dict[fx.Node, list[fx.Node]] = {node: [] for node in nodes}
    for node, before in dependencies.items():
        for earlier in before:
            followers[earlier].append(node)

    ready: dict[bool, list[int]] = {False: [], True: []}  # by whether it is the backend's
    for node in nodes:
        if not waiting[node]:
            ready[places[node] is Place.BACKEND].append(position[node])
    turns, backends_turn = [], False
    while ready[False] or ready[True]:
        run, queue = [], ready[backends_turn]
        while queue:
            run.append(node := nodes[heapq.heappop(queue)])
            for follower in followers[node]:
                waiting[follower] -= 1
                if not waiting[follower]:
                    heapq.heappush(ready[places[follower] is Place.BACKEND], position[follower])
        turns.append((Place.BACKEND if backends_turn else Place.PYTORCH, run))
        backends_turn = not backends_turn
    return [(place, run) for place, run in turns if run]


def _partition(
    module: fx.GraphModule, nodes: list[fx.Node], places: dict[fx.Node, Place], backend: Backend
) -> Partition:
    inside = set(nodes)
    operands = dict.fromkeys(o for node in nodes for o in node.all_input_nodes if o not in inside)
    inputs = [
        operand
        for operand in operands
        if places[operand] is not Place.LOAD
        and (operand in facts.tensor_meta or backend.sizes == "any")
    ]
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    symbols = {} if backend.sizes == "any" else bind_symbols(module, [*operands, *nodes], inputs)
    return Partition(nodes, inputs, outputs, symbols)


def bind_symbols(
    module: fx.GraphModule, nodes: list[fx.Node], inputs: list[fx.Node]
) -> dict[Any, Binding]:
    """Find each symbol in the size of an input, adding the graph's own input if none has it."""
    env = env_of(module)
    used: set[Any] = set()
    for node in nodes if env.definitions else ():
        value = symbolic(node)
        for size in (value, *(s for tensor in analysis.tensors_of(value) for s in tensor.shape)):
            used |= getattr(size, "free_symbols", set())
    bindings = {}
    for symbol in (symbol for symbol in env.definitions if symbol in used):
        shapes = [getattr(symbolic(node), "shape", ()) for node in inputs]
        if found := [(i, shape.index(symbol)) for i, shape in enumerate(shapes) if symbol in shape]:
            bindings[symbol] = Binding(*found[0])
            continue
        index, *rest = env.definitions[symbol]
        given = next(n for n in module.graph.nodes if facts.input_index.get(n) == index)
        if given not in inputs:
            inputs.append(given)
        bindings[symbol] = Binding(inputs.index(given), *rest)
    return bindings
