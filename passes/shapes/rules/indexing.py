"""Reading and replacing elements by index."""

from __future__ import annotations

from typing import Any

import torch

from passes.shapes.env import MisfitError, Shaped, ShapeEnv, UnknownError
from passes.shapes.rules.table import (
    broadcast,
    position,
    replaced,
    require_at_least,
    require_broadcasts_to,
    require_one_of,
    require_rank,
    require_shape,
    rule,
    shaped,
    size_along,
)
from passes.shapes.rules.views import Pieces
from passes.shapes.sizes import Shape, Size, is_static, product, symbols_in

_MASKS = (torch.bool, torch.uint8)


def slice_bounds(env: ShapeEnv, part: slice, size: Size) -> tuple[Size, Size, Size]:
    """(first index, number of elements, step) of a slice of a dim."""

    step = 1 if part.step is None else part.step
    env.require("gt", step, 0, "a step of {} is not positive")
    first = 0 if part.start is None else part.start
    last = None if is_static(part.stop) and part.stop >= 2**62 else part.stop
    # Each form has `size` in it once, or it would double in length with each slice of a slice.
    if env.assume("lt", first, 0):
        start, left = env.maximum(size + first, 0), env.minimum(-first, size)
    else:
        start, left = env.minimum(first, size), size - first
    if last is None:
        span = left
    elif env.assume("lt", last, 0):
        span = left + last
    else:
        span = env.minimum(last, size) - (start if env.decide("lt", first, 0) else first)
    span = env.maximum(span, 0)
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
        return _element(env, input, idx)
    kept: list[Size] = []
    indexers: list[Shape] = []
    indexed: list[Size] = []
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
            indexed += taken
            places.add(len(kept))
        else:
            _require_room(env, (), taken[0])
    picked = broadcast(env, *indexers)
    for size in indexed:
        _require_room(env, picked, size)
    at = places.pop() if len(places) == 1 else 0  # index tensors that are apart go first
    return shaped((*kept[:at], *picked, *kept[at:]))


def _require_room(env: ShapeEnv, indices: Shape, size: Size) -> None:
    """No index at all is in range for a size of 0."""
    if not env.decide("gt", size, 0):
        env.require("ge", size, env.minimum(product(indices), 1), "an index is out of range for 0")


def _slice_length(env: ShapeEnv, part: slice, size: Size) -> Size:
    if env.depends_on_data(part.start, part.stop, part.step):
        return env.fresh()
    return slice_bounds(env, part, size)[1]


def _element(env: ShapeEnv, whole: Any, idx: Any) -> Any:
    if isinstance(idx, slice) and isinstance(whole, tuple | list):
        return whole[slice(*(_pinned(env, part) for part in (idx.start, idx.stop, idx.step)))]
    if isinstance(whole, Pieces) and not isinstance(idx, slice):
        return whole.part(env, idx)
    if not isinstance(whole, tuple | list | dict):
        raise UnknownError
    return whole[_pinned(env, idx)]


def _pinned(env: ShapeEnv, index: Any) -> Any:
    if not symbols_in(index):
        return index
    env.assume("eq", index, value := env.sample(index) or 0)
    return value


@rule("setitem")
def _setitem(env: ShapeEnv, *, input: Shaped, idx: Any, value: Any) -> Shaped:
    selected = _getitem(env, input=input, idx=idx).shape
    shape = getattr(value, "shape", ())
    extra = max(len(shape) - len(selected), 0)
    require_shape(env, "the value's leading sizes and 1", shape[:extra], (1,) * extra)
    require_broadcasts_to(env, shape[extra:], selected)
    return shaped(input.shape)


@rule("index_accumulate")
def _index_accumulate(env: ShapeEnv, *, input: Shaped, idx: Any, value: Shaped) -> Shaped:
    require_broadcasts_to(env, value.shape, _getitem(env, input=input, idx=idx).shape)
    return shaped(input.shape)


@rule("masked_scatter")
def _masked_scatter(env: ShapeEnv, *, input: Shaped, mask: Shaped, source: Shaped) -> Shaped:
    return shaped(broadcast(env, input.shape, mask.shape))


@rule("index_copy index_add")
def _by_rows(
    env: ShapeEnv, *, input: Shaped, dim: int, index: Shaped, source: Shaped, **_: Any
) -> Shaped:
    require_rank(index, 0, 1)
    wanted = replaced(input.shape or (1,), dim, product(index.shape)).shape
    require_shape(env, "the sizes of the source and the indexed rows", source.shape or (1,), wanted)
    _require_room(env, index.shape, size_along(input, dim))
    return shaped(input.shape)


def _require_within(env: ShapeEnv, index: Shaped, tensor: Shaped, but: int | None = None) -> None:
    require_rank(index, *((tensor.rank,) if tensor.rank > 1 else (0, 1)))
    for axis, (taken, size) in enumerate(
        zip(index.shape or (1,), tensor.shape or (1,), strict=True)
    ):
        if axis == but:
            _require_room(env, index.shape, size)
        else:
            env.require("le", taken, size, "the index has size {} where the tensor has {}")


@rule("scatter scatter_reduce")
def _scatter(
    env: ShapeEnv, *, input: Shaped, dim: int, index: Shaped, src: Any, **_: Any
) -> Shaped:
    _gather(env, input=input, dim=dim, index=index)
    if isinstance(src, Shaped) and product(index.shape) != 0:
        _require_within(env, index, src)
    return shaped(input.shape)


@rule("index_select")
def _index_select(env: ShapeEnv, *, input: Shaped, dim: int, index: Shaped) -> Shaped:
    require_rank(index, 0, 1)
    _require_room(env, index.shape, size_along(input, dim))
    if not input.rank:
        env.equal(product(index.shape), 1, "the numbers of indices and of elements")
    return replaced(input.shape, dim, product(index.shape)) if input.rank else shaped(())


@rule("gather")
def _gather(env: ShapeEnv, *, input: Shaped, dim: int, index: Shaped) -> Shaped:
    at = position(dim, input.rank)
    if product(index.shape) != 0:
        _require_within(env, index, input, but=at)
    return shaped(index.shape)


@rule("nonzero")
def _nonzero(env: ShapeEnv, *, input: Shaped) -> Shaped:
    return shaped((env.fresh(), input.rank))


@rule("nonzero_static")
def _nonzero_static(env: ShapeEnv, *, input: Shaped, size: Size, **_: Any) -> Shaped:
    require_at_least(env, 0, "the number of places", [size])
    return shaped((size, input.rank))


def _count_of_boxes(env: ShapeEnv, dets: Shaped, each: Shaped) -> Size:
    require_rank(each, 1)
    return require_shape(env, "the sizes of the boxes", dets.shape, (*each.shape, 4))[0]


@rule("nms")
def _nms(env: ShapeEnv, *, dets: Shaped, scores: Shaped, **_: Any) -> Shaped:
    _count_of_boxes(env, dets, scores)
    return shaped([env.fresh()])


@rule("nms_mask")
def _nms_mask(env: ShapeEnv, *, dets: Shaped, order: Shaped, **_: Any) -> Shaped:
    return shaped([_count_of_boxes(env, dets, order)])


@rule("one_hot")
def _one_hot(env: ShapeEnv, *, input: Shaped, num_classes: Size) -> Shaped:
    if env.is_special(num_classes, -1):
        require_at_least(env, 1, "a size", input.shape)
        return shaped((*input.shape, env.fresh()))
    require_at_least(env, 1, "the number of classes", [num_classes])
    return shaped((*input.shape, num_classes))


@rule("embedding")
def _embedding(env: ShapeEnv, *, input: Shaped, weight: Shaped) -> Shaped:
    require_rank(weight, 2)
    _require_room(env, input.shape, weight.shape[0])
    return shaped((*input.shape, weight.shape[1]))


def _bags(env: ShapeEnv, indices: Shaped, weight: Shaped, offsets: Any, options: Any) -> Size:
    require_rank(weight, 2)
    require_rank(indices, 2 if offsets is None else 1)
    if (factors := options["per_sample_weights"]) is not None:
        require_shape(
            env, "the sizes of the indices and their weights", factors.shape, indices.shape
        )
    if offsets is None:
        require_at_least(env, 1, "the size of a bag", indices.shape[1:])
        bags = indices.shape[0]
    else:
        require_rank(offsets, 1)
        bags = offsets.shape[0] - int(options["include_last_offset"])
        require_at_least(env, 1, "the number of offsets", offsets.shape)
    _require_room(env, indices.shape, weight.shape[0])
    return bags


@rule("narrow_embedding")
def _narrow_embedding(env: ShapeEnv, *, input: Shaped, weight: Shaped, format: str) -> Shaped:
    require_at_least(env, 1, "a size of the weight", weight.shape)
    return _embedding(env, input=input, weight=weight)


@rule("embedding_bag")
def _embedding_bag(
    env: ShapeEnv, *, input: Shaped, weight: Shaped, offsets: Any, **options: Any
) -> Shaped:
    modes = ("sum", "mean", "max") if options["per_sample_weights"] is None else ("sum",)
    require_one_of("the mode", options["mode"], *modes)
    bags = _bags(env, input, weight, offsets, options)
    if (skipped := options["padding_idx"]) is not None:
        env.require("lt", skipped, weight.shape[0], "padding_idx is {}, and there are {} rows")
        env.require("ge", skipped, -weight.shape[0], "padding_idx is {}, below {}")
    return shaped((bags, weight.shape[1]))


def _declare_rowwise(bits: int, name: str, trailer: int) -> None:
    """A row is its packed values, then `trailer` bytes of scale and offset."""

    @rule(f"embedding_bag_{name}_rowwise_offsets")
    def rowwise(
        env: ShapeEnv, *, weight: Shaped, indices: Shaped, offsets: Any, **options: Any
    ) -> Shaped:
        bags = _bags(env, indices, weight, offsets, options)
        return shaped((bags, (weight.shape[1] - trailer) * (8 // bits)))


_declare_rowwise(8, "byte", trailer=8)
_declare_rowwise(4, "4bit", trailer=4)
