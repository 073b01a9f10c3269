"""Shapes without running the model: exact symbolic sizes for every node of an acc graph."""

from __future__ import annotations

from typing import Any

from torch import fx

from acc.errors import UsageError
from acc.ir.source import Source
from acc.traced import TracedModule
from passes.shapes.dynamic import input_nodes, input_shapes
from passes.shapes.env import Shaped, ShapeEnv
from passes.shapes.inference import infer_graph, shape_of
from passes.shapes.sizes import evaluate

__all__ = ["ShapeEnv", "Shaped", "evaluate", "infer_shapes", "shape_of"]


def infer_shapes(traced: fx.GraphModule, dynamic_shapes: Any = None) -> ShapeEnv:
    """Give every node of a traced module its symbolic shape, which `shape_of(node)` returns.

    `dynamic_shapes` says which input sizes are symbols, as in `torch.export`. The result holds
    the symbols, and the conditions on them under which the shapes are valid.
    """
    if not isinstance(traced, TracedModule):
        raise UsageError(
            f"infer_shapes takes what acc_tracer.trace returns, not a {type(traced).__name__}",
            Source.of_caller(),
            "trace it first, or use passes.gradual for a plain fx graph",
        )
    env = ShapeEnv()
    shapes = input_shapes(traced, dynamic_shapes, env)
    infer_graph(traced.graph, env, input_nodes(traced.graph, shapes))
    return env
