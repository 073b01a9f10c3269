"""Finding out, and setting, the facts about a node."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.fx.passes.shape_prop import TensorMetadata

from acc.ir import facts, structure
from acc.ir.faults import can_fault
from acc.ir.registry import OPS, Trait
from acc.ir.source import Source
from acc.torch_private import no_dispatch_modes, storage_of


def traits(node: fx.Node) -> Trait:
    if not node.op.startswith("call_"):
        return Trait.NONE
    if node.op == "call_module" and node in facts.check:
        return Trait.RAISES
    op = OPS.get(node.target) if callable(node.target) else None
    return op.traits if op else Trait.NONE if facts.pure.get(node) else Trait.OPAQUE


def has_effects(node: fx.Node) -> bool:
    return bool(traits(node) & Trait.EFFECTS)


def is_needed(node: fx.Node) -> bool:
    """Whether a node must run even if nothing reads its result."""
    return has_effects(node) or can_fault(node)


def is_tensor(value: Any) -> bool:
    """Whether an argument is a node that yields a single tensor."""
    return isinstance(value, fx.Node) and isinstance(facts.tensor_meta.get(value), TensorMetadata)


def of_tensor(node: fx.Node) -> TensorMetadata:
    """For a node that yields a single tensor."""
    return cast(TensorMetadata, facts.tensor_meta[node])


def is_quantized(dtype: torch.dtype | None) -> bool:
    return str(dtype).startswith("torch.q")


def sampled(node: fx.Node) -> Any:
    """What the node gave on the sample, with `TensorMetadata` in place of each tensor."""
    return facts.tensor_meta.get(node, facts.value.get(node))


def target_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def remove_dead_nodes(graph: fx.Graph) -> bool:
    """Erase what has neither users nor effects, and cannot fail. Returns whether there was any."""
    changed = False
    for node in reversed(graph.nodes):
        is_input = node.op == "placeholder" or node in facts.input_index
        if not (node.users or is_input or node.op == "output" or is_needed(node)):
            graph.erase_node(node)
            changed = True
    return changed


def set_source(node: fx.Node, source: Source) -> None:
    facts.source[node] = source
    facts.stack_trace[node] = _stack_trace(source)


_stack_trace: Callable[[Source], str] = functools.lru_cache(4096)(lambda at: at.stack_trace)


def set_result(node: fx.Node, result: Any) -> None:
    if (described := describe(result)) is not None:
        set_described(node, described)
    elif isinstance(result, (*structure.SCALARS, tuple, list)):
        set_value(node, result)


def set_described(node: fx.Node, described: facts.Described) -> None:
    facts.tensor_meta[node] = described
    facts.tensor_rank[node] = map_described(described, lambda meta: len(meta.shape))


def map_described(described: Any, function: Callable[[TensorMetadata], Any]) -> Any:
    """With `function(meta)` in place of each `TensorMetadata`."""
    if isinstance(described, TensorMetadata):
        return function(described)
    if isinstance(described, dict):
        return {key: map_described(part, function) for key, part in described.items()}
    if isinstance(described, tuple | list):
        parts = [map_described(part, function) for part in described]
        return parts if isinstance(described, list) else tuple(parts)
    return described


def describe_output(output: fx.Node) -> None:
    returned: Any = output.args[0]
    set_described(output, fx.map_arg(returned, facts.tensor_meta.get))


def set_value(node: fx.Node, value: Any) -> None:
    facts.value[node] = value


def note_behaviour(
    node: fx.Node, *, aliases: bool = False, writes: bool = False, random: bool = False
) -> None:
    """Add what a call was seen, or is known, to do."""
    for flag, holds in ((facts.aliases, aliases), (facts.writes, writes), (facts.random, random)):
        if holds:
            flag.add(node)


def set_check(node: fx.Node, kind: str | None) -> None:
    """None makes the guard of a check an ordinary one."""
    if kind is None:
        facts.check.discard(node)
    else:
        facts.check[node] = kind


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

    return build(sampled(node))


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
        facts.aliases.add(node)


def call_target(node: fx.Node, args: Any, kwargs: Any, root: Any) -> Any:
    """Run one call, given the values of its arguments."""
    if callable(node.target):
        return node.target(*args, **kwargs)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return root.get_submodule(node.target)(*args, **kwargs)


def fetch_attribute(root: Any, path: Any) -> Any:
    return functools.reduce(getattr, path.split("."), root)
