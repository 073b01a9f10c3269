"""The optimized graph, run by PyTorch. It tells a fault of the passes from one of a backend."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, fx

from acc import acc_ops
from acc.ir import facts, metadata
from lowering import Backend, Builder, Partition, Weight, Weights
from lowering.kit.backend import Program
from passes.core import analysis


class ReferenceBuilder(Builder):
    """Copies the partition into a graph of its own, whose first input is the list of weights."""

    def __init__(self, partition: Partition) -> None:
        super().__init__(partition)
        self.graph = fx.Graph()
        self._constants: Any = fx.Proxy(self.graph.placeholder("constants"))
        self._weights: list[Weight] = []

    def input(self, node: fx.Node) -> fx.Proxy:
        return self.proxy(self.graph.placeholder(f"_{node.name}"))

    def constant(self, weight: Weight) -> Any:
        self._weights.append(weight)
        return self._constants[len(self._weights) - 1]

    def proxy(self, node: fx.Node) -> fx.Proxy:
        """A value that can be indexed, as the results of `topk` and `split` must be."""
        return fx.Proxy(node, self._constants.tracer)

    def finish(self, outputs: list[Any]) -> None:
        results = list(_nodes(outputs))
        for index, node in enumerate(self.partition.outputs):
            if metadata.is_tensor(node) and node not in facts.aliases and analysis.escapes(node):
                order = analysis.memory_order(node)
                results[index] = self.graph.call_function(_in_order, (results[index], order))
        self.graph.output(results)
        self._module = fx.GraphModule({}, self.graph)

    def load(self, weights: Weights) -> Program:
        return functools.partial(self._module.forward, [weights[each] for each in self._weights])


def _in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """The passes drop copies that only change the layout, and the caller may rely on eager's."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return tensor
    if tensor.permute(order).is_contiguous():
        return tensor
    return acc_ops.laid_out(input=tensor, order=order)


def _nodes(value: Any) -> Any:
    return fx.node.map_aggregate(value, lambda x: x.node if isinstance(x, fx.Proxy) else x)


backend = Backend("reference", ReferenceBuilder, devices=None, sizes="any")


@backend.converter(*(getattr(acc_ops, name) for name in acc_ops.__all__))
def _call(builder: ReferenceBuilder, **kwargs: Any) -> fx.Proxy:
    op = analysis.op_of(builder.node)
    return builder.proxy(builder.graph.call_function(op, kwargs=_nodes(kwargs)))
