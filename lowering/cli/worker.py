"""One row of a suite: `python -m lowering.cli.worker ROW.json RESULT.json SCRIPT.py`."""

from __future__ import annotations

import dataclasses
import json
import math
import sys
from pathlib import Path
from typing import Any

import lowering
from acc import acc_tracer
from lowering.artifact import files
from lowering.cli.commands import explained
from lowering.cli.models import Job, Subject
from lowering.cli.results import Result
from lowering.cli.suite import Row
from lowering.debug.timing import median_seconds

_TIMING_SECONDS = 1.0


def check(row: Row, script: Path) -> Result:
    subject = Subject(row.job)
    candidate: Any
    coverage: dict[str, Any]
    if row.job.backend == "trace":
        candidate = acc_tracer.trace(
            subject.model, subject.sample[0], sample_kwargs=subject.sample[1]
        )
        coverage = {}
    else:
        candidate = subject.lowered(verify=False)
        coverage = {
            "converted": candidate.report.converted,
            "fallbacks": len(candidate.report.fallbacks),
        }
    calls = [subject.call(seed) for seed in range(1, row.calls + 1)]
    calls += [subject.call(specs=specs) for specs in row.also_on]
    comparison = lowering.compare(subject.model, candidate, calls, tolerance=row.tolerance)
    error = comparison.error if math.isfinite(comparison.error) else None
    if comparison:
        eager, ours = median_seconds([subject.model, candidate], calls[0], _TIMING_SECONDS)
        of_largest = max((f.error_of_largest for call in comparison.calls for f in call), default=0)
        times: dict[str, Any] = {"acc_ms": ours * 1e3, "eager_ms": eager * 1e3}
        return Result(row.name, "ok", "", error, error_of_largest=of_largest, **times, **coverage)

    args, kwargs = calls[comparison.failed[0]]
    try:
        culprit = str(
            lowering.minimize(
                subject.model,
                candidate,
                args,
                kwargs=kwargs,
                tolerance=row.tolerance,
                script=script,
            )
            or ""
        )
    except Exception as failure:
        culprit = f"no op was found to blame: {explained(failure)}"
    return Result(row.name, "wrong", f"{culprit}\n{comparison}".strip(), error=error, **coverage)


def main(request: str, answer: str, script: str) -> None:
    fields = json.loads(Path(request).read_text(encoding="utf-8"))
    row = Row(**fields | {"job": Job(**fields["job"])})
    try:
        result = check(row, Path(script))
    except Exception as error:
        result = Result(row.name, "error", explained(error))
    files.write_text(answer, json.dumps(dataclasses.asdict(result)))


if __name__ == "__main__":
    main(*sys.argv[1:])
