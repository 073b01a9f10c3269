"""Converters that call cuBLAS, cuDNN and flash attention, through torch."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from acc import acc_ops as ops
from acc.ir.rounding import HALVES
from acc.torch_private import addmm_activation
from lowering.backends.cuda.cuda_builder import CudaBuilder, backend
from lowering.backends.cuda.machine import ALIGNMENT
from lowering.backends.cuda.program import Library
from lowering.backends.cuda.tiled_product import Linear
from lowering.kit.checks import is_number
from lowering.loops import expr, views
from lowering.loops.arrays import Array, Computed, Index, Operand, Strided
from lowering.loops.loop_builder import are_weights, is_empty
from lowering.loops.ops import labelled, products
from lowering.loops.ops.pointwise import activated, maximum
from lowering.loops.ops.table import has_fixed_window, is_floating, is_never_empty
from passes.core import analysis
from passes.shapes import shape_of, sizes
from passes.shapes.sizes import Shape, Size

_RELU: Any = ("relu", {})
_TANH_GELU = ("gelu", {"approximate": "tanh"})
_MAX_FEATURES = 128  # of a head, for our own kernel, which keeps them in registers
_MASK_STEP = 8  # elements, of which torch wants a mask's strides to be multiples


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
    kernel = Linear("linear", F.linear)
    if bias and not residual and activation in (_RELU, _TANH_GELU):
        function = functools.partial(_activated_linear, is_gelu=activation == _TANH_GELU)
        kernel, activation = Linear("linear", function, activation), None
    matrix = views.as_matrix(input)
    operands = {
        "input": b.operand(matrix),
        "weight": b.operand(weight),
        "bias": bias and b.operand(bias),
    }
    product = b.library(kernel, operands, (matrix.shape[0], weight.shape[0]))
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


def _zero_padded(weight: Tensor, channels: int) -> Tensor:
    return F.pad(weight, (*(0, 0) * (weight.dim() - 2), 0, channels - weight.shape[1]))


def _with_whole_channels(b: CudaBuilder, input: Array, weight: Array) -> tuple[Array, Array]:
    """cuDNN's tensor-core kernels take 4 or 8 channels, and it would pad a stem's on each call.
    Here the copy that puts the channels last adds the zeros."""
    own, dim = weight.shape[1], input.rank - weight.rank + 1
    if not are_weights(weight) or own >= 8 or own == 4 or b.library_dtype(input) not in HALVES:
        return input, weight
    channels = 4 if own < 4 else 8
    padded = b.derived(
        views.put(weight.shape, 1, channels), weight.dtype, _zero_padded, weight, channels
    )
    return _extended(input, dim, channels), padded


def _extended(array: Array, dim: int, size: Size) -> Array:
    """With zeros after its own elements, by one loop."""

    def element(index: Index) -> expr.Expr:
        own = array[views.put(index, dim, expr.clamped(index[dim], array.shape[dim]))]
        return expr.where(index[dim] < array.shape[dim], own, 0)

    return Computed(views.put(array.shape, dim, size), array.dtype, element)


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

    if window["groups"] == 1 and "output_padding" not in window:
        input, weight = _with_whole_channels(b, input, weight)
    operands: dict[str, Operand | None] = {"input": batched(input), "weight": batched(weight)}
    if bias and activation == _RELU and window["groups"] == 1:
        function = functools.partial(_convolve_with_relu, **window)
        operands |= {"bias": b.operand(bias), "residual": batched(residual) if residual else None}
        bias = residual = activation = None
    else:  # torch would add the bias in a kernel of its own, so it joins the generated loop
        op = ops.conv2d if b.node.target is ops.fused_conv2d else b.node.target
        function = functools.partial(_convolve, op=op, **window)
    shape = (1, *b.result.shape)[-weight.rank :]
    result = b.library(
        Library("convolution", function), operands, tuple(shape[dim] for dim in last)
    )
    result = views.reshaped(views.moved(result, -1, 1), b.result.shape)
    bias = bias and views.reshaped(bias, (*bias.shape, *[1] * (weight.rank - 2)))
    return activated(products.summed(result, bias, residual), activation)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> Tensor:
    """Flash attention writes [batch][position][head][feature], so this order costs no copy."""
    mask = None if attn_mask is None else attn_mask[..., : key.shape[2]]
    return F.scaled_dot_product_attention(query, key, value, mask, **options).transpose(1, 2)


def _is_written_out(node: fx.Node) -> bool:
    return bool(node.kwargs["plain_softmax"]) and node.kwargs["attn_mask"] is not None


def _has_a_kernel(node: fx.Node) -> str | None:
    features = [shape_of(analysis.argument(node, role))[-1] for role in ("key", "value")]
    fits = sizes.is_static(*features) and max(features) <= _MAX_FEATURES
    return None if fits or not _is_written_out(node) else "its heads are too wide, or dynamic"


@backend.converter(
    ops.scaled_dot_product_attention,
    requires=[
        is_number("scale", "is_causal"),
        is_never_empty("query", "key", "value"),
        _has_a_kernel,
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
    accepts = functools.partial(_suits_attention, b)
    operands = {
        name: Operand(views.cast(array, dtype), accepts)
        for name, array in (("query", query), ("key", key), ("value", value))
    }
    if is_written_out := _is_written_out(b.node):
        from lowering.backends.cuda.masked_attention import attend  # it imports Triton

        kernel = Library("triton attention", functools.partial(attend, scale=scale))
    else:
        options = {"scale": scale, "is_causal": is_causal, "enable_gqa": enable_gqa}
        kernel = Library("attention", functools.partial(_attend, **options))
    if mask is not None:
        made = _compact(mask, given["attn_mask"].shape)
        made = made if is_written_out else _bias(made, dtype)
        made = b.masks.setdefault((given["attn_mask"], made.shape, made.dtype, kernel.name), made)
        is_enough = functools.partial(b.suits_torch, among=1) if is_written_out else accepts
        operands["attn_mask"] = Operand(made, is_enough)
    result = b.library(kernel, operands, (batch, queries, heads, value.shape[-1]))
    return views.reshaped(views.moved(result, 2, 1), b.result.shape)


def _suits_attention(b: CudaBuilder, memory: Strided) -> bool:
    """torch picks a kernel by the length of the rows, and that kernel needs them aligned too."""
    step = ALIGNMENT // memory.buffer.dtype.itemsize
    outer = zip(memory.shape[:-1], memory.strides[:-1], strict=True)
    places = (memory.offset, *(stride for size, stride in outer if size != 1))
    is_aligned = all(expr.exactly(place, step) is not None for place in places)
    is_odd = sizes.is_static(memory.shape[-1]) and memory.shape[-1] % step != 0
    return b.suits_torch(memory, 1) and (is_aligned or is_odd)


def _compact(mask: Array, own: Shape) -> Array:
    """A mask that was spread from the shape `own`, less its repeats along all but the keys."""
    *lead, heads, queries, _ = (1, 1, 1, *own)
    varying = (sizes.product(lead), heads, queries)
    shape = [1 if kept == 1 else size for kept, size in zip(varying, mask.shape, strict=False)]
    return views.indexed(mask, (*shape, mask.shape[-1]), lambda index: index)


def _bias(mask: Array, dtype: torch.dtype) -> Array:
    """With aligned rows, or torch would copy it, expanded, in each layer. A finite entry stays
    finite, or a whole row of them would hide."""
    added, least, keys = products.additive(mask), torch.finfo(dtype).min, mask.shape[-1]

    def entry(index: Index) -> expr.Expr:
        x = added[index].to(torch.float32)
        return expr.where(x > -math.inf, maximum(x, least), x).to(dtype)

    bias = added if added.dtype == dtype else Computed(mask.shape, dtype, entry)
    length = sizes.floor_div(keys + _MASK_STEP - 1, _MASK_STEP) * _MASK_STEP
    return bias if expr.exactly(keys, _MASK_STEP) else _extended(bias, 3, length)


@backend.decomposition(ops.scaled_dot_product_attention)
def attention_written_out(
    node: fx.Node, *, query: Any, key: Any, value: Any, attn_mask: Any, scale: Any, **_: Any
) -> Any:
    *batch, _, depth = shape_of(key)
    if not _has_a_kernel(node) or (scale is None and not sizes.is_static(depth)):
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
