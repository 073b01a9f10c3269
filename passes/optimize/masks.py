"""Masks and positions that a model builds from sizes, whose values are known without its weights.

Hugging Face models spell a padding mask as `(ones & (rows >= 0)) & mask[batches, columns]`, where
the indices are aranges. What is left of it here is a reshape of `mask`.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, fx

from acc.ir import metadata
from acc.ir.faults import can_fault
from acc.ir.registry import OPS, Trait
from passes.core import analysis
from passes.core.analysis import argument, dtype_of, is_call, is_reshape
from passes.core.builder import ops, unrecorded
from passes.core.rewrite import require, require_private, require_sizes, rule
from passes.shapes import sizes
from passes.shapes.inference import shape_of, symbolic

_MAX_STEPS = 64  # of a computation that is followed back
_MAX_ELEMENTS = 2**24  # of a tensor that is computed in order to look at it


def literal_value(node: fx.Node) -> Tensor | None:
    """The value of a constant that no weight goes into, if it is cheap to compute."""
    needed, pending = {node}, [node]
    while pending:
        step = pending.pop()
        if step.target not in OPS or not analysis.is_constant(step):
            return None
        elements = sum(math.prod(t.shape) for t in analysis.tensors_of(symbolic(step)))
        if elements > _MAX_ELEMENTS or len(needed) > _MAX_STEPS:
            return None
        pending += [operand for operand in step.all_input_nodes if operand not in needed]
        needed.update(step.all_input_nodes)
    values: dict[fx.Node, Any] = {}
    with unrecorded():
        for step in sorted(needed):
            operands: Any = fx.map_arg(step.kwargs, values.__getitem__)
            values[step] = analysis.op_of(step)(**operands)
    return None if values[node].is_meta else values[node]


def uniform_value(value: Any) -> Any:
    """The number that every element has, or None if that is not known."""
    with unrecorded():
        element = _element(value, {}) if metadata.is_tensor(value) else None
    return None if element is None else element.item()


def _element(node: fx.Node, known: dict[fx.Node, Tensor | None]) -> Tensor | None:
    """A stand-in of the same rank and dtype for a tensor whose elements are all equal."""
    if node not in known:
        known[node] = None
        follows = len(known) < _MAX_STEPS and metadata.is_tensor(node)
        if follows and not analysis.is_ordered(node):
            found = _find_element(node, known)
            known[node] = found if found is None else found.reshape([1] * symbolic(node).rank)
    return known[node]


def _find_element(node: fx.Node, known: dict[fx.Node, Tensor | None]) -> Tensor | None:
    source = argument(node, "input")
    if is_call(node, ops.full, ops.full_like):
        fill = argument(node, "fill_value")
        is_number = not isinstance(fill, fx.Node)
        return torch.full((), fill, dtype=dtype_of(node), device="cpu") if is_number else None
    if is_call(node, ops.ge) and argument(node, "other") == 0 and _ramp_dim(source) is not None:
        return torch.tensor(True, device="cpu")
    if (whole := literal_value(node)) is not None and whole.numel():
        first = whole.flatten()[0]
        return first.cpu() if (whole == first).all() else None
    if can_fault(node):
        return None
    if is_reshape(node) or is_call(node, ops.expand, ops.permute, ops.slice_tensor, ops.getitem):
        return _element(source, known)
    if is_call(node, ops.to_dtype) and (element := _element(source, known)) is not None:
        return element.to(dtype_of(node))
    pointwise = metadata.traits(node) & Trait.POINTWISE
    if pointwise and all(_element(x, known) is not None for x in node.all_input_nodes):
        operands: Any = fx.map_arg(node.kwargs, known.__getitem__)
        result: Tensor = analysis.op_of(node)(**operands)
        return result
    return None


def _ramp_dim(value: Any) -> int | None:
    """For `arange(n)` with dims of size 1 around it, where it lies, counted from the end."""
    if dtype_of(value) != torch.int64:
        return None
    source = value
    while is_reshape(source):
        source = argument(source, "input")
    if not is_call(source, ops.arange) or analysis.is_ordered(source):
        return None
    if (argument(source, "start"), argument(source, "step")) != (0, 1):
        return None
    shape = shape_of(value)
    spread = [at - len(shape) for at, size in enumerate(shape) if size != 1] or [0]
    return spread[0] if len(spread) == 1 else None  # 0 if it has one element, and so no place


def is_causal(mask: fx.Node) -> bool:
    """Whether a mask lets query i see exactly the keys up to i."""
    if symbolic(mask).rank < 2:
        return False
    if is_call(mask, ops.le, ops.ge):
        dims = tuple(_ramp_dim(argument(mask, name)) for name in ("input", "other"))
        if dims == ((-1, -2) if mask.target is ops.le else (-2, -1)):
            return True
    if (value := literal_value(mask)) is None:
        return False
    seen = torch.ones(value.shape[-2:], dtype=torch.bool, device=value.device).tril()
    return bool((value == (seen if value.dtype == torch.bool else seen.double().log())).all())


@rule(ops.getitem)
def index_by_ramps_is_reshape(root: fx.Node, input: Any, idx: Any) -> Any:
    """`x[arange(a)[:, None], arange(b)]` takes every element, in order."""
    entries = idx if isinstance(idx, tuple) else (idx,)
    dims = [_ramp_dim(entry) for entry in entries]
    if not metadata.is_tensor(input) or not entries or None in dims:
        return None
    places = [dim for dim in dims if dim]
    counts = (sizes.product(shape_of(entry)) for entry in entries)
    if places != sorted(set(places)) or not all(map(sizes.same, counts, shape_of(input))):
        return None
    require_private(root)
    return ops.reshape(input=input, shape=require_sizes(root))


@rule(ops.bitwise_and, ops.logical_and)
def and_true(root: fx.Node, input: Any, other: Any) -> Any:
    if not dtype_of(input) == dtype_of(other) == torch.bool:
        return None
    for kept, dropped in ((input, other), (other, input)):
        if uniform_value(dropped) is True:
            require_private(root)
            return ops.expand(input=kept, sizes=require_sizes(root))
    return None


@rule(ops.to_dtype, *(op.function for op in OPS.values() if op.traits & Trait.POINTWISE))
def expand_last(root: fx.Node, **arguments: Any) -> Any:
    """f(expand(x)) = expand(f(x)), which computes each value once."""
    tensors = [x for x in root.all_input_nodes if metadata.is_tensor(x) and symbolic(x).rank]
    if len(tensors) != 1 or not is_call(wide := tensors[0], ops.expand):
        return None
    small = argument(wide, "input")
    only_moves = root.target is ops.to_dtype and dtype_of(root) == dtype_of(small)
    if only_moves or not symbolic(small).rank:  # a tensor with no dims promotes by other rules
        return None
    require_private(root)
    require(not metadata.is_quantized(dtype_of(small)), "it is quantized")
    require(not can_fault(root), "it would fail where the expanded tensor is empty")
    arguments = {name: small if x is wide else x for name, x in arguments.items()}
    return ops.expand(input=analysis.op_of(root)(**arguments), sizes=require_sizes(root))


RULES = [index_by_ramps_is_reshape, and_true, expand_last]
