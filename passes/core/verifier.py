"""What must hold of a graph between passes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import fx

from acc.errors import ShapeError
from acc.ir import facts
from acc.ir.registry import OPS
from passes.core import analysis, derived
from passes.shapes import sizes
from passes.shapes.env import ShapeEnv
from passes.shapes.inference import result_of, symbolic
from passes.shapes.rules import RULES

USED_TOO_EARLY = "an operand is used before it is defined"


class BrokenGraphError(Exception):
    def __init__(self, node: fx.Node, rule: str) -> None:
        super().__init__(f"{rule}: {node.format_node()}")
        self.source = facts.source.get(node)


class Verifier:
    """Checks the nodes that have changed since it last looked, and changes nothing."""

    def __init__(self) -> None:
        self._checked: dict[fx.Node, tuple[Any, Any]] = {}

    def check(self, module: fx.GraphModule) -> None:
        env = derived.shape_env.get(module)
        env = env and env.scratch()
        defined: set[fx.Node] = set()
        for node in module.graph.nodes:
            if not defined.issuperset(operands := node.all_input_nodes):
                raise BrokenGraphError(node, USED_TOO_EARLY)
            defined.add(node)
            if node in derived.constant and not all(map(analysis.is_constant, operands)):
                raise BrokenGraphError(node, "a constant has an operand that changes")
            target, kwargs = self._checked.get(node, (None, None))
            if target is not node.target or kwargs is not node.kwargs:
                if complete_arguments(node).keys() != node.kwargs.keys():
                    raise BrokenGraphError(node, "an argument is left to its default")
                if env is not None:
                    _check_shape(node, env)
                self._checked[node] = (node.target, node.kwargs)


def complete_arguments(node: fx.Node) -> Mapping[str, Any]:
    """The keywords that a node should have: for an acc op, all of them."""
    if not callable(node.target) or node.target not in OPS:
        return node.kwargs
    if node.args:
        raise BrokenGraphError(node, "acc ops take keyword arguments only")
    try:
        return OPS[node.target].complete(dict(node.kwargs))
    except TypeError as error:
        raise BrokenGraphError(node, str(error)) from None


def _check_shape(node: fx.Node, env: ShapeEnv) -> None:
    before = analysis.tensors_of(symbolic(node))
    if node.target not in RULES or node in facts.input_index or not before:
        return
    operands = (
        t for operand in node.all_input_nodes for t in analysis.tensors_of(symbolic(operand))
    )
    if env.depends_on_data(*(size for t in (*before, *operands) for size in t.shape)):
        return
    try:
        after = analysis.tensors_of(result_of(node, env))
    except ShapeError as error:
        raise BrokenGraphError(node, error.what) from None
    for old, new in zip(before, after, strict=False):
        agree = (
            sizes.same(a, b) or env.sample(a) == env.sample(b)
            for a, b in zip(old.shape, new.shape, strict=True)
        )
        if old.rank != new.rank or not all(agree):
            raise BrokenGraphError(
                node, f"its shape was {list(old.shape)} and is now {list(new.shape)}"
            )
