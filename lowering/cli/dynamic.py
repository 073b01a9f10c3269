"""The sizes that may vary, as a command line or a suite gives them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from acc.calls.convention import name_arguments, signature_of
from acc.errors import UsageError
from lowering.runtime.verify import Call

Dims = dict[str, dict[int, Any]]  # as `dynamic_shapes`

_DIM = re.compile(
    r"((?P<argument>\w+)\.)?(?P<dim>-?[0-9]{1,3})=(?P<name>[A-Za-z_]\w*)(:(?P<max>[0-9]{1,18}))?"
)


def arguments_of(model: Any, call: Call) -> dict[str, Any]:
    return name_arguments(signature_of(model, {}), *call)


def declared(model: Any, call: Call, specs: Sequence[str]) -> Dims:
    named = arguments_of(model, call)
    found: Dims = {}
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
    return found


def differing(model: Any, calls: Sequence[Call]) -> Dims:
    """The sizes that differ among some calls. Those that are equal in each call are one."""
    first, *_ = named = [arguments_of(model, call) for call in calls]
    found: Dims = {}
    dims: dict[tuple[int, ...], Any] = {}
    for name, tensor in first.items():
        given = [arguments.get(name) for arguments in named]
        alike = [x.shape for x in given if isinstance(x, Tensor) and isinstance(tensor, Tensor)]
        for dim, sizes in enumerate(zip(*alike, strict=False)):
            if len(set(sizes)) > 1:
                symbol = dims.setdefault(sizes, torch.export.Dim(f"size{len(dims)}"))
                found.setdefault(name, {})[dim] = symbol
    return found
