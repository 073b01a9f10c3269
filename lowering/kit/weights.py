"""The part of a graph that follows from the weights alone, computed when a program is loaded."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from acc.ir import metadata
from acc.torch_private import version_of
from passes.core import analysis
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
            return metadata.fetch_attribute(self._module, node.target).detach()
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        return metadata.call_target(node, args, kwargs, self._module)

    @property
    def sources(self) -> list[Tensor]:
        """The model's own tensors, less those that a call reads afresh because it changes them."""
        nodes = self._module.graph.find_nodes(op="get_attr")
        paths = {node.target for node in nodes if analysis.is_constant(node)}
        return [metadata.fetch_attribute(self._module, path) for path in paths]


def change_detector(tensors: list[Tensor]) -> Callable[[], bool]:
    """A test, quick enough for every call, of whether any of the tensors has changed.

    torch counts in-place writes, but not those through `.data` or in inference mode. Those are
    caught by each tensor's first, middle and last words, which an update of the whole changes.
    """
    counted = [tensor for tensor in tensors if not tensor.is_inference()]
    dense = [tensor for tensor in tensors if tensor.layout == torch.strided]
    storages = [tensor.untyped_storage() for tensor in dense]
    address_of, read_words = Tensor.data_ptr, _word_reader([t for t in dense if t.is_cpu])
    addresses, versions = list(map(address_of, dense)), list(map(version_of, counted))
    words = read_words()

    def changed(held: Any = storages) -> bool:  # held, so that no new tensor gets an old address
        return (
            list(map(address_of, dense)) != addresses  # first: the words may have been freed
            or list(map(version_of, counted)) != versions
            or read_words() != words
        )

    return changed


def _word_reader(tensors: list[Tensor]) -> Callable[[], bytes]:
    """One gather, by address, over all the tensors, since a call for each costs far more."""
    places = []  # in words of four bytes
    for tensor in tensors:
        storage, start = tensor.untyped_storage(), tensor.data_ptr()
        end = min(start + tensor.nbytes, storage.data_ptr() + storage.nbytes())
        first, last = -(-start // 4), end // 4 - 1
        if start and first <= last:
            places += [first, (first + last) // 2, last]
    if not places:
        return bytes
    offsets = np.array(places, dtype=np.intp) - min(places)
    span = (ctypes.c_uint32 * (int(offsets.max()) + 1)).from_address(4 * min(places))
    take = np.frombuffer(memoryview(span), dtype=np.uint32).take
    return lambda: take(offsets).tobytes()
