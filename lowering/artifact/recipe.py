"""All that it takes to build a lowered module again, on any machine.

It holds the graph as it was captured, not as the passes left it. So a saved or pickled model
depends on the acc ops alone, and gains from every later improvement of the passes and backends.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from acc.calls.convention import Convention
from acc.calls.results import Output, Template
from acc.ir import codec, facts
from acc.ir.source import Source
from acc.traced import TracedModule
from lowering.artifact import portable
from lowering.artifact.terminals import unique
from lowering.kit.backend import Backend
from passes import PassManager
from passes.core import derived
from passes.core.builder import env_of
from passes.optimize.calibration import Tunings
from passes.optimize.cleanup import note_removed_checks
from passes.shapes import evaluate, shape_of
from passes.shapes.dynamic import DynamicSize

Keyword = tuple[str, Any]


@dataclass(frozen=True)
class Settings:
    """The arguments of `lower` that decide what is built."""

    backend: str | Backend
    precision: str | None
    fallback: bool = True
    keep_checks: bool = True
    min_partition_size: int = 1
    leave_to_pytorch: tuple[Callable[..., Any], ...] = ()
    edit_passes: Callable[[PassManager], object] | None = None
    tunings: Tunings = field(default_factory=dict)  # what calibration and max_error came to


class ByWeight(WeakIdKeyDictionary):
    """A `Tuning` for each of some tensors, which holds for every graph that has them."""

    def applied_to(self, settings: Settings, objects: dict[str, Any]) -> Settings:
        found: Tunings = {
            path: self[value]
            for path, value in objects.items()
            if isinstance(value, Tensor) and value in self
        }
        return replace(settings, tunings=found)


@dataclass(frozen=True)
class MeasuredError:
    """‖result - eager‖ / ‖eager‖ on some calls, each by the worst tensor of its result."""

    mean: float
    worst: float
    calls: int

    def __str__(self) -> str:
        if self.calls == 1:
            return f"{self.mean:.2g} on one call"
        return f"{self.mean:.2g} on average over {self.calls} calls, and {self.worst:.2g} at worst"


@dataclass(frozen=True)
class StateKeys:
    of_path: dict[str, tuple[str, ...]] = field(default_factory=dict)  # several, if it is tied
    unused: tuple[str, ...] = ()
    obstacle: str | None = None  # why a state dict cannot stand for the model's weights


@dataclass(frozen=True)
class Recipe:
    nodes: list[codec.NodeRecord]
    objects: dict[str, Any]  # the model's own weights, by path
    convention: Convention
    removed_checks: tuple[Source, ...]
    keys: StateKeys
    settings: Settings
    dynamic: tuple[DynamicSize, ...] = ()
    neutral_keywords: tuple[Keyword, ...] = ()  # that a call may add, through `**kwargs`
    error: MeasuredError | None = None  # in a narrow precision, when it was lowered

    @classmethod
    def of(cls, captured: TracedModule, keys: StateKeys, settings: Settings) -> Recipe:
        removed = derived.removed_checks.get(captured, ())
        nodes, convention = codec.encode(captured.graph), captured.convention.copy()
        return cls(nodes, captured.objects(), convention, removed, keys, settings)

    def captured(self) -> TracedModule:
        """A fresh graph, for passes to edit."""
        module = TracedModule(codec.decode(self.nodes), self.objects, self.convention.copy())
        note_removed_checks(module, self.removed_checks)
        return module

    def __reduce__(self) -> Any:
        parts = {each.name: getattr(self, each.name) for each in fields(self)}
        parts["convention"] = replace(self.convention, result=Output(0))
        parts["settings"] = replace(self.settings, backend=portable.backend(self.settings.backend))
        return _restore, (parts, portable.result(self.convention.result))


def _restore(parts: dict[str, Any], result: Template) -> Recipe:
    return Recipe(**parts | {"convention": replace(parts["convention"], result=result)})


def dynamic_sizes(optimized: TracedModule) -> tuple[DynamicSize, ...]:
    """What `dynamic_shapes` came to. Unlike torch's `Dim`s, these are plain data."""
    ranges = env_of(optimized).ranges
    names = dict(zip(ranges, _identifiers(symbol.name for symbol in ranges), strict=True))
    found = []
    for node in (node for node in optimized.graph.nodes if node in facts.input_index):
        for dim, size in enumerate(shape_of(node)):
            for symbol in getattr(size, "free_symbols", ()):
                low, high = ranges[symbol]
                offset, at_one = (evaluate(size, {symbol: value}) for value in (0, 1))
                limits = int(low), None if math.isinf(high) else int(high)
                where = facts.input_index[node], dim
                found.append(DynamicSize(*where, names[symbol], *limits, at_one - offset, offset))
    return tuple(found)


def _identifiers(names: Iterable[str]) -> list[str]:
    """The symbol of a `Dim.AUTO` has a name such as `x.shape[0]`, which no `Dim` may have."""
    return unique(n if n.isidentifier() else re.sub(r"\W+", "_", n).rstrip("_") for n in names)
