"""A small program that shows a backend's fault without the model."""

from __future__ import annotations

import inspect
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from acc import acc_ops, agreement
from acc.capture.python.reach import is_users_module
from acc.ir import facts, metadata
from lowering.artifact import files
from lowering.artifact.portable import home_of
from lowering.kit.backend import Backend
from passes.core import analysis
from passes.shapes import sizes
from passes.shapes.inference import symbolic

_SCRIPT = '''\
"""Fails for as long as the backend disagrees with PyTorch on these ops."""

import importlib
import sys
from pathlib import Path

import torch

from acc import acc_ops
from lowering import assert_agrees, lower

HERE = Path(__file__).resolve().parent
TENSORS = torch.load(HERE / {tensors!a}, weights_only=True)
WEIGHTS, INPUTS = TENSORS["weights"], TENSORS["inputs"]

{backend}


def ops({parameters}):
{body}


{sample}
lowered = lower(
    ops, sample, backend=backend, dynamic_shapes=dims, precision={precision!r}, verify=False
)
assert_agrees(ops, lowered, [tuple(INPUTS)], {bounds})
print("The backend agrees with PyTorch.")
'''
_STATIC = "sample, dims = INPUTS, None"
_DYNAMIC = """\
# It is built at the sizes that the model was, since the fault may lie in taking those as fixed.
sample = [x.new_full(shape, x.is_floating_point()) for x, shape in zip(INPUTS, {shapes})]
dims = [dict.fromkeys(each, torch.export.Dim.AUTO) for each in {dims}]"""
_OPERATORS = {
    "add": "({} + {})",
    "mul": "({} * {})",
    "floordiv": "({} // {})",
    "min": "torch.sym_min({}, {})",
    "max": "torch.sym_max({}, {})",
}


def write(
    path: Path,
    nodes: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
    values: Mapping[fx.Node, Any],
    backend: Backend,
    precision: str | None,
    tolerances: agreement.Tolerances,
) -> None:
    """Every name in the script is ours. The user's appear only in `ascii()`'s quotes."""
    names = {node: f"v{index}" for index, node in enumerate(nodes)}
    inputs: list[Tensor] = []
    weights: list[Tensor] = []
    operands = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in names)
    given = [x for x in operands if x in facts.tensor_meta and not analysis.is_constant(x)]
    symbols = _symbols(given, operands) if backend.sizes != "static" else {}

    def spelled(value: Any, *, constant: bool = False) -> str:
        if isinstance(value, fx.Node):
            if symbols and sizes.symbols_in(size := symbolic(value)):
                return str(sizes.fold(size, lambda x: symbols.get(x, x), _spelled_operation))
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

    for node in given:  # first, so that they are numbered as `_symbols` has them
        spelled(node)
    body = []
    for node in nodes:
        arguments = ", ".join(f"{name}={spelled(value)}" for name, value in node.kwargs.items())
        body.append(f"# {str(facts.source[node])!a}")
        body.append(f"{names[node]} = {_spelled_op(node)}({arguments})")
    # No backend is asked for a view of an input that goes straight to the caller.
    is_view = {node: node in facts.aliases and metadata.is_tensor(node) for node in outputs}
    body.append(f"return [{', '.join(names[n] + '.clone()' * is_view[n] for n in outputs)}]")

    tensors = path.with_name(f"{path.name.removesuffix('.py')}.pt")
    with files.replacing(tensors) as stream:
        torch.save({"inputs": inputs, "weights": weights}, stream)
    if isinstance(tolerances, agreement.ElementWise):
        bounds = f"rtol={tolerances.rtol!r}, atol={tolerances.atol!r}"
    else:
        dtypes = {analysis.dtype_of(node) for node in outputs}
        bounds = f"tolerance={ {dtype: x for dtype, x in tolerances.items() if dtype in dtypes} }"
    script = _SCRIPT.format(
        tensors=tensors.name,
        backend=_finder(backend, path),
        parameters=", ".join(f"x{index}" for index in range(len(inputs))),
        body="\n".join(f"    {line}" for line in body),
        sample=_dynamic_sample(given) if symbols else _STATIC,
        precision=precision,
        bounds=bounds,
    )
    files.write_text(path, script)


def _spelled_operation(name: str, a: Any, b: Any) -> str:
    return _OPERATORS[name].format(a, b)


def _spelled_op(node: fx.Node) -> str:
    if getattr(acc_ops, name := metadata.target_name(node), None) is node.target:
        return f"acc_ops.{name}"
    return f"REGISTERED[{name!a}]"


def _symbols(inputs: Sequence[fx.Node], operands: Iterable[fx.Node]) -> dict[Any, str]:
    """How to read each symbol from the inputs. Empty unless the numbers need no other."""
    if not all(map(metadata.is_tensor, inputs)):
        return {}
    found = {
        size: f"x{index}.shape[{dim}]"
        for index, node in enumerate(inputs)
        for dim, size in enumerate(symbolic(node).shape)
        if not sizes.is_static(size)
    }
    return found if sizes.symbols_in(*map(symbolic, operands)) <= found.keys() else {}


def _dynamic_sample(inputs: Sequence[fx.Node]) -> str:
    shapes = [list(metadata.of_tensor(node).shape) for node in inputs]
    dims = [[d for d, n in enumerate(symbolic(x).shape) if not sizes.is_static(n)] for x in inputs]
    return _DYNAMIC.format(shapes=shapes, dims=dims)


def _finder(backend: Backend, script: Path) -> str:
    """The statements that set `backend`. A plug-in that is not installed is looked for where it
    now is, as seen from the script, and then in a copy that goes with the script."""
    module_name, name = home_of(backend) or ("__main__", "")
    if module_name.startswith("lowering.backends."):
        return f"backend = {backend.name!a}"
    module, lines = sys.modules[module_name], []
    if module_name == "__main__" or not getattr(module, "__file__", None):
        return f"backend = {backend.name!a}  # if it is not installed, import it here"
    if is_users_module(module):
        root = _root_of(module)
        module_name = module_name if module.__package__ else Path(str(module.__file__)).stem
        copy = _copy_sources(backend, module, root, script.with_name(f"{script.stem}_backend"))
        places = os.path.relpath(root, script.parent), copy.name
        lines.append(f"sys.path[:0] = [str(HERE / folder) for folder in {places!a}]")
    lines.append(f"backend = vars(importlib.import_module({module_name!a}))[{name!a}]")
    return "\n".join([*lines, "REGISTERED = {op.__name__: op for op in backend.converters}"])


def _root_of(module: Any) -> Path:
    """The folder that it is imported from."""
    file = Path(module.__file__).resolve()
    return file.parents[module.__name__.count(".") + (file.stem == "__init__")]


def _copy_sources(backend: Backend, home: Any, root: Path, copy: Path) -> Path:
    """The modules under `root` that a backend's own refer to."""
    parts = (
        backend.builder,
        *backend.converters,
        *(c.convert for c in backend.converters.values()),
    )
    pending: list[Any] = [home, *map(inspect.getmodule, parts)]
    seen = set()
    while pending:
        module = pending.pop()
        if not (getattr(module, "__file__", None) and is_users_module(module)) or module in seen:
            continue
        seen.add(module)
        if (file := Path(module.__file__).resolve()).is_relative_to(root) and file.suffix == ".py":
            (target := copy / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(target) as stream:
                stream.write(file.read_bytes())
            held = vars(module).values()
            pending += [inspect.getmodule(x) for x in held if inspect.ismodule(x) or callable(x)]
            pending.append(sys.modules.get(module.__package__ or ""))
    return copy
