"""Running a traced or lowered module beside eager, and leaving no trace of either call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx, nn

from acc import agreement
from acc.agreement import Finding
from acc.calls.results import Build, Output, Template
from acc.capture import session
from acc.errors import VerificationError
from acc.ir import facts, metadata, structure
from acc.ir.registry import Trait
from acc.torch_private import tf32_settings
from acc.traced import TracedModule
from lowering.artifact.records import stands_for
from lowering.runtime.module import LoweredModule, parts_of
from passes.core import derived

Call = tuple[list[Any], dict[str, Any]]
Tolerances = Mapping[torch.dtype, float]

_AS_EXACT_AS = {"tf32": torch.float16, "fp16": torch.float16, "bf16": torch.bfloat16}


def verify(
    model: Callable[..., Any],
    candidate: Callable[..., Any],
    graph: TracedModule,
    precision: str | None,
    backend_name: str,
    call: Call,
    written: list[Tensor],
) -> None:
    """Raise `VerificationError` unless `candidate`, built from `graph`, agrees with `model`.

    `written` has the tensors that the trace saw a call change in place.
    """
    outcomes = []
    for form in (model, candidate):
        with session.undone(model, written):
            outcomes.append(agreement.outcome(form, *call))
    expected, actual = outcomes
    for finding in findings(expected, actual, graph, _tolerances(graph, precision)):
        if finding.problem:
            raise VerificationError(
                f"the {backend_name} backend disagrees with eager on the sample: "
                f"{finding.where} {finding.problem}",
                graph.convention.defined_at,
                "lower with verify=False, and lowering.minimize(model, lowered, sample) finds the "
                "op; a model may also be this sensitive to rounding (ties in an argmax, say)",
            )


def graph_of(candidate: Any) -> TracedModule | None:
    if isinstance(candidate, LoweredModule):
        return parts_of(candidate)[1].optimized
    return candidate if isinstance(candidate, TracedModule) else None


def tolerances_for(candidate: Any) -> dict[torch.dtype, float]:
    if not isinstance(candidate, LoweredModule):
        return dict(agreement.TOLERANCES)
    recipe, built = parts_of(candidate)
    return _tolerances(built.optimized, recipe.settings.precision)


def _tolerances(graph: TracedModule, precision: str | None) -> dict[torch.dtype, float]:
    """The usual ones, unless the graph is computed in a lower precision."""
    if precision in (None, "fp32") and _may_use_tf32(graph):
        precision = "tf32"
    least = agreement.TOLERANCES[_AS_EXACT_AS.get(precision or "", torch.float64)]
    return {dtype: max(usual, least) for dtype, usual in agreement.TOLERANCES.items()}


def _may_use_tf32(graph: TracedModule) -> bool:
    devices = (pattern.device for pattern in graph.convention.tensor_patterns())
    return any(device and device.type == "cuda" for device in devices) and "tf32" in tf32_settings()


def undone(models: Iterable[Any], call: Call) -> AbstractContextManager[None]:
    """Put back whatever a call of any of these changes: arguments, state and generators."""
    reachable, written = [], structure.tensors_in(call)
    for model in models:
        if (graph := graph_of(model)) is None:
            reachable.append(model)
            written += model.buffers() if isinstance(model, nn.Module) else ()
            continue
        objects = graph.objects().values()
        reachable += [state.slot.holder for state in graph.convention.state]
        reachable += [value for value in objects if isinstance(value, nn.Module)]
        if any(metadata.traits(n) & Trait.WRITES or n in facts.writes for n in graph.graph.nodes):
            written += [*graph.parameters(), *graph.buffers()]
            written += structure.tensors_in([state.slot.get() for state in graph.convention.state])
    return session.undone(reachable, written)


def findings(
    expected: Any, actual: Any, graph: TracedModule | None, tolerances: Tolerances
) -> list[Finding]:
    """Of two outcomes. Only shapes and dtypes are compared downstream of a random op."""
    step = agreement.quantization_step(graph.graph) if graph else 0.0
    found = agreement.findings(
        expected, actual, tolerances=tolerances, slack=step, stands_for=stands_for
    )
    if graph is None or (is_drawn := _drawn(graph)) is None:
        return list(found)
    shapes = agreement.findings(expected, actual, slack=math.inf, stands_for=stands_for)
    return [f for f in found if not is_drawn(f.where)] + [f for f in shapes if is_drawn(f.where)]


def _drawn(graph: TracedModule) -> Callable[[str], bool] | None:
    """Which parts of an outcome a draw reaches. It fills memory in order, so layout matters."""
    random: set[fx.Node] = set()
    for node in graph.graph.nodes:
        draws = metadata.traits(node) & Trait.RANDOM or node in facts.random
        if draws or not random.isdisjoint(node.all_input_nodes):
            random.add(node)
    convention = graph.convention
    if not random or graph not in derived.shape_env:  # a mere trace draws as eager does
        return None
    writes = any(metadata.traits(node) & Trait.WRITES for node in random)
    if writes or convention.updates or convention.returns_result:
        return lambda where: True
    outputs: Any = graph.graph.output_node().args[0]

    def reached(template: Template, path: structure.Path) -> Iterable[str]:
        if isinstance(template, Output) and outputs[template.index] in random:
            yield structure.describe_path(path)
        for key, part in template.parts.items() if isinstance(template, Build) else ():
            yield from reached(part, (*path, key))

    return set(reached(convention.result, ("the result",))).__contains__
