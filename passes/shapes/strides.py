"""The conditions on sizes under which a tensor lies in memory as it did on the sample."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import fx

from acc import acc_ops
from acc.ir import facts, metadata
from passes.shapes.env import ShapeEnv
from passes.shapes.inference import shape_of, symbolic
from passes.shapes.rules.indexing import spelled_out
from passes.shapes.sizes import Size, product


def hold_strides(env: ShapeEnv, node: fx.Node) -> None:
    """For a node that would do something else if its input had gaps that it has not, or none."""
    env.source = facts.source[node]
    for a, b in _coincidences(node.kwargs["input"]):
        if not env.depends_on_data(a, b):
            env.assume("eq", a, b)


def _coincidences(tensor: Any) -> Iterator[tuple[Size, Size]]:
    """A dim of size 1 has no stride that matters, and a slice of a whole dim leaves no gap."""
    yield product(shape_of(tensor)), 0
    yield from ((size, 1) for size in shape_of(tensor))
    while tensor in facts.aliases and isinstance(source := tensor.kwargs.get("input"), fx.Node):
        if not metadata.is_tensor(source):  # one part of a split
            source = source.kwargs.get("input")
            if not metadata.is_tensor(source):
                return
            yield from zip(shape_of(tensor), shape_of(source), strict=False)
        elif tensor.target is acc_ops.getitem:
            yield from _spans(tensor, source)
        elif tensor.target is acc_ops.slice_tensor:
            yield from zip(shape_of(tensor), shape_of(source), strict=True)
        else:
            yield product(shape_of(tensor)), product(shape_of(source))
        tensor = source


def _spans(view: fx.Node, source: fx.Node) -> Iterator[tuple[Size, Size]]:
    """How far a basic index reaches along each dim, and that dim's size."""
    kept, whole = iter(shape_of(view)), iter(shape_of(source))
    for entry in spelled_out(fx.map_arg(view.kwargs["idx"], symbolic), len(shape_of(source))):
        if entry is None:
            next(kept)
        else:
            yield next(kept) * (entry.step or 1) if isinstance(entry, slice) else 1, next(whole)
