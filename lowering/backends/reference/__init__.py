"""The optimized graph, run by PyTorch. It tells a fault of the passes from one of a backend."""

from __future__ import annotations

import functools
from typing import Any

from torch import fx

from acc import acc_ops
from lowering import Backend, Builder, Partition, Weight, Weights
from lowering.kit import Program


class ReferenceBuilder(Builder):
    """Copies the partition into a graph of its own, whose first inputs are the weights."""

    def __init__(self, partition: Partition) -> None:
        super().__init__(partition)
        self.graph = fx.Graph()
        self._constants = fx.Proxy(self.graph.placeholder("constants"))
        self._weights: list[Weight] = []

    def input(self, node: fx.Node) -> fx.Proxy:
        return self.proxy(self.graph.placeholder(f"_{node.name}"))

    def constant(self, weight: Weight) -> fx.Proxy:
        self._weights.append(weight)
        return self._constants[len(self._weights) - 1]

    def proxy(self, node: fx.Node) -> fx.Proxy:
        """A value that can be indexed, as the results of `topk` and `split` must be."""
        return fx.Proxy(node, self._constants.tracer)

    def finish(self, outputs: list[Any]) -> None:
        self.graph.output(_nodes(outputs))
        self._module = fx.GraphModule({}, self.graph)

    def load(self, weights: Weights) -> Program:
        return functools.partial(self._module.forward, [weights[each] for each in self._weights])


def _nodes(value: Any) -> Any:
    return fx.node.map_aggregate(value, lambda x: x.node if isinstance(x, fx.Proxy) else x)


backend = Backend("reference", ReferenceBuilder, devices=None, sizes="any")


@backend.converter(*(getattr(acc_ops, name) for name in acc_ops.__all__))
def _call(builder: ReferenceBuilder, **kwargs: Any) -> fx.Proxy:
    target: Any = builder.node.target
    return builder.proxy(builder.graph.call_function(target, kwargs=_nodes(kwargs)))
