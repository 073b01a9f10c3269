"""The C compiler, the instruction set, and the on-disk cache of what they have built."""

from __future__ import annotations

import atexit
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from acc.errors import BuildError, UsageError

KERNELS = Path(__file__).with_name("kernels")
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
_IS_ARM = platform.machine() in ("arm64", "aarch64")
INSTRUCTION_SETS = {
    # Tuned for Zen, gcc keeps integers in the vector registers that the kernels need.
    "native": ("-mcpu=native",) if _IS_ARM else ("-march=native", "-mtune=generic"),
    "avx512": ("-mavx512f", "-mfma"),
    "avx2": ("-mavx2", "-mfma"),
    "neon": (),
    **{f"portable{lanes}": (f"-DACC_PORTABLE_LANES={lanes}",) for lanes in (4, 8, 16)},
}
# The macro by which a compiler says that this processor has an instruction set.
_FEATURES = {"avx512": "__AVX512F__", "avx2": "__AVX2__", "neon": "__aarch64__"}
_INSTALL = (
    "install one (Debian and Ubuntu: apt install gcc; Fedora: dnf install gcc; macOS: "
    "xcode-select --install), or point CC at yours"
)
_DIGEST_BYTES = 32


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]  # the compiler and its flags
    identity: str  # all that the built code depends on, apart from the generated source

    def __str__(self) -> str:
        options = (word for word in self.command if word not in FLAGS)
        return f"{shlex.join(options)}, cached in {cache_folder()}"

    def kernel_objects(self) -> list[Path]:
        """The hand-written kernels, built once for each machine."""

        def build(source: Path) -> Path:
            name = f"{source.stem}-{_digest(self.identity)}.o"
            return _cached(name, lambda out: _run(*self.command, "-c", source, "-o", out))

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(build, sorted(KERNELS.glob("*.c"))))

    def library(self, loops: str = "", steps: str = "") -> ctypes.CDLL:
        """Compile generated code, link it with the kernels, and load it."""

        def build(out: Path) -> None:
            def compiled(name: str, source: str, options: tuple[str, ...]) -> Path:
                (file := out.with_name(f"{name}.c")).write_text(source, encoding="utf-8")
                _run(
                    *self.command,
                    *options,
                    f"-I{KERNELS}",
                    "-c",
                    file,
                    "-o",
                    file.with_suffix(".o"),
                )
                return file.with_suffix(".o")

            with ThreadPoolExecutor() as pool:
                parts = ("loops", "steps"), (loops, steps), (LOOP_FLAGS, STEP_FLAGS)
                objects = [*pool.map(compiled, *parts), *self.kernel_objects()]
            _run(*self.command, "-shared", "-o", out, *objects, "-lm")

        name = f"program-{_digest(self.identity, *LOOP_FLAGS, *STEP_FLAGS, loops, steps)}.so"
        path = _cached(name, build)
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            hint = "set ACC_CACHE_DIR to a folder from which code may run"
            raise BuildError(f"the built library cannot be loaded: {error}", hint=hint) from error


def toolchain() -> Toolchain:
    """The one that `CC` and `ACC_CPU_ISA` select."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["cc", "gcc", "clang"]
    for name in names:
        program, *options = [name] if os.path.exists(name) else shlex.split(name)
        if path := shutil.which(program):
            return _toolchain((path, *options), os.environ.get("ACC_CPU_ISA") or "native")
    raise BuildError(
        f"the cpu backend needs a C compiler, and found no {' or '.join(names)}", hint=_INSTALL
    )


@functools.cache
def _toolchain(compiler: tuple[str, ...], isa: str) -> Toolchain:
    if isa not in INSTRUCTION_SETS:
        raise UsageError(
            f"ACC_CPU_ISA is {isa!r}", hint=f"choose from {', '.join(INSTRUCTION_SETS)}"
        )
    # The macros name the compiler's version and every feature of this processor.
    macros = _run(*compiler, *INSTRUCTION_SETS["native"], "-dM", "-E", "-x", "c", os.devnull)
    if _FEATURES.get(isa, "") not in macros:
        raise BuildError(f"ACC_CPU_ISA is {isa}, which this processor lacks", hint="unset it")
    command = (*compiler, *FLAGS, *INSTRUCTION_SETS[isa])
    sources = [path.read_text(encoding="utf-8") for path in sorted(KERNELS.glob("*.[ch]"))]
    return Toolchain(command, _digest(*command, *sorted(macros.splitlines()), *sources))


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def _run(*command: str | Path) -> str:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(f"the C compiler cannot be run: {error}", hint=_INSTALL) from error
    if done.returncode:
        raise BuildError(
            f"the C compiler failed:\n  {shlex.join(words)}\n{done.stderr[-4000:]}",
            hint='check CC and the free space in the cache, or use backend="reference"',
        )
    return done.stdout


def _cached(name: str, build: Callable[[Path], object]) -> Path:
    """The cache's file of that name, built if it is missing or damaged.

    A file is built in a private folder and renamed into place, so other processes see all of it
    or nothing, and need no lock. It ends in its own checksum, because loading a truncated
    library would kill the process.
    """
    if _is_whole(path := cache_folder() / name):
        return path
    try:
        return _build_into(path, build)
    except OSError as error:
        if _is_whole(spare := _spare_folder() / name):
            return spare
        warnings.warn(f"acc cannot write its cache, so builds are not kept: {error}", stacklevel=1)
        return _build_into(spare, build)


def _is_whole(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def _build_into(path: Path, build: Callable[[Path], object]) -> Path:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="building-", dir=path.parent) as folder:
        build(draft := Path(folder, path.name))
        content = draft.read_bytes()
        draft.write_bytes(content + hashlib.sha256(content).digest())
        draft.replace(path)
    return path


def cache_folder() -> Path:
    if chosen := os.environ.get("ACC_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "acc")


@functools.cache
def _spare_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="acc-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
