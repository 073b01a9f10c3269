"""Views, and copies that only rearrange."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from passes.shapes import sizes
from passes.shapes.env import MisfitError, Shaped, ShapeEnv, UnknownError
from passes.shapes.rules.table import (
    distinct_positions,
    position,
    positions,
    replaced,
    require_at_least,
    require_broadcasts_to,
    require_dims,
    require_one_of,
    require_rank,
    require_representable,
    rule,
    shaped,
    size_along,
)
from passes.shapes.sizes import Shape, Size, product

_MAX_LISTED_PIECES = 4096


@rule(
    "clone contiguous detach to_dtype rand_like randn_like dropout dequantize "
    "quantize_per_tensor rescale_quantize_per_tensor quantized_hardswish"
)
def _unchanged(env: ShapeEnv, *, input: Shaped, **_: Any) -> Shaped:
    return shaped(input.shape)


@rule("full_like")
def _full_like(env: ShapeEnv, *, input: Shaped, fill_value: Any, dtype: Any, **_: Any) -> Shaped:
    require_representable(env, fill_value, dtype or input.dtype)
    return shaped(input.shape)


@rule("quantize_per_channel rescale_quantize_per_channel")
def _quantized_by_channel(env: ShapeEnv, *, input: Shaped, acc_out_ty: Any) -> Shaped:
    qparams = acc_out_ty.qparams
    if not 0 <= qparams["axis"] < input.rank:
        raise MisfitError(f"a tensor of rank {input.rank} has no axis {qparams['axis']}")
    for vector in (qparams["scale"], qparams["zero_point"]):
        count = product(vector.shape) if hasattr(vector, "shape") else len(vector)
        env.equal(input.shape[qparams["axis"]], count, "the numbers of channels and of scales")
    return shaped(input.shape)


@rule("laid_out")
def _laid_out(env: ShapeEnv, *, input: Shaped, order: Any) -> Shaped:
    require_at_least(env, 0, "a dim", order)
    _permute(env, input=input, permutation=order)
    return shaped(input.shape)


@rule("flip")
def _flip(env: ShapeEnv, *, input: Shaped, dims: Any) -> Shaped:
    distinct_positions(dims, input.rank)
    return shaped(input.shape)


@rule("roll")
def _roll(env: ShapeEnv, *, input: Shaped, shifts: Any, dims: Any) -> Shaped:
    if len(shifts) != max(len(dims), 1):
        raise MisfitError(f"{len(shifts)} shifts do not suit {len(dims)} dims")
    require_dims(input, len(positions(dims, input.rank)[:1]))
    return shaped(input.shape)


@rule("tril triu")
def _triangle(env: ShapeEnv, *, input: Shaped, **_: Any) -> Shaped:
    require_dims(input, 2)
    return shaped(input.shape)


@rule("copy_")
def _copy(env: ShapeEnv, *, input: Shaped, src: Shaped) -> Shaped:
    require_broadcasts_to(env, src.shape, input.shape)
    return shaped(input.shape)


def _requested(env: ShapeEnv, size: Size) -> Size:
    """One of the sizes that a view is asked for, or None for -1."""
    if env.depends_on_data(size) and not env.decide("ge", size, 0):
        return env.fresh()  # it may be -1 on one call, and a size on the next
    if env.is_special(size, -1):
        return None
    require_at_least(env, 0, "a size", [size])
    return size


def _resolved(env: ShapeEnv, wanted: Any, total: Size) -> Shape:
    """`wanted` with its -1 worked out, holding `total` elements."""
    wanted = [_requested(env, size) for size in wanted]
    given = [size for size in wanted if size is not None]
    if len(given) == len(wanted):
        env.equal(product(given), total, "the numbers of elements")
        return tuple(wanted)
    if len(given) < len(wanted) - 1:
        raise MisfitError("only one size can be -1")
    rest = env.exact_div(total, product(given))
    return tuple(rest if size is None else size for size in wanted)


@rule("reshape")
def _reshape(env: ShapeEnv, *, input: Shaped, shape: Any) -> Shaped:
    return shaped(_resolved(env, shape, product(input.shape)))


@rule("unflatten")
def _unflatten(env: ShapeEnv, *, input: Shaped, dim: int, sizes: Any) -> Shaped:
    require_dims(input)
    require_at_least(env, 1, "the number of sizes", [len(sizes)])
    return replaced(input.shape, dim, *_resolved(env, sizes, size_along(input, dim)))


@rule("flatten")
def _flatten(env: ShapeEnv, *, input: Shaped, start_dim: int, end_dim: int) -> Shaped:
    start, end = positions((start_dim, end_dim), input.rank)
    if start > end:
        raise MisfitError("start_dim comes after end_dim")
    shape = input.shape
    return shaped((*shape[:start], product(shape[start : end + 1]), *shape[end + 1 :]))


@rule("squeeze")
def _squeeze(env: ShapeEnv, *, input: Shaped, dim: Any) -> Shaped:
    candidates = range(input.rank) if dim is None else distinct_positions(dim, input.rank)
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
    padded = (None,) * (len(sizes) - input.rank) + input.shape
    asked = [_requested(env, size) for size in sizes]
    shape = tuple(old if new is None else new for old, new in zip(padded, asked, strict=False))
    if None in shape:
        raise MisfitError("a new dim cannot have the size -1")
    require_broadcasts_to(env, input.shape, shape)
    return shaped(shape)


@rule("slice_tensor")
def _slice_tensor(
    env: ShapeEnv, *, input: Shaped, dim: int, start: Size, stop: Size, extent: Size
) -> Shaped:
    require_dims(input)
    size = size_along(input, dim)
    if extent is not None:
        env.equal(extent, size, "the sum of the parts and the whole")
    env.require("ge", stop - start, 0, "a length of {} is negative")
    env.require("ge", start, -size, "{} is before the start")
    if not env.depends_on_data(start):
        end = stop + size if env.assume("lt", start, 0) else stop
        env.require("le", end, size, "the slice ends at {}, past the size {}")
    return replaced(input.shape, dim, stop - start)


@dataclass(frozen=True)
class Pieces:
    """The parts of a split, whose number may be symbolic."""

    whole: Shaped
    dim: int
    step: Size
    length: Size

    def part(self, env: ShapeEnv, index: Size) -> Shaped:
        if env.assume("lt", index, 0):
            index += self.length
        env.require("ge", index, 0, "there is no part {}")
        env.require("lt", index, self.length, "there is no part {} among {}")
        size = self.step
        if not env.decide("lt", index + 1, self.length):
            size = env.minimum(size, self.whole.shape[self.dim] - index * size)
        return Shaped(replaced(self.whole.shape, self.dim, size).shape, self.whole.dtype)


def _pieces(env: ShapeEnv, input: Shaped, dim: int, step: Size, length: Size) -> Any:
    require_dims(input)
    pieces = Pieces(input, position(dim, input.rank), step, length)
    if not sizes.is_static(length) or length > _MAX_LISTED_PIECES:
        return pieces
    return tuple(pieces.part(env, index) for index in range(length))


@rule("split")
def _split(env: ShapeEnv, *, input: Shaped, split_size: Size, dim: int) -> Any:
    if (size := size_along(input, dim)) == 0:
        require_at_least(env, 0, "the size of a part", [split_size])
        return _pieces(env, input, dim, split_size, 1)
    require_at_least(env, 1, "the size of a part", [split_size])
    return _pieces(env, input, dim, split_size, env.maximum(env.ceil_div(size, split_size), 1))


@rule("chunk")
def _chunk(env: ShapeEnv, *, input: Shaped, chunks: Size, dim: int) -> Any:
    require_at_least(env, 1, "the number of chunks", [chunks])
    if env.assume("eq", size := size_along(input, dim), 0):
        return _pieces(env, input, dim, 0, chunks)
    step = env.ceil_div(size, chunks)
    return _pieces(env, input, dim, step, env.ceil_div(size, step))


@rule("tuple_construct")
def _tuple(env: ShapeEnv, *, tensors: Any) -> Any:
    return tuple(tensors)


@rule("windows")
def _windows(env: ShapeEnv, *, input: Shaped, dimension: int, size: Size, step: Size) -> Shaped:
    require_at_least(env, 0, "the window", [size])
    require_at_least(env, 1, "the step", [step])
    whole = size_along(input, dimension)
    env.require("le", size, whole, "a window of {} does not fit in {}")
    if not input.rank:
        return shaped([size])
    count = env.floor_div(whole - size, step) + 1
    return shaped((*replaced(input.shape, dimension, count).shape, size))


@rule("diagonal")
def _diagonal(env: ShapeEnv, *, input: Shaped, offset: Size, dim1: int, dim2: int) -> Shaped:
    dims = distinct_positions((dim1, dim2), input.rank)
    rows = input.shape[dims[0]] + env.minimum(offset, 0)
    columns = input.shape[dims[1]] - env.maximum(offset, 0)
    others = (size for dim, size in enumerate(input.shape) if dim not in dims)
    return shaped((*others, env.maximum(env.minimum(rows, columns), 0)))


@rule("as_strided")
def _as_strided(env: ShapeEnv, *, size: Any, stride: Any, **_: Any) -> Shaped:
    require_at_least(env, 0, "a size or a stride", (*size, *stride))
    return shaped(size)


@rule("view_as_real")
def _view_as_real(env: ShapeEnv, *, input: Shaped) -> Shaped:
    return shaped((*input.shape, 2))


@rule("view_as_complex")
def _view_as_complex(env: ShapeEnv, *, input: Shaped) -> Shaped:
    require_dims(input)
    env.equal(input.shape[-1], 2, "the last size and a pair")
    return shaped(input.shape[:-1])


@rule("cat quantized_cat")
def _cat(env: ShapeEnv, *, tensors: Any, dim: int, **_: Any) -> Shaped:
    require_at_least(env, 1, "the number of tensors", [len(tensors)])
    if all(tensor.shape == (0,) for tensor in tensors):
        return shaped([0])
    mixed = any(tensor.rank != 1 for tensor in tensors)

    def is_skipped(tensor: Shaped) -> bool:  # an empty vector goes with anything
        return mixed and tensor.rank == 1 and env.is_special(tensor.shape[0], 0)

    first, *rest = [tensor for tensor in tensors if not is_skipped(tensor)]
    require_dims(first)
    at, shape = position(dim, first.rank), list(first.shape)
    for tensor in rest:
        if tensor.rank != first.rank:
            raise MisfitError(f"the ranks differ: {first.rank} and {tensor.rank}")
        for axis, size in enumerate(tensor.shape):
            if axis != at:
                shape[axis] = env.equal(shape[axis], size)
    shape[at] = sizes.total(tensor.shape[at] for tensor in (first, *rest))
    return shaped(shape)


@rule("tile")
def _tile(env: ShapeEnv, *, input: Shaped, dims: Any) -> Shaped:
    require_at_least(env, 0, "a number of copies", dims)
    rank = max(input.rank, len(dims))
    shape, counts = ((1,) * (rank - len(x)) + tuple(x) for x in (input.shape, dims))
    return shaped(size * count for size, count in zip(shape, counts, strict=True))


@rule("repeat_interleave")
def _repeat_interleave(
    env: ShapeEnv, *, input: Shaped, repeats: Any, dim: int | None, output_size: Size
) -> Shaped:
    shape, dim = ((product(input.shape),), 0) if dim is None else (input.shape, dim)
    require_dims(whole := shaped(shape))
    size = size_along(whole, dim)
    if isinstance(repeats, tuple | list):
        raise MisfitError("repeats must be a number or a tensor")
    if isinstance(repeats, Shaped):
        require_broadcasts_to(env, repeats.shape, (size,))
        return replaced(shape, dim, env.fresh() if output_size is None else output_size)
    require_at_least(env, 0, "the number of copies", [repeats])
    if output_size is not None:
        env.equal(size * repeats, output_size, "the result's size and output_size")
    return replaced(shape, dim, size * repeats)


@rule("pad")
def _pad(env: ShapeEnv, *, input: Shaped, pad: Any, mode: str, value: Any) -> Shaped:
    axes, odd = divmod(len(pad), 2)
    if odd or axes > input.rank:
        raise MisfitError(f"{len(pad)} paddings do not suit a tensor of rank {input.rank}")
    require_one_of("the mode", mode, "constant", "reflect", "replicate", "circular")
    if mode != "constant":
        require_one_of("the value", value, None, 0)
        require_rank(input, axes + 1, axes + 2)
    if mode in ("reflect", "replicate"):
        require_one_of("the number of padded dims", axes, 1, 2, 3)
        require_at_least(env, 1, "a size", input.shape[-axes - 1 :])
    shape = list(input.shape)
    for axis in range(axes):
        shape[-1 - axis] = _padded(env, shape[-1 - axis], *pad[2 * axis : 2 * axis + 2], mode=mode)
    return shaped(shape)


def _padded(env: ShapeEnv, size: Size, *sides: Size, mode: str) -> Size:
    if mode in ("constant", "circular"):  # these crop first
        kept = size + sum(env.minimum(cells, 0) for cells in sides)
        require_at_least(env, 0, "what is left after cropping", [kept])
    for cells in sides:
        if mode == "reflect":
            env.require("lt", cells, size, "a padding of {} cannot be reflected in a size of {}")
        elif mode == "circular":
            if env.decide("gt", cells, kept) and env.decide("le", cells, size):
                raise UnknownError  # torch wraps cells that it has not yet written
            env.require("le", cells, kept, "a padding of {} wraps more than once around {}")
    least = int(mode in ("reflect", "replicate"))
    require_at_least(env, least, "the padded size", [size + sum(sides)])
    return size + sum(sides)
