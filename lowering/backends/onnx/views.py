"""Ops that rearrange."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from acc import acc_ops as ops
from lowering.backends.onnx.onnx_builder import OnnxBuilder, Value, converter
from lowering.kit.checks import has_dims, has_fixed_parts, repeats_evenly
from passes.shapes import sizes
from passes.shapes.inference import symbolic
from passes.shapes.sizes import Size


@converter(ops.clone, ops.contiguous, ops.detach, ops.dequantize, quantized=True, empty=True)
def _identity(b: OnnxBuilder, *, input: Value, **_: Any) -> str:
    return input


@converter(
    ops.reshape, ops.flatten, ops.unflatten, ops.squeeze, ops.unsqueeze, quantized=True, empty=True
)
def _reshape(b: OnnxBuilder, *, input: Value, **_: Any) -> str:
    return b.reshape(input, b.result.shape)


@converter(ops.permute, quantized=True, empty=True)
def _permute(b: OnnxBuilder, *, input: Value, permutation: Sequence[int]) -> str:
    return b.transpose(input, (dim % input.rank for dim in permutation))


@converter(ops.expand, empty=True)
def _expand(b: OnnxBuilder, *, input: Value, **_: Any) -> str:
    return b.expand(input, b.result.shape)


@converter(ops.slice_tensor, empty=True)
def _slice(b: OnnxBuilder, *, input: Value, dim: int, start: Size, stop: Size, **_: Any) -> str:
    shift = input.shape[dim] if b.assume("lt", start, 0) else 0
    return b.narrow(input, dim, start + shift, stop + shift)


@converter(ops.split, ops.chunk, requires=[has_fixed_parts])
def _split(b: OnnxBuilder, *, input: Value, dim: int, **_: Any) -> list[str]:
    lengths = [part.shape[dim] for part in symbolic(b.node)]
    return b.ops(len(lengths), "Split", input, b.ints(lengths), axis=dim)


@converter(ops.tuple_construct)
def _tuple(b: OnnxBuilder, *, tensors: Sequence[Value]) -> Sequence[str]:
    return tensors


@converter(ops.cat, empty=True)
def _cat(b: OnnxBuilder, *, tensors: Sequence[Value], dim: int) -> str:
    parts = [tensor for tensor in tensors if 0 not in tensor.shape]
    if not parts:
        return b.expand(b.cast(0, b.result.dtype), b.result.shape)
    return b.op("Concat", *(b.cast(part, b.result.dtype) for part in parts), axis=dim)


@converter(ops.tile)
def _tile(b: OnnxBuilder, *, input: Value, dims: Sequence[Size]) -> str:
    shape, counts = ((1,) * (b.result.rank - len(x)) + tuple(x) for x in (input.shape, dims))
    return b.op("Tile", b.reshape(input, shape), b.ints(counts)) if shape else input


@converter(ops.repeat_interleave, requires=[repeats_evenly])
def _repeat_interleave(
    b: OnnxBuilder, *, input: Value, repeats: Size, dim: int | None, **_: Any
) -> str:
    at = input.rank if dim is None else dim % input.rank + 1
    before, after = input.shape[:at], input.shape[at:]
    spread = b.expand(b.reshape(input, (*before, 1, *after)), (*before, repeats, *after))
    return b.reshape(spread, b.result.shape)


@converter(ops.flip, requires=[has_dims])
def _flip(b: OnnxBuilder, *, input: Value, dims: Sequence[int]) -> str:
    result: str = input
    for dim in dims:
        result = b.narrow(result, dim, -1, -(2**62), -1)
    return result


@converter(ops.roll, requires=[has_dims])
def _roll(b: OnnxBuilder, *, input: Value, shifts: Sequence[Size], dims: Sequence[int]) -> str:
    shape = input.shape if dims else (sizes.product(input.shape),)
    result = b.reshape(input, shape)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        cut = -shift - sizes.floor_div(-shift, shape[dim]) * shape[dim]
        halves = b.narrow(result, dim, cut, shape[dim]), b.narrow(result, dim, 0, cut)
        result = b.op("Concat", *halves, axis=dim)
    return b.reshape(result, input.shape)


def _pads_outward(node: fx.Node) -> str | None:
    crops = any(isinstance(cells, int) and cells < 0 for cells in node.kwargs["pad"])  # type: ignore[union-attr]
    return "it crops and reflects at once" if crops and node.kwargs["mode"] != "constant" else None


@converter(ops.pad, requires=[_pads_outward, has_dims])
def _pad(b: OnnxBuilder, *, input: Value, pad: Sequence[Size], mode: str, value: Any) -> str:
    for size, before, after in zip(reversed(input.shape), pad[::2], pad[1::2], strict=False):
        for cells in (before, after, before + after):
            # Only a constant padding may crop, and it must leave something.
            b.at_least(cells, 1 - size if mode == "constant" else 0)
    unpadded = [0] * (input.rank - len(pad) // 2)
    amounts = b.ints([*unpadded, *pad[::2][::-1], *unpadded, *pad[1::2][::-1]])
    kind = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return b.op(
        "Pad", input, amounts, b.cast(0 if value is None else value, input.dtype), mode=kind
    )


@converter(ops.tril, ops.triu)
def _triangle(b: OnnxBuilder, *, input: Value, diagonal: Size) -> str:
    rows, columns = (b.arange(size) for size in input.shape[-2:])
    offsets = b.op("Sub", columns, b.reshape(rows, [-1, 1]))
    kind = "LessOrEqual" if b.node.target is ops.tril else "GreaterOrEqual"
    return b.where(b.op(kind, offsets, b.cast(diagonal, torch.int64)), input, 0, input.dtype)


def _gather_windows(b: OnnxBuilder, x: str, dim: int, outer: Any, inner: Any) -> str:
    """`dim` becomes two, whose (count, step) are `outer` and `inner`."""
    first, second = (
        b.op("Mul", b.arange(n), b.cast(step, torch.int64)) for n, step in (outer, inner)
    )
    return b.op("Gather", x, b.op("Add", b.reshape(first, [-1, 1]), second), axis=dim)


@converter(ops.windows, requires=[has_dims])
def _windows(b: OnnxBuilder, *, input: Value, dimension: int, size: Size, step: Size) -> str:
    dim = dimension % input.rank
    gathered = _gather_windows(b, input, dim, (b.result.shape[dim], step), (size, 1))
    return b.transpose(gathered, [*range(dim + 1), *range(dim + 2, input.rank + 1), dim + 1])


@converter(ops.im2col)
def _im2col(
    b: OnnxBuilder, *, input: Value, kernel_size: Any, dilation: Any, padding: Any, stride: Any
) -> str:
    lead = input.rank - 2
    result = b.op("Pad", input, b.ints([*[0] * lead, *padding] * 2))
    for axis in (1, 0):
        reach = dilation[axis] * (kernel_size[axis] - 1) + 1
        places = (
            sizes.floor_div(input.shape[lead + axis] + 2 * padding[axis] - reach, stride[axis]) + 1
        )
        result = _gather_windows(
            b, result, lead + axis, (kernel_size[axis], dilation[axis]), (places, stride[axis])
        )
    return b.reshape(
        b.transpose(result, [*range(lead), lead, lead + 2, lead + 1, lead + 3]), b.result.shape
    )
