"""The errors that acc raises for a model or a call that it cannot serve."""

from __future__ import annotations

from acc.ir.source import Source

__all__ = [
    "AccError",
    "ArchiveError",
    "BuildError",
    "GuardError",
    "PassError",
    "RunError",
    "ShapeError",
    "TraceError",
    "UnsupportedOpError",
    "UsageError",
    "VerificationError",
]


class AccError(Exception):
    """What happened, the user's line where there is one, and what to do next."""

    def __init__(self, what: str, at: Source | str | None = None, hint: str | None = None) -> None:
        super().__init__(what, at, hint)
        self.what, self.at, self.hint = what, at, hint

    def __str__(self) -> str:
        lines = [self.what]
        if self.at:
            lines.append(f"  at {self.at}")
        if self.hint:
            lines.append(f"  next: {self.hint}")
        return "\n".join(lines)


class UsageError(AccError, TypeError, ValueError):
    """An argument of one of acc's own functions makes no sense."""


class TraceError(AccError, RuntimeError):
    """The model does something that a graph cannot reproduce."""


class GuardError(AccError, RuntimeError):
    """A call differs from the sample in a way that the graph depends on."""


class ShapeError(AccError, TypeError):
    """An op's operands have shapes that do not fit together."""


class PassError(AccError, RuntimeError):
    """A pipeline is ill-formed, or one of its passes broke the graph."""


class UnsupportedOpError(AccError, NotImplementedError):
    """A backend cannot convert an op, and may not leave it to PyTorch."""


class BuildError(AccError, RuntimeError):
    """A backend lacks a tool that it needs, or the tool failed."""


class RunError(AccError, RuntimeError):
    """A backend's program failed on a call, as eager would on an index out of range."""


class VerificationError(AccError, RuntimeError):
    """A lowered model disagrees with eager on the sample."""


class ArchiveError(AccError, RuntimeError):
    """A model cannot be saved, or a file is not a saved model that this version can load."""
