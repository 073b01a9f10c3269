"""Constant weights in the layouts that the kernels read. kernels.h describes each.

The functions of tensors return views where they can, so that the one copy made is the last.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from acc.ir.winograd import transformed
from lowering.loops.arrays import Array
from lowering.loops.loop_builder import LoopBuilder


def _count(weight: Array, out_channels: int, groups: int, panel: int) -> int:
    panels = groups * math.ceil(out_channels / groups / panel)
    return int(panels * panel * (math.prod(weight.shape) // out_channels))


def direct(
    b: LoopBuilder, weight: Array, groups: int, panel: int, *, is_transposed: bool = False
) -> Array:
    """`weight` is [out][in][taps...]. If it is transposed, it is [in][out][taps...], and each tap
    counts as an output channel."""
    out_channels = weight.shape[0]
    if is_transposed:
        out_channels = groups * math.prod(weight.shape[1:])
    pack = _transposed_panels if is_transposed else _panels
    shape = (_count(weight, out_channels, groups, panel),)
    return b.derived(shape, weight.dtype, pack, weight, groups, panel)


def by_group(b: LoopBuilder, weight: Array, panel: int) -> Array:
    """`weight` is [group][in][out]."""
    groups, _, out = weight.shape
    shape = (_count(weight, groups * out, groups, panel),)
    return b.derived(shape, weight.dtype, _grouped_panels, weight, panel)


def by_unit(b: LoopBuilder, weight: Array, gates: int, lanes: int) -> Array:
    """A recurrent layer's [gate, unit]..., as [vector of units, gate, lane]..."""
    rows = gates * math.ceil(weight.shape[0] / gates / lanes) * lanes
    return b.derived((rows, *weight.shape[1:]), weight.dtype, _interleaved, weight, gates, lanes)


def winograd(b: LoopBuilder, weight: Array, m: int, panel: int) -> Array:
    shape = (_count(weight, weight.shape[0], 1, panel) // 9 * (m + 2) ** 2,)
    return b.derived(shape, weight.dtype, _transformed, weight, m, panel)


def depthwise(b: LoopBuilder, weight: Array, lanes: int) -> Array:
    shape = (_count(weight, weight.shape[0], 1, lanes),)
    return b.derived(shape, weight.dtype, _by_lane, weight, lanes)


def _panels(weight: Tensor, groups: int, panel: int) -> Tensor:
    """[group, panel][tap][in][column of the panel]"""
    grouped = weight.reshape(groups, -1, weight.shape[1], weight.shape[2:].numel())
    if missing := -grouped.shape[1] % panel:
        grouped = F.pad(grouped, (0, 0, 0, 0, 0, missing))
    return grouped.unflatten(1, (-1, panel)).flatten(0, 1).permute(0, 3, 2, 1)


def _transposed_panels(weight: Tensor, groups: int, panel: int) -> Tensor:
    grouped = weight.reshape(groups, -1, weight.shape[1], weight.shape[2:].numel())
    return _panels(grouped.permute(0, 3, 2, 1).flatten(0, 2), groups, panel)


def _grouped_panels(weight: Tensor, panel: int) -> Tensor:
    return _panels(weight.mT.flatten(0, 1), len(weight), panel)


def _interleaved(weight: Tensor, gates: int, lanes: int) -> Tensor:
    by_gate = weight.unflatten(0, (gates, -1))
    padded = F.pad(by_gate, (*[0, 0] * (weight.dim() - 1), 0, -by_gate.shape[1] % lanes))
    return padded.unflatten(1, (-1, lanes)).transpose(0, 1).flatten(0, 2)


def _transformed(weight: Tensor, m: int, panel: int) -> Tensor:
    return transformed(_panels(weight, 1, panel).flatten(2), m)


def _by_lane(weight: Tensor, lanes: int) -> Tensor:
    channels, group = weight.shape[:2]
    inputs, distances = (torch.arange(n, device=weight.device) for n in (channels, group))
    swapped = weight[inputs[:, None] ^ distances, inputs[:, None] % group]
    return _panels(swapped.flatten(1), 1, lanes)
