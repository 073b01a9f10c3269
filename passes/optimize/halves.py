"""What rewrites need to know of float16 and bfloat16.

A kernel computes these in float32 and rounds its result, so a rewrite may drop a rounding between
two steps. It may not add one, nor move a value out of float16's small range.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from acc.ir.rounding import HALVES
from passes.core.analysis import argument, device_of, dtype_of, is_call
from passes.core.builder import ops
from passes.core.rewrite import require


def require_one_float(root: fx.Node, *operands: Any) -> None:
    dtypes = {dtype_of(node) for node in (root, *operands)}
    is_float = dtypes <= {*HALVES, torch.float32, torch.float64}
    require(is_float and len(dtypes) == 1, "it is not on floats of one dtype")


def _before_cast(value: Any) -> Any:
    source = argument(value, "input") if is_call(value, ops.to_dtype) else None
    return source if source and device_of(source) == device_of(value) else None


def before_rounding(value: Any) -> Any:
    """The float32 tensor that a half one was cast from, or else the value itself."""
    source = _before_cast(value)
    return source if dtype_of(value) in HALVES and dtype_of(source) == torch.float32 else value


def before_widening(value: Any) -> Any:
    """The half tensor that a float32 one was cast from, or else the value itself."""
    source = _before_cast(value)
    return source if dtype_of(value) == torch.float32 and dtype_of(source) in HALVES else value


def widened(value: Any) -> Any:
    """Inside a rule: a half tensor in float32. One that was rounded from that is not again."""
    value = before_rounding(value)
    return ops.to_dtype(input=value, dtype=torch.float32) if dtype_of(value) in HALVES else value


def cast(value: Any, dtype: torch.dtype) -> Any:
    return value if dtype_of(value) in (None, dtype) else ops.to_dtype(input=value, dtype=dtype)
