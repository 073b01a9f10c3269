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

_WORTH_SHARING = 1 << 16  # bytes of a weight that is used as it is; smaller ones are copied


def stored_weights(arrays: Sequence[Given], weights: Weights) -> list[Tensor]:
    """Dense, and one after another as they are used, so that a prefetch runs on into the next."""
    lengths = [sizes.product(array.shape) * array.dtype.itemsize for array in arrays]
    are_shared = [
        isinstance(array.source, PlainWeight) and length >= _WORTH_SHARING
        for array, length in zip(arrays, lengths, strict=True)
    ]
    spans = (
        0 if shared else -(-n // 64) * 64 for n, shared in zip(lengths, are_shared, strict=True)
    )
    *starts, total = 0, *itertools.accumulate(spans)
    block, stored = allocate(total), []
    block[::1024].zero_()  # threads take the page faults far apart, and not each other's
    for array, start, length, is_shared in zip(arrays, starts, lengths, are_shared, strict=True):
        tensor = array.source(weights)
        if is_shared:
            stored.append(tensor.resolve_neg().contiguous())
        else:
            place = block[start : start + length].view(array.dtype)
            stored.append(place.view(tensor.shape).copy_(tensor))
    return stored
