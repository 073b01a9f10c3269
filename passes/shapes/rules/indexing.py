"""Reading and replacing elements by index."""

from __future__ import annotations

from typing import Any

import torch

from passes.shapes.env import MisfitError, Shaped, ShapeEnv, UnknownError
from passes.shapes.rules.table import broadcast, position, replaced, require_rank, rule, shaped
from passes.shapes.sizes import Shape, Size, is_static, product

_MASKS = (torch.bool, torch.uint8)


def slice_bounds(env: ShapeEnv, part: slice, size: Size) -> tuple[Size, Size, Size]:
    """(first index, number of elements, step) of a slice of a dim."""

    def clipped(bound: Size, default: Size) -> Size:
        if bound is None:
            return default
        if env.assume("lt", bound, 0):
            return env.maximum(bound + size, 0)
        return size if is_static(bound) and bound >= 2**62 else env.minimum(bound, size)

    step = 1 if part.step is None else part.step
    env.require("gt", step, 0, "a step of {} is not positive")
    start = clipped(part.start, 0)
    stop = clipped(part.stop, size)
    span = stop if start == 0 else env.maximum(stop - start, 0)
    return start, span if step == 1 else env.ceil_div(span, step), step


def _dims_taken(entry: Any) -> int:
    if entry is None or entry is Ellipsis or isinstance(entry, bool):
        return 0
    if isinstance(entry, Shaped) and entry.dtype is None:
        raise UnknownError  # a mask and a list of positions take different numbers of dims
    return entry.rank if isinstance(entry, Shaped) and entry.dtype in _MASKS else 1


def spelled_out(idx: Any, rank: int) -> list[Any]:
    """The entries of an index, with full slices for its ellipsis and for the dims it omits."""
    entries = list(idx) if isinstance(idx, tuple) else [idx]
    missing = rank - sum(map(_dims_taken, entries))
    if missing < 0:
        raise MisfitError(f"too many indices for a tensor of rank {rank}")
    at = next((i for i, entry in enumerate(entries) if entry is Ellipsis), len(entries))
    rest = [entry for entry in entries[at + 1 :] if entry is not Ellipsis]
    return [*entries[:at], *[slice(None)] * missing, *rest]


@rule("getitem")
def _getitem(env: ShapeEnv, *, input: Any, idx: Any) -> Any:
    if not isinstance(input, Shaped):
        return input[idx if isinstance(idx, int | str | slice) else _pinned(env, idx)]
    kept: list[Size] = []
    indexers: list[Shape] = []
    places: set[int] = set()  # where, among the kept dims, index tensors stood
    remaining = list(input.shape)
    for entry in spelled_out(idx, input.rank):
        taken = [remaining.pop(0) for _ in range(_dims_taken(entry))]
        if entry is None:
            kept.append(1)
        elif isinstance(entry, slice):
            kept.append(_slice_length(env, entry, taken[0]))
        elif isinstance(entry, bool) or (isinstance(entry, Shaped) and entry.dtype in _MASKS):
            for size, wanted in zip(getattr(entry, "shape", ()), taken, strict=True):
                env.equal(size, wanted, "the sizes of the mask and the tensor")
            indexers.append((int(entry) if isinstance(entry, bool) else env.fresh(),))
            places.add(len(kept))
        elif isinstance(entry, list | tuple):
            raise UnknownError
        elif not isinstance(entry, Shaped):
            env.require("lt", entry, taken[0], "index {} is out of range for size {}")
            env.require("ge", entry, -taken[0], "index {} is out of range, below {}")
        elif entry.rank:
            indexers.append(entry.shape)
            places.add(len(kept))
    at = places.pop() if len(places) == 1 else 0  # index tensors that are apart go first
    return shaped((*kept[:at], *broadcast(env, *indexers), *kept[at:]))


def _slice_length(env: ShapeEnv, part: slice, size: Size) -> Size:
    if env.depends_on_data(part.start, part.stop, part.step):
        return env.fresh()
    return slice_bounds(env, part, size)[1]


def _pinned(env: ShapeEnv, index: Size) -> int:
    if env.depends_on_data(index) or (value := env.sample(index)) is None:
        raise UnknownError
    env.equal(index, value)
    return value


@rule("setitem masked_scatter")
def _replaced_elements(env: ShapeEnv, *, input: Shaped, **others: Any) -> Shaped:
    return shaped(broadcast(env, input.shape, getattr(others.get("mask"), "shape", ())))


@rule("index_copy index_add scatter scatter_reduce")
def _scattered(env: ShapeEnv, *, input: Shaped, dim: int, **_: Any) -> Shaped:
    position(dim, input.rank)
    return shaped(input.shape)


@rule("index_select")
def _index_select(env: ShapeEnv, *, input: Shaped, dim: int, index: Shaped) -> Shaped:
    require_rank(index, 0, 1)
    return replaced(input.shape, dim, product(index.shape)) if input.rank else shaped(())


@rule("gather")
def _gather(env: ShapeEnv, *, input: Shaped, dim: int, index: Shaped) -> Shaped:
    at = position(dim, input.rank)
    if product(index.shape) != 0:
        require_rank(index, *((input.rank,) if input.rank > 1 else (0, 1)))
        for axis, (taken, size) in enumerate(zip(index.shape, input.shape, strict=False)):
            if axis != at:
                env.require("le", taken, size, "the index has size {} where the tensor has {}")
    return shaped(index.shape)


@rule("nonzero")
def _nonzero(env: ShapeEnv, *, input: Shaped) -> Shaped:
    return shaped((env.fresh(), input.rank))


@rule("one_hot")
def _one_hot(env: ShapeEnv, *, input: Shaped, num_classes: Size) -> Shaped:
    return shaped((*input.shape, env.fresh() if num_classes == -1 else num_classes))


@rule("embedding")
def _embedding(env: ShapeEnv, *, input: Shaped, weight: Shaped) -> Shaped:
    require_rank(weight, 2)
    return shaped((*input.shape, weight.shape[1]))


def _bags(indices: Shaped, offsets: Shaped | None, include_last_offset: bool) -> Size:
    require_rank(indices, 1, 2)
    if indices.rank == 2 or offsets is None:
        return indices.shape[0]
    return offsets.shape[0] - int(include_last_offset)


@rule("embedding_bag")
def _embedding_bag(
    env: ShapeEnv,
    *,
    input: Shaped,
    weight: Shaped,
    offsets: Any,
    include_last_offset: bool,
    **_: Any,
) -> Shaped:
    return shaped((_bags(input, offsets, include_last_offset), weight.shape[1]))


def _declare_rowwise(bits: int, name: str, trailer: int) -> None:
    """A row is its packed values, then `trailer` bytes of scale and offset."""

    @rule(f"embedding_bag_{name}_rowwise_offsets")
    def rowwise(
        env: ShapeEnv, *, weight: Shaped, indices: Shaped, offsets: Any, **options: Any
    ) -> Shaped:
        bags = _bags(indices, offsets, options["include_last_offset"])
        return shaped((bags, (weight.shape[1] - trailer) * (8 // bits)))


_declare_rowwise(8, "byte", trailer=8)
_declare_rowwise(4, "4bit", trailer=4)
