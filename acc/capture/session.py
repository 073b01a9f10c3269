"""From a model and a sample call to a graph, leaving the model as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from acc.calls.convention import Convention, State
from acc.calls.patterns import pattern_of, tensor_patterns
from acc.capture import patches, settle
from acc.capture.options import Options
from acc.capture.run import Run
from acc.capture.state.backups import Backups, PythonRng, rng_preserved
from acc.capture.state.settings import settings_preserved
from acc.capture.state.snapshot import Change, Snapshot
from acc.errors import TraceError
from acc.ir import facts, metadata, structure


@dataclass
class Capture:
    graph: fx.Graph
    attributes: dict[str, Any]
    convention: Convention
    written: list[Tensor]  # the inputs, buffers and other tensors that a call changes in place


def capture(
    model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], options: Options
) -> Capture:
    with patches.LOCK:
        session = _Session(model, args, kwargs, options)
        try:
            run = session.record()
            session.describe_state(run)
        finally:
            session.snapshot.restore()
        return Capture(*_finish(run), run.convention, session.written)


@contextlib.contextmanager
def undone(model: Any, written: Iterable[Tensor], *, draws: bool = True) -> Iterator[None]:
    """Run a model that has been captured, or a form of it, and leave no trace of the call.

    If it `draws` no random numbers, the generators are left to other threads.
    """
    with patches.LOCK, contextlib.ExitStack() as undo:
        snapshot, backups = Snapshot(model, lambda module: False), Backups()
        undo.enter_context(settings_preserved())
        if draws:
            kept = (each for each in snapshot.objects.values() if type(each) is torch.Generator)
            undo.callback(PythonRng([*snapshot.generators, *kept]).restore)
            undo.enter_context(rng_preserved())
        undo.callback(snapshot.restore)
        undo.callback(backups.restore)
        for tensor in written:
            backups.save(tensor)
        with torch.no_grad():
            yield


class _Session:
    def __init__(
        self, model: Callable[..., Any], args: Sequence[Any], kwargs: Any, options: Options
    ) -> None:
        self._call = (model, args, kwargs, options)
        self.snapshot = self._take_snapshot()
        self.written: list[Tensor] = []
        self._filled: list[tuple[Tensor, Tensor]] = []  # by the first run, with what it left there

    def _take_snapshot(self) -> Snapshot:
        model, *_, options = self._call

        def is_leaf(module: nn.Module) -> bool:
            return module is not model and isinstance(module, options.leaves)

        return Snapshot(model, is_leaf)

    def record(self, snapshot: Snapshot | None = None, *, keys_differ: bool = False) -> Run:
        """One run. It leaves tensors and generators as they were, and Python state changed."""
        snapshot = snapshot or self.snapshot
        model, args, kwargs, options = self._call
        options = replace(options, keys_differ=keys_differ)
        for _ in range(2):  # a module that the first attempt imports may draw numbers, once
            backups, python_rng = Backups(), PythonRng(snapshot.generators)
            try:
                with settings_preserved():
                    run = Run(model, args, kwargs, options, snapshot, backups)
                if snapshot is self.snapshot:
                    self._filled = [(t, t.detach().clone()) for t in settle.filled_by(run)]
            finally:
                backups.restore()
                drew = python_rng.restore()
            self.written += backups.tensors
            if not drew:
                return run
            snapshot.restore()
        raise TraceError(
            "the model draws from Python's or NumPy's random generator, so one draw would be "
            "frozen into the graph",
            run.convention.defined_at,
            "use torch.rand, or put the module that draws in leaf_module_list",
        )

    def describe_state(self, run: Run) -> None:
        """Decide what each call must guard, and write back, of all that the model stored."""
        changes = [change for change in self.snapshot.changes() if not change.in_leaf]
        carried = [change for change in changes if _feeds_the_graph(change, run)]
        nodes = list(run.outputs)
        templates = {id(change): run.template(change.stored, nodes) for change in changes}
        stored = nodes[len(run.outputs) :]
        may_be_a_table = carried and not self.written and run.tape.from_inputs.isdisjoint(stored)
        if settled := bool(may_be_a_table) and self._settles(run, changes, []):
            carried = []  # a table that is extended or converted once
        others = [change for change in changes if change not in carried]
        for change in carried:
            change.slot.set(change.old)
        settled = settled or not others or self._settles(run, changes, carried)

        varies = any(node in run.tape.from_inputs or node in run.tape.from_sizes for node in stored)
        is_cache = not all(isinstance(c.new, structure.SCALARS) or c.accumulates for c in others)
        counts = any(change.accumulates for change in changes)
        if settled and is_cache and not (varies or carried or counts):
            return  # the graph computes it afresh, so the model has no need of it
        run.outputs = nodes
        for change in changes:
            guarded = change in carried or not (settled or change.accumulates)
            before = pattern_of(change.old, (change.slot.name,)) if guarded else None
            if before is not None:
                _make_inputs(run, change, before)
            after, at = templates[id(change)], run.written_at(change)
            run.convention.state.append(State(change.slot, before, after, change.accumulates, at))

    def _settles(self, first: Run, changes: list[Change], carried: list[Change]) -> bool:
        if (again := self._again(first, changes, carried)) is None:
            return False
        if again.depends_on_sizes():
            missed = None
            if not carried and again.follows_from_its_key():
                missed = self._again(first, changes, carried, keys_differ=True)
            if missed is None or missed.depends_on_sizes():
                for pattern in first.convention.tensor_patterns():
                    pattern.shape = pattern.sample_shape
        return True

    def _again(
        self, first: Run, changes: list[Change], carried: list[Change], *, keys_differ: bool = False
    ) -> settle.Comparison | None:
        """Of a run from the state that the first left. None if it computes or leaves another."""
        left, unfilled = self._take_snapshot(), Backups()
        stored: tuple[list[fx.Node], ...] = ([], [])
        try:
            for tensor, contents in self._filled:
                unfilled.save(tensor)
                tensor.data.copy_(contents)
            for change in changes if keys_differ else ():
                first.template(change.new, stored[0])
            second = self.record(left, keys_differ=keys_differ)
            for change in changes if keys_differ else ():
                second.template(change.slot.get(), stored[1])
            guarded = {(id(change.slot.holder), change.slot.key) for change in carried}
            steady = all(
                c.in_leaf
                or c.accumulates
                or (id(c.slot.holder), c.slot.key) in guarded
                or settle.same_values(c.old, c.new)
                for c in left.changes()
            )
        except Exception:  # the second call fails, so the guard must keep it from running
            return None
        finally:
            left.restore()
            unfilled.restore()
        comparison = settle.Comparison(first, second, buffers_change=bool(self.written))
        stores_alike = comparison.numbers(stored[0]) == comparison.numbers(stored[1])
        return comparison if steady and stores_alike and comparison.same_computation() else None


def _feeds_the_graph(change: Change, run: Run) -> bool:
    """Whether the graph read a tensor that the slot held, and so must read the next one."""
    read = (run.tape.constant_of(tensor) for tensor in structure.tensors_in(change.old))
    return not change.accumulates and any(isinstance(n, fx.Node) and n.users for n in read)


def _make_inputs(run: Run, change: Change, before: Any) -> None:
    """Turn the tensors that a slot held from constants into placeholders."""
    tape = run.tape
    for tensor, pattern in zip(
        structure.tensors_in(change.old), tensor_patterns(before), strict=True
    ):
        first_call = next((node for node in tape.graph.nodes if node.op != "placeholder"), None)
        with tape.graph.inserting_before(first_call) if first_call else contextlib.nullcontext():
            node = tape.graph.placeholder(f"_state_{len(run.input_origins)}")
        metadata.set_source(node, run.written_at(change))
        metadata.set_result(node, tensor)
        run.input_origins.append(node)
        if isinstance(tensor, nn.Parameter):
            pattern.shape = pattern.sample_shape  # a parameter's sizes are not tracked
        if isinstance(constant := tape.constant_of(tensor), fx.Node):
            constant.replace_all_uses_with(node)
            run.outputs = [node if output is constant else output for output in run.outputs]


def _finish(run: Run) -> tuple[fx.Graph, dict[str, Any]]:
    tape, convention, graph = run.tape, run.convention, run.tape.graph
    for index, origin in enumerate(run.input_origins):
        facts.input_index[tape.node(origin)] = index
    plain = convention.result.is_plain() and not convention.updates and not convention.state
    convention.returns_result = plain and not run.options.flat_outputs
    returned = convention.result.fill(run.outputs) if convention.returns_result else run.outputs
    output = graph.output(returned if convention.returns_result else tuple(returned))
    metadata.set_source(output, convention.defined_at)
    metadata.describe_output(output)
    metadata.remove_dead_nodes(graph)
    named = {node.target for node in graph.nodes if node.op in ("get_attr", "call_module")}
    attributes = {path: value for path, value in tape.attributes.used.items() if path in named}
    return graph, attributes
