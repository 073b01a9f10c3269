"""What ran where, and why."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx

from acc.ir import facts, metadata
from acc.ir.source import Source
from lowering.artifact.recipe import MeasuredError
from lowering.build.partition import Plan
from passes.core import analysis, derived
from passes.core.text import format_type
from passes.optimize import narrowing


@dataclass(frozen=True)
class ReportedOp:
    name: str  # the node's
    op: str
    type: str
    source: Source
    reason: str | None = None  # why it was left to PyTorch


@dataclass(frozen=True)
class ReportedLayer:
    name: str  # the node's
    source: Source
    format: str
    reason: str | None  # why it is not narrow


@dataclass(frozen=True)
class Report:
    backend: str
    partitions: tuple[tuple[ReportedOp, ...], ...]
    fallbacks: tuple[ReportedOp, ...]
    removed_checks: tuple[Source, ...]
    missed_rewrites: tuple[ReportedOp, ...]  # `reason` is the rule, and why it declined
    notes: tuple[str, ...] = ()  # what the backend has to say
    layers: tuple[ReportedLayer, ...] = ()  # if any was to be narrowed
    error: MeasuredError | None = None  # against eager, on the calibration calls or the sample
    declined: tuple[ReportedOp, ...] = ()  # the missed rewrites of rules that are not acc's own

    @property
    def converted(self) -> int:
        """How many ops the backend runs."""
        return sum(map(len, self.partitions))

    @property
    def summary(self) -> str:
        return (
            f"{self.backend} backend: {self.converted} ops in {len(self.partitions)} partition(s), "
            f"{len(self.fallbacks)} left to PyTorch"
        )

    def formats(self) -> Iterator[str]:
        """A line for the layers of each format, and of each reason for staying wide."""
        layers: dict[tuple[str, str | None], list[str]] = {}
        for layer in self.layers:
            names = layers.setdefault((layer.format, layer.reason), [])
            names.append(layer.source.module or layer.name)
        for (format, reason), names in layers.items():
            since = f", since {reason}" if reason else ""
            yield f"{len(names)} layer(s) in {format}{since}: {', '.join(_abridged(names))}"

    def __str__(self) -> str:
        lines = [self.summary]
        for index, ops in enumerate(self.partitions):
            counts = Counter(op.op for op in ops).most_common()
            lines.append(f"partition {index}: {', '.join(f'{n} {op}' for op, n in counts)}")
        lines += _by_line("in PyTorch", self.fallbacks)
        lines += _by_line("not rewritten", self.declined)
        lines += self.formats()
        if self.error:
            lines.append(f"when it was lowered, its error against eager was {self.error}")
        lines += [f"removed the check at {source}" for source in self.removed_checks]
        return "\n".join([*lines, *self.notes])

    __repr__ = __str__


def _abridged(names: list[str]) -> Iterator[str]:
    """One name for a layer of many numbered blocks, as in `blocks.{0-3,5}.query`."""
    blocks: dict[tuple[str, ...], list[int]] = {}
    for name in names:
        if found := re.fullmatch(r"(.*?\.)(0|[1-9][0-9]*)(\..*)", name):
            blocks.setdefault((found[1], found[3]), []).append(int(found[2]))
        else:
            blocks[name,] = []
    for parts, numbers in blocks.items():
        firsts = sorted({n for n in numbers if n - 1 not in numbers})
        lasts = sorted({n for n in numbers if n + 1 not in numbers})
        runs = ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
        yield (runs if runs.isdigit() else f"{{{runs}}}").join(parts)


def _by_line(heading: str, ops: tuple[ReportedOp, ...]) -> Iterator[str]:
    alike = Counter((op.op, op.reason, op.source.file, op.source.line) for op in ops)
    for op in ops:
        if count := alike.pop((op.op, op.reason, op.source.file, op.source.line), 0):
            more = f" and {count - 1} more from this line" if count > 1 else ""
            yield f"{heading}: {op.op} {op.type}{more}: {op.reason}\n  at {op.source}"


def report_on(module: fx.GraphModule, plan: Plan, backend: str) -> Report:
    def reported(node: fx.Node, reason: str | None = None) -> ReportedOp:
        name = metadata.target_name(node)
        return ReportedOp(node.name, name, format_type(node), facts.source[node], reason)

    missed = [
        (rule, reported(node, f"{rule}: {reason}"))
        for node in module.graph.nodes
        for rule, reason in derived.declined.get(node, {}).items()
    ]
    return Report(
        backend,
        tuple(
            tuple(reported(node) for node in partition.nodes if not analysis.is_element(node))
            for partition in plan.partitions
        ),
        tuple(reported(node, reason) for node, reason in plan.reasons.items()),
        derived.removed_checks.get(module, ()),
        tuple(op for _, op in missed),
        declined=tuple(op for rule, op in missed if rule in derived.foreign_rules.get(module, ())),
        layers=tuple(_layers(module.graph)),
    )


def _layers(graph: fx.Graph) -> Iterator[ReportedLayer]:
    for node in graph.nodes:
        if node.target in narrowing.NARROW_OPS:
            yield ReportedLayer(node.name, facts.source[node], str(node.kwargs["format"]), None)
        elif reason := narrowing.why_wide(node):
            dtype = str(analysis.dtype_of(node)).removeprefix("torch.").replace("float32", "fp32")
            yield ReportedLayer(node.name, facts.source[node], dtype, reason)
