"""Helpers for code that reads or builds acc graphs."""

from __future__ import annotations

import itertools
import keyword
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import fx, nn
from torch.fx.passes.shape_prop import TensorMetadata

from acc.arguments import usage_error
from acc.errors import UsageError
from acc.ir import facts, metadata
from acc.ir.registry import OPS

__all__ = [
    "build_raw_tensor_meta",
    "draw_graph",
    "get_attr",
    "get_model_info_str",
    "get_target_from_module",
    "get_tensor_meta",
    "get_unique_attr_name_in_module",
    "is_acc_op",
    "is_acc_op_with_kwarg",
    "map_tensor_metadata",
]


def build_raw_tensor_meta(
    shape: Any = None,
    dtype: Any = None,
    requires_grad: Any = None,
    stride: Any = None,
    memory_format: Any = None,
    is_quantized: Any = None,
    qparams: Any = None,
) -> TensorMetadata:
    """A partly filled `TensorMetadata`, as quantized ops take for `acc_out_ty`."""
    return TensorMetadata(shape, dtype, requires_grad, stride, memory_format, is_quantized, qparams)


def get_tensor_meta(node: fx.Node) -> Any:
    """The `TensorMetadata` of a node's tensor, or a container of them."""
    if node not in facts.tensor_meta:
        raise UsageError(f"node {node.name} yields no tensor", facts.source.get(node))
    return facts.tensor_meta[node]


def is_acc_op(node_or_target: Any) -> bool:
    """Whether a node calls, or a function is, a registered acc op."""
    target = node_or_target.target if isinstance(node_or_target, fx.Node) else node_or_target
    return target in OPS


def is_acc_op_with_kwarg(node_or_target: Any, kwarg: str) -> bool:
    target = node_or_target.target if isinstance(node_or_target, fx.Node) else node_or_target
    return target in OPS and kwarg in OPS[target].parameters


def map_tensor_metadata(a: Any, fn: Callable[[TensorMetadata], Any]) -> Any:
    """A `tensor_meta`, with `fn(meta)` in place of each `TensorMetadata`."""
    return metadata.map_described(a, fn)


def get_target_from_module(mod: nn.Module, target: str) -> Any:
    """What a dotted path leads to. An empty one is the module itself."""
    try:
        return metadata.fetch_attribute(mod, target) if target else mod
    except AttributeError as error:
        raise RuntimeError(f"the module has no {target!r}: {error}") from error


def get_attr(node: fx.Node) -> Any:
    """The value of a `get_attr` node."""
    if node.op != "get_attr" or (module := node.graph.owning_module) is None:
        raise usage_error(f"{node.name} is no get_attr node of a module", "check node.op first")
    return get_target_from_module(module, str(node.target))


def get_unique_attr_name_in_module(mod_traced: nn.Module, name: str) -> str:
    """An identifier like `name` that the module lacks. A number at its end counts up."""
    name = re.sub(r"\W+", "_", name, flags=re.ASCII)
    name = name if name.isidentifier() and not keyword.iskeyword(name) else f"_{name}"
    stem, _, end = name.rpartition("_")
    stem, last = (stem, int(end)) if end.isdigit() else (name, 0)
    numbered = (f"{stem}_{number}" for number in itertools.count(last + 1))
    return next(n for n in itertools.chain([name], numbered) if not hasattr(mod_traced, n))


def get_model_info_str(gm: fx.GraphModule, header: str | None = None) -> str:
    """How many inputs, attributes and outputs a graph has, and how many calls of each target."""

    def kind(node: fx.Node) -> str:
        if node.op != "call_function":
            return node.op
        return f"{getattr(node.target, '__module__', None) or 'torch'}.{metadata.target_name(node)}"

    *nodes, output = gm.graph.nodes
    counts = Counter(map(kind, nodes))
    ends = {name: counts.pop(name, 0) for name in ("placeholder", "get_attr")}
    ends["output"] = len(output.args[0]) if isinstance(output.args[0], tuple) else 1
    lines = (f"> {name}: {count}\n" for name, count in (*ends.items(), *sorted(counts.items())))
    return f"Model Info{f' [{header}]' if header else ''}:\n{''.join(lines)}"


def draw_graph(traced: fx.GraphModule, fname: str, figname: str = "fx_graph") -> None:
    """Draw a graph in the format of the file's suffix, or as SVG if it has none.

    It needs pydot, and Graphviz for any format but `.dot`.
    """
    from torch.fx.passes.graph_drawer import FxGraphDrawer

    path = Path(fname) if Path(fname).suffix else Path(f"{fname}.svg")
    try:
        drawing = FxGraphDrawer(traced, figname).get_main_dot_graph()
        is_source = path.suffix == ".dot"
        content: Any = (
            str(drawing).encode() if is_source else drawing.create(format=path.suffix[1:])
        )
        path.write_bytes(content)
    except (OSError, RuntimeError, AssertionError) as error:
        hint = "install pydot and Graphviz; lowering.write_report needs neither"
        raise usage_error(f"cannot draw {path}: {error}", hint) from error
