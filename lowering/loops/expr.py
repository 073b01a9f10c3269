"""Scalar expressions. Equal ones are one object, so common subexpressions need no search.

    op        args             value
    const                      a number, or a size if the dtype is int64
    var                        (tag, extent); it runs from 0 to extent - 1
    linear    terms            (coefficients, constant), all of them sizes
    quot      index            a positive size that divides the index, which is not negative
    clamp     index            a positive size; the result is the nearest of 0 to size - 1
    read      indices          an array; only until the schedule is made
    load      offset           a buffer
    reduce    body, *vars      "add", "mul", "maximum" or "minimum"
    scan      body, var        the same, over the steps that the innermost loop has made so far
    cast      operand

Any other op is one of `PRIMITIVES`, whose operands have one dtype. No expression can fault: indices
from data are clamped, and an integer division by zero gives any number. `LoopBuilder.check`
raises the errors. The nearest of no positions is none, so whoever clamps an index must know that
the size is not 0, or call `LoopBuilder.expect_elements`.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch

from acc.ir.rounding import HALVES
from passes.shapes import sizes
from passes.shapes.sizes import Size

INDEX = torch.int64
COMPARISONS = ("eq", "ne", "lt", "le")
# maximum and minimum give NaN if either operand is. On integers, div and fmod round towards zero.
# A shift is by less than its type's bits, or gives any number. To the right, it keeps the sign.
ARITHMETIC = "add sub mul div fmod neg abs maximum minimum and or xor shl shr where".split()
FLOAT_FUNCTIONS = (
    "floor ceil round trunc sqrt exp expm1 log log2 log10 log1p erf sin cos tan asin acos atan "
    "sinh cosh tanh pow atan2"
).split()
PRIMITIVES = (*COMPARISONS, *ARITHMETIC, *FLOAT_FUNCTIONS)
_HUGE = 2**36  # no stride is as large, and a product with such a factor may wrap around
_FAR = 2**62  # likewise of an offset, and a sum with it


class Expr:
    __slots__ = ("__weakref__", "args", "digest", "dtype", "free", "op", "span", "value")

    op: str
    args: tuple[Expr, ...]
    dtype: torch.dtype
    value: Any
    free: frozenset[Expr]  # the variables that it depends on
    digest: int  # the same in every process, so that generated code is too
    span: tuple[Size, Size] | None  # what `bounds` found, once it has been asked

    @property
    def extent(self) -> Size:
        return self.value[1]

    def to(self, dtype: torch.dtype) -> Expr:
        if self.op == "const" and not isinstance(self.value, sympy.Expr) and dtype != self.dtype:
            if not self.dtype.is_floating_point:
                return const(self.value, dtype)
        if self.op == "cast" and self.dtype == torch.float32 and self.args[0].dtype in HALVES:
            return self.args[0].to(dtype)  # widening changed nothing
        return self if dtype == self.dtype else make("cast", (self,), dtype)

    def __add__(self, other: Any) -> Expr:
        if self.dtype == INDEX:
            return linear([(self, 1), (self._like(other), 1)])
        return apply("add", self, other)

    def __sub__(self, other: Any) -> Expr:
        if self.dtype == INDEX:
            return linear([(self, 1), (self._like(other), -1)])
        return apply("sub", self, other)

    def __mul__(self, other: Any) -> Expr:
        other = self._like(other)
        if self.dtype == INDEX and "const" in (self.op, other.op):
            return linear([(self, other.value) if other.op == "const" else (other, self.value)])
        return apply("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Any) -> Expr:
        return self._like(other) - self

    def __neg__(self) -> Expr:
        return self * -1 if self.dtype == INDEX else apply("neg", self)

    def __truediv__(self, other: Any) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Any) -> Expr:
        return apply("div", other, self)

    def __floordiv__(self, divisor: Size) -> Expr:
        return quotient(self, divisor)

    def __mod__(self, divisor: Size) -> Expr:
        # In this form, the parts of an index cancel when dense strides put them together again.
        return self - quotient(self, divisor) * divisor

    def __lt__(self, other: Any) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Any) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Any) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Any) -> Expr:
        return apply("le", other, self)

    def __and__(self, other: Any) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Any) -> Expr:
        return apply("or", self, other)

    def __invert__(self) -> Expr:
        return apply("xor", self, True if self.dtype == torch.bool else -1)

    def _like(self, other: Any) -> Expr:
        return other if isinstance(other, Expr) else const(other, self.dtype)

    def __repr__(self) -> str:
        parts = [*map(repr, self.args), *([] if self.value is None else [str(self.value)])]
        return f"{self.op}({', '.join(parts)})"


_made: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()
_tags = itertools.count()


def make(op: str, args: tuple[Expr, ...], dtype: torch.dtype, value: Any = None) -> Expr:
    # By its text, -0.0 is not 0.0, and NaN is NaN.
    key = (op, args, dtype, repr(value) if isinstance(value, float) else value)
    if (found := _made.get(key)) is not None:
        return found
    expr = Expr()
    expr.op, expr.args, expr.dtype, expr.value = op, args, dtype, value
    expr.free = frozenset().union(*(arg.free for arg in args))
    if op == "var":
        expr.free = frozenset([expr])
    elif op == "reduce":
        expr.free -= frozenset(args[1:])
    position = value[0][1] if op == "var" else value if type(value) is int else 0
    expr.digest = hash((zlib.crc32(op.encode()), position, *(arg.digest for arg in args)))
    return _made.setdefault(key, expr)


def const(value: Any, dtype: torch.dtype = INDEX) -> Expr:
    """A Python number or a size, converted as torch converts it."""
    if isinstance(value := sizes.simplest(value), sympy.Expr):
        return make("const", (), INDEX, _canonical(value)).to(dtype)
    if dtype in HALVES:
        value = torch.tensor(float(value), dtype=torch.float32, device="cpu").to(dtype).item()
    if dtype.is_floating_point or dtype == torch.bool:
        return make("const", (), dtype, bool(value) if dtype == torch.bool else float(value))
    return make("const", (), dtype, wrapped(int(value), dtype))


def wrapped(value: int, dtype: torch.dtype) -> int:
    if 0 <= value < 128:
        return value
    limits = torch.iinfo(dtype)
    return int((value - limits.min) % 2**limits.bits + limits.min)


def variables(extents: Iterable[Size], *, fresh: bool = False) -> tuple[Expr, ...]:
    """An index for each extent. Unless they are `fresh`, equal extents give the same ones."""
    family = next(_tags) if fresh else None
    return tuple(
        const(0) if extent == 1 else make("var", (), INDEX, ((family, position), extent))
        for position, extent in enumerate(extents)
    )


def apply(op: str, *operands: Any) -> Expr:
    """A primitive. Python numbers take the dtype of the other operands."""
    dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Expr))
    args = tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)
    if op in ("lt", "le") and dtype == INDEX and all(map(bounds, args)):
        gap, least = args[1] - args[0], int(op == "lt")
        if (span := bounds(gap)) and is_natural(span[0] - least):
            return const(True, torch.bool)
    if op in ("and", "where") and args[0].op == "const" and args[0].value is True:
        return args[1]
    return make(op, args, torch.bool if op in COMPARISONS else dtype)


where = functools.partial(apply, "where")


def reduce(op: str, extents: Sequence[Size], body: Callable[[tuple[Expr, ...]], Expr]) -> Expr:
    indices = variables(extents, fresh=True)
    return reduction(op, body(indices), [index for index in indices if index.op == "var"])


def reduction(op: str, body: Expr, over: Sequence[Expr]) -> Expr:
    if any(var.extent == 0 for var in over):
        return identity(op, body.dtype)
    return make("reduce", (body, *over), body.dtype, op) if over else body


def identity(op: str, dtype: torch.dtype) -> Expr:
    """What a reduction starts from."""
    if op in ("add", "mul") or dtype == torch.bool:
        return const(op in ("mul", "minimum"), dtype)
    if dtype.is_floating_point:
        return const(math.inf if op == "minimum" else -math.inf, dtype)
    return const(torch.iinfo(dtype).max if op == "minimum" else torch.iinfo(dtype).min, dtype)


def terms_of(index: Expr) -> tuple[dict[Expr, Size], Size]:
    """An index as ({term: coefficient}, constant)."""
    if index.op == "linear":
        return dict(zip(index.args, index.value[0], strict=True)), index.value[1]
    return ({}, index.value) if index.op == "const" else ({index: 1}, 0)


def linear(parts: Iterable[tuple[Expr, Size]], constant: Size = 0) -> Expr:
    """The sum of `index * factor` over the parts."""
    total: dict[Expr, Size] = {}
    for index, factor in parts:
        terms, offset = terms_of(index)
        if any(type(c := each * factor) is int and abs(c) > _HUGE for each in terms.values()):
            terms, offset, factor = {make("mul", (index, const(factor)), INDEX): 1}, 0, 1
        constant += offset * factor
        for term, coefficient in terms.items():
            total[term] = total.get(term, 0) + coefficient * factor
    total = {term: kept for term, value in total.items() if (kept := _canonical(value)) != 0}
    constant = const(constant).value
    if not total:
        return const(constant)
    if constant == 0 and list(total.values()) == [1]:
        return next(iter(total))
    args = tuple(sorted(total, key=lambda term: term.digest))
    return make("linear", args, INDEX, (tuple(total[term] for term in args), constant))


def quotient(index: Expr, divisor: Size) -> Expr:
    if divisor == 1:
        return index
    terms, constant = terms_of(index)
    whole = {term: q for term, c in terms.items() if (q := exactly(c, divisor)) is not None}
    carried = constant // divisor if sizes.is_static(constant, divisor) else 0
    rest = linear(
        [(t, c) for t, c in terms.items() if t not in whole], constant - carried * divisor
    )
    span = bounds(rest)
    if span is None or not is_natural(span[0]):
        return make("quot", (index,), INDEX, divisor)
    if is_natural(divisor - 1 - span[1]):
        return linear(whole.items(), carried)
    return linear([*whole.items(), (make("quot", (rest,), INDEX, divisor), 1)], carried)


def clamped(index: Expr, size: Size) -> Expr:
    if size == 1:
        return const(0)
    span = bounds(index)
    inside = span and is_natural(span[0]) and is_natural(size - 1 - span[1])
    return index if inside else make("clamp", (index,), INDEX, size)


def bounds(index: Expr) -> tuple[Size, Size] | None:
    """The least and the greatest value of an index, if they are known."""
    if not hasattr(index, "span"):  # an index shares its parts, and may have very many paths
        index.span = _span_of(index)
    return index.span


def _span_of(index: Expr) -> tuple[Size, Size] | None:
    low = high = terms_of(index)[1]
    if type(low) is int and abs(low) >= _FAR:
        return None
    for term, coefficient in terms_of(index)[0].items():
        if term.op in ("var", "clamp"):
            most = (term.extent if term.op == "var" else term.value) - 1
        elif term.op == "quot" and (inner := bounds(term.args[0])):
            count = exactly(inner[1] + 1, term.value)
            most = sizes.floor_div(inner[1], term.value) if count is None else count - 1
        else:
            return None
        if is_natural(coefficient):
            high += coefficient * most
        elif is_natural(-coefficient):
            low += coefficient * most
        else:
            return None
    return _canonical(low), _canonical(high)


@functools.lru_cache(4096)
def exactly(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if that is whole whatever the symbols are."""
    if sizes.is_static(size, divisor):
        return size // divisor if divisor and size % divisor == 0 else None
    if sizes.is_static(size):
        return 0 if size == 0 else None
    ratio = sympy.cancel(size / divisor)
    return _canonical(ratio) if sympy.denom(sympy.together(ratio)) == 1 else None


def _canonical(size: Size) -> Size:
    return size if type(size) is int else _expanded(size)


@functools.lru_cache(4096)
def _expanded(size: Size) -> Size:
    return sizes.simplest(sympy.expand(size))


@functools.lru_cache(4096)
def is_natural(size: Size) -> bool:
    """Whether a size is not negative, whatever the symbols are."""
    return bool(sizes.bounds(sizes.simplest(size), {})[0] >= 0)


def rebuilt(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    """`expr` with other operands, simplified again."""
    if args == expr.args:
        return expr
    if expr.op == "linear":
        return linear(zip(args, expr.value[0], strict=True), expr.value[1])
    if expr.op in ("quot", "clamp"):
        return (quotient if expr.op == "quot" else clamped)(args[0], expr.value)
    if expr.op == "cast":
        return args[0].to(expr.dtype)
    if expr.op in PRIMITIVES:
        return apply(expr.op, *args)
    return make(expr.op, args, expr.dtype, expr.value)


def rewriter(rule: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """The function that applies `rule` to every part of an expression, from the leaves up."""
    done: dict[Expr, Expr] = {}

    def rewrite(root: Expr) -> Expr:
        for expr in parts_of(root, skip=done):
            done[expr] = rule(rebuilt(expr, tuple(done[arg] for arg in expr.args)))
        return done[root]

    return rewrite


def substituted(exprs: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    return list(map(rewriter(lambda expr: replacements.get(expr, expr)), exprs))


def parts_of(
    *roots: Expr, skip: Mapping[Expr, Any] | frozenset[Expr] = frozenset()
) -> Iterator[Expr]:
    """Each distinct subexpression, after its operands."""
    seen: set[Expr] = set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        expr, is_ready = pending.pop()
        if is_ready:
            yield expr
        elif expr not in seen and expr not in skip:
            seen.add(expr)
            pending.append((expr, True))
            pending += [(arg, False) for arg in reversed(expr.args)]
