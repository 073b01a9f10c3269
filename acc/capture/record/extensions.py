"""Mappings that third parties register through `acc_normalizer`."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from acc.acc_utils import build_raw_tensor_meta
from acc.capture.options import Target
from acc.capture.record import spellings
from acc.errors import TraceError
from acc.ir import facts, metadata
from acc.ir.registry import OPS
from acc.torch_private import has_hooks

MAPPINGS: dict[Target, Mapping] = {}
_PACKAGE = re.compile(r"^<torch_package_\d+>\.")


@dataclass(frozen=True)
class Mapping:
    """`arguments` has, in torch's order, (torch's names for an argument, our name)."""

    function: Any  # that is mapped
    arguments: Sequence[tuple[Sequence[str], str]]
    op: Callable[..., Any] | None = None
    node_mapper: Callable[[fx.Node, fx.GraphModule], fx.Node | None] | None = None
    moved: Sequence[tuple[Any, ...]] = ()  # (our name, a field of `acc_out_ty`, if it is a qparam)
    needs_shapes: bool = False

    def rename(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """The call's arguments by our names, or None if it has one that the mapping would lose."""
        renamed, rest, left = matched(self.arguments, args, kwargs)
        if self.moved:
            given = [(renamed.pop(name, None), *place) for name, *place in self.moved]
            fields = {field: value for value, field, *inner in given if not any(inner)}
            qparams = {key: value for value, key, *inner in given if any(inner)}
            renamed["acc_out_ty"] = build_raw_tensor_meta(**{"qparams": qparams, **fields})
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


def matched(
    arguments: Sequence[tuple[Sequence[str], str]], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], list[Any], dict[str, Any]]:
    """A call's arguments by our names, and the positional ones and the keywords that are left."""
    rest, left, renamed = list(args), dict(kwargs), {}
    for theirs, ours in arguments:
        if "*" in theirs and rest:
            packed = len(rest) == 1 and isinstance(rest[0], tuple | list)
            renamed[ours], rest = tuple(rest[0] if packed else rest), []
        elif rest:
            renamed[ours] = rest.pop(0)
        elif given := [name for name in left if {name, spellings.ALIASES.get(name)} & {*theirs}]:
            renamed[ours] = left.pop(given[0])
    return renamed, rest, left


def packaged(target: Target) -> Target:
    """The same for a function or a class, and for its copies in any `torch.package`."""
    kind, called = target
    module = _PACKAGE.sub("", getattr(called, "__module__", None) or "")
    return kind, f"<torch_package>.{module}.{getattr(called, '__qualname__', called)}"


def find(target: Target) -> Mapping | None:
    module = getattr(target[1], "__module__", None) if target not in MAPPINGS else None
    return MAPPINGS.get(packaged(target) if module and _PACKAGE.match(module) else target)


def mapping_for(module: nn.Module) -> Mapping | None:
    """A mapper would drop the module's hooks."""
    mapping = find(("call_module", type(module)))
    return None if mapping is None or has_hooks(module) else mapping


def apply_node_mappers(module: fx.GraphModule, blocked: frozenset[Target]) -> bool:
    """Returns whether the graph changed."""
    changed = False
    for node in list(module.graph.nodes) if MAPPINGS else ():
        if not node.op.startswith("call_") or (key := key_of(node, module)) in blocked:
            continue
        is_layer = node.op == "call_module"
        mapping = mapping_for(module.get_submodule(str(node.target))) if is_layer else find(key)
        if mapping and (not mapping.needs_shapes or _has_facts(node)):
            changed |= _replace(node, mapping, module)
    return changed


def key_of(node: fx.Node, module: fx.GraphModule) -> Target:
    target: Any = node.target
    if node.op == "call_module":
        return "call_module", type(module.get_submodule(target))
    return spellings.checked((node.op, target), "the graph calls")


def _has_facts(node: fx.Node) -> bool:
    """Whether a trace, or shape propagation, has described its operands."""
    described = (facts.tensor_meta, facts.value, facts.source)
    return all(any(x in fact for fact in described) for x in node.all_input_nodes)


def _replace(node: fx.Node, mapping: Mapping, module: fx.GraphModule) -> bool:
    graph, written, users = module.graph, (node.args, node.kwargs), list(node.users)
    if mapping.arguments or mapping.op:  # a node mapper with no tuples gets the call as it is
        if (renamed := mapping.rename(node.args, node.kwargs)) is None:
            return False
        node.args, node.kwargs = (), renamed
    previous, following = node.prev, node.next
    with graph.inserting_before(node):
        if mapping.node_mapper is not None:
            replacement = mapping.node_mapper(node, module)
        else:
            replacement = graph.call_function(mapping.op, kwargs=node.kwargs)  # type: ignore[arg-type]
    is_erased = node.next.prev is not node
    did_it_itself = is_erased or (bool(users) and not node.users)
    if not did_it_itself and (replacement is None or replacement is node):
        node.args, node.kwargs = written
        return False
    if not did_it_itself and not isinstance(replacement, fx.Node):
        raise TraceError(
            f"the mapper of {metadata.target_name(node)} returned a {type(replacement).__name__}",
            facts.source.get(node),
            "return the node that replaces the call, or None to keep it",
        )
    if not is_erased:
        node.replace_all_uses_with(replacement or node)
        graph.erase_node(node)
    while (previous := previous.next) is not following:
        complete(previous, node, module)
    return True


def complete(node: fx.Node, replaced: fx.Node, module: fx.GraphModule) -> None:
    """Give a mapper's node all that a recorded one has, as far as its graph has facts."""
    node.meta = dict(node.meta)  # a mapper may have given one dict to several nodes
    if replaced in facts.source:
        metadata.set_source(node, facts.source[replaced])
    if node.op == "get_attr":
        metadata.set_result(node, metadata.fetch_attribute(module, node.target))
        return
    if callable(node.target) and node.target in OPS:
        node.kwargs = OPS[node.target].complete(dict(node.kwargs))
    # A mapper may have copied the replaced node's facts, which fit only the last of its nodes.
    excused = (Exception,) if node in facts.tensor_meta else ()
    if _has_facts(node):
        with contextlib.suppress(*excused):
            metadata.infer(node)
