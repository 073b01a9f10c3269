"""The shared library of an export."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lowering.backends.cpu import toolchain
from lowering.backends.cpu.export import texts
from lowering.backends.cpu.headers import KERNELS
from lowering.kit import disk_cache


def link(folder: Path, name: str, tools: toolchain.Toolchain) -> tuple[list[Path], set[str]]:
    """Build it with the kernels that the cache has, and with only its API visible. Returns the
    sources of the kernels that it needs, and its other global names."""
    source = folder / "src"
    own = dict.fromkeys(sorted(source.glob("runtime/*.c")), ()) | {
        source / "interface.c": toolchain.LOOP_FLAGS,
        source / "loops.c": (*tools.isa.flags, *toolchain.LOOP_FLAGS),
        source / "steps.c": (*tools.isa.flags, *toolchain.STEP_FLAGS),
    }
    with tempfile.TemporaryDirectory() as workshop:

        def compiled(file: Path) -> Path:
            out = Path(workshop, f"{file.parent.name}-{file.stem}.o")
            if file in own:
                flags = (*own[file], f"-I{source / 'kernels'}", f"-ffile-prefix-map={folder}=.")
                tools.run(*flags, "-c", file, "-o", out, is_plain=True)
            else:
                out.write_bytes(toolchain.kernel_object(tools, disk_cache.folder(), file)[1])
            return out

        objects, symbols = _with_kernels(list(own), compiled, tools)
        public = symbols.intersection(re.findall(r"(\w+)\(", texts.template("model.h", name)))
        script = Path(workshop, "visible")
        script.write_text(f"{{ global: {'; '.join(sorted(public))}; local: *; }};")
        options = ["-Xlinker", f"--version-script={script}", f"-Wl,-z,defs,-soname,lib{name}.so"]
        options += ["-shared", "-o", str(folder / f"lib{name}.so")]
        tools.run(*options, *objects.values(), "-lm", "-pthread")
    return sorted(file.relative_to(KERNELS) for file in objects.keys() - own), symbols - public


def _with_kernels(
    own: list[Path], compiled: Callable[[Path], Path], tools: toolchain.Toolchain
) -> tuple[dict[Path, Path], set[str]]:
    """The object files, by their sources, and the names that they define.

    A model needs few of the kernels, and compiling them all for a new target takes long.
    """
    rest = {path: path.read_text(encoding="utf-8") for path in sorted(KERNELS.rglob("*.c"))}
    objects: dict[Path, Path] = {}
    batch = own
    while batch:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects |= zip(batch, pool.map(compiled, batch), strict=True)
        defined, missing = tools.symbols(objects.values())
        rest = {path: text for path, text in rest.items() if path not in objects}
        batch = [path for path, text in rest.items() if not missing.isdisjoint(_declared(text))]
        if not batch and any(symbol.startswith("acc_") for symbol in missing):
            batch = list(rest)  # the guess was wrong
    return objects, {symbol for symbol in defined if not symbol.startswith("_")}


def _declared(source: str) -> set[str]:
    """A guess at its global names: those in lines that are not indented, or pasted from them."""
    words = set(re.findall(r"\w+", " ".join(re.findall(r"(?m)^(?!static)\w.*", source))))
    return words | {start + word for start in re.findall(r"(acc_\w*)##", source) for word in words}
