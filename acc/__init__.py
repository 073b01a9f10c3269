"""Capture PyTorch models as graphs of canonical, all-keyword ops."""

from acc import (
    acc_normalizer,
    acc_op_properties,
    acc_ops,
    acc_shape_prop,
    acc_tracer,
    acc_utils,
    errors,
)

__all__ = [
    "acc_normalizer",
    "acc_op_properties",
    "acc_ops",
    "acc_shape_prop",
    "acc_tracer",
    "acc_utils",
    "errors",
]
__version__ = "0.2.0"
