"""One row of a suite: `python -m lowering.cli.worker FOLDER`, in which the runner has put it."""

from __future__ import annotations

import copy
import dataclasses
import json
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import lowering
from acc import acc_ops, agreement
from acc.errors import BuildError, GuardError
from acc.ir import structure
from lowering.artifact import files
from lowering.cli import expected, probes, runner
from lowering.cli.blame import explained
from lowering.cli.models import Job, Subject
from lowering.cli.results import Result
from lowering.cli.suite import Row
from lowering.debug import candidates
from lowering.debug.comparison import Comparison
from lowering.debug.timing import median_seconds
from lowering.runtime import verify
from lowering.runtime.verify import Call

_TIMING_SECONDS = 1.0
_MAX_ELEMENTS = 1 << 26  # in the inputs of a probe


class _WrongError(Exception):
    def __init__(self, label: str, call: Call, report: object) -> None:
        self.call, self.detail = call, f"on {label}:\n{report}"
        self.error = report.error if isinstance(report, Comparison) else math.inf


def check(row: Row, script: Path, wait_until_alone: Callable[[], None] = lambda: None) -> Result:
    """A script that reproduces a wrong op is written at `script`."""
    try:
        subject = Subject(row.job)
        return subject.run(subject.run(_Check, row, subject).result, script, wait_until_alone)
    except Exception as error:
        return Result(row.name, "error", explained(error))


class _Check:
    def __init__(self, row: Row, subject: Subject) -> None:
        self._row, self._subject, self._model = row, subject, subject.model
        self._calls = dict(self._own_calls())
        self._notes: list[str] = []
        self._candidate: Any
        if row.job.backend == "trace":
            self._candidate = subject.traced()
        elif row.optimize:
            twin = copy.deepcopy(self._model) if isinstance(self._model, nn.Module) else self._model
            self._candidate = lowering.optimize(twin, **subject.options())
        else:
            self._candidate = subject.lowered(verify=False)

    def _own_calls(self) -> Iterator[tuple[str, Call]]:
        """Each with the name that a baseline knows it by."""
        subject, row = self._subject, self._row
        draws = row.calls if len(subject.inputs) == 1 else 1
        listed = [(given, seed) for given in subject.inputs for seed in range(1, draws + 1)]
        listed += [(given, 1) for specs in row.also_on for given in subject.expanded(specs)]
        for given, seed in listed:
            label = " ".join(map(str, given)) or "its own inputs"
            yield label + f" (call {seed})" * (seed > 1), subject.call(given, seed)

    def result(self, script: Path, wait_until_alone: Callable[[], None]) -> Result:
        first = next(iter(self._calls.items()))
        try:
            found = [each for pair in self._calls.items() for each in self._agreed(*pair).calls]
            coverage = self._coverage()
            self._probe()
            stored = self._eagers_results()
            wait_until_alone()
            self._agreed(*first)  # on all the threads, which it may not have had until now
        except _WrongError as wrong:
            detail = f"{self._culprit(wrong.call, script)}\n{wrong.detail}".strip()
            error = _finite(wrong.error)
            return Result(self._row.name, "wrong", detail, error, notes=tuple(self._notes))
        eager, ours = median_seconds([self._model, self._candidate], first[1], _TIMING_SECONDS)
        whole = Comparison(tuple(found))
        of_largest = max((each.error_of_largest for call in found for each in call), default=0)
        return Result(
            self._row.name,
            "ok",
            error=_finite(whole.error),
            error_of_largest=_finite(of_largest),
            acc_ms=ours * 1e3,
            eager_ms=eager * 1e3,
            notes=(*whole.remarks, *self._notes),
            torch=str(torch.__version__),
            expected=stored,
            **coverage,
        )

    def _compared(self, call: Call) -> Comparison:
        return lowering.compare(self._model, self._candidate, [call], **self._row.bounds)

    def _agreed(self, label: str, call: Call, comparison: Comparison | None = None) -> Comparison:
        if not (comparison := self._compared(call) if comparison is None else comparison):
            raise _WrongError(label, call, comparison)
        # `optimize` gives eager's result in place of a wrong one, which is no reason to pass.
        for module in lowering.stats(self._candidate).modules if self._row.optimize else ():
            for why in (why for _, why, _ in module.reasons if verify.DISAGREES in why):
                raise _WrongError(label, call, why)
        return comparison

    def _coverage(self) -> dict[str, Any]:
        if self._row.job.backend == "trace":
            return {}
        if not self._row.optimize:
            reports, in_python = [self._candidate.report], 0
        elif (stats := lowering.stats(self._candidate)).native_calls:
            reports = [report for module in stats.modules for report in module.reports[:1]]
            in_python = sum(module.eager_calls > 0 for module in stats.modules)
        else:
            raise BuildError(f"optimize ran nothing natively: {stats}")
        ops = Counter(op.op for report in reports for ops in report.partitions for op in ops)
        return {
            "converted": ops.total(),
            "fallbacks": sum(len(report.fallbacks) for report in reports) + in_python,
            "registered": {op: count for op, count in ops.items() if op not in acc_ops.__all__},
        }

    def _refusal(self, label: str, call: Call, *, is_promised: bool = False) -> str | None:
        """Why eager, or a guard, refuses a call. A guard must take one that was promised."""
        try:
            comparison = self._compared(call)
        except Exception as error:
            return f"eager refuses it: {error}".partition("\n")[0]
        raised = next((each.raised for each in comparison.calls[0] if each.raised), None)
        if isinstance(raised, GuardError) and not is_promised:
            return raised.what
        self._agreed(label, call, comparison)
        return None

    def _probe(self) -> None:
        subject = self._subject
        for label, call in probes.of_other_values(self._model, subject.sample):
            self._refusal(label, call)
        declared = subject.dynamic_shapes() if self._row.job.dynamic else None
        for each in probes.ranges(self._model, subject.sample, declared or {}):
            for size in each.below():
                if not (why := self._refusal(f"{each.name} = {size}", each.call(size))):
                    break
                self._notes += [f"{each.name} = 1 was not checked: {why}"] * (size == 1)
            self._climb(each)

    def _climb(self, sizes: probes.Range) -> None:
        """For as long as the next step, which may cost its square, fits the time and the memory."""
        elements = sum(x.numel() for x in structure.tensors_in(sizes.sample)) / sizes.size
        seconds = 0.0
        for size in sizes.above():
            label, start = f"{sizes.name} = {size}", time.process_time()
            if seconds * probes.GROWTH**2 > self._row.timeout or elements * size > _MAX_ELEMENTS:
                self._notes.append(f"{label} and above were not checked: they are too large")
                return
            if why := self._refusal(label, sizes.call(size), is_promised=size == sizes.limit):
                self._notes.append(f"{label} was not checked: {why}")
            seconds = time.process_time() - start

    def _eagers_results(self) -> expected.Expected:
        results: dict[str, dict[str, Tensor]] = {}
        for label, call in self._calls.items():
            with candidates.undone([self._model], call):
                result = agreement.outcome(self._model, *call)["the result"]
            results[label] = dict(agreement.named_tensors(result, ("the result",)))
        given = (structure.tensors_in(call) for call in self._calls.values())
        if not _are_all_equal(list(given)) and _are_all_equal(
            [[*r.values()] for r in results.values()]
        ):
            self._notes.append("eager's result is the same for different inputs")
        return expected.store(results)

    def _culprit(self, call: Call, script: Path) -> str:
        try:
            candidate = self._candidate
            if self._row.optimize:
                candidate = lowering.lower(
                    self._model,
                    call[0],
                    sample_kwargs=call[1],
                    verify=False,
                    **self._subject.options(),
                )
            found = lowering.minimize(
                self._model, candidate, call[0], kwargs=call[1], script=script, **self._row.bounds
            )
        except Exception as failure:
            return f"no op was found to blame: {explained(failure)}"
        return str(found or "")


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _are_all_equal(lists: list[list[Tensor]]) -> bool:
    def same(a: Tensor, b: Tensor) -> bool:
        return torch.equal(agreement.as_reals(a), agreement.as_reals(b))

    return all(len(each) == len(lists[0]) and all(map(same, each, lists[0])) for each in lists[1:])


def main(folder: Path) -> None:
    request = json.loads((folder / runner.REQUEST).read_text(encoding="utf-8"))
    row = Row(**request["row"] | {"job": Job(**request["row"]["job"])})
    threads, parent = torch.get_num_threads(), os.getppid()
    torch.set_num_threads(max(threads // request["jobs"], 1))

    def wait_until_alone() -> None:
        (folder / runner.WAITING).touch()
        while (folder / runner.WAITING).exists() and os.getppid() == parent:  # it may be killed
            time.sleep(runner.POLL_SECONDS)
        torch.set_num_threads(threads)

    result = check(row, Path(request["script"]), wait_until_alone)
    files.write_text(folder / runner.ANSWER, json.dumps(dataclasses.asdict(result)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
