"""The folder of an exported model."""

from __future__ import annotations

import itertools
import keyword
import os
import re
import shutil
import sys
from pathlib import Path

import torch

from acc.arguments import usage_error
from acc.calls import autocast
from acc.errors import BuildError
from lowering.artifact import files
from lowering.artifact.recipe import Recipe
from lowering.backends.cpu import toolchain
from lowering.backends.cpu.export import texts
from lowering.backends.cpu.export.builder import built
from lowering.backends.cpu.export.interface import Interface
from lowering.backends.cpu.export.linking import link
from lowering.backends.cpu.export.texts import RUNTIME
from lowering.backends.cpu.export.weights import write_weights
from lowering.backends.cpu.headers import KERNELS
from lowering.backends.cpu.target import TARGETS
from lowering.build.pipeline import progress
from lowering.export.whole import whole_of
from lowering.kit.backend import Backend
from lowering.kit.weights import Weights

_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")
# By Python, by C's libraries and the names in them, or by CMake.
_TAKEN = {*sys.stdlib_module_names, *keyword.kwlist, "numpy", "acc", "example"}
_TAKEN |= {"c", "m", "pthread", "sem", "shm", "mq", "stdio", "stdlib", "stdint", "stddef"}
_TAKEN |= {"all", "clean", "help", "install"}


def write_library(
    recipe: Recipe, backend: Backend, path: files.StrPath, name: str | None, target: str | None
) -> None:
    folder, name, tools = checked_request(path, name, target)
    whole = whole_of(recipe, backend)
    builder = built(whole, backend, tools)
    interface, sources = Interface(whole, builder, name), builder.sources
    with files.filling(folder) as draft:
        progress.info("writing the weights")
        weights = Weights(whole.module)
        tensors = itertools.chain(
            (array.source(weights) for array in builder.weights),
            (each.initial for each in whole.inputs if each.initial is not None),
        )
        program = f"{tools.isa.name}\0{sources.loops}\0{sources.steps}"
        with torch.no_grad(), autocast.switched(autocast.settings(), on=False):
            stored = write_weights(draft / f"{name}.weights", tensors, program)
        written = {
            f"{name}.h": texts.header(whole, name, tools),
            f"{name}.py": texts.template("model.py", name),
            "example.c": texts.template("example.c", name),
            "src/interface.c": interface.source(stored, tools.isa),
            "src/loops.c": f"{texts.form_check(tools)}{sources.loops}\n",
            "src/steps.c": sources.steps,
        }
        for file in (RUNTIME / "src").iterdir():
            written[f"src/runtime/{file.name}"] = texts.template(f"src/{file.name}", name)
        for file in KERNELS.rglob("*.h"):
            written[f"src/kernels/{file.relative_to(KERNELS)}"] = file.read_text(encoding="utf-8")
        _write(draft, written)
        progress.info("compiling for %s", tools.isa.name)
        kernels, symbols = link(draft, name, tools)
        for kernel in kernels:
            (draft / "src/kernels" / kernel).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(KERNELS / kernel, draft / "src/kernels" / kernel)
        cmake, prefixes = texts.cmake(name, tools, kernels), texts.prefixes(name, symbols)
        _write(draft, {"CMakeLists.txt": cmake, "src/prefixes.h": prefixes})


def checked_request(
    path: files.StrPath, name: str | None, target: str | None
) -> tuple[Path, str, toolchain.Toolchain]:
    """Call it before long work, to refuse a bad request early."""
    folder = files.writable_folder(path)
    name = _checked_name(name, folder)
    _refuse_to_overwrite(folder, name)
    return folder, name, _tools_for(target)


def _checked_name(name: str | None, folder: Path) -> str:
    if name is None:
        words = "_".join(re.findall("[a-z0-9]+", folder.name.lower()))[:50]
        is_usable = _NAME.fullmatch(words) and words not in _TAKEN and not words.startswith("acc_")
        return words if is_usable else f"model_{words}".rstrip("_")
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        hint = "use up to 64 lower-case letters, digits and underscores, starting with a letter"
        raise usage_error(f"{name!r} cannot be the name of a library", hint)
    if name in _TAKEN or name.startswith("acc_"):
        raise usage_error(f"the name {name!r} is taken in C, Python or CMake", "choose another")
    return name


def _tools_for(target: str | None) -> toolchain.Toolchain:
    if not (target is None or (isinstance(target, str) and target in TARGETS)):
        raise usage_error(f"there is no target {target!r}", f"choose from {', '.join(TARGETS)}")
    tools = toolchain.for_target(target)
    if "__linux__" not in tools.macros:
        raise BuildError("a library can be exported only for Linux", hint="use `save`")
    return tools


def _refuse_to_overwrite(folder: Path, name: str) -> None:
    """Only an earlier export's files are replaced."""
    mark = (RUNTIME / "CMakeLists.txt").read_bytes().partition(b"\n")[0]
    own = [f"{name}.h", f"{name}.py", f"{name}.weights", f"lib{name}.so"]
    cmake = folder / "CMakeLists.txt"
    earlier = cmake.read_bytes() if os.path.isfile(cmake) and os.access(cmake, os.R_OK) else b""
    if earlier.startswith(mark) and f"project({name} C)".encode() in earlier:
        return
    for entry in (*own, "CMakeLists.txt", "example.c", "src"):
        if os.path.lexists(folder / entry):
            what = f"{str(folder)!r} has a {entry} that is not from an export named {name}"
            raise usage_error(what, "give each model a folder of its own")


def _write(folder: Path, contents: dict[str, str]) -> None:
    for file, text in contents.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(text, encoding="utf-8")
