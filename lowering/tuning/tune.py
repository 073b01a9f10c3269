"""What `lower` and `optimize` do with `calibration` and `max_error`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from acc.arguments import usage_error
from acc.calls.stand_ins import module_behind
from acc.capture.options import Options
from acc.errors import TraceError
from acc.ir import structure
from lowering.artifact.recipe import ByWeight
from lowering.runtime import accuracy
from lowering.runtime.adaptive.module_site import Optimization
from lowering.runtime.notices import warn
from lowering.runtime.variant import Variant
from lowering.runtime.verify import Call
from lowering.tuning.bounding import bounded
from lowering.tuning.calibrating import calibrated
from lowering.tuning.recording import calls_in, calls_of_parts
from lowering.tuning.trials import Trial, Trials


@dataclass(frozen=True)
class Request:
    calls: Mapping[str, Sequence[Call]]  # by the path of what is called, which for the model is ""
    max_error: float | None

    @classmethod
    def checked(
        cls, model: Any, precision: str | None, calibration: Any, max_error: Any
    ) -> Request | None:
        if calibration is None and max_error is None:
            return None
        if precision is None:
            name = "max_error" if calibration is None else "calibration"
            hint = 'pass one too, such as precision="int8"'
            raise usage_error(f"{name} is for a narrow precision, and none is given", hint)
        is_number = isinstance(max_error, numbers.Real) and not isinstance(max_error, bool)
        if max_error is not None and not (is_number and 0 < max_error < math.inf):
            hint = "pass a share of the result's norm, such as 0.02"
            raise usage_error(f"max_error is {max_error!r}", hint)
        if getattr(module_behind(model), "training", False):  # a call would move its batch norms
            raise usage_error("a model in training mode cannot be calibrated", "call model.eval()")
        calls = {} if calibration is None else calls_in(calibration, model)
        for each in calls.values():
            for index, call in enumerate(each):
                _check_values(index, call)
        return cls(calls, max_error and float(max_error))


def _check_values(index: int, call: Call) -> None:
    for tensor in structure.tensors_in(call):
        if tensor.is_meta or (tensor.is_floating_point() and tensor.to_dense().isnan().any()):
            what = "a meta tensor" if tensor.is_meta else "a NaN"
            raise usage_error(f"calibration call {index} has {what}", "pass real inputs")


def tuned_variant(
    model: Callable[..., Any],
    sample: Call,
    variant: Variant,
    written: list[Tensor],
    options: Options,
    request: Request,
) -> Variant:
    """`variant` is for `sample`, and has no tuning."""
    if request.calls and "" not in request.calls:
        what = f"calibration calls the model's {next(iter(request.calls))}, and never the model"
        raise usage_error(what, "pass a list of the model's own calls")
    settings, calls = variant.recipe.settings, request.calls.get("")
    trials = Trials(model, calls or [sample], settings, options, (variant, written))
    trial = _within(trials, calibrated(trials) if calls else trials.first, request.max_error)
    variant = trial.variants[0]
    settings = trial.tunings.applied_to(settings, variant.recipe.objects)
    variant.recipe = replace(variant.recipe, settings=settings, error=trial.error)
    return variant


def _within(trials: Trials, trial: Trial, max_error: float | None) -> Trial:
    if max_error is not None:
        return bounded(trials, trial, max_error)
    accuracy.warn_if_large(trial.error, trials.settings.precision)
    return trial


def tune_optimization(model: Any, optimization: Optimization, request: Request) -> None:
    """If the model is no one graph, each part is tuned on what it is given."""
    if not request.calls:
        hint = "pass calibration too: a list of calls, or a function that makes some"
        raise usage_error("optimize has no calls on which to hold the error to max_error", hint)
    pending, measured = dict(request.calls), ByWeight()
    optimization.measured = measured if request.max_error else None
    while pending:
        path, calls = pending.popitem()
        part = model.get_submodule(path) if path else model
        try:
            trials = Trials(part, calls, optimization.settings, Options())
        except TraceError as error:
            if isinstance(part, nn.Module):
                inner = calls_of_parts(part, calls)
                pending |= {f"{path}.{name}".lstrip("."): given for name, given in inner.items()}
            else:
                warn(f"the function is not calibrated, since it runs in PyTorch: {error.what}")
            continue
        trial = _within(trials, calibrated(trials), request.max_error)
        optimization.tunings.update(trial.tunings)
        optimization.errors[path] = trial.error
        objects = (x for variant in trial.variants for x in variant.recipe.objects.values())
        measured.update((x, None) for x in objects if isinstance(x, Tensor))
    if request.max_error and (parts := sorted(optimization.errors.keys() - {""})):
        warn(
            "the model is no one graph, so max_error bounds the error of each of its parts, and "
            f"not of the whole: {', '.join(parts)}"
        )
