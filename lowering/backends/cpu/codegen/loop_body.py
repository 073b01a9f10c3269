"""A loop nest as the body of a C function: its loops, its threads and its store."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from acc.ir.rounding import HALVES
from lowering.backends.cpu.codegen import c_syntax, primitives, sharing
from lowering.backends.cpu.codegen.sharing import Level
from lowering.backends.cpu.codegen.strides import is_adjacent
from lowering.backends.cpu.codegen.values import Block, Values
from lowering.backends.cpu.codegen.vectors import Along, Tiling, Vectorizer
from lowering.backends.cpu.formats import FORMATS
from lowering.loops import expr
from lowering.loops.layout import Sample
from lowering.loops.nest import Loop
from passes.shapes import sizes

_TILE_HEIGHT, _TILE_WIDTH = 32, 64  # as in strided.h

Span = tuple[str, str]  # the first value of a variable, and the one after its last


class Nest:
    """`lines` is the body. It reads `sizes`, and `buffers` in the order that they are listed here.

    An epilogue runs over `rows` and `columns`. Any other loop is shared among `team`.
    """

    def __init__(
        self, loop: Loop, size: c_syntax.Sizes, typical: Sample, lanes: int, *, is_epilogue: bool
    ) -> None:
        self._loop, self._size, self._typical = loop, size, typical
        vectorizer = Vectorizer(typical, lanes)
        self._along, tiling = vectorizer.for_loop(loop, may_tile=not is_epilogue)
        self._values = Values(loop, size, vectorizer)
        self.buffers = list(self._values.pointers)

        top = Block()
        top.lines = [
            f"{FORMATS[buffer.dtype].stored} *const {pointer} = buffers[{n}];"
            for n, (buffer, pointer) in enumerate(self._values.pointers.items())
        ]
        scope = self._over_block(top) if is_epilogue else self._over_share(top, tiling)
        self._store(scope)
        scope.close_to(top, c_syntax.block)
        self.lines = top.lines

    def _along_if(self, var: expr.Expr) -> Along | None:
        return self._along if self._along and self._along.var is var else None

    def _over_block(self, scope: Block) -> Block:
        # A block may be empty along a dim that has no loop, and a group may end it anywhere.
        scope.lines.append("if (rows.begin >= rows.end || columns.begin >= columns.end) return;")
        for var, name in zip(self._loop.variables, ("rows", "columns"), strict=True):
            if var.op == "var":
                span = f"{name}.begin", f"{name}.end"
                scope = self._values.open(scope, var, self._along_if(var), span, is_ragged=True)
        return scope

    def _over_share(self, scope: Block, tiling: Tiling | None) -> Block:
        loop, levels = self._loop, self._levels(tiling)
        # What is hoisted out of an empty loop may read an empty tensor.
        dynamic = dict.fromkeys(v.extent for v in loop.variables if not sizes.is_static(v.extent))
        if dynamic:
            scope.lines.append(
                f"if ({' || '.join(f'{self._size(n)} <= 0' for n in dynamic)}) return;"
            )
        owned = sharing.owned_rows(loop, self._typical)
        shared = [] if owned else sharing.shared_levels(loop, levels, self._typical)
        if shared:
            scope.lines.append(f"const acc_range mine0 = acc_share(team, {self._turns(shared)});")
        elif not owned:
            scope.lines.append("if (team->index) return;")

        tiles: dict[expr.Expr, Span] = {}
        for depth, level in enumerate(levels, 1):
            number = shared.index(level) if level in shared else None
            span = None if number is None else self._my_span(scope, shared, number)
            if tiling and depth > len(levels) - 2:
                scope, tiles[level.var] = self._open_tile(scope, level, span)
                start = tiles[level.var][0]
            else:
                scope = self._values.open(scope, level.var, self._along_if(level.var), span)
                start = scope.names[level.var]
            if number is not None and (later := shared[number + 1 :]):
                turn = start if level.unit == 1 else f"{start} / {level.step}"
                inner = f"acc_in_turn(mine{number}, {self._turns(later)}, {turn})"
                scope.lines.append(f"const acc_range mine{number + 1} = {inner};")
            if depth == owned:
                first = dict.fromkeys(loop.variables[depth:], expr.const(0))
                row = self._values.scalar(expr.substituted(loop.target.args, first)[0], scope)
                scope.lines.append(f"if (!acc_owns(team, {row})) continue;")
        return self._within_tile(scope, tiling, tiles) if tiling else scope

    def _levels(self, tiling: Tiling | None) -> list[Level]:
        along = self._along
        if not (tiling and along):
            return [
                Level(var, along.width, along.step) if along and along.var is var else Level(var)
                for var in self._loop.variables
            ]
        return [
            *(Level(var) for var in self._loop.variables if var not in (tiling.rows, along.var)),
            Level(tiling.rows, _TILE_HEIGHT, "TILE_HEIGHT"),
            Level(along.var, _TILE_WIDTH, "TILE_WIDTH"),
        ]

    def _turns(self, levels: Sequence[Level]) -> str:
        return self._size(sizes.product(level.turns for level in levels))

    def _my_span(self, scope: Block, shared: Sequence[Level], number: int) -> Span:
        level, turns = shared[number], f"mine{number}"
        if later := shared[number + 1 :]:
            turns = f"turns{number}"
            scope.lines.append(
                f"const acc_range {turns} = acc_turns(mine{number}, {self._turns(later)});"
            )
        if level.unit == 1:
            return f"{turns}.begin", f"{turns}.end"
        end = f"acc_min({turns}.end * {level.step}, {self._size(level.var.extent)})"
        return f"{turns}.begin * {level.step}", end

    def _open_tile(self, outer: Block, level: Level, span: Span | None) -> tuple[Block, Span]:
        (begin, end), i = span or ("0", self._size(level.var.extent)), self._values.fresh("t")
        scope = Block(outer, (), f"for (int64_t {i} = {begin}; {i} < {end}; {i} += {level.step})")
        scope.lines.append(f"const int64_t {i}_end = acc_min({i} + {level.step}, {end});")
        return scope, (i, f"{i}_end")

    def _within_tile(self, scope: Block, tiling: Tiling, tiles: dict[expr.Expr, Span]) -> Block:
        (rows, (top, bottom)), (columns, (left, right)) = tiles.items()
        outer = self._values.open(scope, rows, None, tiles[rows])
        inner = self._values.open(outer, columns, self._along, tiles[columns])
        corner = Block(scope, [rows, columns], lines=scope.lines, names={rows: top, columns: left})
        for load in tiling.loads:
            tile, (offset,) = self._values.fresh("tile"), load.args
            first = f"{self._values.pointers[load.value]} + {self._values.scalar(offset, corner)}"
            stride = self._size(expr.terms_of(offset)[0][columns])
            scope.lines += [
                f"_Alignas(64) {FORMATS[load.dtype].stored} {tile}[TILE_HEIGHT][TILE_WIDTH];",
                f"acc_turn_tile({tile}, {first}, {stride}, {bottom} - {top}, {right} - {left}, "
                f"sizeof **{tile});",
            ]
            cell = f"&{tile}[{outer.names[rows]} - {top}][{inner.names[columns]} - {left}]"
            inner.names[load] = self._values.declare(load, inner, inner.loaded(load.dtype, cell))
        return inner

    def _store(self, scope: Block) -> None:
        loop, values = self._loop, self._values
        target, source, format = loop.target, loop.value, FORMATS[loop.value.dtype]
        if source.op == "cast" and source.dtype in HALVES and not loop.combine:
            source = source.args[0].to(torch.float32)  # the store rounds it
        if scope.along is None:
            cell, value = values.cell(target, scope), values.scalar(source, scope)
            if loop.combine:
                join = primitives.on_scalars(loop.combine, source.dtype)
                value = join.format(f"({format.loaded(cell)})", value)
                value = f"({value}) != 0" if source.dtype == torch.bool else value
            scope.lines.append(f"{cell} = {format.to_store(value)};")
        elif is_adjacent(target, scope.along.var):
            source = expr.apply(loop.combine, target, source) if loop.combine else source
            value = values.vector(source, scope)
            scope.lines.append(scope.stored(target.dtype, f"&{values.cell(target, scope)}", value))
        else:
            value, lanes = values.vector(source, scope), values.fresh("lanes")
            scope.lines.append(f"{format.stored} {lanes}[LANES];")
            scope.lines.append(f"vec_store_{format.name}({lanes}, {value});")
            each = scope.lane()
            each.lines.append(f"{values.cell(target, each)} = {lanes}[lane];")
            head = f"for (int lane = 0; lane < {scope.count or 'LANES'}; lane++)"
            scope.lines.append(
                c_syntax.block(head if scope.count else f"UNROLL {head}", each.lines)
            )
