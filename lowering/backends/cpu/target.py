"""The instruction set that code is built for, and its vectors."""

from __future__ import annotations

import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field

from acc.errors import UsageError


@dataclass(frozen=True)
class InstructionSet:
    name: str
    flags: tuple[str, ...]
    feature: str | None = None  # the macro by which a compiler says that a processor has it


_IS_ARM = platform.machine() in ("arm64", "aarch64")
# Tuned for Zen, gcc keeps integers in the vector registers that the kernels need.
NATIVE = InstructionSet(
    "native", ("-mcpu=native",) if _IS_ARM else ("-march=native", "-mtune=generic")
)
INSTRUCTION_SETS = {
    each.name: each
    for each in (
        NATIVE,
        InstructionSet("avx512", ("-mavx512f", "-mavx512bw", "-mfma"), "__AVX512BW__"),
        InstructionSet("avx2", ("-mavx2", "-mfma"), "__AVX2__"),
        InstructionSet("neon", (), "__aarch64__"),
        *(InstructionSet(f"portable{n}", (f"-DACC_PORTABLE_LANES={n}",)) for n in (4, 8, 16)),
    )
}


def instruction_set() -> InstructionSet:
    """The one that `ACC_CPU_ISA` selects."""
    name = os.environ.get("ACC_CPU_ISA") or NATIVE.name
    if name not in INSTRUCTION_SETS:
        raise UsageError(
            f"ACC_CPU_ISA is {name!r}", hint=f"choose from {', '.join(INSTRUCTION_SETS)}"
        )
    return INSTRUCTION_SETS[name]


@dataclass(frozen=True)
class Vectors:
    lanes: int
    in_a_panel: int  # at most
    speedups: Mapping[str, float] = field(hash=False)  # of each narrow tile, over fp32's

    @classmethod
    def of(cls, macros: Mapping[str, str]) -> Vectors:
        """From the macros that a compiler has after it reads target.h."""
        speedups = {name: float(macros[f"{name.upper()}_SPEEDUP"]) for name in ("bf16", "int8")}
        return cls(int(macros["LANES"]), int(macros["TILE_VECTORS"]), speedups)

    def panel_for(self, channels: int) -> int:
        """The width that covers the channels in the fewest panels, with the least padding."""
        vectors = -(-channels // self.lanes)
        return -(-vectors // -(-vectors // self.in_a_panel)) * self.lanes
