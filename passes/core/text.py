"""A graph as text: one line a node, the same on every run."""

from __future__ import annotations

from typing import Any

from torch import fx

from acc.ir import metadata
from acc.ir.registry import OPS
from passes.core import analysis, derived
from passes.shapes.env import Shaped


def format_graph(graph: fx.Graph) -> str:
    """`y = relu(input=x) : f32[1, 8]`. Defaults are left out, and weights are `@path`."""
    return "".join(f"{_line(node)}\n" for node in graph.nodes if node.op != "get_attr")


def format_type(node: fx.Node) -> str:
    tensors = analysis.tensors_of(derived.symbolic.get(node))
    if not tensors and metadata.is_tensor(node):
        tensors = [Shaped(tuple(metadata.of_tensor(node).shape), analysis.dtype_of(node))]
    return ", ".join(f"{_short(tensor.dtype)}{list(tensor.shape)}" for tensor in tensors)


def _short(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    return name.replace("float", "f").replace("uint", "u").replace("int", "i")


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


def _show(value: Any) -> str:
    return repr(
        fx.map_arg(value, lambda n: _Name(f"@{n.target}" if n.op == "get_attr" else n.name))
    )


def _line(node: fx.Node) -> str:
    if node.op == "output":
        return f"return {_show(node.args[0])}"
    defaults = OPS[node.target].parameters if callable(node.target) and node.target in OPS else {}
    arguments = [_show(argument) for argument in node.args] + [
        f"{name}={_show(value)}"
        for name, value in node.kwargs.items()
        if name not in defaults or value != defaults[name]
    ]
    call = (
        "input"
        if node.op == "placeholder"
        else f"{metadata.target_name(node)}({', '.join(arguments)})"
    )
    kind = format_type(node)
    return f"{node.name} = {call}{f' : {kind}' if kind else ''}"
