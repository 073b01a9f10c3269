"""Running a partition's ops in PyTorch, on a call that its program does not serve."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from acc import acc_ops
from acc.errors import RunError
from acc.ir import facts, metadata
from lowering.kit.backend import Partition
from lowering.kit.weights import Weight, Weights
from passes.core import analysis
from passes.shapes import sizes
from passes.shapes.inference import symbolic


def interpret(
    partition: Partition,
    given: Mapping[fx.Node, Any],
    weights: Weights,
    replace: Callable[[fx.Node, Any], Any] = lambda node, value: value,
) -> list[Any]:
    """The partition's outputs. `given` has the values of its inputs, and of its numbers. `replace`
    sees each node's value, and returns the one to go on with."""
    values = dict(given)
    last_readers = {x: node for node in partition.nodes for x in node.all_input_nodes}
    for output in partition.outputs:
        last_readers.pop(output, None)

    def value_of(node: fx.Node) -> Any:
        return values[node] if node in values else weights[Weight(node)]

    for node in partition.nodes:
        kwargs: Any = fx.map_arg(node.kwargs, value_of)
        try:
            values[node] = analysis.op_of(node)(**kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            what = f"{metadata.target_name(node)} failed, as it does in eager: {error}"
            raise RunError(what, facts.source[node], "check the call's values") from error
        del kwargs  # which may hold a large folded weight
        values[node] = replace(node, values[node])
        for operand in node.all_input_nodes:
            if last_readers.get(operand) is node:
                values.pop(operand, None)
    return [_as_from_a_program(node, values[node]) for node in partition.outputs]


def values_of(partition: Partition, inputs: Sequence[Any]) -> dict[fx.Node, Any]:
    """What `interpret` is given, from the inputs alone: the numbers follow from their sizes."""
    symbols = {symbol: at.read(inputs) for symbol, at in partition.symbols.items()}
    values: dict[fx.Node, Any] = dict(zip(partition.inputs, inputs, strict=True))
    for operand in (x for node in partition.nodes for x in node.all_input_nodes):
        if operand not in facts.tensor_meta and not analysis.is_constant(operand):
            values[operand] = sizes.evaluate(symbolic(operand), symbols)
    return values


def _as_from_a_program(node: fx.Node, value: Any) -> Any:
    """In memory of its own, and in eager's layout, which the passes have not kept."""
    if not metadata.is_tensor(node):
        return value
    order = analysis.memory_order(node)
    if value.layout != torch.strided or value.is_quantized or value.dim() != len(order):
        return value.clone()
    return acc_ops.laid_out(input=value, order=order)
