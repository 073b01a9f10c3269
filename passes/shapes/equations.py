"""Solving the equalities among conditions, so that sizes which must agree become one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import sympy

from passes.shapes import sizes
from passes.shapes.env import ShapeEnv
from passes.shapes.sizes import Size

Solution = dict[Any, Size]  # symbol -> its value, in the symbols that are left


def solve(env: ShapeEnv, accepts: Callable[[Any, Size], bool], start: Solution) -> Solution:
    """Add to `start` each value that `accepts(symbol, value)`. Later symbols are tried first."""
    solution = dict(start)
    order = {symbol: place for place, symbol in enumerate(env.samples)}
    pending = env.zeros()
    while True:
        unsolved, count = [], len(solution)
        for gap in pending:
            gap = vanishing_factor(env, sizes.substituted(gap, solution))
            found = next((pair for pair in _isolated(gap, order) if accepts(*pair)), None)
            if found is not None:
                solution = extended(solution, *found)
            elif not sizes.is_static(gap):
                unsolved.append(gap)
        if len(solution) == count:
            return solution
        pending = unsolved


def extended(solution: Solution, symbol: Any, value: Size) -> Solution:
    new = {symbol: value}
    return {other: sizes.substituted(size, new) for other, size in solution.items()} | new


def vanishing_factor(env: ShapeEnv, gap: Size) -> Size:
    """Of a difference such as `b * s * d - 768 * b * s`, the factor that is 0 on the sample."""
    if sizes.is_static(gap := sizes.difference(gap, 0)):
        return gap
    factors = sympy.Mul.make_args(sympy.factor_terms(gap, clear=False)) if gap.is_Add else [gap]
    zeros = [factor for factor in factors if env.sample(sizes.simplest(factor)) == 0]
    return zeros[0] if len(zeros) == 1 else gap


def _isolated(gap: Size, order: dict[Any, int]) -> Iterator[tuple[Any, Size]]:
    """Each way to write `gap == 0` as `symbol == value` without a division."""
    for symbol in sorted(sizes.symbols_in(gap) & order.keys(), key=order.__getitem__, reverse=True):
        for value in (sizes.difference(symbol, gap), sizes.difference(symbol, -gap)):
            if symbol not in sizes.symbols_in(value):
                yield symbol, value
