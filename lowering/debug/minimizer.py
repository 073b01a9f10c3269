"""Finding the first op at which a traced or lowered model leaves eager."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, fx, nn

from acc import agreement
from acc.calls import autocast
from acc.errors import PassError, UsageError
from acc.ir import facts, metadata, structure
from acc.ir.registry import Trait
from acc.ir.source import Source
from acc.traced import TracedModule
from lowering.artifact import files
from lowering.artifact.recipe import Recipe
from lowering.build.pipeline import Built, pipeline, refusals_under
from lowering.build.stitch import convert
from lowering.debug import candidates, reproduction
from lowering.debug.comparison import Tolerance, compare_call, tolerances
from lowering.debug.stepper import Stepper
from lowering.kit.backend import Partition
from lowering.kit.weights import Weights
from lowering.runtime import verify
from lowering.runtime.adaptive.module_site import plain
from lowering.runtime.given_calls import one_call
from lowering.runtime.module import LoweredModule, parts_of
from lowering.runtime.variant import may_change
from passes.core import analysis
from passes.core.rewrite import restricted_by


@dataclass(frozen=True)
class Culprit:
    """`stage` is the first that goes wrong. Where no single op is to blame, `op` is None."""

    stage: Literal["trace", "passes", "backend"]
    problem: str
    op: str | None = None
    source: Source | None = None
    together_with: tuple[str, ...] = ()  # earlier ops, without which it is right
    script: Path | None = None

    def __str__(self) -> str:
        lines = [f"{self.op} is wrong in the {self.stage}: " * bool(self.op) + self.problem]
        lines += [f"  at {self.source}"] * bool(self.source)
        lines += [f"  only together with: {', '.join(self.together_with)}"] * bool(
            self.together_with
        )
        lines += [f"  reproduce: {self.script}"] * bool(self.script)
        return "\n".join(lines)

    __repr__ = __str__


def minimize(
    model: Callable[..., Any],
    candidate: Callable[..., Any],
    inputs: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    tolerance: Tolerance = None,
    rtol: float | None = None,
    atol: float | None = None,
    script: files.StrPath | None = None,
) -> Culprit | None:
    """The first op that differs from eager on one call, or None if the results agree.

    Args:
        candidate: What `trace` or `lower` made of `model`.
        inputs: The call's positional arguments, as in `lower`.
        tolerance, rtol, atol: As in `compare`.
        script: Where to write a program that shows a backend's fault on that op alone. Its
            tensors, and a copy of a plug-in, go beside it.
    """
    if (graph := candidates.graph_of(candidate)) is None:
        what = f"the candidate is a {type(candidate).__name__}, which has no graph"
        raise UsageError(what, Source.of_caller(), "pass what `trace` or `lower` returned")
    call, allowed = one_call(inputs, kwargs), tolerances(candidate, tolerance, rtol, atol)
    target = None if script is None else files.writable(script)
    with candidates.undone([candidate], call):
        graph.convention.enter(*call)  # a call that it refuses is no fault of an op

    def problem_of(form: Callable[..., Any]) -> str | None:
        found = compare_call(model, form, call, allowed, is_firm=tolerance is not None)
        return next((f"{each.where} {each.problem}" for each in found if each.problem), None)

    if (problem := problem_of(candidate)) is None:
        return None
    if not isinstance(candidate, LoweredModule):
        return _in_trace(model, graph, call, allowed, problem)
    recipe, built = parts_of(candidate)
    graph.recompile()
    if not problem_of(graph):
        search = _Search(built, _values(graph, call), allowed)
        return search.culprit(recipe, target, problem)
    if traced_problem := problem_of(captured := recipe.captured()):
        return _in_trace(model, captured, call, allowed, traced_problem)
    return _in_passes(recipe, built, call, problem)


def _values(graph: TracedModule, call: verify.Call) -> dict[fx.Node, Any]:
    """What PyTorch computes at each node, up to one that fails."""
    values = {}
    with candidates.undone([graph], call), contextlib.suppress(Exception):
        stepper = Stepper(graph, call)
        writes = any(metadata.traits(n) & Trait.WRITES or may_change(n) for n in graph.graph.nodes)
        with autocast.switched(graph.convention.autocast, on=False):
            for node in graph.graph.nodes:
                value = stepper.run(node)
                values[node] = _cloned(value) if writes else value
    return values


def _cloned(value: Any) -> Any:
    return structure.map_leaves(value, lambda x: x.clone() if isinstance(x, Tensor) else x)


def _differ(expected: Any, actual: Any, allowed: agreement.Tolerances) -> str | None:
    found = agreement.findings({"it": expected}, {"it": actual}, tolerances=allowed)
    return next((f"{each.where} {each.problem}" for each in found if each.problem), None)


def _in_trace(
    model: Any, graph: TracedModule, call: verify.Call, allowed: agreement.Tolerances, problem: str
) -> Culprit:
    """Eager has no ops to line up with, so look for the first layer whose output no node has."""
    values = {n: v for n, v in _values(graph, call).items() if isinstance(v, Tensor)}
    for path, output in _layer_outputs(model, call) if isinstance(model, nn.Module) else ():
        own = [n for n in values if n.op.startswith("call_") and facts.source[n].module == path]
        if own and all(_differ(output, value, allowed) for value in values.values()):
            last = own[-1]
            found = _differ(output, values[last], allowed) or problem
            return Culprit("trace", found, metadata.target_name(last), facts.source[last])
    return Culprit("trace", f"the traced graph is wrong: {problem}")


def _layer_outputs(model: nn.Module, call: verify.Call) -> list[tuple[str, Tensor]]:
    outputs: list[tuple[str, Tensor]] = []
    with contextlib.ExitStack() as hooks:
        for path, layer in model.named_modules():

            def note(layer: nn.Module, args: Any, result: Any, path: str = path) -> None:
                outputs.extend((path, tensor.clone()) for tensor in structure.tensors_in(result))

            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(note))
        with candidates.undone([model], call), plain():
            agreement.outcome(model, *call)
    return outputs


def _in_passes(recipe: Recipe, built: Built, call: verify.Call, problem: str) -> Culprit:
    backend, graph = built.stitched.backend, recipe.captured()
    try:
        with restricted_by(refusals_under(backend, recipe.settings)):
            pipeline(backend, recipe.settings, recipe.dynamic or None).run_in_place(graph, call)
    except PassError as error:
        return Culprit("passes", error.what)
    return Culprit("passes", f"the passes' rounding adds up to more than the tolerance: {problem}")


class _Search:
    """Builds runs of a partition's nodes by themselves, and feeds them PyTorch's values."""

    def __init__(
        self, built: Built, values: dict[fx.Node, Any], allowed: agreement.Tolerances
    ) -> None:
        self._built, self._values, self._allowed = built, values, allowed

    def culprit(self, recipe: Recipe, script: Path | None, problem: str) -> Culprit:
        for whole in self._built.stitched.plan.partitions:
            if (nodes := self._smallest_wrong_run(whole)) and (fault := self._fault(whole, nodes)):
                if script is not None:
                    backend, precision = self._built.stitched.backend, recipe.settings.precision
                    outputs = self._part(whole, nodes).outputs
                    reproduction.write(
                        script, nodes, outputs, self._values, backend, precision, self._allowed
                    )
                *before, last = (node for node in nodes if not analysis.is_element(node))
                others = tuple(f"{metadata.target_name(n)} at {facts.source[n]}" for n in before)
                op, source = metadata.target_name(last), facts.source[last]
                return Culprit("backend", fault[1], op, source, others, script)
        what = "each op is within the tolerance, and their errors add up or tip a choice"
        return Culprit("backend", f"{what}: {problem}")

    def _smallest_wrong_run(self, whole: Partition) -> Sequence[fx.Node]:
        nodes = whole.nodes
        # An op with several results goes together with the nodes that pick them.
        cuts = [at for at in range(len(nodes) + 1) if _can_cut(nodes, at)]
        # One build that returns every value finds most faults. But it defeats fusion.
        fault = self._fault(whole, nodes, every_value=True)
        wrong = fault[0] if fault else None
        end = next(at for at in cuts if at > nodes.index(wrong)) if wrong else 0
        for start in _receding([at for at in cuts if at < end]) if end else ():
            if self._fault(whole, nodes[start:end]):
                return self._shrunk(whole, cuts, start, end)
        if not self._fault(whole, nodes):
            return ()
        end = cuts[
            bisect.bisect(cuts, False, 1, key=lambda at: bool(self._fault(whole, nodes[:at])))
        ]
        return self._shrunk(whole, cuts, 0, end)

    def _shrunk(self, whole: Partition, cuts: list[int], start: int, end: int) -> Sequence[fx.Node]:
        """The shortest run that ends at `end` and is wrong, given that the one from `start` is."""
        starts = [at for at in cuts if start < at < end]
        passes = bisect.bisect(
            starts, False, key=lambda at: not self._fault(whole, whole.nodes[at:end])
        )
        return whole.nodes[[start, *starts][passes] : end]

    def _part(
        self, whole: Partition, nodes: Sequence[fx.Node], every_value: bool = False
    ) -> Partition:
        inside, members = set(nodes), set(whole.nodes)
        operands = dict.fromkeys(operand for node in nodes for operand in node.all_input_nodes)
        fed = [operand for operand in operands if operand in members and operand not in inside]
        outputs = [
            node
            for node in nodes
            if not inside.issuperset(node.users) or (every_value and metadata.is_tensor(node))
        ]
        # The whole's inputs keep their places, since its symbols are read from them.
        return replace(whole, nodes=list(nodes), inputs=[*whole.inputs, *fed], outputs=outputs)

    def _fault(
        self, whole: Partition, nodes: Sequence[fx.Node], *, every_value: bool = False
    ) -> tuple[fx.Node | None, str] | None:
        """The first result that is wrong (None if the program fails), and how."""
        part = self._part(whole, nodes, every_value)
        builder = convert(part, self._built.stitched.backend)
        with torch.no_grad():
            program = builder.load(Weights(self._built.optimized))
            try:
                results = program(*(_cloned(self._values[node]) for node in part.inputs))
            except Exception as error:
                return None, f"it raised {type(error).__name__}: {error}"
        for node, result in zip(part.outputs, results, strict=True):
            drawn = metadata.traits(node) & Trait.RANDOM
            if not drawn and (problem := _differ(self._values[node], result, self._allowed)):
                return node, problem
        return None


def _can_cut(nodes: Sequence[fx.Node], at: int) -> bool:
    before = set(nodes[:at])
    return not any(
        analysis.is_element(node) and node.kwargs["input"] in before for node in nodes[at:]
    )


def _receding(starts: list[int]) -> Iterator[int]:
    """From the last to the first, in steps that double."""
    step = 1
    while step < len(starts):
        yield starts[-step]
        step *= 2
    yield starts[0]
