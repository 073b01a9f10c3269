"""Sizes, arithmetic on them, and tensors made from them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import sympy

from acc.acc_ops.scalars import SCALAR_FUNCTIONS
from passes.shapes import sizes
from passes.shapes.env import Condition, MisfitError, Shaped, ShapeEnv, UnknownError
from passes.shapes.rules.table import require_at_least, require_representable, rule, shaped
from passes.shapes.sizes import Shape, Size

_MAX_POWER = 16  # of a size that is followed


@dataclass(frozen=True)
class Ratio:
    """The float `numerator / denominator`, kept so that its floor and ceiling stay exact."""

    numerator: Size
    denominator: Size


@dataclass(frozen=True)
class _AllOf:
    """A truth value, which is `outcome` exactly where all the conditions hold."""

    conditions: tuple[Condition, ...]
    outcome: bool


def _is_size(value: Any) -> bool:
    return type(value) is int or isinstance(value, sympy.Expr)


def _is_known(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_known, value))
    return isinstance(value, int | float)


@rule("size")
def _size(env: ShapeEnv, *, input: Shaped) -> Any:
    return input.shape


@rule("scalar")
def _scalar(env: ShapeEnv, *, op: str, operands: Any) -> Any:
    if op in ("pow", "lshift") and _is_known(operands) and abs(operands[1]) > 2**16:
        raise UnknownError  # it may take for ever
    if _is_known(operands) or (op == "len" and isinstance(operands[0], tuple | list)):
        return SCALAR_FUNCTIONS[op](*operands)
    if op == "len" and hasattr(operands[0], "length"):
        return operands[0].length
    if op in ("eq", "ne") and all(isinstance(operand, tuple) for operand in operands):
        return _compared_shapes(env, op, *operands)
    if isinstance(ratio := operands[0], Ratio) and op in ("floor", "ceil"):
        divide = env.floor_div if op == "floor" else env.ceil_div
        return divide(ratio.numerator, ratio.denominator)
    if not all(map(_is_size, operands)):
        raise UnknownError
    return _on_sizes(env, op, *operands)


def _compared_shapes(env: ShapeEnv, op: str, a: Shape, b: Shape) -> Any:
    if not all(map(_is_size, (*a, *b))):
        raise UnknownError
    pairs = [(x, y) for x, y in zip(a, b, strict=False) if not sizes.same(x, y)]
    if len(a) != len(b) or any(env.decide("ne", *pair) for pair in pairs):
        return op == "ne"
    if len(pairs) > 1:
        return _AllOf(tuple(Condition("eq", *pair) for pair in pairs), op == "eq")
    return _on_sizes(env, op, *pairs[0]) if pairs else op == "eq"


def _on_sizes(env: ShapeEnv, op: str, a: Size, b: Size = None) -> Any:
    if op in ("eq", "ne", "lt", "le", "gt", "ge"):
        outcome = env.decide(op, a, b)
        return Condition(op, a, b) if outcome is None else outcome
    if op in ("add", "sub", "mul") or (op == "pow" and type(b) is int and 0 <= b <= _MAX_POWER):
        return sizes.simplest(SCALAR_FUNCTIONS[op](a, b))
    if op in ("floordiv", "mod"):
        if env.depends_on_data(b) and not env.decide("ne", b, 0):
            raise UnknownError  # only running it fails on 0, where `b // b` would be folded to 1
        quotient = env.floor_div(a, b)
        return quotient if op == "floordiv" else sizes.simplest(sympy.expand(a - quotient * b))
    if op in ("min", "max"):
        return env.minimum(a, b) if op == "min" else env.maximum(a, b)
    if op in ("neg", "abs"):
        return -a if op == "neg" else env.maximum(a, -a)
    if op == "truediv" and env.decide("gt", b, 0):
        return Ratio(a, b)
    if op in ("floor", "ceil", "trunc"):
        return a
    raise UnknownError


@rule("item tolist truth equal allclose strides is_contiguous attribute")
def _not_a_shape(env: ShapeEnv, **_: Any) -> Any:
    raise UnknownError


@rule("guard_size guard_disjoint")
def _no_result(env: ShapeEnv, **_: Any) -> None:
    return None


@rule("guard")
def _guard(env: ShapeEnv, *, value: Any, expected: Any, **_: Any) -> None:
    for condition in guarded_conditions(env, value, expected) or ():
        if not env.decide(condition.op, condition.left, condition.right):
            env.choose(condition)


def guarded_conditions(env: ShapeEnv, value: Any, expected: Any) -> list[Condition] | None:
    """What a guard asks of the inputs' sizes, or None if only running it can tell."""
    if isinstance(value, Condition):
        found = [value if expected else value.negated()]
    elif isinstance(value, _AllOf) and bool(expected) == value.outcome:
        found = list(value.conditions)
    elif isinstance(value, sympy.Expr) and type(expected) is int:
        found = [Condition("eq", value, expected)]
    else:
        return [] if isinstance(value, int | float) and value == expected else None
    return None if any(env.depends_on_data(c.left, c.right) for c in found) else found


@rule("full rand randn")
def _sized(env: ShapeEnv, *, size: Any, dtype: Any, fill_value: Any = None, **_: Any) -> Shaped:
    require_at_least(env, 0, "a size", size)
    require_representable(env, fill_value, dtype)
    return shaped(size)


@rule("tensor")
def _tensor(env: ShapeEnv, *, data: Any, **_: Any) -> Shaped:
    shape = []
    while isinstance(data, tuple | list):
        shape.append(len(data))
        data = data[0] if data else None
    return shaped(shape)


@rule("arange")
def _arange(env: ShapeEnv, *, start: Any, end: Any, step: Any, **_: Any) -> Shaped:
    if _is_known((start, end, step)):
        if not step or not 0 <= (count := (end - start) / step) < math.inf:
            raise MisfitError(f"no range goes from {start} to {end} by {step}")
        return shaped([math.ceil(count)])
    start, end, step = (int(x) if _is_whole(x) else x for x in (start, end, step))
    if not all(map(_is_size, (start, end, step))):
        raise UnknownError
    span, step = (end - start, step) if env.assume("gt", step, 0) else (start - end, -step)
    env.require("ge", span, 0, "the range runs against its step")
    return shaped([env.ceil_div(span, step)])


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()


@rule("linspace")
def _linspace(env: ShapeEnv, *, steps: Size, **_: Any) -> Shaped:
    require_at_least(env, 0, "the number of steps", [steps])
    return shaped([steps])


@rule("tril_indices")
def _tril_indices(env: ShapeEnv, *, row: Size, col: Size, offset: Size, **_: Any) -> Shaped:
    def triangle(side: Size) -> Size:
        side = env.maximum(side, 0)
        return env.floor_div(side * (side + 1), 2)

    require_at_least(env, 0, "a size", (row, col))
    # The triangle under the diagonal, less its parts above the first row and past the last column.
    count = triangle(row + offset) - triangle(offset)
    return shaped([2, count - triangle(row + offset - col) + triangle(offset - col)])


def scaled(env: ShapeEnv, size: Size, factor: Any) -> Size:
    """`floor(size * factor)` in floating point, as interpolation computes it."""
    if _is_known((size, factor)):
        return math.floor(size * factor)
    if _is_size(factor):
        return size * factor
    if not _is_known(factor) or (exact := Fraction(factor)).denominator > 1024:
        raise UnknownError  # the product's rounding decides
    return env.floor_div(size * exact.numerator, exact.denominator)
