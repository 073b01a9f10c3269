"""The shared library of an export."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lowering.backends.cpu import toolchain
from lowering.backends.cpu.export import texts
from lowering.backends.cpu.headers import KERNELS


def link(
    folder: Path, name: str, tools: toolchain.Toolchain, folders: Sequence[Path]
) -> tuple[list[Path], set[str]]:
    """Build it with the kernels that the cache has, and with only its API visible. Returns the
    sources of the kernels that it needs, and its other global names."""
    source = folder / "src"
    options = dict.fromkeys(source.glob("runtime/*.c"), ()) | {
        source / "interface.c": toolchain.LOOP_FLAGS,
        source / "loops.c": (*tools.isa.flags, *toolchain.LOOP_FLAGS),
        source / "steps.c": (*tools.isa.flags, *toolchain.STEP_FLAGS),
    }
    with tempfile.TemporaryDirectory() as workshop, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compiled(file: Path) -> Path:
            out = Path(workshop, f"own-{file.stem}.o")
            flags = (*options[file], f"-I{source / 'kernels'}", f"-ffile-prefix-map={folder}=.")
            tools.run(*flags, "-c", file, "-o", out, is_plain=True)
            return out

        own, kernels = pool.map(compiled, options), {}
        sources = {path.stem: path.relative_to(KERNELS) for path in KERNELS.rglob("*.c")}
        for file, content in tools.kernels(folders).items():
            Path(workshop, file).write_bytes(content)
            kernels[Path(workshop, file)] = sources[file.rpartition("-")[0]]
        objects, symbols = _needed(list(own), list(kernels), tools)
        public = symbols.intersection(re.findall(r"(\w+)\(", texts.template("model.h", name)))
        script = Path(workshop, "visible")
        script.write_text(f"{{ global: {'; '.join(sorted(public))}; local: *; }};")
        linking = ["-Xlinker", f"--version-script={script}", f"-Wl,-soname,lib{name}.so"]
        tools.run("-shared", *linking, "-o", folder / f"lib{name}.so", *objects, "-lm", "-pthread")
    return sorted(kernels[file] for file in objects if file in kernels), symbols - public


def _needed(
    own: list[Path], kernels: list[Path], tools: toolchain.Toolchain
) -> tuple[list[Path], set[str]]:
    """The files that a linker would take from an archive, after `own`, and what they define."""
    listed = tools.symbols([*own, *kernels])
    homes = {symbol: file for file, symbol, is_defined in listed if is_defined}
    files = list(own)
    for user in files:
        used = (homes.get(symbol) for file, symbol, _ in listed if file == user)
        files += [file for file in dict.fromkeys(used) if file and file not in files]
    return files, {s for s, file in homes.items() if file in files and not s.startswith("_")}
