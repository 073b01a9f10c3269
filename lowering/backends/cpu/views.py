"""Converters that rearrange. A view costs nothing; a copy is made only where strides cannot do."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import fx

from acc import acc_ops as ops
from lowering.backends.cpu.builder import CpuBuilder, Operand, backend
from lowering.backends.cpu.memory import View
from passes.shapes import shape_of


@backend.converter(ops.clone, ops.contiguous, ops.detach)
def _identity(builder: CpuBuilder, *, input: Operand, **_: Any) -> Operand:
    return input  # every output gets memory of its own in the end


@backend.converter(ops.reshape, ops.flatten, ops.unflatten, ops.squeeze, ops.unsqueeze)
def _reshape(builder: CpuBuilder, *, input: Operand, **_: Any) -> View:
    view, shape = builder.view(input), builder.result.shape
    if [size for size in view.shape if size != 1] == [size for size in shape if size != 1]:
        steps = (step for size, step in zip(view.shape, view.strides, strict=True) if size != 1)
        strides = tuple(0 if size == 1 else next(steps) for size in shape)
        return dataclasses.replace(view, shape=shape, strides=strides)
    view = builder.dense(view)
    return dataclasses.replace(View.dense(view.storage, shape), offset=view.offset)


@backend.converter(ops.permute)
def _permute(builder: CpuBuilder, *, input: Operand, permutation: Sequence[int]) -> View:
    return builder.view(input).permuted(permutation)


@backend.converter(ops.expand)
def _expand(builder: CpuBuilder, *, input: Operand, **_: Any) -> View:
    return builder.view(input).broadcast(builder.result.shape)


def _has_equal_ranks(node: fx.Node) -> str | None:
    ranks = {len(shape_of(tensor)) for tensor in node.kwargs["tensors"]}  # type: ignore[union-attr]
    return None if len(ranks) == 1 else "its tensors differ in rank"


@backend.converter(ops.cat, requires=[_has_equal_ranks])
def _cat(builder: CpuBuilder, *, tensors: Sequence[Operand], dim: int) -> View:
    parts = [builder.view(tensor) for tensor in tensors]
    out = builder.allocate(builder.result.shape, parts[0].order(builder.sample))
    dim, start = dim % len(out.shape), 0
    for part in (part for part in parts if 0 not in part.shape):
        builder.loop(out.narrowed(dim, start, part.shape[dim]), "x0", part)
        start += part.shape[dim]
    return out
