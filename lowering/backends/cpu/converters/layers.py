"""Converters for linear layers and convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from acc import acc_ops as ops
from lowering import is_weight
from lowering.backends.cpu.converters import costs, packing
from lowering.backends.cpu.converters.cpu_builder import (
    NO_AXIS,
    NO_CLAMP,
    CpuBuilder,
    axis,
    backend,
)
from lowering.loops import views
from lowering.loops.arrays import Array, Operand, Strided
from lowering.loops.loop_builder import are_weights, is_empty
from lowering.loops.ops import labelled, products
from lowering.loops.ops.pointwise import activated
from lowering.loops.ops.table import has_fixed_window, is_floating, is_never_empty
from passes.shapes import sizes
from passes.shapes.sizes import Size

IS_A_CONVOLUTION = [is_floating, is_weight("weight"), is_never_empty("weight"), has_fixed_window]


def split_activation(activation: Any) -> tuple[Sequence[float], Any]:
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
    is_layer = is_plain and is_float and are_weights(weight) and not is_empty(input, weight)
    if not is_layer or costs.is_thin(
        sizes.product(input.shape[:-1]), *weight.shape[::-1], is_packed=True
    ):
        return products.linear(b, input=input, weight=weight, bias=bias, **epilogue)
    clamp, rest = split_activation(epilogue.get("activation"))
    return activated(
        b.linear(input, weight, bias=bias, residual=epilogue.get("residual"), clamp=clamp), rest
    )


def batched(array: Array, weight: Array) -> Array:
    """[batch][places...][channel]"""
    return views.moved(views.reshaped(array, (1, *array.shape)[-weight.rank :]), 1, -1)


def axes(*each: Sequence[Size]) -> dict[str, Any]:
    """The z, y and x of a job, from a sequence for each argument of `axis`."""
    return dict(zip("zyx", [NO_AXIS, NO_AXIS, *map(axis, *each)][-3:], strict=True))


@backend.converter(
    ops.conv1d,
    ops.conv2d,
    ops.conv3d,
    ops.fused_conv2d,
    requires=IS_A_CONVOLUTION,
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
    image, padding = batched(input, weight), window["padding"]
    copies = out_channels // groups
    if groups > 1 and channels == 1 and 1 < copies < b.vectors.lanes // 2 and len(kernel) < 3:
        # A group would fill little of a vector. With each input repeated, it is depthwise.
        image = views.mapped(image, image.rank - 1, out_channels, lambda at: at // copies)
        groups = out_channels
    if groups == 1 and channels < b.vectors.lanes and any(padding):
        # With the padding made real, a row of the kernel is one long run, not several tiny ones.
        margins = [(0, 0), *((cells, cells) for cells in padding), (0, 0)]
        image, padding = (
            views.padded(image, margins, 0, tuple(range(image.rank))),
            (0,) * len(kernel),
        )
    batch, *cells, all_channels = image.shape
    places = b.result.shape[-len(kernel) :]
    fields = axes(cells, places, kernel, window["stride"], padding, window["dilation"])
    fields |= {"batch": batch, "groups": groups, "channels": channels}
    fields |= {"out_channels": out_channels // groups, "panel": None}
    name, packed = _algorithm(b, weight, fields)
    late_residual = residual if name == "depthwise" else None  # it joins the epilogue
    clamp, rest = (NO_CLAMP, activation) if late_residual else split_activation(activation)
    result = b.layer(
        name,
        fields,
        views.reshaped(image, (batch, *(1, 1, *cells)[-3:], all_channels)),
        packed,
        (batch, *places, out_channels),
        bias=bias,
        residual=batched(residual, weight) if residual and not late_residual else None,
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
    y, x = job["y"], job["x"]
    is_3x3 = is_flat and all((a["kernel"], a["stride"], a["dilation"]) == (3, 1, 1) for a in (y, x))
    if is_3x3 and groups == 1 and channels % lanes == out_channels % lanes == 0:
        images, height, width = map(b.sample, (job["batch"], y["out_size"], x["out_size"]))
        shape = costs.Convolution(images, height, width, channels, out_channels)
        if tile := costs.cheapest(shape.costs(costs.FP32, costs.FP32)):
            job["tile"] = tile
            return "winograd", packing.winograd(b, weight, tile, panel)
    return "conv", packing.direct(b, weight, groups, panel)


@backend.converter(
    ops.conv_transpose1d,
    ops.conv_transpose2d,
    ops.conv_transpose3d,
    requires=IS_A_CONVOLUTION,
)
@labelled
def _transposed(
    b: CpuBuilder, *, input: Array, weight: Array, bias: Array | None, groups: int, **window: Any
) -> Array:
    _, out_channels, *kernel = weight.shape
    image, places = batched(input, weight), b.result.shape[-len(kernel) :]
    batch, *cells, channels = image.shape
    panel, packed = _transposed_weights(b, weight, groups)
    job = axes(cells, places, kernel, window["stride"], window["padding"], window["dilation"])
    job |= {"batch": batch, "groups": groups, "channels": channels // groups, "panel": panel}
    job |= {"input": views.as_matrix(image), "out_channels": out_channels, "bias": bias}
    job |= {"weights": Operand(packed, Strided.is_dense)}
    pixels, width = sizes.product((batch, *places)), groups * out_channels
    # Over narrow pixels, a loop of its own has whole vectors and an epilogue has not.
    is_wide = width >= b.vectors.lanes
    (result,) = b.launch("transposed", job, takes_epilogue=is_wide, output=(pixels, width))
    result = views.moved(views.reshaped(result, (batch, *places, width)), -1, 1)
    return views.reshaped(result, b.result.shape)


def _transposed_weights(b: CpuBuilder, weight: Array, groups: int) -> tuple[int, Array]:
    """The job's panel, and its weights."""
    channels, out_channels, *kernel = weight.shape
    if channels == groups > 1 and out_channels == 1:
        return 0, packing.depthwise(b, weight, b.vectors.lanes)
    panel = b.vectors.panel_for(out_channels * math.prod(kernel))
    if out_channels > panel and out_channels % b.vectors.panel_for(out_channels) == 0:
        panel = b.vectors.panel_for(out_channels)  # so that threads can split the channels
    return panel, packing.direct(b, weight, groups, panel, is_transposed=True)
