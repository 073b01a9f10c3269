"""The part of a graph that follows from the weights alone, computed when a program is loaded."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from acc import metadata
from acc.torch_private import version_of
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
                if missing := [
                    operand for operand in node.all_input_nodes if operand not in values
                ]:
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


def change_detector(tensors: list[Tensor]) -> Callable[[], bool]:
    """A test, quick enough for every call, of whether any of the tensors has changed.

    torch counts in-place writes, but not those through `.data` or in inference mode. Those are
    caught by the first, middle and last words of each tensor, which an update of a whole one changes.
    """
    counted = [tensor for tensor in tensors if not tensor.is_inference()]
    dense = [tensor for tensor in tensors if tensor.layout == torch.strided]
    storages = [tensor.untyped_storage() for tensor in dense]  # held, so that the words stay valid
    addresses = list(map(Tensor.data_ptr, dense))
    words = [_words(tensor) for tensor in dense if tensor.is_cpu]

    def state() -> Any:
        return list(map(version_of, counted)), list(map(np.ndarray.tobytes, words))

    def changed(held: Any = storages) -> bool:
        return list(map(Tensor.data_ptr, dense)) != addresses or state() != initial

    initial = state()
    return changed


def _words(tensor: Tensor) -> Any:
    """A live view, made by address because `Tensor.numpy` would stop the tensor from resizing."""
    available = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.element_size()
    count = min(tensor.numel() * tensor.element_size(), available) // 4
    if not count:
        return np.empty(0)
    everything = np.ctypeslib.as_array((ctypes.c_uint32 * count).from_address(tensor.data_ptr()))
    return everything[:: max((count - 1) // 2, 1)]
