"""The results of a suite: against a baseline, and as text, JSON and JUnit XML."""

from __future__ import annotations

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from xml.etree import ElementTree

from acc import agreement
from acc.errors import UsageError
from lowering.artifact import files
from lowering.cli import expected
from lowering.cli.expected import Expected
from lowering.cli.suite import Row
from lowering.debug.text import printable, table

_FORMAT = 2  # format 1 is the same without the fields from `notes` on
_ERROR_GROWTH, _NOISE = 10, 1e-5  # rounding alone moves an error this much between machines
_FIGURES = ("error", "error_of_largest", "converted", "fallbacks", "acc_ms", "eager_ms")

Status = Literal["ok", "wrong", "regressed", "missing", "error", "crashed", "timeout"]


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    detail: str = ""
    error: float | None = None  # as a share of its value's scale
    converted: int | None = None
    fallbacks: int | None = None
    acc_ms: float | None = None
    eager_ms: float | None = None
    seconds: float = 0.0  # that the row took
    error_of_largest: float | None = None  # as a share of its tensor's largest value
    notes: tuple[str, ...] = ()  # what fails no row, and a reader should know
    registered: dict[str, int] = field(default_factory=dict)  # the calls of third parties' ops
    torch: str | None = None  # the version that gave `expected`
    expected: Expected = field(default_factory=dict)

    @property
    def speedup(self) -> float | None:
        return self.eager_ms / self.acc_ms if self.eager_ms and self.acc_ms else None


def missing(name: str) -> Result:
    hint = "restore it, or accept that with --update-baseline"
    return Result(name, "missing", f"the baseline has this row, and the suite does not: {hint}")


def judged(now: Result, baseline: Mapping[str, Result] | None, row: Row) -> Result:
    """Speed is compared as a ratio to eager, which holds from one machine to a like one."""
    if baseline is not None and now.name not in baseline:
        return _noted(now, "it is new: the baseline does not have it")
    if baseline is None or now.status != "ok":
        return now
    before, max_slowdown = baseline[now.name], row.max_slowdown
    if now.expected.keys() - before.expected.keys():
        now = _noted(now, "the baseline lacks eager's results on some calls: update it")
    losses = _how_eager_moved(now, before, row)
    # A baseline with one error alone measured it against the largest value.
    has_both = None not in (before.error_of_largest, now.error_of_largest)
    error = now.error if has_both else now.error_of_largest or now.error
    if before.error is not None and (error or 0) > max(before.error * _ERROR_GROWTH, _NOISE):
        losses.append(f"its error grew from {before.error:.1e} to {error:.1e}")
    if before.fallbacks is not None and (now.fallbacks or 0) > before.fallbacks:
        losses.append(f"the ops left to PyTorch rose from {before.fallbacks} to {now.fallbacks}")
    for op, count in before.registered.items():
        if (left := now.registered.get(op, 0)) < count:
            losses.append(f"the backend's calls of {op} fell from {count} to {left}")
    if before.speedup and now.speedup and now.speedup * max_slowdown < before.speedup:
        losses.append(
            f"its speed-up over eager fell from {before.speedup:.2f} to {now.speedup:.2f}"
        )
    return dataclasses.replace(now, status="regressed", detail="\n".join(losses)) if losses else now


def _noted(result: Result, note: str) -> Result:
    return dataclasses.replace(result, notes=(*result.notes, note))


def _how_eager_moved(now: Result, before: Result, row: Row) -> list[str]:
    """A row's own bounds count only where they are tighter: loose ones are for its backend."""
    bounds: list[agreement.Tolerances] = [agreement.TOLERANCES]
    if row.tolerance is not None:
        bounds.append(dict.fromkeys(agreement.TOLERANCES, row.tolerance))
    elif (row.rtol, row.atol) != (None, None):
        bounds.append(agreement.ElementWise(row.rtol or 0, row.atol or 0))
    found = (
        how for each in bounds for how in expected.differences(before.expected, now.expected, each)
    )
    if (how := next(found, None)) is None:
        return []
    cause = "the weights, the model's code or an input file has changed"
    if before.torch != now.torch:
        cause = f"torch has gone from {before.torch} to {now.torch}, or {cause}"
    return [f"eager's own result has moved from the baseline's, so {cause}\n{how}"]


def as_data(results: Sequence[Result], *, whole: bool = True) -> dict[str, Any]:
    """Only a file has the stored results."""
    shown = (each if whole else dataclasses.replace(each, expected={}) for each in results)
    return {"format": _FORMAT, "results": list(map(dataclasses.asdict, shown))}


def decoded(entry: dict[str, Any]) -> Result:
    stored = expected.decoded(entry.get("expected", {}))
    return dataclasses.replace(
        Result(**entry), notes=tuple(entry.get("notes", ())), expected=stored
    )


def write_json(path: str, results: Sequence[Result]) -> None:
    files.write_text(path, json.dumps(as_data(results), indent=1) + "\n")


def read(path: str) -> dict[str, Result]:
    try:
        data = json.loads(files.as_path(path).read_bytes())
        if data["format"] not in (1, _FORMAT):
            raise ValueError(f"it has format {data['format']!r}, not 1 or {_FORMAT}")
        results = {str(entry["name"]): decoded(entry) for entry in data["results"]}
        for result in results.values():
            _check_figures(result)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        why = getattr(error, "strerror", None) or (
            error if isinstance(error, ValueError) else repr(error)
        )
        raise UsageError(
            f"cannot read the baseline {path}: {why}", hint="make one with --update-baseline"
        ) from error
    return results


def _check_figures(result: Result) -> None:
    """Nothing compares worse than a NaN, so a row would never regress."""
    given = [(key, value) for key in _FIGURES if (value := getattr(result, key)) is not None]
    for key, value in (*given, *result.registered.items()):
        if not (isinstance(value, int | float) and math.isfinite(value)):
            raise ValueError(f"{key} of {result.name} is {value!r}, which is no finite number")


def _plain(text: str) -> str:
    return "\n".join(map(printable, text.splitlines()))


def as_text(results: Sequence[Result]) -> str:
    def shown(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    rows = (
        (
            r.name,
            r.status,
            shown(r.error, ".1e"),
            shown(r.fallbacks, "d"),
            shown(r.acc_ms, ".3f"),
            shown(r.speedup, ".2f"),
        )
        for r in results
    )
    details = [_plain(f"{r.name}: {r.status}\n{r.detail}\n\n") for r in results if r.status != "ok"]
    counts = ", ".join(f"{n} {status}" for status, n in Counter(r.status for r in results).items())
    header = ("model", "status", ">error", ">fallbacks", ">ms", ">speed-up")
    notes = [printable(f"note: {r.name}: {note}") for r in results for note in r.notes]
    return "\n".join([*details, table(header, rows), *notes, counts])


def write_junit(path: str, results: Sequence[Result], suite: str) -> None:
    kinds = {"ok": None, "wrong": "failure", "regressed": "failure", "missing": "failure"}
    counts = Counter(kinds.get(result.status, "error") for result in results)
    root = ElementTree.Element("testsuites")
    totals = {"tests": len(results), "failures": counts["failure"], "errors": counts["error"]}
    parent = ElementTree.SubElement(
        root, "testsuite", {k: str(n) for k, n in totals.items()}, name=printable(suite)
    )
    for result in results:
        case = ElementTree.SubElement(
            parent,
            "testcase",
            classname="acc",
            name=printable(result.name),
            time=f"{result.seconds:.3f}",
        )
        if kind := kinds.get(result.status, "error"):
            text = _plain(result.detail)
            ElementTree.SubElement(
                case, kind, type=result.status, message=text.partition("\n")[0]
            ).text = text
        if result.notes:
            ElementTree.SubElement(case, "system-out").text = _plain("\n".join(result.notes))
    ElementTree.indent(root)
    files.write_text(
        path, ElementTree.tostring(root, "utf-8", xml_declaration=True).decode() + "\n"
    )
