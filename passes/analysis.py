"""Facts about a graph that several passes ask for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from acc import acc_ops, metadata
from acc.registry import OPS, Trait
from passes.shapes import sizes
from passes.shapes.env import Shaped
from passes.shapes.inference import shape_of, symbolic

RESHAPES = (acc_ops.reshape, acc_ops.flatten, acc_ops.unflatten, acc_ops.squeeze, acc_ops.unsqueeze)


def is_ordered(node: fx.Node) -> bool:
    """Whether a node must keep its place: it has an effect, or it touches memory that changes.

    `meta["in_place"]` marks the tensors whose writes could not be made pure, with the reason.
    """
    return metadata.has_effects(node) or any(
        "in_place" in touched.meta for touched in (node, *node.all_input_nodes)
    )


def is_write_back(node: fx.Node) -> bool:
    """Whether a node stores the final value of an input or a buffer, at the end of the graph."""
    return node.target is acc_ops.copy_ and "for_caller" in node.meta


def memory_sources(node: fx.Node) -> list[fx.Node]:
    """The operands whose memory a node's result shares."""
    if "aliases" not in node.meta or "input_index" in node.meta:
        return []
    if metadata.traits(node) & Trait.OPAQUE or "input" not in node.kwargs:
        return [operand for operand in node.all_input_nodes if "tensor_meta" in operand.meta]
    source = node.kwargs["input"]
    return [source] if isinstance(source, fx.Node) else []


def escapes(node: fx.Node) -> bool:
    """Whether the caller, or code that we cannot see into, gets hold of a node's memory."""
    pending, seen = [node], {node}
    while pending:
        current = pending.pop()
        for user in current.users:
            if user.target not in OPS or "in_place" in user.meta or is_write_back(user):
                return True
            if user not in seen and current in memory_sources(user):
                seen.add(user)
                pending.append(user)
    return False


def mark_constant(node: fx.Node) -> None:
    """Note whether a node follows from the weights alone. Its operands must be marked already."""
    if node.op == "get_attr":
        constant = "mutated" not in node.meta
    else:
        constant = node.op == "call_function" and all(map(is_constant, node.all_input_nodes))
    node.meta["constant"] = constant and "tensor_meta" in node.meta and not is_ordered(node)


def is_constant(value: Any) -> bool:
    """True for literals too, and for None."""
    return not isinstance(value, fx.Node) or bool(value.meta.get("constant"))


def is_call(value: Any, *ops: Any) -> bool:
    return isinstance(value, fx.Node) and value.op == "call_function" and value.target in ops


def op_of(node: fx.Node) -> Callable[..., Any]:
    """The function that a node calls."""
    assert callable(node.target)
    return node.target


def argument(node: fx.Node, name: str) -> Any:
    """None if the call has no such argument."""
    return node.kwargs.get(name)


def is_reshape(value: Any) -> bool:
    """Whether a node has the elements of its input, in the same order, as `x[:, None]` does."""
    if not is_call(value, acc_ops.getitem) or is_element(value):
        return is_call(value, *RESHAPES)
    idx = value.kwargs["idx"]
    entries = idx if isinstance(idx, tuple) else (idx,)
    return all(entry is None or entry is Ellipsis or entry == slice(None) for entry in entries)


def same_shape(a: fx.Node, b: fx.Node) -> bool:
    return symbolic(a).rank == symbolic(b).rank and all(map(sizes.same, shape_of(a), shape_of(b)))


def is_dense(node: fx.Node) -> bool:
    meta = node.meta["tensor_meta"]
    return len(meta.stride) == len(meta.shape)


def is_element(node: fx.Node) -> bool:
    """Whether a node picks from a tuple or another container, and so computes nothing."""
    picks = is_call(node, acc_ops.getitem, acc_ops.attribute)
    return picks and not metadata.is_tensor(node.kwargs["input"])


def dtype_of(value: Any) -> Any:
    """None for anything but a tensor."""
    return value.meta["tensor_meta"].dtype if metadata.is_tensor(value) else None


def device_of(node: fx.Node) -> torch.device:
    """The device that a node's tensors are on, as it follows from its operands'."""
    module: Any = node.graph.owning_module
    pending = [node]
    while "device" not in node.meta:
        each = pending.pop()
        operands = [operand for operand in each.all_input_nodes if "tensor_meta" in operand.meta]
        device: Any = each.kwargs.get("device")
        if "input_index" in each.meta:
            device = module.convention.tensor_patterns()[each.meta["input_index"]].device
        elif each.op == "get_attr":
            device = getattr(metadata.fetch_attribute(module, each.target), "device", None)
        if not isinstance(device, str | int | torch.device):
            if unknown := [operand for operand in operands if "device" not in operand.meta]:
                pending += [each, *unknown]
                continue
            # Numbers and indices may stay on the cpu beside an accelerator's tensors.
            devices = (operand.meta["device"] for operand in operands)
            device = next((device for device in devices if device.type != "cpu"), "cpu")
        each.meta["device"] = torch.device(device)
    return torch.device(node.meta["device"])


def tensors_of(value: Any) -> list[Shaped]:
    """The tensors in a symbolic result."""
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_of(item)]
    whole = getattr(value, "whole", value)  # the parts of a split
    return [whole] if isinstance(whole, Shaped) else []


def memory_order(node: fx.Node) -> tuple[int, ...]:
    """A tensor's dims as they lay in memory in eager, outermost first."""
    meta = node.meta["tensor_meta"]
    dims = range(len(meta.shape))
    if len(meta.stride) != len(meta.shape) or 0 in meta.stride:
        return tuple(dims)
    spread = iter(sorted((d for d in dims if meta.shape[d] != 1), key=lambda d: -meta.stride[d]))
    return tuple(d if meta.shape[d] == 1 else next(spread) for d in dims)
