"""Sizes for a backend to build for, where only a run can tell the real ones.

The passes claim nothing about what a leaf module or `nonzero` gives. When they are done, each such
size becomes an ordinary symbol, and the rules are run again over what follows it. They may now take
a choice from the sample, and a size that they pin becomes a number. Nothing is rewritten on that
ground, so the graph stays right for any call. PyTorch runs a partition that is handed other sizes.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import sympy
from torch import fx

from acc.errors import ShapeError
from acc.ir import facts, metadata
from passes.core import derived
from passes.shapes import equations, sizes
from passes.shapes.env import Condition, Shaped, ShapeEnv
from passes.shapes.inference import infer_node, leave_open, set_symbolic, sizes_in, symbolic
from passes.shapes.sizes import Size

_FOR_EMPTY = 2  # the sample's size if it had none, so that the usual call is the one built for


def expect_sizes(module: fx.GraphModule) -> None:
    env = derived.shape_env[module]
    if not env.data_dependent:
        return
    trial = env.scratch()
    for node in module.graph.nodes:
        if node.op.startswith("call_") and node not in facts.input_index:
            if _is_open(node, env) or any(x in derived.expected for x in node.all_input_nodes):
                _expect(node, trial)

    order = {symbol: place for place, symbol in enumerate(trial.ranges)}

    def follows_earlier_sizes(symbol: Any, value: Size) -> bool:
        earlier = (
            order.get(other, len(order)) < order[symbol] for other in sizes.symbols_in(value)
        )
        return symbol in trial.origins and all(earlier)

    solution = equations.solve(trial, follows_earlier_sizes, {})
    _adopt(env, trial, solution)
    for node in module.graph.nodes:
        if node in derived.expected:
            set_symbolic(node, _substituted(symbolic(node), solution))


def _is_open(node: fx.Node, env: ShapeEnv) -> bool:
    return env.depends_on_data(*sizes_in(symbolic(node)))


def _expect(node: fx.Node, env: ShapeEnv) -> None:
    certain = None if _is_open(node, env) or not sizes_in(symbolic(node)) else symbolic(node)
    try:
        infer_node(node, env)
    except ShapeError:
        leave_open(node, env)
    if certain is not None and node not in derived.unruled:
        set_symbolic(node, certain)
        return
    derived.expected.add(node)
    if isinstance(result := symbolic(node), Shaped) and metadata.is_tensor(node):
        shape = tuple(_size(node, dim, size, env) for dim, size in enumerate(result.shape))
        set_symbolic(node, Shaped(shape, result.dtype))
    elif isinstance(result, sympy.Expr) and env.depends_on_data(result):
        symbol = _symbol(node, None, abs(sample := facts.value[node]) or _FOR_EMPTY, env)
        set_symbolic(node, -symbol if sample < 0 else symbol)


def _size(node: fx.Node, dim: int, size: Size, env: ShapeEnv) -> Size:
    if env.depends_on_data(size):
        size = _symbol(node, dim, metadata.of_tensor(node).shape[dim] or _FOR_EMPTY, env)
    if env.sample(size) and not env.decide("gt", size, 0):
        env.record(Condition("gt", size, 0))
    return size


def _symbol(node: fx.Node, dim: int | None, sample: int, env: ShapeEnv) -> Size:
    symbol = env.symbol(f"~{node.name}" + ("" if dim is None else f".shape[{dim}]"), sample, low=0)
    env.origins[symbol] = node, dim
    return symbol


def _adopt(env: ShapeEnv, trial: ShapeEnv, solution: equations.Solution) -> None:
    env.data_dependent = trial.data_dependent
    for symbol in (symbol for symbol in trial.origins if symbol not in solution):
        env.symbol(symbol.name, trial.samples[symbol], low=0)
        env.origins[symbol] = trial.origins[symbol]
    for stated, env.source in trial.conditions.items():
        condition = stated.substituted(solution)
        if not env.decide(condition.op, condition.left, condition.right):
            env.record(condition)


def _substituted(value: Any, solution: equations.Solution) -> Any:
    if isinstance(value, tuple):
        return tuple(_substituted(part, solution) for part in value)
    if dataclasses.is_dataclass(value):
        parts = {name: _substituted(part, solution) for name, part in vars(value).items()}
        return dataclasses.replace(value, **parts)  # type: ignore[type-var]
    return sizes.substituted(value, solution)
