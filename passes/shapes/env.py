"""What shape rules work with: tensors that are only a shape, and what is known of symbols."""

from __future__ import annotations

import copy
import math
import operator
from dataclasses import dataclass
from typing import Any

import sympy
import torch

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

    def holds(self, values: dict[Any, int]) -> bool:
        sides = (sizes.evaluate(side, values) for side in (self.left, self.right))
        return bool(getattr(operator, self.op)(*sides))

    def __str__(self) -> str:
        symbol = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}[self.op]
        return f"{self.left} {symbol} {self.right}"


class ShapeEnv:
    """Symbols with their ranges and sample values, and the conditions that shapes rest on."""

    def __init__(self) -> None:
        self.ranges: dict[Any, Bounds] = {}
        self.samples: dict[Any, int] = {}
        # symbol -> (input, dim, scale, offset): that size of that input is scale * symbol + offset
        self.definitions: dict[Any, tuple[int, int, int, int]] = {}
        self.data_dependent: set[Any] = set()
        self.conditions: dict[Condition, Source | None] = {}
        # Those of the conditions without which the model would not fail, but do something else.
        self.choices: dict[Condition, Source | None] = {}
        self.source: Source | None = None  # of the op whose rule is running

    def scratch(self) -> ShapeEnv:
        """A copy, in which to try a rule without recording what it requires."""
        twin = ShapeEnv()
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def symbol(self, name: str, sample: int, low: int = 1, high: float = math.inf) -> Size:
        symbol = sympy.Symbol(name, integer=True, nonnegative=True)
        self.ranges[symbol], self.samples[symbol] = (low, high), sample
        return symbol

    def fresh(self) -> Size:
        """A size that depends on data."""
        symbol = sympy.Symbol(f"~{len(self.data_dependent)}", integer=True)
        self.data_dependent.add(symbol)
        return symbol

    def depends_on_data(self, *values: Size) -> bool:
        symbols = (getattr(value, "free_symbols", ()) for value in values)
        return any(not self.data_dependent.isdisjoint(found) for found in symbols)

    def sample(self, size: Size) -> int | None:
        known = sizes.is_static(size) or size.free_symbols <= self.samples.keys()
        return sizes.evaluate(size, self.samples) if known else None

    def decide(self, op: str, left: Size, right: Size) -> bool | None:
        """The outcome of a comparison, if it is the same over the symbols' whole ranges."""
        if sizes.is_static(left, right):
            return bool(getattr(operator, op)(left, right))
        low, high = sizes.bounds(left - right, self.ranges)
        outcomes = {getattr(operator, op)(x, 0) for x in (low, min(max(low, 0), high), high)}
        return bool(outcomes.pop()) if len(outcomes) == 1 else None

    def require(self, op: str, left: Size, right: Size, problem: str) -> None:
        outcome = self.decide(op, left, right)
        if outcome is False:
            raise MisfitError(problem.format(left, right))
        if outcome is None:
            self.conditions.setdefault(Condition(op, left, right), self.source)

    def equal(self, a: Size, b: Size, what: str = "sizes") -> Size:
        """Require two sizes to be equal, and return the plainer."""
        if not sizes.same(a, b):
            self.require("eq", a, b, f"{what} differ: {{}} and {{}}")
        return min(a, b, key=self._complexity)

    def _complexity(self, size: Size) -> Any:
        if sizes.is_static(size):
            return (False, -1)
        return (self.depends_on_data(size), len(str(size)))

    def assume(self, op: str, left: Size, right: Size) -> bool:
        """A choice that changes a result's rank or meaning follows the sample, as a condition."""
        if (outcome := self.decide(op, left, right)) is not None:
            return outcome
        samples = self.sample(left), self.sample(right)
        if None in samples or self.depends_on_data(left, right):
            raise UnknownError
        condition = Condition(op, left, right)
        outcome = condition.holds(self.samples)
        self.choose(condition if outcome else condition.negated(), self.source)
        return outcome

    def choose(self, condition: Condition, source: Source | None) -> None:
        self.conditions.setdefault(condition, source)
        self.choices.setdefault(condition, source)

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
