"""Convolutions, pooling and resampling: the ops that move a window over an image."""

from __future__ import annotations

from typing import Any

from passes.shapes.env import MisfitError, Shaped, ShapeEnv
from passes.shapes.rules.scalars import scaled
from passes.shapes.rules.table import (
    require_at_least,
    require_one_of,
    require_rank,
    require_shape,
    rule,
    shaped,
    with_residual,
)
from passes.shapes.sizes import Shape, Size, product

_LEAST = {"kernel": 1, "stride": 1, "padding": 0, "dilation": 1}
_RANKS_OF_MODES = {"linear": 3, "bilinear": 4, "bicubic": 4, "trilinear": 5}


def _window(env: ShapeEnv, axes: int, kernel: Any, options: dict[str, Any]) -> list[Shape]:
    """For each axis, its (kernel, stride, padding, dilation)."""
    given = {"dilation": (1,) * axes, **options, "kernel": kernel}
    for name, least in _LEAST.items():
        env.equal(len(given[name]), axes, f"the numbers of {name} sizes and of axes")
        require_at_least(env, least, f"the {name}", given[name])
    return list(zip(*(given[name] for name in _LEAST), strict=True))


def _require_image(env: ShapeEnv, input: Shaped, axes: int) -> None:
    """The batch may be missing, or empty."""
    require_rank(input, axes + 1, axes + 2)
    require_at_least(env, 1, "the size of a channel or of a side", input.shape[-axes - 1 :])


def _slid(env: ShapeEnv, sides: Shape, window: list[Shape], *, ceil: bool = False) -> Shape:
    """How many places a window takes along each axis."""
    counts = []
    for size, (k, s, p, d) in zip(sides, window, strict=True):
        room = size + 2 * p - d * (k - 1) - 1
        count = (env.ceil_div if ceil else env.floor_div)(room, s) + 1
        env.require("gt", count, 0, f"a window of {k} does not fit in {size}")
        if ceil:  # the last window must start before the padding does
            count = env.minimum(count, env.ceil_div(size + p, s))
        counts.append(count)
    return tuple(counts)


def _layer(env: ShapeEnv, input: Shaped, weight: Shaped, options: dict[str, Any]) -> list[Shape]:
    """What a convolution and its transpose ask alike. Returns the window."""
    axes = len(options["stride"])
    require_rank(weight, axes + 2)
    _require_image(env, input, axes)
    require_at_least(
        env, 1, "the number of groups or filters", (options["groups"], weight.shape[0])
    )
    env.exact_div(weight.shape[0], options["groups"])
    return _window(env, axes, weight.shape[2:], options)


def _with_bias(env: ShapeEnv, channels: Size, bias: Shaped | None) -> Shape:
    shape = (channels,) if bias is None else bias.shape
    return require_shape(env, "the bias's and weight's channels", shape, (channels,))


@rule("conv1d conv2d conv3d quantized_conv2d fused_conv2d narrow_conv1d narrow_conv2d")
def _convolution(env: ShapeEnv, *, input: Shaped, weight: Shaped, **options: Any) -> Shaped:
    axes = len(window := _layer(env, input, weight, options))
    *batch, channels = input.shape[:-axes]
    env.equal(channels, weight.shape[1] * options["groups"], "the input's and weight's channels")
    filters = _with_bias(env, weight.shape[0], options["bias"])
    shape = (*batch, *filters, *_slid(env, input.shape[-axes:], window))
    return with_residual(env, shape, options.get("residual"))


@rule("whole_conv2d")
def _whole_convolution(env: ShapeEnv, **arguments: Any) -> Shaped:
    return _convolution(env, **arguments, groups=1, bias=None)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed_convolution(
    env: ShapeEnv, *, input: Shaped, weight: Shaped, output_padding: Any, **options: Any
) -> Shaped:
    axes = len(window := _layer(env, input, weight, options))
    *batch, channels = input.shape[:-axes]
    env.equal(channels, weight.shape[0], "the input's and weight's channels")
    env.equal(len(output_padding), axes, "the numbers of output paddings and of axes")
    require_at_least(env, 0, "the output padding", output_padding)
    sides = []
    for size, (k, s, p, d), extra in zip(input.shape[-axes:], window, output_padding, strict=True):
        env.require("lt", extra, env.maximum(s, d), "an output padding of {} must be below {}")
        sides.append((size - 1) * s - 2 * p + d * (k - 1) + extra + 1)
    filters = _with_bias(env, weight.shape[1] * options["groups"], options["bias"])
    require_at_least(env, 1, "a size of the result", (*filters, *sides))
    return shaped((*batch, *filters, *sides))


@rule("max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d")
def _pool(env: ShapeEnv, *, input: Shaped, kernel_size: Any, **options: Any) -> Shaped:
    _require_image(env, input, axes := len(kernel_size))
    window = _window(env, axes, kernel_size, options)
    for kernel, _, padding, _ in window:
        env.require("le", 2 * padding, kernel, "twice the padding is {}, more than the kernel {}")
    if (divisor := options.get("divisor_override")) is not None:
        env.require("ne", divisor, 0, "it divides by 0")
    sides = _slid(env, input.shape[-axes:], window, ceil=options["ceil_mode"])
    return shaped((*input.shape[:-axes], *sides))


@rule("avg_pool3d")
def _average_in_volume(env: ShapeEnv, *, input: Shaped, kernel_size: Any, **options: Any) -> Shaped:
    for size, kernel in zip(input.shape[-3:], kernel_size, strict=False):
        env.require("le", kernel, size, "a window of {} does not fit in {}, however it is padded")
    return _pool(env, input=input, kernel_size=kernel_size, **options)


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d")
def _adaptive_pool(env: ShapeEnv, *, input: Shaped, output_size: Any) -> Shaped:
    _require_image(env, input, axes := len(output_size))
    require_at_least(env, 0, "a size of the result", output_size)
    return shaped((*input.shape[:-axes], *output_size))


@rule("im2col")
def _im2col(env: ShapeEnv, *, input: Shaped, kernel_size: Any, **options: Any) -> Shaped:
    _require_image(env, input, 2)
    places = product(_slid(env, input.shape[-2:], _window(env, 2, kernel_size, options)))
    return shaped((*input.shape[:-3], input.shape[-3] * product(kernel_size), places))


@rule("col2im")
def _col2im(
    env: ShapeEnv, *, input: Shaped, output_size: Any, kernel_size: Any, **options: Any
) -> Shaped:
    _require_image(env, input, 1)
    env.equal(len(output_size), 2, "the numbers of sizes and of axes")
    require_at_least(env, 0, "a size of the result", output_size)
    places = product(_slid(env, output_size, _window(env, 2, kernel_size, options)))
    env.equal(input.shape[-1], places, "the numbers of columns and of the window's places")
    channels = env.exact_div(input.shape[-2], product(kernel_size))
    return shaped((*input.shape[:-2], channels, *output_size))


@rule("interpolate")
def _interpolate(
    env: ShapeEnv, *, input: Shaped, size: Any, scale_factor: Any, mode: str, **_: Any
) -> Shaped:
    require_rank(input, *([_RANKS_OF_MODES[mode]] if mode in _RANKS_OF_MODES else [3, 4, 5]))
    if (size is None) == (scale_factor is None):
        raise MisfitError("it takes either a size or a scale factor")
    given = scale_factor if size is None else size
    each = given if isinstance(given, tuple | list) else [given] * (input.rank - 2)
    if len(each) != input.rank - 2:
        raise MisfitError(f"{len(each)} sizes do not suit a tensor of rank {input.rank}")
    if size is None:
        each = [scaled(env, old, factor) for old, factor in zip(input.shape[2:], each, strict=True)]
    require_at_least(env, 1, "a size", (*input.shape[1:], *each))
    return shaped((*input.shape[:2], *each))


@rule("grid_sample")
def _grid_sample(env: ShapeEnv, *, input: Shaped, grid: Shaped, **_: Any) -> Shaped:
    require_one_of("the rank", input.rank, 4, 5)
    require_rank(grid, input.rank)
    require_at_least(env, 1, "a side", input.shape[2:])
    env.equal(grid.shape[-1], input.rank - 2, "the numbers of coordinates and of axes")
    batch = env.equal(input.shape[0], grid.shape[0], "the batch sizes")
    return shaped((batch, input.shape[1], *grid.shape[1:-1]))
