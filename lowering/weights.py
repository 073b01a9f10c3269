"""The part of a graph that follows from the weights alone, computed when a program is loaded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from acc import metadata
from passes.shapes.inference import symbolic


@dataclass(frozen=True)
class Weight:
    """A constant tensor, known by shape and dtype until `Builder.load` looks it up."""

    node: fx.Node

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.node.meta["tensor_meta"].shape)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = symbolic(self.node).dtype
        return dtype


class Weights:
    """`weights[weight]` is its tensor, which may be the model's own: read it, never write it.

    Nothing is kept here, so a folded weight is freed as soon as its backend has packed it.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._sources: dict[int, Tensor] = {}

    def __getitem__(self, weight: Weight) -> Any:
        values: dict[fx.Node, Any] = {}
        pending = [weight.node]
        with torch.no_grad():
            while pending:
                node = pending[-1]
                if missing := [operand for operand in node.all_input_nodes if operand not in values]:
                    pending += missing
                elif pending.pop() not in values:
                    values[node] = self._compute(node, values)
        return values[weight.node]

    def _compute(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        if node.op == "get_attr":
            tensor = metadata.fetch_attribute(self._module, node.target)
            self._sources[id(tensor)] = tensor
            return tensor.detach()
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        return metadata.call_target(node, args, kwargs, self._module)

    @property
    def sources(self) -> list[Tensor]:
        """The model's own tensors that have been read so far."""
        return list(self._sources.values())
