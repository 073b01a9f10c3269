"""Convolutions in fewer bits: which format each gets, and its weights as narrow_conv.h has them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from acc import acc_ops as ops
from acc.ir import encodings, filters
from acc.ir.winograd import MOST_WHOLE_CHANNELS, Int16Filters
from lowering.backends.cpu import toolchain
from lowering.backends.cpu.converters import costs, layers, strips
from lowering.backends.cpu.converters.cpu_builder import CpuBuilder, backend
from lowering.loops import views
from lowering.loops.arrays import Array
from lowering.loops.ops import labelled
from lowering.loops.ops.pointwise import activated
from passes.core import analysis
from passes.core.builder import env_of
from passes.core.rewrite import require
from passes.core.work import work_by_op
from passes.shapes.inference import shape_of
from passes.shapes.sizes import Shape

_CODES = {"bf16": torch.bfloat16, "int16": torch.int16, "int8": torch.int8}
_HEADER_ROWS = {"bf16": 0, "int16": 1, "int8": 2}
_MOST_DEPTH = 2**16  # of a sum of integers: so many times 255 * 128 fits 32 bits
_WHOLE_WORD = 4  # the speedup of an instruction that adds four products of bytes in 32 bits
_WORTHWHILE = 1.1  # the least estimated gain, since an estimate may be off by that
_FRONT_END = 1 / 8  # of the linear layers' multiply-adds, at most
_LINE = 16  # words
# As costs.Arithmetic has them, measured on Zen 3. A bare tile only scales its sums.
_ROUNDING, _SCALING, _BARE_SCALING = 8, 7, 2


def format_for(layer: fx.Node, precision: str) -> dict[str, Any]:
    """The batch size has no say, or an image's result would depend on what it was sent with."""
    speedups = toolchain.toolchain().vectors.speedups
    name = "bf16" if precision == "bf16" else "int8"
    if name == "int8" and _is_a_front_end(layer.graph):
        name = "bf16"
        require(speedups[name] > 1, "the graph's convolutions are too little of its arithmetic")
    speedup = speedups["bf16" if name == "bf16" else "uint8"]
    require(speedup > 1, f"this processor has no fast instruction for {name}")
    refusal = _fits_the_kernels(layer, name)
    require(refusal is None, str(refusal))

    out_channels, channels, *kernel = shape_of(analysis.argument(layer, "weight"))
    env = env_of(layer.graph.owning_module)
    height, width = _in_2d([env.sample(size) or 1 for size in shape_of(layer)[-len(kernel) :]])
    stride = math.prod(analysis.argument(layer, "stride"))
    shape = costs.Convolution(1, height, width, channels, out_channels, _in_2d(kernel), stride)
    has_tiles = _fits_winograd((out_channels, channels, *kernel), layer.kwargs)
    narrow = _costs(shape, name, speedup, has_tiles)
    wide = shape.costs(costs.FP32, costs.FP32 if has_tiles else None)
    why = (
        "Winograd's algorithm is faster" if costs.cheapest(wide) else "it has few inputs or outputs"
    )
    require(min(narrow.values()) * _WORTHWHILE < min(wide.values()), why)
    return {"format": name} | ({"tile": tile} if (tile := costs.cheapest(narrow)) else {})


def _is_a_front_end(graph: fx.Graph) -> bool:
    """Whether its convolutions are a small part beside its linear layers, as a transformer's are.
    int8 would save little time on them, and all the later layers would carry their errors."""
    work = work_by_op(graph)
    linears = ops.linear, ops.fused_linear, ops.narrow_linear
    kinds = ops.conv1d, ops.conv2d, ops.fused_conv2d, ops.narrow_conv1d, ops.narrow_conv2d
    return sum(work[op] for op in kinds) < _FRONT_END * sum(work[op] for op in linears)


def _costs(
    shape: costs.Convolution, format: str, speedup: float, has_tiles: bool
) -> dict[int, float]:
    direct = costs.Arithmetic(speedup, _CODES[format].itemsize, _step(format), _ROUNDING, _SCALING)
    in_int16 = toolchain.toolchain().vectors.speedups["int16"]
    winograd = costs.Arithmetic(in_int16, torch.int16.itemsize, 1, _ROUNDING, _BARE_SCALING)
    return shape.costs(direct, winograd if has_tiles else None)


def _in_2d(along_axes: Sequence[Any]) -> tuple[Any, Any]:
    y, x = (1, *along_axes)[-2:]
    return y, x


def _step(format: str) -> int:
    return filters.STEP // _CODES[format].itemsize


def _fits_winograd(weight: Shape, window: Mapping[str, Any]) -> bool:
    out_channels, channels, *kernel = weight
    is_plain = (*kernel, *window["stride"], *window["dilation"]) == (3, 3, 1, 1, 1, 1)
    # Whole vectors on every target, since the graph may be exported for another.
    return is_plain and math.gcd(channels, out_channels) % _LINE == 0


def _fits_the_kernels(layer: fx.Node, format: Any = None) -> str | None:
    format, shape = format or layer.kwargs["format"], shape_of(analysis.argument(layer, "weight"))
    if layer.kwargs["groups"] != 1:
        return "it has groups"
    if format not in ("bf16", "int8"):
        return f"{format} is for linear layers"
    if layer.kwargs.get("tile") and not _fits_winograd(shape, layer.kwargs):
        return "Winograd's algorithm does not fit it"
    if format == "int8" and math.prod(shape[1:]) > _MOST_DEPTH:
        return "its sums could overflow"
    is_dilated = analysis.argument(layer, "dilation")[-1] > 1
    if format == "int8" and is_dilated and shape[1] % filters.STEP:
        return f"it is dilated, and its inputs are no multiple of {filters.STEP}"
    return None


def _words(values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return values.to(dtype).contiguous().view(-1).view(torch.int32).view(len(values), -1)


def _packed(codes: Tensor, scale: Tensor, format: str, run: int, panel: int) -> Tensor:
    """`run` is the taps that lie side by side in the input."""
    taps = codes.to(_CODES[format]).movedim(1, -1)
    if format == "bf16":
        taps = F.pad(taps, (0, -taps.shape[-1] % _step(format)))
    runs = taps.reshape(len(taps), -1, run * taps.shape[-1])
    depth = _words(F.pad(runs, (0, -runs.shape[2] % _step(format))), runs.dtype)
    header = [_words(scale)] if format != "bf16" else []
    if format == "int8":
        header.append(-runs.sum((1, 2), dtype=torch.int32)[:, None])
    return strips.cut(torch.cat([*header, depth], 1), panel)


def _rounded_panels(weight: Tensor, format: str, run: int, panel: int) -> Tensor:
    parts = encodings.encoded(format, weight)
    return _packed(parts[0], parts[-1], format, run, panel)


def _whole_panels(weight: Tensor, format: str, run: int, panel: int) -> Tensor:
    return _packed(weight, weight.new_ones(len(weight)), format, run, panel)


def _winograd_panels(weight: Tensor, format: str | None, m: int, panel: int) -> Tensor:
    """With no format, the weights are whole."""
    if format is None:
        codes, scale, factors = Int16Filters.whole(weight)
    else:
        rounded = encodings.encoded(format, weight).decoded(weight.shape)
        codes, scale, factors = Int16Filters.of(rounded, m)
    points = torch.cat([scale.view(torch.int32), codes.to(torch.int16).view(torch.int32)], 2)
    panels = strips.cut(points.transpose(0, 1).flatten(1), panel)
    return torch.cat(
        [F.pad(factors, (0, -len(factors) % _LINE)).view(torch.int32), panels.flatten()]
    )


def _convolved(
    b: CpuBuilder,
    input: Array,
    weight: Array,
    format: str,
    window: dict[str, Any],
    *,
    tile: int = 0,
    zero: int | None = None,
    **epilogue: Any,
) -> Array:
    out_channels, _, *kernel = weight.shape
    image, panel = layers.batched(input, weight), b.vectors.panel_for(out_channels)
    if format == "bf16" and (missing := -image.shape[-1] % _step(format)):
        # A step would otherwise take in the next pixel, and 0 times that may be NaN.
        margins = [(0, 0)] * (image.rank - 1) + [(0, missing)]
        image = views.padded(image, margins, 0, tuple(range(image.rank)))
    batch, *cells, channels = image.shape
    columns = -(-out_channels // panel) * panel
    if tile:
        name, points = "winograd_int16", (tile + 2) ** 2
        words = channels + -channels % _LINE + columns * points * (1 + channels // 2)
        stored = format if zero is None else None
        packed = b.derived((words,), torch.int32, _winograd_panels, weight, stored, tile, panel)
    else:
        name, run = f"conv_{format}", kernel[-1] if window["dilation"][-1] == 1 else 1
        steps = math.prod(kernel) // run * -(-run * channels // _step(format))
        words = columns * (_HEADER_ROWS[format] + steps * filters.STEP // 4)
        pack = _rounded_panels if zero is None else _whole_panels
        packed = b.derived((words,), torch.int32, pack, weight, format, run, panel)

    options = [window[name] for name in ("stride", "padding", "dilation")]
    places = [
        b.env.floor_div(size + 2 * padding - dilation * (taps - 1) - 1, stride) + 1
        for size, taps, stride, padding, dilation in zip(cells, kernel, *options, strict=True)
    ]
    fields = layers.axes(cells, places, kernel, *options)
    fields |= {"batch": batch, "groups": 1, "channels": channels, "out_channels": out_channels}
    fields |= {"panel": panel, "tile": tile, "is_whole": int(zero is not None), "zero": zero}
    image = views.reshaped(image, (batch, 1, *_in_2d(cells), channels))
    result = b.layer(name, fields, image, packed, (batch, *places, out_channels), **epilogue)
    return views.reshaped(
        views.moved(result, -1, 1), (*input.shape[: -len(kernel) - 1], out_channels, *places)
    )


@backend.converter(
    ops.narrow_conv1d, ops.narrow_conv2d, requires=[*layers.IS_A_CONVOLUTION, _fits_the_kernels]
)
@labelled
def _convolution(
    b: CpuBuilder,
    *,
    input: Array,
    weight: Array,
    bias: Array | None,
    format: str,
    tile: int = 0,
    residual: Array | None = None,
    activation: Any = None,
    **window: Any,
) -> Array:
    clamp, rest = layers.split_activation(activation)
    added: dict[str, Any] = {
        "bias": bias,
        "residual": residual and layers.batched(residual, weight),
    }
    return activated(
        _convolved(b, input, weight, format, window, tile=tile, clamp=clamp, **added), rest
    )


def whole_sums(b: CpuBuilder, input: Array, weight: Array, zero: int, **window: Any) -> Array:
    """The convolution, with one group, of floats that are whole numbers: inputs from `-zero` to
    `255 - zero`, and weights from -128 to 127. Like torch's, its sums wrap at 32 bits. They are
    exact, except that Winograd's are rounded as floats once they pass 2^22."""
    speedups, (out_channels, channels, *_) = b.vectors.speedups, weight.shape
    if speedups["uint8"] == _WHOLE_WORD:
        return _convolved(b, input, weight, "int8", window, zero=zero)
    tile = 0
    if _fits_winograd(weight.shape, window) and channels <= MOST_WHOLE_CHANNELS:
        sides = zip(input.shape[-2:], window["padding"], strict=True)
        height, width = (b.sample(side) + 2 * padding - 2 for side, padding in sides)
        shape = costs.Convolution(1, height, width, channels, out_channels)
        each = _costs(shape, "int16", speedups["int16"], has_tiles=True)
        tile = 2 if each.get(2, math.inf) < each[0] else 0
    return _convolved(b, input, weight, "int16", window, tile=tile, zero=zero)
