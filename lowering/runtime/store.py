"""One packed copy of each weight, for all the programs that are built from a model."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor, fx

from lowering.kit.weights import Weight, Weights
from lowering.runtime.stamps import stamp


class WeightStore:
    """By source tensors, fold and packing. A tensor stays for as long as a program holds it."""

    def __init__(self) -> None:
        self._packed: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()

    def weights_of(self, module: fx.GraphModule, tensors: Mapping[str, Any]) -> Weights:
        """For one load. The tensors, which are by path, must be under a `WeightWatch`."""
        return _StoredWeights(module, tensors, self._packed)


class _StoredWeights(Weights):
    def __init__(self, module: fx.GraphModule, tensors: Mapping[str, Any], packed: Any) -> None:
        super().__init__(module, tensors)
        self._packed = packed
        self._digests: dict[fx.Node, bytes] = {}

    def find(self, recipe: Hashable) -> Tensor | None:
        found: Tensor | None = self._packed.get(self._key(recipe))
        return found

    def keep(self, recipe: Hashable, tensor: Tensor) -> None:
        self._packed[self._key(recipe)] = tensor

    def _key(self, recipe: Any) -> Hashable:
        if isinstance(recipe, Weight):
            return self._fold(recipe.node, self._digest, self._digests)
        return tuple(map(self._key, recipe)) if isinstance(recipe, tuple | list) else recipe

    def _digest(self, node: fx.Node, known: dict[fx.Node, bytes]) -> bytes:
        """Equal, in any graph, for nodes that compute the same thing from the same tensors."""
        if node.op == "get_attr":
            meaning: Any = stamp(self._attribute(node))
        else:
            meaning = node.target, fx.map_arg((node.args, node.kwargs), known.__getitem__)
        return hashlib.blake2b(repr(meaning).encode(), digest_size=16).digest()
