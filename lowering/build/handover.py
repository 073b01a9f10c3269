"""Checking, on each call, what is handed to a partition.

The guards vouch for the graph's own inputs. A program also rests on what PyTorch computed for it,
and on the conditions that no guard checks. A call that does not fit those is still one that eager
may take, so PyTorch runs the partition's ops for it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from acc.errors import GuardError
from acc.ir import facts, metadata
from lowering.kit import door
from lowering.kit.backend import Backend, Builder, Program
from lowering.kit.interpreter import interpret, values_of
from lowering.kit.weights import Weights
from passes.core import analysis, derived
from passes.shapes import sizes
from passes.shapes.env import Condition, ShapeEnv
from passes.shapes.inference import symbolic

Unguarded = dict[Condition, set[Any]]  # each with its symbols
_REMEMBERED_SIZES = 256


class Handover:
    """`load` gives a function of the values of `operands` that returns the partition's outputs."""

    def __init__(self, builder: Builder, backend: Backend, unguarded: Unguarded) -> None:
        self._builder = builder
        self.partition = partition = builder.partition
        self._conditions = [c for c, used in unguarded.items() if used <= partition.symbols.keys()]
        self._tensors = [
            (index, metadata.of_tensor(node), analysis.device_of(node))
            for index, node in enumerate(partition.inputs)
            if metadata.is_tensor(node) and node not in facts.input_index
        ]
        inside = {*partition.nodes, *partition.inputs}
        outside = (x for node in partition.nodes for x in node.all_input_nodes if x not in inside)
        numbers = [x for x in dict.fromkeys(outside) if not analysis.is_constant(x)]
        expects = any(node in derived.expected for node in numbers)
        self._checks = backend.sizes != "any" and bool(self._conditions or self._tensors or expects)
        self.operands = [*partition.inputs, *(numbers if self._checks else ())]

    def load(self, weights: Weights, builder: Builder | None = None) -> Program:
        """`builder` stands in for the partition's own, and may have more outputs."""
        builder = builder or self._builder
        program = builder.load(weights)
        if builder is self._builder:
            program = getattr(program, "overwriting", program)
        if not self._checks:
            return program
        count = len(self.partition.inputs)
        fits = functools.lru_cache(_REMEMBERED_SIZES, typed=True)(self._fit)

        def run(*values: Any) -> Sequence[Any]:
            inputs = values[:count]
            if self._are_plain(inputs) and fits(*[x.shape for x in inputs], *values[count:]):
                return program(*inputs)
            return interpret(builder.partition, self.given(values), weights)

        return run

    def given(self, values: Sequence[Any]) -> dict[fx.Node, Any]:
        """What `interpret` takes, from the values of `operands`."""
        if self._checks:
            return dict(zip(self.operands, values, strict=True))
        return values_of(self.partition, values)

    def _are_plain(self, inputs: Sequence[Any]) -> bool:
        plain = True
        for index, sampled, device in self._tensors:
            value = inputs[index]
            is_tensor = isinstance(value, Tensor)
            if not is_tensor or value.dtype != sampled.dtype or value.dim() != len(sampled.shape):
                found = f"{value.dtype} with {value.dim()} dims" if is_tensor else type(value)
                wanted = f"{sampled.dtype} with {len(sampled.shape)} dims"
                raise _unexpected(self.operands[index], wanted, found)
            plain = plain and _is_plain(value, device)
        return plain

    def _fit(self, *given: Any) -> bool:
        """Whether the program is built for these shapes, and then numbers, of the operands."""
        if not all(isinstance(value, tuple | int) for value in given):
            return False
        values = {s: at.value(given[at.index]) for s, at in self.partition.symbols.items()}
        try:
            if any(value < 0 for value in values.values()):
                return False
            if not all(condition.holds(values) for condition in self._conditions):
                return False
            pairs = zip(self.operands, given, strict=True)
            misfits = [node for node, actual in pairs if _evaluated(node, values) != actual]
        except ZeroDivisionError:
            return False
        if misfits and not any(node in derived.expected for node in self.operands):
            actual = given[self.operands.index(misfits[0])]
            raise _unexpected(misfits[0], _evaluated(misfits[0], values), actual)
        return not misfits


def unguarded_conditions(env: ShapeEnv) -> Unguarded:
    """To be asked once every converter has run."""
    stated = (c for c in env.conditions if c not in env.guarded)
    gaps = (Condition(c.op, sizes.difference(c.left, c.right), 0) for c in stated)
    return {condition: condition.symbols for condition in gaps}


def _is_plain(tensor: Tensor, device: torch.device) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and door.obstacle(tensor) is None
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.device.type == device.type
        and device.index in (None, tensor.device.index)
    )


def _evaluated(node: fx.Node, values: dict[Any, int]) -> Any:
    if metadata.is_tensor(node):
        return tuple(sizes.evaluate(size, values) for size in symbolic(node).shape)
    return sizes.evaluate(symbolic(node), values)


def _unexpected(node: fx.Node, wanted: Any, found: Any) -> GuardError:
    return GuardError(
        f"{node.name} was expected to be {wanted}, and is {found}",
        facts.source[node],
        "lower the model again with a sample like this call",
    )
