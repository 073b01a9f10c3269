"""Layers in fewer bits: which format each gets, and its weights as narrow/narrow.h has them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from acc import acc_ops as ops
from acc.ir import rounding
from lowering.backends.cpu import toolchain
from lowering.backends.cpu.converters import layers, narrow_convolutions
from lowering.backends.cpu.converters.cpu_builder import NO_AXIS, CpuBuilder, axis, backend
from lowering.loops import views
from lowering.loops.arrays import Array
from lowering.loops.ops import labelled
from lowering.loops.ops.pointwise import activated
from passes.core import analysis
from passes.core.rewrite import require
from passes.shapes import sizes
from passes.shapes.inference import shape_of
from passes.shapes.sizes import Shape

_LEAST_CHANNELS = 16  # with fewer, narrowing the input takes longer than it saves
_MOST_DEPTH = 2**16  # of a sum of integers: so many times 254 * 127 fits 32 bits


def _words(values: Tensor, dtype: torch.dtype) -> Tensor:
    """From [out][in][taps...] to [out][word of depth], with zeros to fill each tap's last word."""
    taps = values.to(dtype).movedim(1, -1)
    padded = F.pad(taps, (0, -taps.shape[-1] % (4 // dtype.itemsize)))
    return padded.reshape(-1).view(torch.int32).view(len(values), -1)


def _panels(columns: Tensor, panel: int) -> Tensor:
    """From [out][row] to [panel][row][column of the panel]."""
    padded = F.pad(columns, (0, 0, 0, -len(columns) % panel))
    return padded.unflatten(0, (-1, panel)).mT


def _header(codes: Tensor, scale: Tensor) -> Tensor:
    sums = codes.flatten(1).sum(1).int()  # exact, since they are under 2^24
    return torch.stack([scale.flatten().view(torch.int32), sums], 1)


def _pack_bf16(weight: Tensor, panel: int) -> Tensor:
    return _panels(_words(weight, torch.bfloat16), panel)


def _pack_int8(weight: Tensor, panel: int) -> Tensor:
    codes, scale = rounding.int8_weights(weight, tuple(range(1, weight.dim())))
    return _panels(torch.cat([_header(codes, scale), _words(codes, torch.int8)], 1), panel)


def _pack_int4(weight: Tensor, panel: int) -> Tensor:
    nibbles = rounding.Nibbles.of(weight)
    low, high = nibbles.levels.byte().view(len(weight), -1, 2, 4).unbind(2)
    levels = _panels(_words((low | high << 4).flatten(1), torch.uint8), panel)
    pairs = _panels((nibbles.step + 256 * nibbles.base).short().flatten(1), panel)
    pairs = pairs.reshape(-1).view(torch.int32).view(*pairs.shape[:2], -1)
    groups = torch.cat([pairs, levels.reshape(*pairs.shape[:2], -1)], 2)
    header = _panels(_header(nibbles.codes, nibbles.scale), panel)
    return torch.cat([header.flatten(1), groups.flatten(1)], 1)


@dataclass(frozen=True)
class NarrowFormat:
    """A kernel of its name runs it. narrow/table.c has the other half of each row."""

    pack: Callable[[Tensor, int], Tensor]
    tile: str  # the format whose products it uses
    unit: int  # channels are padded to a multiple of it
    bytes: int  # that so many weights take
    header: int  # bytes for each output

    def packed(self, b: CpuBuilder, weight: Array, panel: int) -> Array:
        out_channels, channels, *kernel = weight.shape
        column = self.header + math.prod(kernel) * -(-channels // self.unit) * self.bytes
        count = -(-out_channels // panel) * panel * column // 4
        return b.derived((count,), torch.int32, self.pack, weight, panel)


NARROW_FORMATS = {
    "bf16": NarrowFormat(_pack_bf16, "bf16", 2, 4, 0),
    "int8": NarrowFormat(_pack_int8, "int8", 4, 4, 8),
    "int4": NarrowFormat(_pack_int4, "int8", rounding.GROUP, rounding.GROUP // 2 + 2, 8),
}


def _format_for(layer: fx.Node, precision: str) -> str:
    """The batch size has no say, or a row's result would depend on what it was sent with."""
    out_channels, channels, *kernel = shape_of(analysis.argument(layer, "weight"))
    if kernel:
        return narrow_convolutions.format_for(layer, precision)
    name = precision
    chosen, vectors = NARROW_FORMATS[name], toolchain.toolchain().vectors
    speedup = vectors.speedups[chosen.tile]
    require(name != "bf16" or speedup > 1, "this processor has no instruction for bf16")
    refusal = _fits_the_kernels(layer, name)
    require(refusal is None, str(refusal))
    require(min(channels, out_channels) >= _LEAST_CHANNELS, "it has few inputs or outputs")
    return name


def _fits_the_kernels(layer: fx.Node, format: Any = None) -> str | None:
    format, shape = format or layer.kwargs["format"], shape_of(analysis.argument(layer, "weight"))
    if NARROW_FORMATS[format].tile == "int8" and math.prod(shape[1:]) > _MOST_DEPTH:
        return "its sums could overflow"
    return None


backend.precisions, backend.format_for = tuple(NARROW_FORMATS), _format_for
_IS_A_LAYER = [*layers.IS_A_CONVOLUTION, _fits_the_kernels]


def _layer(
    b: CpuBuilder,
    format: str,
    image: Array,
    weight: Array,
    axes: dict[str, Any],
    shape: Shape,
    **epilogue: Any,
) -> Array:
    """`image` is [batch][y][x][channel]."""
    batch, *cells, channels = image.shape
    panel = b.vectors.panel_for(shape[-1])
    fields = {"batch": batch, "groups": 1, "channels": channels, "out_channels": shape[-1]}
    fields |= axes | {"panel": panel, "tile": None}
    image = views.reshaped(image, (batch, 1, *cells, channels))
    packed = NARROW_FORMATS[format].packed(b, weight, panel)
    return b.layer(format, fields, image, packed, shape, **epilogue)


@backend.converter(ops.narrow_linear, requires=_IS_A_LAYER)
@labelled
def _linear(
    b: CpuBuilder, *, input: Array, weight: Array, format: str, activation: Any, **added: Any
) -> Array:
    rows = sizes.product(input.shape[:-1])
    image = views.reshaped(input, (1, 1, rows, weight.shape[1]))
    axes = {"z": NO_AXIS, "y": NO_AXIS, "x": axis(rows, rows)}
    clamp, rest = layers.split_activation(activation)
    shape = (*input.shape[:-1], weight.shape[0])
    return activated(_layer(b, format, image, weight, axes, shape, clamp=clamp, **added), rest)
