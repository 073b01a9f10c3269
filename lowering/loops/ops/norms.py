"""Normalization layers. Each is one loop nest, with its statistics outside the inner loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from acc import acc_ops as ops
from lowering.kit.checks import is_number
from lowering.loops import views
from lowering.loops.arrays import Array, Computed, Index
from lowering.loops.expr import Expr, apply
from lowering.loops.loop_builder import LoopBuilder, are_weights
from lowering.loops.ops.reductions import Fibre
from lowering.loops.ops.table import element, lowers, result, widened
from passes.shapes import shape_of, sizes

_HAS_EPS = [is_number("eps")]


def _normalized(
    b: LoopBuilder,
    input: Array,
    dims: Sequence[int],
    eps: float,
    weight: Any,
    bias: Any,
    *,
    centred: bool = True,
) -> Array:
    """The weight and the bias broadcast against the input."""
    shape, dtype = input.shape, widened(input.dtype)
    b.expect_elements(*(shape[dim] for dim in dims))

    def normal(index: Index) -> Expr:
        fibre, x = Fibre(input, dims, index, dtype), input[index].to(dtype)
        if centred:
            x = x - (mean := fibre.centre())
            spread = fibre.squared_deviations(mean) / fibre.count
        else:
            spread = fibre.mean(lambda each: each * each)
        x = x * (1 / apply("sqrt", spread + eps))
        x = x if weight is None else x * element(weight, index, shape, dtype)
        return (x if bias is None else x + element(bias, index, shape, dtype)).to(input.dtype)

    return Computed(shape, input.dtype, normal, is_stored=True)


def _per_channel(input: Array, *vectors: Array | None, groups: Any = None) -> list[Any]:
    channels = (
        (input.shape[1],) if groups is None else (groups, sizes.floor_div(input.shape[1], groups))
    )
    return [v and views.reshaped(v, (*channels, *[1] * (input.rank - 2))) for v in vectors]


@lowers(ops.layer_norm, requires=_HAS_EPS)
def _layer_norm(
    b: LoopBuilder, *, input: Array, normalized_shape: Any, weight: Any, bias: Any, eps: float
) -> Array:
    return _normalized(b, input, range(input.rank)[-len(normalized_shape) :], eps, weight, bias)


@lowers(ops.rms_norm, requires=_HAS_EPS)
def _rms_norm(
    b: LoopBuilder, *, input: Array, normalized_shape: Any, weight: Any, eps: float | None
) -> Array:
    eps = torch.finfo(widened(input.dtype)).eps if eps is None else eps
    dims = range(input.rank)[-len(normalized_shape) :]
    return _normalized(b, input, dims, eps, weight, None, centred=False)


@lowers(ops.instance_norm, requires=_HAS_EPS)
def _instance_norm(b: LoopBuilder, *, input: Array, weight: Any, bias: Any, eps: float) -> Array:
    return _normalized(b, input, range(2, input.rank), eps, *_per_channel(input, weight, bias))


@lowers(ops.group_norm, requires=[*_HAS_EPS, is_number("num_groups")])
def _group_norm(
    b: LoopBuilder, *, input: Array, num_groups: int, weight: Any, bias: Any, eps: float
) -> Array:
    grouped = views.reshaped(
        input, views.put(input.shape, 1, num_groups, sizes.floor_div(input.shape[1], num_groups))
    )
    affine = _per_channel(input, weight, bias, groups=num_groups)
    return views.reshaped(
        _normalized(b, grouped, range(2, grouped.rank), eps, *affine), input.shape
    )


def _scale_and_shift(mean: Tensor, variance: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    scale = (variance.float() + eps).rsqrt() * (1 if weight is None else weight)
    return torch.stack([scale, (0 if bias is None else bias) - mean * scale]).float()


def _has_channels(node: fx.Node) -> str | None:
    return None if len(shape_of(node)) > 1 else "its input has no channels"


@lowers(ops.batch_norm, requires=[*_HAS_EPS, _has_channels])
def _batch_norm(
    b: LoopBuilder, *, input: Array, running_mean: Any, running_var: Any, eps: float, **affine: Any
) -> Array:
    given = running_mean, running_var, affine["weight"], affine["bias"]
    if running_mean is None:
        return _normalized(
            b, input, [0, *range(2, input.rank)], eps, *_per_channel(input, *given[2:])
        )
    dtype = widened(input.dtype)
    if are_weights(*given):
        both = b.derived((2, *running_mean.shape), torch.float32, _scale_and_shift, *given, eps)
        return result(
            b, lambda i: input[i].to(dtype) * both[0, i[1]].to(dtype) + both[1, i[1]].to(dtype)
        )

    def normal(index: Index) -> Expr:
        mean, variance, weight, bias = (v and v[index[1:2]].to(dtype) for v in given)
        x = (input[index].to(dtype) - mean) / apply("sqrt", variance + eps)
        return x * (weight or 1) + (bias or 0)

    return result(b, normal)
