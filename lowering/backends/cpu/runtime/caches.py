"""Caches of keys and values that grow in place.

Caches of one shape lie side by side in a block, each with room to spare, and the caller gets views.
If the next call brings those back, ending where the block was last written, it appends there. Any
other call copies them to a new block, so a cache that was kept, forked or cropped stays as it is.

The longer views share the block with the shorter ones by copy-on-write. So, as with the results of
`cat`, a write to either is not seen through the other.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acc.torch_private import marks
from acc.torch_private.addresses import address_of
from acc.torch_private.raw_tensors import real_empty, real_ops, real_view
from passes.shapes.sizes import Size

_LEAST_SPARE = 32  # positions. Beam search brings new tensors on each step, and never uses them
_GROWTH = 1.5  # of a block that has filled up


class _Block(NamedTuple):
    address: int
    shape: tuple[int, ...]  # of each cache, with its room
    strides: tuple[int, ...]
    caches: int
    # The position after the last that was written. Of two threads, only one can take it out.
    open_end: dict[int, bool]


_blocks: weakref.WeakKeyDictionary[torch.UntypedStorage, _Block] = weakref.WeakKeyDictionary()


class Grown(NamedTuple):
    """The caches at their new length. The added positions are yet to be written."""

    tensors: list[Tensor]
    addresses: Sequence[int]
    capacity: int


@dataclass(frozen=True)
class Caches:
    """The inputs of a program that have one shape, and grow alike along `dim`."""

    inputs: Sequence[int]
    dim: int
    added: Size
    capacity: Any  # the symbol for the size of their room along `dim`

    def grown(self, caches: list[Tensor], added: int) -> Grown:
        first = caches[0]
        shape, size = list(first.shape), first.itemsize
        length = shape[self.dim]
        shape[self.dim] += added
        block, start = self._block_of(caches)
        with real_ops():
            is_last = block is not None and block.open_end.pop(start + length, False)
            if block and is_last and start + length + added <= block.shape[self.dim]:
                first = marks.sharing(first)
            else:
                room = int((length + added) * (_GROWTH if is_last else 1)) + _LEAST_SPARE
                (first, block), start = self._copied(caches, room), 0
            _blocks[first.untyped_storage()] = block
        block.open_end[start + length + added] = True
        address, span = address_of(first), _span(block.shape)
        new = tuple(shape)
        views = [real_view(first, new, block.strides, at * span) for at in range(len(caches))]
        return Grown(views, _steps(address, span * size, len(caches)), block.shape[self.dim])

    def _block_of(self, caches: list[Tensor]) -> tuple[_Block | None, int]:
        """The block that these are the caches of, and the position at which they start in it."""
        first, dim = caches[0], self.dim
        block = _blocks.get(first.untyped_storage())
        if block is None or block.caches != len(caches) or not marks.is_marked(first):
            return None, 0
        addresses, size, shape = list(map(address_of, caches)), first.itemsize, first.shape
        start, rest = divmod(addresses[0] - block.address, block.strides[dim] * size)
        is_whole = shape[:dim] == block.shape[:dim] and shape[dim + 1 :] == block.shape[dim + 1 :]
        is_in_place = (
            (is_whole and not rest and first.is_inference() == torch.is_inference_mode_enabled())
            and addresses == list(_steps(addresses[0], _span(block.shape) * size, len(caches)))
            and set(map(Tensor.stride, caches)) == {block.strides}
            and not any(map(Tensor.is_neg, caches))
        )
        return (block, start) if is_in_place else (None, 0)

    def _copied(self, caches: list[Tensor], room: int) -> tuple[Tensor, _Block]:
        first, dim = caches[0], self.dim
        length, shape = first.shape[dim], (*first.shape[:dim], room, *first.shape[dim + 1 :])
        strides = tuple(math.prod(shape[at + 1 :]) or 1 for at in range(len(shape)))
        memory = real_empty((len(caches), *shape), (_span(shape), *strides), first.dtype)
        for place, cache in zip(memory.narrow(1 + dim, 0, length), caches, strict=True):
            place.copy_(cache)
        # Whoever saves a view saves its whole storage.
        memory.narrow(1 + dim, length, room - length).zero_()
        marks.mark(memory)
        return memory, _Block(address_of(memory), shape, strides, len(caches), {})


def _span(shape: Sequence[int]) -> int:
    return math.prod(shape) or 1


def _steps(first: int, step: int, count: int) -> range:
    return range(first, first + count * step, step)
