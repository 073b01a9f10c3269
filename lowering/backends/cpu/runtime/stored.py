"""A program's weights in memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from torch import Tensor

from lowering.backends.cpu.runtime.blocks import allocate
from lowering.kit.weights import Weights
from lowering.loops.arrays import Given
from lowering.loops.loaders import PlainWeight
from passes.shapes import sizes

_WORTH_SHARING = 1 << 16  # bytes, with the model or another program; a smaller weight is copied
_BLOCK_BYTES = 64 << 20  # a weight that outlives its program keeps its whole block alive


def stored_weights(arrays: Sequence[Given], weights: Weights) -> list[Tensor]:
    """Dense, and one after another as they are used, so that a prefetch runs on into the next."""
    stored: dict[Given, Tensor] = {}
    for array in filter(_is_large, arrays):
        if (found := weights.find(array.source.recipe)) is not None:
            stored[array] = found
        elif isinstance(array.source, PlainWeight):
            stored[array] = array.source(weights).resolve_neg().contiguous()
    for group in _groups([array for array in arrays if array not in stored]):
        *starts, total = 0, *itertools.accumulate(map(_span, group))
        block = allocate(total)
        block[::1024].zero_()  # threads take the page faults far apart, and not each other's
        for array, start in zip(group, starts, strict=True):
            if (tensor := weights.find(array.source.recipe)) is None:  # else it is folded already
                tensor = array.source(weights)
            place = block[start : start + _length(array)]
            stored[array] = place.view(array.dtype).view(tensor.shape).copy_(tensor)
    for array in arrays:
        weights.keep(array.source.recipe, stored[array])
    return [stored[array] for array in arrays]


def _groups(arrays: Sequence[Given]) -> list[list[Given]]:
    groups: list[list[Given]] = []
    room = 0
    for array in arrays:
        if room <= 0:
            groups.append([])
            room = _BLOCK_BYTES
        groups[-1].append(array)
        room -= _span(array)
    return groups


def _length(array: Given) -> int:
    return int(sizes.product(array.shape) * array.dtype.itemsize)


def _is_large(array: Given) -> bool:
    return _length(array) >= _WORTH_SHARING


def _span(array: Given) -> int:
    return -(-_length(array) // 64) * 64
