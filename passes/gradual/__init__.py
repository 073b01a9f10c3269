"""Gradual shape types: check what is annotated, infer what follows, and leave the rest `Dyn`."""

from torch.fx.tensor_type import Dyn, TensorType, is_consistent

from passes.gradual.checker import GraphTypeChecker
from passes.gradual.env import Equality
from passes.gradual.refine import Refine, infer_symbolic_types
from passes.gradual.tracer import RewritingTracer

__all__ = [
    "Dyn",
    "Equality",
    "GraphTypeChecker",
    "Refine",
    "RewritingTracer",
    "TensorType",
    "infer_symbolic_types",
    "is_consistent",
]
