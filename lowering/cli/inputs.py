"""The tensors, and the dynamic sizes, that a command line or a suite describes."""

from __future__ import annotations

import inspect
import math
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acc.calls.convention import name_arguments, signature_of
from acc.errors import UsageError
from lowering.artifact import container, tensors
from lowering.runtime.verify import Call

_FILES = (".npz", ".npy", ".safetensors")
_SHAPE = re.compile(
    r"(?P<sizes>[0-9]+([x,][0-9]+)*,?|scalar)(:(?P<dtype>\w+)(:(?P<end>[0-9]{1,18}))?)?"
)
_DIM = re.compile(
    r"((?P<argument>\w+)\.)?(?P<dim>-?[0-9]{1,3})=(?P<name>[A-Za-z_]\w*)(:(?P<max>[0-9]{1,18}))?"
)
_DTYPES = "float32 float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()
_ALIASES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int64",
}


def call_of(model: Any, specs: Sequence[str], folder: Path, seed: int = 0) -> Call:
    """Tensors from a file are keyword arguments if the model has them all by name."""
    generator = torch.Generator().manual_seed(seed)
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for spec in specs:
        name, _, text = spec.partition("=") if re.match(r"\w+=", spec) else ("", "", spec)
        found = _read(folder / text) if text.endswith(_FILES) else {"": _drawn(text, generator)}
        if name and len(found) == 1:
            kwargs[name] = next(iter(found.values()))
        elif name:
            raise UsageError(
                f"{text} has {len(found)} tensors, and {name} takes one", hint=f"leave out {name}="
            )
        elif _are_arguments(model, list(found)):
            kwargs |= found
        elif len(found) == 1 or all(re.fullmatch(r"arr_\d+", key) for key in found):
            args += found.values()
        else:
            takes = ", ".join(signature_of(model, {}).parameters)
            raise UsageError(
                f"{text} has {', '.join(found)}",
                hint=f"name its tensors as the model does: {takes}",
            )
    return args, kwargs


def files_in(specs: Sequence[str], folder: Path) -> list[str]:
    """The files of tensors that are named, or are in a folder that is, by their full paths."""
    found = []
    for spec in specs:
        path = (folder / spec).absolute()
        listed = sorted(path.iterdir()) if path.is_dir() else [path]
        if not (named := [str(file) for file in listed if file.suffix in _FILES]):
            raise UsageError(
                f"{spec!r} is neither a file of tensors nor a folder of such files",
                hint=f"save each call as a {' or '.join(_FILES)} file",
            )
        found += named
    return found


def _are_arguments(model: Any, names: Sequence[str]) -> bool:
    parameters = signature_of(model, {}).parameters
    takes_any = any(p.kind is inspect.Parameter.VAR_KEYWORD for p in parameters.values())
    is_named = all(name and not re.fullmatch(r"arr_\d+", name) for name in names)
    return all(name in parameters for name in names) or (takes_any and is_named and len(names) > 1)


def _drawn(text: str, generator: torch.Generator) -> Tensor:
    if not (
        match := _SHAPE.fullmatch(re.sub(r"[\s()\[\]]", "", text).lower().replace("\u00d7", "x"))
    ):
        raise UsageError(
            f"the input {text!r} is neither a shape nor a file of tensors",
            hint=f"write 1x3x224x224 or 1,128:int64, or name a {' or '.join(_FILES)} file",
        )
    shape = [int(size) for size in re.findall("[0-9]+", match["sizes"])]
    name = _ALIASES.get(match["dtype"], match["dtype"] or "float32")
    if name not in _DTYPES:
        raise UsageError(
            f"the input {text!r} has an unknown dtype", hint=f"choose from {', '.join(_DTYPES)}"
        )
    dtype, end = getattr(torch, name), int(match["end"] or 2)
    on_meta = torch.get_default_device().type == "meta"
    if math.prod(shape) * dtype.itemsize > container.memory_limit() and not on_meta:
        raise UsageError(
            f"the input {text!r} is larger than this machine's memory", hint="check its sizes"
        )
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(dtype)
    if not 0 < end <= (2 if dtype == torch.bool else torch.iinfo(dtype).max + 1):
        raise UsageError(
            f"the input {text!r} has a range that {name} cannot hold", hint="change its last number"
        )
    return torch.randint(end, shape, generator=generator).to(dtype)


def _read(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            with path.open("rb") as stream:
                return tensors.read(stream.read, path.stat().st_size)
        loaded = np.load(path, allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else loaded
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
    except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile) as error:
        why = getattr(error, "strerror", None) or error
        raise UsageError(
            f"cannot read {path}: {why}", hint="name a file of numeric arrays"
        ) from error


def dynamic_shapes(
    model: Any, call: Call, specs: Sequence[str]
) -> dict[str, dict[int, Any]] | None:
    named = name_arguments(signature_of(model, {}), *call)
    found: dict[str, dict[int, Any]] = {}
    for spec in specs:
        if not (match := _DIM.fullmatch(spec.replace(" ", ""))):
            raise UsageError(
                f"{spec!r} does not describe a dynamic size",
                hint="write 0=batch or 0=batch:64 for dim 0 of every input, or x.2=height for one",
            )
        dim, most = int(match["dim"]), int(match["max"]) if match["max"] else None
        if most in (0, 1):
            raise UsageError(f"{spec!r} leaves the size no room to vary", hint="raise its maximum")
        having = [
            name for name, x in named.items() if isinstance(x, Tensor) and -x.dim() <= dim < x.dim()
        ]
        if not (names := [match["argument"]] if match["argument"] else having):
            raise UsageError(f"no input has the dim that {spec!r} names", hint="dims count from 0")
        for name in names:
            found.setdefault(name, {})[dim] = torch.export.Dim(match["name"], max=most)
    return found or None
