"""The shape rules' arithmetic, for sizes of which nothing is known: no range, and no sample."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sympy

from passes.shapes import sizes
from passes.shapes.env import Condition, MisfitError, ShapeEnv, UnknownError
from passes.shapes.sizes import Size


@dataclass(frozen=True)
class Equality:
    lhs: Any
    rhs: Any

    def __repr__(self) -> str:
        return f"{self.lhs} = {self.rhs}"


class GradualEnv(ShapeEnv):
    """Whatever might hold is accepted. `equalities` collects what must hold."""

    def __init__(self, taken: Iterable[Any] = ()) -> None:
        super().__init__()
        self.equalities: list[Equality] = []
        self.unknowns: set[Any] = set()
        names = {symbol.name for symbol in taken}
        self._names = (name for n in itertools.count() if (name := f"~{n}") not in names)

    def fresh(self, *, signed: bool = False) -> Size:
        self.unknowns.add(symbol := sympy.Symbol(next(self._names)))
        return symbol

    def sample(self, size: Size) -> int | None:
        return size if sizes.is_static(size) else None

    def decide(self, op: str, left: Size, right: Size) -> bool | None:
        gap = sizes.simplest(left - right)
        if sizes.is_static(gap):
            return bool(getattr(operator, op)(gap, 0))
        return op == "ge" if isinstance(gap, sympy.Symbol) and op in ("ge", "lt") else None

    def record(self, condition: Condition) -> None:
        """Nothing will check it, so nothing may rest on it."""

    def equal(self, a: Size, b: Size, what: str = "sizes") -> Size:
        plainer = super().equal(a, b, what)
        if a != b:
            self.equalities.append(Equality(a, b))
        return plainer

    def assume(self, op: str, left: Size, right: Size) -> bool:
        if (outcome := self.decide(op, left, right)) is None:
            raise UnknownError
        return outcome

    def broadcast(self, a: Size, b: Size) -> Size:
        """An unknown size may be 1, so it learns nothing here, and `Dyn + 3` stays `Dyn`."""
        if a == 1 or b == 1 or a == b or sizes.is_static(a, b):
            return super().broadcast(a, b)
        return self.fresh()

    def floor_div(self, a: Size, b: Size) -> Size:
        return a // b if sizes.is_static(a, b) else sizes.simplest(sympy.floor(a / b))

    def exact_div(self, total: Size, part: Size) -> Size:
        """The known factors must fit each other: no value is picked for an unknown to make them."""
        if sizes.is_static(total, part):
            return super().exact_div(total, part)
        have, need = (sympy.sympify(size).as_content_primitive()[0] for size in (total, part))
        if not need or (have % need and need % have):
            raise MisfitError(f"the known sizes give {have} elements, which do not fit {need}")
        quotient = sizes.simplest(sympy.cancel(total / part))
        return quotient if sympy.denom(quotient) == 1 else self.fresh()

    def _extreme(self, function: Any, op: str, a: Size, b: Size) -> Size:
        if self.decide(op, a, b):
            return a
        return b if self.decide(op, b, a) else self.fresh()
