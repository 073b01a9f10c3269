"""Shape inference and optimization of acc graphs."""

from passes.manager import Pass, PassManager, fixed_point
from passes.pipeline import default_pipeline
from passes.rewrite import require, rewrite_pass, rule
from passes.text import format_graph

__all__ = [
    "Pass",
    "PassManager",
    "default_pipeline",
    "fixed_point",
    "format_graph",
    "require",
    "rewrite_pass",
    "rule",
]
