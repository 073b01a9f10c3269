"""Convolutions that first round their input and their weight. Only passes create them.

In int8 each image has a scale, or each pixel if the kernel sees no other.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from acc.acc_ops._arguments import Ints
from acc.acc_ops.fused import Activation, _epilogue
from acc.ir import encodings, filters, rounding, winograd
from acc.ir.registry import acc_op


def _convolved(
    input: Tensor, weight: Tensor, bias: Tensor | None, format: str, tile: int = 0, **window: Any
) -> Tensor:
    if not weight.numel() or not (bias is None or bias.shape == weight.shape[:1]):
        raise ValueError("a narrow convolution needs weights, and one bias for each output")
    axes = len(window["stride"])
    convolve = F.conv1d if axes == 1 else F.conv2d
    if rounding.is_off() or input.is_meta or not input.numel():
        return convolve(input, weight, bias, **window)
    parts, channels = encodings.encoded(format, weight), (-1, *[1] * axes)
    if tile:
        points = winograd.Int16Filters.of(parts.decoded(weight.shape).to(input.dtype), tile)
        product = points.convolved(input.reshape(-1, *input.shape[-3:]), window["padding"])
        product = product.reshape(*input.shape[:-3], *product.shape[1:])
    elif format == "bf16":
        product = convolve(input.bfloat16().to(input.dtype), parts.values.to(input.dtype), **window)
    else:
        is_pointwise = weight.shape[2:].numel() == 1 and not any(window["padding"])
        x = filters.int8_inputs(input, (-1 - axes,) if is_pointwise else tuple(range(-1 - axes, 0)))
        sums = convolve(x.codes, parts.codes.to(input.dtype), **window)
        places: Any = (..., *(slice(None, None, stride) for stride in window["stride"]))
        product = sums * parts.scale.view(channels) * x.scale[places]
    return product if bias is None else product + bias.view(channels)


@acc_op()
def narrow_conv1d(
    *,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
    format: str,
) -> Tensor:
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _convolved(input, weight, bias, format, 0, **window)


@acc_op()
def narrow_conv2d(
    *,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
    format: str,
    tile: int = 0,
    residual: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """With a `tile`, the rounded weight goes through Winograd's algorithm in 16-bit integers."""
    if tile and (weight.shape[2:], *stride, *dilation, groups) != ((3, 3), 1, 1, 1, 1, 1):
        raise ValueError("Winograd's algorithm needs a plain 3x3 kernel")
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _epilogue(_convolved(input, weight, bias, format, tile, **window), residual, activation)
