"""Elementwise ops. ONNX does not promote, so operands are cast to the dtype that torch uses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto
from torch import fx

from acc import acc_ops as ops
from acc.acc_ops.activations import SELU_ALPHA, SELU_SCALE
from lowering import dtype_in
from lowering.backends.onnx.onnx_builder import (
    COMPARISONS,
    OnnxBuilder,
    Value,
    carrier,
    converter,
    is_float32,
)
from lowering.kit.checks import is_number
from passes.core import analysis

_FLOATS = (torch.float32, torch.float64)
_INTS = (torch.int32, torch.int64)


def _working(dtype: Any) -> Any:
    """ONNX has no arithmetic or ordering on booleans."""
    return torch.int32 if dtype == torch.bool else dtype


def _in_result_dtype(b: OnnxBuilder, compute: Callable[..., str], *operands: Any) -> str:
    dtype = b.result.dtype
    result = compute(*(b.cast(operand, _working(dtype)) for operand in operands))
    return b.cast(result, dtype) if dtype == torch.bool else result


def _direct(op: Any, kind: str, **options: Any) -> None:
    @converter(op, **options)
    def convert(b: OnnxBuilder, **operands: Any) -> str:
        return _in_result_dtype(b, lambda *values: b.op(kind, *values), *operands.values())


for _name in "add sub mul div neg abs sqrt reciprocal exp log tanh".split():
    _direct(getattr(ops, _name), _name.capitalize(), empty=True)
for _name in "sin cos tan asin acos atan sinh cosh erf".split():
    _direct(getattr(ops, _name), _name.capitalize(), requires=[is_float32])
_direct(ops.maximum, "Max")
_direct(ops.minimum, "Min")


def _formula(op: Any, **options: Any) -> Callable[[Callable[..., str]], None]:
    """Register `formula(b, x, c, **options)`, where `c(number)` is a constant of x's dtype."""

    def register(formula: Callable[..., str]) -> None:
        @converter(op, **options)
        def convert(b: OnnxBuilder, *, input: Value, **arguments: Any) -> str:
            dtype = b.result.dtype
            return formula(b, b.cast(input, dtype), lambda n: b.cast(n, dtype), **arguments)

    return register


def _clamped(b: OnnxBuilder, x: str, low: str | None, high: str | None) -> str:
    """Max and Min keep a NaN. Relu and Clip, once fused into a convolution, do not."""
    x = b.op("Max", x, low) if low else x
    return b.op("Min", x, high) if high else x


def _log1p(b: OnnxBuilder, x: str, c: Any) -> str:
    """log(u) * x / (u - 1) with u = 1 + x undoes the rounding of the sum."""
    u = b.op("Add", x, c(1))
    plain, step = b.op("Log", u), b.op("Sub", u, c(1))
    corrected = b.op("Mul", plain, b.op("Div", x, step))
    small = b.op("Less", b.op("Abs", x), c(0.5))
    return b.op("Where", b.op("Equal", step, c(0)), x, b.op("Where", small, corrected, plain))


def _expm1(b: OnnxBuilder, x: str, c: Any) -> str:
    """Near 0 it is the series x (1 + x/2 (1 + x/3 (...))), where exp(x) - 1 would cancel."""
    series = c(1)
    for n in range(7, 1, -1):
        series = b.op("Add", c(1), b.op("Mul", b.op("Mul", x, c(1 / n)), series))
    plain = b.op("Sub", b.op("Exp", x), c(1))
    return b.op("Where", b.op("Less", b.op("Abs", x), c(0.25)), b.op("Mul", x, series), plain)


def _softplus(b: OnnxBuilder, x: str, c: Any, beta: float = 1, threshold: float = 20) -> str:
    scaled = b.op("Mul", x, c(beta))
    soft = b.op("Div", _log1p(b, b.op("Exp", scaled), c), c(beta))
    return b.op("Where", b.op("Greater", scaled, c(threshold)), x, soft)


def _sigmoid(b: OnnxBuilder, x: str, c: Any) -> str:
    """onnxruntime's own is exact to 1e-7 absolutely, so its logarithm is far off below -15."""
    return b.op("Reciprocal", b.op("Add", b.op("Exp", b.op("Neg", x)), c(1)))


def _hardsigmoid(b: OnnxBuilder, x: str, c: Any) -> str:
    return b.op("Div", _clamped(b, b.op("Add", x, c(3)), c(0), c(6)), c(6))


def _trunc(b: OnnxBuilder, x: str, c: Any) -> str:
    return b.op("Where", b.op("Less", x, c(0)), b.op("Ceil", x), b.op("Floor", x))


def _negative_side(b: OnnxBuilder, x: str, c: Any, below: str) -> str:
    return b.op("Where", b.op("Greater", x, c(0)), x, below)


def _elu(b: OnnxBuilder, x: str, c: Any, alpha: float, steepness: float = 1) -> str:
    inner = x if steepness == 1 else b.op("Mul", x, c(steepness))
    return _negative_side(b, x, c, b.op("Mul", _expm1(b, inner, c), c(alpha)))


_FORMULAS: dict[Any, Callable[..., str]] = {
    ops.log1p: _log1p,
    ops.expm1: _expm1,
    ops.softplus: _softplus,
    ops.sigmoid: _sigmoid,
    ops.hardsigmoid: _hardsigmoid,
    ops.trunc: _trunc,
    ops.floor: lambda b, x, c: b.op("Floor", x),
    ops.ceil: lambda b, x, c: b.op("Ceil", x),
    ops.round: lambda b, x, c: b.op("Round", x),
    ops.rsqrt: lambda b, x, c: b.op("Reciprocal", b.op("Sqrt", x)),
    ops.log2: lambda b, x, c: b.op("Div", b.op("Log", x), c(math.log(2))),
    ops.log10: lambda b, x, c: b.op("Div", b.op("Log", x), c(math.log(10))),
    ops.silu: lambda b, x, c: b.op("Div", x, b.op("Add", b.op("Exp", b.op("Neg", x)), c(1))),
    ops.mish: lambda b, x, c: b.op("Mul", x, b.op("Tanh", _softplus(b, x, c))),
    ops.hardswish: lambda b, x, c: b.op("Mul", x, _hardsigmoid(b, x, c)),
    ops.logsigmoid: lambda b, x, c: b.op("Neg", _softplus(b, b.op("Neg", x), c)),
    ops.gelu: lambda b, x, c, approximate: b.op("Gelu", x, approximate=approximate),
    ops.elu: _elu,
    ops.selu: lambda b, x, c: b.op("Mul", _elu(b, x, c, SELU_ALPHA), c(SELU_SCALE)),
    ops.leaky_relu: lambda b, x, c, negative_slope: _negative_side(
        b, x, c, b.op("Mul", x, c(negative_slope))
    ),
}
for _op, _each in _FORMULAS.items():
    _formula(_op, requires=[is_float32])(_each)


@_formula(ops.celu, requires=[is_float32, is_number("alpha")])
def _celu(b: OnnxBuilder, x: str, c: Any, alpha: float) -> str:
    return _elu(b, x, c, alpha, 1 / alpha)


@_formula(ops.lerp, requires=[dtype_in(*_FLOATS)])
def _lerp(b: OnnxBuilder, x: str, c: Any, end: Value, weight: Any) -> str:
    """From the nearer end, so that both are exact."""
    gap, share = b.op("Sub", c(end), x), c(weight)
    early = b.op("Add", x, b.op("Mul", gap, share))
    late = b.op("Sub", c(end), b.op("Mul", gap, b.op("Sub", c(1), share)))
    return b.op("Where", b.op("Less", b.op("Abs", share), c(0.5)), early, late)


@converter(ops.hypot, requires=[is_float32])
def _hypot(b: OnnxBuilder, *, input: Value, other: Value) -> str:
    """In float64, no square of a float32 overflows or vanishes."""
    x, y = (b.cast(side, torch.float64) for side in (input, other))
    length = b.op("Sqrt", b.op("Add", b.op("Mul", x, x), b.op("Mul", y, y)))
    is_infinite = b.op("Or", b.op("IsInf", x), b.op("IsInf", y))
    return b.where(is_infinite, math.inf, b.cast(length, torch.float32), torch.float32)


@_formula(ops.relu, quantized=True)
def _relu(b: OnnxBuilder, x: str, c: Any) -> str:
    return _clamped(b, x, c(0), None)


@_formula(ops.hardtanh)
def _hardtanh(b: OnnxBuilder, x: str, c: Any, min_val: Any, max_val: Any) -> str:
    return _clamped(b, x, c(min_val), c(max_val))


@converter(ops.clamp, requires=[dtype_in(*_FLOATS, *_INTS)])
def _clamp(b: OnnxBuilder, *, input: Value, min: Any, max: Any) -> str:
    low, high = (None if bound is None else b.cast(bound, b.result.dtype) for bound in (min, max))
    return _clamped(b, b.cast(input, b.result.dtype), low, high)


@_formula(ops.sign, requires=[dtype_in(*_FLOATS, *_INTS)])
def _sign(b: OnnxBuilder, x: str, c: Any) -> str:
    """torch's sign of NaN is 0."""
    above, below = (b.cast(b.op(kind, x, c(0)), b.result.dtype) for kind in ("Greater", "Less"))
    return b.op("Sub", above, below)


@_formula(ops.nan_to_num, requires=[dtype_in(*_FLOATS)])
def _nan_to_num(b: OnnxBuilder, x: str, c: Any, nan: Any, posinf: Any, neginf: Any) -> str:
    largest = torch.finfo(carrier(b.result.dtype)).max
    result = b.op("Where", b.op("IsNaN", x), c(nan or 0), x)
    for sign, value in ((1, posinf), (-1, neginf)):
        found = b.op("Equal", x, c(sign * math.inf))
        result = b.op("Where", found, c(sign * largest if value is None else value), result)
    return result


@converter(ops.prelu, requires=[is_float32])
def _prelu(b: OnnxBuilder, *, input: Value, weight: Value) -> str:
    slopes = b.reshape(weight, [-1, *[1] * (input.rank - 2)] if input.rank > 1 else [])
    return _negative_side(b, input, lambda n: b.cast(n, input.dtype), b.op("Mul", input, slopes))


@converter(ops.isnan, ops.isinf, requires=[dtype_in(*_FLOATS, torch.bool)])
def _classify(b: OnnxBuilder, *, input: Value) -> str:
    kind = "IsNaN" if b.node.target is ops.isnan else "IsInf"
    return b.op(kind, input if input.dtype in _FLOATS else b.cast(input, torch.float32))


def _is_float_or_small_power(node: fx.Node) -> str | None:
    """onnxruntime raises integers to a power in floating point."""
    small = type(exponent := node.kwargs["exponent"]) is int and 1 <= exponent <= 4
    return (
        None
        if analysis.dtype_of(node) in _FLOATS or (small and analysis.dtype_of(node) in _INTS)
        else "it is a power of integers"
    )


@converter(ops.pow, requires=[_is_float_or_small_power])
def _pow(b: OnnxBuilder, *, input: Any, exponent: Any) -> str:
    x = result = b.cast(input, b.result.dtype)
    if type(exponent) is int and 1 <= exponent <= 4:
        for _ in range(exponent - 1):
            result = b.op("Mul", result, x)
        return result
    if exponent in (0.5, -0.5):  # as torch does; it differs at minus infinity
        return b.op("Sqrt", x) if exponent > 0 else b.op("Reciprocal", b.op("Sqrt", x))
    return b.op("Pow", x, b.cast(exponent, b.result.dtype))


def _integer_division(b: OnnxBuilder, x: str, divisor: Any) -> tuple[str, str, str]:
    """(the quotient toward zero, the remainder, the divisor).

    Dividing by 0, or the least integer by -1, would kill the process. So 0 is made an index out of
    range, which is an error, and -1 is a negation.
    """
    dtype = b.result.dtype
    y = b.cast(divisor, dtype)
    if isinstance(divisor, int) and divisor not in (0, -1):
        quotient = b.op("Div", x, y)
    else:
        is_zero = b.cast(b.op("Equal", y, b.cast(0, dtype)), torch.int64)
        negates = b.op("Equal", y, b.cast(-1, dtype))
        one = b.op("Gather", b.literal([1], carrier(dtype)), is_zero)
        safe = b.op("Where", negates, one, b.op("Mul", y, one))
        quotient = b.op("Where", negates, b.op("Neg", x), b.op("Div", x, safe))
    return quotient, b.op("Sub", x, b.op("Mul", quotient, y)), y


@converter(
    ops.floor_div,
    ops.trunc_div,
    ops.remainder,
    ops.fmod,
    requires=[dtype_in(torch.float32, *_INTS)],
)
def _divide(b: OnnxBuilder, *, input: Any, other: Any) -> str:
    op, dtype = b.node.target, b.result.dtype
    x, zero = b.cast(input, dtype), b.cast(0, dtype)
    if dtype in _INTS:
        quotient, rest, y = _integer_division(b, x, other)
    else:
        y = b.cast(other, dtype)
        if op is ops.trunc_div:
            return _trunc(b, b.op("Div", x, y), lambda n: zero)
        rest = b.op("Mod", x, y, fmod=1)
        quotient = b.op("Round", b.op("Div", b.op("Sub", x, rest), y))
    if op in (ops.trunc_div, ops.fmod):
        return quotient if op is ops.trunc_div else rest
    signs_differ = b.op("Xor", b.op("Less", rest, zero), b.op("Less", y, zero))
    wraps = b.op("And", signs_differ, b.op("Not", b.op("Equal", rest, zero)))
    if op is ops.remainder:
        return b.op("Where", wraps, b.op("Add", rest, y), rest)
    floored = b.op("Sub", quotient, b.cast(wraps, dtype))
    return (
        floored
        if dtype in _INTS
        else b.op("Where", b.op("Equal", y, zero), b.op("Div", x, y), floored)
    )


@converter(*(getattr(ops, name) for name in COMPARISONS))
def _compare(b: OnnxBuilder, *, input: Any, other: Any) -> str:
    def like(operand: Any) -> Any:
        if isinstance(operand, Value):
            return torch.empty([1] * operand.rank, dtype=operand.dtype)
        return operand if isinstance(operand, int | float) else 0

    dtype = _working(torch.result_type(like(input), like(other)))
    kind = COMPARISONS[analysis.op_of(b.node).__name__]
    result = b.op(kind, b.cast(input, dtype), b.cast(other, dtype))
    return b.op("Not", result) if b.node.target is ops.ne else result


def _logic(kind: str) -> None:
    @converter(getattr(ops, f"logical_{kind.lower()}"), getattr(ops, f"bitwise_{kind.lower()}"))
    def convert(b: OnnxBuilder, **operands: Any) -> str:
        dtype = b.result.dtype
        name = kind if dtype == torch.bool else f"Bitwise{kind}"
        return b.op(name, *(b.cast(operand, dtype) for operand in operands.values()))


for _name in ("And", "Or", "Xor", "Not"):
    _logic(_name)


@converter(ops.bitwise_left_shift, ops.bitwise_right_shift, requires=[dtype_in(*_INTS, torch.bool)])
def _shift(b: OnnxBuilder, *, input: Any, other: Any) -> str:
    """ONNX shifts only unsigned types, so a negative number goes right with its bits inverted."""
    dtype: Any = b.result.dtype
    x, count, zero = (b.cast(operand, dtype) for operand in (input, other, 0))
    is_left = b.node.target is ops.bitwise_left_shift
    sign = zero if is_left else b.op("Neg", b.cast(b.op("Less", x, zero), dtype))
    bits = b.cast(torch.iinfo(dtype).bits, dtype)
    fits = b.op("And", b.op("GreaterOrEqual", count, zero), b.op("Less", count, bits))
    unsigned = TensorProto.UINT64 if dtype == torch.int64 else TensorProto.UINT32
    operands = b.op("BitwiseXor", x, sign), b.op("Where", fits, count, zero)
    moved = b.op(
        "BitShift",
        *(b.op("Cast", operand, to=unsigned) for operand in operands),
        direction="LEFT" if is_left else "RIGHT",
    )
    return b.op("BitwiseXor", b.op("Where", fits, b.cast(moved, dtype), zero), sign)


@converter(ops.where)
def _where(b: OnnxBuilder, *, condition: Value, input: Any, other: Any) -> str:
    return b.where(condition, input, other, b.result.dtype)


@converter(ops.masked_fill)
def _masked_fill(b: OnnxBuilder, *, input: Value, mask: Value, value: Any) -> str:
    return b.where(mask, value, input, b.result.dtype)


def _stays_on_the_cpu(node: fx.Node) -> str | None:
    device: Any = node.kwargs["device"]
    return None if device is None or torch.device(device).type == "cpu" else f"it is on {device}"


@converter(ops.to_dtype, requires=[_stays_on_the_cpu], empty=True)
def _to_dtype(b: OnnxBuilder, *, input: Value, **_: Any) -> str:
    return b.cast(input, b.result.dtype)


@converter(ops.full, ops.full_like, requires=[_stays_on_the_cpu], empty=True)
def _full(b: OnnxBuilder, *, fill_value: Any, **_: Any) -> str:
    return b.expand(b.cast(fill_value, b.result.dtype), b.result.shape)


@converter(ops.arange, requires=[_stays_on_the_cpu])
def _arange(b: OnnxBuilder, *, start: Any, step: Any, **_: Any) -> str:
    wide = torch.float64 if b.result.dtype in _FLOATS else torch.int64
    steps = b.op("Mul", b.cast(b.arange(b.result.shape[0]), wide), b.cast(step, wide))
    return b.cast(b.op("Add", steps, b.cast(start, wide)), b.result.dtype)


@converter(ops.tensor, requires=[_stays_on_the_cpu])
def _tensor(b: OnnxBuilder, *, data: Any, **_: Any) -> str:
    """Only reached when some of the numbers are dynamic sizes."""
    numbers: list[Any] = []
    fx.node.map_aggregate(data, numbers.append)
    flat = [b.reshape(b.cast(number, b.result.dtype), [1]) for number in numbers]
    return b.reshape(b.op("Concat", *flat, axis=0), b.result.shape)
