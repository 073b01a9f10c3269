"""Arrays, which say what their elements are, and the memory that some of them are given later."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from lowering.loops import expr
from lowering.loops.expr import Expr
from passes.shapes import sizes
from passes.shapes.sizes import Shape, Size

Index = tuple[Expr, ...]
Order = tuple[int, ...]  # dims, from the outermost in memory to the innermost


@dataclass(eq=False)
class Buffer:
    """A run of elements. `number` counts the buffers of a role other than "temporary"."""

    dtype: torch.dtype
    count: Size
    role: Literal["input", "weight", "output", "status", "temporary"] = "temporary"
    number: int = 0

    def overwrites(self, other: Buffer) -> bool:
        """Two buffers of one input stand for its memory before and after it is written."""
        return self.role == other.role == "input" and self.number == other.number


@dataclass(frozen=True)
class Strided:
    """Elements of a buffer. The stride of a dim of size 1 means nothing."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0

    @classmethod
    def dense(cls, buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> Strided:
        strides, step = [0] * len(shape), 1
        for dim in reversed(range(len(shape)) if order is None else order):
            strides[dim], step = step, step * shape[dim]
        return cls(buffer, shape, tuple(strides))

    def corner(self, shape: Shape) -> Strided:
        return Strided(self.buffer, shape, self.strides, self.offset)

    @classmethod
    def of(cls, element: Expr, index: Index, shape: Shape) -> Strided | None:
        """The memory that `element` loads as `index` runs over `shape`, if it steps evenly."""
        if element.op != "load":
            return None
        terms, offset = expr.terms_of(element.args[0])
        strides = tuple(terms.pop(var, 0) for var in index)
        return None if terms else cls(element.value, shape, strides, offset)

    def __getitem__(self, index: Sequence[Expr]) -> Expr:
        offset = expr.linear(zip(index, self.strides, strict=True), self.offset)
        return expr.make("load", (offset,), self.buffer.dtype, self.buffer)

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        wanted = Strided.dense(self.buffer, self.shape, order).strides
        steps = zip(self.shape, self.strides, wanted, strict=True)
        return all(size == 1 or sizes.same(actual, dense) for size, actual, dense in steps)

    def has_dense_rows(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1


Accepts = Callable[[Strided], bool]
_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Array:
    """`array[index]` is the expression for one element. An array reads only older ones."""

    shape: Shape
    dtype: torch.dtype
    order: Order | None = field(default=None, kw_only=True)  # if stored; None leaves the choice
    nodes: tuple[str, ...] = field(default=(), kw_only=True)  # the graph nodes that it stands for
    serial: int = field(default_factory=_serials.__next__, init=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Sequence[Expr | Size]) -> Expr:
        assert len(index) == self.rank
        if 0 in self.shape:
            return expr.const(0, self.dtype)
        args = tuple(i if isinstance(i, Expr) else expr.const(i) for i in index)
        return expr.make("read", args, self.dtype, self)


@dataclass(eq=False, repr=False)
class Given(Array):
    """An input or a weight. `source` is what its builder knows it by."""

    role: Literal["input", "weight"]
    source: Any
    room: Shape | None = None  # it is dense, or else a corner of dense memory of this shape


@dataclass(eq=False, repr=False)
class Computed(Array):
    """One whose elements share a reduction or a scan needs loops of its own, so it `is_stored`."""

    element: Callable[[Index], Expr]
    is_stored: bool = False


@dataclass(frozen=True)
class Piece:
    """`target(whole)[i] = source[i]`, where `target` gives a view of the assembled array.

    If `may_collide`, several elements may have one target. They are written in row-major order,
    each joined to what is there by the primitive `combine`, if there is one.
    """

    target: Callable[[Array], Array]
    source: Array
    may_collide: bool = False
    combine: str | None = None


@dataclass(eq=False, repr=False)
class Assembled(Array):
    """Written piece by piece. Unless the pieces are `disjoint`, the first is the whole."""

    pieces: Sequence[Piece]
    disjoint: bool

    def __post_init__(self) -> None:
        self.targets = [piece.target(self) for piece in self.pieces]


@dataclass(frozen=True)
class Operand:
    """What a kernel reads. If `accepts` refuses its memory, the kernel gets a row-major copy."""

    array: Array
    accepts: Accepts = Strided.has_dense_rows
    may_round: bool = False  # if it is a cast of another array, that may be stored in its dtype


@dataclass(eq=False)
class Call:
    """A call of a backend's own `kernel`, about which the schedule knows nothing.

    One that `takes_epilogue` has a single result, a matrix, and can run a loop over each block of
    it as soon as that is written.
    """

    kernel: Any
    operands: Mapping[str, Operand]
    nodes: tuple[str, ...]
    takes_epilogue: bool = False
    results: list[Result] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Result(Array):
    """What a kernel writes: dense, or in any other memory that `accepts` allows."""

    call: Call
    accepts: Accepts = Strided.has_dense_rows
