"""Pooling and resampling."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from acc import acc_ops as ops
from acc.ir.registry import OPS
from lowering import argument_in
from lowering.backends.onnx.onnx_builder import OnnxBuilder, Value, converter, is_float32
from lowering.backends.onnx.reductions import added_up
from lowering.kit.checks import is_number
from passes.shapes import shape_of, sizes

_WINDOW = is_number("kernel_size", "stride", "padding", "dilation")


def _is_batched(node: fx.Node) -> str | None:
    axes = len(node.kwargs.get("kernel_size") or node.kwargs["output_size"])  # type: ignore[arg-type]
    return None if len(shape_of(node)) == axes + 2 else "its input has no batch dim"


def _has_static_sides(node: fx.Node) -> str | None:
    static = sizes.is_static(*shape_of(node.kwargs["input"])[2:], *shape_of(node)[2:])
    return None if static else "the size of the image is dynamic"


def _fits_or_is_static(node: fx.Node) -> str | None:
    return _has_static_sides(node) if node.kwargs["ceil_mode"] else None


def _overhang(b: OnnxBuilder, input: Value, window: dict[str, Any]) -> list[int]:
    """The padding after each axis that holds the last window, so that ceil_mode is not needed."""
    if not window["ceil_mode"]:
        return list(window["padding"])
    dilation = window.get("dilation", [1] * len(window["stride"]))
    axes = zip(
        input.shape[2:],
        b.result.shape[2:],
        window["kernel_size"],
        window["stride"],
        window["padding"],
        dilation,
        strict=True,
    )
    return [max((out - 1) * s + d * (k - 1) + 1 - size - p, 0) for size, out, k, s, p, d in axes]


@converter(
    ops.max_pool1d,
    ops.max_pool2d,
    ops.max_pool3d,
    requires=[is_float32, _is_batched, _WINDOW, _fits_or_is_static],
    quantized=True,
)
def _max_pool(b: OnnxBuilder, *, input: Value, **window: Any) -> str:
    amounts = b.ints([0, 0, *window["padding"], 0, 0, *_overhang(b, input, window)])

    def pooled(x: str) -> str:
        padded = b.op("Pad", x, amounts, b.cast(-math.inf, torch.float32))
        return b.op(
            "MaxPool",
            padded,
            kernel_shape=window["kernel_size"],
            strides=window["stride"],
            dilations=window["dilation"],
        )

    # MaxPool drops a NaN, and starts from the least finite value. So the kinds are pooled too.
    kinds = b.where(
        b.op("IsNaN", input),
        1,
        b.where(b.op("Equal", input, b.cast(-math.inf, torch.float32)), -1, 0, torch.float32),
        torch.float32,
    )
    kind, zero = pooled(kinds), b.cast(0, torch.float32)
    result = b.where(b.op("Greater", kind, zero), math.nan, pooled(input), torch.float32)
    return b.where(b.op("Less", kind, zero), -math.inf, result, torch.float32)


@converter(
    ops.avg_pool1d,
    ops.avg_pool2d,
    ops.avg_pool3d,
    requires=[
        is_float32,
        _is_batched,
        _WINDOW,
        _fits_or_is_static,
        argument_in("divisor_override", None),
    ],
)
def _avg_pool(b: OnnxBuilder, *, input: Value, **window: Any) -> str:
    pads = [*window["padding"], *_overhang(b, input, window)]
    geometry = {"kernel_shape": window["kernel_size"], "strides": window["stride"], "pads": pads}
    if not window["ceil_mode"]:
        return b.op(
            "AveragePool", input, **geometry, count_include_pad=int(window["count_include_pad"])
        )
    # The mean of the cells inside the image, times the share that torch gives them.
    share = OPS[b.node.target].run(input=torch.ones(1, 1, *input.shape[2:]), **window)  # type: ignore[index]
    return b.op(
        "Mul",
        b.op("AveragePool", input, **geometry, count_include_pad=0),
        b.literal(share, torch.float32),
    )


def _is_global_or_static(node: fx.Node) -> str | None:
    return None if set(shape_of(node)[2:]) == {1} else _has_static_sides(node)


@converter(
    ops.adaptive_avg_pool1d,
    ops.adaptive_avg_pool2d,
    ops.adaptive_avg_pool3d,
    requires=[is_float32, _is_batched, _is_global_or_static],
)
def _adaptive_avg_pool(b: OnnxBuilder, *, input: Value, output_size: Any) -> str:
    if set(output_size) == {1}:
        return added_up(b, "ReduceMean", input, range(2, input.rank))
    if not any(size % out for size, out in zip(input.shape[2:], output_size, strict=True)):
        kernel = [size // out for size, out in zip(input.shape[2:], output_size, strict=True)]
        return b.op("AveragePool", input, kernel_shape=kernel, strides=kernel)
    result: str = input
    for dim, (size, out) in enumerate(zip(input.shape[2:], output_size, strict=True), start=2):
        spans = (
            b.narrow(result, dim, i * size // out, -(-(i + 1) * size // out)) for i in range(out)
        )
        result = b.op("Concat", *(b.reduce("ReduceMean", span, [dim]) for span in spans), axis=dim)
    return result


def _factors(node: fx.Node) -> list[Any]:
    """The scale that torch maps coordinates with, where it is not the ratio of the sizes."""
    kwargs: Any = node.kwargs
    if (
        kwargs["scale_factor"] is None
        or kwargs["recompute_scale_factor"]
        or kwargs["align_corners"]
    ):
        return []
    factor = kwargs["scale_factor"]
    return (
        list(factor) if isinstance(factor, tuple | list) else [factor] * (len(shape_of(node)) - 2)
    )


def _resizes_as_onnx_does(node: fx.Node) -> str | None:
    factors = _factors(node)
    whole = bool(factors) and all(isinstance(f, int | float) and f == int(f) for f in factors)
    if "nearest" in str(node.kwargs["mode"]):
        # torch multiplies by the reciprocal, and takes the pixel before if that is rounded down.
        alike = whole and all(
            torch.tensor(1 / f, dtype=torch.float32).item() >= 1 / f for f in factors
        )
        return None if alike else _has_static_sides(node)
    if whole or not factors:
        return None
    pairs = zip(shape_of(node.kwargs["input"])[2:], shape_of(node)[2:], factors, strict=True)
    exact = all(
        sizes.is_static(old) and new != old and int(torch.tensor(f) * old) == new
        for old, new, f in pairs
    )
    return None if exact else "ONNX would round its scale factor to another size"


@converter(
    ops.interpolate,
    requires=[
        is_float32,
        argument_in(
            "mode", "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic"
        ),
        argument_in("antialias", False),
        is_number("scale_factor"),
        _resizes_as_onnx_does,
    ],
)
def _interpolate(b: OnnxBuilder, *, input: Value, mode: str, **options: Any) -> str:
    factors = _factors(b.node)
    if "nearest" in mode and sizes.is_static(*input.shape[2:], *b.result.shape[2:]):
        # Ask torch which pixel each output takes, since the rounding of a ratio decides.
        result: str = input
        for dim in range(2, input.rank):
            ramp = torch.arange(input.shape[dim]).float().view(-1, *[1] * (input.rank - 1 - dim))
            taken = F.interpolate(ramp.expand(1, 1, *input.shape[2:]), mode=mode, **options)
            line = taken[0, 0].movedim(dim - 2, 0).reshape(b.result.shape[dim], -1)[:, 0]
            result = b.op("Gather", result, b.literal(line), axis=dim)
        return result
    target = (
        (b.literal([1, 1, *factors], torch.float32),) if factors else (None, b.ints(b.result.shape))
    )
    if "nearest" in mode:
        return b.op(
            "Resize",
            input,
            None,
            *target,
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )
    coordinates = "align_corners" if options["align_corners"] else "half_pixel"
    kind = "cubic" if mode == "bicubic" else "linear"
    return b.op(
        "Resize", input, None, *target, mode=kind, coordinate_transformation_mode=coordinates
    )


@converter(ops.grid_sample, requires=[is_float32])
def _grid_sample(
    b: OnnxBuilder, *, input: Value, grid: Value, mode: str, padding_mode: str, align_corners: Any
) -> str:
    b.require_finite(grid)
    return b.op(
        "GridSample",
        input,
        grid,
        mode=mode.removeprefix("bi"),
        padding_mode=padding_mode,
        align_corners=int(bool(align_corners)),
    )
