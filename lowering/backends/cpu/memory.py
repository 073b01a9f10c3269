"""Where tensors live: strided views of storages, and the plan that packs storages in an arena."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from passes.shapes import sizes
from passes.shapes.sizes import Shape, Size

CHANNELS_LAST = (0, 2, 3, 1)


@dataclass(eq=False)
class Storage:
    """A run of floats. `pointer` is a C expression, or None until the arena is planned."""

    count: Size
    pointer: str | None = None
    steps: list[int] = field(default_factory=list)  # the calls that use it


@dataclass(frozen=True)
class View:
    storage: Storage
    shape: Shape
    strides: Shape
    offset: Size = 0

    @classmethod
    def dense(cls, storage: Storage, shape: Shape, order: Sequence[int] | None = None) -> View:
        """`order` is the dims from the outermost in memory to the innermost."""
        order = list(range(len(shape)) if order is None else order)
        inner = (order[order.index(dim) + 1 :] for dim in range(len(shape)))
        return cls(storage, shape, tuple(sizes.product(shape[d] for d in dims) for dims in inner))

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        wanted = View.dense(self.storage, self.shape, order).strides
        steps = zip(self.shape, self.strides, wanted, strict=True)
        return all(size == 1 or sizes.same(actual, dense) for size, actual, dense in steps)

    def order(self, sample: Callable[[Size], Any]) -> tuple[int, ...]:
        return tuple(sorted(range(len(self.shape)), key=lambda dim: -sample(self.strides[dim])))

    def permuted(self, dims: Sequence[int]) -> View:
        shape, strides = (
            tuple(values[dim] for dim in dims) for values in (self.shape, self.strides)
        )
        return dataclasses.replace(self, shape=shape, strides=strides)

    def narrowed(self, dim: int, start: Size, length: Size) -> View:
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return dataclasses.replace(
            self, shape=shape, offset=self.offset + start * self.strides[dim]
        )

    def broadcast(self, shape: Shape) -> View:
        own = (
            0 if size == 1 else step for size, step in zip(self.shape, self.strides, strict=True)
        )
        strides = (*[0] * (len(shape) - len(self.shape)), *own)
        return dataclasses.replace(self, shape=shape, strides=strides)


def stack(storages: list[Storage], sample: Callable[[Size], Any]) -> dict[Storage, list[Storage]]:
    """For each storage, from the bottom of the arena up, those that it must lie above.

    The largest are placed first, each in the lowest gap among those that are alive with it. That
    is decided at the sample's sizes, and the order that results is valid at any.
    """
    offsets: dict[Storage, int] = {}
    counts = {storage: sample(storage.count) for storage in storages}

    def alive_with(storage: Storage) -> list[Storage]:
        first, last = storage.steps[0], storage.steps[-1]
        overlapping = (o for o in offsets if o.steps[0] <= last and first <= o.steps[-1])
        return sorted(
            (other for other in overlapping if other is not storage), key=offsets.__getitem__
        )

    for storage in sorted(storages, key=lambda storage: -counts[storage]):
        offset = 0
        for other in alive_with(storage):
            if offsets[other] - offset >= max(counts[storage], 1):
                break
            offset = max(offset, offsets[other] + max(counts[other], 1))
        offsets[storage] = offset
    return {
        storage: [other for other in alive_with(storage) if offsets[other] < offsets[storage]]
        for storage in sorted(offsets, key=offsets.__getitem__)
    }
