"""Converters for attention and recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from acc import acc_ops as ops
from lowering.backends.cpu.converters import packing
from lowering.backends.cpu.converters.cpu_builder import CpuBuilder, backend
from lowering.backends.cpu.headers import NUMBERS
from lowering.kit.checks import is_number
from lowering.loops import views
from lowering.loops.arrays import Array, Operand, Strided
from lowering.loops.ops import labelled, products
from passes.core import analysis
from passes.shapes import shape_of, sizes
from passes.shapes.inference import symbolic

_STORAGES = {
    torch.float32: "ACC_STORED_FP32",
    torch.bfloat16: "ACC_STORED_BF16",
    torch.float16: "ACC_STORED_FP16",
}


def _has_elements(node: fx.Node) -> str | None:
    """A size that is 0 only on some calls is left to the kernel."""
    tensors = (t for n in (node, *node.all_input_nodes) for t in analysis.tensors_of(symbolic(n)))
    return "it has an empty tensor" if any(0 in tensor.shape for tensor in tensors) else None


def _has_known_scale(node: Any) -> str | None:
    is_known = node.kwargs["scale"] is not None or sizes.is_static(
        shape_of(node.kwargs["query"])[-1]
    )
    return None if is_known else "the size of its heads is dynamic"


def _is_dense_one_way(mask: Strided) -> bool:
    return mask.strides[-1] in (0, 1) or mask.strides[-2] == 1


def _stored_dtype(node: Any) -> torch.dtype:
    """Few queries read a 16-bit cache where it is. Widening it would cost more than they do."""
    queries, operands = shape_of(node)[-2], (node.kwargs["key"], node.kwargs["value"])
    is_few = sizes.is_static(queries) and queries <= NUMBERS["ACC_FEW_QUERIES"]
    depths = (shape_of(each)[-1] for each in operands)
    is_whole = all(sizes.is_static(depth) and depth % 16 == 0 for depth in depths)  # in vectors
    if is_few and is_whole and all(analysis.is_call(each, ops.to_dtype) for each in operands):
        key, value = (analysis.dtype_of(each.kwargs["input"]) for each in operands)
        return key if key == value and key in _STORAGES else torch.float32
    return torch.float32


@backend.converter(
    ops.scaled_dot_product_attention,
    requires=[is_number("scale", "is_causal"), _has_known_scale, _has_elements],
)
@labelled
def _attention(
    b: CpuBuilder,
    *,
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None,
    scale: float | None,
    **options: Any,
) -> Array:
    stored = _stored_dtype(b.node)
    key, value = views.cast(key, stored), views.cast(value, stored)
    query, key, value, mask = products.by_head(b, query, key, value, attn_mask)
    (batch, heads, queries, depth), key_heads = query.shape, key.shape[1]
    _, value_heads, keys, value_depth = value.shape
    for count in (key_heads, value_heads):
        b.expect("gt", count, 0)
    operands: dict[str, Any] = {"query": query, "key": key, "value": value, "mask": None}
    is_boolean = mask is not None and mask.dtype == torch.bool
    if mask is not None:
        by_key = views.moved(products.additive(mask), -1, -2)
        operands["mask"] = Operand(by_key, _is_dense_one_way)
    fields = {"batch": batch, "heads": heads, "key_heads": key_heads, "value_heads": value_heads}
    fields |= {"queries": queries, "keys": keys, "depth": depth, "value_depth": value_depth}
    fields |= {
        "scale": float(depth**-0.5 if scale is None else scale),
        "storage": NUMBERS[_STORAGES[stored]],
        "is_causal": options["is_causal"],
        "mask_hides": is_boolean and options["plain_softmax"],
        "empty_is_nan": options["plain_softmax"],
    }
    shape = (batch, queries, heads, value_depth)
    (result,) = b.launch("attention", fields | operands, output=shape)
    return views.reshaped(views.moved(result, 2, 1), b.result.shape)


def _has_plain_weights(node: Any) -> str | None:
    layers = node.kwargs["num_layers"] * (1 + node.kwargs["bidirectional"])
    if len(node.kwargs["params"]) != layers * (4 if node.kwargs["has_biases"] else 2):
        return "it projects its state"
    is_constant = all(map(analysis.is_constant, node.kwargs["params"]))
    return None if is_constant else "its weights are computed at run time"


_LAYERS: dict[Any, str] = {
    ops.lstm: "ACC_LSTM",
    ops.gru: "ACC_GRU",
    ops.rnn_tanh: "ACC_RNN_TANH",
    ops.rnn_relu: "ACC_RNN_RELU",
}


@backend.converter(*_LAYERS, requires=[_has_plain_weights, _has_elements])
@labelled
def _recurrent(
    b: CpuBuilder,
    *,
    input: Array,
    hx: Any,
    params: Sequence[Array],
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Array, ...]:
    initial = list(hx) if b.node.target is ops.lstm else [hx]
    sequence = views.moved(input, 0, 1) if batch_first else input
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    finals = []
    for layer in range(num_layers):
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            states = [views.selected(state, 0, number) for state in initial]
            weights = params[number * each : (number + 1) * each]
            output, *final = _direction(b, sequence, states, number % directions == 1, *weights)
            outputs.append(output)
            finals.append([views.reshaped(state, (1, *state.shape)) for state in final])
        sequence = views.concatenated(outputs, 2)
    stacked = (views.concatenated(states, 0) for states in zip(*finals, strict=True))
    return views.moved(sequence, 0, 1) if batch_first else sequence, *stacked


def _direction(
    b: CpuBuilder,
    sequence: Array,
    states: list[Array],
    is_reversed: bool,
    input_weight: Array,
    state_weight: Array,
    input_bias: Array | None = None,
    state_bias: Array | None = None,
) -> list[Array]:
    """The output at every step, then the final states."""
    (steps, batch, _), (columns, units) = sequence.shape, state_weight.shape
    gates, lanes = columns // units, b.vectors.lanes
    panel = b.vectors.panel_for(gates * lanes if gates > 1 else units)
    b.expect("gt", steps, 0)
    job: dict[str, Any] = {"steps": steps, "batch": batch, "units": units, "panel": panel}
    job |= {
        "gates": b.linear(sequence, input_weight, bias=input_bias),
        "weights": packing.direct(b, packing.by_unit(b, state_weight, gates, lanes), 1, panel),
        "bias": state_bias and packing.by_unit(b, state_bias, gates, lanes),
        "kind": NUMBERS[_LAYERS[b.node.target]],
        "first_state": states[0],
        "is_reversed": is_reversed,
    }
    results: dict[str, Any] = {"output": (steps, batch, units)}
    if len(states) == 1:
        job |= {"first_cell": None, "cell": None}
    else:
        job["first_cell"], results["cell"] = states[1], (batch, units)
    output, *cell = b.launch("recurrent", job, **results)
    return [output, views.selected(output, 0, 0 if is_reversed else steps - 1), *cell]
