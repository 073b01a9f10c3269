"""Each primitive of the loop IR in C: on a scalar, and on a vector where it has that form."""

from __future__ import annotations

import torch

from lowering.backends.cpu.formats import FORMATS
from lowering.loops import expr
from lowering.loops.expr import Expr

_OPERATORS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in (("add", "+"), ("sub", "-"), ("mul", "*"))},
    **{op: f"{{0}} {sign} {{1}}" for op, sign in (("and", "&"), ("or", "|"), ("xor", "^"))},
    "neg": "-{0}",
}
_OUR_FUNCTIONS = ("exp", "log", "log1p", "erf", "tanh")  # in vecmath.h; the others are libm's
_ON_ANY_SCALARS = {
    **_OPERATORS,
    **{"eq": "{0} == {1}", "ne": "{0} != {1}", "lt": "{0} < {1}", "le": "{0} <= {1}"},
    "where": "{0} ? {1} : {2}",
}
_ON_INTEGERS = {
    **_ON_ANY_SCALARS,
    "div": "acc_div({0}, {1})",
    "fmod": "acc_mod({0}, {1})",
    "abs": "{0} < 0 ? -{0} : {0}",
    "maximum": "acc_max({0}, {1})",
    "minimum": "acc_min({0}, {1})",
}
_ON_FLOATS = {
    **_ON_ANY_SCALARS,
    **{name: f"__builtin_{name}f({{0}})" for name in expr.FLOAT_FUNCTIONS},
    **{name: f"__builtin_{name}f({{0}}, {{1}})" for name in ("pow", "atan2", "fmod")},
    **{name: f"vec_{name}(vec_splat({{0}}))[0]" for name in _OUR_FUNCTIONS},
    **{name: f"acc_{name}({{0}}, {{1}})" for name in ("maximum", "minimum")},
    "round": "__builtin_nearbyintf({0})",
    "abs": "__builtin_fabsf({0})",
    "div": "{0} / {1}",
}
_ON_VECTORS = {
    **_OPERATORS,
    **{name: f"vec_{name}({{0}})" for name in (*_OUR_FUNCTIONS, "sqrt", "abs")},
    **{name: f"vec_{name}({{0}}, {{1}})" for name in (*expr.COMPARISONS, "maximum", "minimum")},
    "div": "{0} / {1}",
    "where": "vec_where({0}, {1}, {2})",
}
_ON_MASKS = {op: _OPERATORS[op] for op in ("and", "or", "xor")}
_WITH_A_BOUND = {"maximum": "vec_at_least({0}, {1})", "minimum": "vec_at_most({0}, {1})"}
_VECTOR_CASTS = {
    (torch.bool, torch.float32): "vec_where({0}, vec_splat(1), vec_splat(0))",
    (torch.float32, torch.bool): "vec_ne({0}, vec_splat(0))",
}


def on_scalars(op: str, dtype: torch.dtype) -> str:
    """A template for the operands. `dtype` is that of the last."""
    return (_ON_FLOATS if dtype.is_floating_point else _ON_INTEGERS)[op]


def on_vectors(op: str, dtype: torch.dtype) -> str | None:
    return {torch.float32: _ON_VECTORS, torch.bool: _ON_MASKS}.get(dtype, {}).get(op)


def scalar_form(part: Expr) -> str:
    if part.op == "cast":
        return "{0} != 0" if part.dtype == torch.bool else f"({FORMATS[part.dtype].scalar}){{0}}"
    return on_scalars(part.op, part.args[-1].dtype)


def vector_form(part: Expr) -> str | None:
    """None if it must be computed a lane at a time."""
    if part.op == "cast":
        return _VECTOR_CASTS.get((part.args[0].dtype, part.dtype))
    if part.op not in expr.PRIMITIVES:
        return None
    last = part.args[-1]
    if part.op in _WITH_A_BOUND and last.op == "const" and isinstance(last.value, float):
        if last.value == last.value:  # not NaN, so there is no need to look for one
            return _WITH_A_BOUND[part.op]
    return on_vectors(part.op, last.dtype)
