"""Convolutions in one to three dims. Strides, paddings and dilations have one entry per axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from acc.acc_ops._arguments import Ints, per_axis
from acc.ir.registry import acc_op, maps, named


def _convolution(axes: int) -> Callable[..., Tensor]:
    name = f"conv{axes}d"
    function: Callable[..., Tensor] = getattr(F, name)

    def run(
        *,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = (1,) * axes,
        padding: Ints = (0,) * axes,
        dilation: Ints = (1,) * axes,
        groups: int = 1,
    ) -> Tensor:
        return function(input, weight, bias, stride, padding, dilation, groups)

    op = acc_op()(named(name, run))

    @maps(name)
    def mapper(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        stride, dilation = per_axis(stride, axes), per_axis(dilation, axes)
        if isinstance(padding, str):
            if padding == "same" and stride == (1,) * axes:
                input, padding = _pad_to_same_size(input, weight, dilation)
            elif padding == "valid":
                padding = 0
            else:
                return NotImplemented
        geometry = {"stride": stride, "padding": per_axis(padding, axes), "dilation": dilation}
        return op(input=input, weight=weight, bias=bias, groups=groups, **geometry)

    return op


def _pad_to_same_size(input: Tensor, weight: Tensor, dilation: Ints) -> tuple[Tensor, Ints]:
    """An even kernel needs one more cell after the input than before it."""
    totals = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
    if any(total % 2 for total in totals):
        input = F.pad(input, [cells for total in reversed(totals) for cells in (0, total % 2)])
    return input, tuple(total // 2 for total in totals)


def _transposed_convolution(axes: int) -> Callable[..., Tensor]:
    name = f"conv_transpose{axes}d"
    function: Callable[..., Tensor] = getattr(F, name)

    def run(
        *,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = (1,) * axes,
        padding: Ints = (0,) * axes,
        output_padding: Ints = (0,) * axes,
        groups: int = 1,
        dilation: Ints = (1,) * axes,
    ) -> Tensor:
        return function(input, weight, bias, stride, padding, output_padding, groups, dilation)

    op = acc_op()(named(name, run))

    @maps(name)
    def mapper(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Tensor:
        return op(
            input=input,
            weight=weight,
            bias=bias,
            stride=per_axis(stride, axes),
            padding=per_axis(padding, axes),
            output_padding=per_axis(output_padding, axes),
            groups=groups,
            dilation=per_axis(dilation, axes),
        )

    return op


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, (1, 2, 3))


@maps("torch.convolution")
def _any_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Any:
    axes = weight.dim() - 2
    if not 1 <= axes <= 3:
        return NotImplemented
    if transposed:
        convolve = getattr(F, f"conv_transpose{axes}d")
        return convolve(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(F, f"conv{axes}d")(input, weight, bias, stride, padding, dilation, groups)
