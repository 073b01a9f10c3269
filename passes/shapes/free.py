"""`dynamic_shapes=True`: finding which of the inputs' sizes the model leaves free.

Each size starts as a symbol of its own, and the conditions that inference records say which are
pinned and which go together. That only chooses what to build for: whatever the choice, inference
is then run for it, and its conditions are guarded.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import sympy
import torch
from torch import fx

from acc import acc_ops
from acc.calls.patterns import ContainerPattern, Pattern, TensorPattern
from acc.ir import metadata, structure
from acc.traced import TracedModule
from passes.shapes import equations, sizes
from passes.shapes.dynamic import FreeSizes, input_nodes, input_shapes
from passes.shapes.env import Condition, Shaped, ShapeEnv
from passes.shapes.inference import infer_nodes, shape_of, sizes_in, symbolic
from passes.shapes.sizes import Shape, Size
from passes.shapes.strides import hold_strides

_REACH = 256  # how far from the sample another value of a size is looked for

# Of a tensor's count of elements. Windows that are padded in three dims, again and again, pass it
_MAX_FORMULA = 1500


def infer_module(
    traced: TracedModule, spec: Any, layout_dependent: Callable[[], list[fx.Node]] = list
) -> tuple[ShapeEnv, list[Shape]]:
    """Give every node its symbolic result. Returns the symbols, and the inputs' shapes."""
    env = ShapeEnv()
    if spec is not True and not isinstance(spec, FreeSizes):
        shapes = input_shapes(traced, spec, env)
        infer_nodes(traced.graph.nodes, env, input_nodes(traced.graph, shapes))
        return env, shapes
    shapes, strided = _own_symbols(traced, spec, env), layout_dependent()
    while True:
        tangled = _infer_unless_tangled(traced.graph, env, input_nodes(traced.graph, shapes))
        trial = env.scratch()
        solution: equations.Solution = {symbol: env.samples[symbol] for symbol in tangled}
        if not (solution := solution or _ties_and_pins(traced.graph, trial, strided)):
            return env, shapes
        shapes = [tuple(sizes.substituted(size, solution) for size in shape) for shape in shapes]
        env = ShapeEnv()
        for symbol in (symbol for symbol in trial.ranges if symbol not in solution):
            env.symbol(symbol.name, trial.samples[symbol], _least(symbol, shapes))


def _infer_unless_tangled(graph: fx.Graph, env: ShapeEnv, inputs: dict[fx.Node, Shape]) -> set[Any]:
    """Stops at a size whose formula is too long to reason about, and returns the symbols to pin."""
    for node in graph.nodes:
        infer_nodes([node], env, inputs)
        factors = [size for size in sizes_in(symbolic(node)) if isinstance(size, sympy.Expr)]
        if metadata.is_tensor(node) and _multiplied(factors)[1] > _MAX_FORMULA:
            rounded = sizes.symbols_in(*(f for size in factors for f in size.atoms(sympy.Function)))
            if tangled := rounded & env.ranges.keys() - env.data_dependent:
                return tangled
    return set()


@functools.lru_cache(4096)
def _extent(size: sympy.Basic) -> tuple[int, int]:
    """About how many terms, and how many symbols and operations, it has when multiplied out."""
    if size.is_Mul:
        return _multiplied(size.args)
    parts = list(map(_extent, size.args))
    return sum(terms for terms, _ in parts) if size.is_Add else 1, 1 + sum(n for _, n in parts)


def _multiplied(factors: Iterable[sympy.Basic]) -> tuple[int, int]:
    parts = list(map(_extent, factors))
    terms = math.prod(own for own, _ in parts)
    return terms, sum(length * terms // own for own, length in parts)


def _ties_and_pins(graph: fx.Graph, env: ShapeEnv, strided: list[fx.Node]) -> equations.Solution:
    for node in strided:
        hold_strides(env, node)
    for node in graph.nodes:
        for a, b in _meant_to_agree(node):
            if sizes.symbols_in(a) and sizes.symbols_in(b) and env.sample(a) == env.sample(b):
                env.record(Condition("eq", a, b))
    return _solution(graph, env)


def _meant_to_agree(node: fx.Node) -> Iterable[tuple[Size, Size]]:
    """Sizes that could differ without an error, but only in a call that nobody means to make.

    They are the rows of `x.view(batch, -1)`, and those of a mask that is read as
    `mask[arange(batch)[:, None], arange(length)]`.
    """
    if node.target not in (acc_ops.reshape, acc_ops.getitem):
        return ()
    arguments: Any = fx.map_arg(node.kwargs, symbolic)
    if not isinstance(source := arguments["input"], Shaped):
        return ()
    if node.target is acc_ops.reshape:
        keeps_rows = source.rank == 2 and tuple(arguments["shape"])[1:] == (-1,)
        return [(source.shape[0], shape_of(node)[0])] if keeps_rows else ()
    entries = arguments["idx"] if isinstance(arguments["idx"], tuple) else ()
    counts = [sizes.product(entry.shape) for entry in entries if isinstance(entry, Shaped)]
    is_mask = source.dtype == torch.bool and len(counts) == source.rank == 2
    return zip(source.shape, counts, strict=True) if is_mask else ()


def _own_symbols(traced: TracedModule, spec: Any, env: ShapeEnv) -> list[Shape]:
    convention = traced.convention
    given = {name: convention.patterns[name] for name in convention.inputs}
    names = [found for name, pattern in given.items() for found in _names(pattern, (name,))]
    shapes = []
    for index, pattern in enumerate(convention.tensor_patterns()):
        name = names[index] if index < len(names) else f"state[{index - len(names)}]"
        shape = list(pattern.sample_shape)
        for dim, sample in enumerate(shape):
            wanted = index < len(names) if spec is True else (index, dim) in spec.dims
            if wanted and sample and (pattern.shape is None or pattern.shape[dim] is None):
                shape[dim] = env.symbol(f"{name}.shape[{dim}]", sample)
        shapes.append(tuple(shape))
    return shapes


def _names(pattern: Pattern, path: structure.Path) -> Iterator[str]:
    if isinstance(pattern, TensorPattern):
        yield structure.describe_path(path)
    for key, part in pattern.parts.items() if isinstance(pattern, ContainerPattern) else ():
        yield from _names(part, (*path, key))


def _least(symbol: Any, shapes: list[Shape]) -> int:
    """The least value for which no input is empty."""
    parts = (sizes.in_parts(n) for shape in shapes for n in shape if not sizes.is_static(n))
    return max(1, *(-((offset - 1) // scale) for scale, core, offset in parts if core == symbol))


def _solution(graph: fx.Graph, env: ShapeEnv) -> equations.Solution:
    pinned = _read_by_python(graph) & env.ranges.keys()
    solution: equations.Solution = {}
    while True:
        for symbol in pinned - solution.keys():
            solution = equations.extended(solution, symbol, env.samples[symbol])
        solution = equations.solve(env, functools.partial(_is_declarable, env), solution)
        conditions = (c for c in env.conditions if not env.depends_on_data(c.left, c.right))
        if not (pinned := _stuck(env, {c.substituted(solution) for c in conditions})):
            return solution


def _is_declarable(env: ShapeEnv, symbol: Any, value: Size) -> bool:
    """Whether it is fixed, or follows one other size as a derived `Dim` can."""
    if env.depends_on_data(symbol, value) or sizes.is_static(value):
        return not env.depends_on_data(symbol, value)
    scale, core, offset = sizes.in_parts(value)
    return core.is_Symbol and (scale > 1 or (scale == 1 and offset >= 0))


def _read_by_python(graph: fx.Graph) -> set[Any]:
    """The symbols behind the floats that guards hold to one value, as `math.sqrt(n / 2)` does."""
    guards = graph.find_nodes(op="call_function", target=acc_ops.guard)
    held = [guard for guard in guards if isinstance(guard.kwargs["expected"], float)]
    found, seen = set(), set(held)
    while held:
        for operand in set(held.pop().all_input_nodes) - seen:
            seen.add(operand)
            found |= sizes.symbols_in(value := symbolic(operand))
            if operand.target is acc_ops.scalar and not sizes.symbols_in(value):
                held.append(operand)
    return found


def _stuck(env: ShapeEnv, conditions: Iterable[Condition]) -> set[Any]:
    """The symbols that can take no other value, such as all three of `c * h * w == 784`."""
    limits: dict[Any, list[Condition]] = {}
    for condition in conditions:
        if len(symbols := condition.symbols) == 1 or _fixes_a_product(env, condition):
            for symbol in symbols:
                limits.setdefault(symbol, []).append(condition)
    return {symbol for symbol, own in limits.items() if not _can_vary(env, symbol, own)}


def _fixes_a_product(env: ShapeEnv, condition: Condition) -> bool:
    if condition.op != "eq":
        return False
    gap = equations.vanishing_factor(env, condition.left - condition.right)
    if sizes.is_static(gap):
        return False
    sides = (condition.left, condition.right)
    is_product = sizes.in_parts(gap)[1].is_Mul
    return is_product or any(sizes.is_static(a) and b.is_Mul for a, b in (sides, sides[::-1]))


def _can_vary(env: ShapeEnv, symbol: Any, conditions: list[Condition]) -> bool:
    sample = env.samples[symbol]
    near = (sample + sign * step for step in range(1, _REACH) for sign in (1, -1))
    for value in itertools.chain((2 * sample, sample // 2), near):
        try:
            if value >= 1 and all(c.holds(env.samples | {symbol: value}) for c in conditions):
                return True
        except ZeroDivisionError:
            continue
    return False
