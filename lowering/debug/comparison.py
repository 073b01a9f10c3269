"""Checking a traced or lowered model against eager."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from acc import agreement
from acc.agreement import Finding
from acc.errors import UsageError
from acc.ir.source import Source
from lowering.debug import candidates
from lowering.debug.text import table
from lowering.runtime import verify
from lowering.runtime.adaptive.module_site import plain
from lowering.runtime.given_calls import several_calls

Tolerance = float | Mapping[torch.dtype, float] | None


@dataclass(frozen=True)
class Comparison:
    """True if the candidate agreed with eager on every call. Print it for the details."""

    calls: tuple[tuple[Finding, ...], ...]

    @property
    def ok(self) -> bool:
        return not self.failed

    @property
    def failed(self) -> tuple[int, ...]:
        """The positions of the calls on which the two differ."""
        return tuple(at for at, call in enumerate(self.calls) if any(f.problem for f in call))

    @property
    def error(self) -> float:
        """The largest error, as a share of its value's scale."""
        return max((finding.error for call in self.calls for finding in call), default=0.0)

    @property
    def remarks(self) -> tuple[str, ...]:
        """The results of eager's that are all NaN, or constant, on every call."""
        each = [{f.where: f.remark for f in call if f.remark} for call in self.calls]
        return tuple(
            f"in eager, {where} {remark}, so agreeing with it shows little"
            for where, remark in (each[0].items() if each else ())
            if all(where in other for other in each)
        )

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        count = f"{len(self.calls)} call{'s' * (len(self.calls) != 1)}"
        verdict = f"agrees on {count}" if self.ok else f"differs on {len(self.failed)} of {count}"
        shown = [
            (at, finding)
            for at, call in enumerate(self.calls)
            for finding in call
            if finding.error or finding.where.startswith("the result")  # not unchanged arguments
        ]
        rows = (
            (at, f.where, f.type, f"{f.error:.1e}", f"{f.tolerance:.0e}", "FAIL" * bool(f.problem))
            for at, f in shown
        )
        problems = (f"call {at}: {f.where} {f.problem}" for at, f in shown if f.problem)
        header = (">call", "value", "type", ">error", ">allowed", "")
        return "\n".join(
            [f"The candidate {verdict}.", table(header, rows), *problems, *self.remarks]
        )

    __repr__ = __str__


def compare(
    model: Callable[..., Any],
    candidate: Callable[..., Any],
    inputs: Any,
    *,
    tolerance: Tolerance = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Comparison:
    """Call both on each input, and compare the results and what became of the arguments.

    Every call starts from the present state, which is left as it is.

    Args:
        model: The reference, run in eager even if it is optimized.
        candidate: What `trace`, `lower`, `load` or `optimize` returned, or any other callable.
        inputs: A list of calls. Each is a tensor, a tuple of arguments, a dict of keyword
            arguments, or a pair of such a tuple and such a dict.
        tolerance: The largest error to allow, as a share of a value's scale (as a rule, its
            tensor's largest value): one number, or a dict by dtype. Integers and bools must be
            equal.
        rtol, atol: In place of that, allow each value an error of `atol + rtol * abs(expected)`.
            One that is left out is 0.
    """
    for name, value in (("model", model), ("candidate", candidate)):
        if not callable(value):
            what = f"the {name} is a {type(value).__name__}"
            raise UsageError(what, Source.of_caller(), "call compare(model, candidate, inputs)")
    if isinstance(model, nn.Module) and model.training:
        raise UsageError("the model is in training mode", Source.of_caller(), "call model.eval()")
    allowed = tolerances(candidate, tolerance, rtol, atol)
    found = (
        compare_call(model, candidate, call, allowed, is_firm=tolerance is not None)
        for call in several_calls(inputs)
    )
    return Comparison(tuple(map(tuple, found)))


def assert_agrees(
    model: Callable[..., Any],
    candidate: Callable[..., Any],
    inputs: Any,
    *,
    tolerance: Tolerance = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """`compare`, for a test: a difference raises an `AssertionError` that holds the report."""
    __tracebackhide__ = True  # for pytest
    comparison = compare(model, candidate, inputs, tolerance=tolerance, rtol=rtol, atol=atol)
    if not comparison:
        raise AssertionError(str(comparison))


def tolerances(
    candidate: Any, tolerance: Tolerance, rtol: float | None, atol: float | None
) -> agreement.Tolerances:
    if rtol is not None or atol is not None:
        if tolerance is not None or not all(x is None or _is_bound(x) for x in (rtol, atol)):
            raise UsageError(
                f"rtol is {rtol!r}, atol {atol!r} and tolerance {tolerance!r}",
                Source.of_caller(),
                "pass rtol and atol, as numbers such as 1e-4, or else tolerance",
            )
        return agreement.ElementWise(rtol or 0.0, atol or 0.0)
    usual = candidates.usual_tolerances(candidate)
    if tolerance is None:
        return usual
    given = tolerance if isinstance(tolerance, Mapping) else dict.fromkeys(usual, tolerance)
    for dtype, value in given.items():
        if dtype not in usual or not _is_bound(value):
            raise UsageError(
                f"the tolerance is {tolerance!r}",
                Source.of_caller(),
                "pass a number such as 1e-4, or one for each floating dtype: {torch.float32: 1e-4}",
            )
    return usual | dict(given)


def _is_bound(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def compare_call(
    model: Callable[..., Any],
    candidate: Callable[..., Any],
    call: verify.Call,
    allowed: agreement.Tolerances,
    *,
    is_firm: bool,
) -> list[Finding]:
    """An error of the model's is the caller's to see. One of the candidate's is a finding.

    Where eager is as far from float64, a small difference is none. A firm tolerance still bounds
    it, as a share of the tensor's largest value.
    """
    with candidates.undone([model, candidate], call), plain():  # the two may be one object
        try:
            expected = agreement.outcome(model, *call)
        except TypeError as error:
            raise UsageError(
                f"the model cannot take this call: {error}",
                Source.of_caller(),
                "each entry of the inputs is a whole call: for two arguments, pass [(x, y)]",
            ) from error
    with candidates.undone([model, candidate], call):
        try:
            actual = agreement.outcome(candidate, *call)
        except Exception as error:
            problem = f"raised {type(error).__name__}: {error}"
            return [Finding("the call", problem, error=math.inf, raised=error)]
    graph = candidates.graph_of(candidate)
    results = agreement.named_tensors(expected["the result"], ("the result",))
    remarks = {where: agreement.remark_on(tensor) for where, tensor in results}
    found = [
        replace(each, remark=remarks.get(each.where))
        for each in verify.findings(expected, actual, graph, allowed)
    ]

    def may_be_rounding(each: Finding) -> bool:
        bound = each.tolerance if is_firm else verify.MOSTLY_ROUNDING
        return bool(each.problem) and 0 < each.error_of_largest <= bound

    if isinstance(allowed, agreement.ElementWise) or not any(map(may_be_rounding, found)):
        return found
    with candidates.undone([model, candidate], call), plain():
        yardstick = verify.in_another_precision(
            model, call, candidates.lowered_precision(candidate)
        )
    again = verify.findings(expected, actual, graph, allowed, yardstick)
    return [new if may_be_rounding(old) else old for old, new in zip(found, again, strict=True)]
