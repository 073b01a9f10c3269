"""Converters that call the hand-written kernels: convolution, linear layers and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from acc import acc_ops as ops
from lowering import Weights, argument_in, is_weight, rank_in
from lowering.backends.cpu import costs, packing
from lowering.backends.cpu.builder import CpuBuilder, Operand, backend
from lowering.backends.cpu.emit import number
from lowering.backends.cpu.memory import CHANNELS_LAST, View
from passes.shapes import shape_of, sizes
from passes.shapes.sizes import Shape

_Pair = Sequence[Any]


def _window(builder: CpuBuilder, shape: Shape, out_shape: Shape, *geometry: _Pair) -> str:
    """An `acc_window`, from NCHW shapes and the kernel, stride, padding and dilation."""

    def braced(*values: Any) -> str:
        return f"{{{', '.join(map(builder.c.size, values))}}}"

    y, x = (braced(*axis) for axis in zip(shape[2:], out_shape[2:], *geometry, strict=True))
    return f"&(acc_window){braced(shape[0], shape[1], out_shape[1])[:-1]}, {y}, {x}}}"


def _bounds(activation: Any) -> tuple[float, float] | None:
    """The clamp that an activation is, if it is one."""
    name, options = activation or ("identity", {})
    if name == "hardtanh":
        return options["min_val"], options["max_val"]
    return {"identity": (-math.inf, math.inf), "relu": (0.0, math.inf)}.get(name)


def _fits_the_epilogue(node: fx.Node) -> str | None:
    kwargs: Any = node.kwargs
    if _bounds(kwargs.get("activation")) is None:
        return f"its activation is {kwargs['activation'][0]}"
    weight = shape_of(kwargs["weight"])
    if kwargs["bias"] is not None and shape_of(kwargs["bias"]) != weight[:1]:
        return "its bias is not one value a channel"
    return "its weight is empty" if 0 in weight else None


def _product(
    builder: CpuBuilder,
    window: str,
    tile: int | None,
    input: View,
    out: View,
    layer: dict[str, Any],
) -> View:
    """Call the direct kernel, or Winograd's if there is a `tile`."""
    weight, bias, panel = layer["weight"], layer["bias"], builder.panel

    def pack(weights: Weights) -> torch.Tensor:
        tensor = weights[weight]
        return packing.winograd(tensor, tile, panel) if tile else packing.direct(tensor, panel)

    def pack_bias(weights: Weights) -> torch.Tensor:
        zeros = torch.zeros(weight.shape[0], dtype=torch.float32, device="cpu")
        return packing.padded(weights[bias] if bias else zeros, panel)

    packed = builder.packed((weight, tile), pack)
    biases = builder.packed(("bias", bias or weight.shape[0]), pack_bias)
    residual = layer.get("residual") and builder.dense(layer["residual"], layer["order"])
    low, high = map(number, _bounds(layer.get("activation")) or ())
    kernel, shape = ("acc_winograd", f"{window}, {tile}") if tile else ("acc_conv", window)

    def call() -> str:
        at = builder.c.pointer
        epilogue = f"&(acc_epilogue){{{at(biases)}, {at(residual)}, {low}, {high}}}"
        return f"{kernel}(team, {shape},\n    {at(input)}, {at(packed)},\n    {epilogue}, {at(out)}, scratch);"

    builder.step([input, residual, out], call, scratch=f"{kernel}_scratch({shape}, threads)")
    return out


_IS_A_LAYER = [is_weight("weight", "bias"), _fits_the_epilogue]


@backend.converter(ops.linear, ops.fused_linear, requires=[rank_in("weight", 2), *_IS_A_LAYER])
def _linear(builder: CpuBuilder, *, input: Operand, **layer: Any) -> View:
    out = builder.allocate(builder.result.shape)
    rows = sizes.product(out.shape[:-1])
    shapes = [(rows, features, 1, 1) for features in reversed(layer["weight"].shape)]
    window = _window(builder, *shapes, (1, 1), (1, 1), (0, 0), (1, 1))
    return _product(builder, window, None, builder.dense(input), out, layer | {"order": None})


@backend.converter(
    ops.conv2d,
    ops.fused_conv2d,
    requires=[rank_in("input", 4), argument_in("groups", 1), *_IS_A_LAYER],
)
def _conv2d(
    builder: CpuBuilder,
    *,
    input: Operand,
    stride: _Pair,
    padding: _Pair,
    dilation: _Pair,
    **layer: Any,
) -> View:
    out_channels, channels, *kernel = layer["weight"].shape
    if channels < builder.lanes and any(padding) and dilation[1] == 1:
        # With the padding made real, a row of the kernel is one long run, not several tiny ones.
        image, padding = _padded(builder, builder.view(input), padding), (0, 0)
    else:
        image = builder.dense(input, CHANNELS_LAST)
    out = builder.allocate(builder.result.shape, CHANNELS_LAST)
    tile = None
    whole_vectors = channels % builder.lanes == out_channels % builder.lanes == 0
    if (*kernel, *stride, *dilation) == (3, 3, 1, 1, 1, 1) and whole_vectors:
        images, _, height, width = map(builder.sample, out.shape)
        tile = costs.winograd_tile(images, height, width, channels, out_channels)
    window = _window(builder, image.shape, out.shape, kernel, stride, padding, dilation)
    return _product(builder, window, tile, image, out, layer | {"order": CHANNELS_LAST})


def _padded(builder: CpuBuilder, image: View, padding: _Pair) -> View:
    batch, channels, height, width = image.shape
    shape = (batch, channels, height + 2 * padding[0], width + 2 * padding[1])
    canvas = builder.loop(builder.allocate(shape, CHANNELS_LAST), "0")
    builder.loop(canvas.narrowed(2, padding[0], height).narrowed(3, padding[1], width), "x0", image)
    return canvas


@backend.converter(
    ops.max_pool2d,
    ops.avg_pool2d,
    ops.adaptive_avg_pool2d,
    requires=[rank_in("input", 4), argument_in("divisor_override", None)],
)
def _pool(builder: CpuBuilder, *, input: Operand, **options: Any) -> View:
    if builder.node.target is ops.max_pool2d:
        kind = "ACC_POOL_MAX"
    elif builder.node.target is ops.avg_pool2d:
        kind = "ACC_POOL_MEAN_WITH_PADDING" if options["count_include_pad"] else "ACC_POOL_MEAN"
    else:
        kind = "ACC_POOL_ADAPTIVE_MEAN"
    image = builder.dense(input, CHANNELS_LAST)
    out = builder.allocate(builder.result.shape, CHANNELS_LAST)
    geometry = (
        options.get(name, (1, 1)) for name in ("kernel_size", "stride", "padding", "dilation")
    )
    window, at = _window(builder, image.shape, out.shape, *geometry), builder.c.pointer
    builder.step(
        [image, out], lambda: f"acc_pool(team, {window},\n    {kind}, {at(image)}, {at(out)});"
    )
    return out
