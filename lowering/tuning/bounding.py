"""Widening the layers that do most harm for their work, until the error fits a bound.

Trying each layer in turn would take a run of the model for each. One backward pass gives them all:
the gradient of a random projection of the result, times what rounding does to a layer's output, is
to first order what it does to the result. That orders the layers, and a few builds then find how
many it takes.
"""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from acc.errors import VerificationError
from acc.ir.source import Source
from lowering.artifact.recipe import ByWeight
from lowering.build.pipeline import progress
from lowering.runtime.notices import warn
from lowering.runtime.variant import Variant
from lowering.runtime.verify import Call
from lowering.tuning.simulation import Simulation
from lowering.tuning.trials import Trial, Trials
from passes.core import analysis
from passes.core.work import work_of
from passes.optimize import narrowing
from passes.optimize.calibration import Tuning, channel_dim, matrices_of

_PROBES = 4  # backward passes for each graph
_GUESSES = 4  # builds, after which the first that fits is taken
_LEFT = 0.02  # about the share of a layer's squared error that the next wider format leaves


class _Step(NamedTuple):
    weights: list[Tensor]
    precision: str
    gain: float  # in squared error
    work: float


@dataclass
class _Layer:
    """All the uses of one weight."""

    weights: list[Tensor]
    wider: list[str]
    harm: float = 0.0
    work: float = 0.0

    def steps(self) -> list[_Step]:
        gains = (self.harm * _LEFT**count for count in itertools.count())
        return [_Step(self.weights, *each, self.work) for each in zip(self.wider, gains)]  # noqa: B905


def bounded(trials: Trials, start: Trial, max_error: float) -> Trial:
    best = start if start.error.worst <= max_error else _search(trials, start, max_error)
    if best is not start and not any(_narrow_layers(each) for each in best.variants):
        warn(f"no layer is narrow, since the error would then be over max_error={max_error}")
    return replace(best, tunings=_with_wide_layers_kept(best))


def _search(trials: Trials, start: Trial, max_error: float) -> Trial:
    progress.info("finding the most sensitive layers")
    steps = [step for layer in _layers(trials, start) for step in layer.steps()]
    steps.sort(key=lambda step: -step.gain / step.work)
    # What is left of the squared error after so many steps, in units that each trial gives anew.
    left = [*itertools.accumulate((step.gain for step in reversed(steps)), initial=0.0)][::-1]
    too_few, enough, best, count, error = 0, len(steps) + 1, None, 0, start.error
    for attempt in itertools.count():
        if enough - too_few == 1 or (best and attempt >= _GUESSES):
            break
        if attempt < _GUESSES and 0 < error.worst < math.inf and left[count]:
            allowed = left[count] * (max_error / error.worst) ** 2
            count = bisect.bisect_left(left, -allowed, key=operator.neg)
        else:
            count = (too_few + enough) // 2
        count = min(max(count, too_few + 1), enough - 1)
        trial = trials.measure(_after(steps[:count], start.tunings))
        progress.info("after %d of %d widenings, the error is %s", count, len(steps), trial.error)
        if (error := trial.error).worst <= max_error:
            enough, best = count, trial
        else:
            too_few = count
    if best is None:
        raise VerificationError(
            f"the error cannot be kept within max_error={max_error}: with every layer as wide as "
            f"it can be, it is {error}",
            Source.of_caller(),
            "raise max_error, or lower the model with no precision",
        )
    return best


def _after(steps: list[_Step], tunings: ByWeight) -> ByWeight:
    widened = ByWeight(tunings)
    for step in steps:
        for weight in step.weights:
            widened[weight] = replace(widened.get(weight, Tuning()), precision=step.precision)
    return widened


def _with_wide_layers_kept(trial: Trial) -> ByWeight:
    """Another processor may narrow a layer that this one does not, and so break the bound."""
    wide, narrow = ByWeight(), ByWeight()
    for variant in trial.variants:
        for node in variant.code.built.optimized.graph.nodes:
            if (is_narrow := node.target in narrowing.NARROW_OPS) or narrowing.why_wide(node):
                (narrow if is_narrow else wide).update((w, None) for w in _weights(variant, node))
    kept = [weight for weight in wide if weight not in narrow]
    return _after([_Step(kept, "fp32", 0, 0)], trial.tunings)


def _narrow_layers(variant: Variant) -> list[fx.Node]:
    nodes = variant.code.built.optimized.graph.nodes
    return [node for node in nodes if node.target in narrowing.NARROW_OPS]


def _weights(variant: Variant, layer: fx.Node) -> list[Tensor]:
    objects = variant.recipe.objects
    return [objects[path] for path in matrices_of(layer) if path in objects]


def _layers(trials: Trials, trial: Trial) -> list[_Layer]:
    found = ByWeight()  # of `_Layer`s
    for variant, indices in trials.served(trial):
        if not (nodes := _narrow_layers(variant)):
            continue
        simulation, harm = Simulation(trials.model, variant), Counter[fx.Node]()
        for probe in range(_PROBES):
            call = trials.calls[indices[probe * len(indices) // _PROBES]]
            harm.update(_harm(simulation, call, torch.Generator().manual_seed(probe)))
        offered = ["fp32", *variant.code.built.stitched.backend.precisions]
        for node in nodes:
            format = node.kwargs["format"]
            at = offered.index(str(format if format in offered else trials.settings.precision))
            if weights := _weights(variant, node):
                layer = found.setdefault(weights[0], _Layer(weights, offered[:at][::-1]))
                layer.harm += harm[node]
                layer.work += work_of(node)
    return list(found.values())


@torch.inference_mode(False)
def _harm(simulation: Simulation, call: Call, generator: torch.Generator) -> dict[fx.Node, float]:
    """The square of the result's relative error, if one layer alone were rounded."""
    results: dict[fx.Node, Tensor] = {}
    errors: dict[fx.Node, Tensor] = {}

    def visit(layer: fx.Node, given: dict[str, Any], result: Tensor) -> None:
        with torch.no_grad():
            errors[layer] = (analysis.op_of(layer)(**given) - result).nan_to_num(0, 0, 0)
        results[layer] = result.requires_grad_()

    def projection(output: Tensor) -> Tensor:
        values = output.where(output.abs() < torch.finfo(output.dtype).max / 2, 0)
        direction = torch.randn(output.shape, generator=generator, device="cpu").to(output)
        return (values * direction).sum() / values.detach().norm().clamp_min(1e-30)

    try:
        outputs = simulation.outputs(call, visit, with_gradients=True)
        with torch.enable_grad():
            total: Any = sum(projection(each) for each in outputs if each.requires_grad)
        gradients = torch.autograd.grad(total, [*results.values()], materialize_grads=True)
    except (RuntimeError, TypeError):  # an op has no derivative, or the result is integers
        simulation.outputs(call, visit)
        shares = {n: error.norm() / results[n].detach().norm() for n, error in errors.items()}
        return {layer: float(share.nan_to_num(0, 0)) ** 2 for layer, share in shares.items()}
    harm = {}
    for (layer, error), gradient in zip(errors.items(), gradients, strict=True):
        # A weight's error is the same at every position, so within a channel the effects add up.
        effects = (gradient * error).movedim(channel_dim(layer), 0).nan_to_num(0, 0, 0)
        harm[layer] = float(effects.reshape(len(effects), -1).sum(1).square().sum())
    return harm
