"""Integer arithmetic on sizes, which are ints or sympy expressions.

Division, minimum and maximum are our own sympy functions. sympy's take milliseconds each to
build, and leave rationals behind that no backend could print.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy

Size = Any  # int | sympy.Expr; sympy has no type information
Shape = tuple[Size, ...]
Bounds = tuple[float, float]


def simplest(size: Size) -> Size:
    return int(size) if isinstance(size, sympy.Integer) else size


def is_static(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def product(sizes: Iterable[Size]) -> Size:
    return simplest(math.prod(sizes))


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal whatever their symbols are."""
    return bool(a == b) or (not is_static(a, b) and _expanded(a - b) == 0)


_expanded: Callable[[Size], Size] = functools.lru_cache(4096)(sympy.expand)


class FloorDiv(sympy.Function):
    is_integer = True

    @classmethod
    def eval(cls, a: Size, b: Size) -> Size:
        if a.is_Integer and b.is_Integer:
            return a // b
        if not b.is_Integer:
            quotient = sympy.cancel(a / b)
            return quotient if quotient.is_integer else None
        if b <= 0:
            return None
        terms = [term.as_coeff_Mul() for term in sympy.Add.make_args(_expanded(a))]
        whole = sum((factor // b) * rest for factor, rest in terms if factor % b == 0 or rest == 1)
        if whole != 0:
            return whole + cls(_expanded(a - whole * b), b)
        shift, inner = a.as_coeff_Add()
        if isinstance(inner, FloorDiv) and inner.args[1].is_Integer:
            return cls(inner.args[0] + shift * inner.args[1], inner.args[1] * b)
        common = math.gcd(int(b), *(int(factor) for factor, _ in terms))
        return cls(_expanded(a / common), b / common) if common > 1 else None


class Min(sympy.Function):
    is_integer = True

    @classmethod
    def eval(cls, a: Size, b: Size) -> Size:
        return (a if a - b <= 0 else b) if (a - b).is_Integer else None


class Max(sympy.Function):
    is_integer = True

    @classmethod
    def eval(cls, a: Size, b: Size) -> Size:
        return (a if a - b >= 0 else b) if (a - b).is_Integer else None


def floor_div(a: Size, b: Size) -> Size:
    return a // b if is_static(a, b) else simplest(FloorDiv(a, b))


# How each kind of expression is computed, by the names of `acc_ops.scalar`.
_OPERATIONS = {sympy.Add: "add", sympy.Mul: "mul", FloorDiv: "floordiv", Min: "min", Max: "max"}


def fold(size: Size, leaf: Callable[[Size], Any], apply: Callable[[str, Any, Any], Any]) -> Any:
    """Reduce an expression from its ints and symbols, by add, mul, floordiv, min and max."""
    size = simplest(size)
    if isinstance(size, int | sympy.Symbol):
        return leaf(size)
    if isinstance(size, sympy.Pow):
        name, operands = "mul", [size.base] * int(size.exp)
    else:
        name, operands = _OPERATIONS[type(size)], size.args
    values = [fold(operand, leaf, apply) for operand in operands]
    return functools.reduce(functools.partial(apply, name), values)


_ON_INTS: dict[str, Any] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "min": min,
    "max": max,
}


def evaluate(size: Size, values: Mapping[Any, int]) -> int:
    """The size, given a value for each of its symbols."""
    return int(fold(size, lambda x: values.get(x, x), lambda name, a, b: _ON_INTS[name](a, b)))


def bounds(size: Size, ranges: Mapping[Any, Bounds]) -> Bounds:
    """An interval that holds the size. A symbol with no range is any size at all."""

    def leaf(x: Size) -> Bounds:
        return (x, x) if isinstance(x, int) else ranges.get(x, (0, math.inf))

    low, high = fold(size if is_static(size) else _expanded(size), leaf, _on_intervals)
    return low, high


def _on_intervals(name: str, a: Bounds, b: Bounds) -> Bounds:
    if name == "mul":
        corners = [x * y if x and y else 0 for x in a for y in b]
    elif name == "floordiv":
        if b[0] <= 0:
            return (0, a[1]) if a[0] >= 0 and b[0] == 0 else (-math.inf, math.inf)
        corners = [x if math.isinf(x) else x // min(y, 2**63) for x in a for y in b]
    else:
        corners = [_ON_INTS[name](x, y) for x, y in zip(a, b, strict=True)]
    return min(corners), max(corners)
