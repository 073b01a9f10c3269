"""Verifying a model that has narrow layers.

Such a layer rounds its input. Two runs that differ in the last bit round some value differently,
and a few layers on they are as far from each other as from eager. A tolerance that allowed for
that would pass a wrong kernel. So torch runs the same graph in step with the backend: it checks
the input of each narrow layer, and then goes on from the backend's, which both round alike.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from acc import acc_ops, agreement
from acc.agreement.float64 import InFloat64
from acc.calls import autocast
from acc.capture import session
from acc.errors import VerificationError
from acc.ir import facts, metadata, structure
from acc.ir.rounding import HALVES, without_rounding
from acc.ir.source import Source
from lowering.build.handover import Handover
from lowering.build.stitch import convert
from lowering.kit.backend import Partition, Program
from lowering.kit.interpreter import interpret
from lowering.kit.weights import Weights
from lowering.runtime import heap, verify
from lowering.runtime.variant import Variant
from lowering.runtime.variation import variations
from passes.core import analysis, derived
from passes.optimize.narrowing import NARROW_OPS
from passes.optimize.quantized import WHOLE_OPS

# Two runs of one graph round alike, even in 16 bits, unless they have drifted.
_ALIKE = agreement.TOLERANCES | dict.fromkeys(HALVES, agreement.TOLERANCES[torch.float32])
_SHALLOW = 40  # roundings. With more, it is not worth a run to see whether they have


def has_narrow_layers(graph: fx.Graph) -> bool:
    is_widened = graph.owning_module in derived.widened_from  # type: ignore[operator]
    is_unpacked = graph.owning_module in derived.coarsest_step  # type: ignore[operator]
    return is_widened or is_unpacked or any(node.target in NARROW_OPS for node in graph.nodes)


def _rounds(node: fx.Node) -> bool:
    is_cast = analysis.is_call(node, acc_ops.to_dtype) and analysis.dtype_of(node) in HALVES
    return is_cast or node.target in (*NARROW_OPS, *WHOLE_OPS)


def verify_narrow(
    model: Any, variant: Variant, call: verify.Call, written: list[Tensor]
) -> tuple[verify.Outcome, verify.Outcome]:
    """The graph must be the model but for its rounding, and the backend must run that graph.

    Returns eager's outcome, and the variant's.
    """
    built = variant.code.built
    graph, name = built.optimized, built.report.backend
    in_torch, in_step = _Runner(variant, in_step=False), _Runner(variant, in_step=True)
    with without_rounding():
        eager = verify.verify(model, in_torch, graph, None, name, call, written)

    def outcome(form: Any, call: verify.Call) -> verify.Outcome:
        is_random = verify.may_draw(graph)
        with session.undone(model, [*written, *structure.tensors_in(call)], draws=is_random):
            return agreement.outcome(form, *call)

    def differences(expected: verify.Outcome, actual: verify.Outcome) -> list[agreement.Finding]:
        found = verify.findings(expected, actual, graph, _ALIKE)
        return [each for each in found if each.problem]

    def check_in_step(call: verify.Call, actual: verify.Outcome) -> None:
        # The build that shows its layers' inputs may add in another order than the real one.
        if problem := _gross(differences(outcome(in_step, call), actual), verify.MOSTLY_ROUNDING):
            raise _disagreement(name, problem, graph.convention.defined_at)

    actual = outcome(variant, call)
    must_drift = sum(map(_rounds, graph.graph.nodes)) > _SHALLOW
    if must_drift or differences(outcome(in_torch, call), actual):
        check_in_step(call, actual)
    for varied, _ in variations(call):
        try:
            on_varied = outcome(variant, varied)
        except Exception:  # the model need not take random values
            continue
        if not verify.has_nan(on_varied):
            check_in_step(varied, on_varied)
            break
    return eager, actual


def _gross(found: Sequence[agreement.Finding], share_of_largest: float) -> str | None:
    """The first difference in structure, or of that size and in more than a few values."""
    for each in found:
        is_large = each.error_of_largest > share_of_largest and each.share_wrong > verify.FEW
        if is_large or (math.isinf(each.error) and not each.error_of_largest):
            return f"{each.where} {each.problem}"
    return None


def _disagreement(backend: str, problem: str, at: Any) -> VerificationError:
    return VerificationError(
        f"the {backend} backend {verify.DISAGREES} the same narrow graph in PyTorch: {problem}",
        at,
        "report it to the backend's author, and lower the model with no precision",
    )


@dataclass
class _Runner:
    """Is called as the variant is, and has torch run each partition."""

    variant: Variant
    in_step: bool
    _program: Program | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        built = self.variant.code.built
        inputs, found = self.variant.convention.enter(args, kwargs)
        if self._program is None:
            with torch.no_grad(), autocast.switched(autocast.settings(), on=False):
                self._program = built.stitched.load(self.variant.weights(), self._partition)
        return self.variant.run(self._program, inputs, found)

    def _partition(self, handover: Handover, weights: Weights) -> Program:
        partition, backend = handover.partition, self.variant.code.built.stitched.backend
        if not self.in_step:
            return lambda *values: interpret(partition, handover.given(values), weights)
        layers = filter(_rounds, partition.nodes)
        shown = {analysis.argument(layer, "input") for layer in layers} & {*partition.nodes}
        outputs = [*partition.outputs, *sorted(shown - {*partition.outputs})]
        builder = convert(replace(partition, outputs=outputs), backend)
        program = handover.load(weights, builder)

        def run(*values: Any) -> Sequence[Any]:
            heap.return_free_memory()
            results = program(*values)
            native = dict(zip(outputs, results, strict=True))
            if fault := _first_fault(partition, handover.given(values), weights, native):
                raise _disagreement(backend.name, *fault)
            return results[: len(partition.outputs)]

        return run


def _first_fault(
    partition: Partition, given: dict[fx.Node, Any], weights: Weights, native: dict[fx.Node, Any]
) -> tuple[str, Source] | None:
    """Among the `native` values, each of which torch computes from those before it."""

    def followed(is_kept: Callable[[str, Any], object]) -> verify.Outcome:
        own = {}

        def exchanged(node: fx.Node, value: Any) -> Any:
            if node in native and is_kept(node.name, value):
                own[node.name] = value
            return native.get(node, value)

        interpret(partition, given, weights, exchanged)
        return own

    def faults(
        expected: verify.Outcome, yardstick: verify.Outcome | None
    ) -> list[agreement.Finding]:
        found = agreement.findings(expected, actual, yardstick=yardstick)
        return [each for each in found if each.problem and each.share_wrong > verify.TIES]

    actual = {node.name: value for node, value in native.items()}
    suspects = followed(lambda name, value: faults({name: value}, None))
    if not suspects:
        return None
    with InFloat64():
        wide = followed(lambda name, _: name in suspects)
    for fault in faults(suspects, wide):
        node = next(node for node in native if node.name == fault.where)
        return f"{metadata.target_name(node)} {fault.problem}", facts.source[node]
    return None
