"""A loop nest of the schedule, as a Triton kernel.

A program takes XBLOCK rows. Where the nest has a reduction or a scan, the variables that those
share are its rows, and their own and all the others run RBLOCK at a time along a second axis.
"""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lowering.backends.cuda.merging import stores_of
from lowering.loops import expr
from lowering.loops.arrays import Buffer
from lowering.loops.expr import Expr
from lowering.loops.layout import Sample
from lowering.loops.nest import Loop
from lowering.loops.scopes import Scope
from passes.shapes import ShapeEnv, sizes
from passes.shapes.sizes import Size

TYPES = {
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.int64: "int64",
    torch.int32: "int32",
    torch.bool: "int1",
}
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_ON_ANY = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _SIGNS.items()},
    **{op: f"fn.{op}({{0}}, {{1}})" for op in ("maximum", "minimum")},
    "neg": "{0} * -1",  # Triton's minus loses the sign of a zero
    "abs": "tl.abs({0})",
    "where": "tl.where({0}, {1}, {2})",
}
_ON_BOOLEANS = {
    **_ON_ANY,
    **{"maximum": "{0} | {1}", "minimum": "{0} & {1}", "lt": "~{0} & {1}", "le": "~{0} | {1}"},
}
_ON_INTEGERS = {
    **_ON_ANY,
    "shl": "{0} << {1}",
    "shr": "{0} >> {1}",
    "div": "{0} // tl.where({1} == 0, 1, {1})",
    "fmod": "{0} % tl.where({1} == 0, 1, {1})",
}
ON_FLOATS = {
    **_ON_ANY,
    **{op: f"tl.{op}({{0}})" for op in "floor ceil exp log log2 erf sin cos".split()},
    **{op: f"fn.{op}({{0}})" for op in "round trunc expm1 log1p tanh sinh cosh".split()},
    "div": "tl.div_rn({0}, {1})",  # the plain one is approximate, and 6 / 3 must be 2
    "sqrt": "tl.sqrt_rn({0})",
    "pow": "fn.pow({0}, {1})",
    "log10": f"tl.log({{0}}) * {1 / math.log(10)}",
    "tan": "tl.div_rn(tl.sin({0}), tl.cos({0}))",
}
_SHORT = 16  # terms, up to which a reduction is a plain loop


@dataclass(frozen=True)
class KernelSource:
    """`text` defines `kernel(*buffers, *sizes, XBLOCK, RBLOCK, KBLOCK)`."""

    text: str
    buffers: tuple[Buffer, ...]
    sizes: tuple[Size, ...]
    rows: Size
    columns: Size | None  # the longest run along the second axis, if there is one
    is_product: bool = False  # so that programs share out the columns too


@dataclass(eq=False)
class Tile(Scope):
    shape: str = ""  # of the values that depend on all its variables
    mask: str | None = None  # for its own variables


def block(head: str, lines: list[str]) -> str:
    return f"{head}:\n{textwrap.indent(chr(10).join(lines), '    ')}"


def _count(variables: Sequence[Expr]) -> Size:
    return sizes.product(var.extent for var in variables)


def _form(op: str, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return _ON_BOOLEANS[op]
    return (ON_FLOATS if dtype.is_floating_point else _ON_INTEGERS)[op]


def _cast(name: str, source: torch.dtype, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return f"{name} != 0"
    if source == torch.bool:
        name = f"{name}.to(tl.int32)"
    if torch.bfloat16 in (source, dtype) and torch.float32 not in (source, dtype):
        name = f"{name}.to(tl.float32)"
    if dtype == torch.bfloat16:
        return f"fn.narrowed({name}, tl.bfloat16)"
    return f"{name}.to(tl.{TYPES[dtype]})"


def _is_short(reduction: Expr) -> bool:
    return sizes.is_static(count := _count(reduction.args[1:])) and count <= _SHORT


def write_kernel(loop: Loop, env: ShapeEnv, typical: Sample) -> KernelSource:
    return Writer(env).nest(loop, typical)


class Writer:
    """Of one kernel."""

    def __init__(self, env: ShapeEnv) -> None:
        self._env, self._numbers = env, itertools.count()
        self._pointers: dict[Buffer, str] = {}
        self._sizes: dict[Size, str] = {}
        self._widths: list[Size] = []
        # No value is a scalar, since the interpreter broadcasts a scalar comparison as a float.
        self._unit = "[1, 1]"

    def nest(self, loop: Loop, typical: Sample) -> KernelSource:
        roots = (root for each in stores_of(loop) for root in (each.target, each.value))
        parts = list(expr.parts_of(*roots))
        self._scans = {part: f"carried{n}" for n, part in enumerate(parts) if part.op == "scan"}
        reductions = [part for part in parts if part.op == "reduce"]
        is_tiled = bool(self._scans) or not all(map(_is_short, reductions))
        inner = [scan.args[1] for scan in self._scans][:1]
        if is_tiled and not inner:
            inner = [v for v in loop.variables if not any(v in r.free for r in reductions)]
        rows = [var for var in loop.variables if var not in inner]

        self._unit = self._unit if is_tiled else "[1]"
        top = Tile(shape=self._unit)
        self._rows = scope = self._open_rows(top, rows, "tl.program_id(0)")
        for scan, name in self._scans.items():
            scope.lines.append(f"{name} = {self._identity(scan, scope.shape, scan.dtype)}")
        scope = self._open_columns(scope, inner) if inner else scope
        for store in stores_of(loop):
            self._store(store, scope)
        scope.close_to(self._rows, block)
        columns = max(self._widths, key=typical, default=1) if is_tiled else None
        return self._source(top.lines + self._rows.lines, _count(rows), columns)

    def _source(self, lines: list[str], rows: Size, columns: Size | None) -> KernelSource:
        blocks = (f"{axis}BLOCK: tl.constexpr" for axis in "XRK")
        parameters = ", ".join([*self._pointers.values(), *self._sizes.values(), *blocks])
        text = block(f"def kernel({parameters})", lines)
        return KernelSource(text, tuple(self._pointers), tuple(self._sizes), rows, columns)

    def _pointer(self, buffer: Buffer) -> str:
        return self._pointers.setdefault(buffer, f"p{len(self._pointers)}")

    def _size(self, size: Size) -> str:
        if sizes.is_static(size):
            return str(size)
        return self._sizes.setdefault(size, f"n{len(self._sizes)}")

    def _widened_for(self, count: Size, text: str) -> str:
        """Division is faster in 32 bits, where the count allows them."""
        fits = sizes.bounds(count, self._env.ranges)[1] < 2**30
        return text if fits else f"{text}.to(tl.int64)"

    def _bind(self, scope: Tile, flat: str) -> None:
        """Name the scope's variables, given their place in row-major order."""
        for at, var in enumerate(scope.variables):
            below = _count(scope.variables[at + 1 :])
            text = flat if below == 1 else f"{flat} // {self._size(below)}"
            text = f"{text} % {self._size(var.extent)}" if at else text
            scope.names[var] = name = f"i{next(self._numbers)}"
            scope.lines.append(f"{name} = ({text}).to(tl.int64)")

    def _open_rows(self, top: Tile, rows: Sequence[Expr], program: str) -> Tile:
        shape, axis = ("[XBLOCK]", "") if self._unit == "[1]" else ("[XBLOCK, 1]", "[:, None]")
        scope = Tile(top, rows, shape=shape, mask="x_inside")
        program = self._widened_for(_count(rows), program)
        scope.lines.append(f"x = {program} * XBLOCK + tl.arange(0, XBLOCK){axis}")
        scope.lines.append(f"x_inside = x < {self._size(_count(rows))}")
        self._bind(scope, "x")
        return scope

    def _open_columns(self, outer: Tile, over: Sequence[Expr]) -> Tile:
        r, count = f"r{next(self._numbers)}", _count(over)
        self._widths.append(count)
        head = f"for {r}_start in range(0, {self._size(count)}, RBLOCK)"
        scope = Tile(outer, over, head, shape="[XBLOCK, RBLOCK]", mask=f"{r}_inside")
        scope.lines.append(f"{r} = {r}_start + tl.arange(0, RBLOCK)[None, :]")
        scope.lines.append(f"{r}_inside = {r} < {self._size(count)}")
        self._bind(scope, r)
        return scope

    def _open_serial(self, outer: Tile, over: Sequence[Expr]) -> Tile:
        k = f"k{next(self._numbers)}"
        scope = Tile(
            outer, over, f"for {k} in range({self._size(_count(over))})", shape=outer.shape
        )
        scope.lines.append(f"{k}_at = tl.zeros({self._unit}, tl.int32) + {k}")
        self._bind(scope, f"{k}_at")
        return scope

    @staticmethod
    def _masks(scope: Tile | None, part: Expr | None = None) -> str:
        """The argument that keeps an access to `part` inside its loops, or any inside all."""
        masks = []
        while isinstance(scope, Tile):
            if scope.mask and (part is None or not part.free.isdisjoint(scope.variables)):
                masks.append(scope.mask)
            scope = scope.parent  # type: ignore[assignment]
        return f", mask={' & '.join(masks)}" if masks else ""

    def _store(self, loop: Loop, scope: Tile) -> None:
        offset, value = self._value(loop.target.args[0], scope), self._value(loop.value, scope)
        at = f"{self._pointer(loop.target.value)} + tl.broadcast_to({offset}, {scope.shape})"
        assert loop.combine in (None, "add")
        store = "tl.atomic_add" if loop.combine else "tl.store"
        scope.lines.append(f"{store}({at}, {value}{self._masks(scope)})")

    def _value(self, part: Expr, scope: Tile) -> str:
        return scope.name_of(part, lambda p, _: () if p.op == "reduce" else p.args, self._define)

    def _define(self, part: Expr, home: Tile) -> str:
        name = f"v{next(self._numbers)}"
        if part.op == "reduce":
            self._reduce(part, home, name)
        elif part.op == "scan":
            self._scan(part, home, name)
        else:
            text = self._text(part, home, [self._value(arg, home) for arg in part.args])
            home.lines.append(f"{name} = {text}")
        return name

    def _text(self, part: Expr, home: Tile, args: list[str]) -> str:
        if part.op == "const":
            return self._constant(part.value, self._unit, part.dtype)
        if part.op == "load":
            mask = self._masks(home, part)
            return (
                f"tl.load({self._pointer(part.value)} + {args[0]}{mask}{', other=0' * bool(mask)})"
            )
        if part.op == "linear":
            factors, constant = part.value
            pairs = zip(args, factors, strict=True)
            terms = [
                arg if factor == 1 else f"{arg} * {self._size(factor)}" for arg, factor in pairs
            ]
            return " + ".join(terms if constant == 0 else [*terms, self._size(constant)])
        if part.op == "quot":
            return f"{args[0]} // {self._size(part.value)}"
        if part.op == "clamp":
            return f"tl.maximum(tl.minimum({args[0]}, {self._size(part.value - 1)}), 0)"
        if part.op == "cast":
            return _cast(args[0], part.args[0].dtype, part.dtype)
        return _form(part.op, part.args[-1].dtype).format(*args)

    def _constant(self, value: Size, shape: str, dtype: torch.dtype) -> str:
        if isinstance(value, float):
            value = torch.tensor(value, dtype=torch.float32, device="cpu").item()
            text = repr(value) if math.isfinite(value) else f'float("{value}")'
            wide = f"tl.full({shape}, {text}, tl.float32)"
            if text == "-0.0":  # Triton would make it 0.0
                wide = f"tl.full({shape}, {-(2**31)}, tl.int32).to(tl.float32, bitcast=True)"
            return wide if dtype == torch.float32 else _cast(wide, torch.float32, dtype)
        if not sizes.is_static(value):
            return f"tl.zeros({shape}, tl.int64) + {self._size(value)}"
        return f"tl.full({shape}, {int(value)}, tl.{TYPES[dtype]})"

    def _identity(self, part: Expr, shape: str, dtype: torch.dtype) -> str:
        return self._constant(expr.identity(part.value, part.dtype).value, shape, dtype)

    def _reduce(self, part: Expr, home: Tile, name: str) -> None:
        (body, *over), op = part.args, part.value
        dtype = torch.int32 if part.dtype == torch.bool else part.dtype
        is_serial = _is_short(part) or (home.parent is not None and home is not self._rows)
        scope = (self._open_serial if is_serial else self._open_columns)(home, over)
        shape = scope.shape if is_serial or home is self._rows else "[1, RBLOCK]"
        term = self._value(body, scope) + ".to(tl.int32)" * (dtype != part.dtype)
        joined = _form(op, dtype).format(name, term)
        scope.lines.append(
            f"{name} = " + (f"tl.where({scope.mask}, {joined}, {name})" if scope.mask else joined)
        )
        home.lines.append(f"{name} = {self._identity(part, shape, dtype)}")
        scope.close_to(home, block)
        result = name if is_serial else f"fn.fold_{op}({name})"
        result += " != 0" * (dtype != part.dtype)
        if result != name:
            home.lines.append(f"{name} = {result}")

    def _scan(self, part: Expr, home: Tile, name: str) -> None:
        carried, sign = self._scans[part], _SIGNS[part.value]
        term, nothing = (
            self._value(part.args[0], home),
            self._identity(part, home.shape, part.dtype),
        )
        running = {"add": "tl.cumsum", "mul": "tl.cumprod"}[part.value]
        home.lines += [
            f"{name}_terms = tl.where({home.mask}, {term}, {nothing})",
            f"{name} = {carried} {sign} {running}({name}_terms, 1)",
            f"{carried} = {carried} {sign} fn.fold_{part.value}({name}_terms)",
        ]
