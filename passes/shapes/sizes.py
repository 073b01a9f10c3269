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
        if a.is_Integer and b.is_Integer and b:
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
        if (a - b).is_Integer:
            return a if a - b >= 0 else b
        shift, inner = a.as_coeff_Add()
        if isinstance(inner, Max) and b.is_Integer and inner.args[1].is_Integer:
            return cls(inner.args[0] + shift, max(inner.args[1] + shift, b))
        return None


def total(parts: Iterable[Size]) -> Size:
    """The sum. The lengths of `x[:a]` and `x[a:]`, Min(a, n) and Max(n - a, 0), add up to n."""
    result = sum(parts)
    terms = () if is_static(result) else sympy.Add.make_args(result)
    for least in (term for term in terms if isinstance(term, Min)):
        for a, b in (least.args, least.args[::-1]):
            if (rest := Max(b - a, 0)) in sympy.Add.make_args(result):
                result += b - least - rest
                break
    return simplest(result)


def floor_div(a: Size, b: Size) -> Size:
    return a // b if is_static(a, b) else simplest(FloorDiv(a, b))


# How each kind of expression is computed, by the names of `acc_ops.scalar`.
_OPERATIONS = {sympy.Add: "add", sympy.Mul: "mul", FloorDiv: "floordiv", Min: "min", Max: "max"}


def _operation(size: Size) -> tuple[str, Any]:
    if isinstance(size, sympy.Pow):
        return "mul", [size.base] * int(size.exp)
    return _OPERATIONS[type(size)], size.args


def fold(size: Size, leaf: Callable[[Size], Any], apply: Callable[[str, Any, Any], Any]) -> Any:
    """Reduce an expression from its ints and symbols, by add, mul, floordiv, min and max."""
    size = simplest(size)
    if isinstance(size, int | sympy.Symbol):
        return leaf(size)
    name, operands = _operation(size)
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


def evaluator(symbols: Iterable[Any], nested: Any) -> Callable[..., Any]:
    """`evaluate` for nested tuples of sizes, as a quick function of the symbols' values."""
    names = {symbol: f"size{number}" for number, symbol in enumerate(symbols)}

    def text(part: Any) -> str:
        if isinstance(part, tuple):
            return f"({''.join(f'{text(item)},' for item in part)})"
        return str(fold(part, lambda x: names.get(x) or int(x), "{}({}, {})".format))

    function: Callable[..., Any] = eval(
        f"lambda {', '.join(names.values())}: {text(nested)}", dict(_ON_INTS)
    )
    return function


def symbols_in(*values: Any) -> set[Any]:
    return {symbol for value in values for symbol in getattr(value, "free_symbols", ())}


def substituted(size: Size, values: Mapping[Any, Size]) -> Size:
    """The size, with other sizes in place of some of its symbols."""
    found = {symbol: sympy.sympify(values[symbol]) for symbol in symbols_in(size) & values.keys()}
    return simplest(size.xreplace(found)) if found else size


def difference(a: Size, b: Size) -> Size:
    return a - b if is_static(a, b) else simplest(_expanded(a - b))


@functools.lru_cache(4096)
def in_parts(size: Size) -> tuple[int, Size, int]:
    """(scale, core, offset), where `core` is the same for all sizes that differ only in those."""
    offset, rest = _expanded(size).as_coeff_Add()
    scale, core = rest.primitive() if rest.is_Add else rest.as_coeff_Mul()
    if core.could_extract_minus_sign():
        scale, core = -scale, -core
    return int(scale), core, int(offset)


def bounds(size: Size, known: Mapping[Size, Bounds]) -> Bounds:
    """An interval that holds the size, given intervals for symbols and for other `in_parts` cores.

    A symbol that has none may be any size, or any integer at all if sympy knows no sign for it.
    """
    if is_static(size := simplest(size)):
        return size, size
    scale, core, offset = in_parts(size)
    seen: dict[Size, Bounds] = {}  # a size that was padded and halved in turn repeats its parts
    found = _by_structure(core, known, seen)
    scaled = _on_intervals("add", _on_intervals("mul", found, (scale, scale)), (offset, offset))
    # Multiplied out, (h - 2) * (w - 2) is no longer seen to be positive.
    return scaled if size == core else _within(scaled, _by_structure(size, known, seen))


def _by_structure(size: Size, known: Mapping[Size, Bounds], seen: dict[Size, Bounds]) -> Bounds:
    if size in seen:
        return seen[size]
    if is_static(size := simplest(size)):
        return size, size
    if size.is_Symbol:
        return known.get(size, (0 if size.is_nonnegative else -math.inf, math.inf))
    name, operands = _operation(size)
    parts = (_by_structure(operand, known, seen) for operand in operands)
    found = functools.reduce(functools.partial(_on_intervals, name), parts)
    if size.is_Add and (split := _less_remainders(size)):
        found = _within(found, _on_intervals("add", _by_structure(split[0], known, seen), split[1]))
    seen[size] = _within(found, known.get(size, found))
    return seen[size]


@functools.lru_cache(4096)
def _less_remainders(size: Size) -> tuple[Size, Bounds] | None:
    """A sum as another plus a little: `7 * (n // 7)` is `n`, plus something from -6 to 0."""
    for term in size.args:
        factor, quotient = term.as_coeff_Mul()
        if isinstance(quotient, FloorDiv) and (divisor := quotient.args[1]).is_Integer:
            if divisor > 0 and factor % divisor == 0:
                times = int(factor // divisor)
                slack = -times * (int(divisor) - 1)
                rest = _expanded(size - term + times * quotient.args[0])
                return rest, (min(slack, 0), max(slack, 0))
    return None


def _within(a: Bounds, b: Bounds) -> Bounds:
    return max(a[0], b[0]), min(a[1], b[1])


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
