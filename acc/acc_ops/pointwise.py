"""Arithmetic, comparisons and logic, element by element. Operands are tensors or numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from acc.ir.registry import Trait, acc_op, maps, named
from acc.ir.rounding import HALVES

_Op = Callable[..., Tensor]


def _unary(name: str, *aliases: str, mapped: bool = False) -> _Op:
    function: _Op = getattr(torch, name)

    def op(*, input: Tensor) -> Tensor:
        return function(input)

    spellings = () if mapped else (name, *aliases)
    return acc_op(*spellings, traits=Trait.POINTWISE)(named(name, op))


def _binary(name: str, function: _Op, *spellings: str) -> _Op:
    def op(*, input: Any, other: Any) -> Tensor:
        return function(input, other)

    return acc_op(*spellings, traits=Trait.POINTWISE)(named(name, op))


abs = _unary("abs", "absolute", "Tensor.__abs__")
neg = _unary("neg", "negative", "Tensor.__neg__")
sign = _unary("sign")
floor = _unary("floor")
ceil = _unary("ceil")
round = _unary("round")
trunc = _unary("trunc", "fix")
reciprocal = _unary("reciprocal")
sqrt = _unary("sqrt")
rsqrt = _unary("rsqrt")
exp = _unary("exp")
expm1 = _unary("expm1", "special.expm1")
log = _unary("log")
log2 = _unary("log2")
log10 = _unary("log10")
log1p = _unary("log1p", mapped=True)
erf = _unary("erf", "special.erf")
sin = _unary("sin")
cos = _unary("cos")
tan = _unary("tan")
asin = _unary("asin", "arcsin")
acos = _unary("acos", "arccos")
atan = _unary("atan", "arctan")
sinh = _unary("sinh")
cosh = _unary("cosh")
tanh = _unary("tanh")
sigmoid = _unary("sigmoid", "special.expit")
isnan = _unary("isnan")
isinf = _unary("isinf")
logical_not = _unary("logical_not")
bitwise_not = _unary("bitwise_not", "Tensor.__invert__")

add = _binary("add", torch.add)
sub = _binary("sub", operator.sub)
mul = _binary("mul", torch.mul, "mul", "multiply", "Tensor.__mul__", "Tensor.__rmul__")
div = _binary("div", torch.div, "true_divide", "Tensor.__truediv__", "Tensor.__itruediv__")
floor_div = _binary(
    "floor_div", torch.floor_divide, "floor_divide", "Tensor.__floordiv__", "Tensor.__ifloordiv__"
)
trunc_div = _binary("trunc_div", lambda a, b: torch.div(a, b, rounding_mode="trunc"))
remainder = _binary("remainder", torch.remainder, "remainder", "Tensor.__mod__", "Tensor.__imod__")
fmod = _binary("fmod", torch.fmod, "fmod")
maximum = _binary("maximum", torch.maximum, "maximum")
minimum = _binary("minimum", torch.minimum, "minimum")
atan2 = _binary("atan2", torch.atan2, "atan2", "arctan2")
hypot = _binary("hypot", torch.hypot, "hypot")
polar = _binary("polar", torch.polar, "polar")
eq = _binary("eq", torch.eq, "eq", "Tensor.__eq__")
ne = _binary("ne", torch.ne, "ne", "not_equal", "Tensor.__ne__")
lt = _binary("lt", torch.lt, "lt", "less", "Tensor.__lt__")
le = _binary("le", torch.le, "le", "less_equal", "Tensor.__le__")
gt = _binary("gt", torch.gt, "gt", "greater", "Tensor.__gt__")
ge = _binary("ge", torch.ge, "ge", "greater_equal", "Tensor.__ge__")
logical_and = _binary("logical_and", torch.logical_and, "logical_and")
logical_or = _binary("logical_or", torch.logical_or, "logical_or")
logical_xor = _binary("logical_xor", torch.logical_xor, "logical_xor")


def _bitwise(kind: str) -> _Op:
    name = f"bitwise_{kind}"
    operators = (f"__{kind}__", f"Tensor.__r{kind}__", f"Tensor.__i{kind}__")
    return _binary(name, getattr(torch, name), name, *operators)


bitwise_and = _bitwise("and")
bitwise_or = _bitwise("or")
bitwise_xor = _bitwise("xor")


def _shift(side: str) -> _Op:
    name, short = f"bitwise_{side}_shift", f"{side[0]}shift"
    op = _binary(name, getattr(torch, name), name, f"__{short}__", f"Tensor.__i{short}__")

    @maps(f"Tensor.__r{short}__")
    def reflected(input: Tensor, other: Any) -> Tensor:
        return op(input=other, other=input)

    return op


bitwise_left_shift = _shift("left")
bitwise_right_shift = _shift("right")


@acc_op("pow", "Tensor.__pow__", "Tensor.__ipow__", traits=Trait.POINTWISE)
def pow(*, input: Any, exponent: Any) -> Tensor:
    return torch.pow(input, exponent)


@acc_op("clamp", "clip", traits=Trait.POINTWISE)
def clamp(*, input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return torch.clamp(input, min, max)


@acc_op("lerp", traits=Trait.POINTWISE)
def lerp(*, input: Tensor, end: Tensor, weight: Any) -> Tensor:
    return torch.lerp(input, end, weight)


@acc_op(traits=Trait.POINTWISE)
def where(*, condition: Tensor, input: Any, other: Any) -> Tensor:
    return torch.where(condition, input, other)


@acc_op("masked_fill", traits=Trait.POINTWISE)
def masked_fill(*, input: Tensor, mask: Tensor, value: Any) -> Tensor:
    return input.masked_fill(mask, value)


@acc_op("nan_to_num", traits=Trait.POINTWISE)
def nan_to_num(
    *,
    input: Tensor,
    nan: float | None = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Tensor:
    return torch.nan_to_num(input, nan, posinf, neginf)


def _with_alpha(op: _Op, input: Any, other: Any, alpha: Any) -> Any:
    """`op(input, alpha * other)`, with the product in the precision that torch gives it."""
    if isinstance(alpha, Tensor):  # the retired signature (input, alpha, other)
        return NotImplemented
    if alpha == 1:
        return op(input=input, other=other)
    dtype = torch.result_type(input, other)
    if dtype == torch.bool or not isinstance(input, Tensor):
        return NotImplemented
    wide = torch.float32 if dtype in HALVES else dtype
    if isinstance(other, Tensor):
        other = _cast(other, wide)
    return _cast(op(input=_cast(input, wide), other=other * alpha), dtype)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


@maps("add", "Tensor.__add__", "Tensor.__radd__")
def _add(input: Any, other: Any, alpha: Any = 1) -> Any:
    return _with_alpha(add, input, other, alpha)


@maps("sub", "subtract", "Tensor.__sub__")
def _sub(input: Any, other: Any, alpha: Any = 1) -> Any:
    return _with_alpha(sub, input, other, alpha)


@maps("rsub", "Tensor.__rsub__")
def _rsub(input: Any, other: Any, alpha: Any = 1) -> Any:
    return _with_alpha(sub, other, input, alpha)


@maps("div", "divide")
def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    op = {None: div, "floor": floor_div, "trunc": trunc_div}.get(rounding_mode)
    return op(input=input, other=other) if op else NotImplemented


@maps("Tensor.__rdiv__")
def _rdiv(input: Tensor, other: Any) -> Tensor:
    return mul(input=reciprocal(input=input), other=other)  # as torch computes it


@maps("Tensor.__rfloordiv__")
def _rfloordiv(input: Tensor, other: Any) -> Tensor:
    return floor_div(input=other, other=input)


@maps("Tensor.__rmod__")
def _rmod(input: Tensor, other: Any) -> Tensor:
    return remainder(input=other, other=input)


@maps("Tensor.__rpow__")
def _rpow(input: Tensor, other: Any) -> Tensor:
    return pow(input=other, exponent=input)


@maps("square")
def _square(input: Tensor) -> Tensor:
    if input.is_floating_point():
        return mul(input=input, other=input)
    return pow(input=input, exponent=2)


@maps("log1p", "special.log1p")
def _log1p(input: Tensor) -> Tensor:
    """The specified form loses small values, so only float32 takes it; lowering restores it."""
    if input.dtype != torch.float32:
        return log1p(input=input)
    return log(input=add(input=input, other=1))


@maps("isfinite")
def _isfinite(input: Tensor) -> Tensor:
    return ~(input.isnan() | input.isinf())


@maps("addcmul")
def _addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Any:
    if not input.dtype == tensor1.dtype == tensor2.dtype or input.dtype in HALVES:
        return NotImplemented
    if not input.is_floating_point():
        return NotImplemented
    return input + (tensor1 if value == 1 else tensor1 * value) * tensor2


@maps("clamp_min")
def _clamp_min(input: Tensor, min: Any) -> Tensor:
    return clamp(input=input, min=min)


@maps("clamp_max")
def _clamp_max(input: Tensor, max: Any) -> Tensor:
    return clamp(input=input, max=max)


@maps("Tensor.where")
def _where(input: Tensor, condition: Tensor, other: Any) -> Tensor:
    return where(condition=condition, input=input, other=other)


@maps("torch.where")
def _choice_or_places(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return where(condition=condition, input=input, other=other)
