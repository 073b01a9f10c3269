"""Converters that sort, and that select by a mask or by overlap."""

from __future__ import annotations

import functools
from typing import Any

import torch

from acc import acc_ops as ops
from acc.acc_ops.selection import float32_at_most
from acc.ir import metadata
from lowering import dtype_in
from lowering.backends.cpu.converters.cpu_builder import CpuBuilder, backend
from lowering.kit.checks import is_number
from lowering.loops import expr, views
from lowering.loops.arrays import Array, Computed, Index, Operand, Strided
from lowering.loops.expr import Expr, where
from lowering.loops.ops import labelled, reductions
from lowering.loops.ops.indexing import positions
from passes.shapes import sizes
from passes.shapes.sizes import Size

_NEVER = 2**62
_RADIX_FROM = 32768  # elements of a rising vector of integers, which torch then sorts by digits


@functools.cache
def _torch_is_always_stable() -> bool:
    """As some of its versions are."""
    places = torch.zeros(100, device="cpu").sort().indices
    return bool((places.diff() > 0).all())


def _may_sort_by_digits(dtype: torch.dtype, rank: int, descending: Any) -> bool:
    return rank == 1 and not (descending or dtype.is_floating_point or dtype == torch.bool)


def _sorts_by_digits(node: Any) -> str | None:
    input, descending = metadata.of_tensor(node.kwargs["input"]), node.kwargs["descending"]
    may = _may_sort_by_digits(input.dtype, len(input.shape), descending)
    return "it has a radix sort" if may and input.shape[0] >= _RADIX_FROM else None


def _ordered(
    b: CpuBuilder, kernel: str, input: Array, dim: int, k: Size, **options: Any
) -> tuple[Array, Array]:
    """The values and the places. The kernel finds the places."""
    if not input.rank:
        return input, views.filled((), 0, expr.INDEX)
    dim, last = dim % input.rank, views.moved(input, dim, -1)
    shape, length = (*last.shape[:-1], k), last.shape[-1]
    if 0 in shape:
        places = views.filled(shape, 0, expr.INDEX)
    else:
        has_floats, rows = input.dtype.is_floating_point, sizes.product(shape[:-1])
        keys = views.cast(views.as_matrix(last), torch.float32 if has_floats else expr.INDEX)
        job = {"input": keys, "rows": rows, "length": length, "k": k, "has_floats": has_floats}
        (matrix,) = b.launch(kernel, job | options, dtype=expr.INDEX, output=(rows, k))
        places = views.reshaped(matrix, shape)
    places = views.moved(places, -1, dim)
    return views.indexed(input, places.shape, lambda i: views.put(i, dim, places[i])), places


@backend.converter(
    ops.sort, requires=[is_number("dim", "descending", "stable")], slower=[_sorts_by_digits]
)
@labelled
def _sort(
    b: CpuBuilder, *, input: Array, dim: int, descending: bool, stable: bool | None
) -> tuple[Array, Array]:
    stable_from = (
        _RADIX_FROM if _may_sort_by_digits(input.dtype, input.rank, descending) else _NEVER
    )
    options: dict[str, Any] = {"is_descending": descending, "is_sorted": True}
    options["stable_from"] = 0 if stable or _torch_is_always_stable() else stable_from
    return _ordered(b, "sort", input, dim, (input.shape or (1,))[dim], **options)


@backend.converter(ops.topk, requires=[is_number("dim", "largest", "sorted")])
@labelled
def _topk(
    b: CpuBuilder, *, input: Array, k: Size, dim: int, largest: bool, sorted: bool, first: bool
) -> tuple[Array, Array]:
    if first:
        return reductions.first_extreme(b, input=input, dim=dim, largest=largest)
    options = {"is_descending": largest, "is_sorted": sorted, "stable_from": _NEVER}
    return _ordered(b, "topk", input, dim, k, **options)


@backend.converter(ops.nonzero_static)
@labelled
def _nonzero(b: CpuBuilder, *, input: Array, size: Size, fill_value: Size) -> Array:
    length = sizes.product(input.shape)
    if 0 in (length, *b.result.shape):
        return views.filled(b.result.shape, fill_value, expr.INDEX)
    b.expect_elements(length)
    mask = Operand(views.reshaped(views.cast(input, torch.bool), [length]), Strided.is_dense)
    job = {"mask": mask, "length": length, "count": size}
    (flat,) = b.launch("nonzero", job, dtype=expr.INDEX, output=(size,))

    def coordinate(i: Index) -> Expr:
        each = views.unraveled(expr.clamped(flat[i[:1]], length), input.shape)
        chosen = each[-1]
        for dim, other in enumerate(each[:-1]):
            chosen = where(expr.apply("eq", i[1], dim), other, chosen)
        return where(flat[i[:1]] < 0, expr.const(fill_value), chosen)

    return Computed(b.result.shape, expr.INDEX, coordinate)


@backend.converter(
    ops.nms_mask,
    requires=[dtype_in(torch.float32, torch.int64, torch.bool), is_number("iou_threshold")],
)
@labelled
def _nms(b: CpuBuilder, *, dets: Array, order: Array, iou_threshold: float) -> Array:
    if (count := order.shape[0]) == 0:
        return views.filled((0,), False, torch.bool)
    rows = positions(b, order, count)
    corners = views.indexed(dets, (4, count), lambda i: (rows[i[1:]], i[0]))

    def area(i: Index) -> Expr:
        left, top, right, bottom = (corners[(corner, i[1])] for corner in range(4))
        return (right - left) * (bottom - top)

    boxes = views.concatenated([corners, Computed((1, count), dets.dtype, area)], 0)
    job = {"boxes": boxes, "count": count, "threshold": float32_at_most(iou_threshold)}
    return b.launch("nms", job, dtype=torch.bool, output=(count,))[0]
