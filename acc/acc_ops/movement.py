"""Ops that copy elements into a new arrangement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acc.acc_ops._arguments import Ints, axis, per_axis, variadic
from acc.ir.registry import acc_op, maps


@acc_op("clone")
def clone(*, input: Tensor, memory_format: torch.memory_format | None = None) -> Tensor:
    return input.clone(memory_format=memory_format)


@maps("Tensor.__deepcopy__")
def _deepcopy(input: Tensor, memo: Any) -> Tensor:
    return clone(input=input)


@acc_op("cat", "concat", "concatenate")
def cat(*, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat(list(tensors), dim)


@maps("stack")
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat(tensors=[tensor.unsqueeze(dim) for tensor in tensors], dim=dim)


@acc_op()
def tile(*, input: Tensor, dims: Ints) -> Tensor:
    return torch.tile(input, tuple(dims))


@maps("tile")
def _tile(input: Tensor, *counts: Any, dims: Any = None) -> Tensor:
    return tile(input=input, dims=variadic(counts, dims))


@maps("repeat")
def _repeat(input: Tensor, *counts: Any, repeats: Any = None) -> Any:
    dims = variadic(counts, repeats)
    return tile(input=input, dims=dims) if len(dims) >= input.dim() else NotImplemented


@acc_op("repeat_interleave")
def repeat_interleave(
    *, input: Tensor, repeats: Any, dim: int | None = None, output_size: int | None = None
) -> Tensor:
    return torch.repeat_interleave(input, repeats, dim, output_size=output_size)


@acc_op()
def flip(*, input: Tensor, dims: Ints) -> Tensor:
    return input.flip(dims)


@maps("flip")
def _flip(input: Tensor, *axes: Any, dims: Any = None) -> Tensor:
    return flip(input=input, dims=variadic(axes, dims))


@acc_op()
def roll(*, input: Tensor, shifts: Ints, dims: Ints) -> Tensor:
    """With no `dims`, the flattened tensor is rolled."""
    return input.roll(shifts, dims)


@maps("roll")
def _roll(input: Tensor, shifts: Any, dims: Any = ()) -> Tensor:
    return roll(input=input, shifts=variadic((shifts,)), dims=variadic((dims,)))


@acc_op("F.pad", "aten.pad")
def pad(*, input: Tensor, pad: Ints, mode: str = "constant", value: Any = None) -> Tensor:
    return F.pad(input, pad, mode, value)


@maps("torch.constant_pad_nd")
def _constant_pad(input: Tensor, pad: Ints, value: float = 0) -> Tensor:
    return F.pad(input, pad, value=value)


@acc_op("tril")
def tril(*, input: Tensor, diagonal: int = 0) -> Tensor:
    return input.tril(diagonal)


@acc_op("triu")
def triu(*, input: Tensor, diagonal: int = 0) -> Tensor:
    return input.triu(diagonal)


@maps("diff")
def _diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n < 1 or not input.dim():
        return NotImplemented
    parts = [part for part in (prepend, input, append) if part is not None]
    result = torch.cat(parts, dim) if len(parts) > 1 else input
    lead = (slice(None),) * axis(dim, input.dim())
    for _ in range(n):
        later, earlier = result[(*lead, slice(1, None))], result[(*lead, slice(None, -1))]
        result = later ^ earlier if result.dtype == torch.bool else later - earlier
    return result


@maps("pixel_shuffle")
def _pixel_shuffle(input: Tensor, upscale_factor: int) -> Any:
    if input.dim() < 3 or upscale_factor <= 0:
        return NotImplemented
    r = upscale_factor
    blocks = input.unflatten(-3, (input.shape[-3] // (r * r), r, r))
    rows = blocks.movedim((-4, -3), (-3, -1)).clone(memory_format=torch.contiguous_format)
    return rows.flatten(-4, -3).flatten(-2)


@maps("pixel_unshuffle")
def _pixel_unshuffle(input: Tensor, downscale_factor: int) -> Any:
    if input.dim() < 3 or downscale_factor <= 0 or not input.numel():
        return NotImplemented
    r = downscale_factor
    blocks = input.unflatten(-1, (-1, r)).unflatten(-3, (-1, r))
    planes = blocks.movedim((-3, -1), (-4, -3)).clone(memory_format=torch.contiguous_format)
    return planes.flatten(-5, -3)


@acc_op()
def im2col(
    *, input: Tensor, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Tensor:
    return F.unfold(input, kernel_size, dilation, padding, stride)


@maps("F.unfold", "aten.im2col")
def _im2col(
    input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    return im2col(input=input, **_window(kernel_size, dilation, padding, stride))


@acc_op()
def col2im(
    *,
    input: Tensor,
    output_size: Ints,
    kernel_size: Ints,
    dilation: Ints,
    padding: Ints,
    stride: Ints,
) -> Tensor:
    return F.fold(input, output_size, kernel_size, dilation, padding, stride)


@maps("F.fold", "aten.col2im")
def _col2im(
    input: Tensor,
    output_size: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Tensor:
    window = _window(kernel_size, dilation, padding, stride)
    return col2im(input=input, output_size=per_axis(output_size, 2), **window)


def _window(*values: Any) -> dict[str, Any]:
    names = ("kernel_size", "dilation", "padding", "stride")
    return {name: per_axis(value, 2) for name, value in zip(names, values, strict=True)}
