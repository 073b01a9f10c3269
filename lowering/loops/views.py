"""Arrays that rearrange others. Each is a map of indices, so none costs anything by itself."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lowering.loops import expr
from lowering.loops.arrays import Array, Assembled, Computed, Index, Order, Piece
from lowering.loops.expr import Expr
from passes.shapes import sizes
from passes.shapes.sizes import Shape, Size


def filled(shape: Shape, value: Any, dtype: torch.dtype) -> Array:
    return Computed(tuple(shape), dtype, lambda index: expr.const(value, dtype))


def cast(array: Array, dtype: torch.dtype) -> Array:
    if array.dtype == dtype:
        return array
    return Computed(array.shape, dtype, lambda index: array[index].to(dtype))


def indexed(array: Array, shape: Shape, source: Callable[[Index], Sequence[Any]]) -> Array:
    """The array whose element `i` is `array[source(i)]`."""
    if 0 in shape or 0 in array.shape:
        return filled(shape, 0, array.dtype)
    return Computed(tuple(shape), array.dtype, lambda index: array[source(index)])


def mapped(array: Array, dim: int, size: Size, source: Callable[[Expr], Expr]) -> Array:
    """`indexed`, along one dim."""
    dim %= array.rank
    return indexed(array, put(array.shape, dim, size), lambda i: put(i, dim, source(i[dim])))


def put(values: Sequence[Any], at: int, *new: Any) -> tuple[Any, ...]:
    return (*values[:at], *new, *values[at + 1 :])


def narrowed(array: Array, dim: int, start: Size, length: Size) -> Array:
    return mapped(array, dim, length, lambda i: i + start)


def selected(array: Array, dim: int, position: Size) -> Array:
    return indexed(array, put(array.shape, dim), lambda i: (*i[:dim], position, *i[dim:]))


def permuted(array: Array, dims: Sequence[int]) -> Array:
    dims = [dim % array.rank for dim in dims]
    shape = tuple(array.shape[dim] for dim in dims)
    return indexed(array, shape, lambda i: [i[dims.index(dim)] for dim in range(array.rank)])


def moved(array: Array, source: int, destination: int) -> Array:
    dims = [dim for dim in range(array.rank) if dim != source % array.rank]
    dims.insert(destination % array.rank, source)
    return permuted(array, dims)


def raveled(index: Sequence[Expr], shape: Shape) -> Expr:
    return expr.linear((i, sizes.product(shape[dim + 1 :])) for dim, i in enumerate(index))


def unraveled(flat: Expr, shape: Shape, order: Order | None = None) -> Index:
    """The index of the element at `flat` in a dense array."""
    index = [expr.const(0)] * len(shape)
    dims = [dim for dim in order or range(len(shape)) if shape[dim] != 1]
    for dim in reversed(dims[1:]):
        flat, index[dim] = flat // shape[dim], flat % shape[dim]
    for dim in dims[:1]:
        index[dim] = flat
    return tuple(index)


def reshaped(array: Array, shape: Sequence[Size]) -> Array:
    shape = tuple(shape)
    if shape == array.shape:
        return array
    return indexed(array, shape, lambda index: unraveled(raveled(index, shape), array.shape))


def as_matrix(array: Array) -> Array:
    return reshaped(array, (sizes.product(array.shape[:-1]), array.shape[-1]))


def spread(index: Index, shape: Shape, own: Shape) -> Index:
    """Where element `index` of `shape` comes from, in an array of shape `own` broadcast to it."""
    lead = len(shape) - len(own)
    # Sizes that differ only in form are equal, or this one is 1. Clamping is right for both.
    return tuple(
        i if sizes.same(size, full) else expr.clamped(i, size)
        for i, full, size in zip(index[lead:], shape[lead:], own, strict=True)
    )


def broadcast(array: Array, shape: Sequence[Size]) -> Array:
    shape = tuple(shape)
    if shape == array.shape:
        return array
    return indexed(array, shape, lambda index: spread(index, shape, array.shape))


def _box(corner: Shape, shape: Shape, whole: Array) -> Array:
    return indexed(
        whole, shape, lambda index: [i + at for i, at in zip(index, corner, strict=True)]
    )


def _tiled(shape: Shape, parts: Sequence[tuple[Shape, Array]], order: Order | None = None) -> Array:
    """`parts` are (corner, array), and cover the shape once."""
    pieces = [
        Piece(functools.partial(_box, corner, part.shape), part)
        for corner, part in parts
        if 0 not in part.shape
    ]
    dtype = parts[0][1].dtype
    return Assembled(shape, dtype, pieces, True, order=order) if pieces else filled(shape, 0, dtype)


def concatenated(parts: Sequence[Array], dim: int) -> Array:
    if len(parts) == 1:
        return parts[0]
    dim, origin = dim % parts[0].rank, (0,) * parts[0].rank
    lengths = [part.shape[dim] for part in parts]
    corners = [put(origin, dim, start) for start in itertools.accumulate([0, *lengths[:-1]])]
    shape = put(parts[0].shape, dim, sizes.total(lengths))
    return _tiled(shape, list(zip(corners, parts, strict=True)))


def padded(
    array: Array, margins: Sequence[tuple[Size, Size]], value: Any, order: Order | None = None
) -> Array:
    """`margins` are the cells before and after each dim. None is negative."""
    corner = tuple(before for before, _ in margins)
    shape = tuple(size + sum(margin) for size, margin in zip(array.shape, margins, strict=True))
    parts = [(corner, array)]
    for dim, (before, after) in enumerate(margins):
        for start, length in ((0, before), (before + array.shape[dim], after)):
            border = filled((*array.shape[:dim], length, *shape[dim + 1 :]), value, array.dtype)
            parts.append(((*corner[:dim], start, *[0] * (array.rank - dim - 1)), border))
    return _tiled(shape, parts, order)


def updated(array: Array, *pieces: Piece) -> Array:
    """A copy of `array`, with the pieces written over it."""
    written = [piece for piece in pieces if 0 not in piece.source.shape]
    if 0 in array.shape or not written:
        return array
    return Assembled(array.shape, array.dtype, [Piece(lambda whole: whole, array), *written], False)
