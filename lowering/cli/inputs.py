"""The calls that a command line or a suite describes."""

from __future__ import annotations

import glob
import inspect
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from acc.calls.convention import signature_of
from acc.errors import AccError, UsageError
from acc.ir import structure
from acc.torch_private import ambient
from lowering.artifact import container, files
from lowering.cli import arrays, media
from lowering.runtime.verify import Call

MAX_FILES = 1000  # in one folder or glob, since all their calls are held at once

_SUFFIXES = (*arrays.READERS, *media.READERS)
_TEXT = "text:"
_SHAPE = re.compile(
    r"(?P<sizes>[0-9]+([x,][0-9]+)*,?|scalar)(:(?P<dtype>\w+)(:(?P<end>[0-9]{1,18}))?)?"
)
_DTYPES = "float32 float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()
_ALIASES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int64",
}


@dataclass(frozen=True)
class Input:
    """A shape, a sentence or one file, and the argument that it is for, if one was named."""

    name: str
    text: str  # a file's is its path from the suite
    path: Path | None = None

    @property
    def is_drawn(self) -> bool:
        return self.path is None and not self.text.startswith(_TEXT)

    def __str__(self) -> str:
        return f"{self.name}={self.text}" if self.name else self.text


def expanded(specs: Sequence[str], folder: Path) -> list[list[Input]]:
    """The inputs of each call. Each file of a folder or a glob is for a call of its own."""
    columns = [_alternatives(spec, folder) for spec in specs]
    count = max(map(len, columns), default=1)
    for spec, column in zip(specs, columns, strict=True):
        if len(column) not in (1, count):
            what = f"{spec} has {len(column)} files, and another input {count}"
            raise UsageError(what, hint="give each input as many files, or one")
    return [[column[index % len(column)] for column in columns] for index in range(count)]


def _alternatives(spec: str, folder: Path) -> list[Input]:
    name, text = "", spec
    if re.match(r"\w+=", spec) and not _matches(spec, folder):  # as split=val/x.npy may
        name, _, text = spec.partition("=")
    if text.startswith(_TEXT) or _as_shape(text):
        return [Input(name, text)]
    if len(paths := _matches(text, folder) if text else []) > MAX_FILES:
        raise UsageError(f"{text} has over {MAX_FILES} files", hint="choose some with a glob")
    if paths:
        return [Input(name, os.path.relpath(path, folder), path) for path in paths]
    if Path(text).suffix.lower() in _SUFFIXES:
        raise UsageError(f"cannot read {spec}: there is no such file", hint="check the path")
    raise UsageError(
        f"the input {text!r} is neither a shape nor a file, a folder or a glob of inputs",
        hint=f"write 1x3x224x224, 1,128:int64 or {_TEXT}Hello; files are {' '.join(_SUFFIXES)}",
    )


def _matches(text: str, folder: Path) -> list[Path]:
    """The files that acc can read there, in order, but for hidden ones."""
    path = folder / files.as_path(text)
    if os.path.isfile(path):
        found = [path]
    else:
        root, pattern = (path, "**") if os.path.isdir(path) else (folder, os.path.expanduser(text))
        found = [root / name for name in glob.glob(pattern, root_dir=root, recursive=True)]
    return sorted(file for file in found if file.suffix.lower() in _SUFFIXES and file.is_file())


def _as_shape(text: str) -> re.Match[str] | None:
    if re.search(r"\d[\s()\[\]]+\d", text):  # or "2x3 2x3" would be 2x32x3
        return None
    return _SHAPE.fullmatch(re.sub(r"[\s()\[\]]", "", text).lower().replace("\u00d7", "x"))


def call_of(
    model: Any, inputs: Sequence[Input], prepare: media.Preprocessing, seed: int = 0
) -> Call:
    generator = torch.Generator().manual_seed(seed)
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for each in inputs:
        for key, value in (
            [(each.name, _drawn(each.text, generator))]
            if each.is_drawn
            else _read(model, each, prepare)
        ):
            if key:
                kwargs[key] = value
            else:
                args.append(value)
    return args, kwargs


def _read(model: Any, given: Input, prepare: media.Preprocessing) -> list[tuple[str, Any]]:
    """Arguments, each with its keyword or "". Decoders fail in every way on a damaged file."""
    suffix = given.path.suffix.lower() if given.path else ""
    try:
        if given.path is None:
            members = arrays.held(media.sentences([given.text.removeprefix(_TEXT)], prepare))
        elif suffix in media.READERS:
            members = arrays.held(media.READERS[suffix](given.path, prepare))
        else:
            members = arrays.READERS[suffix](given.path)
        return [
            (key, _for(model, members[at]())) for key, at in _chosen(model, given.name, members)
        ]
    except Exception as error:
        if isinstance(error, AccError):
            raise UsageError(f"cannot read {given.text}: {error.what}", hint=error.hint) from error
        why = getattr(error, "strerror", None) or str(error).partition("\n")[0] or repr(error)
        hint = "check that the file is whole, and is what its name says"
        raise UsageError(f"cannot read {given.text}: {why}", hint=hint) from error


def _chosen(model: Any, name: str, members: arrays.Members) -> Iterator[tuple[str, str | int]]:
    """Which member is for which keyword. Those that the model does not take are left out."""
    parameters = signature_of(model, {}).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    taken = {key.lower(): key for key in ([name] if name else parameters)}
    named = {key: taken.get(key.lower()) for key in members if isinstance(key, str)}
    places = [key for key in members if isinstance(key, int)]
    # The **kwargs of transformers' models are for options, and not for more inputs.
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds and not hasattr(model, "main_input_name")
    if takes_any and len(named) > 1 and not name:
        named = {key: keyword or key for key, keyword in named.items() if _is_data(members[key])}
    matched: list[tuple[Any, str]] = [
        (key if key in parameters else keyword, key) for key, keyword in named.items() if keyword
    ]
    if not (matched or places) and len(data := [k for k in named if _is_data(members[k])]) == 1:
        yield name, data[0]
    elif name and (matched or len(places) == 1):
        yield name, matched[0][1] if matched else places[0]
    elif not name and (matched or places):
        yield from (("", place) for place in places)
        yield from matched
    else:
        hint = f"name its tensors as the model does: {', '.join(parameters)}"
        has = ", ".join(map(str, members)) or "nothing"
        raise UsageError(f"it has {has}" + f", and {name} takes one" * bool(name), hint=hint)


def _is_data(member: Any) -> bool:
    try:
        return bool(structure.tensors_in(member()))
    except ValueError:  # strings or objects
        return False


def _for(model: Any, value: Any) -> Any:
    """NumPy's float64 becomes the dtype of the model's weights."""
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    dtypes = {weight.dtype for weight in weights if weight.is_floating_point()}

    def cast(leaf: Any) -> Any:
        is_wide = isinstance(leaf, Tensor) and leaf.dtype == torch.float64 and len(dtypes) == 1
        return leaf.to(*dtypes) if is_wide else leaf

    return structure.map_leaves(value, cast)


def _drawn(text: str, generator: torch.Generator) -> Tensor:
    match: Any = _as_shape(text)
    shape = [int(size) for size in re.findall("[0-9]+", match["sizes"])]
    name = _ALIASES.get(match["dtype"], match["dtype"] or "float32")
    if name not in _DTYPES:
        raise UsageError(
            f"the input {text!r} has an unknown dtype", hint=f"choose from {', '.join(_DTYPES)}"
        )
    dtype, end = getattr(torch, name), int(match["end"] or 2)
    on_meta = ambient.default_device().type == "meta"
    if math.prod(shape) * dtype.itemsize > container.memory_limit() and not on_meta:
        raise UsageError(
            f"the input {text!r} is larger than this machine's memory", hint="check its sizes"
        )
    if dtype.is_floating_point and match["end"]:
        raise UsageError(f"the input {text!r} has a range, and is of floats", hint="leave it out")
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(dtype)
    if not 0 < end <= (2 if dtype == torch.bool else torch.iinfo(dtype).max + 1):
        raise UsageError(
            f"the input {text!r} has a range that {name} cannot hold", hint="change its last number"
        )
    return torch.randint(end, shape, generator=generator).to(dtype)
