"""What every node knows about itself, in `node.meta`.

source       the user's line and the module path, a `Source` (also as fx's `stack_trace`)
tensor_meta  the `TensorMetadata` of the result, or a container of them, if it has tensors
value        the result on the sample, if it has no tensors
from_values  set if that result was computed from a tensor's elements, not from sizes alone
aliases      set if the result shared memory with an operand on the sample
writes       set if an opaque call changed a tensor on the sample
called       the name of the torch function that the node came from
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.shape_prop import TensorMetadata

from acc import structure
from acc.registry import OPS, Trait
from acc.source import Source
from acc.torch_private import no_dispatch_modes, storage_of


def traits(node: fx.Node) -> Trait:
    if not node.op.startswith("call_"):
        return Trait.NONE
    if node.op == "call_module" and "check" in node.meta:
        return Trait.RAISES
    op = OPS.get(node.target) if callable(node.target) else None
    return op.traits if op else Trait.NONE if node.meta.get("pure") else Trait.OPAQUE


def has_effects(node: fx.Node) -> bool:
    return bool(traits(node) & Trait.EFFECTS)


def is_tensor(value: Any) -> bool:
    """Whether an argument is a node that yields a single tensor."""
    return isinstance(value, fx.Node) and isinstance(value.meta.get("tensor_meta"), TensorMetadata)


def target_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def remove_dead_nodes(graph: fx.Graph) -> bool:
    """Erase what has neither users nor effects. Returns whether there was any."""
    changed = False
    for node in reversed(graph.nodes):
        is_input = node.op == "placeholder" or "input_index" in node.meta
        if not (node.users or is_input or node.op == "output" or has_effects(node)):
            graph.erase_node(node)
            changed = True
    return changed


def set_source(node: fx.Node, source: Source) -> None:
    node.meta["source"] = source
    node.meta["stack_trace"] = _stack_trace(source)


_stack_trace: Callable[[Source], str] = functools.lru_cache(4096)(lambda at: at.stack_trace)


def set_result(node: fx.Node, result: Any) -> None:
    if (described := describe(result)) is not None:
        node.meta["tensor_meta"] = described
    elif isinstance(result, (*structure.SCALARS, tuple, list)):
        node.meta["value"] = result


def describe(value: Any) -> Any:
    """The `tensor_meta` of a value, or None if there is no tensor in it."""
    if isinstance(value, Tensor):
        return _describe_tensor(value)
    parts = {key: describe(part) for key, part in (structure.children(value) or {}).items()}
    if all(part is None for part in parts.values()):
        return None
    if isinstance(value, tuple | list):
        return list(parts.values()) if isinstance(value, list) else tuple(parts.values())
    return {getattr(key, "name", key): part for key, part in parts.items()}


def _describe_tensor(tensor: Tensor) -> TensorMetadata:
    dense = tensor.layout == torch.strided and not tensor.is_nested
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    layout = next((f for f in formats if dense and tensor.is_contiguous(memory_format=f)), None)
    return TensorMetadata(
        torch.Size() if tensor.is_nested else tensor.shape,
        tensor.dtype,
        tensor.requires_grad,
        tensor.stride() if dense else (),
        layout,
        tensor.is_quantized,
        _qparams(tensor) if tensor.is_quantized else {},
    )


def _qparams(tensor: Tensor) -> dict[str, Any]:
    with no_dispatch_modes():
        scheme = tensor.qscheme()
        if scheme in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            return {
                "qscheme": scheme,
                "scale": tensor.q_scale(),
                "zero_point": tensor.q_zero_point(),
            }
        return {
            "qscheme": scheme,
            "scale": tensor.q_per_channel_scales().tolist(),
            "zero_point": tensor.q_per_channel_zero_points().tolist(),
            "axis": tensor.q_per_channel_axis(),
        }


def shares_memory(result: Any, operands: list[Tensor]) -> bool:
    storages = [storage_of(operand) for operand in operands]
    results = [result] if isinstance(result, Tensor) else structure.tensors_in(result)
    return any(storage_of(tensor) is storage for tensor in results for storage in storages)


def stand_in(node: fx.Node, device: str = "meta") -> Any:
    """A value like the one that `node` had on the sample, without the elements."""

    def build(meta: Any) -> Any:
        if isinstance(meta, TensorMetadata):
            empty = torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device=device)
            return empty if device == "meta" else torch.zeros_like(empty)
        if isinstance(meta, dict):
            return {key: build(part) for key, part in meta.items()}
        return type(meta)(map(build, meta)) if isinstance(meta, tuple | list) else meta

    return build(node.meta.get("tensor_meta", node.meta.get("value")))


def infer(node: fx.Node) -> None:
    """Give a newly made call its metadata, by running it on stand-ins for its operands."""
    try:
        _infer(node, "meta")
    except (NotImplementedError, RuntimeError):  # no meta kernel, or it reads a value
        with torch.random.fork_rng(devices=[]):
            _infer(node, "cpu")


def _infer(node: fx.Node, device: str) -> None:
    operands = {operand: stand_in(operand, device) for operand in node.all_input_nodes}
    args: Any
    args, kwargs = fx.map_arg((node.args, node.kwargs), operands.__getitem__)
    if "device" in kwargs:
        kwargs = {**kwargs, "device": device}
    with torch.no_grad():
        result = call_target(node, args, kwargs, node.graph.owning_module)
    set_result(node, result)
    if shares_memory(result, structure.tensors_in(list(operands.values()))):
        node.meta["aliases"] = True


def call_target(node: fx.Node, args: Any, kwargs: Any, root: Any) -> Any:
    """Run one call, given the values of its arguments."""
    if callable(node.target):
        return node.target(*args, **kwargs)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return root.get_submodule(node.target)(*args, **kwargs)


def fetch_attribute(root: Any, path: Any) -> Any:
    return functools.reduce(getattr, path.split("."), root)
