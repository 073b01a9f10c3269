"""Building, running and tracing models on meta tensors, which have shapes but no storage."""

from acc.meta import patched_function
from acc.meta.mode import MetaTensorMode
from acc.meta.tracing import symbolic_trace
from acc.shape_impls import register_shape_impl

__all__ = ["MetaTensorMode", "patched_function", "register_shape_impl", "symbolic_trace"]
