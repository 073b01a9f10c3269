"""The part of a graph that follows from the weights alone, computed when a program is loaded."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from acc.ir import metadata, rounding
from acc.ir.encodings import Decoded
from acc.torch_private.on_demand import real
from lowering.kit.raw_bytes import bytes_of
from lowering.kit.rounded import Rounded
from passes.core.analysis import dtype_of
from passes.optimize.halves import before_widening
from passes.optimize.narrowing import formats_of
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

    def __init__(self, module: fx.GraphModule, tensors: Mapping[str, Any] | None = None) -> None:
        """`tensors`, by path, take the place of the module's own."""
        self._module, self._tensors = module, tensors or {}

    def __getitem__(self, weight: Weight) -> Any:
        with torch.no_grad():
            if (saved := self.saved(weight)) is not None:
                return saved if formats_of(weight.node) else real(saved)
            if (format := _own_format(weight.node)) is None:
                return self._fold(weight.node, self._compute, {})
            half = self._fold(before_widening(weight.node), self._compute, {}).resolve_neg()
            like = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
            return Decoded(like, {format: [half]})

    def sources(self, weight: Weight) -> list[Any]:
        """The model's tensors that it is computed from."""
        nodes: dict[fx.Node, Any] = {}
        self._fold(weight.node, lambda node, known: None, nodes)
        return [self._attribute(node) for node in nodes if node.op == "get_attr"]

    def fingerprint(self, weight: Weight, keys: Mapping[int, str]) -> str:
        """Equal, in any process, for the same fold. A source goes by its contents, unless its id
        is in `keys`."""

        def digest(node: fx.Node, known: dict[fx.Node, str]) -> str:
            if node.op == "get_attr":
                tensor = self._attribute(node)
                return keys.get(id(tensor)) or _digest_of_contents(tensor)
            call = metadata.target_name(node), fx.map_arg(node.kwargs, known.__getitem__)
            return hashlib.sha256(repr(call).encode()).hexdigest()

        return str(self._fold(weight.node, digest, {}))

    def saved(self, weight: Weight) -> Tensor | None:
        """What a file holds of it, if it is made from weights that the file lacks."""
        rounded = [each for each in self.sources(weight) if isinstance(each, Rounded)]
        if not rounded or rounding.is_off() or not metadata.is_tensor(weight.node):
            return None
        fold = rounded[0].folds.get(self.fingerprint(weight, {id(x): x.key for x in rounded}))
        fits = fold is not None and (fold.shape, fold.dtype) == (weight.shape, weight.dtype)
        return fold if fits else None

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
            tensor = real(self._attribute(node))
            return tensor if tensor.is_quantized else tensor.detach()  # which would keep its scale
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        return metadata.call_target(node, args, kwargs, self._module)

    def _attribute(self, node: fx.Node) -> Any:
        if (path := str(node.target)) in self._tensors:
            return self._tensors[path]
        return metadata.fetch_attribute(self._module, path)


def _own_format(node: fx.Node) -> str | None:
    """If it widens a 16-bit weight for layers that would only narrow it again: their format."""
    if (half := before_widening(node)) is node:
        return None
    own = (name for name, dtype in rounding.HALVES_BY_NAME.items() if dtype == dtype_of(half))
    return next((name for name in own if formats_of(node) == {name}), None)


def _digest_of_contents(tensor: Tensor) -> str:
    values = real(tensor).detach().cpu()
    values = values.dequantize() if values.is_quantized else values.to_dense()
    return hashlib.sha256(bytes_of(values.clone())).hexdigest()  # or it would seem written
