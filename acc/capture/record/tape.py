"""The graph being recorded, and which node stands for each value that the model holds."""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from acc import acc_ops
from acc.calls.results import build_object
from acc.capture.record import tracked
from acc.capture.record.attributes import Attributes
from acc.capture.record.origins import Element, Origin
from acc.capture.record.place import Place
from acc.capture.record.storages import Storages, geometry
from acc.capture.record.templates import template_of
from acc.errors import TraceError
from acc.ir import facts, metadata, structure, subclasses
from acc.ir.registry import Recording, Trait, active
from acc.ir.source import Source
from acc.torch_private import no_torch_function
from acc.torch_private.on_demand import OnDemand

_LITERALS = frozenset(
    {*structure.SCALARS, type(...), torch.layout, torch.memory_format, torch.qscheme}
)


class Lookup(NamedTuple):
    """A test of whether a cache that an earlier run filled is for this run's sizes."""

    kept: list[tracked.Number]
    now: list[tracked.Number]
    node: fx.Node | None


class Tape:
    def __init__(
        self, recording: Recording, attributes: Attributes, *, normalized: bool, keys_differ: bool
    ) -> None:
        self.graph = self._outermost = fx.Graph()
        self._closed: set[fx.Graph] = set()
        self.attributes = attributes
        self.normalized = normalized
        self.place = Place()
        self.storages = Storages()
        self.failure: TraceError | None = None
        self.from_inputs: set[fx.Node] = set()  # nodes that depend on an input's elements
        self.from_sizes: set[fx.Node] = set()  # nodes that depend on an input's sizes
        self.read_later: list[Origin] = []  # tracked numbers that a later trace read
        self.lookups: list[Lookup] = []
        self.strangers: list[tuple[weakref.ref[Tensor], Source]] = []
        self._recording = weakref.ref(recording)  # a library's cache may keep a tracked number
        self._last_tuple: tuple[int, list[weakref.ref[Tensor]], fx.Node] | None = None
        self._keys_differ = keys_differ  # pretend that every lookup misses
        self._origins: dict[int, tuple[Callable[[], Any], Origin]] = {}
        self._adopted: dict[int, tuple[Callable[[], Any], Origin]] = {}
        self._guards_on_use: dict[fx.Node, Callable[[], None]] = {}
        self._pinned: set[fx.Node] = set()

    @contextlib.contextmanager
    def within(self, **changes: Any) -> Iterator[None]:
        """Change some fields of `place` for a while."""
        outer, self.place = self.place, self.place._replace(**changes)
        try:
            yield
        finally:
            self.place = outer

    @contextlib.contextmanager
    def aside(self) -> Iterator[fx.Graph]:
        """Record code that may not run into a graph that lasts as long as this block.

        Its nodes may use those of the graphs around it, and the outermost has all the constants.
        """
        graph, pinned = fx.Graph(), set(self._pinned)
        try:
            with self._adding_to(graph), self.within(called="", check=None):
                yield graph
        finally:
            self._pinned = pinned
            self._closed.add(graph)
            for node in reversed(graph.nodes):
                graph.erase_node(node)

    @contextlib.contextmanager
    def _adding_to(self, graph: fx.Graph) -> Iterator[None]:
        if graph in self._closed:
            raise self.refuse(
                "this value was made inside a function of cond or while_loop, which may not run",
                "return it from that function",
            )
        outer, self.graph = self.graph, graph
        try:
            yield
        finally:
            self.graph = outer

    def parameter(self, sample: Any) -> Any:
        """What a function that is recorded `aside` should be given for an argument that varies."""
        node = self.add("placeholder", "argument")
        metadata.set_result(node, sample)
        if not isinstance(sample, Tensor):
            facts.from_values.add(node)
        return self.bind(sample, node)

    def source(self) -> Source:
        return self.place.source or Source.of_caller(self.place.module_path)

    @property
    def is_current(self) -> bool:
        return active.recording is not None and active.recording is self._recording()

    def tracks(self, origin: Origin) -> bool:
        """Whether this thread is recording on this tape, for a tracked number that is read."""
        if active.recording is not None and not self.is_current:
            self.read_later.append(origin)
        return self.is_current

    def refuse(self, what: str, hint: str) -> TraceError:
        """An error that ends the trace even if the model, or C++, catches it."""
        self.failure = TraceError(what, self.source(), hint)
        return self.failure

    # Nodes

    def add(self, op: str, target: Any, args: Any = (), kwargs: Any = None) -> fx.Node:
        """Append a node whose arguments are values that the model holds."""
        name = f"{target}_value" if target == "self" else None
        if isinstance(target, str) and not target.isascii():
            name = op  # fx would keep letters that Python normalizes
        node = (self._outermost if op == "get_attr" else self.graph).create_node(
            op, target, self.argument(tuple(args)), self.argument(kwargs or {}), name
        )
        metadata.set_source(node, self.source())
        if self.place.called and op.startswith("call_"):
            facts.called[node] = self.place.called
        operands = node.all_input_nodes
        if op == "placeholder" or not self.from_inputs.isdisjoint(operands):
            (self.from_sizes if target is acc_ops.size else self.from_inputs).add(node)
        elif not self.from_sizes.isdisjoint(operands):
            self.from_sizes.add(node)
        reads_values = metadata.traits(node) & (Trait.READS_VALUES | Trait.OPAQUE)
        if reads_values or any(o in facts.from_values and o in facts.value for o in operands):
            facts.from_values.add(node)
        return node

    def call(self, op: Callable[..., Any], result: Any, /, **kwargs: Any) -> fx.Node:
        node = self.add("call_function", op, kwargs=kwargs)
        with no_torch_function():
            metadata.set_result(node, result)
        return node

    def node(self, origin: Origin, *, used: bool = True) -> fx.Node:
        """The node of an origin. `used` is false if the value is only being returned."""
        if origin.graph is not self.graph:
            with self._adding_to(origin.graph):
                return self.node(origin, used=used)
        if isinstance(origin, Element):
            origin.node = origin.node or self._extract(origin)
            return origin.node
        if used and (emit := self._guards_on_use.pop(origin, None)):
            with self.within(check=None):  # it must outlive a check that is removed
                emit()
        return origin

    def element(self, whole: Origin, key: Any, value: Any) -> Element:
        with no_torch_function():
            described = metadata.describe(value)
        return Element(whole, key, described, value if described is None else None, self.graph)

    def pick(self, part: Any) -> None:
        """Give a part of a tuple its node, which does not depend on how many more there are."""
        element = self.origin_of(part)
        if isinstance(element, Element) and element.graph is self.graph and self.is_current:
            element.node = element.node or self._extract(element, used=False)

    def _extract(self, element: Element, *, used: bool = True) -> fx.Node:
        whole, key = self.node(element.whole, used=used), element.key
        is_field = isinstance(key, structure.Field)
        if metadata.is_tensor(whole):  # a tensor inside a special one, which no acc op takes
            node = self.add("call_function", subclasses.inner, (whole, key.name))
        elif not self.normalized:
            access = (getattr, (whole, key.name)) if is_field else (operator.getitem, (whole, key))
            node = self.add("call_function", *access)
            facts.pure.add(node)
        elif is_field:
            node = self.add(
                "call_function", acc_ops.attribute, (), {"input": whole, "name": key.name}
            )
        else:
            node = self.add("call_function", acc_ops.getitem, (), {"input": whole, "idx": key})
        if element.described is None:
            metadata.set_value(node, element.value)
        else:
            metadata.set_described(node, element.described)
            metadata.note_behaviour(node, aliases=True)
        if whole in facts.from_values:
            facts.from_values.add(node)
        elif not self.normalized:
            facts.from_values.discard(node)
        return node

    # Guards and Python arithmetic

    def guard(self, origin: Origin, expected: Any, what: str | None = None) -> None:
        node = self.node(origin)
        if node in self._pinned:
            return
        what = what or ("a tensor's value" if node in facts.from_values else "a size")
        kwargs = {"value": node, "expected": expected, "what": what, "at": str(self.source())}
        guard = self.add("call_function", acc_ops.guard, (), kwargs)
        if self.place.check is None or self.place.check.kind is None:
            self._pinned.add(node)
        else:
            metadata.set_check(guard, self.place.check.kind)

    def guard_length(self, node: fx.Node, length: int, what: str) -> None:
        self.guard(self.call(acc_ops.scalar, length, op="len", operands=(node,)), length, what)

    def guard_on_use(self, node: fx.Node, emit: Callable[[], None]) -> None:
        """Put off a guard that does not matter if the node's result is only returned."""
        self._guards_on_use[node] = emit

    def scalar(self, name: str, operands: tuple[Any, ...], value: Any) -> Any:
        return self.bind(value, self.call(acc_ops.scalar, value, op=name, operands=operands))

    def compare_with_kept(self, name: str, kept: Any, now: Any, value: bool) -> Any:
        """`==` or `!=` between numbers that an earlier run stored and numbers of this one."""
        if self._keys_differ:
            self.lookups.append(Lookup(kept, now, None))
            return name == "ne"
        operands = (tuple(number.value for number in kept), tuple(now))
        node = self.call(acc_ops.scalar, value, op=name, operands=operands)
        self.lookups.append(Lookup(kept, now, node))
        return self.bind(value, node)

    def _decide(self, value: bool, origin: Origin) -> Any:
        if self.place.check is not None and self.place.check.defers():
            return tracked.Bool(value, origin, self)
        self.guard(origin, value, _condition(self.node(origin)))
        return value

    # From results to the values that the model is handed

    def bind(self, value: Any, origin: Origin) -> Any:
        """Note where `value` came from, and return what the model should hold instead."""
        if isinstance(value, Tensor):
            self.bind_tensor(value, origin)
        elif isinstance(value, bool):
            return self._decide(value, origin)
        elif isinstance(value, int | float):
            return (tracked.Int if isinstance(value, int) else tracked.Float)(value, origin, self)
        elif (parts := structure.children(value)) is not None:
            return self._bind_container(value, parts, origin)
        elif isinstance(value, torch.ScriptObject):
            self._origins[id(value)] = (lambda: value, origin)
        elif value is not None and not callable(value):
            self.guard(origin, value, "the result of a call")
        return value

    def _bind_container(self, value: Any, parts: dict[Any, Any], origin: Origin) -> Any:
        bound = {k: self.bind(part, self.element(origin, k, part)) for k, part in parts.items()}
        if isinstance(value, torch.Size):
            size = tracked.Size(bound.values())
            size.origin, size.tape = origin, self
            return size
        return structure.rebuild(type(value), bound)

    def bind_tensor(self, tensor: Tensor, origin: Origin, *, made_here: bool = True) -> None:
        self._origins[id(tensor)] = (weakref.ref(tensor), origin)
        with no_torch_function():
            if memory := self.storages.of(tensor, made_here=made_here):
                memory.views[geometry(tensor)] = origin
            for name, inner in subclasses.inner_tensors(tensor).items():
                if not self.origin_of(inner):
                    part = self.element(origin, structure.Field(name), inner)
                    self.bind_tensor(inner, part, made_here=False)

    def note_tuple(self, result: tuple[Any, ...], node: fx.Node) -> None:
        """If the model returns it as it is, the graph need not take it apart."""
        parts = list(tuple.__iter__(result))  # which reads no length
        if all(isinstance(part, Tensor) for part in parts):
            self._last_tuple = (id(result), list(map(weakref.ref, parts)), node)

    def node_of_tuple(self, value: Any) -> fx.Node | None:
        if self._last_tuple is None or not isinstance(value, tuple):
            return None
        identity, parts, node = self._last_tuple
        held = [id(part()) for part in parts]
        is_same = id(value) == identity and held == list(map(id, tuple.__iter__(value)))
        return node if is_same else None

    def origin_of(self, value: Any) -> Origin | None:
        known = self._origins.get(id(value))
        return known[1] if known and known[0]() is value else None

    def constant_of(self, tensor: Tensor) -> Origin | None:
        """What stood for a tensor of the model's before any write to it."""
        known = self._adopted.get(id(tensor))
        return known[1] if known and known[0]() is tensor else None

    def is_computed(self, tensor: Tensor) -> bool:
        """Whether a tensor is an input or a result, as opposed to a constant."""
        origin = self.origin_of(tensor)
        return origin is not None and getattr(origin, "op", None) != "get_attr"

    # From the values that the model holds to arguments

    def argument(self, value: Any, *, used: bool = True) -> Any:
        cls = type(value)
        if cls in _LITERALS or cls is fx.Node:
            return value
        if isinstance(value, Tensor):
            return self.node(self.origin_of(value) or self._adopt(value), used=used)
        if isinstance(value, tracked.Number):
            return self.node(value.origin) if value.live else value.value
        if isinstance(value, np.generic):
            return value.item()
        if cls is slice:
            return slice(*map(self.argument, (value.start, value.stop, value.step)))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return tuple.__new__(cls, map(self.argument, value))
        if isinstance(value, tuple | list):
            return (list if isinstance(value, list) else tuple)(map(self.argument, value))
        if value.__class__ in (dict, fx.immutable_collections.immutable_dict):
            return {key: self.argument(item) for key, item in value.items()}
        return self._object(value)

    def _object(self, value: Any) -> fx.Node:
        """A node for an argument that fx cannot write down, such as a dataclass."""
        if origin := self.origin_of(value):
            return self.node(origin)
        nodes: list[fx.Node] = []
        template = template_of(value, self, nodes) if structure.children(value) else None
        if not nodes:
            return self.add("get_attr", self.attributes.use(value))
        return self.add("call_function", build_object, (self._constant(template), nodes))

    def _constant(self, value: Any) -> fx.Node:
        node = self.add("get_attr", self.attributes.use(value))
        if isinstance(value, Tensor):
            metadata.set_result(node, value)
        return node

    def _adopt(self, tensor: Tensor) -> Origin:
        """The origin of a tensor that no recorded call returned."""
        with no_torch_function():
            memory = self.storages.of(tensor)
            if self.attributes.path_of(tensor) is not None:
                origin: Origin = self._constant(tensor)
            elif memory and geometry(tensor) in memory.views:  # nn.Parameter(x), as_subclass
                origin = memory.views[geometry(tensor)]
            elif memory and memory.made_here and memory.views:
                raise self.refuse(
                    "this tensor is a view that was made where the tracer cannot see it",
                    "make it with a torch op, or put its module in leaf_module_list",
                )
            elif memory and memory.made_here:  # torch.Tensor([...]), from_numpy: new on each call
                literal = self._constant(tensor.detach().clone())
                facts.literal.add(literal)
                origin = self.call(acc_ops.clone, tensor, input=literal, memory_format=None)
            else:
                self.strangers.append((weakref.ref(tensor), self.source()))
                as_it_is = isinstance(tensor, nn.Parameter | OnDemand) or subclasses.is_special(
                    tensor
                )
                origin = self._constant(tensor if as_it_is else tensor.detach())
            self.bind_tensor(tensor, origin, made_here=False)
            self._adopted[id(tensor)] = self._origins[id(tensor)]
        return origin


_SYMBOLS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def _condition(node: fx.Node) -> str | None:
    """A comparison with its operands as they were when traced, for a guard's message."""
    symbol = _SYMBOLS.get(str(node.kwargs.get("op"))) if node.target is acc_ops.scalar else None
    if symbol is None:
        return None
    left, right = fx.map_arg(node.kwargs["operands"], lambda operand: facts.value.get(operand))  # type: ignore[misc]
    kind = "values" if node in facts.from_values else "sizes"
    return f"a comparison of {kind} (traced as {left!r} {symbol} {right!r})"
