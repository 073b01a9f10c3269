"""What `lower` and `optimize` do with `calibration` and `max_error`."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from acc.arguments import usage_error
from acc.calls.stand_ins import module_behind
from acc.capture.options import Options
from acc.errors import TraceError
from acc.ir import structure
from lowering.artifact.recipe import ByWeight, Settings
from lowering.runtime import accuracy
from lowering.runtime.given_calls import several_calls
from lowering.runtime.notices import warn
from lowering.runtime.variant import Variant
from lowering.runtime.verify import Call
from lowering.tuning.bounding import bounded
from lowering.tuning.calibrating import calibrated
from lowering.tuning.trials import Trials, blamed


@dataclass(frozen=True)
class Request:
    calls: Sequence[Call]  # none, if there is no calibration
    max_error: float | None

    @classmethod
    def checked(cls, precision: str | None, calibration: Any, max_error: Any) -> Request | None:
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
        calls = [] if calibration is None else several_calls(calibration, "calibrate")
        for index, call in enumerate(calls):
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
    settings = variant.recipe.settings
    trials = Trials(model, request.calls or [sample], settings, options, (variant, written))
    trial = calibrated(trials) if request.calls else trials.first
    if request.max_error is None:
        accuracy.warn_if_large(trial.error, settings.precision)
    else:
        trial = bounded(trials, trial, request.max_error)
    variant = trial.variants[0]
    settings = trial.tunings.applied_to(settings, variant.recipe.objects)
    variant.recipe = replace(variant.recipe, settings=settings, error=trial.error)
    return variant


def tunings_for(model: Callable[..., Any], calls: Sequence[Call], settings: Settings) -> ByWeight:
    """For `optimize`. If the model is no one graph, each part is calibrated on what it is given."""
    if getattr(module_behind(model), "training", False):
        raise usage_error("a model in training mode cannot be calibrated", "call model.eval()")
    try:
        trials = Trials(model, calls, settings, Options())
    except TraceError as error:
        if not isinstance(model, nn.Module):
            warn(f"the function is not calibrated, since it runs in PyTorch: {error.what}")
            return ByWeight()
        found = ByWeight()
        for part, given in _calls_of_parts(model, calls).items():
            found.update(tunings_for(part, given, settings))
        return found
    return calibrated(trials).tunings


def _calls_of_parts(model: nn.Module, calls: Sequence[Call]) -> dict[nn.Module, list[Call]]:
    """Of the outermost modules inside it that are called, and have matrices."""
    found: dict[nn.Module, list[Call]] = {}
    running: list[nn.Module] = []

    def copy(leaf: Any) -> Any:
        return leaf.clone() if isinstance(leaf, Tensor) else leaf

    def enter(part: nn.Module, args: Any, kwargs: Any) -> None:
        if not running:
            found.setdefault(part, []).append(structure.map_leaves((list(args), kwargs), copy))
        running.append(part)

    def leave(*_: Any) -> None:
        running.pop()

    with contextlib.ExitStack() as hooks:
        for part in model.modules():
            if part is not model and any(each.dim() > 1 for each in part.parameters()):
                hooks.enter_context(part.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(part.register_forward_hook(leave, always_call=True))
        for index, call in enumerate(calls):
            with blamed(index):
                accuracy.results_of(model, model, call, list(model.buffers()))
    return found
