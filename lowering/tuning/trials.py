"""Building a model with one tuning after another, and measuring each on the user's calls."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from acc.arguments import usage_error
from acc.calls.stand_ins import module_behind
from acc.capture.options import Options
from acc.errors import AccError, GuardError, TraceError
from acc.ir import structure
from lowering.artifact.recipe import ByWeight, MeasuredError, Recipe, Settings
from lowering.build.pipeline import progress
from lowering.runtime import accuracy, making
from lowering.runtime.rebuilding import rebuilt
from lowering.runtime.store import WeightStore
from lowering.runtime.variant import Variant
from lowering.runtime.verify import Call

MAX_GRAPHS = 8  # that the calls may need between them
_KEPT_BYTES = 512 << 20  # of eager's results. The rest are computed again for each trial


@dataclass(frozen=True)
class Trial:
    tunings: ByWeight
    variants: Sequence[Variant]  # one for each graph
    error: MeasuredError


@dataclass
class _Graph:
    recipe: Recipe
    written: list[Tensor]
    calls: list[int] = field(default_factory=list)


class Trials:
    """`first` is the model with no tuning.

    `sample` is a variant that was built already, with what its calls write. Calls that it does not
    take, such as those of other sizes, get graphs of their own.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        calls: Sequence[Call],
        settings: Settings,
        options: Options,
        sample: tuple[Variant, list[Tensor]] | None = None,
    ) -> None:
        self.model, self.calls, self.settings = model, list(calls), settings
        self._expected: dict[int, accuracy.Results] = {}
        self._room = _KEPT_BYTES
        self._graphs = [_Graph(sample[0].recipe, sample[1])] if sample else []
        variants, errors = [sample[0]] if sample else [], []
        progress.info("measuring on %d call(s)", len(calls))
        first_objects: dict[type, Any] = {}
        for index in range(len(calls)):
            self._share_objects(index, first_objects)
            while (error := self._placed(index, variants)) is None:
                variants.append(self._traced(index, options))
            errors.append(error)
        self.first = Trial(ByWeight(), variants, accuracy.summary(errors))

    def _share_objects(self, index: int, firsts: dict[type, Any]) -> None:
        """A graph holds for one of an object that it cannot look into, and a tokenizer's batch
        has such. So a call gets the first of each class, if eager's result is then the same."""
        strangers = []

        def first(leaf: Any) -> Any:
            if leaf is None or callable(leaf) or type(leaf).__eq__ is not object.__eq__:
                return leaf
            if (known := firsts.setdefault(type(leaf), leaf)) is not leaf:
                strangers.append(leaf)
            return known

        calls = self.calls[index], structure.map_leaves(self.calls[index], first)
        if strangers:
            owner = module_behind(self.model)
            written = [] if owner is None else list(owner.buffers())
            with contextlib.suppress(Exception):  # the call stays as it is, and is blamed later
                old, new = (accuracy.results_of(self.model, self.model, c, written) for c in calls)
                if old.keys() == new.keys() and all(torch.equal(old[at], new[at]) for at in old):
                    self.calls[index] = calls[1]

    def _placed(self, index: int, variants: list[Variant]) -> float | None:
        """Give a call to the first graph that takes it. Returns its error."""
        for graph, variant in zip(self._graphs, variants, strict=True):
            try:
                error = self._error(index, graph, variant)
            except GuardError:
                continue
            graph.calls.append(index)
            return error
        return None

    def _traced(self, index: int, options: Options) -> Variant:
        call, settings = self.calls[index], replace(self.settings, fallback=True)
        if len(self._graphs) == MAX_GRAPHS:
            raise TraceError(
                f"the calibration calls need over {MAX_GRAPHS} graphs between them",
                hint="pass calls that take the same branches, with arguments of the same kinds",
            )
        with blamed(index):
            traced = making.trace(self.model, *call, options)
        backend = making.backend_for(self.model, call, settings)
        variant = making.variant_of(traced.graph, backend, settings, True, WeightStore())
        self._graphs.append(_Graph(variant.recipe, traced.written))
        return variant

    def _eager(self, index: int, written: list[Tensor]) -> accuracy.Results:
        if (results := self._expected.get(index)) is None:
            with blamed(index):
                results = accuracy.results_of(self.model, self.model, self.calls[index], written)
            self._room -= sum(tensor.numel() * tensor.itemsize for tensor in results.values())
            if self._room >= 0:
                self._expected[index] = results
        return results

    def _error(self, index: int, graph: _Graph, variant: Variant) -> float:
        expected = self._eager(index, graph.written)
        actual = accuracy.results_of(variant, self.model, self.calls[index], graph.written)
        return accuracy.error_of(expected, actual, variant.code.built.optimized)

    def measure(self, tunings: ByWeight) -> Trial:
        variants, errors = [], []
        for graph in self._graphs:
            settings = tunings.applied_to(graph.recipe.settings, graph.recipe.objects)
            variants.append(variant := rebuilt(replace(graph.recipe, settings=settings)))
            errors += [self._error_if_taken(index, graph, variant) for index in graph.calls]
        return Trial(tunings, variants, accuracy.summary(errors))

    def _error_if_taken(self, index: int, graph: _Graph, variant: Variant) -> float:
        try:
            return self._error(index, graph, variant)
        except GuardError:  # rounding has sent it down another branch
            return math.inf

    def served(self, trial: Trial) -> Iterator[tuple[Variant, list[int]]]:
        """Each variant that takes any calls, with the positions of those."""
        pairs = zip(trial.variants, self._graphs, strict=True)
        return ((variant, graph.calls) for variant, graph in pairs if graph.calls)


@contextlib.contextmanager
def blamed(index: int) -> Iterator[None]:
    try:
        yield
    except TraceError:
        raise
    except Exception as error:
        why = error.what if isinstance(error, AccError) else f"{type(error).__name__}: {error}"
        raise usage_error(
            f"the model fails on calibration call {index}: {why}",
            "each entry is a whole call, with no labels: [x1, x2], [(x, mask)] or [{'x': x}]",
        ) from error
