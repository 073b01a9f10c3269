"""The tensors that go in and out of an exported model, by name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from acc.calls.convention import Convention
from acc.calls.patterns import ContainerPattern, TensorPattern
from acc.calls.results import Build, Output
from acc.ir.structure import Path


@dataclass(frozen=True)
class Terminal:
    name: str
    node: fx.Node
    feeds: int | None = None  # of an output: the input that it is on the next call
    initial: Tensor | None = None  # of an input that the model kept for itself


def parts_in(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A pattern of arguments or a template of results, and then all that is in it, in order."""
    yield path, tree
    if isinstance(tree, ContainerPattern | Build):
        fields = getattr(tree.cls, "_fields", None)
        for key, part in tree.parts.items():
            yield from parts_in(part, (*path, fields[key] if fields else getattr(key, "name", key)))


def arguments_of(convention: Convention) -> list[tuple[Path, Any]]:
    return [part for name, each in convention.patterns.items() for part in parts_in(each, (name,))]


def tensor_names(parts: Iterable[tuple[Path, Any]]) -> list[str]:
    return [name_of(path) for path, part in parts if isinstance(part, TensorPattern | Output)]


def name_of(path: Path) -> str:
    steps = path if path and isinstance(path[0], str) else ("output", *path)
    return re.sub(r"\W", "_", "_".join(map(str, steps)))


def unique(names: Iterable[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "_"
        taken[name] = None
    return list(taken)
