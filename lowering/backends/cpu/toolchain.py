"""The C compiler, and the libraries that it builds."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from acc.errors import BuildError
from lowering.backends.cpu import disk_cache, target
from lowering.backends.cpu.disk_cache import cached, digest
from lowering.backends.cpu.headers import KERNELS, NARROW_KERNELS

# Hidden, because libgomp has an `acc_wait` of its own, for OpenACC.
FLAGS = (
    "-std=gnu11",
    "-O2",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-Wno-psabi",
)
# Generated arithmetic rounds and wraps as eager's does, one op at a time.
LOOP_FLAGS = ("-ffp-contract=off", "-fwrapv")
STEP_FLAGS = ("-O0",)  # the steps only fill in structs, and optimizing them takes seconds
_INSTALL = (
    "install one (Debian and Ubuntu: apt install gcc; Fedora: dnf install gcc; macOS: "
    "xcode-select --install), or point CC at yours"
)
_libraries: dict[Path, ctypes.CDLL] = {}


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]  # the compiler and its flags
    vectors: target.Vectors
    identity: str  # all that the built code depends on, apart from the generated source

    def __str__(self) -> str:
        options = (word for word in self.command if word not in FLAGS)
        return f"{shlex.join(options)}, cached in {disk_cache.folder()}"

    def library(self, loops: str, steps: str, *, is_narrow: bool = False) -> ctypes.CDLL:
        """Compile generated code, link it with the kernels, and load it. The narrow kernels are
        compiled only for a program that has one."""
        folder = disk_cache.folder()

        def build(out: Path) -> None:
            def compiled(name: str, source: str, options: tuple[str, ...]) -> Path:
                (file := out.with_name(f"{name}.c")).write_text(source, encoding="utf-8")
                built = file.with_suffix(".o")
                _run(*self.command, *options, f"-I{KERNELS}", "-c", file, "-o", built)
                return built

            with ThreadPoolExecutor() as pool:
                parts = ("loops", "steps"), (loops, steps), (LOOP_FLAGS, STEP_FLAGS)
                generated, kernels = pool.map(compiled, *parts), kernel_objects(self, folder)
                if is_narrow:
                    kernels = kernels | kernel_objects(self, folder, NARROW_KERNELS)
                for name, content in kernels.items():
                    out.with_name(name).write_bytes(content)
                objects = [*generated, *map(out.with_name, kernels)]
            _run(*self.command, "-shared", "-o", out, *objects, "-lm")

        # Blocks of one structure differ only in the comments that name their nodes.
        code = (re.sub(r"(?m)^ *//.*", "", source) for source in (loops, steps))
        path = folder / f"program-{digest(self.identity, *LOOP_FLAGS, *STEP_FLAGS, *code)}.so"
        if path not in _libraries:
            _libraries.setdefault(path, cached(path, build, _loaded))
        return _libraries[path]


@functools.lru_cache(4)
def kernel_objects(tools: Toolchain, folder: Path, sources: Path = KERNELS) -> dict[str, bytes]:
    """The hand-written kernels by their names in that cache, built once for each machine."""

    def built(source: Path) -> tuple[str, bytes]:
        def build(out: Path) -> None:
            _run(*tools.command, "-c", source, "-o", out)

        name = f"{source.stem}-{tools.identity}.o"
        return name, cached(folder / name, build, Path.read_bytes)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(pool.map(built, sorted(sources.glob("*.c"))))


def _loaded(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        path.stat()  # if it has just been removed, the cache builds it again
        hint = "set ACC_CACHE_DIR to a folder from which code may run"
        raise BuildError(f"the built library cannot be loaded: {error}", hint=hint) from error


def toolchain() -> Toolchain:
    """The one that `CC` and `ACC_CPU_ISA` select."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["cc", "gcc", "clang"]
    for name in names:
        program, *options = [name] if os.path.exists(name) else shlex.split(name)
        if path := shutil.which(program):
            return _toolchain((path, *options), target.instruction_set())
    raise BuildError(
        f"the cpu backend needs a C compiler, and found no {' or '.join(names)}", hint=_INSTALL
    )


@functools.cache
def _toolchain(compiler: tuple[str, ...], isa: target.InstructionSet) -> Toolchain:
    if isa.feature and isa.feature not in _macros(*compiler, *target.NATIVE.flags):
        raise BuildError(f"ACC_CPU_ISA is {isa.name}, which this processor lacks", hint="unset it")
    command = (*compiler, *FLAGS, *isa.flags)
    macros = _macros(*command)  # they name the compiler's version, and every feature in use
    sources = [path.read_text(encoding="utf-8") for path in sorted(KERNELS.rglob("*.[ch]"))]
    identity = digest(*command, repr(sorted(macros.items())), *sources)
    return Toolchain(command, target.Vectors.of(macros), identity)


def _macros(*command: str) -> dict[str, str]:
    text = _run(*command, "-dM", "-E", KERNELS / "target.h")
    return dict(re.findall(r"#define (\S+) ?(.*)", text))


def _run(*command: str | Path) -> str:
    words = [str(word) for word in command]
    # No pipes, not even the one that closing descriptors takes. A child that another thread forks
    # meanwhile would hold them open, and this would wait for it to exit.
    with tempfile.TemporaryFile() as output:
        try:
            status = subprocess.call(words, stdout=output, stderr=output, close_fds=False)
        except OSError as error:
            raise BuildError(f"the C compiler cannot be run: {error}", hint=_INSTALL) from error
        output.seek(0)
        text = output.read().decode(errors="replace")
    if status:
        raise BuildError(
            f"the C compiler failed:\n  {shlex.join(words)}\n{text[-4000:]}",
            hint='check CC and the free space in the cache, or use backend="reference"',
        )
    return text
