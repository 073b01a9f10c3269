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
    "shl": "(uint64_t){0} << ({1} & 63)",
    "shr": "(int64_t){0} >> ({1} & 63)",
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
_ON_INTEGER_VECTORS = {
    **_OPERATORS,
    **{name: f"ints_{name}({{0}}, {{1}})" for name in (*expr.COMPARISONS, "maximum", "minimum")},
    "shl": "(vec_int)((vec_bits){0} << (vec_bits)({1} & 31))",
    "shr": "{0} >> ({1} & 31)",
    "abs": "ints_abs({0})",
    "where": "ints_where({0}, {1}, {2})",
}
_ON_MASKS = {
    **{op: _OPERATORS[op] for op in ("and", "or", "xor")},
    **{"maximum": _OPERATORS["or"], "minimum": _OPERATORS["and"], "ne": _OPERATORS["xor"]},
    "where": "({0} & {1}) | (~{0} & {2})",
}
_BY_VECTOR = {"vec": _ON_VECTORS, "vec_int": _ON_INTEGER_VECTORS, "vec_mask": _ON_MASKS}
_SPLATS = {"vec": "vec_splat", "vec_int": "ints_splat", "vec_mask": "mask_splat"}
_WITH_A_BOUND = {"maximum": "vec_at_least({0}, {1})", "minimum": "vec_at_most({0}, {1})"}
_WITH_A_DIVISOR = {"div": "{0} / {1}", "fmod": "{0} % {1}"}
_VECTOR_CASTS = {
    ("vec_mask", "vec"): "vec_where({0}, vec_splat(1), vec_splat(0))",
    ("vec_mask", "vec_int"): "mask_to_ints({0})",
    ("vec", "vec_mask"): "vec_ne({0}, vec_splat(0))",
    ("vec", "vec_int"): "floats_to_ints({0})",
    ("vec_int", "vec_mask"): "ints_ne({0}, ints_splat(0))",
    ("vec_int", "vec"): "ints_to_floats({0})",
}
_PICKS = ("where", "maximum", "minimum", *expr.COMPARISONS)  # they make no new number


def _is_narrow(dtype: torch.dtype) -> bool:
    return dtype.itemsize < 4 and dtype != torch.bool


def _fitted(text: str, dtype: torch.dtype) -> str:
    """A vector, rounded or wrapped to a dtype."""
    return f"vec_as_{FORMATS[dtype].name}({text})" if _is_narrow(dtype) else text


def _rounded(text: str, dtype: torch.dtype) -> str:
    """The same of a scalar. C itself wraps an integer."""
    return f"{_fitted(f'vec_splat({text})', dtype)}[0]" if dtype in expr.HALVES else text


def splat(scalar: str, dtype: torch.dtype) -> str:
    return f"{_SPLATS[str(FORMATS[dtype].vector)]}({scalar})"


def on_scalars(op: str, dtype: torch.dtype) -> str:
    """A template for the operands. `dtype` is that of the last."""
    text = (_ON_FLOATS if dtype.is_floating_point else _ON_INTEGERS)[op]
    return text if op in _PICKS else _rounded(text, dtype)


def on_vectors(op: str, dtype: torch.dtype) -> str | None:
    text = _BY_VECTOR.get(str(FORMATS[dtype].vector), {}).get(op)
    return text if text is None or op in _PICKS else _fitted(text, dtype)


def scalar_form(part: Expr) -> str:
    source, dtype = part.args[-1].dtype, part.dtype
    if part.op != "cast":
        return on_scalars(part.op, source)
    if dtype == torch.bool:
        return "{0} != 0"
    is_through_int = source.is_floating_point and not dtype.is_floating_point and _is_narrow(dtype)
    return _rounded(f"({FORMATS[dtype].scalar}){'(int32_t)' * is_through_int}{{0}}", dtype)


def vector_form(part: Expr) -> str | None:
    """None if it must be computed a lane at a time."""
    if part.op != "cast" and part.op not in expr.PRIMITIVES:
        return None
    last = part.args[-1]
    source, target = FORMATS[last.dtype].vector, FORMATS[part.dtype].vector
    if source is None or target is None:
        return None
    if part.op == "cast":
        return _fitted(_VECTOR_CASTS.get((source, target), "{0}"), part.dtype)
    if last.op == "const" and source == "vec" and part.op in _WITH_A_BOUND:
        if last.value == last.value:  # not NaN, so there is no need to look for one
            return _WITH_A_BOUND[part.op]
    if last.op == "const" and source == "vec_int" and last.value > 0 and part.op in _WITH_A_DIVISOR:
        return _WITH_A_DIVISOR[part.op]
    return on_vectors(part.op, last.dtype)
