"""Finding layers that were written out by hand, so that a backend can use its kernel for each."""

from __future__ import annotations

import math
from typing import Any

from torch import fx

from acc.ir import metadata
from passes.core.analysis import dtype_of, is_call, is_constant
from passes.core.builder import add, div, mul, ops
from passes.core.rewrite import require, require_wide_float, rewrite_pass, rule
from passes.optimize import attention
from passes.optimize.halves import before_rounding, before_widening, require_one_float
from passes.shapes import sizes
from passes.shapes.inference import shape_of, symbolic


@rule(lambda x: mul(x, ops.sigmoid(input=x)))
def silu(root: fx.Node, x: Any) -> Any:
    require_one_float(root, x)
    return ops.silu(input=x)


def _relu6_of_shifted(x: Any) -> Any:
    return ops.hardtanh(input=add(x, 3), min_val=0, max_val=6)


@rule(lambda x: div(_relu6_of_shifted(x), 6), lambda x: mul(_relu6_of_shifted(x), 1 / 6))
def hardsigmoid(root: fx.Node, x: Any) -> Any:
    require_one_float(root, x)
    return ops.hardsigmoid(input=x)


@rule(
    lambda x: mul(x, ops.hardsigmoid(input=x)),
    lambda x: div(mul(x, _relu6_of_shifted(x)), 6),
    lambda x: mul(mul(x, _relu6_of_shifted(x)), 1 / 6),
)
def hardswish(root: fx.Node, x: Any) -> Any:
    require_one_float(root, x)
    return ops.hardswish(input=x)


def _gelu_patterns(*gates: Any) -> list[Any]:
    """`x * 0.5 * (1 + gate(x))`, with the three factors multiplied in any order."""
    orders = (
        lambda x, g: mul(mul(x, 0.5), g),
        lambda x, g: mul(x, mul(g, 0.5)),
        lambda x, g: mul(mul(x, g), 0.5),
        lambda x, g: mul(div(x, 2), g),
        lambda x, g: mul(x, div(g, 2)),
        lambda x, g: div(mul(x, g), 2),
    )

    def pattern(order: Any, gate: Any) -> Any:
        return lambda x: order(x, add(gate(x), 1))

    return [pattern(order, gate) for order in orders for gate in gates]


@rule(
    *_gelu_patterns(
        lambda x: ops.erf(input=div(x, math.sqrt(2))),
        lambda x: ops.erf(input=mul(x, math.sqrt(0.5))),
    )
)
def gelu(root: fx.Node, x: Any) -> Any:
    require_one_float(root, x)
    return ops.gelu(input=x)


_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


@rule(
    *_gelu_patterns(
        lambda x: ops.tanh(input=mul(add(x, mul(ops.pow(input=x, exponent=3), _CUBIC)), _SLOPE)),
        lambda x: ops.tanh(input=mul(add(x, mul(mul(mul(x, x), x), _CUBIC)), _SLOPE)),
        lambda x: ops.tanh(input=mul(add(x, mul(mul(mul(x, _CUBIC), x), x)), _SLOPE)),
        lambda x: ops.tanh(input=mul(mul(x, _SLOPE), add(mul(mul(x, _CUBIC), x), 1))),
    )
)
def gelu_tanh(root: fx.Node, x: Any) -> Any:
    require_one_float(root, x)
    return ops.gelu(input=x, approximate="tanh")


def _mean(x: Any, dim: Any) -> Any:
    return ops.mean(input=x, dim=dim, keepdim=True)


def _centered(x: Any, dim: Any) -> Any:
    return ops.sub(input=x, other=_mean(x, dim))


def _trailing_sizes(root: fx.Node, x: Any, dim: Any, eps: Any) -> Any:
    require_wide_float(root, x)
    rank = symbolic(x).rank
    require(rank and dim is not None and isinstance(eps, float), "it is not a norm over given dims")
    dims = sorted(d % rank for d in (dim if isinstance(dim, tuple | list) else [dim]))
    require(dims and dims == list(range(rank - len(dims), rank)), "the dims are not the last ones")
    require(sizes.is_static(*shape_of(x)[dims[0] :]), "the normalized sizes are dynamic")
    return shape_of(x)[dims[0] :]


def _normalized(top: Any, variance: Any) -> list[Any]:
    """`top / sqrt(variance + eps)`, where both are functions of x and dim."""
    return [
        lambda x, dim, eps: mul(top(x, dim), ops.rsqrt(input=add(variance(x, dim), eps))),
        lambda x, dim, eps: div(top(x, dim), ops.sqrt(input=add(variance(x, dim), eps))),
        lambda x, dim, eps: mul(
            top(x, dim), ops.pow(input=add(variance(x, dim), eps), exponent=-0.5)
        ),
    ]


@rule(
    *_normalized(_centered, lambda x, dim: _mean(mul(_centered(x, dim), _centered(x, dim)), dim)),
    *_normalized(_centered, lambda x, dim: ops.var(input=x, dim=dim, correction=0, keepdim=True)),
)
def layer_norm(root: fx.Node, x: Any, dim: Any, eps: Any) -> Any:
    return ops.layer_norm(input=x, normalized_shape=_trailing_sizes(root, x, dim, eps), eps=eps)


@rule(*_normalized(lambda x, dim: x, lambda x, dim: _mean(mul(x, x), dim)))
def rms_norm(root: fx.Node, x: Any, dim: Any, eps: Any) -> Any:
    return ops.rms_norm(input=x, normalized_shape=_trailing_sizes(root, x, dim, eps), eps=eps)


@rule(ops.to_dtype)
def norm_between_casts(root: fx.Node, **_: Any) -> Any:
    """`norm(x.float()).half()` is what the norm of a half tensor computes."""
    if not is_call(norm := before_rounding(root), ops.layer_norm, ops.rms_norm):
        return None
    require(len(norm.users) == 1, f"{norm.name} has another user")
    require(norm.kwargs["eps"] is not None, "its eps follows the dtype")
    given = {role: norm.kwargs.get(role) for role in ("input", "weight", "bias")}
    narrow = {role: before_widening(tensor) for role, tensor in given.items() if tensor}
    require(all(dtype_of(x) == dtype_of(root) for x in narrow.values()), "an operand is wide")
    return norm.target(**norm.kwargs | narrow)


def _absorb(root: fx.Node, norm: Any, role: str, vector: Any) -> Any:
    if norm.kwargs[role] is not None or not metadata.is_tensor(vector):
        return None
    require(len(norm.users) == 1, f"{norm.name} has another user")
    features, shape = tuple(norm.kwargs["normalized_shape"]), shape_of(vector)
    require(
        shape == (1,) * (len(shape) - len(features)) + features, "it is not one value a feature"
    )
    require_one_float(root, norm, vector, norm.kwargs["input"])
    vector = vector if shape == features else ops.reshape(input=vector, shape=features)
    return norm.target(**norm.kwargs | {role: vector})


@rule(lambda norm, weight: mul(norm, weight))
def weight_of_norm(root: fx.Node, norm: Any, weight: Any) -> Any:
    bare = is_call(norm, ops.layer_norm, ops.rms_norm) and norm.kwargs.get("bias") is None
    return _absorb(root, norm, "weight", weight) if bare and is_constant(weight) else None


@rule(lambda norm, bias: add(norm, bias))
def bias_of_norm(root: fx.Node, norm: Any, bias: Any) -> Any:
    return (
        _absorb(root, norm, "bias", bias)
        if is_call(norm, ops.layer_norm) and is_constant(bias)
        else None
    )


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
        norm_between_casts,
        weight_of_norm,
        bias_of_norm,
        *attention.RULES,
    ],
    after=["simplify", "merge_common_subexpressions"],
)
