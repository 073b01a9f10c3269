"""Running passes in order, and finding the one that goes wrong."""

from __future__ import annotations

import copy
import difflib
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import fx

from acc import agreement
from acc.capture import session
from acc.errors import AccError, PassError, UsageError
from acc.ir import metadata, structure
from acc.ir.source import Source
from acc.traced import TracedModule
from passes.core.adoption import adopt_nodes
from passes.core.guards import guard_conditions
from passes.core.text import format_graph
from passes.core.verifier import BrokenGraphError, Verifier

_MAX_ROUNDS = 20


@dataclass(frozen=True)
class Pass:
    """`run(module)` edits the module's graph, and returns whether it changed anything."""

    name: str
    run: Callable[[fx.GraphModule], bool | None]
    needs: tuple[str, ...] = ()  # passes that must have run before it
    after: tuple[str, ...] = ()  # passes that must come before it if they are there at all
    steps: tuple[Pass, ...] = ()  # for a fixed point, what is repeated in place of `run`


def fixed_point(name: str, passes: Iterable[Pass | Callable[..., Any]]) -> Pass:
    """A pass that repeats `passes` until none of them changes the graph."""
    return Pass(name, lambda module: False, steps=tuple(map(_as_pass, passes)))


class PassManager:
    """A pipeline. It runs on a copy, so the caller's module stays as it is.

    Args:
        passes: `Pass`es, or plain functions of a module.
        verify: Check the graph's structure and shapes after each pass.
        dump: A folder in which to write the graph after each pass, in numbered files.
    """

    def __init__(
        self,
        passes: Iterable[Pass | Callable[..., Any]],
        *,
        verify: bool = True,
        dump: str | os.PathLike[str] | None = None,
    ) -> None:
        self.verify, self.dump = verify, dump
        self.timings: list[tuple[str, float]] = []  # of the last run, in seconds
        self._set([_as_pass(each) for each in passes])

    @property
    def passes(self) -> tuple[Pass, ...]:
        return self._passes

    def _set(self, passes: Sequence[Pass]) -> None:
        _check_order(passes)
        self._passes = tuple(passes)

    def insert(
        self, new: Pass | Callable[..., Any], *, before: str | None = None, after: str | None = None
    ) -> None:
        """Add a pass next to the named one, or at the end."""
        if before and after:
            raise UsageError("a pass goes either before or after another", Source.of_caller())
        at = self._index(after) + 1 if after else len(self.passes)
        at = self._index(before) if before else at
        self._set([*self.passes[:at], _as_pass(new), *self.passes[at:]])

    def remove(self, name: str) -> None:
        """Drop every run of a pass, inside fixed points too."""
        self._index(name)

        def without(passes: Iterable[Pass]) -> list[Pass]:
            kept = (each for each in passes if each.name != name)
            return [fixed_point(p.name, without(p.steps)) if p.steps else p for p in kept]

        self._set(without(self.passes))

    def _index(self, name: str) -> int:
        for index, each in enumerate(self.passes):
            if name in (step.name for step in _flattened([each])):
                return index
        names = [each.name for each in _flattened(self.passes)]
        close = difflib.get_close_matches(name, names, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"the passes are {', '.join(names)}"
        raise PassError(f"there is no pass named {name!r}", Source.of_caller(), hint)

    def run(
        self,
        module: fx.GraphModule,
        *,
        compare_on: Sequence[Any] | None = None,
        compare_kwargs: Mapping[str, Any] | None = None,
    ) -> fx.GraphModule:
        """The optimized module.

        With `compare_on`, the arguments of a call, the graph is run after each pass, and the
        first pass that changes the result is named in a `PassError`.
        """
        if not isinstance(module, TracedModule):
            raise UsageError(
                f"passes run on what acc_tracer.trace returns, not on a {type(module).__name__}",
                Source.of_caller(),
                "trace it first",
            )
        module = copy.copy(module)
        call = None
        if compare_on is not None or compare_kwargs is not None:
            call = (list(compare_on or ()), dict(compare_kwargs or {}))
        self.run_in_place(module, call)
        module.recompile()
        return module

    def run_in_place(self, module: TracedModule, call: Any = None) -> None:
        """For a module that nobody else holds. Its code is not regenerated."""
        run = _Run(self, module, call)
        for each in self.passes:
            run.apply(each)
        self.timings = run.timings


class _Run:
    def __init__(self, manager: PassManager, module: TracedModule, call: Any) -> None:
        self.manager, self.module, self.call = manager, module, call
        self.timings: list[tuple[str, float]] = []
        self.verifier = Verifier()
        self.expected = call and self._outcome()
        self._dump("input")

    def apply(self, each: Pass) -> bool:
        if each.steps:
            return self._repeat(each)
        start = time.perf_counter()
        try:
            changed = self._changes(each)
            self.timings.append((each.name, time.perf_counter() - start))
            if changed:
                adopt_nodes(self.module)
                guard_conditions(self.module)
            self._dump(each.name)
            if changed and self.manager.verify:
                self.verifier.check(self.module)
            problem = changed and self.call and agreement.difference(self.expected, self._outcome())
        except BrokenGraphError as error:
            raise PassError(f"pass {each.name} broke the graph: {error}", error.source) from None
        except AccError:
            raise
        except Exception as error:
            raise PassError(f"pass {each.name} failed: {error!r}") from error
        if problem:
            raise PassError(
                f"pass {each.name} changed the result: {problem}",
                hint="dump the passes and compare the graphs around it",
            )
        return changed

    def _changes(self, each: Pass) -> bool:
        result: object = each.run(self.module)
        if isinstance(result, fx.GraphModule | fx.Graph):
            if result is not self.module and result is not self.module.graph:
                raise PassError(
                    f"pass {each.name} returned a new {type(result).__name__}",
                    hint="edit the graph of the module that the pass is given",
                )
        return result is not False

    def _repeat(self, group: Pass) -> bool:
        for rounds in range(_MAX_ROUNDS):
            if not (busy := [step.name for step in group.steps if self.apply(step)]):
                return rounds > 0
        raise PassError(
            f"{group.name} has no fixed point: {', '.join(busy)} still changed the graph after "
            f"{_MAX_ROUNDS} rounds",
            hint="a pass must return False when it changes nothing",
        )

    def _outcome(self) -> Any:
        module = self.module
        module.recompile()
        attributes = structure.tensors_in(list(module.objects().values()))
        buffers = [*module.buffers()]
        written = [*structure.tensors_in(self.call), *attributes, *buffers]
        writes = any(metadata.has_effects(node) for node in module.graph.nodes)
        slots = [state.slot.holder for state in module.convention.state]
        with session.undone(slots, written if writes else ()):
            return agreement.outcome(module, *self.call)

    def _dump(self, name: str) -> None:
        if self.manager.dump is not None:
            folder = Path(self.manager.dump)
            folder.mkdir(parents=True, exist_ok=True)
            file = folder / f"{len(self.timings):02}-{re.sub(r'[^A-Za-z0-9_]', '_', name)}.txt"
            file.write_text(format_graph(self.module.graph), encoding="utf-8")


def _as_pass(value: Pass | Callable[..., Any]) -> Pass:
    if isinstance(value, Pass):
        return value
    if not callable(value):
        raise UsageError(
            f"{value!r} is not a pass", Source.of_caller(), "pass a function of a module"
        )
    return Pass(getattr(value, "__name__", type(value).__name__), value)


def _flattened(passes: Iterable[Pass]) -> list[Pass]:
    return [step for each in passes for step in (each, *_flattened(each.steps))]


def _check_order(passes: Sequence[Pass]) -> None:
    names = [each.name for each in _flattened(passes)]
    for index, each in enumerate(_flattened(passes)):
        for earlier in (*each.needs, *(name for name in each.after if name in names)):
            if earlier not in names[:index]:
                raise PassError(
                    f"pass {each.name} must come after {earlier}",
                    Source.of_caller(),
                    f"{'move' if earlier in names else 'add'} {earlier} before it",
                )
