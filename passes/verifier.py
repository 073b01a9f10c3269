"""What must hold of a graph between passes."""

from __future__ import annotations

from typing import Any

from torch import fx

from acc import metadata
from acc.errors import ShapeError
from acc.registry import OPS
from passes import analysis
from passes.builder import annotate
from passes.shapes import sizes
from passes.shapes.env import ShapeEnv
from passes.shapes.inference import infer_node, symbolic
from passes.shapes.rules import RULES


class BrokenGraphError(Exception):
    def __init__(self, node: fx.Node, rule: str) -> None:
        super().__init__(f"{rule}: {node.format_node()}")
        self.source = node.meta.get("source")


class Verifier:
    """Checks the nodes that have changed since it last looked.

    A node that a pass added with plain fx calls gets its metadata here.
    """

    def __init__(self) -> None:
        self._checked: dict[fx.Node, tuple[Any, Any]] = {}

    def check(self, module: fx.GraphModule) -> None:
        env = module.meta.get("shape_env")
        defined: set[fx.Node] = set()
        for node in module.graph.nodes:
            if not defined.issuperset(operands := node.all_input_nodes):
                raise BrokenGraphError(node, "an operand is used before it is defined")
            defined.add(node)
            target, kwargs = self._checked.get(node, (None, None))
            if target is not node.target or kwargs is not node.kwargs:
                self._check_node(node, env, is_new="symbolic" not in node.meta)
                self._checked[node] = (node.target, node.kwargs)
            if node.meta.get("constant") and not all(map(analysis.is_constant, operands)):
                node.meta["constant"] = False  # a pass gave it an operand that changes

    def _check_node(self, node: fx.Node, env: ShapeEnv | None, *, is_new: bool) -> None:
        if "source" not in node.meta:
            neighbours = (n.meta.get("source") for n in (*node.users, *node.all_input_nodes))
            if source := next(filter(None, neighbours), None):
                metadata.set_source(node, source)
        op = OPS.get(node.target) if callable(node.target) else None
        if op is not None:
            if node.args:
                raise BrokenGraphError(node, "acc ops take keyword arguments only")
            try:
                if (complete := op.complete(dict(node.kwargs))).keys() != node.kwargs.keys():
                    node.kwargs = complete
            except TypeError as error:
                raise BrokenGraphError(node, str(error)) from None
        if env is not None:
            try:
                _complete(node, env) if is_new else _check_shape(node, env)
            except ShapeError as error:
                raise BrokenGraphError(node, error.what) from None


def _complete(node: fx.Node, env: ShapeEnv) -> None:
    if node.target in RULES:
        annotate(node, env)
        return
    if node.op == "get_attr":
        metadata.set_result(node, metadata.fetch_attribute(node.graph.owning_module, node.target))
    elif node.op.startswith("call_"):
        metadata.infer(node)
    infer_node(node, env)
    analysis.mark_constant(node)


def _check_shape(node: fx.Node, env: ShapeEnv) -> None:
    recorded = symbolic(node)
    before = analysis.tensors_of(recorded)
    if node.target not in RULES or "input_index" in node.meta or not before:
        return
    operands = (
        t for operand in node.all_input_nodes for t in analysis.tensors_of(symbolic(operand))
    )
    if env.depends_on_data(*(size for t in (*before, *operands) for size in t.shape)):
        return
    infer_node(node, env)
    after = analysis.tensors_of(symbolic(node))
    node.meta["symbolic"] = recorded
    for old, new in zip(before, after, strict=False):
        agree = (
            sizes.same(a, b) or env.sample(a) == env.sample(b)
            for a, b in zip(old.shape, new.shape, strict=True)
        )
        if old.rank != new.rank or not all(agree):
            raise BrokenGraphError(
                node, f"its shape was {list(old.shape)} and is now {list(new.shape)}"
            )
