"""Finding layers that were written out by hand, so that a backend can use its kernel for each."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from acc import acc_ops as ops
from acc import metadata
from passes.analysis import dtype_of, is_call, is_constant
from passes.rewrite import require, rewrite_pass, rule
from passes.shapes import sizes
from passes.shapes.inference import shape_of, symbolic


def _add(a: Any, b: Any) -> Any:
    return ops.add(input=a, other=b)


def _mul(a: Any, b: Any) -> Any:
    return ops.mul(input=a, other=b)


def _div(a: Any, b: Any) -> Any:
    return ops.div(input=a, other=b)


def _require_float(root: fx.Node, *operands: Any) -> None:
    """In half precision the kernel would round once where the user's formula rounds at each op."""
    same = all(dtype_of(operand) == dtype_of(root) for operand in operands)
    require(
        same and dtype_of(root) in (torch.float32, torch.float64), "it is not float32 or float64"
    )


@rule(lambda x: _mul(x, ops.sigmoid(input=x)))
def silu(root: fx.Node, x: Any) -> Any:
    _require_float(root, x)
    return ops.silu(input=x)


def _relu6_of_shifted(x: Any) -> Any:
    return ops.hardtanh(input=_add(x, 3), min_val=0, max_val=6)


@rule(lambda x: _div(_relu6_of_shifted(x), 6))
def hardsigmoid(root: fx.Node, x: Any) -> Any:
    _require_float(root, x)
    return ops.hardsigmoid(input=x)


@rule(lambda x: _mul(x, ops.hardsigmoid(input=x)), lambda x: _div(_mul(x, _relu6_of_shifted(x)), 6))
def hardswish(root: fx.Node, x: Any) -> Any:
    _require_float(root, x)
    return ops.hardswish(input=x)


def _gelu_patterns(*gates: Any) -> list[Any]:
    """`x * 0.5 * (1 + gate(x))`, with the three factors multiplied in any order."""
    orders = (
        lambda x, g: _mul(_mul(x, 0.5), g),
        lambda x, g: _mul(x, _mul(g, 0.5)),
        lambda x, g: _mul(_mul(x, g), 0.5),
    )

    def pattern(order: Any, gate: Any) -> Any:
        return lambda x: order(x, _add(gate(x), 1))

    return [pattern(order, gate) for order in orders for gate in gates]


@rule(
    *_gelu_patterns(
        lambda x: ops.erf(input=_div(x, math.sqrt(2))),
        lambda x: ops.erf(input=_mul(x, math.sqrt(0.5))),
    )
)
def gelu(root: fx.Node, x: Any) -> Any:
    _require_float(root, x)
    return ops.gelu(input=x)


_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


@rule(
    *_gelu_patterns(
        lambda x: ops.tanh(input=_mul(_add(x, _mul(ops.pow(input=x, exponent=3), _CUBIC)), _SLOPE)),
        lambda x: ops.tanh(input=_mul(_add(x, _mul(_mul(_mul(x, x), x), _CUBIC)), _SLOPE)),
        lambda x: ops.tanh(input=_mul(_add(x, _mul(_mul(_mul(x, _CUBIC), x), x)), _SLOPE)),
        lambda x: ops.tanh(input=_mul(_mul(x, _SLOPE), _add(_mul(_mul(x, _CUBIC), x), 1))),
    )
)
def gelu_tanh(root: fx.Node, x: Any) -> Any:
    _require_float(root, x)
    return ops.gelu(input=x, approximate="tanh")


def _mean(x: Any, dim: Any) -> Any:
    return ops.mean(input=x, dim=dim, keepdim=True)


def _centered(x: Any, dim: Any) -> Any:
    return ops.sub(input=x, other=_mean(x, dim))


def _trailing_sizes(root: fx.Node, x: Any, dim: Any, eps: Any) -> Any:
    _require_float(root, x)
    rank = symbolic(x).rank
    require(rank and dim is not None and isinstance(eps, float), "it is not a norm over given dims")
    dims = sorted(d % rank for d in (dim if isinstance(dim, tuple | list) else [dim]))
    require(dims and dims == list(range(rank - len(dims), rank)), "the dims are not the last ones")
    require(sizes.is_static(*shape_of(x)[dims[0] :]), "the normalized sizes are dynamic")
    return shape_of(x)[dims[0] :]


def _normalized(top: Any, variance: Any) -> list[Any]:
    """`top / sqrt(variance + eps)`, where both are functions of x and dim."""
    return [
        lambda x, dim, eps: _mul(top(x, dim), ops.rsqrt(input=_add(variance(x, dim), eps))),
        lambda x, dim, eps: _div(top(x, dim), ops.sqrt(input=_add(variance(x, dim), eps))),
    ]


@rule(
    *_normalized(_centered, lambda x, dim: _mean(_mul(_centered(x, dim), _centered(x, dim)), dim)),
    *_normalized(_centered, lambda x, dim: ops.var(input=x, dim=dim, correction=0, keepdim=True)),
)
def layer_norm(root: fx.Node, x: Any, dim: Any, eps: Any) -> Any:
    return ops.layer_norm(input=x, normalized_shape=_trailing_sizes(root, x, dim, eps), eps=eps)


@rule(*_normalized(lambda x, dim: x, lambda x, dim: _mean(_mul(x, x), dim)))
def rms_norm(root: fx.Node, x: Any, dim: Any, eps: Any) -> Any:
    return ops.rms_norm(input=x, normalized_shape=_trailing_sizes(root, x, dim, eps), eps=eps)


def _absorb(root: fx.Node, norm: Any, role: str, vector: Any) -> Any:
    if norm.kwargs[role] is not None or not metadata.is_tensor(vector):
        return None
    require(len(norm.users) == 1, f"{norm.name} has another user")
    require(
        shape_of(vector) == tuple(norm.kwargs["normalized_shape"]), "it is not one value a feature"
    )
    _require_float(root, norm, vector)
    return norm.target(**norm.kwargs | {role: vector})


@rule(lambda norm, weight: _mul(norm, weight))
def weight_of_norm(root: fx.Node, norm: Any, weight: Any) -> Any:
    bare = is_call(norm, ops.layer_norm, ops.rms_norm) and norm.kwargs.get("bias") is None
    return _absorb(root, norm, "weight", weight) if bare and is_constant(weight) else None


@rule(lambda norm, bias: _add(norm, bias))
def bias_of_norm(root: fx.Node, norm: Any, bias: Any) -> Any:
    return (
        _absorb(root, norm, "bias", bias)
        if is_call(norm, ops.layer_norm) and is_constant(bias)
        else None
    )


@rule(
    lambda scores, dim, dtype, value: ops.matmul(
        input=ops.softmax(input=scores, dim=dim, dtype=dtype), other=value
    )
)
def attention(root: fx.Node, scores: Any, dim: int, dtype: Any, value: Any) -> Any:
    """softmax(mask(scale * q @ k')) @ v, where the mask and the scale are optional."""
    rank = symbolic(scores).rank
    require(rank >= 2 and dim % rank == rank - 1, "the softmax is not over the keys")
    steps, mask, scale = [scores], None, 1.0
    if is_call(scores, ops.masked_fill) and scores.kwargs["value"] == -math.inf:
        mask, scores = ops.logical_not(input=scores.kwargs["mask"]), scores.kwargs["input"]
    elif is_call(scores, ops.add):
        scores, mask = sorted(scores.kwargs.values(), key=lambda term: not _is_scaled_product(term))
        require(
            metadata.is_tensor(mask) and dtype_of(mask) == dtype_of(root),
            "what is added is no mask",
        )
    require(_is_scaled_product(scores), "the scores are not a product")
    steps.append(scores)
    if not is_call(scores, ops.matmul):
        factor = scores.kwargs["other"]
        scale, scores = factor if scores.target is ops.mul else 1 / factor, scores.kwargs["input"]
    require(all(len(step.users) == 1 for step in (*steps, scores)), "the scores have another user")
    require(shape_of(scores) == shape_of(steps[0]), "the mask is larger than the scores")
    query, keys = scores.kwargs["input"], scores.kwargs["other"]
    require(all(symbolic(x).rank == rank for x in (query, keys, value)), "the ranks differ")
    _require_float(root, query, keys, value)
    key = ops.permute(input=keys, permutation=(*range(rank - 2), rank - 1, rank - 2))
    return ops.scaled_dot_product_attention(
        query=query, key=key, value=value, attn_mask=mask, scale=float(scale), plain_softmax=True
    )


def _is_scaled_product(node: Any) -> bool:
    if is_call(node, ops.mul, ops.div):
        factor = node.kwargs["other"]
        return (
            isinstance(factor, int | float)
            and factor != 0
            and is_call(node.kwargs["input"], ops.matmul)
        )
    return is_call(node, ops.matmul)


recognize = rewrite_pass(
    "recognize",
    [
        silu,
        hardsigmoid,
        hardswish,
        gelu,
        gelu_tanh,
        layer_norm,
        rms_norm,
        weight_of_norm,
        bias_of_norm,
        attention,
    ],
    after=["simplify", "merge_common_subexpressions"],
)
