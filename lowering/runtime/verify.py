"""Running a traced or lowered module beside eager, and leaving no trace of either call."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from acc import agreement
from acc.agreement import Finding, Tolerances
from acc.agreement.float64 import InFloat64
from acc.calls.results import Build, Output, Template
from acc.capture import session
from acc.errors import AccError, VerificationError
from acc.ir import facts, metadata, structure
from acc.ir.registry import Trait
from acc.ir.rounding import HALVES_BY_NAME
from acc.torch_private import tf32_settings
from acc.traced import TracedModule
from lowering.artifact.records import stands_for
from lowering.kit.late_errors import raised_at_once
from lowering.runtime import heap
from lowering.runtime.variation import variations
from passes.core import derived

Call = tuple[list[Any], dict[str, Any]]
Outcome = dict[str, Any]

_LEAST_TOLERANCES = {
    **{name: agreement.TOLERANCES[dtype] for name, dtype in HALVES_BY_NAME.items()},
    "tf32": agreement.TOLERANCES[torch.float16],
    **agreement.QUANTIZED_TOLERANCES,
}
DISAGREES = "disagrees with"  # in the error of each backend that is found wrong
MOSTLY_ROUNDING = 0.1  # where rounding is this share of a result, a wrong one would pass too
FEW = 0.25  # of a tensor's values: no more are taken for ties
_SHAKE = 4e-6  # more than any backend's sums round in float32
TIES = 1e-3  # the share of random values that may lie on the edge of a choice, such as an argmax


@raised_at_once()
def verify(
    model: Callable[..., Any],
    candidate: Callable[..., Any],
    graph: TracedModule,
    precision: str | None,
    backend_name: str,
    call: Call,
    written: list[Tensor],
) -> Outcome:
    """Raise `VerificationError` unless `candidate`, built from `graph`, agrees with `model`.

    `written` has the tensors that the trace saw a call change in place. Returns eager's outcome.
    """
    sample = _Trial(model, graph, precision, call, written)
    problem = sample.problem(eager := sample.outcome(model), sample.outcome(candidate))
    on, inputs = "the sample", "sample"
    if problem is None and (problem := _problem_on_a_variation(sample, candidate)):
        on, inputs = "random values in place of the sample's constant ones", "random_inputs"
    if problem:
        raise VerificationError(
            f"the {backend_name} backend {DISAGREES} eager on {on}: {problem}",
            graph.convention.defined_at,
            f"lower with verify=False, and lowering.minimize(model, lowered, {inputs}) finds the "
            "op; a model may also be this sensitive to rounding (ties in an argmax, say)",
        )
    return eager


@dataclass(frozen=True)
class _Trial:
    model: Callable[..., Any]
    graph: TracedModule
    precision: str | None
    call: Call
    written: list[Tensor]
    chance: float = 0.0  # the share of a tensor's values that may differ

    def _undone(self) -> AbstractContextManager[None]:
        return session.undone(self.model, self.written, draws=may_draw(self.graph))

    def outcome(self, form: Callable[..., Any]) -> Outcome:
        with self._undone():
            return agreement.outcome(form, *self.call)

    def problem(self, expected: Outcome, actual: Outcome) -> str | None:
        """The first difference that eager's own rounding does not account for."""
        compared = (expected, actual, self.graph, tolerances_of(self.graph, self.precision))
        suspects = left = [
            each for each in findings(*compared) if each.problem and each.share_wrong > self.chance
        ]
        for shake in (0.0, _SHAKE):
            if not left or (shake and any(each.share_wrong > FEW for each in left)):
                break
            heap.return_free_memory()
            with self._undone():
                yardstick = in_another_precision(self.model, self.call, self.precision, shake)
            heap.return_free_memory()
            still = {each.where for each in findings(*compared, yardstick) if each.problem}
            left = [each for each in left if each.where in still]
            del yardstick
        if left:
            return f"{left[0].where} {left[0].problem}"
        for each in suspects:
            if each.error_of_largest > MOSTLY_ROUNDING and each.share_wrong > FEW:
                what = f"acc cannot verify {each.where}: on the sample, eager's is mostly rounding"
                warnings.warn(what, stacklevel=2)
        return None


def _problem_on_a_variation(sample: _Trial, candidate: Callable[..., Any]) -> str | None:
    for call, varied in variations(sample.call):
        trial = replace(sample, call=call, written=[*sample.written, *varied], chance=TIES)
        actual: Outcome | Exception
        try:
            actual = trial.outcome(candidate)  # first, since a guard saves running eager
        except AccError:
            continue
        except Exception as error:
            actual = error
        try:
            expected = trial.outcome(trial.model)
        except Exception:
            continue
        if isinstance(actual, Exception):
            return f"it raised {type(actual).__name__}: {actual}"
        if not has_nan(expected):
            return trial.problem(expected, actual)
    return None


def has_nan(outcome: Outcome) -> bool:
    """Backends spread NaN differently, and it would hide the other values."""
    return any(x.is_floating_point() and x.isnan().any() for x in structure.tensors_in(outcome))


def in_another_precision(
    model: Callable[..., Any], call: Call, precision: str | None, shake: float = 0.0
) -> Outcome | None:
    """Eager in the lower precision that was asked for, or else in float64. None if it fails so."""
    devices = {tensor.device.type for tensor in structure.tensors_in(call)} or {"cpu"}
    try:
        with contextlib.ExitStack() as modes:
            if precision in HALVES_BY_NAME:
                for device in devices:
                    modes.enter_context(torch.autocast(device, HALVES_BY_NAME[precision]))
            else:
                modes.enter_context(InFloat64(shake))
            return agreement.outcome(model, *call)
    except Exception:
        return None


def tolerances_of(graph: TracedModule, precision: str | None) -> dict[torch.dtype, float]:
    """The usual ones, unless the graph is computed in a lower precision."""
    if precision in (None, "fp32") and _may_use_tf32(graph):
        precision = "tf32"
    if graph in derived.coarsest_step and precision != "int4":
        precision = "int8"  # one rounding that falls the other way moves many after it
    half = derived.widened_from.get(graph)
    return tolerances_at(precision, agreement.TOLERANCES[half] if half else 0.0)


def tolerances_at(precision: str | None, least: float = 0.0) -> dict[torch.dtype, float]:
    least = max(least, _LEAST_TOLERANCES.get(precision or "", 0.0))
    return {dtype: max(usual, least) for dtype, usual in agreement.TOLERANCES.items()}


def _may_use_tf32(graph: TracedModule) -> bool:
    devices = (pattern.device for pattern in graph.convention.tensor_patterns())
    return any(device and device.type == "cuda" for device in devices) and "tf32" in tf32_settings()


def findings(
    expected: Outcome,
    actual: Outcome,
    graph: TracedModule | None,
    tolerances: Tolerances,
    yardstick: Outcome | None = None,
) -> list[Finding]:
    """Of two outcomes. Only shapes and dtypes are compared downstream of a random op."""
    step = agreement.quantization_step(graph.graph) if graph else 0.0
    step = max(step, derived.coarsest_step.get(graph, 0.0)) if graph else step
    found = agreement.findings(
        expected,
        actual,
        tolerances=tolerances,
        slack=step,
        stands_for=stands_for,
        yardstick=yardstick,
    )
    if graph is None or (is_drawn := drawn(graph)) is None:
        return list(found)
    shapes = agreement.findings(expected, actual, slack=math.inf, stands_for=stands_for)
    return [f for f in found if not is_drawn(f.where)] + [f for f in shapes if is_drawn(f.where)]


def may_draw(graph: TracedModule) -> bool:
    """A call that is no acc op may draw on other calls than the sample."""
    return any(metadata.traits(node) & (Trait.RANDOM | Trait.OPAQUE) for node in graph.graph.nodes)


def drawn(graph: TracedModule) -> Callable[[str], bool] | None:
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
