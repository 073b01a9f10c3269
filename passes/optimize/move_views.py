"""Moving views across the ops that do not mind them, so that they cancel, or save work.

A linear layer and a norm act on each row by itself, and a pointwise op on each element.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from acc.ir import facts, metadata
from acc.ir.registry import Trait
from passes.core import analysis, derived
from passes.core.analysis import RESHAPES, argument, dtype_of, is_call, is_reshape
from passes.core.builder import ops
from passes.core.rewrite import require, require_private, require_sizes, rule
from passes.optimize.fuse import ACTIVATIONS
from passes.shapes import sizes
from passes.shapes.inference import shape_of, symbolic
from passes.shapes.rules.indexing import spelled_out

_WHOLE = slice(None)


def _is_lone_linear(node: Any) -> bool:
    """A linear layer that treats all rows alike, and has one user."""
    if not is_call(node, ops.linear) or len(node.users) != 1:
        return False
    bias = argument(node, "bias")
    return symbolic(argument(node, "weight")).rank == 2 and (not bias or symbolic(bias).rank <= 1)


def _on(layer: fx.Node, **operands: Any) -> Any:
    moved = analysis.op_of(layer)(**{**layer.kwargs, **operands})
    metadata.set_source(moved, facts.source[layer])
    return moved


@rule(*RESHAPES)
def reshape_before_linear(root: fx.Node, input: Any, **_: Any) -> Any:
    """`linear(x.view(-1, n)).view(b, t, m)`, as in GPT-2, is `linear(x)`."""
    if not _is_lone_linear(input) or shape_of(root)[-1:] != shape_of(input)[-1:]:
        return None
    rows = argument(input, "input")
    if not is_reshape(rows) and not all(is_call(user, ops.batch_norm) for user in root.users):
        return None
    shape = (*require_sizes(root)[:-1], require_sizes(rows)[-1])
    return _on(input, input=ops.reshape(input=rows, shape=shape))


@rule(ops.permute)
def permute_before_linear(root: fx.Node, input: Any, permutation: Any) -> Any:
    """Where it undoes a permute of the rows, as in a batch-first `MultiheadAttention`."""
    if not _is_lone_linear(input) or permutation[-1] != len(permutation) - 1:
        return None
    rows = argument(input, "input")
    inner = argument(rows, "input") if is_reshape(rows) else rows
    lead = 1 + max((at for at, dim in enumerate(permutation) if at != dim), default=0)
    if not is_call(inner, ops.permute) or shape_of(inner)[:lead] != shape_of(rows)[:lead]:
        return None
    require_private(root)
    order = (*permutation[:lead], *range(lead, symbolic(inner).rank))
    shape = (*require_sizes(root)[:-1], require_sizes(rows)[-1])
    turned = ops.permute(input=inner, permutation=order)
    return _on(input, input=ops.reshape(input=turned, shape=shape))


@rule(ops.add, ops.mul, *ACTIVATIONS)
def permute_after_epilogue(root: fx.Node, **arguments: Any) -> Any:
    """ConvNeXt scales and adds a layer's result after permuting it. Before, they join the layer."""
    operands = root.all_input_nodes
    permuted = (x for x in operands if is_call(x, ops.permute) and len(x.users) == 1)
    turned = next((x for x in permuted if _is_lone_linear(argument(x, "input"))), None)
    if turned is None or any(map(_is_lone_linear, operands)):  # or two would take turns for ever
        return None
    order, rank = argument(turned, "permutation"), symbolic(root).rank
    if len(order) != rank:
        return None
    require_private(root)

    def turned_back(operand: Any) -> Any:
        if operand is turned:
            return argument(turned, "input")
        if not metadata.is_tensor(operand) or not symbolic(operand).rank:
            return operand
        shape = (1,) * (rank - symbolic(operand).rank) + require_sizes(operand)
        back = tuple([dim % rank for dim in order].index(dim) for dim in range(rank))
        return ops.permute(input=ops.reshape(input=operand, shape=shape), permutation=back)

    epilogue = _on(root, **{name: turned_back(value) for name, value in arguments.items()})
    return ops.permute(input=epilogue, permutation=order)


@rule(ops.getitem)
def select_first(root: fx.Node, input: Any, idx: Any) -> Any:
    """Compute only the rows that are used, such as a class token's or the last position's."""
    entries = idx if isinstance(idx, tuple) else (idx,)
    basic = all(type(entry) in (int, slice, type(Ellipsis)) for entry in entries)
    if not basic or root.all_input_nodes != [input] or not metadata.is_tensor(input):
        return None
    if len(input.users) != 1 or analysis.is_constant(input) or analysis.is_ordered(input):
        return None
    entries = tuple(spelled_out(idx, symbolic(input).rank))
    if _is_lone_linear(input) or is_call(input, ops.layer_norm, ops.rms_norm):
        width = len(argument(input, "normalized_shape") or [0])
        if any(entry != _WHOLE for entry in entries[-width:]):
            return None
        return _on(input, input=_selected(argument(input, "input"), entries))
    if not metadata.traits(input) & Trait.POINTWISE or not dtype_of(input).is_floating_point:
        return None
    operands = {name: x for name, x in input.kwargs.items() if metadata.is_tensor(x)}
    if any(dtype_of(operand) != dtype_of(input) for operand in operands.values()):
        return None  # an operand that loses its last dim would promote by other rules
    whole = shape_of(input)
    return _on(input, **{k: _selected(x, _aligned(entries, x, whole)) for k, x in operands.items()})


def _aligned(entries: tuple[Any, ...], operand: Any, whole: tuple[Any, ...]) -> tuple[Any, ...]:
    """An index into a result, as an index into an operand that is broadcast to it."""
    lead = len(whole) - symbolic(operand).rank
    aligned = []
    for entry, size, wanted in zip(entries[lead:], shape_of(operand), whole[lead:], strict=True):
        is_whole = sizes.same(size, wanted)
        require(is_whole or size == 1, "it is not known whether an operand is broadcast")
        aligned.append(entry if is_whole else 0 if isinstance(entry, int) else _WHOLE)
    return tuple(aligned)


def _selected(tensor: Any, idx: tuple[Any, ...]) -> Any:
    """One node serves both branches of a residual block, so that the selection moves past it."""
    if all(entry == _WHOLE for entry in idx):
        return tensor
    for user in tensor.users:
        if is_call(user, ops.getitem) and argument(user, "idx") == idx:
            if not analysis.is_ordered(user) and not analysis.escapes(user):
                if tensor.op == "call_function" and tensor not in derived.argument:
                    tensor.append(user)
                    return user
    return ops.getitem(input=tensor, idx=idx)


RULES = [reshape_before_linear, permute_before_linear, permute_after_epilogue, select_first]
