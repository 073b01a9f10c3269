"""Narrow matrices in the layout that narrow/narrow.h describes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acc.ir import encodings, mixing
from lowering.backends.cpu.converters.cpu_builder import CpuBuilder
from lowering.loops.arrays import Array

_HALVES = 32  # in a chunk


def _words(values: Tensor) -> Tensor:
    flat = values.reshape(-1)
    if flat.storage_offset() * flat.itemsize % 4:  # a model's own weight may start anywhere
        flat = flat.clone()
    return flat.view(torch.int32).view(len(values), -1)


def cut(columns: Tensor, strip: int) -> Tensor:
    """From [output][line] to [strip][line][output of the strip]."""
    if missing := -len(columns) % strip:
        columns = F.pad(columns, (0, 0, 0, missing))
    return columns.unflatten(0, (-1, strip)).mT


def _scaled(weight: Any, strip: int, lines: int) -> tuple[Tensor, Tensor]:
    """Packed integers, and a view of the lines that are left to fill."""
    scales, start = cut(_words(weight.scale), strip), len(weight.factors)
    count = 1 + start // mixing.CHUNK * lines
    whole = scales.new_empty(start + scales.numel() * count)
    strips = whole[start:].view(-1, count, strip)
    whole[:start], strips[:, :1] = weight.factors.view(torch.int32), scales
    return whole, strips[:, 1:]


def _fp16(weight: encodings.Fp16, strip: int) -> Tensor:
    return _words(cut(mixing.padded(weight.values, _HALVES), strip).contiguous())


def _bf16(weight: encodings.Bf16, strip: int) -> Tensor:
    return cut(_words(mixing.padded(weight.values, _HALVES).contiguous()), strip)


def _int8(weight: encodings.MixedInt8, strip: int) -> Tensor:
    whole, lines = _scaled(weight, strip, 16)
    lines.copy_(cut(_words(weight.codes), strip)).view(torch.uint8).bitwise_xor_(128)
    return whole


def _int4(weight: encodings.MixedInt4, strip: int) -> Tensor:
    whole, lines = _scaled(weight, strip, 9)
    chunks, groups = lines.unflatten(1, (-1, 9)), torch.stack([weight.step, weight.base ^ -128], 2)
    chunks[:, :, 0] = cut(_words(groups), strip)
    chunks[:, :, 1:] = cut(_words(weight.nibbles), strip).unflatten(1, (-1, 8))
    return whole


class _Layout(NamedTuple):
    pack: Callable[[Any, int], Tensor]
    inputs: int  # of a chunk
    lines: int  # likewise
    is_scaled: bool


LAYOUTS = {
    "fp16": _Layout(_fp16, _HALVES, 16, False),
    "bf16": _Layout(_bf16, _HALVES, 16, False),
    "int8": _Layout(_int8, mixing.CHUNK, 16, True),
    "int4": _Layout(_int4, mixing.CHUNK, 9, True),
}


def _packed(weight: Tensor, format: str, strip: int) -> Tensor:
    return LAYOUTS[format].pack(encodings.encoded(format, weight), strip)


def _each_packed(weight: Tensor, format: str, strip: int) -> Tensor:
    return torch.stack([_packed(matrix.T, format, strip).flatten() for matrix in weight])


def _extent(b: CpuBuilder, format: str, outputs: int, inputs: int) -> tuple[int, int]:
    """The words of a matrix, and the outputs of a strip."""
    layout = LAYOUTS[format]
    strip, chunks = 32 if b.vectors.lanes == 16 else 16, -(-inputs // layout.inputs)
    count = -(-outputs // strip) * strip * (layout.is_scaled + chunks * layout.lines)
    return count + layout.is_scaled * chunks * layout.inputs, strip


def packed(b: CpuBuilder, weight: Array, format: str) -> Array:
    """A layer and an embedding that have one weight and one format share this."""
    count, strip = _extent(b, format, *weight.shape)
    return b.derived((count,), torch.int32, _packed, weight, format, strip)


def packed_by_group(b: CpuBuilder, weight: Array, format: str) -> Array:
    """`weight` is [group][in][out]."""
    groups, inputs, outputs = weight.shape
    count, strip = _extent(b, format, outputs, inputs)
    return b.derived((groups, count), torch.int32, _each_packed, weight, format, strip)
