"""Distances and similarities between vectors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from acc.ir.registry import acc_op, maps


@acc_op()
def cdist(*, input: Tensor, other: Tensor, p: float, compute_mode: str) -> Tensor:
    distances: Tensor = torch.cdist(input, other, p, compute_mode)
    return distances


@maps("torch.cdist")
def _cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: Any = "use_mm_for_euclid_dist_if_necessary",
) -> Any:
    if not isinstance(compute_mode, str):  # aten numbers them
        return NotImplemented
    return cdist(input=x1, other=x2, p=p, compute_mode=compute_mode)


def _are_plain(x1: Tensor, x2: Tensor) -> bool:
    """Whether torch computes with them as they are, and has no dtype to choose."""
    is_float = x1.dtype == x2.dtype and x1.is_floating_point()
    return is_float and not torch.is_autocast_enabled(x1.device.type)


@maps("cosine_similarity")
def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    """Each is normalized before it is broadcast, which all pairs of two sets do only once."""
    rank = max(x1.dim(), x2.dim())
    if not _are_plain(x1, x2) or not -rank <= dim < rank or eps < 0:
        return NotImplemented
    dim = dim % rank - rank
    if min(x1.dim(), x2.dim()) < -dim or x1.shape[dim] != x2.shape[dim]:
        x1, x2 = x1.expand_as(both := x1 * x2), x2.expand_as(both)
    a, b = (x / torch.linalg.vector_norm(x, 2, dim, True).clamp_min(eps) for x in (x1, x2))
    return (a * b).sum(dim)


@maps("pairwise_distance")
def _pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Any:
    if not _are_plain(x1, x2):
        return NotImplemented
    return torch.linalg.vector_norm(x1 - x2 + eps, p, -1, keepdim)
