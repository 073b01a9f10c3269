"""Normalization layers. None of these ops updates running statistics."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acc.acc_ops._arguments import Ints, axis
from acc.ir.registry import acc_op, maps
from acc.ir.rounding import HALVES


@acc_op()
def batch_norm(
    *,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """By the running statistics, or by the batch's own if there are none."""
    training = running_mean is None
    return F.batch_norm(input, running_mean, running_var, weight, bias, training, 0.0, eps)


@maps("F.batch_norm")
def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not training == (running_mean is None) == (running_var is None):
        return NotImplemented
    statistics = {"running_mean": running_mean, "running_var": running_var}
    return batch_norm(input=input, **statistics, weight=weight, bias=bias, eps=eps)


@acc_op()
def instance_norm(
    *, input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    return F.instance_norm(input, weight=weight, bias=bias, eps=eps)


@maps("F.instance_norm")
def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats:
        return _batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None or running_var is not None:
        return NotImplemented
    return instance_norm(input=input, weight=weight, bias=bias, eps=eps)


@acc_op("layer_norm")
def layer_norm(
    *,
    input: Tensor,
    normalized_shape: Ints,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return F.layer_norm(input, normalized_shape, weight, bias, eps)


@acc_op("rms_norm")
def rms_norm(
    *, input: Tensor, normalized_shape: Ints, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    return F.rms_norm(input, list(normalized_shape), weight, eps)


@acc_op("group_norm")
def group_norm(
    *,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return F.group_norm(input, num_groups, weight, bias, eps)


@maps("F.normalize")
def _normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    return input / input.norm(p, dim, keepdim=True).clamp(min=eps)


@maps("torch._weight_norm")
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Any:
    if v.dim() < 2 or (v.dtype in HALVES and dim not in (0, v.dim() - 1)):
        return NotImplemented
    if v.dtype in HALVES:  # along those two dims, eager rounds only the result
        return _weight_norm(v.float(), g.float(), dim).to(v.dtype)
    others = tuple(d for d in range(v.dim()) if dim == -1 or d != axis(dim, v.dim()))
    return v * (g / torch.linalg.vector_norm(v, 2, others, keepdim=True))
