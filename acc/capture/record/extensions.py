"""Mappings that third parties register through `acc_normalizer`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from acc.capture.options import Target
from acc.errors import TraceError
from acc.ir import facts, metadata
from acc.ir.registry import OPS
from acc.torch_private import has_hooks

MAPPINGS: dict[Target, Mapping] = {}


@dataclass(frozen=True)
class Mapping:
    """`arguments` has, in torch's order, (torch's names for an argument, our name)."""

    function: Any  # that is mapped
    arguments: Sequence[tuple[Sequence[str], str]]
    op: Callable[..., Any] | None = None
    node_mapper: Callable[[fx.Node, fx.GraphModule], fx.Node | None] | None = None

    def rename(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """The call's arguments by our names, or None if it has one that the mapping would lose."""
        rest, left, renamed = list(args), dict(kwargs), {}
        for theirs, ours in self.arguments:
            if "*" in theirs and rest:
                packed = len(rest) == 1 and isinstance(rest[0], tuple | list)
                renamed[ours], rest = tuple(rest[0] if packed else rest), []
            elif rest:
                renamed[ours] = rest.pop(0)
            elif given := [name for name in theirs if name in left]:
                renamed[ours] = left.pop(given[0])
        lost = [
            value for name, value in left.items() if not (value is False and self._is_off(name))
        ]
        return renamed if all(value is None for value in (*rest, *lost)) else None

    def _is_off(self, option: str) -> bool:
        """torch's Python functions pass on every option, such as `inplace=False`."""
        if not inspect.isfunction(self.function):
            return False
        parameter = inspect.signature(self.function).parameters.get(option)
        return parameter is None or not parameter.default

    def apply(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Trace the mapped op. A node mapper's turn comes once the graph is whole."""
        renamed = self.rename(args, kwargs)
        return NotImplemented if self.op is None or renamed is None else self.op(**renamed)


def mapping_for(module: nn.Module) -> Mapping | None:
    """A mapper would drop the module's hooks."""
    mapping = MAPPINGS.get(("call_module", type(module)))
    return None if mapping is None or has_hooks(module) else mapping


def apply_node_mappers(module: fx.GraphModule, blocked: frozenset[Target]) -> bool:
    """Returns whether the graph changed."""
    changed = False
    for node in list(module.graph.nodes) if MAPPINGS else ():
        target: Any = node.target
        key = (node.op, type(module.get_submodule(target)) if node.op == "call_module" else target)
        mapping = MAPPINGS.get(key) if node.op.startswith("call_") and key not in blocked else None
        if mapping and (node.op != "call_module" or mapping_for(module.get_submodule(target))):
            changed |= _replace(node, mapping, module)
    return changed


def _replace(node: fx.Node, mapping: Mapping, module: fx.GraphModule) -> bool:
    if (renamed := mapping.rename(node.args, node.kwargs)) is None:
        return False
    graph, previous, written = module.graph, node.prev, (node.args, node.kwargs)
    node.args, node.kwargs = (), renamed
    with graph.inserting_before(node):
        if mapping.node_mapper is not None:
            replacement = mapping.node_mapper(node, module)
        else:
            replacement = graph.call_function(mapping.op, kwargs=renamed)  # type: ignore[arg-type]
    if replacement is None or replacement is node:
        node.args, node.kwargs = written
        return False
    if not isinstance(replacement, fx.Node):
        raise TraceError(
            f"the mapper of {metadata.target_name(node)} returned a {type(replacement).__name__}",
            facts.source[node],
            "return the node that replaces the call, or None to keep it",
        )
    while (previous := previous.next) is not node:
        _complete(previous, node, module)
    node.replace_all_uses_with(replacement)
    graph.erase_node(node)
    return True


def _complete(node: fx.Node, replaced: fx.Node, module: fx.GraphModule) -> None:
    """Give a mapper's node all that a recorded one has."""
    metadata.set_source(node, facts.source[replaced])
    if node.op == "get_attr":
        metadata.set_result(node, metadata.fetch_attribute(module, node.target))
        return
    if callable(node.target) and node.target in OPS:
        node.kwargs = OPS[node.target].complete(dict(node.kwargs))
    if node not in facts.tensor_meta:
        metadata.infer(node)
