"""Fixing a graph to its inputs' sizes, or to the ranges that the user gave.

Afterwards each node has its symbolic shape, sizes that are known are literals, the others are
computed from the inputs' sizes alone, and guards refuse any call for which that is not valid.
"""

from __future__ import annotations

import functools
from typing import Any

import sympy
from torch import fx

from acc.ir import facts, metadata
from acc.ir.source import Source
from passes.core import analysis, derived
from passes.core.builder import building, can_read, ops, read_size
from passes.core.guards import guard_conditions, hoisting
from passes.core.manager import Pass
from passes.prepare import aliases
from passes.shapes import sizes
from passes.shapes.dynamic import input_nodes
from passes.shapes.env import ShapeEnv
from passes.shapes.free import infer_module
from passes.shapes.inference import symbolic
from passes.shapes.rules.scalars import guarded_conditions
from passes.shapes.sizes import Shape

_HINT = (
    "pass a sample of that size, or make the size dynamic: "
    'dynamic_shapes={"x": {0: torch.export.Dim("batch", max=64)}}'
)


def infer_shapes_pass(dynamic_shapes: Any = None) -> Pass:
    return Pass("infer_shapes", functools.partial(_specialize, dynamic_shapes=dynamic_shapes))


def _specialize(module: Any, dynamic_shapes: Any) -> bool:
    env, shapes = infer_module(module, dynamic_shapes, lambda: aliases.layout_dependent(module))
    derived.shape_env[module] = env

    for pattern, shape in zip(module.convention.tensor_patterns(), shapes, strict=True):
        fixed = tuple(size if isinstance(size, int) else None for size in shape)
        pattern.shape = pattern.shape or fixed
    module.convention.shapes_hint = _HINT
    _gather_inputs(module.graph)
    _define_symbols(module, env, input_nodes(module.graph, shapes))
    _fold_numbers(module, env)
    guard_conditions(module, refuse_pins=True)
    metadata.remove_dead_nodes(module.graph)
    return True


def _gather_inputs(graph: fx.Graph) -> None:
    """Move the nodes that pick tensors out of containers to the top, so that all can use them."""
    last = None
    for node in list(graph.nodes):
        whole: Any = node.kwargs.get("input")
        if analysis.is_element(node) and (whole.op == "placeholder" or whole in derived.argument):
            derived.argument.add(node)
            if last is not None and last.next is not node:
                last.append(node)
        if node.op == "placeholder" or node in derived.argument:
            last = node


def _define_symbols(module: Any, env: ShapeEnv, inputs: dict[fx.Node, Shape]) -> None:
    """Read each symbol from the first input that has it, and hold the other inputs to it."""
    at = module.convention.defined_at
    for node, shape in inputs.items():
        for dim, size in enumerate(shape):
            for symbol in getattr(size, "free_symbols", ()):
                offset, scale = (sizes.evaluate(size, {symbol: n}) for n in (0, 1))
                definition = (facts.input_index[node], dim, scale - offset, offset)
                first = env.definitions.setdefault(symbol, definition) is definition
                if not first or size != symbol:
                    _guard_dim(module, node, dim, size, at)
                if first:
                    low, high = env.ranges[symbol]
                    with hoisting(module, at):
                        ops.guard_size(
                            size=symbol, low=low, high=high, what=symbol.name, at=str(at)
                        )


def _guard_dim(module: Any, node: fx.Node, dim: int, size: Any, at: Source) -> None:
    with hoisting(module, at):
        actual = read_size(node, dim)
        what = f"dim {dim} of {node.name}, declared as {size},"
        ops.guard_size(size=actual, low=size, high=size, what=what, at=str(at))


def _fold_numbers(module: Any, env: ShapeEnv) -> None:
    for node in list(module.graph.nodes):
        if node in derived.hoisted or node.op != "call_function" or node in facts.tensor_meta:
            continue
        value = symbolic(node)
        if node.target is ops.guard:
            _drop_if_on_sizes(module, env, node)
        elif metadata.has_effects(node) or not _is_closed(value, node):
            continue
        elif isinstance(value, int | float):
            replace_by_literal(node, value)
        elif value.is_Symbol or node.kwargs.get("op") in (None, "len"):
            with building(module, node) as builder:
                node.replace_all_uses_with(builder.size(value))


def _is_closed(value: Any, node: fx.Node) -> bool:
    """Whether a number follows from the inputs' sizes, and from those that are known by then."""
    return isinstance(value, int | float | sympy.Expr) and can_read(node, value)


def _drop_if_on_sizes(module: Any, env: ShapeEnv, node: fx.Node) -> None:
    """Such a guard is proven, or is among the conditions."""
    operand, expected = node.kwargs["value"], node.kwargs["expected"]
    value = symbolic(operand) if isinstance(operand, fx.Node) else operand
    if guarded_conditions(env, value, expected) is not None:
        module.graph.erase_node(node)


def replace_by_literal(node: fx.Node, value: Any) -> None:
    for user in list(node.users):
        swapped: Any = fx.map_arg((user.args, user.kwargs), lambda n: value if n is node else n)
        user.args, user.kwargs = swapped
