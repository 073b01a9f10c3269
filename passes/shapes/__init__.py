"""Shapes without running the model: exact symbolic sizes for every node of an acc graph."""

from __future__ import annotations

from typing import Any

from torch import fx

from acc.errors import UsageError
from acc.ir.source import Source
from acc.traced import TracedModule
from passes.shapes.env import Shaped, ShapeEnv
from passes.shapes.free import infer_module
from passes.shapes.inference import shape_of
from passes.shapes.sizes import evaluate

__all__ = ["ShapeEnv", "Shaped", "evaluate", "infer_shapes", "shape_of"]


def infer_shapes(traced: fx.GraphModule, dynamic_shapes: Any = None) -> ShapeEnv:
    """Give every node of a traced module its symbolic shape, which `shape_of(node)` returns.

    `dynamic_shapes` says which input sizes are symbols, as in `torch.export`, or is True for all
    that the model does not pin. The result holds the symbols, and the conditions on them under
    which the shapes are valid.
    """
    if not isinstance(traced, TracedModule):
        raise UsageError(
            f"infer_shapes takes what acc_tracer.trace returns, not a {type(traced).__name__}",
            Source.of_caller(),
            "trace it first, or use passes.gradual for a plain fx graph",
        )
    return infer_module(traced, dynamic_shapes)[0]
