"""Numbers and sizes as C spells them."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from passes.shapes import sizes
from passes.shapes.sizes import Size


def number(value: float) -> str:
    if isinstance(value, int):
        text = "INT64_MIN" if value == -(2**63) else str(int(value))
    else:
        with np.errstate(over="ignore"):
            value = float(np.float32(value))
        if math.isnan(value):
            return '__builtin_nanf("")'
        text = f"{value!r}f".replace("inff", "__builtin_inff()")
    return f"({text})" if text.startswith("-") else text


class Sizes:
    """Call it on a size. Generated code has the symbols' values in the array `sizes`."""

    def __init__(self, symbols: Iterable[Any]) -> None:
        self._symbols = {symbol: f"sizes[{index}]" for index, symbol in enumerate(symbols)}

    def __call__(self, size: Size) -> str:
        return self._text(size, {"add": "({} + {})", "mul": "({} * {})"})

    def checked(self, size: Size) -> str:
        """The same, but it sets `*overflow` if it cannot be computed."""
        if sizes.is_static(size) and size >= 2**63:
            return "(*overflow = 1)"
        forms = {name: f"acc_checked_{name}({{}}, {{}}, overflow)" for name in ("add", "mul")}
        return self._text(size, forms)

    def _text(self, size: Size, forms: Mapping[str, str]) -> str:
        def apply(name: str, a: str, b: str) -> str:
            return forms.get(name, f"acc_{name}({{}}, {{}})").format(a, b)

        return str(sizes.fold(size, lambda x: self._symbols.get(x) or number(x), apply))


def comment(names: Sequence[str]) -> str:
    """Node names come from the user's layers, and must not be able to end the comment."""
    return "// " + ", ".join(re.sub(r"[^A-Za-z0-9_]", "_", name) for name in names)


def string(text: str) -> str:
    """A literal, which is safe in a comment too. Question marks could form a trigraph."""
    data = text.encode("utf-8", "backslashreplace")
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda found: b"\\%03o" % ord(found[0]), data)
    return f'"{escaped.decode()}"'


def block(head: str, lines: Iterable[str]) -> str:
    return f"{head} {{\n{textwrap.indent(chr(10).join(lines), '  ')}\n}}"


def with_own_sizes(lines: Iterable[str]) -> tuple[list[str], list[str]]:
    """The lines with their symbols numbered as they are met, and what each number stands for.

    Each turn of a Python loop that filters has new symbols, and would otherwise have new code.
    """
    numbers: dict[str, int] = {}

    def renumbered(size: re.Match[str]) -> str:
        return f"sizes[{numbers.setdefault(size[0], len(numbers))}]"

    return [re.sub(r"\bsizes\[\d+\]", renumbered, line) for line in lines], list(numbers)
