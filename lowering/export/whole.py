"""A model as one program, for where there is no PyTorch to run anything around it.

What remains outside the program is arithmetic on Python numbers: some goes before it, from the
sizes, and some after it, from the few tensors whose values a guard reads.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from acc.calls.patterns import ValuePattern
from acc.ir import facts, metadata, structure
from acc.ir.registry import Trait
from acc.traced import TracedModule
from lowering.artifact.recipe import Recipe
from lowering.artifact.terminals import Terminal, arguments_of, unique
from lowering.build import partition
from lowering.build.pipeline import run_passes
from lowering.export.state import Terminals, unexportable
from lowering.kit.backend import Backend, Binding, Partition
from passes.core import analysis, derived
from passes.core.builder import building, env_of, ops
from passes.core.rewrite import Refusal
from passes.shapes.inference import sizes_in, symbolic


@dataclass(frozen=True)
class Whole:
    """The program takes the `inputs` and then the `numbers`. It gives the `outputs` and then the
    `probes`."""

    module: TracedModule
    program: Partition
    inputs: list[Terminal]
    outputs: list[Terminal]
    numbers: list[fx.Node]  # each makes a tensor of a Python number
    probes: list[fx.Node]  # the tensors that Python reads, as bool, int64 or float32
    guards: list[fx.Node]  # and kept checks. The conditions of the graph's env are not among them
    fixed: dict[str, Any]  # the arguments that are no tensors


def whole_of(recipe: Recipe, backend: Backend) -> Whole:
    module = recipe.captured()
    run_passes(module, backend, replace(recipe.settings, fallback=False), recipe.dynamic or None)
    graph, terminals = module.graph, Terminals(module)
    if not terminals.outputs:
        raise unexportable("it returns no tensor", module.convention.defined_at, "return tensors")
    _hold_pinned_sizes(module, terminals.inputs)
    inputs, outputs = _named(terminals.inputs, _with_memory_of_their_own(module, terminals.outputs))
    graph.output_node().args = ([each.node for each in outputs],)
    guards = [node for node in graph.nodes if _is_guard(node)]
    for check in (node for node in guards if node.op == "call_module"):
        check.args = (_as_bool(module, check),)  # the other argument is for its message
    metadata.remove_dead_nodes(graph)
    readers = [node for node in graph.nodes if metadata.traits(node) & Trait.READS_VALUES]
    probes = [_probe(module, node) for node in readers]
    numbers = [n for n in graph.find_nodes(op="call_function", target=ops.tensor) if _wraps(n)]
    nodes = [node for node in graph.nodes if _computes_tensors(node) and node not in numbers]
    _refuse_fallbacks(nodes, partition.refusals(backend, recipe.settings.leave_to_pytorch))
    program = Partition(
        nodes,
        [*(each.node for each in inputs), *numbers],
        [*(each.node for each in outputs), *probes],
        {symbol: Binding(*where) for symbol, where in env_of(module).definitions.items()},
        recipe.settings.precision,
    )
    if not probes:  # a guard on one fails only when the program has run
        pairs = terminals.overwrites.items()
        program.overwrites = {outputs[new].node: inputs[old].node for new, old in pairs}
    given = (
        part for part in arguments_of(module.convention) if part[0][0] in module.convention.inputs
    )
    fixed = {structure.describe_path(at): x.value for at, x in given if isinstance(x, ValuePattern)}
    return Whole(module, program, inputs, outputs, numbers, probes, guards, fixed)


def _hold_pinned_sizes(module: TracedModule, inputs: list[Terminal]) -> None:
    """The tracer may have fixed a size that `dynamic_shapes` frees."""
    env = env_of(module)
    env.source = module.convention.defined_at
    for pattern, given in zip(module.convention.tensor_patterns(), inputs, strict=False):
        for fixed, size in zip(pattern.shape or (), symbolic(given.node).shape, strict=False):
            if fixed is not None:
                env.require("eq", size, fixed, "a size is {}, and was traced as {}")


def _named(inputs: list[Terminal], outputs: list[Terminal]) -> list[list[Terminal]]:
    """With names that any language takes, and that differ in more than case."""
    terminals = [*inputs, *outputs]
    plain = [re.sub(r"^(?=\d)|[^A-Za-z0-9]", "_", each.name) for each in terminals]
    lengths = map(len, unique(map(str.lower, plain)))
    names = map(str.ljust, plain, lengths, "_" * len(plain))
    renamed = [replace(each, name=name) for each, name in zip(terminals, names, strict=True)]
    return [renamed[: len(inputs)], renamed[len(inputs) :]]


def _with_memory_of_their_own(module: TracedModule, outputs: list[Terminal]) -> list[Terminal]:
    """State has the first claim to a node, since it may be computed in place."""
    nodes: dict[int, fx.Node] = {}
    for at in sorted(range(len(outputs)), key=lambda at: outputs[at].feeds is None):
        node = outputs[at].node
        if node in nodes.values() or not _computes_tensors(node):
            node = _copy(module, node, module.graph.output_node())
        nodes[at] = node
    return [replace(each, node=nodes[at]) for at, each in enumerate(outputs)]


def _copy(module: TracedModule, tensor: fx.Node, before: fx.Node) -> fx.Node:
    with building(module, before=before, like=tensor):
        copy: fx.Node = ops.clone(input=tensor)
    analysis.mark_varying(copy)
    return copy


def _as_bool(module: TracedModule, check: fx.Node) -> Any:
    if not metadata.is_tensor(condition := check.args[0]):
        return condition
    with module.graph.inserting_before(check):
        truth = module.graph.call_function(ops.truth, kwargs={"input": condition})
    metadata.set_source(truth, facts.source[check])
    return truth


def _probe(module: TracedModule, reader: fx.Node) -> fx.Node:
    """Give a node that reads values a tensor of its own to read."""
    with building(module, before=reader):
        tensor = analysis.argument(reader, "input")
        if reader.target in (ops.equal, ops.allclose):
            tensor = ops.all(input=_agreement(reader, **reader.kwargs))
            reader.target = ops.truth
        if (dtype := analysis.dtype_of(tensor)) is not torch.bool:
            wide = torch.float32 if dtype.is_floating_point else torch.int64
            tensor = ops.to_dtype(input=tensor, dtype=wide)
    reader.kwargs = {"input": (probe := _copy(module, tensor, reader))}
    return probe


def _agreement(
    reader: fx.Node, input: Any, other: Any, rtol: Any = 0, atol: Any = 0, equal_nan: Any = False
) -> Any:
    if reader.target is ops.equal and not analysis.same_shape(input, other):
        what = "it asks whether tensors are equal whose shapes may differ"
        raise unexportable(what, facts.source[reader], "compare them with (a == b).all()")
    same = ops.eq(input=input, other=other)
    if reader.target is ops.equal:
        return same
    gap = ops.abs(input=ops.sub(input=input, other=other))
    allowed = ops.add(input=ops.abs(input=ops.mul(input=other, other=rtol)), other=atol)
    is_finite = ops.lt(input=gap, other=float("inf"))
    close = ops.logical_and(input=ops.le(input=gap, other=allowed), other=is_finite)
    if equal_nan:
        both = ops.logical_and(input=ops.isnan(input=input), other=ops.isnan(input=other))
        same = ops.logical_or(input=same, other=both)
    return ops.logical_or(input=same, other=close)


def _is_guard(node: fx.Node) -> bool:
    return bool(metadata.traits(node) & Trait.RAISES) and node not in derived.hoisted


def _wraps(node: fx.Node) -> bool:
    return node in derived.for_caller and isinstance(node.kwargs["data"], fx.Node)


def _computes_tensors(node: fx.Node) -> bool:
    is_call = node.op.startswith("call_") and node not in derived.argument
    has_tensors = node in facts.tensor_meta or metadata.traits(node) & Trait.OPAQUE
    return bool(is_call and has_tensors and not analysis.is_constant(node))


def _refuse_fallbacks(nodes: list[fx.Node], refusal: Refusal) -> None:
    env = env_of(nodes[0].graph.owning_module)

    def reason(node: fx.Node) -> str | None:
        found = (size for x in (node, *node.all_input_nodes) for size in sizes_in(symbolic(x)))
        return refusal(node) or ("a size depends on data" if env.depends_on_data(*found) else None)

    if reasons := {n: why for n in nodes if not analysis.is_element(n) and (why := reason(n))}:
        node, why = partition.first_refusal(reasons)
        what = f"{metadata.target_name(node)} would need PyTorch, since {why}"
        raise unexportable(what, facts.source[node], "write it with other ops, or use `save`")
