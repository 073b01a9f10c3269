"""The structs that Python fills in, read from the C headers that declare them."""

from __future__ import annotations

import re
import struct
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KERNELS = Path(__file__).with_name("kernels")
# Folders that are built only for a program with a kernel of such a name.
_OPTIONAL = {"narrow": r"(fp16|bf16|int\d)(_.*)?", "narrow_conv": r"(conv|winograd)_(bf16|int\d+)"}
_POINTER = "*"
_PACKING = {_POINTER: "P", "int64_t": "q"}


def folders_for(kernels: Collection[str]) -> tuple[Path, ...]:
    """Those beside `KERNELS` itself whose C files these need."""
    return tuple(
        KERNELS / folder
        for folder, names in _OPTIONAL.items()
        if any(re.fullmatch(names, kernel) for kernel in kernels)
    )


@dataclass(frozen=True)
class Struct:
    """Every field must be given, and no other: C would take a missing one for 0."""

    name: str
    types: Mapping[str, str]  # of each field, or of its elements, in order

    def initializer(self, texts: Mapping[str, str], separator: str = " ") -> str:
        """C for a value of this type, from C for each field."""
        self.require(texts)
        return "{" + f",{separator}".join(f".{name} = {texts[name]}" for name in self.types) + "}"

    def packed(self, **values: int) -> bytes:
        """A value of this type as it lies in memory. Pointers are given as addresses."""
        self.require(values)
        layout = "".join(_PACKING[kind] for kind in self.types.values())
        return struct.pack(layout, *(values[name] for name in self.types))

    def require(self, given: Mapping[str, Any]) -> None:
        problems = [f"has no field {name}" for name in given if name not in self.types]
        problems += [f"is not given its {name}" for name in self.types if name not in given]
        if problems:
            raise TypeError(f"{self.name} {', and '.join(problems)}")


def _fields(body: str) -> Iterator[tuple[str, str]]:
    for declaration in body.split(";")[:-1]:
        if function := re.search(r"\(\*(\w+)\)", declaration):
            yield function[1], _POINTER
            continue
        kind, declarators = re.sub(r"\bconst\b|\[\d+\]", " ", declaration).split(maxsplit=1)
        for declarator in declarators.split(","):
            yield declarator.strip("* \n"), _POINTER if "*" in declarator else kind


_TEXT = "".join((KERNELS / name).read_text(encoding="utf-8") for name in ("kernels.h", "program.h"))
_CODE = re.sub(r"//.*", "", _TEXT)
_STRUCT = r"typedef struct \{([^{}]*)\} (\w+);"

NUMBERS = {name: int(number) for name, number in re.findall(r"#define (\w+) (\d+)\n", _CODE)}
STRUCTS = {name: Struct(name, dict(_fields(body))) for body, name in re.findall(_STRUCT, _CODE)}
# By a kernel's name, less its prefix: the struct that follows its declaration.
JOBS = {
    kernel: STRUCTS[job]
    for kernels, _, job in re.findall(rf"extern const acc_kernel ([^;]*);\s*{_STRUCT}", _CODE)
    for kernel in re.findall(r"acc_(\w+)", kernels)
}
