"""Views, and copies that only rearrange."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from passes.shapes import sizes
from passes.shapes.env import MisfitError, Shaped, ShapeEnv
from passes.shapes.rules.table import (
    position,
    positions,
    replaced,
    require_broadcasts_to,
    rule,
    shaped,
)
from passes.shapes.sizes import Shape, Size, product


@rule(
    "clone laid_out contiguous detach to_dtype full_like rand_like randn_like dropout dequantize "
    "quantize_per_tensor quantize_per_channel rescale_quantize_per_tensor "
    "rescale_quantize_per_channel"
)
def _unchanged(env: ShapeEnv, *, input: Shaped, **_: Any) -> Shaped:
    return shaped(input.shape)


@rule("flip roll")
def _along_dims(env: ShapeEnv, *, input: Shaped, dims: Any, **_: Any) -> Shaped:
    positions(dims, input.rank)
    return shaped(input.shape)


@rule("tril triu")
def _triangle(env: ShapeEnv, *, input: Shaped, **_: Any) -> Shaped:
    position(-2, input.rank)
    return shaped(input.shape)


@rule("copy_")
def _copy(env: ShapeEnv, *, input: Shaped, src: Shaped) -> Shaped:
    require_broadcasts_to(env, src.shape, input.shape)
    return shaped(input.shape)


def _resolved(env: ShapeEnv, wanted: Any, total: Size) -> Shape:
    """`wanted` with its -1 worked out, holding `total` elements."""
    given = [size for size in wanted if size != -1]
    for size in given:
        env.require("ge", size, 0, "a size of {} is negative")
    if len(given) == len(wanted):
        env.equal(product(given), total, "the numbers of elements")
        return tuple(wanted)
    if len(given) < len(wanted) - 1:
        raise MisfitError("only one size can be -1")
    rest = env.exact_div(total, product(given))
    return tuple(rest if size == -1 else size for size in wanted)


@rule("reshape")
def _reshape(env: ShapeEnv, *, input: Shaped, shape: Any) -> Shaped:
    return shaped(_resolved(env, shape, product(input.shape)))


@rule("unflatten")
def _unflatten(env: ShapeEnv, *, input: Shaped, dim: int, sizes: Any) -> Shaped:
    whole = input.shape[position(dim, input.rank)]
    return replaced(input.shape, dim, *_resolved(env, sizes, whole))


@rule("flatten")
def _flatten(env: ShapeEnv, *, input: Shaped, start_dim: int, end_dim: int) -> Shaped:
    start, end = positions((start_dim, end_dim), input.rank)
    if start > end:
        raise MisfitError("start_dim comes after end_dim")
    shape = input.shape
    return shaped((*shape[:start], product(shape[start : end + 1]), *shape[end + 1 :]))


@rule("squeeze")
def _squeeze(env: ShapeEnv, *, input: Shaped, dim: Any) -> Shaped:
    candidates = range(input.rank) if dim is None else positions(dim, input.rank)
    return shaped(
        size
        for at, size in enumerate(input.shape)
        if at not in candidates or not env.assume("eq", size, 1)
    )


@rule("unsqueeze")
def _unsqueeze(env: ShapeEnv, *, input: Shaped, dim: int) -> Shaped:
    at = position(dim, input.rank + 1)
    return shaped((*input.shape[:at], 1, *input.shape[at:]))


@rule("permute")
def _permute(env: ShapeEnv, *, input: Shaped, permutation: Any) -> Shaped:
    order = positions(permutation, input.rank)
    if sorted(order) != list(range(input.rank)):
        raise MisfitError(f"{list(permutation)} is not an order of {input.rank} dims")
    return shaped(input.shape[dim] for dim in order)


@rule("expand")
def _expand(env: ShapeEnv, *, input: Shaped, sizes: Any) -> Shaped:
    padded = (-1,) * (len(sizes) - input.rank) + input.shape
    shape = tuple(old if new == -1 else new for old, new in zip(padded, sizes, strict=False))
    if -1 in shape:
        raise MisfitError("a new dim cannot have the size -1")
    require_broadcasts_to(env, input.shape, shape)
    return shaped(shape)


@rule("slice_tensor")
def _slice_tensor(
    env: ShapeEnv, *, input: Shaped, dim: int, start: Size, stop: Size, extent: Size
) -> Shaped:
    size = input.shape[position(dim, input.rank)]
    if extent is not None:
        env.equal(extent, size, "the sum of the parts and the whole")
    env.require("ge", stop - start, 0, "a length of {} is negative")
    env.require("ge", start, -size, "{} is before the start")
    end = stop + size if env.decide("lt", start, 0) else stop
    env.require("le", end, size, "the slice ends at {}, past the size {}")
    return replaced(input.shape, dim, stop - start)


@dataclass(frozen=True)
class Pieces:
    """The parts of a split, whose number may be symbolic."""

    env: ShapeEnv
    whole: Shaped
    dim: int
    step: Size
    length: Size

    def __getitem__(self, index: int) -> Shaped:
        self.env.require("lt", index, self.length, "there is no part {} among {}")
        left = self.whole.shape[self.dim] - index * self.step
        if self.env.decide("lt", index + 1, self.length):
            return replaced(self.whole.shape, self.dim, self.step)
        return replaced(self.whole.shape, self.dim, self.env.minimum(self.step, left))


def _pieces(env: ShapeEnv, input: Shaped, dim: int, step: Size, if_empty: Size) -> Any:
    at = position(dim, input.rank)
    size = input.shape[at]
    pieces = Pieces(env, input, at, step, if_empty if size == 0 else env.ceil_div(size, step))
    return (
        tuple(pieces[i] for i in range(pieces.length)) if sizes.is_static(pieces.length) else pieces
    )


@rule("split")
def _split(env: ShapeEnv, *, input: Shaped, split_size: Size, dim: int) -> Any:
    return _pieces(env, input, dim, split_size, if_empty=1)


@rule("chunk")
def _chunk(env: ShapeEnv, *, input: Shaped, chunks: Size, dim: int) -> Any:
    step = env.ceil_div(input.shape[position(dim, input.rank)], chunks)
    return _pieces(env, input, dim, step, if_empty=chunks)


@rule("tuple_construct")
def _tuple(env: ShapeEnv, *, tensors: Any) -> Any:
    return tuple(tensors)


@rule("windows")
def _windows(env: ShapeEnv, *, input: Shaped, dimension: int, size: Size, step: Size) -> Shaped:
    if not input.rank:
        return shaped([size])
    whole = input.shape[position(dimension, input.rank)]
    env.require("le", size, whole, "a window of {} does not fit in {}")
    count = env.floor_div(whole - size, step) + 1
    return shaped((*replaced(input.shape, dimension, count).shape, size))


@rule("diagonal")
def _diagonal(env: ShapeEnv, *, input: Shaped, offset: Size, dim1: int, dim2: int) -> Shaped:
    dims = positions((dim1, dim2), input.rank)
    rows = input.shape[dims[0]] + env.minimum(offset, 0)
    columns = input.shape[dims[1]] - env.maximum(offset, 0)
    others = (size for dim, size in enumerate(input.shape) if dim not in dims)
    return shaped((*others, env.maximum(env.minimum(rows, columns), 0)))


@rule("as_strided")
def _as_strided(env: ShapeEnv, *, size: Any, **_: Any) -> Shaped:
    return shaped(size)


@rule("view_as_real")
def _view_as_real(env: ShapeEnv, *, input: Shaped) -> Shaped:
    return shaped((*input.shape, 2))


@rule("view_as_complex")
def _view_as_complex(env: ShapeEnv, *, input: Shaped) -> Shaped:
    env.equal(input.shape[-1], 2, "the last size and a pair")
    return shaped(input.shape[:-1])


@rule("cat")
def _cat(env: ShapeEnv, *, tensors: Any, dim: int) -> Shaped:
    first, *rest = [t for t in tensors if t.shape != (0,)] or tensors[:1]  # torch skips those
    at, shape = position(dim, first.rank), list(first.shape)
    for tensor in rest:
        if tensor.rank != first.rank:
            raise MisfitError(f"the ranks differ: {first.rank} and {tensor.rank}")
        for axis, size in enumerate(tensor.shape):
            shape[axis] = shape[axis] + size if axis == at else env.equal(shape[axis], size)
    return shaped(shape)


@rule("tile")
def _tile(env: ShapeEnv, *, input: Shaped, dims: Any) -> Shaped:
    rank = max(input.rank, len(dims))
    shape, counts = ((1,) * (rank - len(x)) + tuple(x) for x in (input.shape, dims))
    return shaped(size * count for size, count in zip(shape, counts, strict=True))


@rule("repeat_interleave")
def _repeat_interleave(
    env: ShapeEnv, *, input: Shaped, repeats: Any, dim: int | None, output_size: Size
) -> Shaped:
    shape, dim = ((product(input.shape),), 0) if dim is None else (input.shape, dim)
    size = shape[position(dim, len(shape))]
    if isinstance(repeats, tuple | list):
        raise MisfitError("repeats must be a number or a tensor")
    if isinstance(repeats, Shaped):
        return replaced(shape, dim, env.fresh() if output_size is None else output_size)
    return replaced(shape, dim, size * repeats)


@rule("pad")
def _pad(env: ShapeEnv, *, input: Shaped, pad: Any, **_: Any) -> Shaped:
    if len(pad) % 2 or len(pad) > 2 * input.rank:
        raise MisfitError(f"{len(pad)} paddings do not suit a tensor of rank {input.rank}")
    shape = list(input.shape)
    for pair in range(len(pad) // 2):
        shape[-1 - pair] += pad[2 * pair] + pad[2 * pair + 1]
        env.require("ge", shape[-1 - pair], 0, "the padded size {} is negative")
    return shaped(shape)
