"""Converters that call cuBLAS, cuDNN and flash attention, through torch."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from acc import acc_ops as ops
from acc.torch_private import addmm_activation
from lowering.backends.cuda.cuda_builder import CudaBuilder, backend
from lowering.loops import expr, views
from lowering.loops.arrays import Array, Computed, Index, Operand
from lowering.loops.loop_builder import is_empty
from lowering.loops.ops import labelled, products
from lowering.loops.ops.pointwise import activated, maximum
from lowering.loops.ops.table import has_fixed_window, is_floating, is_never_empty, is_number
from passes.core import analysis
from passes.shapes import shape_of, sizes

_RELU: Any = ("relu", {})
_TANH_GELU = ("gelu", {"approximate": "tanh"})


def _activated_linear(input: Tensor, weight: Tensor, bias: Tensor, *, is_gelu: bool) -> Tensor:
    if is_gelu and not input.is_cuda:  # only cuBLAS's is the tanh form
        return F.gelu(F.linear(input, weight, bias), approximate="tanh")
    return addmm_activation(bias, input, weight.t(), use_gelu=is_gelu)


@backend.converter(ops.linear, ops.fused_linear)
@labelled
def _linear(b: CudaBuilder, *, input: Array, weight: Array, bias: Any, **epilogue: Any) -> Array:
    is_plain = weight.rank == 2 and (bias is None or bias.shape == weight.shape[:1])
    if not (is_plain and input.dtype.is_floating_point) or is_empty(input, weight):
        return products.linear(b, input=input, weight=weight, bias=bias, **epilogue)
    residual, activation = epilogue.get("residual"), epilogue.get("activation")
    function: Any = F.linear
    if bias and not residual and activation in (_RELU, _TANH_GELU):
        function = functools.partial(_activated_linear, is_gelu=activation == _TANH_GELU)
        activation = None
    matrix = views.as_matrix(input)
    operands = {
        "input": b.operand(matrix),
        "weight": b.operand(weight),
        "bias": bias and b.operand(bias),
    }
    product = b.library("linear", function, operands, (matrix.shape[0], weight.shape[0]))
    return activated(products.summed(views.reshaped(product, b.result.shape), residual), activation)


def _convolve(input: Tensor, weight: Tensor, *, op: Any, **window: Any) -> Tensor:
    """The operands and the result have their channels last."""
    return op(input=input.movedim(-1, 1), weight=weight.movedim(-1, 1), **window).movedim(1, -1)


def _convolve_with_relu(
    input: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None, **window: Any
) -> Tensor:
    image, filters = input.movedim(-1, 1), weight.movedim(-1, 1)
    added = None if residual is None else residual.movedim(-1, 1)
    if not (input.is_cuda and torch.backends.cudnn.enabled):
        result = ops.fused_conv2d(
            input=image, weight=filters, bias=bias, residual=added, activation=_RELU, **window
        )
    elif added is None:
        result = torch.cudnn_convolution_relu(image, filters, bias, **window)
    else:
        result = torch.cudnn_convolution_add_relu(image, filters, added, 1, bias, **window)
    return result.movedim(1, -1)


@backend.converter(
    *(ops.conv1d, ops.conv2d, ops.conv3d, ops.fused_conv2d),
    *(ops.conv_transpose1d, ops.conv_transpose2d, ops.conv_transpose3d),
    requires=[is_floating, is_never_empty("weight"), has_fixed_window],
)
@labelled
def _convolution(
    b: CudaBuilder,
    *,
    input: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None = None,
    activation: Any = None,
    **window: Any,
) -> Array:
    last = (0, *range(2, weight.rank), 1)

    def batched(array: Array) -> Operand:
        return b.operand(
            views.reshaped(array, (1, *array.shape)[-weight.rank :]), last, is_dense=True
        )

    operands: dict[str, Operand | None] = {"input": batched(input), "weight": batched(weight)}
    if bias and activation == _RELU and window["groups"] == 1:
        function = functools.partial(_convolve_with_relu, **window)
        operands |= {"bias": b.operand(bias), "residual": batched(residual) if residual else None}
        bias = residual = activation = None
    else:  # torch would add the bias in a kernel of its own, so it joins the generated loop
        op = ops.conv2d if b.node.target is ops.fused_conv2d else b.node.target
        function = functools.partial(_convolve, op=op, **window)
    shape = (1, *b.result.shape)[-weight.rank :]
    result = b.library("convolution", function, operands, tuple(shape[dim] for dim in last))
    result = views.reshaped(views.moved(result, -1, 1), b.result.shape)
    bias = bias and views.reshaped(bias, (*bias.shape, *[1] * (weight.rank - 2)))
    return activated(products.summed(result, bias, residual), activation)


def _attend(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Flash attention writes [batch][position][head][feature], so this order costs no copy."""
    return F.scaled_dot_product_attention(query, key, value, **options).transpose(1, 2)


def _suits_the_library(node: fx.Node) -> str | None:
    is_plain = node.kwargs["plain_softmax"] and node.kwargs["attn_mask"] is not None
    return "torch's kernels give 0, not NaN, for a query that sees no key" if is_plain else None


@backend.converter(
    ops.scaled_dot_product_attention,
    requires=[
        is_number("scale", "is_causal"),
        is_never_empty("query", "key", "value"),
        _suits_the_library,
    ],
)
@labelled
def _attention(
    b: CudaBuilder, *, scale: Any, is_causal: bool, enable_gqa: bool, **given: Any
) -> Array:
    query, key, value, mask = products.by_head(
        b, given["query"], given["key"], given["value"], given["attn_mask"]
    )
    (batch, heads, queries, _), dtype = query.shape, b.library_dtype(query)
    if not enable_gqa:
        key, value = (views.broadcast(x, views.put(x.shape, 1, heads)) for x in (key, value))
    operands = {
        name: Operand(views.cast(array, dtype), lambda memory: b.suits_torch(memory, 1))
        for name, array in (("query", query), ("key", key), ("value", value))
    }
    if mask is not None:
        operands["attn_mask"] = Operand(_bias(mask, dtype), lambda memory: b.suits_torch(memory, 1))
    function = functools.partial(_attend, scale=scale, is_causal=is_causal, enable_gqa=enable_gqa)
    result = b.library("attention", function, operands, (batch, queries, heads, value.shape[-1]))
    return views.reshaped(views.moved(result, 2, 1), b.result.shape)


def _bias(mask: Array, dtype: torch.dtype) -> Array:
    """Made once for all layers. A finite entry stays finite, or a whole row of them would hide."""
    mask, least = products.additive(mask), torch.finfo(dtype).min

    def entry(index: Index) -> expr.Expr:
        x = mask[index].to(torch.float32)
        return expr.where(x > -math.inf, maximum(x, least), x).to(dtype)

    return mask if mask.dtype == dtype else Computed(mask.shape, dtype, entry)


@backend.decomposition(ops.scaled_dot_product_attention)
def attention_written_out(
    node: fx.Node, *, query: Any, key: Any, value: Any, attn_mask: Any, scale: Any, **_: Any
) -> Any:
    *batch, _, depth = shape_of(key)
    if not _suits_the_library(node) or (scale is None and not sizes.is_static(depth)):
        return None
    across = ops.permute(input=key, permutation=(*range(len(batch)), len(batch) + 1, len(batch)))
    scores = ops.mul(
        input=ops.matmul(input=query, other=across), other=depth**-0.5 if scale is None else scale
    )
    if analysis.dtype_of(attn_mask) == torch.bool:
        scores = ops.where(condition=attn_mask, input=scores, other=-math.inf)
    else:
        scores = ops.add(input=scores, other=attn_mask)
    return ops.matmul(input=ops.softmax(input=scores, dim=-1), other=value)
