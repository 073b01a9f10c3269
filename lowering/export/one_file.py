"""Writing a lowered model as one file in its backend's own format."""

from __future__ import annotations

from typing import Any

from acc.errors import UnsupportedOpError, UsageError
from acc.ir import facts, metadata
from acc.ir.registry import Trait
from acc.ir.source import Source
from acc.traced import TracedModule
from lowering.artifact import files
from lowering.artifact.terminals import arguments_of, parts_in, tensor_names, unique
from lowering.build import partition
from lowering.build.stitch import convert
from lowering.kit.backend import Backend, Builder
from lowering.kit.weights import Weights
from passes.core import analysis, derived
from passes.core.builder import env_of


def export(module: TracedModule, backend: Backend, path: files.StrPath) -> None:
    if getattr(backend.builder, "export", Builder.export) is Builder.export:
        raise UsageError(
            f"the {backend.name} backend cannot write a model as one file",
            Source.of_caller(),
            'lower with backend="onnx", or with backend="cpu" for a C library in a folder',
        )
    target, convention = files.writable(path), module.convention
    _refuse_what_a_file_cannot_hold(module, backend)

    graph = module.graph
    nodes = [
        n
        for n in graph.nodes
        if n.op == "call_function" and n in facts.tensor_meta and n not in derived.argument
    ]
    nodes = [node for node in nodes if not analysis.is_constant(node)]
    inputs = sorted(
        (n for n in graph.nodes if n in facts.input_index), key=lambda n: facts.input_index[n]
    )
    # A `ModelOutput` has each of its tensors twice, as an item and as an attribute.
    results: Any = graph.output_node().args[0]
    outputs = dict.fromkeys(zip(results, tensor_names(parts_in(convention.result)), strict=True))
    symbols = partition.bind_symbols(module, nodes, inputs)
    whole = partition.Partition(nodes, inputs, [node for node, _ in outputs], symbols)

    names = unique([*tensor_names(arguments_of(convention)), *(name for _, name in outputs)])
    builder = convert(whole, backend)
    try:
        builder.export(target, Weights(module), names[: len(inputs)], names[len(inputs) :])
    except OSError as error:
        raise files.cannot_write(path, error.strerror or str(error)) from error


def _refuse_what_a_file_cannot_hold(module: TracedModule, backend: Backend) -> None:
    def refuse(what: str, at: Any, hint: str) -> UnsupportedOpError:
        return UnsupportedOpError(
            f"the model cannot be written as one {backend.name} file: {what}", at, hint
        )

    convention = module.convention
    stateless = "pass the state in as an argument, and return its new value"
    for state in convention.state:
        raise refuse(f"it writes {state.slot.name}", state.written_at, stateless)
    if convention.updates:
        raise refuse("it changes a container that it is given", convention.defined_at, stateless)
    for node in module.graph.nodes:
        source, traits = facts.source[node], metadata.traits(node)
        if analysis.is_write_back(node):
            written = analysis.argument(node, "input")
            name = written.target if written.op == "get_attr" else written.name
            raise refuse(f"it changes {name} in place", source, stateless)
        if traits & Trait.RAISES and (node in facts.from_values or node.op == "call_module"):
            hint = "make the choice with tensor ops (torch.where)"
            raise refuse("it has a guard or check on a tensor's value", source, hint)
    for node, _ in env_of(module).origins.values():
        hint = "keep a fixed number of results, as topk does"
        raise refuse("it has a size that depends on data", facts.source[node], hint)
    for condition, at in env_of(module).choices.items():
        hint = "narrow the Dims in dynamic_shapes until that always holds"
        raise refuse(f"it has a guard that {condition}", at, hint)
    for node in module.graph.nodes:
        computes = (
            node.op.startswith("call_")
            and not analysis.is_element(node)
            and not analysis.is_constant(node)
        )
        if computes and (node in facts.tensor_meta or metadata.traits(node) & Trait.OPAQUE):
            if reason := backend.refusal(node):
                raise refuse(
                    f"{metadata.target_name(node)} would run in PyTorch, since {reason}",
                    facts.source[node],
                    "write it with other ops",
                )
    results: Any = module.graph.output_node().args[0]
    if not results or not all(map(metadata.is_tensor, results)):
        what = "a Python number that it computes" if results else "no tensor"
        raise refuse(f"it returns {what}", convention.defined_at, "return tensors")
