"""Products, convolutions, norms, attention and recurrent layers."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from acc import acc_ops as ops
from lowering import dtype_in
from lowering.backends.onnx.onnx_builder import OnnxBuilder, Value, converter, is_float32
from lowering.backends.onnx.reductions import added_up, centered, softmax
from lowering.kit.checks import is_number
from passes.shapes import Shaped, shape_of, sizes


def linear(b: OnnxBuilder, input: Value, weight: Value, bias: Value | None) -> str:
    product = b.op("MatMul", input, b.transpose(weight, reversed(range(weight.rank))))
    return b.op("Add", product, bias) if bias else product


@converter(ops.linear, requires=[dtype_in(torch.float32, torch.float64)])
def _linear(b: OnnxBuilder, *, input: Value, weight: Value, bias: Value | None) -> str:
    return linear(b, input, weight, bias)


@converter(ops.matmul)
def _matmul(b: OnnxBuilder, *, input: Value, other: Value) -> str:
    return b.op("MatMul", input, other)


def _is_explicit(node: fx.Node) -> str | None:
    return None if "->" in str(node.kwargs["equation"]) else "its equation has no ->"


def _has_equal_ellipses(node: fx.Node) -> str | None:
    terms = str(node.kwargs["equation"]).partition("->")[0].split(",")
    pairs = zip(terms, node.kwargs["operands"], strict=True)  # type: ignore[arg-type]
    ranks = {len(shape_of(x)) - sum(map(str.isalpha, term)) for term, x in pairs if "." in term}
    return None if len(ranks) < 2 else "its ellipses stand for different numbers of dims"


@converter(ops.einsum, requires=[is_float32, _is_explicit, _has_equal_ellipses])
def _einsum(b: OnnxBuilder, *, equation: str, operands: Sequence[Value]) -> str:
    letters = "".join(dict.fromkeys(filter(str.isalpha, equation)))
    lowercase = str.maketrans(letters, string.ascii_lowercase[: len(letters)])
    return b.op("Einsum", *operands, equation=equation.translate(lowercase))


def convolution(
    b: OnnxBuilder, *, input: Value, weight: Value, bias: Value | None, **options: Any
) -> str:
    geometry = {
        "strides": options["stride"],
        "pads": [*options["padding"]] * 2,
        "dilations": options["dilation"],
        "group": options["groups"],
    }
    if "output_padding" in options:
        geometry["output_padding"] = options["output_padding"]
    batched = input if input.rank == weight.rank else b.reshape(input, (1, *input.shape))
    kind = "ConvTranspose" if "output_padding" in options else "Conv"
    result = b.op(kind, batched, weight, *[bias] if bias else (), **geometry)
    return result if input.rank == weight.rank else b.reshape(result, b.result.shape)


def _pads_within_a_stride(node: fx.Node) -> str | None:
    kwargs: Any = node.kwargs
    pairs = zip(kwargs.get("output_padding", ()), kwargs["stride"], strict=False)
    return "its output_padding is a stride or more" if any(p >= s for p, s in pairs) else None


GEOMETRY = is_number("stride", "padding", "dilation", "groups", "output_padding")
converter(
    *(getattr(ops, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)),
    requires=[is_float32, GEOMETRY, _pads_within_a_stride],
)(convolution)


def _affine(b: OnnxBuilder, x: str, weight: Any, bias: Any, shape: Sequence[Any]) -> str:
    x = b.op("Mul", x, b.reshape(weight, shape)) if weight else x
    return b.op("Add", x, b.reshape(bias, shape)) if bias else x


def _standardized(
    b: OnnxBuilder, x: Value, dims: Sequence[int], eps: Any, *, center: bool = True
) -> str:
    """In two passes, so that a large mean does not cancel the variance."""
    x = centered(b, x, dims) if center else x
    variance = added_up(b, "ReduceMean", x.named(b.op("Mul", x, x)), dims)
    return b.op("Div", x, b.op("Sqrt", b.op("Add", variance, b.cast(eps, torch.float32))))


def _per_channel(input: Value) -> list[int]:
    return [-1, *[1] * (input.rank - 2)]


def batch_norm(
    b: OnnxBuilder,
    *,
    input: Value,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    eps: Any,
) -> str:
    if running_mean is None:
        normal = _standardized(b, input, [0, *range(2, input.rank)], eps)
        return _affine(b, normal, weight, bias, _per_channel(input))
    ones, zeros = (b.expand(b.cast(value, torch.float32), running_mean.shape) for value in (1, 0))
    return b.op(
        "BatchNormalization",
        input,
        weight or ones,
        bias or zeros,
        running_mean,
        running_var,
        epsilon=float(eps),
    )


converter(ops.batch_norm, requires=[is_float32, is_number("eps")])(batch_norm)


@converter(ops.group_norm, ops.instance_norm, requires=[is_float32])
def _group_norm(
    b: OnnxBuilder, *, input: Value, weight: Any, bias: Any, eps: Any, num_groups: Any = None
) -> str:
    groups = num_groups or input.shape[1]
    shape = (input.shape[0], groups, sizes.floor_div(sizes.product(input.shape[1:]), groups))
    grouped = Value(b.reshape(input, shape), Shaped(shape, input.dtype))
    normal = b.reshape(_standardized(b, grouped, [2], eps), input.shape)
    return _affine(b, normal, weight, bias, _per_channel(input))


@converter(ops.layer_norm, requires=[is_float32, is_number("eps")])
def _layer_norm(
    b: OnnxBuilder, *, input: Value, normalized_shape: Any, weight: Any, bias: Any, eps: float
) -> str:
    scale = weight or b.expand(b.cast(1, torch.float32), normalized_shape)
    return b.op(
        "LayerNormalization",
        input,
        scale,
        *[bias] if bias else (),
        axis=-len(normalized_shape),
        epsilon=float(eps),
    )


@converter(ops.rms_norm, requires=[is_float32])
def _rms_norm(b: OnnxBuilder, *, input: Value, normalized_shape: Any, weight: Any, eps: Any) -> str:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    normal = _standardized(b, input, range(-len(normalized_shape), 0), eps, center=False)
    return _affine(b, normal, weight, None, normalized_shape)


@converter(ops.scaled_dot_product_attention, requires=[is_float32])
def _attention(
    b: OnnxBuilder, *, query: Value, key: Value, value: Value, attn_mask: Any, **options: Any
) -> str:
    real = torch.float32

    def per_head(x: Value) -> str:
        if not options["enable_gqa"] or sizes.same(x.shape[-3], query.shape[-3]):
            return x
        copies = sizes.floor_div(query.shape[-3], x.shape[-3])
        spread = b.expand(b.reshape(x, (*x.shape[:-2], 1, *x.shape[-2:])), (copies, 1, 1))
        return b.reshape(spread, (*x.shape[:-3], query.shape[-3], *x.shape[-2:]))

    keys = b.transpose(per_head(key), [*range(key.rank - 2), key.rank - 1, key.rank - 2])
    if options["scale"] is None:
        scale = b.op("Reciprocal", b.op("Sqrt", b.cast(query.shape[-1], real)))
    else:
        scale = b.cast(options["scale"], real)
    scores = b.op("Mul", b.op("MatMul", query, keys), scale)
    if options["is_causal"]:
        rows = b.reshape(b.arange(query.shape[-2]), [-1, 1])
        scores = b.where(
            b.op("LessOrEqual", b.arange(key.shape[-2]), rows), scores, -math.inf, real
        )
    if attn_mask and attn_mask.dtype != torch.bool:
        scores = b.op("Add", scores, attn_mask)
    elif attn_mask and options["plain_softmax"]:
        scores = b.where(attn_mask, scores, -math.inf, real)
    elif attn_mask:
        scores = b.op("Add", scores, b.where(attn_mask, 0, -math.inf, real))
    shares = softmax(b, scores, -1)
    if attn_mask and not options["plain_softmax"]:
        hidden = b.cast(b.op("Equal", scores, b.cast(-math.inf, real)), torch.int32)
        shares = b.where(b.cast(b.reduce("ReduceMin", hidden, [-1]), torch.bool), 0, shares, real)
    return b.op("MatMul", shares, per_head(value))


def _has_no_projection(node: fx.Node) -> str | None:
    states = node.kwargs["hx"]
    widths = {
        shape_of(state)[2] for state in (states if isinstance(states, tuple | list) else [states])
    }
    return None if len(widths) == 1 else "it has a projection"


# ONNX's op, its order of torch's gates, and its attributes.
_RECURRENT: dict[Any, tuple[str, list[int], dict[str, Any]]] = {
    ops.lstm: ("LSTM", [0, 3, 1, 2], {}),
    ops.gru: ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    ops.rnn_tanh: ("RNN", [0], {}),
    ops.rnn_relu: ("RNN", [0], {"activations": ["Relu", "Relu"]}),
}


@converter(*_RECURRENT, requires=[is_float32, _has_no_projection])
def _recurrent(
    b: OnnxBuilder, *, input: Value, hx: Any, params: Sequence[Value], **options: Any
) -> list[str]:
    kind, gates, attributes = _RECURRENT[b.node.target]
    states = hx if b.node.target is ops.lstm else [hx]
    ways, each = 1 + options["bidirectional"], 4 if options["has_biases"] else 2
    hidden = states[0].shape[2]

    def stacked(layer: int, slot: int) -> str:
        parts = [params[(layer * ways + way) * each + slot] for way in range(ways)]
        by_gate = b.reshape(b.op("Concat", *parts, axis=0), (ways, len(gates), -1))
        return b.reshape(b.op("Gather", by_gate, b.literal(gates), axis=1), (ways, *parts[0].shape))

    # The gates of onnxruntime turn NaN into a number, and so they do infinity less infinity.
    b.require_finite(input, *states, *params)
    swap = [1, 0, 2] if options["batch_first"] else [0, 1, 2]
    x, finals = b.transpose(input, swap), []
    layout = {"hidden_size": hidden, "direction": "bidirectional" if ways == 2 else "forward"}
    for layer in range(options["num_layers"]):
        bias = b.op("Concat", stacked(layer, 2), stacked(layer, 3), axis=1) if each == 4 else None
        initial = [b.narrow(state, 0, layer * ways, (layer + 1) * ways) for state in states]
        operands = (x, stacked(layer, 0), stacked(layer, 1), bias, None, *initial)
        x, *final = b.ops(1 + len(states), kind, *operands, **layout, **attributes)
        x = b.reshape(
            b.transpose(x, [0, 2, 1, 3]), (input.shape[swap[0]], input.shape[swap[1]], -1)
        )
        finals.append(final)
    return [
        b.transpose(x, swap),
        *(b.op("Concat", *parts, axis=0) for parts in zip(*finals, strict=True)),
    ]
