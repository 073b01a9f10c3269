"""Fixing a graph to its inputs' sizes, or to the ranges that the user gave.

Afterwards each node has its symbolic shape, sizes that are known are literals, the others are
computed from the inputs' sizes alone, and guards refuse any call for which that is not valid.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import sympy
from torch import fx

from acc.errors import GuardError
from acc.ir import facts, metadata
from acc.ir.source import Source
from passes.core import analysis, derived
from passes.core.builder import building, ops
from passes.core.manager import Pass
from passes.shapes import sizes
from passes.shapes.dynamic import input_nodes, input_shapes
from passes.shapes.env import Condition, ShapeEnv
from passes.shapes.inference import UNKNOWN, infer_graph, symbolic
from passes.shapes.sizes import Shape

_HINT = (
    "pass a sample of that size, or make the size dynamic: "
    'dynamic_shapes={"x": {0: torch.export.Dim("batch", max=64)}}'
)


def infer_shapes_pass(dynamic_shapes: Any = None) -> Pass:
    return Pass("infer_shapes", functools.partial(_specialize, dynamic_shapes=dynamic_shapes))


def _specialize(module: Any, dynamic_shapes: Any) -> bool:
    env = derived.shape_env[module] = ShapeEnv()
    shapes = input_shapes(module, dynamic_shapes, env)
    inputs = input_nodes(module.graph, shapes)
    infer_graph(module.graph, env, inputs)

    for pattern, shape in zip(module.convention.tensor_patterns(), shapes, strict=True):
        fixed = tuple(size if isinstance(size, int) else None for size in shape)
        pattern.shape = pattern.shape or fixed
    module.convention.shapes_hint = _HINT
    _gather_inputs(module.graph)
    _define_symbols(module, env, inputs)
    _fold_numbers(module, env)
    for condition, source in list(env.conditions.items()):
        guard(module, condition, source, f"the condition {condition}")
    metadata.remove_dead_nodes(module.graph)
    return True


def after_inputs(graph: fx.Graph) -> fx.Node:
    """The first node that does more than take the arguments apart."""
    return next(n for n in graph.nodes if n.op != "placeholder" and n not in derived.argument)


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
                    with _hoisting(module, at):
                        ops.guard_size(
                            size=symbol, low=low, high=high, what=symbol.name, at=str(at)
                        )


def _guard_dim(module: Any, node: fx.Node, dim: int, size: Any, at: Source) -> None:
    with _hoisting(module, at):
        actual = ops.getitem(input=ops.size(input=node), idx=dim)
        what = f"dim {dim} of {node.name}, declared as {size},"
        ops.guard_size(size=actual, low=size, high=size, what=what, at=str(at))


def guard(module: Any, condition: Condition, source: Source | None, what: str) -> None:
    """Check a condition on the inputs' sizes before anything else runs."""
    env = derived.shape_env[module]
    if env.depends_on_data(condition.left, condition.right):
        return  # PyTorch runs the ops that have such sizes, and checks them itself
    at = source or module.convention.defined_at
    _refuse_if_pinned(env, condition, at)
    with _hoisting(module, at):
        holds = ops.scalar(op=condition.op, operands=(condition.left, condition.right))
        ops.guard(value=holds, expected=True, what=what, at=str(at))


@contextlib.contextmanager
def _hoisting(module: Any, at: Source) -> Iterator[None]:
    """Add nodes at the top of the graph, after those that were hoisted before."""
    first = after_inputs(module.graph)
    while first in derived.hoisted:
        first = first.next
    with building(module, first) as builder:
        yield
    for node in builder.added:
        derived.hoisted.add(node)
        metadata.set_source(node, at)


def _refuse_if_pinned(env: ShapeEnv, condition: Condition, at: Source) -> None:
    """A size that the model allows one value for cannot be dynamic. Say so now, not on a call."""
    difference = sympy.expand(condition.left - condition.right)
    symbols = difference.free_symbols
    linear = len(symbols) == 1 and not difference.atoms(sympy.Function, sympy.Pow)
    if condition.op == "eq" and linear and len(set(env.ranges[symbol := symbols.pop()])) > 1:
        raise GuardError(
            f"{symbol} cannot be dynamic: the model holds only where it is {env.samples[symbol]}",
            at,
            f"leave {symbol} out of dynamic_shapes, or keep Python from reading it "
            "(arithmetic on sizes is followed; int(), range() and iteration are not)",
        )


def _fold_numbers(module: Any, env: ShapeEnv) -> None:
    for node in list(module.graph.nodes):
        if node in derived.hoisted or node.op != "call_function" or node in facts.tensor_meta:
            continue
        value = symbolic(node)
        if node.target is ops.guard:
            _prove_or_hoist(module, env, node)
        elif metadata.has_effects(node) or not _is_closed(value, env):
            continue
        elif isinstance(value, int | float):
            replace_by_literal(node, value)
        elif value.is_Symbol or node.kwargs.get("op") in (None, "len"):
            with building(module, node) as builder:
                node.replace_all_uses_with(builder.size(value))


def _is_closed(value: Any, env: ShapeEnv) -> bool:
    """Whether a number follows from the inputs' sizes."""
    return (
        value is not UNKNOWN
        and isinstance(value, int | float | sympy.Expr)
        and not env.depends_on_data(value)
    )


def _prove_or_hoist(module: Any, env: ShapeEnv, node: fx.Node) -> None:
    operand, expected = node.kwargs["value"], node.kwargs["expected"]
    value = symbolic(operand) if isinstance(operand, fx.Node) else operand
    if isinstance(value, Condition):
        condition = value if expected else value.negated()
    elif isinstance(value, sympy.Expr):
        condition = Condition("eq", value, expected)
    else:
        if isinstance(value, int | float) and value == expected:
            module.graph.erase_node(node)
        return
    if not env.depends_on_data(condition.left, condition.right):
        if not env.decide(condition.op, condition.left, condition.right):
            env.choose(condition, facts.source[node])
        module.graph.erase_node(node)


def replace_by_literal(node: fx.Node, value: Any) -> None:
    for user in list(node.users):
        swapped: Any = fx.map_arg((user.args, user.kwargs), lambda n: value if n is node else n)
        user.args, user.kwargs = swapped
