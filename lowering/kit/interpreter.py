"""Running a partition's ops in PyTorch, on a call that its program does not serve."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from acc import acc_ops
from acc.errors import RunError
from acc.ir import facts, metadata
from lowering.kit.backend import Partition
from lowering.kit.weights import Weight, Weights
from passes.core import analysis


def interpret(partition: Partition, given: Mapping[fx.Node, Any], weights: Weights) -> list[Any]:
    """The partition's outputs. `given` has the values of its inputs, and of its numbers."""
    values = dict(given)

    def value_of(node: fx.Node) -> Any:
        return values[node] if node in values else weights[Weight(node)]

    for node in partition.nodes:
        kwargs: Any = fx.map_arg(node.kwargs, value_of)
        try:
            values[node] = analysis.op_of(node)(**kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            what = f"{metadata.target_name(node)} failed, as it does in eager: {error}"
            raise RunError(what, facts.source[node], "check the call's values") from error
    return [_as_from_a_program(node, values[node]) for node in partition.outputs]


def _as_from_a_program(node: fx.Node, value: Any) -> Any:
    """In memory of its own, and in eager's layout, which the passes have not kept."""
    if not metadata.is_tensor(node):
        return value
    order = analysis.memory_order(node)
    if value.layout != torch.strided or value.is_quantized or value.dim() != len(order):
        return value.clone()
    return acc_ops.laid_out(input=value, order=order)
