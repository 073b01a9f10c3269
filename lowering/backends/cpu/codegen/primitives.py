"""Each primitive of the loop IR in C: on a scalar, and on a vector where it has that form."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from acc.ir.rounding import HALVES
from lowering.backends.cpu.formats import FORMATS
from lowering.loops import expr
from lowering.loops.expr import Expr

_OPERATORS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in (("add", "+"), ("sub", "-"), ("mul", "*"))},
    **{op: f"{{0}} {sign} {{1}}" for op, sign in (("and", "&"), ("or", "|"), ("xor", "^"))},
    "neg": "-{0}",
}
_OF_TWO = ("pow", "atan2", "fmod")
_INSTRUCTIONS = {"round": "nearbyint"} | {name: name for name in ("floor", "ceil", "trunc", "sqrt")}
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
    **{name: f"vec_{name}(vec_splat({{0}}))[0]" for name in expr.FLOAT_FUNCTIONS},
    **{name: f"vec_{name}(vec_splat({{0}}), vec_splat({{1}}))[0]" for name in _OF_TWO},
    **{name: f"__builtin_{function}f({{0}})" for name, function in _INSTRUCTIONS.items()},
    **{name: f"acc_{name}({{0}}, {{1}})" for name in ("maximum", "minimum")},
    "abs": "__builtin_fabsf({0})",
    "div": "{0} / {1}",
}
_ORDERING = ("lt", "le", "maximum", "minimum")


def _calls(prefix: str, unary: Iterable[str], binary: Iterable[str] = ()) -> dict[str, str]:
    return {
        **{name: f"{prefix}_{name}({{0}})" for name in unary},
        **{name: f"{prefix}_{name}({{0}}, {{1}})" for name in (*binary, "eq", "ne", *_ORDERING)},
        "where": f"{prefix}_where({{0}}, {{1}}, {{2}})",
    }


@dataclass(frozen=True)
class Register:
    """A type of vector. Each string but the first two is a template."""

    name: str
    item: str  # what a lane is made from
    splat: str
    lane: str
    forms: Mapping[str, str]

    def form(self, op: str, dtype: torch.dtype) -> str | None:
        """`dtype` is that of the last operand."""
        text = self.forms.get(op)
        is_fitted = text is None or op in _PICKS or self.name == "vec_packed"
        return text if is_fitted else _fitted(str(text), dtype)


_ON_VECTORS = {
    **_OPERATORS,
    **_calls("vec", (*expr.FLOAT_FUNCTIONS, "abs"), _OF_TWO),
    **{name: f"vec_{function}({{0}})" for name, function in _INSTRUCTIONS.items()},
    "div": "{0} / {1}",
}
_ON_TRUTHS = {
    **{op: _OPERATORS[op] for op in ("and", "or", "xor")},
    **{"maximum": _OPERATORS["or"], "minimum": _OPERATORS["and"], "ne": _OPERATORS["xor"]},
}
_ON_MASKS = {
    **_ON_TRUTHS,
    **{"eq": "~({0} ^ {1})", "lt": "~{0} & {1}", "le": "~{0} | {1}"},
    "where": "({0} & {1}) | (~{0} & {2})",
}
_ON_INTS = {
    **_OPERATORS,
    **_calls("ints", ["abs"], ["div", "fmod"]),
    "shl": "(vec_int)((vec_bits){0} << (vec_bits)({1} & 31))",
    "shr": "{0} >> ({1} & 31)",
}
_ON_LONGS = _calls("longs", ["abs", "neg"], ["add", "sub", "mul", "and", "or", "xor", "shl", "shr"])
_ON_BYTES = _OPERATORS | _calls("packed", ())
_REGISTERS = {
    each.name: each
    for each in (
        Register("vec", "float", "vec_splat({})", "{}[{}]", _ON_VECTORS),
        Register("vec_int", "int32_t", "ints_splat({})", "{}[{}]", _ON_INTS),
        Register("vec_long", "int64_t", "longs_splat({})", "longs_lane({}, {})", _ON_LONGS),
        Register("vec_mask", "int32_t", "mask_splat({})", "mask_to_ints({})[{}]", _ON_MASKS),
    )
}
_PACKED = {
    dtype: Register("vec_packed", "uint8_t", "packed_splat({})", "{}[{}]", forms)
    for dtype, forms in (
        (torch.uint8, _ON_BYTES),
        (torch.int8, {op: form for op, form in _ON_BYTES.items() if op not in _ORDERING}),
        (torch.bool, _calls("packed", ()) | _ON_TRUTHS),
    )
}
_WITH_A_BOUND = {"maximum": "vec_at_least({0}, {1})", "minimum": "vec_at_most({0}, {1})"}
_WITH_A_DIVISOR = {"div": "{0} / {1}", "fmod": "{0} % {1}"}
_VECTOR_CASTS = {
    ("vec_mask", "vec"): "vec_where({0}, vec_splat(1), vec_splat(0))",
    ("vec_mask", "vec_int"): "mask_to_ints({0})",
    ("vec", "vec_mask"): "vec_ne({0}, vec_splat(0))",
    ("vec", "vec_int"): "floats_to_ints({0})",
    ("vec_int", "vec_mask"): "ints_ne({0}, ints_splat(0))",
    ("vec_int", "vec"): "ints_to_floats({0})",
    ("vec_mask", "vec_long"): "ints_to_longs(mask_to_ints({0}))",
    ("vec_int", "vec_long"): "ints_to_longs({0})",
    ("vec", "vec_long"): "floats_to_longs({0})",
    ("vec_long", "vec_mask"): "longs_ne({0}, longs_splat(0))",
    ("vec_long", "vec_int"): "longs_to_ints({0})",
    ("vec_long", "vec"): "longs_to_floats({0})",
}
_PICKS = ("where", "maximum", "minimum", *expr.COMPARISONS)  # they make no new number


def _is_narrow(dtype: torch.dtype) -> bool:
    return dtype.itemsize < 4 and dtype != torch.bool


def _fitted(text: str, dtype: torch.dtype) -> str:
    """A vector, rounded or wrapped to a dtype."""
    return f"vec_as_{FORMATS[dtype].name}({text})" if _is_narrow(dtype) else text


def _rounded(text: str, dtype: torch.dtype) -> str:
    """The same of a scalar. C itself wraps an integer."""
    return f"{_fitted(f'vec_splat({text})', dtype)}[0]" if dtype in HALVES else text


def register_for(dtype: torch.dtype, *, is_packed: bool) -> Register:
    return _PACKED[dtype] if is_packed else _REGISTERS[FORMATS[dtype].vector]


def on_scalars(op: str, dtype: torch.dtype) -> str:
    """A template for the operands. `dtype` is that of the last."""
    text = (_ON_FLOATS if dtype.is_floating_point else _ON_INTEGERS)[op]
    return text if op in _PICKS else _rounded(text, dtype)


def scalar_form(part: Expr) -> str:
    source, dtype = part.args[-1].dtype, part.dtype
    if part.op != "cast":
        return on_scalars(part.op, source)
    if dtype == torch.bool:
        return "{0} != 0"
    is_through_int = source.is_floating_point and not dtype.is_floating_point and _is_narrow(dtype)
    return _rounded(f"({FORMATS[dtype].scalar}){'(int32_t)' * is_through_int}{{0}}", dtype)


def vector_form(part: Expr, *, is_packed: bool) -> str | None:
    """None if it must be computed a lane at a time."""
    if part.op != "cast" and part.op not in expr.PRIMITIVES:
        return None
    last = part.args[-1]
    if is_packed and last.dtype not in _PACKED:
        return None
    source = register_for(last.dtype, is_packed=is_packed)
    if part.op == "cast" and is_packed:
        return "packed_ne({0}, packed_splat(0))" if part.dtype == torch.bool else "{0}"
    if part.op == "cast":
        cast = _VECTOR_CASTS.get((source.name, FORMATS[part.dtype].vector), "{0}")
        return _fitted(cast, part.dtype)
    if last.op == "const" and source.name == "vec" and part.op in _WITH_A_BOUND:
        if last.value == last.value:  # not NaN, so there is no need to look for one
            return _WITH_A_BOUND[part.op]
    if last.op == "const" and source.name == "vec_int" and part.op in _WITH_A_DIVISOR:
        if last.value > 0:
            return _WITH_A_DIVISOR[part.op]
    return source.form(part.op, last.dtype)
