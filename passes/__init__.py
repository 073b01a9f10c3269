"""Shape inference and optimization of acc graphs."""

from passes.core.manager import Pass, PassManager, fixed_point
from passes.core.rewrite import require, rewrite_pass, rule
from passes.core.text import format_graph
from passes.pipeline import default_pipeline
from passes.shape_prop import NodeInfo, shape_prop_pass

__all__ = [
    "NodeInfo",
    "Pass",
    "PassManager",
    "default_pipeline",
    "fixed_point",
    "format_graph",
    "require",
    "rewrite_pass",
    "rule",
    "shape_prop_pass",
]
