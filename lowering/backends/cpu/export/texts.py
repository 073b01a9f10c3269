"""The files of an export that people read: its header, and its CMake file."""

from __future__ import annotations

import re
import reprlib
import string
from collections.abc import Iterable, Sequence
from pathlib import Path

from lowering.artifact.terminals import Terminal
from lowering.backends.cpu import toolchain
from lowering.backends.cpu.codegen import c_syntax
from lowering.backends.cpu.export.interface import dims_of, dtype_name
from lowering.export.whole import Whole
from passes.core.builder import env_of

RUNTIME = Path(__file__).with_name("runtime")


def template(file: str, name: str) -> str:
    """A file of the runtime, in which `name` takes the place of the prefix `model`."""
    text = (RUNTIME / file).read_text(encoding="utf-8")
    text = re.sub(r"\bMODEL_", f"{name.upper()}_", text)
    return re.sub(r"(?:\b|(?<=\blib))model(?=_|\.(h|so|weights|py)\b)", name, text)


def header(whole: Whole, name: str, tools: toolchain.Toolchain) -> str:
    prefix = name.upper()

    def numbers(kind: str, terminals: Sequence[Terminal]) -> str:
        lines = [
            f"{prefix}_{kind[:-3]}_{each.name.upper()},  // {_described(each, whole)}"
            for each in terminals
        ]
        return c_syntax.block("enum", [*lines, f"{prefix}_{kind}S"]) + ";"

    ranges = env_of(whole.module).ranges
    notes = [f"It is built for {tools.isa.name}."]
    for symbol in whole.program.symbols:
        low, high = ranges[symbol]
        span = f"at least {low}" if high == float("inf") else f"from {low} to {high}"
        notes.append(f"{_plain(symbol.name)} is {span}.")
    notes += [
        f"The argument {_plain(path)} is always {_plain(reprlib.repr(value))}."
        for path, value in whole.fixed.items()
    ]
    parts = ["\n".join(f"// {note}" for note in notes)]
    parts += [numbers("INPUT", whole.inputs), numbers("OUTPUT", whole.outputs)]
    text = template("model.h", name)
    return re.sub(r"(?m)^enum \{.*_INPUTS = .*\};$", lambda _: "\n".join(parts), text)


def _described(terminal: Terminal, whole: Whole) -> str:
    text = f"{dtype_name(terminal.node)} {_plain(dims_of(terminal.node))}"
    if terminal.feeds is not None:
        return f"{text}, the next call's {whole.inputs[terminal.feeds].name}"
    return text if terminal.initial is None else f"{text}, with an initial value"


def _plain(text: str) -> str:
    return c_syntax.string(text)[1:-1]


def prefixes(name: str, symbols: Iterable[str]) -> str:
    lines = "".join(f"#define {symbol} {name}__{symbol}\n" for symbol in sorted(symbols))
    return f"// Read before each source, so that two models link into one program.\n{lines}"


def form_check(tools: toolchain.Toolchain) -> str:
    """C that compiles only in the form of the kernels that the weights are packed for."""
    text = (toolchain.KERNELS / "target.h").read_text(encoding="utf-8")
    forms = dict.fromkeys(re.findall(r"#define (ACC_(?!TARGET_H)\w+)", text))
    tests = [f"{'!' * (form not in tools.macros)}defined({form})" for form in forms]
    tests += [f"{macro} == {tools.macros[macro]}" for macro in ("LANES", "TILE_VECTORS")]
    tests += [f"defined({macro})" for macro in tools.isa.macros]
    tests += ["!defined(__FAST_MATH__)"]
    return (
        f'#include "target.h"\n#if !({" && ".join(tests)})\n'
        f'#error "the model was exported for {tools.isa.name}: use the flags in CMakeLists.txt"\n'
        "#endif\n"
    )


class _CMake(string.Template):
    delimiter = "@"


def cmake(name: str, tools: toolchain.Toolchain, kernels: Iterable[Path]) -> str:
    return _CMake((RUNTIME / "CMakeLists.txt").read_text(encoding="utf-8")).substitute(
        name=name,
        kernels="".join(f"\n  src/kernels/{path.as_posix()}" for path in kernels),
        flags=" ".join(toolchain.FLAGS),
        target_flags=" ".join(tools.isa.flags),
        loop_flags=" ".join(toolchain.LOOP_FLAGS),
        step_flags=" ".join(toolchain.STEP_FLAGS),
    )
