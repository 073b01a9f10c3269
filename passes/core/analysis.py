"""Facts about a graph that several passes ask for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from acc import acc_ops
from acc.ir import facts, metadata
from acc.ir.faults import can_fault
from acc.ir.registry import OPS, Trait
from passes.core import derived
from passes.shapes import sizes
from passes.shapes.env import Shaped
from passes.shapes.inference import shape_of, symbolic

RESHAPES = (acc_ops.reshape, acc_ops.flatten, acc_ops.unflatten, acc_ops.squeeze, acc_ops.unsqueeze)


def is_ordered(node: fx.Node) -> bool:
    """Whether a node must keep its place: it has an effect, or it touches memory that changes."""
    return metadata.has_effects(node) or any(
        touched in derived.in_place for touched in (node, *node.all_input_nodes)
    )


def keep_in_place(node: fx.Node, reason: str) -> None:
    derived.in_place[node] = reason


def reserve_for_caller(node: fx.Node) -> None:
    derived.for_caller.add(node)


def is_write_back(node: fx.Node) -> bool:
    """Whether a node stores the final value of an input or a buffer, at the end of the graph."""
    return node.target is acc_ops.copy_ and node in derived.for_caller


def memory_sources(node: fx.Node) -> list[fx.Node]:
    """The operands whose memory a node's result shares."""
    if node not in facts.aliases or node in facts.input_index:
        return []
    if metadata.traits(node) & Trait.OPAQUE or "input" not in node.kwargs:
        return [operand for operand in node.all_input_nodes if operand in facts.tensor_meta]
    source = node.kwargs["input"]
    return [source] if isinstance(source, fx.Node) else []


def escapes(node: fx.Node) -> bool:
    """Whether the caller, or code that we cannot see into, gets hold of a node's memory."""
    pending, seen = [node], {node}
    while pending:
        current = pending.pop()
        for user in current.users:
            is_opaque = user.target not in OPS or metadata.traits(user) & Trait.OPAQUE
            if is_opaque or user in derived.in_place or is_write_back(user):
                return True
            if user not in seen and current in memory_sources(user):
                seen.add(user)
                pending.append(user)
    return False


def mark_constants(graph: fx.Graph) -> None:
    """A guard that reads the weights may be what keeps an op on them from failing. Nothing is
    guarded at load time, so that op is left to each call."""
    reads_weights: set[fx.Node] = set()
    is_guarded = False
    for node in graph.nodes:
        if node.op == "get_attr" or not reads_weights.isdisjoint(node.all_input_nodes):
            reads_weights.add(node)
            is_guarded |= bool(metadata.traits(node) & Trait.RAISES) and node in facts.from_values
        mark_constant(node)
        if is_guarded and node in reads_weights and can_fault(node):
            mark_varying(node)


def mark_constant(node: fx.Node) -> None:
    """Note whether a node follows from the weights alone. Its operands must be marked already."""
    if node.op == "get_attr":
        constant = node not in derived.mutated
    else:
        constant = node.op == "call_function" and all(map(is_constant, node.all_input_nodes))
    constant = constant and node not in derived.unruled  # other weights may give it other sizes
    if constant and node in facts.tensor_meta and not is_ordered(node):
        derived.constant.add(node)
    else:
        mark_varying(node)


def mark_varying(node: fx.Node) -> None:
    """Have a node computed on each call, whatever its operands are."""
    derived.constant.discard(node)


def is_constant(value: Any) -> bool:
    """True for literals too, and for None."""
    return not isinstance(value, fx.Node) or value in derived.constant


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
    meta = metadata.of_tensor(node)
    return len(meta.stride) == len(meta.shape)


def is_element(node: fx.Node) -> bool:
    """Whether a node picks from a tuple or another container, and so computes nothing."""
    picks = is_call(node, acc_ops.getitem, acc_ops.attribute)
    return picks and not metadata.is_tensor(node.kwargs["input"])


def dtype_of(value: Any) -> Any:
    """None for anything but a tensor."""
    return metadata.of_tensor(value).dtype if metadata.is_tensor(value) else None


def device_of(node: fx.Node) -> torch.device:
    """The device that a node's tensors are on, as it follows from its operands'."""
    module: Any = node.graph.owning_module
    pending = [node]
    while node not in derived.device:
        each = pending.pop()
        operands = [operand for operand in each.all_input_nodes if operand in facts.tensor_meta]
        device: Any = each.kwargs.get("device")
        if each in facts.input_index:
            device = module.convention.tensor_patterns()[facts.input_index[each]].device
        elif each.op == "get_attr":
            device = getattr(metadata.fetch_attribute(module, each.target), "device", None)
        if not isinstance(device, str | int | torch.device):
            if unknown := [operand for operand in operands if operand not in derived.device]:
                pending += [each, *unknown]
                continue
            # Numbers and indices may stay on the cpu beside an accelerator's tensors.
            devices = (derived.device[operand] for operand in operands)
            device = next((device for device in devices if device.type != "cpu"), "cpu")
        derived.device[each] = torch.device(device)
    return torch.device(derived.device[node])


def tensors_of(value: Any) -> list[Shaped]:
    """The tensors in a symbolic result."""
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_of(item)]
    whole = getattr(value, "whole", value)  # the parts of a split
    return [whole] if isinstance(whole, Shaped) else []


def memory_order(node: fx.Node) -> tuple[int, ...]:
    """A tensor's dims as they lay in memory in eager, outermost first."""
    meta = metadata.of_tensor(node)
    dims = range(len(meta.shape))
    if len(meta.stride) != len(meta.shape) or 0 in (*meta.stride, *meta.shape):
        return tuple(dims)
    spread = iter(sorted((d for d in dims if meta.shape[d] != 1), key=lambda d: -meta.stride[d]))
    return tuple(d if meta.shape[d] == 1 else next(spread) for d in dims)
