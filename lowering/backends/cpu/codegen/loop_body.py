"""A loop nest of the schedule, as the body of a C function.

One loop may step by whole vectors. What depends on its variable is then a vector, built a lane at
a time where it has no vector form.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lowering.backends.cpu.codegen import c_syntax, primitives
from lowering.backends.cpu.formats import FORMATS
from lowering.loops import expr
from lowering.loops.arrays import Buffer
from lowering.loops.expr import Expr
from lowering.loops.layout import Sample
from lowering.loops.nest import Loop
from lowering.loops.scopes import Scope
from passes.shapes import sizes

_ENOUGH_TO_SHARE = 16  # steps of a loop, for threads to get nearly equal parts
_LONG_SUM = 4096  # terms, past which a float32 sum loses too many digits
_LEAST_LANES = 4  # with fewer, scalars are faster


@dataclass(frozen=True)
class _Lanes:
    var: Expr
    count: str | None  # how many are in use, if that may not be all


@dataclass(eq=False)
class _Scope(Scope):
    lanes: _Lanes | None = None

    def is_vector(self, part: Expr) -> bool:
        return self.lanes is not None and self.lanes.var in part.free


def _is_adjacent(load: Expr, var: Expr) -> bool:
    """Whether each step of `var` loads the next element, of a type that has vectors."""
    terms = expr.terms_of(load.args[0])[0]
    along = {term: factor for term, factor in terms.items() if var in term.free}
    return FORMATS[load.dtype].vector is not None and along == {var: 1}


def _has_vector_form(part: Expr, var: Expr) -> bool:
    if part.op == "load":
        return _is_adjacent(part, var)
    if part.op == "reduce":
        return part.dtype == torch.float32 and _suits_vectors(part.args[0], var)
    return primitives.vector_form(part) is not None


def _suits_vectors(value: Expr, var: Expr) -> bool:
    """Whether a reduction's body has more to gain from vectors along `var` than to lose."""
    loads = [p for p in expr.parts_of(value) if p.op == "load" and var in p.free]
    return 2 * sum(_is_adjacent(load, var) for load in loads) >= len(loads)


class Nest:
    """`lines` is the body. It reads `sizes`, and `buffers` in the order that they are listed here.

    An epilogue runs over `rows` and `columns`. Any other loop is shared among `team`.
    """

    def __init__(
        self, loop: Loop, size: c_syntax.Sizes, sample: Sample, lanes: int, *, is_epilogue: bool
    ) -> None:
        self._size, self._sample, self._width = size, sample, lanes
        self._numbers = itertools.count()
        parts = list(expr.parts_of(loop.target, loop.value))
        self._scans = {part: f"scan{n}" for n, part in enumerate(parts) if part.op == "scan"}
        self.buffers: list[Buffer] = list(dict.fromkeys(p.value for p in parts if p.op == "load"))
        self._pointers = {buffer: f"p{n}" for n, buffer in enumerate(self.buffers)}

        top = _Scope()
        top.lines = [
            f"{FORMATS[buffer.dtype].stored} *const p{n} = buffers[{n}];"
            for n, buffer in enumerate(self.buffers)
        ]
        vector = self._vector_variable(loop)
        if is_epilogue:
            ranges = dict(zip(loop.variables, ("rows", "columns"), strict=True))
        elif (shared := self._shared_variable(loop, parts, vector)) is None:
            top.lines.append("if (team->index) return;")
            ranges = {}
        else:
            unit = "LANES" if shared is vector else "1"
            top.lines.append(
                f"const acc_range mine = acc_share_in(team, {size(shared.extent)}, {unit});"
            )
            ranges = {shared: "mine"}
        if is_epilogue:  # a block may be empty along a dim that has no loop
            top.lines.append("if (rows.begin >= rows.end || columns.begin >= columns.end) return;")
        over = [var for var in loop.variables if var.op == "var"]
        # What is hoisted out of an empty loop may read an empty tensor.
        dynamic = dict.fromkeys(var.extent for var in over if not sizes.is_static(var.extent))
        if dynamic and not is_epilogue:
            top.lines.append(f"if ({' || '.join(f'{size(n)} <= 0' for n in dynamic)}) return;")
        scope = top
        for var in over:
            scope = self._open(scope, var, var is vector, ranges.get(var), is_epilogue)
        self._store(loop, scope)
        scope.close_to(top, c_syntax.block)
        self.lines = top.lines

    def _vector_variable(self, loop: Loop) -> Expr | None:
        if loop.may_collide or self._scans:
            return None
        for var in (var for var in loop.variables if var.op == "var"):
            if self._is_long(var) and _is_adjacent(loop.target, var):
                reductions = [p for p in expr.parts_of(loop.value) if p.op == "reduce"]
                needed = [part for part in (loop.value, *reductions) if var in part.free]
                return var if all(_has_vector_form(part, var) for part in needed) else None
        return None

    def _is_long(self, var: Expr) -> bool:
        return not sizes.is_static(var.extent) or var.extent >= _LEAST_LANES

    def _shared_variable(self, loop: Loop, parts: list[Expr], vector: Expr | None) -> Expr | None:
        if loop.may_collide:
            return None
        scanned = {scan.args[1] for scan in self._scans}
        steps = {
            var: self._sample(var.extent) // (self._width if var is vector else 1)
            for var in loop.variables
            if var not in scanned and all(var in p.free for p in parts if p.op == "reduce")
        }
        return max(steps, key=lambda var: min(steps[var], _ENOUGH_TO_SHARE), default=None)

    def _open(
        self,
        outer: _Scope,
        var: Expr,
        is_vector: bool,
        span: str | None = None,
        is_block: bool = False,
    ) -> _Scope:
        for scan, name in self._scans.items():
            if scan.args[1] is var:
                outer.lines.append(f"{FORMATS[scan.dtype].total} {name} = {self._identity(scan)};")
        i = f"i{next(self._numbers)}"
        begin, end = (f"{span}.begin", f"{span}.end") if span else ("0", self._size(var.extent))
        head = f"for (int64_t {i} = {begin}; {i} < {end}; {i}{' += LANES' if is_vector else '++'})"
        if sizes.is_static(var.extent) and var.extent < _LEAST_LANES and not span:
            head = f"UNROLL {head}"
        scope = _Scope(outer, [var], head, names={var: i}, lanes=outer.lanes)
        if is_vector:
            # The groups of a convolution may end a block anywhere.
            is_whole = not is_block and expr.exactly(var.extent, self._width) is not None
            scope.lanes = _Lanes(var, None if is_whole else f"{i}_lanes")
            if not is_whole:
                scope.lines.append(f"const int64_t {i}_lanes = acc_min({end} - {i}, LANES);")
        return scope

    def _store(self, loop: Loop, scope: _Scope) -> None:
        pointer, offset = self._pointers[loop.target.value], self._value(loop.target.args[0], scope)
        format, source = FORMATS[loop.value.dtype], loop.value
        if source.op == "cast" and source.dtype in expr.HALVES and not loop.combine:
            source = source.args[0].to(torch.float32)  # the store rounds it
        if scope.lanes is not None:
            arguments = f"{pointer} + {offset}", self._vector(source, scope)
            scope.lines.append(f"{format.moved('store', *arguments, count=scope.lanes.count)};")
            return
        cell, value = f"{pointer}[{offset}]", self._value(source, scope)
        if loop.combine:
            join = primitives.on_scalars(loop.combine, source.dtype)
            value = join.format(f"({format.loaded(cell)})", value)
            value = f"({value}) != 0" if source.dtype == torch.bool else value
        scope.lines.append(f"{cell} = {format.to_store(value)};")

    def _vector(self, part: Expr, scope: _Scope) -> str:
        name = self._value(part, scope)
        return name if scope.is_vector(part) else primitives.splat(name, part.dtype)

    def _value(self, root: Expr, scope: _Scope) -> str:
        """The name of a scalar or a vector. For an index along the lanes, it is the first one's."""
        return scope.name_of(root, self._operands, self._define)

    def _is_by_lane(self, part: Expr, home: _Scope) -> bool:
        if home.lanes is None or not home.is_vector(part) or part.op == "linear":
            return False
        return not _has_vector_form(part, home.lanes.var)

    def _operands(self, part: Expr, home: _Scope) -> Sequence[Expr]:
        return () if part.op == "reduce" or self._is_by_lane(part, home) else part.args

    def _define(self, part: Expr, home: _Scope) -> str:
        if part.op == "const":
            if part.dtype != expr.INDEX:
                return c_syntax.number(part.value)
            # C would compute with two small literals in 32 bits.
            return "(int64_t)" * sizes.is_static(part.value) + self._size(part.value)
        name = f"v{next(self._numbers)}"
        if self._is_by_lane(part, home):
            return self._by_lane(part, home, name)
        is_vector = home.is_vector(part) and part.op != "linear"
        if part.op == "reduce":
            text = self._reduction(part, home, name)
        elif is_vector:
            text = self._vector_text(part, home)
        else:
            text = self._scalar_text(part, [self._value(arg, home) for arg in part.args])
        kind = FORMATS[part.dtype].vector if is_vector else FORMATS[part.dtype].scalar
        home.lines.append(f"const {kind} {name} = {text};")
        return name

    def _vector_text(self, part: Expr, home: _Scope) -> str:
        assert home.lanes is not None
        if part.op == "load":
            at = f"{self._pointers[part.value]} + {self._value(part.args[0], home)}"
            return FORMATS[part.dtype].moved("load", at, count=home.lanes.count)
        return str(primitives.vector_form(part)).format(*(self._vector(a, home) for a in part.args))

    def _scalar_text(self, part: Expr, args: list[str]) -> str:
        if part.op == "load":
            return FORMATS[part.dtype].loaded(f"{self._pointers[part.value]}[{args[0]}]")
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
        if part.op == "scan":
            total = self._scans[part]
            step = primitives.on_scalars(part.value, part.dtype).format(total, args[0])
            return f"({total} = {step})"
        return primitives.scalar_form(part).format(*args)

    def _by_lane(self, part: Expr, home: _Scope, name: str) -> str:
        assert home.lanes is not None
        var, lane = home.lanes.var, f"{name}_lane"
        head = f"for (int {lane} = 0; {lane} < {home.lanes.count or 'LANES'}; {lane}++)"
        scope = _Scope(home, [var], head, names={var: f"({self._value(var, home)} + {lane})"})
        scope.lines.append(f"{name}[{lane}] = {self._value(part, scope)};")
        home.lines.append(f"{'vec' if part.dtype.is_floating_point else 'vec_int'} {name} = {{0}};")
        scope.close_to(home, c_syntax.block)
        if part.dtype != torch.bool:
            return name
        home.lines.append(f"const vec_mask {name}_mask = ints_ne({name}, ints_splat(0));")
        return f"{name}_mask"

    def _identity(self, part: Expr) -> str:
        return c_syntax.number(expr.identity(part.value, part.dtype).value)

    def _reduction(self, part: Expr, home: _Scope, name: str) -> str:
        """Write its loops, and return its result."""
        (body, *over), op, total = part.args, part.value, f"{name}_total"
        is_float, inner = part.dtype == torch.float32, over[-1]
        across = is_float and not home.is_vector(part) and self._is_long(inner)
        across = across and _suits_vectors(body, inner) and _has_vector_form(body, inner)
        count = sizes.product(var.extent for var in over)
        is_long = is_float and op == "add" and not (sizes.is_static(count) and count <= _LONG_SUM)

        scope = home
        for var in over:
            scope = self._open(scope, var, across and var is inner)
        start = self._identity(part)
        if not (across or home.is_vector(part)):
            joined = primitives.on_scalars(op, part.dtype).format(total, self._value(body, scope))
            kind = FORMATS[part.dtype].total if is_long else FORMATS[part.dtype].scalar
            declaration = f"{kind} {total} = {start};"
            update, result = f"{total} = {joined};", total
            if is_float and any(map(self._is_long, over)):  # the others are unrolled
                update += f" KEEP_SCALAR({total});"
        else:
            term = self._vector(body, scope)
            if across and scope.lanes and scope.lanes.count:
                term = f"vec_where(mask_first({scope.lanes.count}), {term}, vec_splat({start}))"
            if is_long:
                declaration, update = f"vec_wide {total} = {{0}};", f"wide_add(&{total}, {term});"
            else:
                declaration = f"vec {total} = vec_splat({start});"
                update = f"{total} = vec_{op}({total}, {term});"
            result = f"wide_rounded(&{total})" if is_long else total
            result = f"vec_fold(vec_{op}, {result})" if across else result
        scope.lines.append(update)
        home.lines.append(declaration)
        scope.close_to(home, c_syntax.block)
        return result
