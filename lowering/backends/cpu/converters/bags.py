"""Converters for embedding bags."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from acc import acc_ops as ops
from lowering import argument_in, rank_in
from lowering.backends.cpu.converters.cpu_builder import CpuBuilder, backend
from lowering.kit.checks import is_number
from lowering.loops import views
from lowering.loops.arrays import Array
from lowering.loops.ops import labelled
from lowering.loops.ops.indexing import bag_bounds, positions
from lowering.loops.ops.table import is_never_empty
from passes.shapes import shape_of, sizes

# As bags.c numbers them.
_KINDS = (torch.float32, torch.bfloat16, torch.float16, "byte", "4bit")


def _has_bags(node: fx.Node) -> str | None:
    return "it has no bags" if 0 in shape_of(node) else None


@backend.converter(
    ops.embedding_bag,
    requires=[
        is_never_empty("weight"),
        rank_in("weight", 2),
        argument_in("max_norm", None),
        is_number("padding_idx"),
        _has_bags,
    ],
)
@labelled
def _bags(
    b: CpuBuilder,
    *,
    input: Array,
    weight: Array,
    offsets: Array | None,
    mode: str,
    per_sample_weights: Array | None,
    padding_idx: int | None,
    include_last_offset: bool,
    **_: Any,
) -> Array:
    bags, count = b.result.shape[0], sizes.product(input.shape)
    bounds = bag_bounds(b, input, offsets)
    if offsets and include_last_offset and (mode != "sum" or padding_idx is not None):
        # Eager's kernels for these count the indices after it too, each in a way of its own.
        b.check(
            (), lambda _: bounds[(bags,)] < count, "the last offset is not the number of indices"
        )
    skipped = -1 if padding_idx is None else padding_idx + weight.shape[0] * (padding_idx < 0)
    joined = _joined(b, weight, weight.dtype, input, bounds, per_sample_weights, mode, skipped)
    return views.cast(joined, weight.dtype)


def _joined(
    b: CpuBuilder,
    table: Array,
    kind: Any,
    indices: Array,
    bounds: Array,
    factors: Array | None,
    mode: str = "sum",
    skipped: int = -1,
) -> Array:
    (bags, features), flat = b.result.shape, (sizes.product(indices.shape),)
    job = {
        "table": table,
        "indices": views.reshaped(positions(b, indices, table.shape[0]), flat),
        "bounds": bounds,
        "factors": factors and views.cast(views.reshaped(factors, flat), torch.float32),
        **{"kind": _KINDS.index(kind), "bags": bags, "features": features, "skipped": skipped},
        **{"is_mean": mode == "mean", "is_max": mode == "max"},
    }
    return b.launch("bags", job, output=b.result.shape)[0]


def _sums_every_row(node: fx.Node) -> str | None:
    return "its table is pruned" if node.kwargs["pruned_weights"] else None


@backend.converter(
    ops.embedding_bag_byte_rowwise_offsets,
    ops.embedding_bag_4bit_rowwise_offsets,
    requires=[is_never_empty("weight"), rank_in("weight", 2), _sums_every_row, _has_bags],
)
@labelled
def _rowwise_bags(
    b: CpuBuilder,
    *,
    weight: Array,
    indices: Array,
    offsets: Array | None,
    per_sample_weights: Array | None,
    **_: Any,
) -> Array:
    """Eager sums, whatever the mode is."""
    kind = "byte" if b.node.target is ops.embedding_bag_byte_rowwise_offsets else "4bit"
    bounds, count = bag_bounds(b, indices, offsets), sizes.product(indices.shape)
    last = (b.result.shape[0],)
    b.check((), lambda _: bounds[last] < count, "the last offset is not the number of indices")
    return _joined(b, weight, kind, indices, bounds, per_sample_weights)
