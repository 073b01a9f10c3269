"""Pooling and resampling."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acc.acc_ops._arguments import Ints, number, per_axis
from acc.ir.registry import acc_op, maps, named

_Op = Callable[..., Tensor]


def _window(axes: int, kernel_size: Any, stride: Any, padding: Any) -> dict[str, Any]:
    unset = stride is None or (isinstance(stride, tuple | list) and not stride)
    return {
        "kernel_size": per_axis(kernel_size, axes),
        "stride": per_axis(kernel_size if unset else stride, axes),
        "padding": per_axis(padding, axes),
    }


def _max_pool(axes: int) -> _Op:
    name = f"max_pool{axes}d"
    function: _Op = getattr(F, name)

    def run(
        *,
        input: Tensor,
        kernel_size: Ints,
        stride: Ints,
        padding: Ints = (0,) * axes,
        dilation: Ints = (1,) * axes,
        ceil_mode: bool = False,
    ) -> Tensor:
        return function(input, kernel_size, stride, padding, dilation, ceil_mode)

    op = acc_op()(named(name, run))

    @maps(name)
    def mapper(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        if return_indices:
            return NotImplemented
        window = _window(axes, kernel_size, stride, padding)
        return op(input=input, **window, dilation=per_axis(dilation, axes), ceil_mode=ceil_mode)

    return op


def _avg_pool(axes: int) -> _Op:
    name = f"avg_pool{axes}d"
    function: _Op = getattr(F, name)

    def run(
        *,
        input: Tensor,
        kernel_size: Ints,
        stride: Ints,
        padding: Ints = (0,) * axes,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        divisor = () if divisor_override is None else (divisor_override,)
        return function(input, kernel_size, stride, padding, ceil_mode, count_include_pad, *divisor)

    op = acc_op()(named(name, run))

    @maps(name)
    def mapper(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        return op(
            input=input,
            **_window(axes, kernel_size, stride, padding),
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            divisor_override=divisor_override,
        )

    return op


def _adaptive_pool(kind: str, axes: int) -> _Op:
    name = f"adaptive_{kind}_pool{axes}d"
    function: _Op = getattr(F, name)

    def run(*, input: Tensor, output_size: Ints) -> Tensor:
        return function(input, output_size)

    op = acc_op()(named(name, run))

    # Outside F, the adaptive max pools also return indices.
    @maps(name if kind == "avg" else f"F.{name}")
    def mapper(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        sizes = per_axis(output_size, axes)
        if return_indices or len(sizes) != axes:
            return NotImplemented
        filled = (input.shape[i - axes] if n is None else number(n) for i, n in enumerate(sizes))
        return op(input=input, output_size=tuple(filled))

    return op


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_avg_pool1d = _adaptive_pool("avg", 1)
adaptive_avg_pool2d = _adaptive_pool("avg", 2)
adaptive_avg_pool3d = _adaptive_pool("avg", 3)
adaptive_max_pool2d = _adaptive_pool("max", 2)


@acc_op("F.interpolate")
def interpolate(
    *,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    return F.interpolate(**locals())


@acc_op("F.grid_sample")
def grid_sample(
    *,
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    return F.grid_sample(input, grid, mode, padding_mode, bool(align_corners))


@maps("F.affine_grid", "torch.affine_grid_generator")
def _affine_grid(theta: Tensor, size: Any, align_corners: bool | None = None) -> Any:
    axes = len(size) - 2
    if axes not in (2, 3) or theta.dim() != 3 or not theta.is_floating_point():
        return NotImplemented
    batch, _, *sides = size = tuple(map(number, size))
    if theta.shape != (batch, axes, axes + 1) or any(n < 1 for n in size):
        return NotImplemented

    def centres(count: int) -> Tensor:
        if count == 1:
            return theta.new_zeros(1)
        ends = torch.linspace(-1, 1, count, dtype=theta.dtype, device=theta.device)
        return ends if align_corners else ends * (count - 1) / count

    along = [centres(n).view(-1, *[1] * at) for at, n in enumerate(reversed(sides))]
    points = torch.stack([x.expand(sides) for x in (*along, theta.new_ones(()))], -1)
    return (points.view(1, -1, axes + 1) @ theta.mT).view(batch, *sides, axes)
