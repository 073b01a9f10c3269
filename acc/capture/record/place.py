"""Where in the model's code a trace is, which each node that it adds takes note of."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from acc.ir.source import Source


class Condition(Protocol):
    """One that is being evaluated, and that a node will decide in Python's place."""

    @property
    def kind(self) -> str | None:
        """That of the model's own check, if it is one."""

    def defers(self) -> bool:
        """Whether a comparison made now stays a tracked value."""


@dataclass(frozen=True)
class Deferred:
    """A condition in which every comparison stays a tracked value."""

    kind: str | None = None

    def defers(self) -> bool:
        return True


class Place(NamedTuple):
    """Where in the model's code the tape is."""

    module_path: str = ""
    called: str = ""  # the outermost torch function that is running
    source: Source | None = None  # in place of the running line
    check: Condition | None = None
