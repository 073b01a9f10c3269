"""Passes that only take away: checks, dead code, and work done twice."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import fx

from acc.capture.python import checks
from acc.ir import facts, metadata
from acc.ir.registry import Trait
from acc.ir.source import Source
from passes.core import analysis, derived
from passes.core.manager import Pass


def note_removed_checks(module: fx.GraphModule, sources: Iterable[Source]) -> None:
    derived.removed_checks[module] = (*derived.removed_checks.get(module, ()), *sources)


def _remove_exceptions(module: fx.GraphModule) -> bool:
    had_checks = any(node in facts.check for node in module.graph.nodes)
    dropped = checks.remove_checks(module, ("assert", "raise"))
    note_removed_checks(module, dropped)
    return had_checks


def _merge_common_subexpressions(module: fx.GraphModule) -> bool:
    seen: dict[Any, fx.Node] = {}
    changed = False
    for node in list(module.graph.nodes):
        if node.op != "call_function" or analysis.is_ordered(node) or node in facts.input_index:
            continue
        first = seen.setdefault((node.target, _key(node.args), _key(node.kwargs)), node)
        is_view = metadata.traits(node) & Trait.VIEW or analysis.is_element(node)
        # Two results that the caller gets must not become one piece of memory.
        if first is not node and (
            node not in facts.tensor_meta or is_view or not analysis.escapes(node)
        ):
            node.replace_all_uses_with(first)
            module.graph.erase_node(node)
            changed = True
    return changed


def _key(value: Any) -> Any:
    """Unlike Python's equality, it tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(value, dict):
        return tuple((name, _key(item)) for name, item in value.items())
    if isinstance(value, slice):
        return "slice", _key((value.start, value.stop, value.step))
    if isinstance(value, tuple | list):
        return isinstance(value, list), tuple(map(_key, value))
    return value if isinstance(value, fx.Node) else repr(value)


remove_exceptions = Pass("remove_exceptions", _remove_exceptions)
remove_dead_code = Pass("remove_dead_code", lambda module: metadata.remove_dead_nodes(module.graph))
merge_common_subexpressions = Pass(
    "merge_common_subexpressions", _merge_common_subexpressions, needs=("functionalize",)
)
