"""Products with a weight that is picked for each row, as one product for each weight.

    x[i] @ weights[ids[i]]  ->  grouped_mm(x[order], weights, ends)[inverse of order]

where `order` sorts the rows by their ids. No weight is then copied, and each is read once at most.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from passes.core import analysis
from passes.core.builder import ops
from passes.core.rewrite import require, rewrite_pass, rule
from passes.shapes import shape_of, sizes


def _sorting(keys: Any) -> Any:
    return ops.getitem(input=ops.sort(input=keys, stable=True), idx=1)


def _grouped(rows: Any, weights: Any, ids: Any) -> Any:
    """`rows` is [row][k], and `weights` is [expert][k][column]."""
    require(analysis.dtype_of(rows).is_floating_point, "it multiplies integers")
    require(sizes.same(shape_of(rows)[0], shape_of(ids)[0]), "its rows broadcast")
    where = {"dtype": torch.int64, "device": analysis.device_of(rows)}
    experts = ops.arange(start=0, end=shape_of(weights)[0], step=1, **where)
    ids = ops.getitem(input=experts, idx=ids)  # which wraps them, and checks their range
    is_up_to = ops.le(input=ids, other=ops.unsqueeze(input=experts, dim=1))
    ends, order = ops.sum(input=is_up_to, dim=1, dtype=torch.int32), _sorting(ids)
    sorted_rows = ops.index_select(input=rows, dim=0, index=order)
    products = ops.grouped_mm(input=sorted_rows, weight=weights, offs=ends)
    return ops.index_select(input=products, dim=0, index=_sorting(order))


def _are_picked(weights: Any, ids: Any, vectors: Any, dim: int) -> bool:
    """Whether `vectors` has one for each id, and size 1 along `dim`."""
    if analysis.dtype_of(ids) not in (torch.int64, torch.int32) or analysis.is_constant(ids):
        return False
    ranks = [len(shape_of(x)) for x in (weights, ids, vectors)]
    return analysis.is_constant(weights) and ranks == [3, 1, 3] and shape_of(vectors)[dim] == 1


@rule(lambda x, weights, ids: ops.matmul(input=x, other=ops.getitem(input=weights, idx=ids)))
def rows_by_experts(root: fx.Node, x: Any, weights: Any, ids: Any) -> Any:
    if not _are_picked(weights, ids, x, 1):
        return None
    return ops.unsqueeze(input=_grouped(ops.squeeze(input=x, dim=1), weights, ids), dim=1)


@rule(lambda x, weights, ids: ops.matmul(input=ops.getitem(input=weights, idx=ids), other=x))
def experts_by_columns(root: fx.Node, x: Any, weights: Any, ids: Any) -> Any:
    if not _are_picked(weights, ids, x, 2):
        return None
    transposed = ops.permute(input=weights, permutation=(0, 2, 1))
    return ops.unsqueeze(input=_grouped(ops.squeeze(input=x, dim=2), transposed, ids), dim=2)


group_experts = rewrite_pass("group_experts", [rows_by_experts, experts_by_columns])
