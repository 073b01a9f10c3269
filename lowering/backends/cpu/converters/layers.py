"""Converters for linear layers and convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from acc import acc_ops as ops
from lowering import is_weight
from lowering.backends.cpu.converters import costs, packing
from lowering.backends.cpu.converters.cpu_builder import NO_AXIS, NO_CLAMP, CpuBuilder, backend
from lowering.loops import views
from lowering.loops.arrays import Array
from lowering.loops.loop_builder import are_weights, is_empty
from lowering.loops.ops import labelled, products
from lowering.loops.ops.movement import Axis, overlapped
from lowering.loops.ops.pointwise import activated
from lowering.loops.ops.table import has_fixed_window, is_floating, is_never_empty

_IS_A_CONVOLUTION = [is_floating, is_weight("weight"), is_never_empty("weight"), has_fixed_window]


def _split(activation: Any) -> tuple[Sequence[float], Any]:
    """(the clamp that a kernel applies itself, what is left for its epilogue)."""
    match activation:
        case ("relu", _):
            return (0, math.inf), None
        case ("hardtanh", {"min_val": low, "max_val": high}):
            return (low, high), None
    return NO_CLAMP, activation


@backend.converter(ops.linear, ops.fused_linear)
@labelled
def _linear(b: CpuBuilder, *, input: Array, weight: Array, bias: Any, **epilogue: Any) -> Array:
    is_plain = weight.rank == 2 and (bias is None or bias.shape == weight.shape[:1])
    is_float = input.dtype.is_floating_point
    if not (is_plain and is_float and are_weights(weight)) or is_empty(input, weight):
        return products.linear(b, input=input, weight=weight, bias=bias, **epilogue)
    clamp, rest = _split(epilogue.get("activation"))
    return activated(
        b.linear(input, weight, bias=bias, residual=epilogue.get("residual"), clamp=clamp), rest
    )


def _batched(array: Array, weight: Array) -> Array:
    """[batch][places...][channel]"""
    return views.moved(views.reshaped(array, (1, *array.shape)[-weight.rank :]), 1, -1)


@backend.converter(
    ops.conv1d,
    ops.conv2d,
    ops.conv3d,
    ops.fused_conv2d,
    requires=_IS_A_CONVOLUTION,
)
@labelled
def _convolution(
    b: CpuBuilder,
    *,
    input: Array,
    weight: Array,
    bias: Array | None,
    groups: int,
    residual: Array | None = None,
    activation: Any = None,
    **window: Any,
) -> Array:
    out_channels, channels, *kernel = weight.shape
    image, padding = _batched(input, weight), window["padding"]
    if groups == 1 and channels < b.vectors.lanes and any(padding):
        # With the padding made real, a row of the kernel is one long run, not several tiny ones.
        margins = [(0, 0), *((cells, cells) for cells in padding), (0, 0)]
        image, padding = (
            views.padded(image, margins, 0, tuple(range(image.rank))),
            (0,) * len(kernel),
        )
    batch, *cells, all_channels = image.shape
    places = b.result.shape[-len(kernel) :]
    axes = zip(cells, places, kernel, window["stride"], padding, window["dilation"], strict=True)
    fields: dict[str, Any] = dict(zip("zyx", [NO_AXIS, NO_AXIS, *axes][-3:], strict=True))
    fields |= {"batch": batch, "groups": groups, "channels": channels}
    fields |= {"out_channels": out_channels // groups}
    name, packed = _algorithm(b, weight, fields)
    late_residual = residual if name == "depthwise" else None  # it joins the epilogue
    clamp, rest = (NO_CLAMP, activation) if late_residual else _split(activation)
    result = b.layer(
        name,
        fields,
        views.reshaped(image, (batch, *(1, 1, *cells)[-3:], all_channels)),
        packed,
        (batch, *places, out_channels),
        bias=bias,
        residual=_batched(residual, weight) if residual and not late_residual else None,
        clamp=clamp,
    )
    result = views.reshaped(views.moved(result, -1, 1), b.result.shape)
    return activated(products.summed(result, late_residual), rest)


def _algorithm(b: CpuBuilder, weight: Array, job: dict[str, Any]) -> tuple[str, Array]:
    """The kernel for a job, which is completed here, and its weights."""
    groups, channels, out_channels = job["groups"], job["channels"], job["out_channels"]
    lanes, is_flat = b.vectors.lanes, job["z"] == NO_AXIS
    if is_flat and groups > 1 and channels == out_channels and lanes // 2 % channels == 0:
        return "depthwise", packing.depthwise(b, weight, lanes)
    panel = job["panel"] = b.vectors.panel_for(out_channels)
    (_, height, *y), (_, width, *x) = job["y"], job["x"]
    is_3x3 = is_flat and all(
        (k, stride, dilation) == (3, 1, 1) for k, stride, _, dilation in (y, x)
    )
    if is_3x3 and groups == 1 and channels % lanes == out_channels % lanes == 0:
        images, height, width = map(b.sample, (job["batch"], height, width))
        if tile := costs.winograd_tile(images, height, width, channels, out_channels):
            job["tile"] = tile
            return "winograd", packing.winograd(b, weight, tile, panel)
    return "conv", packing.direct(b, weight, groups, panel)


@backend.converter(
    ops.conv_transpose1d,
    ops.conv_transpose2d,
    ops.conv_transpose3d,
    requires=_IS_A_CONVOLUTION,
)
@labelled
def _transposed(
    b: CpuBuilder, *, input: Array, weight: Array, bias: Array | None, groups: int, **window: Any
) -> Array:
    """A product gives each pixel's patch of the output, and a loop adds up the patches."""
    _, out_channels, *kernel = weight.shape
    rank, image = len(kernel), _batched(input, weight)
    batch, *places, channels = image.shape
    pixels, columns = batch * math.prod(places), out_channels * math.prod(kernel)
    panel = b.vectors.panel_for(columns)
    fields = {"batch": 1, "groups": groups, "channels": channels // groups, "out_channels": columns}
    fields |= {"z": NO_AXIS, "y": NO_AXIS, "x": (pixels, pixels, 1, 1, 0, 1), "panel": panel}
    patches = b.layer(
        "conv",
        fields,
        views.reshaped(image, (1, 1, 1, pixels, channels)),
        packing.direct(b, weight, groups, panel, is_transposed=True),
        (pixels, groups * columns),
    )
    patches = views.reshaped(patches, (batch, *places, groups, *kernel, out_channels))
    taps = range(rank + 2, 2 * rank + 2)
    patches = views.permuted(patches, (0, rank + 1, -1, *taps, *range(1, rank + 1)))
    geometry = (window[name] for name in ("stride", "padding", "dilation"))
    summed = overlapped(patches, list(map(Axis, b.result.shape[-rank:], kernel, *geometry)))
    bias = bias and views.reshaped(bias, (*bias.shape, *[1] * rank))
    return products.summed(views.reshaped(summed, b.result.shape), bias)
