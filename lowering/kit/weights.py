"""The part of a graph that follows from the weights alone, computed when a program is loaded."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from acc.ir import metadata
from acc.torch_private.on_demand import real
from passes.shapes.inference import symbolic


@dataclass(frozen=True)
class Weight:
    """A constant tensor, known by shape and dtype until `Builder.load` looks it up."""

    node: fx.Node

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(metadata.of_tensor(self.node).shape)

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

    def __getitem__(self, weight: Weight) -> Any:
        with torch.no_grad():
            return self._fold(weight.node, self._compute, {})

    def find(self, recipe: Hashable) -> Tensor | None:
        """What another program of this model made by the same recipe, if it still holds it.

        A recipe is a tuple of `Weight`s and of all else that decides the result, to any depth.
        """
        return None

    def keep(self, recipe: Hashable, tensor: Tensor) -> None:
        """Offer a packed weight to the model's other programs. It must never be written again."""

    @staticmethod
    def _fold(
        root: fx.Node, step: Callable[[fx.Node, dict[fx.Node, Any]], Any], known: dict[fx.Node, Any]
    ) -> Any:
        pending = [root]
        while pending:
            node = pending[-1]
            if missing := [operand for operand in node.all_input_nodes if operand not in known]:
                pending += missing
            elif pending.pop() not in known:
                known[node] = step(node, known)
        return known[root]

    def _compute(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        if node.op == "get_attr":
            return real(self._attribute(node)).detach()
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        return metadata.call_target(node, args, kwargs, self._module)

    def _attribute(self, node: fx.Node) -> Any:
        return metadata.fetch_attribute(self._module, node.target)
