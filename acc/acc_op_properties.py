"""fx2trt's labels on ops, for the passes that were written with them. acc's own read none."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import fx

from acc import acc_ops
from acc.ir.facts import Fact
from acc.ir.registry import OPS, Function, Op, Trait

__all__ = [
    "AccOpProperty",
    "acc_op_properties",
    "acc_ops_with_property",
    "add_optimization_properties_to_meta",
    "register_acc_op_properties",
]


class AccOpProperty(enum.Flag):
    pointwise = enum.auto()  # each element of the result follows from the same one of each operand
    quantized = enum.auto()  # it takes and gives quantized tensors
    unary = enum.auto()  # its one tensor is `input`


acc_op_properties: defaultdict[Any, set[AccOpProperty]] = defaultdict(set)
acc_ops_with_property: defaultdict[AccOpProperty, set[Any]] = defaultdict(set)
_OF_A_NODE = Fact[set[AccOpProperty]]("acc_op_properties", __name__)


def register_acc_op_properties(*properties: AccOpProperty) -> Callable[[Function], Function]:
    def register(op: Function) -> Function:
        for each in properties:
            acc_op_properties[op].add(each)
            acc_ops_with_property[each].add(op)
        return op

    return register


def add_optimization_properties_to_meta(mod: fx.GraphModule) -> None:
    """Set each node's `meta["acc_op_properties"]` to those of its op."""
    for node in mod.graph.nodes:
        _OF_A_NODE[node] = set(acc_op_properties.get(node.target, ()))


def _declared(op: Op) -> list[AccOpProperty]:
    types = op.run.__annotations__
    tensors = [name for name in op.parameters if "Tensor" in str(types.get(name))]
    holding = {
        AccOpProperty.pointwise: op.traits & Trait.POINTWISE or op.name in _QUANTIZED_POINTWISE,
        AccOpProperty.quantized: op.name.startswith("quantized_"),
        AccOpProperty.unary: tensors == ["input"] and not _OPERANDS & op.parameters.keys(),
    }
    return [each for each, holds in holding.items() if holds]


_QUANTIZED_POINTWISE = ("quantized_add", "quantized_mul", "quantize_per_tensor", "dequantize")
_OPERANDS = {"other", "exponent", "value", "src"}  # which may be a tensor or a number

for _op in (OPS[getattr(acc_ops, name)] for name in acc_ops.__all__):
    register_acc_op_properties(*_declared(_op))(_op.function)
