"""The instruction set that code is built for, and its vectors."""

from __future__ import annotations

import functools
import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from acc.errors import UsageError


@dataclass(frozen=True)
class InstructionSet:
    name: str
    flags: tuple[str, ...]
    machine: str | None = None  # as compilers name it; None for any
    features: tuple[str, ...] = ()  # as Linux names them, less any underscore

    @property
    def macros(self) -> list[str]:
        """Those by which a compiler says that it may use it."""
        features = [_MACROS.get(name, f"__{name.upper()}__") for name in self.features]
        return [f"__{self.machine}__", *features] if self.machine else []

    def is_in(self, macros: Mapping[str, str]) -> bool:
        return all(macro in macros for macro in self.macros)


def _x86(name: str, *features: str) -> InstructionSet:
    features = ("avx2", "fma", "f16c", *features)
    return InstructionSet(name, tuple(f"-m{each}" for each in features), "x86_64", features)


_MACROS = {"asimddp": "__ARM_FEATURE_DOTPROD"}
_AVX512 = ("avx512f", "avx512bw", "avx512vl", "avx512dq")
_IS_ARM = platform.machine() in ("arm64", "aarch64")
# Tuned for Zen, gcc keeps integers in the vector registers that the kernels need.
NATIVE = InstructionSet(
    "native", ("-mcpu=native",) if _IS_ARM else ("-march=native", "-mtune=generic")
)
TARGETS = {  # the fastest first
    each.name: each
    for each in (
        _x86("avx512bf16", *_AVX512, "avx512vnni", "avx512bf16"),
        _x86("avx512vnni", *_AVX512, "avx512vnni"),
        _x86("avx512", *_AVX512),
        _x86("avxvnni", "avxvnni"),
        _x86("avx2"),
        InstructionSet("neondot", ("-march=armv8.2-a+dotprod",), "aarch64", ("asimddp",)),
        InstructionSet("neon", (), "aarch64"),
        *(InstructionSet(f"portable{n}", (f"-DACC_PORTABLE_LANES={n}",)) for n in (4, 8, 16)),
    )
}
INSTRUCTION_SETS = {NATIVE.name: NATIVE, **TARGETS}


def instruction_set() -> InstructionSet:
    """The one that `ACC_CPU_ISA` selects."""
    name = os.environ.get("ACC_CPU_ISA") or NATIVE.name
    if name not in INSTRUCTION_SETS:
        raise UsageError(
            f"ACC_CPU_ISA is {name!r}", hint=f"choose from {', '.join(INSTRUCTION_SETS)}"
        )
    return INSTRUCTION_SETS[name]


def fastest_target(macros: Mapping[str, str]) -> InstructionSet:
    """From a native build's macros, in which target.h says if bf16's instruction is worth using."""
    usable = (each for each in TARGETS.values() if each.is_in(macros))
    return next(e for e in usable if "ACC_BF16" in macros or "avx512bf16" not in e.features)


@functools.cache
def processor_for(isa: InstructionSet) -> str:
    """All about this processor that decides whether such code runs, found with no compiler."""
    try:
        text = Path("/proc/cpuinfo").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return f"{platform.machine()} {platform.node()}"
    listed = re.search(r"(?m)^(?:flags|Features)\s*:(.*)", text)
    features = set(listed[1].replace("_", "").split() if listed else [platform.node()])
    relevant = features if isa is NATIVE else features.intersection(isa.features)
    return " ".join([platform.machine(), *sorted(relevant)])


@dataclass(frozen=True)
class Vectors:
    lanes: int
    in_a_panel: int  # at most
    speedups: Mapping[str, float] = field(hash=False)  # of each narrow tile, over fp32's

    @classmethod
    def of(cls, macros: Mapping[str, str]) -> Vectors:
        """From the macros that a compiler has after it reads target.h."""
        speedups = {
            name.removesuffix("_SPEEDUP").lower(): float(value)
            for name, value in macros.items()
            if name.endswith("_SPEEDUP")
        }
        return cls(int(macros["LANES"]), int(macros["TILE_VECTORS"]), speedups)

    def panel_for(self, channels: int) -> int:
        """The width that covers the channels in the fewest panels, with the least padding."""
        vectors = -(-channels // self.lanes)
        return -(-vectors // -(-vectors // self.in_a_panel)) * self.lanes
