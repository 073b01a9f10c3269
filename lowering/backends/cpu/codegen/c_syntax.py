"""Numbers, sizes and types as C spells them."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from passes.shapes import sizes
from passes.shapes.sizes import Size

TYPES = {
    torch.float32: "float",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.bool: "uint8_t",
}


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
        def apply(name: str, a: str, b: str) -> str:
            sign = {"add": "+", "mul": "*"}.get(name)
            return f"({a} {sign} {b})" if sign else f"acc_{name}({a}, {b})"

        return str(sizes.fold(size, lambda x: self._symbols.get(x) or number(x), apply))


def comment(names: Sequence[str]) -> str:
    """Node names come from the user's layers, and must not be able to end the comment."""
    return "// " + ", ".join(re.sub(r"[^A-Za-z0-9_]", "_", name) for name in names)


def block(head: str, lines: Iterable[str]) -> str:
    return f"{head} {{\n{textwrap.indent(chr(10).join(lines), '  ')}\n}}"
