"""For code generators: each value is computed once, in the outermost loop that it can be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from lowering.loops.expr import Expr

Self = TypeVar("Self", bound="Scope")


@dataclass(eq=False)
class Scope:
    """The body of a function, or of a loop that starts with `head` and binds `variables`."""

    parent: Scope | None = None
    variables: Sequence[Expr] = ()
    head: str = ""
    lines: list[str] = field(default_factory=list)
    names: dict[Expr, str] = field(default_factory=dict)

    def home_of(self: Self, part: Expr) -> Self:
        scope = self
        while scope.parent is not None and part.free.isdisjoint(scope.variables):
            scope = scope.parent  # type: ignore[assignment]
        return scope

    def name_of(
        self: Self,
        root: Expr,
        operands: Callable[[Expr, Self], Iterable[Expr]],
        define: Callable[[Expr, Self], str],
    ) -> str:
        """`define(part, home)` writes a value and names it, once its `operands` have names."""
        pending = [root]
        while pending:  # an expression can be deeper than Python's stack
            part = pending[-1]
            home = self.home_of(part)
            if part in home.names:
                pending.pop()
            elif missing := [a for a in operands(part, home) if a not in home.home_of(a).names]:
                pending += missing
            else:
                home.names[part] = define(part, home)
        return self.home_of(root).names[root]

    def close_to(self, outer: Scope, block: Callable[[str, list[str]], str]) -> None:
        """Add the loops between this scope and `outer` to that."""
        scope = self
        while scope is not outer:
            assert scope.parent is not None
            scope.parent.lines.append(block(scope.head, scope.lines))
            scope = scope.parent
