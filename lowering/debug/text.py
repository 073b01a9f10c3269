"""Tables for a terminal."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A heading that starts with `>` has its column aligned to the right."""
    lines = [[name.removeprefix(">") for name in header]]
    lines += [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]

    def padded(cell: str, width: int, name: str) -> str:
        space = " " * (width - _width(cell))
        return space + cell if name.startswith(">") else cell + space

    return "\n".join("  ".join(map(padded, line, widths, header)).rstrip() for line in lines)


def printable(text: str) -> str:
    """A layer's name may hold anything, and a terminal obeys control characters."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
