"""Reading and replacing elements by index.

ONNX counts a negative index from the end everywhere. torch does so only in `x[index]`, and
elsewhere rejects it, so there it is first made an index that ONNX rejects too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from acc import acc_ops as ops
from acc.acc_ops.selection import float32_at_most
from acc.ir import metadata
from lowering import argument_in, dtype_in
from lowering.backends.onnx.onnx_builder import OnnxBuilder, Value, converter, is_float32
from lowering.kit.checks import (
    has_dims,
    has_equal_ranks,
    index_entries,
    indexes_by_position,
    is_number,
)
from passes.core import analysis
from passes.core.builder import env_of
from passes.shapes import Shaped, sizes
from passes.shapes.rules import apply_rule
from passes.shapes.rules.indexing import spelled_out
from passes.shapes.rules.table import broadcast
from passes.shapes.sizes import Shape, Size

_FAR = 2**62


def _not_negative(b: OnnxBuilder, index: Value) -> str:
    wide = b.cast(index, torch.int64)
    return b.op("Where", b.op("Less", wide, b.literal(0)), b.literal(_FAR), wide)


def _select(b: OnnxBuilder, x: str, shape: Shape, idx: Any) -> tuple[str, Shape]:
    """`x[idx]` and its shape: slices and single positions first, then the index tensors."""
    env = env_of(b.node.graph.owning_module)
    given = idx if isinstance(idx, tuple) else (idx,)
    typed = tuple(Shaped(e.shape, e.dtype) if isinstance(e, Value) else e for e in given)
    values = iter(entry for entry in given if isinstance(entry, Value))
    basic, indexers, dim, kept = [], {}, 0, 0
    for entry in spelled_out(typed, len(shape)):
        operand = next(values) if isinstance(entry, Shaped) else entry
        if entry is None:
            kept += 1
        elif isinstance(entry, slice):
            if entry != slice(None):
                stop = _FAR if entry.stop is None else entry.stop
                x = b.narrow(x, dim, entry.start or 0, stop, entry.step or 1)
            dim, kept = dim + 1, kept + 1
        elif isinstance(operand, Value) and operand.rank:
            indexers[kept], entry = operand, slice(None)
            dim, kept = dim + 1, kept + 1
        else:
            x, entry = b.op("Gather", x, b.cast(operand, torch.int64), axis=dim), 0
        basic.append(entry)
    sliced, final = (
        apply_rule(env, ops.getitem, {"input": Shaped(shape), "idx": i}).shape
        for i in (tuple(basic), typed)
    )
    if kept != dim:
        x = b.reshape(x, sliced)
    if len(indexers) <= 1:
        for axis, index in indexers.items():
            x = b.op("Gather", x, b.cast(index, torch.int64), axis=axis)
        return x, final

    common, places = broadcast(env, *(index.shape for index in indexers.values())), list(indexers)
    columns = (
        b.reshape(b.expand(b.cast(i, torch.int64), common), (*common, 1)) for i in indexers.values()
    )
    front = b.transpose(x, [*places, *(d for d in range(kept) if d not in places)])
    x = b.op("GatherND", front, b.op("Concat", *columns, axis=-1))
    if places == list(range(places[0], places[-1] + 1)):  # adjacent ones stay where they were
        lead = range(len(common), len(common) + places[0])
        x = b.transpose(x, [*lead, *range(len(common)), *range(lead.stop, len(final))])
    return x, final


@converter(ops.getitem, requires=[indexes_by_position])
def _getitem(b: OnnxBuilder, *, input: Value, idx: Any) -> str:
    return _select(b, input, input.shape, idx)[0]


def _is_one_mask(node: fx.Node) -> bool:
    value = node.kwargs["value"]
    single = analysis.dtype_of(value) is None or not metadata.of_tensor(value).shape  # type: ignore[arg-type]
    return [analysis.dtype_of(entry) for entry in index_entries(node)] == [torch.bool] and single


def _adds_no_booleans(node: fx.Node) -> str | None:
    adds = node.target is ops.index_accumulate and analysis.dtype_of(node) == torch.bool
    return "it adds booleans" if adds else None


@converter(
    ops.setitem,
    ops.index_accumulate,
    requires=[
        _adds_no_booleans,
        lambda node: None if _is_one_mask(node) else indexes_by_position(node),
    ],
)
def _setitem(b: OnnxBuilder, *, input: Value, idx: Any, value: Any) -> str:
    adds = b.node.target is ops.index_accumulate
    if _is_one_mask(b.node):
        mask = idx[0] if isinstance(idx, tuple) else idx
        spread = b.reshape(mask, (*mask.shape, *[1] * (input.rank - mask.rank)))
        return b.where(spread, b.op("Add", input, value) if adds else value, input, input.dtype)
    # Index a tensor of positions in the same way, to learn where the values go.
    positions = b.reshape(b.arange(sizes.product(input.shape)), input.shape)
    chosen, shape = _select(b, positions, input.shape, idx)
    updates = b.reshape(b.expand(b.cast(value, input.dtype), shape), [-1])
    operands = b.reshape(input, [-1]), b.reshape(chosen, [-1]), updates
    flat = b.op("ScatterElements", *operands, reduction="add" if adds else "none")
    return b.reshape(flat, input.shape)


@converter(ops.embedding)
def _embedding(b: OnnxBuilder, *, input: Value, weight: Value) -> str:
    return b.op("Gather", weight, _not_negative(b, input))


@converter(ops.index_select, requires=[has_dims])
def _index_select(b: OnnxBuilder, *, input: Value, dim: int, index: Value) -> str:
    return b.op("Gather", input, b.reshape(_not_negative(b, index), [-1]), axis=dim)


@converter(ops.gather, requires=[has_equal_ranks])
def _gather(b: OnnxBuilder, *, input: Value, dim: int, index: Value) -> str:
    return b.op("GatherElements", input, _not_negative(b, index), axis=dim)


@converter(
    ops.scatter,
    ops.scatter_reduce,
    requires=[
        has_equal_ranks,
        argument_in("reduce", "sum", "prod"),
        argument_in("include_self", True),
    ],
)
def _scatter(
    b: OnnxBuilder, *, input: Value, dim: int, index: Value, src: Any, **options: Any
) -> str:
    if isinstance(src, Value):
        updates = b.op("Slice", src, b.ints([0] * index.rank), b.ints(index.shape))
    else:
        updates = b.expand(b.cast(src, input.dtype), index.shape)
    reduction = {"sum": "add", "prod": "mul"}.get(options.get("reduce", ""), "none")
    return b.op(
        "ScatterElements", input, _not_negative(b, index), updates, axis=dim, reduction=reduction
    )


@converter(ops.index_copy, ops.index_add, requires=[has_dims, argument_in("alpha", 1)])
def _index_update(
    b: OnnxBuilder, *, input: Value, dim: int, index: Value, source: Value, **_: Any
) -> str:
    along = b.reshape(_not_negative(b, index), [-1, *[1] * (input.rank - 1 - dim % input.rank)])
    reduction = "add" if b.node.target is ops.index_add else "none"
    return b.op(
        "ScatterElements",
        input,
        b.expand(along, source.shape),
        source,
        axis=dim,
        reduction=reduction,
    )


@converter(ops.nonzero_static, requires=[has_dims])
def _nonzero(b: OnnxBuilder, *, input: Value, size: Size, fill_value: Size) -> str:
    found = b.transpose(b.op("NonZero", b.cast(input, torch.bool)), [1, 0])
    filler = b.expand(b.cast(fill_value, torch.int64), b.result.shape)
    return b.narrow(b.op("Concat", found, filler, axis=0), 0, 0, size)


def _has_a_usual_threshold(node: Any) -> str | None:
    return None if 0 <= node.kwargs["iou_threshold"] <= 1 else "its threshold is not from 0 to 1"


@converter(
    ops.nms_mask,
    requires=[
        dtype_in(torch.float32, torch.int64, torch.bool),
        is_number("iou_threshold"),
        _has_a_usual_threshold,
    ],
)
def _nms(b: OnnxBuilder, *, dets: Value, order: Value, iou_threshold: float) -> str:
    """ONNX would turn round a box whose corners are swapped, where torch finds it empty."""
    boxes, (count,) = b.op("Gather", dets, _not_negative(b, order)), order.shape
    rises = b.op("Less", b.narrow(boxes, 1, 0, 2), b.narrow(boxes, 1, 2, 4))
    is_proper = b.op("And", b.narrow(rises, 1, 0, 1), b.narrow(rises, 1, 1, 2))
    boxes = b.reshape(b.where(is_proper, boxes, 0, dets.dtype), (1, count, 4))
    scores = b.reshape(b.cast(b.op("Neg", b.arange(count)), dets.dtype), (1, 1, count))
    threshold = b.literal([float32_at_most(iou_threshold)], dets.dtype)
    found = b.op("NonMaxSuppression", boxes, scores, b.ints([count]), threshold)
    kept = b.op("Gather", found, b.literal(2), axis=1)
    marks = b.op("Expand", b.literal(1), b.op("Shape", kept))
    return b.cast(b.op("ScatterElements", b.expand(b.literal(0), [count]), kept, marks), torch.bool)


@converter(ops.one_hot)
def _one_hot(b: OnnxBuilder, *, input: Value, **_: Any) -> str:
    classes = b.arange(b.result.shape[-1])
    checked = b.op("Gather", classes, _not_negative(b, input))
    return b.cast(b.op("Equal", b.reshape(checked, (*input.shape, 1)), classes), torch.int64)


@converter(
    ops.embedding_bag,
    requires=[
        is_float32,
        argument_in("mode", "sum", "mean"),
        argument_in("padding_idx", None),
        argument_in("include_last_offset", False),
    ],
)
def _embedding_bag(
    b: OnnxBuilder,
    *,
    input: Value,
    weight: Value,
    offsets: Any,
    mode: str,
    per_sample_weights: Any,
    **_: Any,
) -> str:
    rows = b.op("Gather", weight, _not_negative(b, input))
    if per_sample_weights is not None:
        rows = b.op("Mul", rows, b.reshape(per_sample_weights, (*input.shape, 1)))
    if input.rank == 2:
        return b.reduce("ReduceSum" if mode == "sum" else "ReduceMean", rows, [1], keepdim=False)

    def added(into: Any, at: str, values: str, dtype: torch.dtype) -> str:
        zeros = b.expand(b.cast(0, dtype), into)
        return b.op("ScatterElements", zeros, at, values, reduction="add")

    steps = b.op("Less", b.narrow(offsets, 0, 1, _FAR), b.narrow(offsets, 0, 0, -1))
    b.fail_if(b.op("Concat", steps, b.literal([False], torch.bool), axis=0))  # they must not fall
    # Each index's bag is the number of offsets at or before it, less one.
    (count,), (bags, width) = input.shape, b.result.shape
    starts = added(
        [count + 1], _not_negative(b, offsets), b.expand(b.literal(1), [bags]), torch.int64
    )
    ordinal = b.op("CumSum", b.narrow(starts, 0, 0, count), b.literal(0))
    bag = b.op("Gather", b.op("Concat", b.literal([_FAR]), b.arange(bags), axis=0), ordinal)
    total = added(
        [bags, width], b.expand(b.reshape(bag, [-1, 1]), [count, width]), rows, torch.float32
    )
    if mode == "sum":
        return total
    one = b.cast(1, torch.float32)
    members = added([bags], bag, b.expand(one, [count]), torch.float32)
    return b.op("Div", total, b.reshape(b.op("Max", members, one), [-1, 1]))
