"""Which pure ops can fail on values that their operands' shapes allow."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from acc.ir import facts
from acc.ir.registry import OPS, Trait

_BY_INDEX = frozenset(
    "index_select index_copy index_add gather scatter scatter_reduce masked_scatter one_hot "
    "embedding narrow_embedding embedding_bag embedding_bag_byte_rowwise_offsets "
    "embedding_bag_4bit_rowwise_offsets grouped_mm narrow_grouped_mm index_accumulate "
    "nms_mask".split()
)
_DIVISIONS = ("floor_div", "trunc_div", "remainder", "fmod")


def can_fault(node: fx.Node) -> bool:
    """Such an op runs on exactly the calls on which the model would run it, read or not."""
    op = OPS.get(node.target) if callable(node.target) else None
    if op is None:
        return False
    if op.traits & Trait.FOREIGN:  # any integers may be indices
        dtypes = filter(None, map(_dtype, node.all_input_nodes))
        return any(not dtype.is_floating_point and dtype != torch.bool for dtype in dtypes)
    if op.name in ("getitem", "setitem"):
        indices: list[fx.Node] = []
        fx.map_arg(node.kwargs["idx"], indices.append)
        # A mask is never out of range, but may select another number of places than are given.
        counts = op.name == "setitem" and len(getattr(_meta(node.kwargs["value"]), "shape", ()))
        safe = (None,) if counts else (None, torch.bool, torch.uint8)
        return any(_dtype(index) not in safe for index in indices)
    if op.name in _DIVISIONS:
        by_number = isinstance(divisor := node.kwargs["other"], int | float) and divisor != 0
        return not (by_number or getattr(_dtype(node), "is_floating_point", False))
    if op.name == "histc":  # a range that comes from the values must be finite
        return bool(node.kwargs["min"] == node.kwargs["max"])
    if op.name == "repeat_interleave":
        return _dtype(node.kwargs["repeats"]) is not None
    return op.name in _BY_INDEX


def _meta(value: Any) -> Any:
    return facts.tensor_meta.get(value) if isinstance(value, fx.Node) else None


def _dtype(value: Any) -> torch.dtype | None:
    return getattr(_meta(value), "dtype", None)
