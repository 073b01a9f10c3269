"""The values of a loop nest in C, each computed once and as far out as it can be.

Where a loop steps by whole vectors, what depends on its variable is a vector. An index that steps
evenly is the exception: it is kept as its first lane's, which is all that a load needs.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lowering.backends.cpu.codegen import c_syntax, primitives
from lowering.backends.cpu.codegen.strides import step_of, usual_step
from lowering.backends.cpu.codegen.vectors import Along, Vectorizer, price_of
from lowering.backends.cpu.formats import FORMATS
from lowering.loops import expr
from lowering.loops.expr import Expr
from lowering.loops.nest import Loop
from lowering.loops.scopes import Scope
from passes.shapes import sizes

_LONG_SUM = 4096  # terms, past which a float32 sum loses too many digits
_MOST_UNROLLED = 4  # turns of a loop
_TOGETHER = 4  # vectors of a reduction that are joined first, so that its total waits less
_MOST_PRICE = 12  # of a term that is so repeated. A dearer one hides the wait by itself


@dataclass(eq=False)
class Block(Scope):
    along: Along | None = None
    count: str | None = None  # of the lanes in use, if that may not be all

    def is_vector(self, part: Expr) -> bool:
        return self.along is not None and self.along.var in part.free

    def is_ramp(self, part: Expr) -> bool:
        """Whether it is an index that steps evenly along the lanes."""
        is_index = self.is_vector(part) and part.op in ("var", "linear")
        return is_index and self.along is not None and step_of(part, self.along.var) is not None

    def register(self, dtype: torch.dtype) -> primitives.Register:
        assert self.along is not None
        return self.along.register(dtype)

    def lane(self, number: str = "lane") -> Block:
        """A scope in which values are scalars: those of one lane."""
        assert self.along is not None
        var, scope = self.along.var, self
        while var not in scope.names:
            assert isinstance(scope.parent, Block)
            scope = scope.parent
        return Block(self, [var], names={var: f"({scope.names[var]} + {number})"})

    def loaded(self, dtype: torch.dtype, address: str) -> str:
        text = self._moved("load", dtype, address)
        is_raw = dtype == torch.bool and self.along is not None and self.along.is_packed
        return f"packed_ne({text}, packed_splat(0))" if is_raw else text

    def stored(self, dtype: torch.dtype, address: str, value: str) -> str:
        return f"{self._moved('store', dtype, f'{address}, {value}')};"

    def _moved(self, verb: str, dtype: torch.dtype, arguments: str) -> str:
        kind = "packed" if self.along and self.along.is_packed else FORMATS[dtype].name
        if self.count:
            return f"vec_{verb}_{kind}_some({arguments}, {self.count})"
        return f"vec_{verb}_{kind}({arguments})"


class Values:
    def __init__(self, loop: Loop, size: c_syntax.Sizes, vectorizer: Vectorizer) -> None:
        self._size, self._vectorizer, self._numbers = size, vectorizer, itertools.count()
        parts = list(expr.parts_of(loop.target, loop.value))
        self._scans = {part: f"scan{n}" for n, part in enumerate(parts) if part.op == "scan"}
        buffers = dict.fromkeys(part.value for part in parts if part.op == "load")
        self.pointers = {buffer: f"p{n}" for n, buffer in enumerate(buffers)}

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def open(
        self,
        outer: Block,
        var: Expr,
        along: Along | None = None,
        span: tuple[str, str] | None = None,
        *,
        is_ragged: bool = False,
        together: int = 1,
    ) -> Block:
        """A loop. Unless it `is_ragged`, a span ends with a whole vector or with the variable."""
        for scan in (scan for scan in self._scans if scan.args[1] is var):
            outer.lines.append(self._total(scan, outer, self._scans[scan], is_wide=True))
        i, (begin, end) = self.fresh("i"), span or ("0", self._size(var.extent))
        step = f" += {along.step}{f' * {together}' * (together > 1)}" if along else "++"
        head = f"for (int64_t {i} = {begin}; {i} < {end}; {i}{step})"
        is_fixed = sizes.is_static(var.extent) and not span
        if is_fixed and var.extent <= _MOST_UNROLLED:
            head = f"UNROLL {head}"
        if along is None:
            return Block(outer, [var], head, names={var: i}, along=outer.along, count=outer.count)
        scope = Block(outer, [var], head, names={var: i}, along=along)
        if together == 1 and (is_ragged or expr.exactly(var.extent, along.width) is None):
            scope.count = f"{i}_lanes"
            scope.lines.append(f"const int64_t {i}_lanes = acc_min({end} - {i}, {along.step});")
        return scope

    def scalar(self, root: Expr, scope: Block) -> str:
        return self._name(root, scope)

    def vector(self, part: Expr, scope: Block) -> str:
        name = self._name(part, scope)
        if scope.is_ramp(part):
            assert scope.along is not None
            return f"longs_ramp({name}, {self._size(step_of(part, scope.along.var))})"
        return name if scope.is_vector(part) else scope.register(part.dtype).splat.format(name)

    def cell(self, load: Expr, scope: Block) -> str:
        return f"{self.pointers[load.value]}[{self._name(load.args[0], scope)}]"

    def declare(self, part: Expr, home: Block, text: str) -> str:
        is_vector = home.is_vector(part) and not home.is_ramp(part)
        kind = home.register(part.dtype).name if is_vector else FORMATS[part.dtype].scalar
        home.lines.append(f"const {kind} {(name := self.fresh('v'))} = {text};")
        return name

    def _name(self, root: Expr, scope: Block) -> str:
        return scope.name_of(root, self._operands, self._define)

    def _operands(self, part: Expr, home: Block) -> Sequence[Expr]:
        if home.along and home.is_vector(part):
            if part.op == "load" or not home.along.has_form(part):
                return ()
        return () if part.op == "reduce" else part.args

    def _define(self, part: Expr, home: Block) -> str:
        if part.op == "const":
            if part.dtype != expr.INDEX:
                return c_syntax.number(part.value)
            # C would compute with two small literals in 32 bits.
            return "(int64_t)" * sizes.is_static(part.value) + self._size(part.value)
        if part.op == "reduce":
            return self.declare(part, home, self._reduction(part, home))
        if part.op == "scan":
            home.lines.append(self._update(part, home, self._scans[part], is_wide=True))
            return self.declare(part, home, self._result(part, home, self._scans[part], True))
        if home.is_vector(part) and not home.is_ramp(part):
            return self.declare(part, home, self._vector_text(part, home))
        return self.declare(part, home, self._scalar_text(part, home))

    def _scalar_text(self, part: Expr, home: Block) -> str:
        if part.op == "load":
            return FORMATS[part.dtype].loaded(self.cell(part, home))
        args = [self._name(arg, home) for arg in part.args]
        if part.op == "linear":
            factors, constant = part.value
            terms = [
                a if f == 1 else f"{a} * {self._size(f)}"
                for a, f in zip(args, factors, strict=True)
            ]
            return " + ".join(terms if constant == 0 else [*terms, self._size(constant)])
        if part.op == "quot" and sizes.is_static(part.value):
            return f"(uint64_t){args[0]} / {part.value}"
        if part.op in ("quot", "clamp"):
            return f"acc_{part.op.replace('quot', 'div')}({args[0]}, {self._size(part.value)})"
        return primitives.scalar_form(part).format(*args)

    def _vector_text(self, part: Expr, home: Block) -> str:
        assert home.along is not None
        if not home.along.has_form(part):
            return self._by_lane(part, home)
        if part.op == "load":
            return self._load(part, home)
        if part.op == "clamp":
            return f"longs_clamp({self.vector(part.args[0], home)}, {self._size(part.value)})"
        if part.op != "linear":
            return str(home.along.form(part)).format(*(self.vector(a, home) for a in part.args))
        terms = expr.terms_of(part)[0]
        uneven = {t: f for t, f in terms.items() if home.is_vector(t) and t is not home.along.var}
        text = self.vector(part - expr.linear(uneven.items()), home)
        for term, factor in uneven.items():
            name, times = self._name(term, home), f"longs_splat({self._size(factor)})"
            text = f"longs_add({text}, {name if factor == 1 else f'longs_mul({name}, {times})'})"
        return text

    def _load(self, load: Expr, home: Block) -> str:
        assert home.along is not None
        (offset,), var = load.args, home.along.var
        step, count = usual_step(load, var), home.count or "LANES"
        tests = [f"{count} == LANES"] if home.count and step != 1 else []
        if step_of(offset, var) == step:
            first = self._name(offset, home)
        else:
            first, last = (self._in_lane(offset, home, lane) for lane in ("0", f"{count} - 1"))
            tests.append(f"{last} - {first} == ({count} - 1) * {step}")
        address = f"{self.pointers[load.value]} + {first}"
        text = (
            home.loaded(load.dtype, address) if step == 1 else f"vec_load_every({address}, {step})"
        )
        return f"{' && '.join(tests)} ? {text} : {self._by_lane(load, home)}" if tests else text

    def _in_lane(self, part: Expr, home: Block, number: str) -> str:
        scope = home.lane(number)
        scope.lines = home.lines
        return self._name(part, scope)

    def _by_lane(self, part: Expr, home: Block) -> str:
        scope, register = home.lane(), home.register(part.dtype)
        for dear in _dear_parts(part, home):
            lane = home.register(dear.dtype).lane
            scope.names[dear] = lane.format(self._name(dear, home), "lane")
        scope.lines.append(f"items[lane] = {self._name(part, scope)};")
        body = c_syntax.block("", scope.lines)
        return f"FROM_LANES({register.name}, {register.item}, {home.count or 'LANES'},{body})"

    def _total(self, part: Expr, scope: Block, name: str, *, is_wide: bool) -> str:
        """The declaration of a running total. `scope` is one in which its terms are joined."""
        start = c_syntax.number(expr.identity(part.value, part.dtype).value)
        if not self._joins_vectors(part, scope):
            format = FORMATS[part.dtype]
            return f"{format.total if is_wide else format.scalar} {name} = {start};"
        if is_wide and part.dtype.is_floating_point:
            return f"vec_wide {name} = {{0}};"
        register = scope.register(part.dtype)
        return f"{register.name} {name} = {register.splat.format(start)};"

    def _joins_vectors(self, part: Expr, scope: Block) -> bool:
        is_across = scope.along is not None and scope.along.var in part.args[1:]
        return is_across or scope.is_vector(part)

    def _update(
        self, part: Expr, scope: Block, total: str, *, is_wide: bool, body: Expr | None = None
    ) -> str:
        op, dtype, body = part.value, part.dtype, body or part.args[0]
        if not self._joins_vectors(part, scope):
            join = primitives.on_scalars(op, dtype)
            return f"{total} = {join.format(total, self._name(body, scope))};"
        term, register = self.vector(body, scope), scope.register(dtype)
        if scope.along and scope.count and not scope.is_vector(part):
            used = f"{'packed' if scope.along.is_packed else 'mask'}_first({scope.count})"
            unused = self.vector(expr.identity(op, dtype), scope)
            term = f"({register.forms['where'].format(used, term, unused)})"
        if is_wide and dtype.is_floating_point:
            return f"{total} = wide_add({total}, {term});"
        return f"{total} = {str(register.form(op, dtype)).format(total, term)};"

    def _result(self, part: Expr, scope: Block, total: str, is_wide: bool) -> str:
        is_rounded = is_wide and part.dtype.is_floating_point and self._joins_vectors(part, scope)
        return f"wide_rounded({total})" if is_rounded else total

    def _reduction(self, part: Expr, home: Block) -> str:
        """Write its loops, and return its result."""
        *over, inner = part.args[1:]
        across = None if home.is_vector(part) else self._vectorizer.for_reduction(part)
        count, total = sizes.product(var.extent for var in part.args[1:]), self.fresh("total")
        is_sum = part.dtype == torch.float32 and part.value == "add"
        is_wide = is_sum and not (sizes.is_static(count) and count <= _LONG_SUM)

        outer = functools.reduce(self.open, over, home)
        loops, span = [], None
        if across and _is_joined_in_groups(part, across):
            whole = sizes.floor_div(inner.extent, width := _TOGETHER * across.width) * width
            scope = self.open(outer, inner, across, ("0", self._size(whole)), together=_TOGETHER)
            loops.append((scope, _grouped(part, across)))
            span = self._size(whole), self._size(inner.extent)
        if span is None or span[0] != span[1]:
            loops.append((self.open(outer, inner, across, span), part.args[0]))
        for scope, body in loops:
            scope.lines.append(self._update(part, scope, total, is_wide=is_wide, body=body))
            is_unrolled = sizes.is_static(count) and count <= _MOST_UNROLLED
            if part.dtype.is_floating_point and not (
                self._joins_vectors(part, scope) or is_unrolled
            ):
                scope.lines.append(f"KEEP_SCALAR({total});")
        home.lines.append(self._total(part, scope, total, is_wide=is_wide))
        for each, _ in loops:
            each.close_to(outer, c_syntax.block)
        outer.close_to(home, c_syntax.block)
        result = self._result(part, scope, total, is_wide)
        return self._folded(part, home, result, across) if across else result

    def _folded(self, part: Expr, home: Block, vector: str, across: Along) -> str:
        if part.dtype == torch.float32:
            return f"vec_fold(vec_{part.value}, {vector})"
        total, lane = self.fresh("total"), across.register(part.dtype).lane.format(vector, "lane")
        joined = primitives.on_scalars(part.value, part.dtype).format(total, lane)
        home.lines.append(self._total(part, Block(), total, is_wide=False))
        home.lines.append(f"for (int lane = 0; lane < {across.step}; lane++) {total} = {joined};")
        return total


def _dear_parts(root: Expr, home: Block) -> Iterator[Expr]:
    """What a lane should take from a vector, and not compute again."""
    pending, seen = list(root.args), set()
    while pending:
        if (part := pending.pop()) not in seen and home.is_vector(part):
            seen.add(part)
            if (
                part.op == "reduce"
                or (part.op != "load" and part.dtype.is_floating_point)
                or (part.op == "cast" and part.args[0].dtype.is_floating_point)
            ):
                yield part
            else:
                pending += part.args


def _is_joined_in_groups(reduction: Expr, across: Along) -> bool:
    extent = across.var.extent
    if sizes.is_static(extent) and extent < 2 * _TOGETHER * across.width:
        return False
    terms = [part for part in expr.parts_of(reduction.args[0]) if across.var in part.free]
    is_plain = all(across.has_form(part) and part.op != "reduce" for part in terms)
    return (
        is_plain and reduction.dtype.is_floating_point and sum(map(price_of, terms)) <= _MOST_PRICE
    )


def _grouped(reduction: Expr, across: Along) -> Expr:
    """The terms of several vectors in turn, joined in pairs."""
    shifts = ({across.var: across.var + n * across.width} for n in range(_TOGETHER))
    terms = [expr.substituted(reduction.args[:1], shift)[0] for shift in shifts]
    while len(terms) > 1:
        terms = [*terms[2:], expr.apply(reduction.value, *terms[:2])]
    return terms[0]
