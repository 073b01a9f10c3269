"""Convolutions in fewer bits: which format each gets, and its converter."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from acc import acc_ops as ops
from acc.ir import rounding
from lowering.backends.cpu import toolchain
from lowering.backends.cpu.converters import costs, layers
from lowering.backends.cpu.converters.cpu_builder import CpuBuilder, backend
from lowering.loops import views
from lowering.loops.arrays import Array
from lowering.loops.ops import labelled
from lowering.loops.ops.pointwise import activated
from passes.core import analysis
from passes.core.builder import env_of
from passes.core.rewrite import require
from passes.shapes.inference import shape_of

_LEAST_CHANNELS = 16  # with fewer, narrowing the input takes longer than it saves
_MOST_DEPTH = 2**16  # of a sum of integers: so many times 254 * 127 fits 32 bits
_PER_WORD = {"bf16": 2, "int8": 4}


def format_for(layer: fx.Node, precision: str) -> str:
    """The batch size has no say, or an image's result would depend on what it was sent with."""
    out_channels, channels, *kernel = shape_of(analysis.argument(layer, "weight"))
    name, vectors = "bf16" if precision == "bf16" else "int8", toolchain.toolchain().vectors
    speedup = vectors.speedups[name]
    require(name != "bf16" or speedup > 1, "this processor has no instruction for bf16")
    refusal = _fits_the_kernels(layer, name)
    require(refusal is None, str(refusal))
    require(min(channels, out_channels) >= _LEAST_CHANNELS, "it has few inputs or outputs")
    window = kernel, layer.kwargs.get("stride"), layer.kwargs.get("dilation")
    if window == ([3, 3], (1, 1), (1, 1)) and math.gcd(channels, out_channels) % vectors.lanes == 0:
        env = env_of(layer.graph.owning_module)
        height, width = (env.sample(size) or 0 for size in shape_of(layer)[-2:])
        direct = costs.Direct(speedup, 4 / _PER_WORD[name])
        tile = costs.winograd_tile(1, height, width, channels, out_channels, direct)
        require(tile is None, "Winograd's algorithm is faster")
    return name


def _fits_the_kernels(layer: fx.Node, format: Any = None) -> str | None:
    format, shape = format or layer.kwargs["format"], shape_of(analysis.argument(layer, "weight"))
    if layer.kwargs["groups"] != 1:
        return "it has groups"
    if format not in _PER_WORD:
        return f"{format} is for linear layers"
    if format == "int8" and math.prod(shape[1:]) > _MOST_DEPTH:
        return "its sums could overflow"
    return None


def _packed(weight: Tensor, format: str, panel: int) -> Tensor:
    codes, scale = rounding.ROUNDINGS[format].weights(weight, (1, 2, 3))
    taps = codes.to(torch.int8 if format == "int8" else torch.bfloat16).movedim(1, -1)
    taps = F.pad(taps, (0, -taps.shape[-1] % _PER_WORD[format]))
    words = taps.reshape(-1).view(torch.int32).view(len(weight), -1)
    if format == "int8":
        header = [scale.flatten().view(torch.int32), codes.flatten(1).sum(1).int()]
        words = torch.cat([torch.stack(header, 1), words], 1)
    return F.pad(words, (0, 0, 0, -len(words) % panel)).unflatten(0, (-1, panel)).mT


@backend.converter(ops.narrow_conv2d, requires=[*layers.IS_A_CONVOLUTION, _fits_the_kernels])
@labelled
def _convolution(
    b: CpuBuilder,
    *,
    input: Array,
    weight: Array,
    bias: Array | None,
    format: str,
    residual: Array | None,
    activation: Any,
    **window: Any,
) -> Array:
    image, places = layers.batched(input, weight), b.result.shape[-2:]
    options = (window[name] for name in ("stride", "padding", "dilation"))
    axes = layers.axes(image.shape[1:3], places, weight.shape[2:], *options)
    clamp, rest = layers.split_activation(activation)
    shape = (image.shape[0], *places, weight.shape[0])
    added = {"bias": bias, "residual": residual and layers.batched(residual, weight)}
    batch, *cells, channels = image.shape
    panel = b.vectors.panel_for(shape[-1])
    fields = {"batch": batch, "groups": 1, "channels": channels, "out_channels": shape[-1]}
    fields |= axes | {"panel": panel, "tile": None}
    image = views.reshaped(image, (batch, 1, *cells, channels))
    words = math.prod(weight.shape[2:]) * -(-channels // _PER_WORD[format]) + 2 * (format == "int8")
    count = -(-shape[-1] // panel) * panel * words
    packed = b.derived((count,), torch.int32, _packed, weight, format, panel)
    result = b.layer(f"conv_{format}", fields, image, packed, shape, clamp=clamp, **added)
    return activated(views.reshaped(views.moved(result, -1, 1), b.result.shape), rest)
