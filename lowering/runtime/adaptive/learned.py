"""One variant that was learned from a call, tried so that a miss leaves no trace."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from acc import acc_ops
from acc.calls.patterns import Found
from acc.errors import AccError, GuardError, TraceError
from acc.ir import facts, metadata
from acc.ir.source import Source
from acc.torch_private import ambient
from acc.traced import TracedModule
from lowering.kit import door
from lowering.kit.backend import Program
from lowering.kit.late_errors import LateError
from lowering.runtime.adaptive.forms import Call, FreeNumbers
from lowering.runtime.variant import Variant, WeightError
from lowering.runtime.verify import may_draw
from passes.core import derived
from passes.optimize import caches, filters

MAX_PINNED_NUMBERS, MAX_VALUE_GUARDS, MAX_NODES = 16, 256, 50_000  # of one variant
MAX_FILTERS = 64  # each ends a partition, and what follows is built for a size of its own


class Cause(enum.Enum):
    """In the order in which a call meets them."""

    CALL = enum.auto()  # other arguments, sizes or settings: another variant may serve
    MODEL = enum.auto()  # the model has changed
    THRESHOLD = enum.auto()  # Python would go another way on a number among the arguments
    BRANCH = enum.auto()  # Python would go another way on a tensor's value
    NUMBER = enum.auto()  # Python took a number from a tensor, and it is another: there is no end
    EAGER = enum.auto()  # the call is eager's, whatever is built


@dataclass(frozen=True)
class Miss:
    cause: Cause
    why: str
    at: Source | str | None = None

    @classmethod
    def of(cls, cause: Cause, error: Exception) -> Miss:
        if isinstance(error, AccError):
            return cls(cause, error.what, error.at)
        return cls(cause, f"{type(error).__name__}: {error}")


NEEDS_GRADIENT = Miss(Cause.EAGER, "a gradient would be recorded")


class Binding(Protocol):
    """Ties a variant's code to the weights that a call is to use."""

    def program(self, subject: Any) -> tuple[Variant, Program] | Miss: ...


class Learned:
    def __init__(
        self, variant: Variant, binding: Binding, form: Hashable, numbers: FreeNumbers
    ) -> None:
        self.variant, self.binding, self.form, self.numbers = variant, binding, form, numbers
        self.calls = 0
        numbers.loosen(variant.code.convention)
        graph = variant.code.built.optimized
        _require_repeatable(graph)
        self.value_guards = _value_guards(graph, len(numbers.paths))
        self._generators = _generators_of(graph)
        self._defaults = torch.get_default_dtype(), ambient.default_devices()
        self._dense_inputs = _inputs_that_set_a_layout(graph)

    def attempt(self, subject: Any, call: Call, *, differentiable: bool) -> Any:
        """The result, or a `Miss`. If `differentiable`, one that needs a gradient misses."""
        try:
            inputs, found = self.variant.convention.enter(self.numbers.arguments(call), call.kwargs)
        except Exception as error:  # eager will say what is wrong, if anything is
            return Miss.of(Cause.CALL, error)
        if miss := self._check_surroundings(found):
            return miss
        try:
            bound = self.binding.program(subject)
        except Exception as error:
            return Miss.of(Cause.MODEL if isinstance(error, WeightError) else Cause.EAGER, error)
        if isinstance(bound, Miss):
            return bound
        variant, program = bound
        if differentiable and torch.is_grad_enabled():
            if needs_gradient((*found.tensors, *variant.recipe.objects.values())):
                return NEEDS_GRADIENT
        states = [generator.get_state() for generator in self._generators]
        try:
            return variant.run(program, inputs, found)
        except Exception as error:
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)
            if isinstance(error, LateError):
                raise
            if isinstance(error, GuardError):
                return Miss.of(self.value_guards.get(str(error.at), Cause.CALL), error)
            return Miss.of(Cause.EAGER, error)

    def _check_surroundings(self, found: Found) -> Miss | None:
        for tensor in found.tensors:
            if what := door.obstacle(tensor):
                return Miss(Cause.EAGER, f"an argument is {what}")
        for index in self._dense_inputs:
            if found.tensors[index].is_contiguous():
                return Miss(Cause.CALL, "an argument has another memory format")
        if (torch.get_default_dtype(), ambient.default_devices()) != self._defaults:
            return Miss(Cause.CALL, "torch's default dtype or device has changed")
        return None


def needs_gradient(values: Iterable[Any]) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def require_reusable(graph: TracedModule) -> None:
    """Of a graph as it was traced. A loop over a detector's boxes would never come out alike."""
    guards = graph.graph.find_nodes(op="call_function", target=acc_ops.guard)
    on_values = [node for node in guards if node in facts.from_values]
    numbers = [node for node in on_values if not isinstance(node.kwargs["expected"], bool)]
    if len(numbers) > MAX_PINNED_NUMBERS or len(on_values) > MAX_VALUE_GUARDS:
        what = f"its Python decides on tensors' values {len(on_values)} times"
        raise TraceError(what, facts.source[(numbers or on_values)[-1]])
    nodes = list(graph.graph.nodes)
    _require_few(nodes, MAX_NODES, "ops")
    selections = [node for node in nodes if filters.is_filter(node)]
    _require_few(selections, MAX_FILTERS, "selections whose sizes depend on tensors' values")


def _require_few(nodes: list[fx.Node], limit: int, what: str) -> None:
    if len(nodes) > limit:
        ((busiest_line, _),) = Counter(map(facts.source.get, nodes)).most_common(1)
        raise TraceError(f"it unrolls into {len(nodes)} {what}", busiest_line)


def _require_repeatable(graph: TracedModule) -> None:
    """Other writes are made when nothing can fail any more, so eager may start again before."""
    for node in graph.graph.nodes:
        if node in derived.in_place and (node.op == "get_attr" or node in facts.input_index):
            what = f"it changes {node.name} in place, and {derived.in_place[node]}"
            raise TraceError(what, facts.source[node])


def _value_guards(graph: TracedModule, free_numbers: int) -> dict[str, Cause]:
    """By their lines, as their errors give them."""
    causes, from_tensors = {}, set[Any]()
    for node in (node for node in graph.graph.nodes if node in facts.from_values):
        sources = (x for x in node.all_input_nodes if metadata.is_tensor(x))
        reads_one = any(facts.input_index.get(x, free_numbers) >= free_numbers for x in sources)
        if reads_one or not from_tensors.isdisjoint(node.all_input_nodes):
            from_tensors.add(node)
        if node.target is acc_ops.guard:
            branch = Cause.BRANCH if node in from_tensors else Cause.THRESHOLD
            is_branch = isinstance(node.kwargs["expected"], bool)
            causes[str(node.kwargs["at"])] = branch if is_branch else Cause.NUMBER
    return causes


def _generators_of(graph: TracedModule) -> list[torch.Generator]:
    if not may_draw(graph):
        return []
    own = [value for value in graph.objects().values() if isinstance(value, torch.Generator)]
    return [torch.default_generator, *torch.cuda.default_generators, *own]


def _inputs_that_set_a_layout(graph: TracedModule) -> list[int]:
    """Results keep the sample's layout. One that is not contiguous where eager's would be could
    fail the caller's `view`, so the arguments that may have caused it must stay as they were."""

    def is_permuted(node: Any) -> bool:
        return metadata.is_tensor(node) and metadata.of_tensor(node).memory_format != plain

    plain = torch.contiguous_format
    if not any(map(is_permuted, graph.graph.output_node().all_input_nodes)):
        return []
    inputs = (node for node in graph.graph.nodes if node in facts.input_index)
    grown = caches.appends(graph.graph)  # whose layout is their own
    return [facts.input_index[node] for node in inputs if is_permuted(node) and node not in grown]
