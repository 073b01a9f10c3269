"""How far a model in fewer bits is from eager, on the user's calls."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from acc import agreement
from acc.capture import session
from acc.ir import structure
from acc.traced import TracedModule
from lowering.artifact.recipe import MeasuredError
from lowering.runtime import verify
from lowering.runtime.notices import warn

LARGE = 0.2  # a mean error above this is a warning

Results = dict[str, Tensor]


def results_of(
    form: Callable[..., Any], model: Any, call: verify.Call, written: Sequence[Tensor]
) -> Results:
    """The tensors of a call's result, by where they are. `form` is `model`, or is built from it."""
    with session.undone(model, [*written, *structure.tensors_in(call)]):
        return results_in(agreement.outcome(form, *call))


def results_in(outcome: verify.Outcome) -> Results:
    return dict(agreement.named_tensors(outcome["the result"], ("the result",)))


def error_of(expected: Results, actual: Results, graph: TracedModule) -> float:
    """That of the worst tensor. One that a random draw reaches has none."""
    is_drawn = verify.drawn(graph) or (lambda where: False)
    errors = (_distance(x, actual.get(at)) for at, x in expected.items() if not is_drawn(at))
    return max(errors, default=0.0)


def _distance(expected: Tensor, actual: Tensor | None) -> float:
    """‖actual - expected‖ / ‖expected‖. Of integers, the share that differ."""
    if actual is None or actual.shape != expected.shape:
        return math.inf
    expected, actual = agreement.as_reals(expected), agreement.as_reals(actual)
    if not expected.is_floating_point():
        return int((actual != expected).sum()) / max(expected.numel(), 1)
    # A mask may be infinite, or the least float, and would hide all other values.
    counts = expected.abs() < torch.finfo(expected.dtype).max / 2
    expected, actual = expected.where(counts, 0), actual.where(counts, 0)
    gap, size = (
        float(torch.linalg.vector_norm(x, dtype=torch.float64))
        for x in (actual - expected, expected)
    )
    return 0.0 if gap == 0 else gap / size if size and gap < math.inf else math.inf


def summary(errors: Iterable[float]) -> MeasuredError:
    errors = list(errors)
    return MeasuredError(statistics.fmean(errors), max(errors), len(errors))


def warn_if_large(error: MeasuredError, precision: str | None) -> None:
    if error.mean > LARGE:
        warn(
            f"in {precision}, the model is far from eager: its error is {error}. Pass real calls "
            "as `calibration`, bound the error with `max_error`, or choose a wider precision"
        )
