"""Folding a per-channel scale and shift into the layer before it.

    (W x + b) * s + t  =  (s W) x + (s b + t)

Batch norm is the case s = weight / sqrt(var + eps), t = bias - mean * s. The new weights are
nodes like any other, so no rewrite looks at a weight's value, and a layer's other users keep
the old ones. Half weights are folded in float32, and rounded once. Batch norm brings a layer's
outputs near 1; no other scale is folded into float16, where the weights could vanish.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from acc.ir import facts, metadata
from passes.core import analysis
from passes.core.analysis import dtype_of, is_call, is_constant, same_shape
from passes.core.builder import ops
from passes.core.rewrite import require, require_wide_float, rewrite_pass, rule
from passes.optimize import move_views
from passes.optimize.halves import cast, require_one_float, widened
from passes.optimize.simplify import VIEW_RULES
from passes.shapes.inference import shape_of, symbolic

_TRANSPOSED = (ops.conv_transpose1d, ops.conv_transpose2d, ops.conv_transpose3d)
_LAYERS = (ops.linear, ops.conv1d, ops.conv2d, ops.conv3d, *_TRANSPOSED)


def _channel_dim(layer: Any, root: fx.Node) -> int:
    """The dim of a foldable layer's output channels, counted from the end."""
    require(len(layer.users) == 1, f"the output of {layer.name} has another user")
    require(
        is_constant(layer.kwargs["weight"]) and is_constant(layer.kwargs["bias"]),
        "the weights change",
    )
    require_one_float(root, layer, layer.kwargs["weight"])
    require(analysis.is_dense(layer.kwargs["weight"]), "the weight is sparse")
    weight_rank = symbolic(layer.kwargs["weight"]).rank
    bias = layer.kwargs["bias"]
    plain_bias = bias is None or shape_of(bias) == (shape_of(layer)[1 - weight_rank],)
    require(weight_rank > 1 and plain_bias, "the layer has no channel dim of its own")
    return int(1 - weight_rank)


def _with(layer: Any, weight: Any, bias: Any) -> Any:
    rounded = {"weight": cast(weight, dtype_of(layer)), "bias": cast(bias, dtype_of(layer))}
    folded = layer.target(**layer.kwargs | rounded)
    metadata.set_source(folded, facts.source[layer])
    return folded


def _folded(layer: Any, scale: Any, shift: Any) -> Any:
    """`scale` and `shift` are wide vectors of one value per channel, or None."""
    weight, bias = layer.kwargs["weight"], widened(layer.kwargs["bias"])
    if scale is not None:
        weight, shape = widened(weight), shape_of(weight)
        ones = (1,) * (len(shape) - 2)
        if layer.target in _TRANSPOSED:  # the weight is (groups * inputs, outputs, ...)
            groups = layer.kwargs["groups"]
            grouped = ops.reshape(input=weight, shape=(groups, shape[0] // groups, *shape[1:]))
            factors = ops.reshape(input=scale, shape=(groups, 1, shape[1], *ones))
            weight = ops.reshape(input=ops.mul(input=grouped, other=factors), shape=shape)
        else:
            weight = ops.mul(
                input=weight, other=ops.reshape(input=scale, shape=(shape[0], 1, *ones))
            )
        bias = bias and ops.mul(input=bias, other=scale)
    if shift is not None:
        bias = shift if bias is None else ops.add(input=bias, other=shift)
    return _with(layer, weight, bias)


@rule(ops.batch_norm)
def fold_batch_norm(root: fx.Node, input: Any, **statistics: Any) -> Any:
    if not is_call(input, *_LAYERS) or statistics["running_mean"] is None:
        return None
    require(symbolic(input).rank + _channel_dim(input, root) == 1, "the channels are another dim")
    return _folded(input, *_scale_and_shift(root, **statistics))


@rule(ops.batch_norm)
def batch_norm_as_affine(root: fx.Node, input: Any, **statistics: Any) -> Any:
    """With no layer to fold into, the square roots are still taken once, and not on each call."""
    if statistics["running_mean"] is None:
        return None
    require_wide_float(root)
    shape = (-1, *[1] * (symbolic(root).rank - 2))
    scale, shift = (ops.reshape(input=v, shape=shape) for v in _scale_and_shift(root, **statistics))
    return ops.add(input=ops.mul(input=input, other=scale), other=shift)


def _scale_and_shift(
    root: fx.Node, running_mean: Any, running_var: Any, weight: Any, bias: Any, eps: Any
) -> tuple[Any, Any]:
    vectors = [v for v in (running_mean, running_var, weight, bias) if v is not None]
    require(all(map(is_constant, (*vectors, eps))), "the statistics change")
    require(all(symbolic(vector).rank == 1 for vector in vectors), "the statistics are no vectors")
    running_mean, running_var, weight, bias = map(
        widened, (running_mean, running_var, weight, bias)
    )
    wide = torch.promote_types(dtype_of(root), torch.float32)
    require(dtype_of(running_mean) == wide, "the statistics have another dtype")
    require_one_float(running_mean, running_var, *filter(None, (weight, bias)))
    scale = ops.rsqrt(input=ops.add(input=running_var, other=eps))
    if weight is not None:
        scale = ops.mul(input=scale, other=weight)
    return scale, ops.sub(input=bias or 0, other=ops.mul(input=running_mean, other=scale))


def _per_channel(value: Any, layer: Any, root: fx.Node) -> Any:
    """A constant operand as a vector over the layer's channels."""
    dim = _channel_dim(layer, root)
    require(metadata.is_tensor(value), "the constant is a number")
    require(same_shape(root, layer), "the constant is larger than the layer's output")
    shape, channels = shape_of(value), shape_of(layer)[dim]
    others = [size for at, size in enumerate(shape) if at - len(shape) != dim]
    require(all(size == 1 for size in others), "the constant varies along another dim")
    vector = value if len(shape) == 1 else ops.reshape(input=value, shape=(-1,))
    vector = cast(vector, torch.promote_types(dtype_of(root), torch.float32))
    return (
        vector if shape_of(vector) == (channels,) else ops.expand(input=vector, sizes=(channels,))
    )


@rule(
    lambda layer, factor: ops.mul(input=layer, other=factor),
    lambda layer, factor: ops.div(input=layer, other=factor),
)
def fold_scale(root: fx.Node, layer: Any, factor: Any) -> Any:
    if not is_call(layer, *_LAYERS) or not is_constant(factor):
        return None
    require(dtype_of(layer) != torch.float16, "the weights could overflow or vanish")
    if metadata.is_tensor(factor):
        require(root.target is ops.mul, "a divisor may be 0, which would make every sum NaN")
        return _folded(layer, _per_channel(factor, layer, root), None)
    _channel_dim(layer, root)
    require(
        isinstance(factor, int | float) and 1e-6 < abs(factor) < 1e6,
        "the weights could overflow or vanish",
    )
    weights = (widened(layer.kwargs[name]) for name in ("weight", "bias"))
    return _with(layer, *(x and analysis.op_of(root)(input=x, other=factor) for x in weights))


@rule(
    lambda layer, term: ops.add(input=layer, other=term),
    lambda layer, term: ops.sub(input=layer, other=term),
)
def fold_shift(root: fx.Node, layer: Any, term: Any) -> Any:
    if not is_call(layer, *_LAYERS) or not is_constant(term):
        return None
    shift = _per_channel(term, layer, root)
    return _folded(layer, None, shift if root.target is ops.add else ops.neg(input=shift))


# Moving a view brings a layer next to its scale, and folding the scale lets the next view move.
fold_weights = rewrite_pass(
    "fold_weights",
    [fold_batch_norm, fold_scale, fold_shift, *VIEW_RULES, *move_views.RULES],
)
affine_batch_norms = rewrite_pass(
    "affine_batch_norms", [batch_norm_as_affine], after=["fold_weights"]
)
