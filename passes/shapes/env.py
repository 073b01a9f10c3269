"""What shape rules work with: tensors that are only a shape, and what is known of symbols."""

from __future__ import annotations

import copy
import math
import operator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from acc.ir.source import Source
from passes.shapes import sizes
from passes.shapes.sizes import Bounds, Shape, Size


@dataclass(frozen=True)
class Shaped:
    shape: Shape
    dtype: torch.dtype | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)


class MisfitError(Exception):
    """A rule's operands do not fit. Whoever runs the rule adds the op and the user's line."""


class UnknownError(Exception):
    """A rule cannot tell from shapes alone what the result is."""


@dataclass(frozen=True)
class Condition:
    """`left op right`, where `op` is eq, ne, lt, le, gt or ge."""

    op: str
    left: Size
    right: Size

    def negated(self) -> Condition:
        opposite = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
        return Condition(opposite[self.op], self.left, self.right)

    @property
    def symbols(self) -> set[Any]:
        return sizes.symbols_in(self.left, self.right)

    def substituted(self, values: dict[Any, Size]) -> Condition:
        return Condition(self.op, *(sizes.substituted(x, values) for x in (self.left, self.right)))

    def holds(self, values: dict[Any, int]) -> bool:
        sides = (sizes.evaluate(side, values) for side in (self.left, self.right))
        return bool(getattr(operator, self.op)(*sides))

    def __str__(self) -> str:
        symbol = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}[self.op]
        return f"{self.left} {symbol} {self.right}"


class ShapeEnv:
    """Symbols with their ranges and sample values, and the conditions that shapes rest on.

    A condition that is recorded is checked on each call, so from then on it counts as known.
    """

    def __init__(self) -> None:
        self.ranges: dict[Any, Bounds] = {}
        self.samples: dict[Any, int] = {}
        # symbol -> (input, dim, scale, offset): that size of that input is scale * symbol + offset
        self.definitions: dict[Any, tuple[int, int, int, int]] = {}
        self.data_dependent: set[Any] = set()
        self.conditions: dict[Condition, Source | None] = {}
        # Those of the conditions without which the model would not fail, but do something else.
        self.choices: dict[Condition, Source | None] = {}
        # symbol -> (node, dim): it is that size of a tensor that PyTorch computes, or with no dim
        # the magnitude of such a number
        self.origins: dict[Any, tuple[fx.Node, int | None]] = {}
        # Those of the conditions that the graph checks. A partition checks the rest, if its own.
        self.guarded: set[Condition] = set()
        self.source: Source | None = None  # of the op whose rule is running
        self._known: dict[Size, Bounds] = {}  # the ranges, and what the conditions add to them

    def scratch(self) -> ShapeEnv:
        """A copy, in which to try a rule without recording what it requires."""
        twin = ShapeEnv()
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def restore(self, scratch: ShapeEnv) -> None:
        """Forget all that was recorded since `scratch` was made."""
        vars(self).update(vars(scratch))

    def symbol(self, name: str, sample: int, low: int = 1, high: float = math.inf) -> Size:
        symbol = sympy.Symbol(name, integer=True, nonnegative=True)
        self.ranges[symbol] = self._known[symbol] = (low, high)
        self.samples[symbol] = sample
        return symbol

    def fresh(self, *, signed: bool = False) -> Size:
        """A size that depends on data, or with `signed` any such integer."""
        symbol = sympy.Symbol(f"~{len(self.data_dependent)}", integer=True)
        self.data_dependent.add(symbol)
        self._known[symbol] = (-math.inf if signed else 0, math.inf)
        return symbol

    def depends_on_data(self, *values: Size) -> bool:
        return bool(self.data_dependent) and bool(self.data_dependent & sizes.symbols_in(*values))

    def sample(self, size: Size) -> int | None:
        known = sizes.is_static(size) or size.free_symbols <= self.samples.keys()
        return sizes.evaluate(size, self.samples) if known else None

    def decide(self, op: str, left: Size, right: Size) -> bool | None:
        """The outcome of a comparison, if the ranges and the recorded conditions settle it."""
        if sizes.is_static(left, right):
            return bool(getattr(operator, op)(left, right))
        low, high = sizes.bounds(left - right, self._known)
        outcomes = {getattr(operator, op)(x, 0) for x in (low, min(max(low, 0), high), high)}
        return bool(outcomes.pop()) if len(outcomes) == 1 else None

    def record(self, condition: Condition) -> None:
        self.conditions.setdefault(condition, self.source)
        # One on data is known only once the op that states it has run, which nothing here orders.
        if not self.depends_on_data(condition.left, condition.right):
            self._learn(condition.op, sizes.difference(condition.left, condition.right))

    def _learn(self, op: str, gap: Size) -> None:
        if sizes.is_static(gap):
            return
        scale, core, offset = sizes.in_parts(gap)
        if scale < 0:
            scale, offset = -scale, -offset
            op = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}.get(op, op)
        low, high = sizes.bounds(core, self._known)
        if op in ("eq", "ge", "gt"):
            low = max(low, -((offset - (op == "gt")) // scale))
        if op in ("eq", "le", "lt"):
            high = min(high, (-offset - (op == "lt")) // scale)
        if op == "ne":
            low, high = low + (scale * low == -offset), high - (scale * high == -offset)
        self._known[core] = low, high

    def zeros(self) -> list[Size]:
        """The expressions that the conditions hold to 0, by `==` or from both sides."""
        stated = [c.left - c.right for c in self.conditions if c.op == "eq"]
        return stated + [core - low for core, (low, high) in self._known.items() if low == high]

    def require(self, op: str, left: Size, right: Size, problem: str) -> None:
        """A condition without which eager fails. `problem` may have a `{}` for each side."""
        outcome = self.decide(op, left, right)
        if outcome is None and self._on_sample(op, left, right) is not False:
            self.record(Condition(op, left, right))
        elif not outcome:
            raise MisfitError(problem.format(left, right))

    def _on_sample(self, op: str, left: Size, right: Size) -> bool | None:
        samples = self.sample(left), self.sample(right)
        if None in samples or self.depends_on_data(left, right):
            return None
        return bool(getattr(operator, op)(*samples))

    def equal(self, a: Size, b: Size, what: str = "sizes") -> Size:
        """Require two sizes to be equal, and return the plainer."""
        if not sizes.same(a, b):
            self.require("eq", a, b, f"{what} differ: {{}} and {{}}")
        return a if a is b else min(a, b, key=self._complexity)

    def _complexity(self, size: Size) -> Any:
        if sizes.is_static(size):
            return (False, -1)
        return (self.depends_on_data(size), len(str(size)))

    def assume(self, op: str, left: Size, right: Size) -> bool:
        """A choice that changes a result's rank or meaning follows the sample, as a condition."""
        if (outcome := self.decide(op, left, right)) is not None:
            return outcome
        if (outcome := self._on_sample(op, left, right)) is None:
            raise UnknownError
        condition = Condition(op, left, right)
        self.choose(condition if outcome else condition.negated())
        return outcome

    def is_special(self, size: Size, value: int) -> bool:
        """Whether a size has the one value that means something else, as -1 does in a shape.

        If not, the caller must require it to be one that means what it says.
        """
        if self.depends_on_data(size) and self.decide("eq", size, value) is None:
            raise UnknownError
        return self.sample(size) == value and self.assume("eq", size, value)

    def choose(self, condition: Condition) -> None:
        self.record(condition)
        self.choices.setdefault(condition, self.source)

    def broadcast(self, a: Size, b: Size) -> Size:
        if a == 1 or b == 1:
            return b if a == 1 else a
        if sizes.same(a, b):
            return a
        if self.depends_on_data(a, b):  # one that is never 1 is the result, if there is any
            return next((x for x in (a, b) if self.decide("gt", x, 1)), None) or self.fresh()
        if self.sample(a) != self.sample(b):
            for one, other in ((a, b), (b, a)):
                if self.sample(one) == 1 and self.assume("eq", one, 1):
                    return other
        return self.equal(a, b)

    def floor_div(self, a: Size, b: Size) -> Size:
        self.require("ne", b, 0, "it divides by 0")
        if self.depends_on_data(b) and self.sample(b) == 0:
            raise UnknownError  # eager took the sample, so this is not its formula
        return sizes.floor_div(a, b)

    def ceil_div(self, a: Size, b: Size) -> Size:
        return self.floor_div(a + b - 1, b)

    def exact_div(self, total: Size, part: Size) -> Size:
        self.require("ne", part, 0, "a size cannot be inferred next to a size of 0")
        quotient = self.floor_div(total, part)
        if not sizes.same(quotient * part, total):
            self.require(
                "eq", quotient * part, total, f"{total} elements are no multiple of {part}"
            )
        return quotient

    def minimum(self, a: Size, b: Size) -> Size:
        return self._extreme(sizes.Min, "le", a, b)

    def maximum(self, a: Size, b: Size) -> Size:
        return self._extreme(sizes.Max, "ge", a, b)

    def _extreme(self, function: Any, op: str, a: Size, b: Size) -> Size:
        if self.decide(op, a, b):
            return a
        return b if self.decide(op, b, a) else sizes.simplest(function(a, b))
