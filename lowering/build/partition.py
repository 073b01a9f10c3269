"""Dividing a graph between a backend and PyTorch.

The two take turns. On its turn, each runs every node that it can reach, so that the partitions
are as few and as large as the dependencies allow, and no cycle can form between them.
"""

from __future__ import annotations

import enum
import heapq
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from acc import acc_ops
from acc.ir import facts, metadata
from acc.ir.faults import can_fault
from acc.ir.registry import Trait
from lowering.kit.backend import Backend, Binding, Partition
from passes.core import analysis, derived
from passes.core.builder import building, env_of, ops, read_size
from passes.core.rewrite import Refusal
from passes.shapes import sizes
from passes.shapes.env import ShapeEnv
from passes.shapes.inference import sizes_in, symbolic

MAX_LIGHT_PARTITIONS = 16  # of those with no product in them
_SCRAP = "its partition is one of too many small ones"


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


def refusals(
    backend: Backend, leave_to_pytorch: Collection[Any], *, defers: bool = False
) -> Refusal:
    """If it `defers`, PyTorch also gets the calls on which its own kernel is the faster."""

    def refusal(node: fx.Node) -> str | None:
        if node.target in leave_to_pytorch:
            return "it is in leave_to_pytorch"
        return backend.refusal(node) or (backend.handicap(node) if defers else None)

    return refusal


def first_refusal(reasons: dict[fx.Node, str]) -> tuple[fx.Node, str]:
    """For an error: a node, and its reason with a line that names the other ops."""
    (node, reason), *others = reasons.items()
    names = sorted({metadata.target_name(other) for other, _ in others})
    return node, f"{reason}\n  also refused: {', '.join(names)}" if names else reason


def plan(
    module: fx.GraphModule,
    backend: Backend,
    refusal: Refusal,
    min_size: int,
    *,
    thrifty: bool,
) -> Plan:
    """If `thrifty`, a graph in many fragments has only the worthwhile ones built."""
    result = Plan()
    for node in module.graph.nodes:
        result.places[node] = _place(node, result, refusal)
    turns = [
        (place, piece)
        for place, run in _turns(module.graph, result.places)
        for piece in (_pieces(run, env_of(module)) if place is Place.BACKEND else [run])
    ]
    scraps = _scraps([nodes for place, nodes in turns if thrifty and place is Place.BACKEND])
    for place, nodes in turns:
        size = sum(not analysis.is_element(node) for node in nodes)
        if place is Place.BACKEND and size >= min_size and nodes[0] not in scraps:
            result.steps.append(_partition(module, nodes, result, backend))
            continue
        if place is Place.BACKEND:
            why = f"its partition has {size} ops, under min_partition_size"
            for node in nodes:
                result.places[node] = Place.RUNTIME if analysis.is_element(node) else Place.PYTORCH
                if not analysis.is_element(node):
                    result.reasons[node] = why if size < min_size else _SCRAP
        result.steps += nodes
    interruption = _interruption(result)
    for partition in result.partitions:
        partition.interruption = interruption
    for last in result.partitions[-1:]:
        last.overwrites = _overwrites(last, result.steps[result.steps.index(last) + 1 :])
    return result


def _overwrites(partition: Partition, later: list[Any]) -> dict[fx.Node, fx.Node]:
    if not all(n in derived.for_caller or _is_harmless(n, Place.RUNTIME) for n in later):
        return {}
    inside, found = {*partition.nodes}, {}
    for write in filter(analysis.is_write_back, later):
        old, new = (analysis.argument(write, name) for name in ("input", "src"))
        others = {*old.users, *new.users} - inside - {write}
        is_private = all(analysis.is_call(n, ops.size, ops.guard_disjoint) for n in others)
        if is_private and new in inside and old in partition.inputs:
            found[new] = old
    return found


def _pieces(run: list[fx.Node], env: ShapeEnv) -> list[list[fx.Node]]:
    """Cut before a layer that is free of a data-dependent size which came before it.

    PyTorch runs a partition in which such a size is 0, and must not take the layer along.
    """
    if not env.origins:
        return [run]
    pieces: list[list[fx.Node]] = [[]]
    home: dict[fx.Node, list[fx.Node]] = {}
    met: set[Any] = set()
    for node in run:
        tensors = (each for each in (node, *node.all_input_nodes) if each in facts.tensor_meta)
        found = (size for each in tensors for size in sizes_in(symbolic(each)))
        own = {symbol for size in found for symbol in sizes.symbols_in(size)} & env.origins.keys()
        if _is_layer(node) and not met <= own:
            pieces.append([])
            met = set()
        met |= own
        whole = analysis.argument(node, "input") if analysis.is_element(node) else None
        home[node] = home.get(whole, pieces[-1]) if whole else pieces[-1]
        home[node].append(node)
    return pieces


def _scraps(runs: list[list[fx.Node]]) -> set[fx.Node]:
    """The first node of each run that would cost a build and gain nothing.

    A detector's loop over its classes leaves hundreds of runs of a few small ops.
    """

    def elements(run: list[fx.Node]) -> int:
        return sum(math.prod(metadata.of_tensor(n).shape) for n in run if metadata.is_tensor(n))

    light = sorted((run for run in runs if not any(map(_is_layer, run))), key=elements)
    return {run[0] for run in light[:-MAX_LIGHT_PARTITIONS]}


def _is_layer(node: fx.Node) -> bool:
    return analysis.is_call(node, acc_ops.matmul, acc_ops.scaled_dot_product_attention) or any(
        analysis.is_constant(operand) and len(getattr(symbolic(operand), "shape", ())) > 1
        for name, operand in node.kwargs.items()
        if "weight" in name and isinstance(operand, fx.Node)
    )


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


def _dependencies(graph: fx.Graph, places: dict[fx.Node, Place]) -> dict[fx.Node, set[fx.Node]]:
    """Operands, the sources of sizes, and the order of effects.

    A harmless op may run before a guard that preceded it, since a failed guard discards its
    result. That keeps a guard on a tensor's value from cutting a partition in two.
    """
    origins = env_of(graph.owning_module).origins
    dependencies = {}
    last_effect: list[fx.Node] = []
    guards: list[fx.Node] = []
    failing: list[fx.Node] = []  # since the last write
    for node in graph.nodes:
        before = dependencies[node] = set(node.all_input_nodes)
        if origins and places[node] is Place.BACKEND:
            before.update(origins[s][0] for s in _symbols_of([node]) if s in origins)
        if metadata.traits(node) & Trait.RAISES:
            before.update(last_effect, guards[-1:])
            guards.append(node)
        elif analysis.is_ordered(node):
            before.update(last_effect, guards[-1:])
            if analysis.is_write_back(node) and not any(map(analysis.is_write_back, last_effect)):
                before.update(dependencies.keys() - {node})  # all that read the old values
            if node.target is ops.copy_ or node in facts.writes or node.op == "call_module":
                before.update(failing)
                failing = []
            last_effect = [node]
        elif not _is_harmless(node, places[node]):
            before.update(guards[-1:])
            failing.append(node)
    dependencies[graph.output_node()] = set(dependencies) - {graph.output_node()}
    return dependencies


def _is_harmless(node: fx.Node, place: Place) -> bool:
    """Whether it cannot fail, or ask for any amount of memory, once the guards on sizes pass."""
    if place is Place.LOAD or not node.op.startswith("call_") or node in derived.argument:
        return True
    if any(each in derived.expected for each in (node, *node.all_input_nodes)):
        return False
    if place is Place.BACKEND:
        return node not in derived.unruled and not can_fault(node) and not _is_open(node)
    return place is Place.RUNTIME and (_is_size(node) or node.target in (ops.size, ops.item))


def _is_open(node: fx.Node) -> bool:
    env = env_of(node.graph.owning_module)
    return bool(env.data_dependent) and env.depends_on_data(*_symbols_of([node]))


def _is_size(node: fx.Node) -> bool:
    return isinstance(symbolic(node), int | sympy.Expr) and not _is_open(node)


def _symbols_of(nodes: Iterable[fx.Node]) -> set[Any]:
    """Those in the results of these nodes, and in their operands."""
    touched = {each for node in nodes for each in (node, *node.all_input_nodes)}
    return sizes.symbols_in(*(size for node in touched for size in sizes_in(symbolic(node))))


def _turns(graph: fx.Graph, places: dict[fx.Node, Place]) -> list[tuple[Place, list[fx.Node]]]:
    nodes = list(graph.nodes)
    position = {node: index for index, node in enumerate(nodes)}
    dependencies = _dependencies(graph, places)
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
    module: fx.GraphModule, nodes: list[fx.Node], plan: Plan, backend: Backend
) -> Partition:
    inside = set(nodes)
    operands = dict.fromkeys(o for node in nodes for o in node.all_input_nodes if o not in inside)
    inputs = [
        operand
        for operand in operands
        if plan.places[operand] is not Place.LOAD
        and (operand in facts.tensor_meta or backend.sizes == "any")
    ]
    outputs = [node for node in nodes if not (node.users and inside.issuperset(node.users))]
    if backend.sizes == "any":
        return Partition(nodes, inputs, outputs, {})
    readable = _bindings(inputs)
    for symbol in _symbols_used(module, nodes):
        if symbol not in readable:
            added = _carrier(module, symbol, nodes[0])
            plan.steps += added
            plan.places |= dict.fromkeys(added, Place.RUNTIME)
            inputs.append(added[-1])
    return Partition(nodes, inputs, outputs, bind_symbols(module, nodes, inputs))


def _carrier(module: fx.GraphModule, symbol: Any, user: fx.Node) -> list[fx.Node]:
    """The nodes that make an empty tensor with the symbol as a size: a program reads no other."""
    origin, dim = env_of(module).origins.get(symbol, (None, None))
    with building(module, before=origin.next if origin else user, like=user) as builder:
        size = read_size(origin, dim) if origin else symbol
        if origin and dim is None:  # one of the wrong sign is found out when it is handed over
            size = ops.scalar(op="abs", operands=(size,))
        where = {"dtype": torch.float32, "device": analysis.device_of(user)}
        analysis.reserve_for_caller(ops.full(size=(size, 0), fill_value=0, **where))
    return builder.added


def bind_symbols(
    module: fx.GraphModule, nodes: list[fx.Node], inputs: list[fx.Node]
) -> dict[Any, Binding]:
    """Where among the inputs' sizes each symbol of these nodes is."""
    readable = _bindings(inputs)
    return {symbol: readable[symbol] for symbol in _symbols_used(module, nodes)}


def _symbols_used(module: fx.GraphModule, nodes: list[fx.Node]) -> list[Any]:
    known = env_of(module).ranges
    return sorted(filter(known.__contains__, _symbols_of(nodes)), key=str) if known else []


def _bindings(inputs: list[fx.Node]) -> dict[Any, Binding]:
    """The plainest way to read each symbol that can be read from these tensors' sizes."""
    found = []
    for index, node in enumerate(inputs):
        for dim, size in enumerate(getattr(symbolic(node), "shape", ())):
            if not sizes.is_static(size):
                scale, core, offset = sizes.in_parts(size)
                found += [(core, Binding(index, dim, scale, offset))] * (scale > 0)
    found.sort(key=lambda pair: (pair[1].scale, abs(pair[1].offset)))
    return dict(reversed(found))
