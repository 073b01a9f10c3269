"""The results of a suite: against a baseline, and as text, JSON and JUnit XML."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal
from xml.etree import ElementTree

from acc.errors import UsageError
from lowering.artifact import files
from lowering.debug.text import printable, table

_FORMAT = 1
_ERROR_GROWTH, _NOISE = 10, 1e-5  # rounding alone moves an error this much between machines
_FIGURES = ("error", "error_of_largest", "converted", "fallbacks", "acc_ms", "eager_ms")


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["ok", "wrong", "regressed", "error", "crashed", "timeout"]
    detail: str = ""
    error: float | None = None  # as a share of its value's scale
    converted: int | None = None
    fallbacks: int | None = None
    acc_ms: float | None = None
    eager_ms: float | None = None
    seconds: float = 0.0  # that the row took
    error_of_largest: float | None = None  # as a share of its tensor's largest value

    @property
    def speedup(self) -> float | None:
        return self.eager_ms / self.acc_ms if self.eager_ms and self.acc_ms else None


def judged(now: Result, before: Result | None, max_slowdown: float) -> Result:
    """Speed is compared as a ratio to eager, which holds from one machine to a like one."""
    if before is None or now.status != "ok":
        return now
    losses = []
    # A baseline with one error alone measured it against the largest value.
    has_both = None not in (before.error_of_largest, now.error_of_largest)
    error = now.error if has_both else now.error_of_largest or now.error
    if before.error is not None and (error or 0) > max(before.error * _ERROR_GROWTH, _NOISE):
        losses.append(f"its error grew from {before.error:.1e} to {error:.1e}")
    if before.fallbacks is not None and (now.fallbacks or 0) > before.fallbacks:
        losses.append(f"the ops left to PyTorch rose from {before.fallbacks} to {now.fallbacks}")
    if before.speedup and now.speedup and now.speedup * max_slowdown < before.speedup:
        losses.append(
            f"its speed-up over eager fell from {before.speedup:.2f} to {now.speedup:.2f}"
        )
    return dataclasses.replace(now, status="regressed", detail="\n".join(losses)) if losses else now


def as_data(results: Sequence[Result]) -> dict[str, Any]:
    return {"format": _FORMAT, "results": list(map(dataclasses.asdict, results))}


def write_json(path: str, results: Sequence[Result]) -> None:
    files.write_text(path, json.dumps(as_data(results), indent=1) + "\n")


def read(path: str) -> dict[str, Result]:
    try:
        data = json.loads(files.as_path(path).read_bytes())
        if data["format"] != _FORMAT:
            raise ValueError(f"it has format {data['format']!r}, not {_FORMAT}")
        results = {entry["name"]: Result(**entry) for entry in data["results"]}
        figures = (getattr(result, name) for result in results.values() for name in _FIGURES)
        if not all(isinstance(figure, int | float | None) for figure in figures):
            raise ValueError("a figure is not a number")
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        why = getattr(error, "strerror", None) or repr(error)
        raise UsageError(
            f"cannot read the baseline {path}: {why}", hint="make one with --update-baseline"
        ) from error
    return results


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
    return "\n".join([*details, table(header, rows), counts])


def write_junit(path: str, results: Sequence[Result], suite: str) -> None:
    kinds = {"ok": None, "wrong": "failure", "regressed": "failure"}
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
    ElementTree.indent(root)
    files.write_text(
        path, ElementTree.tostring(root, "utf-8", xml_declaration=True).decode() + "\n"
    )
