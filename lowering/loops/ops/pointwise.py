"""Ops that map elements, written in the primitives, with torch's results at NaN and infinity."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from acc import acc_ops as ops
from acc.acc_ops.activations import SELU_ALPHA, SELU_SCALE
from acc.ir import metadata
from acc.ir.registry import op_named
from lowering.kit.checks import is_number
from lowering.loops import expr, views
from lowering.loops.arrays import Array, Computed, Index
from lowering.loops.expr import Expr, apply, where
from lowering.loops.loop_builder import LoopBuilder
from lowering.loops.ops.table import element, lowers, result, widened
from passes.shapes import sizes

Formula = Callable[..., Expr]
maximum, minimum = functools.partial(apply, "maximum"), functools.partial(apply, "minimum")
exp = functools.partial(apply, "exp")


def is_nan(x: Expr) -> Expr:
    return apply("ne", x, x)


def _is_inf(x: Expr) -> Expr:
    if not x.dtype.is_floating_point:
        return expr.const(False, torch.bool)
    return apply("eq", apply("abs", x), math.inf)


def _rounding(name: str) -> Formula:
    return lambda x: apply(name, x) if x.dtype.is_floating_point else x


def _has_other_sign(rest: Expr, divisor: Expr) -> Expr:
    return apply("ne", rest, 0) & apply("xor", rest < 0, divisor < 0)


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = apply("fmod", a, b)
    return where(_has_other_sign(rest, b), rest + b, rest)


def _floor_div(a: Expr, b: Expr) -> Expr:
    rest = apply("fmod", a, b)
    if not a.dtype.is_floating_point:
        return a / b - _has_other_sign(rest, b).to(a.dtype)
    # As in Python: floor(a / b) is wrong where the quotient rounds up to a whole number.
    nearly = (a - rest) / b - _has_other_sign(rest, b).to(a.dtype)
    whole = apply("floor", nearly)
    return where(apply("eq", b, 0), a / b, whole + (nearly - whole > 0.5).to(a.dtype))


def power(x: Expr, exponent: float) -> Expr:
    """The exponents that torch treats specially, and then any other."""
    special: dict[float, Callable[[], Expr]] = {
        0: lambda: expr.const(1, x.dtype),
        1: lambda: x,
        2: lambda: x * x,
        3: lambda: x * x * x,
        0.5: lambda: apply("sqrt", x),
        -0.5: lambda: 1 / apply("sqrt", x),
        -1: lambda: 1 / x,
        -2: lambda: 1 / (x * x),
    }
    if exponent in special:
        return special[exponent]()
    if x.dtype.is_floating_point:
        return apply("pow", x, exponent)
    half = power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _gelu(x: Expr, *, approximate: str) -> Expr:
    if approximate == "none":
        return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)
    factor = -2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 u)
    return x / (exp(x * (x * x * (0.044715 * factor) + factor)) + 1)


def _softplus(x: Expr, *, beta: float = 1, threshold: float = math.inf) -> Expr:
    return where(x * beta > threshold, x, apply("log1p", exp(x * beta)) / beta)


def _hard_gate(x: Expr) -> Expr:
    return minimum(maximum(x + 3, 0), 6)


def _nan_to_num(x: Expr, *, nan: Any, posinf: Any, neginf: Any, largest: float) -> Expr:
    if not x.dtype.is_floating_point:
        return x
    x = where(is_nan(x), nan or 0, x)
    high = where(apply("eq", x, math.inf), largest if posinf is None else posinf, x)
    return where(apply("eq", x, -math.inf), -largest if neginf is None else neginf, high)


def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    """From the nearer end, so that both are exact."""
    gap = end - start
    return where(apply("abs", weight) < 0.5, start + gap * weight, end - gap * (1 - weight))


def _hypot(x: Expr, y: Expr) -> Expr:
    """Scaled by a power of two where the squares would overflow or vanish."""
    size, one = maximum(apply("abs", x), apply("abs", y)), expr.const(1, x.dtype)
    scale, back = (
        where(size > 2.0**60, 2.0**-step, where(size < 2.0**-50, 2.0**step, one))
        for step in (100, -100)
    )
    length = apply("sqrt", power(x * scale, 2) + power(y * scale, 2)) * back
    return where(_is_inf(x) | _is_inf(y), math.inf, length)


def _shift(op: str, x: Expr, count: Expr) -> Expr:
    """A negative count, or one past the last bit, shifts every bit out."""
    fills = op == "shr" and x.dtype.is_signed
    rest = -(x < 0).to(x.dtype) if fills else expr.const(0, x.dtype)
    bits = torch.iinfo(x.dtype).bits
    if count.op == "const" and isinstance(count.value, int):
        return apply(op, x, count) if 0 <= count.value < bits else rest
    return where((count >= 0) & (count < bits), apply(op, x, count), rest)


def _arithmetic(on_numbers: Formula, on_booleans: str) -> Formula:
    return lambda a, b: apply(on_booleans, a, b) if a.dtype == torch.bool else on_numbers(a, b)


# Operands arrive in the dtype of the result. Keyword-only parameters are the op's options.
FORMULAS: dict[str, Formula] = {
    **{name: functools.partial(apply, name) for name in (*expr.FLOAT_FUNCTIONS, "fmod", "div")},
    **{name: _rounding(name) for name in ("floor", "ceil", "round", "trunc")},
    **{f"bitwise_{name}": functools.partial(apply, name) for name in ("and", "or", "xor")},
    "bitwise_not": lambda x: ~x,
    "bitwise_left_shift": functools.partial(_shift, "shl"),
    "bitwise_right_shift": functools.partial(_shift, "shr"),
    "lerp": _lerp,
    "hypot": _hypot,
    "add": _arithmetic(lambda a, b: a + b, "or"),
    "mul": _arithmetic(lambda a, b: a * b, "and"),
    "sub": lambda a, b: a - b,
    "neg": lambda x: -x,
    "abs": lambda x: apply("abs", x),
    "maximum": maximum,
    "minimum": minimum,
    "sign": lambda x: x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "remainder": _remainder,
    "floor_div": _floor_div,
    "trunc_div": lambda a, b: _rounding("trunc")(a / b),
    "sigmoid": lambda x: 1 / (exp(-x) + 1),
    "relu": lambda x: maximum(x, 0),
    "leaky_relu": lambda x, *, negative_slope: where(x > 0, x, x * negative_slope),
    "elu": lambda x, *, alpha: where(x > 0, x, apply("expm1", x) * alpha),
    "selu": lambda x: where(x > 0, x, apply("expm1", x) * SELU_ALPHA) * SELU_SCALE,
    "celu": lambda x, *, alpha: where(x > 0, x, apply("expm1", x * (1 / alpha)) * alpha),
    "gelu": _gelu,
    "silu": lambda x: x / (exp(-x) + 1),
    "mish": lambda x: x * apply("tanh", _softplus(x)),
    "softplus": _softplus,
    "logsigmoid": lambda x: minimum(x, 0) - apply("log1p", exp(-apply("abs", x))),
    "hardsigmoid": lambda x: _hard_gate(x) * (1 / 6),
    "hardswish": lambda x: x * _hard_gate(x) * (1 / 6),
    "hardtanh": lambda x, *, min_val, max_val: minimum(maximum(x, min_val), max_val),
}
del FORMULAS["pow"]  # it has a converter of its own

# These give booleans, and their operands arrive in the dtype that torch promotes them to.
_PREDICATES: dict[str, Formula] = {
    **{name: functools.partial(apply, name) for name in expr.COMPARISONS},
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "isnan": is_nan,
    "isinf": _is_inf,
}
_LOGIC = {"logical_and": "and", "logical_or": "or", "logical_xor": "xor"}
_DIVISIONS = ("fmod", "remainder", "floor_div", "trunc_div")


def elementwise(b: LoopBuilder, formula: Formula, dtype: Any, *operands: Any) -> Array:
    shape = b.result.shape
    return result(b, lambda i: formula(*(element(x, i, shape, widened(dtype)) for x in operands)))


def activated(array: Array, activation: tuple[str, dict[str, Any]] | None) -> Array:
    """The array after the activation of a fused op."""
    if activation is None:
        return array
    formula, dtype = functools.partial(FORMULAS[activation[0]], **activation[1]), array.dtype
    return Computed(array.shape, dtype, lambda i: formula(array[i].to(widened(dtype))).to(dtype))


def _add_formula(name: str, formula: Formula) -> None:
    parameters = inspect.signature(formula).parameters.values()
    options = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]

    @lowers(op_named(name).function, requires=[is_number(*options)])
    def lower(b: LoopBuilder, **kwargs: Any) -> Array:
        chosen = functools.partial(formula, **{option: kwargs.pop(option) for option in options})
        dtype: Any = b.result.dtype
        if name in _DIVISIONS and not dtype.is_floating_point:
            _check_divisor(b, kwargs["other"], dtype)
        return elementwise(b, chosen, dtype, *kwargs.values())


def _check_divisor(b: LoopBuilder, divisor: Any, dtype: torch.dtype) -> None:
    def is_zero(index: Index) -> Expr:
        return (count > 0) & apply("eq", element(divisor, index, shape, dtype), 0)

    shape, count = getattr(divisor, "shape", ()), expr.const(sizes.product(b.result.shape))
    divisor = expr.wrapped(divisor, dtype) if isinstance(divisor, int) else divisor
    if isinstance(divisor, Array) or not b.env.decide("ne", divisor, 0):
        b.check(shape, is_zero, "an integer is divided by zero")


def _promoted(*operands: Any) -> torch.dtype:
    stand_ins = [
        torch.empty((1,) * min(x.rank, 1), dtype=x.dtype, device="meta")
        if isinstance(x, Array)
        else (x if isinstance(x, int | float) else 1)
        for x in operands
    ]
    return torch.result_type(stand_ins[0], stand_ins[-1])


def _add_predicate(name: str, formula: Formula) -> None:
    @lowers(op_named(name).function)
    def lower(b: LoopBuilder, **operands: Any) -> Array:
        dtype = _promoted(*operands.values())

        def compare(*values: Expr) -> Expr:  # a number is first rounded to a narrow dtype
            return formula(*(value.to(dtype).to(widened(dtype)) for value in values))

        return elementwise(b, compare, dtype, *operands.values())


for _name, _formula in FORMULAS.items():
    _add_formula(_name, _formula)
for _name, _formula in _PREDICATES.items():
    _add_predicate(_name, _formula)


@lowers(ops.logical_and, ops.logical_or, ops.logical_xor)
def _logic(b: LoopBuilder, *, input: Array, other: Array) -> Array:
    formula = functools.partial(apply, _LOGIC[b.node.target.__name__])  # type: ignore[union-attr]
    return elementwise(b, formula, torch.bool, input, other)


@lowers(ops.logical_not)
def _not(b: LoopBuilder, *, input: Array) -> Array:
    return elementwise(b, lambda x: ~x, torch.bool, input)


def _has_plain_exponent(node: Any) -> str | None:
    is_float = metadata.of_tensor(node).dtype.is_floating_point
    return None if is_float or type(node.kwargs["exponent"]) is int else "it raises to integers"


@lowers(ops.pow, requires=[_has_plain_exponent])
def _pow(b: LoopBuilder, *, input: Any, exponent: Any) -> Array:
    if isinstance(exponent, int | float):
        return elementwise(b, lambda x: power(x, exponent), b.result.dtype, input)
    return elementwise(b, functools.partial(apply, "pow"), b.result.dtype, input, exponent)


@lowers(ops.clamp)
def _clamp(b: LoopBuilder, *, input: Array, min: Any, max: Any) -> Array:
    steps = [(f, bound) for f, bound in ((maximum, min), (minimum, max)) if bound is not None]

    def formula(x: Expr, *bounds: Expr) -> Expr:
        for (limit, _), bound in zip(steps, bounds, strict=True):
            x = limit(x, bound)
        return x

    return elementwise(b, formula, b.result.dtype, input, *(bound for _, bound in steps))


@lowers(ops.where)
def choose(b: LoopBuilder, *, condition: Array, input: Any, other: Any) -> Array:
    shape, dtype = b.result.shape, b.result.dtype
    operands: Any = (condition, torch.bool), (input, dtype), (other, dtype)
    return result(b, lambda i: where(*(element(x, i, shape, kind) for x, kind in operands)))


@lowers(ops.masked_fill)
def _masked_fill(b: LoopBuilder, *, input: Array, mask: Array, value: Any) -> Array:
    return choose(b, condition=mask, input=value, other=input)


@lowers(ops.nan_to_num, requires=[is_number("nan", "posinf", "neginf")])
def _lower_nan_to_num(b: LoopBuilder, *, input: Array, **options: Any) -> Array:
    largest = torch.finfo(input.dtype).max if input.dtype.is_floating_point else 0
    formula = functools.partial(_nan_to_num, largest=largest, **options)
    return elementwise(b, formula, input.dtype, input)


@lowers(ops.prelu)
def _prelu(b: LoopBuilder, *, input: Array, weight: Array) -> Array:
    slopes = views.reshaped(weight, (*weight.shape, 1)[:1] + (1,) * (input.rank - 2))
    slopes = slopes if input.rank else views.reshaped(weight, ())
    return elementwise(b, lambda x, slope: where(x > 0, x, x * slope), input.dtype, input, slopes)
