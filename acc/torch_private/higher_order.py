"""torch's ops that take functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

HigherOrderOperator = torch._ops.HigherOrderOperator
# Others may write to their operands, as a user's Triton kernel does, with no schema that says so.
PURE = frozenset("map_impl scan associative_scan flex_attention out_dtype switch".split())


def call_inside(op: Any, args: Any) -> Callable[[], Any] | None:
    """For an op that only marks a region for a compiler, the call that it wraps."""
    match op.name(), args:
        case "invoke_subgraph", (function, _, *operands):
            return functools.partial(function, *operands)
        case "hints_wrapper", (function, operands, keywords, *_):
            return functools.partial(function, *operands, **keywords)
        case "strict_mode", (function, operands):
            return functools.partial(function, *operands)
    return None
