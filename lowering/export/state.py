"""State made explicit: all that a call changes becomes an output, which the next call is given."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import fx

from acc.calls.patterns import ContainerPattern, Found, MismatchError, TensorPattern, ValuePattern
from acc.calls.results import Build, Given, Literal, Output
from acc.errors import GuardError, UnsupportedOpError
from acc.ir import facts, metadata, structure
from acc.ir.structure import Path
from acc.torch_private.on_demand import real
from acc.traced import TracedModule
from lowering.artifact.terminals import Terminal, arguments_of, name_of, parts_in, tensor_names
from passes.core import analysis
from passes.core.builder import ops


def unexportable(what: str, at: Any, hint: str) -> UnsupportedOpError:
    return UnsupportedOpError(f"the model cannot be exported as a library: {what}", at, hint)


class Terminals:
    """Of a graph, whose write-backs it takes out. Names may yet clash."""

    def __init__(self, module: TracedModule) -> None:
        self._module, self._convention = module, module.convention
        self.overwrites: dict[int, int] = {}  # by output: the input that the model wrote it over
        self.inputs = self._given()
        self.outputs: list[Terminal] = []
        written = self._take_out_write_backs()
        self._add_results()
        for old, new in written:
            self._add_written(old, new)
        self._add_attributes()
        self._add_containers()

    def _given(self) -> list[Terminal]:
        nodes = {facts.input_index.get(node): node for node in self._module.graph.nodes}
        names = tensor_names(arguments_of(self._convention))
        inputs = [Terminal(name, nodes[at]) for at, name in enumerate(names)]
        for state in (state for state in self._convention.state if state.before):
            try:
                state.before.match(state.slot.get(), found := Found())  # type: ignore[union-attr]
            except MismatchError:
                what = f"{state.slot.name} is no longer as it was when the model was lowered"
                raise GuardError(what, state.written_at, "reset it, or lower again") from None
            names = tensor_names(parts_in(state.before, _path_of(state.slot.name)))
            for name, tensor in zip(names, found.tensors, strict=True):
                inputs.append(Terminal(name, nodes[len(inputs)], initial=tensor))
        return inputs

    def _take_out_write_backs(self) -> list[tuple[fx.Node, fx.Node]]:
        graph, written = self._module.graph, []
        for node in list(graph.nodes):
            if analysis.is_write_back(node):
                written.append((analysis.argument(node, "input"), analysis.argument(node, "src")))
                node.replace_all_uses_with(written[-1][1])
            if analysis.is_write_back(node) or node.target is ops.guard_disjoint:
                graph.erase_node(node)
        return written

    def _node(self, output: Output) -> fx.Node:
        node = self._module.graph.output_node().args[0][output.index]  # type: ignore[index]
        if not metadata.is_tensor(node):
            what = "it gives out a Python number that it computes"
            raise unexportable(what, self._convention.defined_at, "make that a tensor")
        return node  # type: ignore[return-value]

    def _add_results(self) -> None:
        # A `ModelOutput` has each of its tensors twice, as an item and as an attribute.
        parts = parts_in(self._convention.result)
        found = (Terminal(name_of(at), self._node(x)) for at, x in parts if isinstance(x, Output))
        self.outputs += dict.fromkeys(found)

    def _add_next(self, index: int, node: fx.Node) -> None:
        self.outputs.append(Terminal(f"next_{self.inputs[index].name}", node, feeds=index))

    def _add_written(self, old: fx.Node, new: fx.Node) -> None:
        if (index := facts.input_index.get(old)) is None:
            initial, index = metadata.fetch_attribute(self._module, old.target), len(self.inputs)
            self.inputs.append(Terminal(name_of((old.target,)), old, initial=real(initial)))
        self.overwrites[len(self.outputs)] = index
        self._add_next(index, new)

    def _add_attributes(self) -> None:
        """What `forward` only writes has no bearing on its results."""
        for state in (state for state in self._convention.state if state.before):
            if others := self._follow(state.before, state.after, (state.slot.name,)):
                raise unexportable(
                    f"it changes {structure.describe_path(others[0][0])}, which is not a tensor "
                    "from one call to the next",
                    state.written_at,
                    "keep changing state in tensors that exist before the first call",
                )

    def _add_containers(self) -> None:
        parts = arguments_of(self._convention)
        containers = [(at, part) for at, part in parts if isinstance(part, ContainerPattern)]
        count, others = len(self.outputs), []
        for index, new in self._convention.updates.items():
            path, before = containers[index]
            others += self._follow(before, Build(before.cls, new), path)
        if others and len(self.outputs) > count:
            raise unexportable(
                f"it changes {structure.describe_path(others[0][0])}, so the next call would "
                "need another program",
                self._convention.defined_at,
                "keep changing state in tensors that exist before the call",
            )
        for path, after in others:  # as when a prompt fills an empty cache
            made = ((at, x) for at, x in parts_in(after, path) if isinstance(x, Output))
            self.outputs += [Terminal(name_of(at), self._node(x)) for at, x in made]

    def _follow(self, before: Any, after: Any, path: Path) -> list[tuple[Path, Any]]:
        """Add an output for each tensor that is replaced. Returns the other changes."""
        numbers = {id(each): at for at, each in enumerate(self._convention.tensor_patterns())}
        others = []
        for at, old, new in _changes(before, after, path):
            if not (isinstance(old, TensorPattern) and isinstance(new, Output)):
                others.append((at, new))
            elif (node := self._node(new)) is not self.inputs[numbers[id(old)]].node:
                self._replace(numbers[id(old)], node)
        return others

    def _replace(self, index: int, node: fx.Node) -> None:
        """If the old tensor was also written, as by `self.h += x`, the new one is the state."""
        for at, output in enumerate(self.outputs):
            if output.feeds == index:
                if output.node is not node:
                    self.outputs[at] = replace(output, node=node)
                    del self.overwrites[at]
                return
        self._add_next(index, node)


def _path_of(slot: str) -> Path:
    return (slot.removeprefix("self."),)


def _changes(before: Any, after: Any, path: Path) -> Iterator[tuple[Path, Any, Any]]:
    if isinstance(before, ContainerPattern) and isinstance(after, Build):
        for key in before.parts | after.parts:
            at = (*path, getattr(key, "name", key))
            yield from _changes(before.parts.get(key), after.parts.get(key), at)
    elif isinstance(before, ValuePattern) and isinstance(after, Literal):
        try:
            before.match(after.value, Found())
        except MismatchError:
            yield path, before, after
    elif not (isinstance(before, ContainerPattern) and isinstance(after, Given)):
        yield path, before, after
