"""The C compiler, and the libraries that it builds."""

from __future__ import annotations

import copy
import ctypes
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from acc.errors import BuildError
from lowering.backends.cpu import target
from lowering.backends.cpu.headers import KERNELS
from lowering.kit import disk_cache
from lowering.kit.backend import NoCompilerError
from lowering.kit.disk_cache import cached, digest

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
_SECONDS_TO_RETRY = 60  # after the kernels have failed to build. The disk may have been full
_libraries: dict[Path, ctypes.CDLL] = {}
_failures: dict[tuple[Toolchain, Path, Path], tuple[float, BuildError]] = {}


@dataclass(frozen=True)
class Toolchain:
    compiler: tuple[str, ...]  # empty if it is gone, and only what it built is left in the cache
    isa: target.InstructionSet
    identity: str  # all that the built code depends on, apart from the generated source
    macros: Mapping[str, str] = field(compare=False)  # that it has after it reads target.h

    def __str__(self) -> str:
        return f"{shlex.join((*self.compiler, *self.isa.flags))}, cached in {disk_cache.folder()}"

    @functools.cached_property
    def vectors(self) -> target.Vectors:
        return target.Vectors.of(self.macros)

    @property
    def command(self) -> tuple[str, ...]:
        if not self.compiler:
            raise _no_compiler()
        return (*self.compiler, *FLAGS, *self.isa.flags)

    def kernels(self, folders: Sequence[Path]) -> dict[str, bytes]:
        """Object files by their names: the usual ones, and those of these folders."""
        of_folder = functools.partial(kernel_objects, self, disk_cache.folder())
        with ThreadPoolExecutor() as pool:  # or a core would idle during each one's slowest file
            built = list(pool.map(of_folder, (KERNELS, *folders)))
        return {name: content for objects in built for name, content in objects.items()}

    def run(self, *arguments: str | Path, is_plain: bool = False) -> str:
        """Plain code runs on any processor of the architecture."""
        return _run(*((*self.compiler, *FLAGS) if is_plain else self.command), *arguments)

    def symbols(self, objects: Iterable[Path]) -> tuple[set[str], set[str]]:
        """The global names that these files define, and the others that they use."""
        program = self.run("-print-prog-name=nm").strip()
        listed = re.findall(r"(?m)^(\w+) (\w)\b", _run(program, "-gP", *objects))
        defined = {name for name, kind in listed if kind != "U"}
        return defined, {name for name, _ in listed} - defined

    def library(self, loops: str, steps: str, folders: Sequence[Path] = ()) -> ctypes.CDLL:
        """Compile generated code, link it with the kernels, and load it."""
        folder = disk_cache.folder()

        def build(out: Path) -> None:
            def compiled(name: str, source: str, options: tuple[str, ...]) -> Path:
                (file := out.with_name(f"{name}.c")).write_text(source, encoding="utf-8")
                built = file.with_suffix(".o")
                _run(*self.command, *options, f"-I{KERNELS}", "-c", file, "-o", built)
                return built

            with ThreadPoolExecutor() as pool:
                parts = ("loops", "steps"), (loops, steps), (LOOP_FLAGS, STEP_FLAGS)
                generated, kernels = pool.map(compiled, *parts), self.kernels(folders)
                for name, content in kernels.items():
                    out.with_name(name).write_bytes(content)
                objects = [*generated, *map(out.with_name, kernels)]
            _run(*self.command, "-shared", "-o", out, *objects, "-lm")

        # Blocks of one structure differ only in the comments that name their nodes.
        code = (re.sub(r"(?m)^ *//.*", "", source) for source in (loops, steps))
        path = folder / f"program-{digest(self.identity, *LOOP_FLAGS, *STEP_FLAGS, *code)}.so"
        if path not in _libraries:
            if self.compiler:
                known = json.dumps([self.identity, self.macros], sort_keys=True)
                disk_cache.write(_record_of(self.isa), known.encode())
            elif disk_cache.read(path) is None:
                raise _no_compiler()
            _libraries.setdefault(path, cached(path, build, _loaded))
        return _libraries[path]


@functools.lru_cache(4)
def kernel_objects(tools: Toolchain, folder: Path, sources: Path = KERNELS) -> dict[str, bytes]:
    """The hand-written kernels by their names in that cache, built once for each machine."""
    # `optimize` would otherwise wait for the same failure in each submodule.
    if (failure := _failures.get((tools, folder, sources))) and time.monotonic() < failure[0]:
        raise copy.copy(failure[1])
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            built = functools.partial(kernel_object, tools, folder)
            return dict(pool.map(built, sorted(sources.glob("*.c"))))
    except BuildError as error:
        _failures[tools, folder, sources] = time.monotonic() + _SECONDS_TO_RETRY, copy.copy(error)
        raise


def kernel_object(tools: Toolchain, folder: Path, source: Path) -> tuple[str, bytes]:
    def build(out: Path) -> None:
        tools.run("-c", source, "-o", out)

    name = f"{source.stem}-{tools.identity}.o"
    return name, cached(folder / name, build, Path.read_bytes)


def _loaded(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        path.stat()  # if it has just been removed, the cache builds it again
        hint = "set ACC_CACHE_DIR to a folder from which code may run"
        raise BuildError(f"the built library cannot be loaded: {error}", hint=hint) from error


def toolchain() -> Toolchain:
    """The one that `CC` and `ACC_CPU_ISA` select, or else the last that filled the cache."""
    try:
        return installed()
    except NoCompilerError:
        isa = target.instruction_set()
        if (known := disk_cache.read(_record_of(isa))) is None:
            raise
        return Toolchain((), isa, *json.loads(known))


def installed() -> Toolchain:
    compiler, isa = _compiler(), target.instruction_set()
    if isa.machine and not isa.is_in(_macros(*compiler, *target.NATIVE.flags)):
        raise BuildError(f"ACC_CPU_ISA is {isa.name}, which this processor lacks", hint="unset it")
    return _toolchain(compiler, isa)


def for_target(name: str | None) -> Toolchain:
    """One whose code need not run here. With no name, the best target that this machine has."""
    compiler = _compiler()
    isa = target.TARGETS[name] if name else target.instruction_set()
    if isa is target.NATIVE:
        isa = target.fastest_target(_macros(*compiler, *isa.flags))
    if isa.machine and f"__{isa.machine}__" not in _macros(*compiler):
        if not (cross := shutil.which(program := f"{isa.machine}-linux-gnu-gcc")):
            hint = f"install {program}, or point CC at another compiler for that processor"
            raise BuildError(f"{compiler[0]} does not build for {isa.name}", hint=hint)
        compiler = (cross,)
    return _toolchain(compiler, isa)


def _compiler() -> tuple[str, ...]:
    for name in _compiler_names():
        program, *options = [name] if os.path.exists(name) else shlex.split(name)
        if path := shutil.which(program):
            return (path, *options)
    raise _no_compiler()


def _compiler_names() -> list[str]:
    return [os.environ["CC"]] if os.environ.get("CC", "").strip() else ["cc", "gcc", "clang"]


def _no_compiler() -> NoCompilerError:
    names = " or ".join(_compiler_names())
    what = f"the cpu backend needs a C compiler, and found no {names}"
    return NoCompilerError(what, hint=_INSTALL)


@functools.cache
def _toolchain(compiler: tuple[str, ...], isa: target.InstructionSet) -> Toolchain:
    command = (*compiler, *FLAGS, *isa.flags)
    macros = _macros(*command)  # they name the compiler's version, and every feature in use
    identity = digest(*command, repr(sorted(macros.items())), _version_of_kernels())
    return Toolchain(compiler, isa, identity, macros)


def _record_of(isa: target.InstructionSet) -> Path:
    key = digest(isa.name, target.processor_for(isa), *FLAGS, _version_of_kernels())
    return disk_cache.folder() / f"toolchain-{key}.json"


@functools.cache
def _version_of_kernels() -> str:
    return digest(*(path.read_text(encoding="utf-8") for path in sorted(KERNELS.rglob("*.[ch]"))))


@functools.cache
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
