"""A graph as plain data, and back.

A stock `GraphModule` pickles by tracing its own code again, which would inline the acc ops and
lose each node's metadata.
"""

from __future__ import annotations

import inspect
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from acc.ir import metadata
from acc.torch_private import OpOverload, qualified_op_name


@dataclass(frozen=True)
class Ref:
    """An earlier node, by position."""

    index: int


@dataclass(frozen=True)
class TorchName:
    """Something that pickle cannot take, by its dotted name under `torch`."""

    path: str


@dataclass(frozen=True)
class NodeRecord:
    name: str
    op: str
    target: Any
    args: Any
    kwargs: Any
    type: Any
    meta: dict[str, Any]


def encode(graph: fx.Graph) -> list[NodeRecord]:
    positions = {node: index for index, node in enumerate(graph.nodes)}

    def leaf(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return Ref(positions[value])
        if name := qualified_op_name(value):
            overload = (
                f".{value.__name__.partition('.')[2]}" if isinstance(value, OpOverload) else ""
            )
            return TorchName(f"ops.{name}{overload}")
        if isinstance(value, torch.memory_format | torch.qscheme | torch.layout):
            return TorchName(str(value).removeprefix("torch."))
        if inspect.isfunction(value) and _is_torchs_closure(value):
            return TorchName(f"{value.__module__.removeprefix('torch.')}.{value.__name__}")
        return value

    return [
        NodeRecord(n.name, n.op, *_map((n.target, n.args, n.kwargs, n.type, n.meta), leaf))
        for n in graph.nodes
    ]


def _is_torchs_closure(function: Any) -> bool:
    """As `torch.unique` is."""
    module = sys.modules.get(function.__module__)
    is_local = "<locals>" in function.__qualname__ and str(function.__module__).startswith("torch.")
    return is_local and getattr(module, function.__name__, None) is function


def decode(records: list[NodeRecord]) -> fx.Graph:
    graph = fx.Graph()
    nodes: list[fx.Node] = []

    def leaf(value: Any) -> Any:
        if isinstance(value, TorchName):
            return metadata.fetch_attribute(torch, value.path)
        return nodes[value.index] if isinstance(value, Ref) else value

    for record in records:
        parts = (record.target, record.args, record.kwargs, record.meta)
        target, args, kwargs, meta = _map(parts, leaf)
        nodes.append(graph.create_node(record.op, target, args, kwargs, record.name, record.type))
        nodes[-1].meta = meta
    return graph


def _map(value: Any, leaf: Any) -> Any:
    """Like fx's own, except that sizes stay sizes and containers stay mutable."""
    if isinstance(value, torch.Size):
        return value
    if isinstance(value, tuple):
        items = [_map(item, leaf) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, list):
        return [_map(item, leaf) for item in value]
    if isinstance(value, dict):
        return {key: _map(item, leaf) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*_map((value.start, value.stop, value.step), leaf))
    return leaf(value)
