"""Giving its facts to a node that a pass made, or rewired, with plain fx calls."""

from __future__ import annotations

from torch import fx

from acc.errors import ShapeError
from acc.ir import facts, metadata
from acc.ir.registry import OPS, Trait
from passes.core import analysis, derived
from passes.core.builder import annotate
from passes.core.verifier import USED_TOO_EARLY, BrokenGraphError, complete_arguments
from passes.shapes.env import ShapeEnv
from passes.shapes.inference import infer_node
from passes.shapes.rules import RULES


def adopt_nodes(module: fx.GraphModule) -> None:
    env = derived.shape_env.get(module)
    for node in module.graph.nodes:
        if node not in facts.source:
            neighbours = map(facts.source.get, (*node.users, *node.all_input_nodes))
            if source := next(filter(None, neighbours), None):
                metadata.set_source(node, source)
        if (op := OPS.get(node.target)) and len(node.kwargs) != len(op.parameters):
            node.kwargs = dict(complete_arguments(node))
        if env is not None and node not in derived.symbolic:
            _infer(node, env)
        elif node in derived.constant and not all(map(analysis.is_constant, node.all_input_nodes)):
            analysis.mark_varying(node)


def _infer(node: fx.Node, env: ShapeEnv) -> None:
    if not all(operand in derived.symbolic for operand in node.all_input_nodes):
        raise BrokenGraphError(node, USED_TOO_EARLY)
    complete_arguments(node)
    try:
        if node.target in RULES or metadata.traits(node) & Trait.FOREIGN:
            annotate(node, env)
            return
        if node.op == "get_attr":
            owner = node.graph.owning_module
            metadata.set_result(node, metadata.fetch_attribute(owner, node.target))
        elif node.op.startswith("call_"):
            metadata.infer(node)
        infer_node(node, env)
    except ShapeError as error:
        raise BrokenGraphError(node, error.what) from None
    analysis.mark_constant(node)
