"""A small program that shows a backend's fault without the model."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from acc.ir import facts, metadata
from lowering.artifact import files
from lowering.artifact.portable import home_of
from lowering.kit.backend import Backend
from lowering.runtime.verify import Tolerances
from passes.core import analysis

_SCRIPT = '''\
"""Fails for as long as the backend disagrees with PyTorch on these ops."""

{imports}

TENSORS = torch.load(Path(__file__).with_name({tensors!r}), weights_only=True)
WEIGHTS, INPUTS = TENSORS["weights"], TENSORS["inputs"]


def ops({parameters}):
{body}


{backend}
lowered = lower(ops, INPUTS, backend=backend, precision={precision!r}, verify=False)
assert_agrees(ops, lowered, [tuple(INPUTS)], tolerance={tolerance})
print("The backend agrees with PyTorch.")
'''
_IMPORTS = """\
from pathlib import Path

import torch

from acc import acc_ops
from lowering import assert_agrees, lower"""


def write(
    path: Path,
    nodes: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
    values: Mapping[fx.Node, Any],
    backend: Backend,
    precision: str | None,
    tolerances: Tolerances,
) -> None:
    """Every name in the script is ours. The user's appear only in `ascii()`'s quotes."""
    names = {node: f"v{index}" for index, node in enumerate(nodes)}
    inputs: list[Tensor] = []
    weights: list[Tensor] = []

    def spelled(value: Any, *, constant: bool = False) -> str:
        if isinstance(value, fx.Node):
            if value not in names:
                names[value] = spelled(values[value], constant=analysis.is_constant(value))
            return names[value]
        if isinstance(value, Tensor):
            (held := weights if constant else inputs).append(value.detach().clone())
            return f"WEIGHTS[{len(held) - 1}]" if constant else f"x{len(held) - 1}"
        if isinstance(value, tuple | list):
            items = ", ".join(spelled(item, constant=constant) for item in value)
            return (
                f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
            )
        if isinstance(value, dict):
            return f"{{{', '.join(f'{key!a}: {spelled(item)}' for key, item in value.items())}}}"
        if isinstance(value, slice):
            return f"slice{spelled((value.start, value.stop, value.step))}"
        if isinstance(value, float | complex) and not math.isfinite(abs(value)):
            return f"{type(value).__name__}({str(value)!r})"
        return f"torch.device({str(value)!r})" if isinstance(value, torch.device) else ascii(value)

    body = []
    for node in nodes:
        arguments = ", ".join(f"{name}={spelled(value)}" for name, value in node.kwargs.items())
        body.append(f"# {str(facts.source[node])!a}")
        body.append(f"{names[node]} = acc_ops.{metadata.target_name(node)}({arguments})")
    body.append(f"return {spelled(list(outputs))}")

    tensors = path.with_name(f"{path.name.removesuffix('.py')}.pt")
    with files.replacing(tensors) as stream:
        torch.save({"inputs": inputs, "weights": weights}, stream)
    modules, finder = _finder(backend)
    dtypes = {analysis.dtype_of(node) for node in outputs}
    script = _SCRIPT.format(
        imports="".join(f"import {module}\n" for module in modules) + _IMPORTS,
        tensors=tensors.name,
        parameters=", ".join(f"x{index}" for index in range(len(inputs))),
        body="\n".join(f"    {line}" for line in body),
        backend=finder,
        precision=precision,
        tolerance={dtype: value for dtype, value in tolerances.items() if dtype in dtypes},
    )
    files.write_text(path, script)


def _finder(backend: Backend) -> tuple[list[str], str]:
    """The modules to import, and the statements that set `backend`."""
    module_name, name = home_of(backend) or ("__main__", "")
    if module_name.startswith("lowering.backends."):
        return [], f"backend = {backend.name!a}"
    module = sys.modules[module_name]
    if module_name == "__main__" or not getattr(module, "__file__", None):
        return [], f"backend = {backend.name!a}  # if it is not installed, import it here"
    file = Path(str(module.__file__)).resolve()
    if not module.__package__:
        folder = f"sys.path.insert(0, {str(file.parent)!a})"
        return ["runpy", "sys"], f"{folder}\nbackend = runpy.run_path({str(file)!a})[{name!a}]"
    root = file.parents[module_name.count(".") + (file.stem == "__init__")]
    found = f"backend = vars(importlib.import_module({module_name!a}))[{name!a}]"
    return ["importlib", "sys"], f"sys.path.append({str(root)!a})\n{found}"
