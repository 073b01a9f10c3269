"""What `stats` returns: what ran where, and why."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from acc.ir.source import Source
from lowering.artifact.recipe import MeasuredError
from lowering.build.report import Report
from lowering.runtime.adaptive.module_site import ModuleSite


@dataclass(frozen=True)
class ModuleStats:
    path: str  # "" for the model itself
    kind: str  # its class
    builds: int
    native_calls: int
    eager_calls: int  # in which its own Python ran. Its children may have been native
    reasons: tuple[tuple[int, str, Source | str | None], ...]  # calls, why, and the user's line
    reports: tuple[Report, ...]  # of its variants
    error: MeasuredError | None = None  # in fewer bits: on calibration, or on a call that built

    def __str__(self) -> str:
        lines = [
            f"{self.path or 'the model'} ({self.kind}): {self.native_calls} native calls, "
            f"{self.eager_calls} eager, {self.builds} builds"
        ]
        for count, why, at in self.reasons:
            lines += [f"  {count} eager: {why}", *([f"    at {at}"] if at else [])]
        fallbacks = (op for report in self.reports for op in report.fallbacks)
        lines += dict.fromkeys(
            f"  in PyTorch: {op.op}: {op.reason}\n    at {_line(op.source)}" for op in fallbacks
        )
        lines += (f"  {line}" for report in self.reports[-1:] for line in report.formats())
        if self.error:
            lines.append(f"  its error against eager was {self.error}")
        return "\n".join(lines)


def _line(source: Source) -> Source:
    """The same for each layer that runs the line."""
    return Source(source.file, source.line, source.function)


@dataclass(frozen=True, repr=False)
class Stats:
    """The modules of an optimized model that have been called. Print it to read them."""

    modules: tuple[ModuleStats, ...]

    @classmethod
    def of(cls, sites: Mapping[str, ModuleSite]) -> Stats:
        modules = []
        for path, site in sites.items():
            tally = site.tally
            if tally.calls:
                reasons = tuple((n, why, at) for (why, at), n in tally.reasons.most_common())
                reports = tuple(each.variant.code.built.report for each in site.learned)
                counts = tally.builds, tally.native_calls, tally.eager_calls
                errors = (each.variant.recipe.error for each in site.learned)
                error = site.optimization.errors.get(path) or next(filter(None, errors), None)
                modules.append(ModuleStats(path, site.name, *counts, reasons, reports, error))
        return cls(tuple(modules))

    @property
    def builds(self) -> int:
        return sum(module.builds for module in self.modules)

    @property
    def native_calls(self) -> int:
        return sum(module.native_calls for module in self.modules)

    @property
    def eager_calls(self) -> int:
        return sum(module.eager_calls for module in self.modules)

    def __repr__(self) -> str:
        total = f"{self.native_calls} native calls, {self.eager_calls} eager, {self.builds} builds"
        return "\n".join([total, *map(str, self.modules)])
