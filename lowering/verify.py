"""Checking a lowered module against eager, once, on the sample."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from acc import agreement, metadata, structure
from acc.capture import session
from acc.errors import VerificationError
from acc.registry import Trait
from acc.traced import TracedModule
from lowering.runtime import LoweredModule


def verify(
    model: Callable[..., Any],
    lowered: LoweredModule,
    optimized: TracedModule,
    call: tuple[list[Any], dict[str, Any]],
    written: list[Tensor],
) -> None:
    outcomes = []
    for candidate in (model, lowered):
        with session.undone(model, written):
            outcomes.append(agreement.outcome(candidate, *call))
    expected, actual = outcomes
    problem = agreement.difference(expected, actual, values=False)
    steady, step = (
        _without_random(expected, actual, optimized),
        agreement.quantization_step(optimized.graph),
    )
    problem = problem or agreement.difference(*steady, slack=step)
    if problem:
        raise VerificationError(
            f"the {lowered.report.backend} backend disagrees with eager on the sample: {problem}",
            optimized.convention.defined_at,
            'try backend="reference" to see whether the backend is at fault; if the model is this '
            "sensitive to rounding (ties in an argmax, say), pass verify=False",
        )


def _without_random(expected: Any, actual: Any, optimized: TracedModule) -> tuple[Any, Any]:
    """A draw fills memory in order, so its values depend on layout: leave out what it reaches."""
    random = set()
    for node in optimized.graph.nodes:
        draws = metadata.traits(node) & Trait.RANDOM or "random" in node.meta
        if draws or not random.isdisjoint(node.all_input_nodes):
            random.add(node)
    output = optimized.graph.output_node()
    if not random:
        return expected, actual
    convention = optimized.convention
    if convention.updates or any(metadata.traits(node) & Trait.WRITES for node in random):
        return {}, {}
    marks = convention.result.fill([_DRAWN if n in random else None for n in output.args[0]])  # type: ignore[union-attr]
    kept = [mark is not _DRAWN for mark in structure.leaves(marks)]

    def steady(outcome: Any) -> Any:
        leaves = structure.leaves(outcome["the result"])
        return outcome | {"the result": [x for x, keep in zip(leaves, kept, strict=False) if keep]}

    return steady(expected), steady(actual)


_DRAWN = object()
