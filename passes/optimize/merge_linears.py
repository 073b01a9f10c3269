"""One wide product in place of several on the same input, such as attention's Q, K and V."""

from __future__ import annotations

import itertools
from typing import Any

from torch import fx

from passes.core import analysis, derived
from passes.core.analysis import is_call, is_constant
from passes.core.builder import building, ops
from passes.core.manager import Pass
from passes.core.rewrite import DeclineError, erase_if_dead, substitute
from passes.optimize.fuse import ACTIVATIONS
from passes.shapes.inference import shape_of, symbolic

_ALIGNMENT = 8  # outputs: 16 bytes in half precision, which a GPU's attention kernels need


def _can_merge(node: Any) -> bool:
    if not is_call(node, ops.linear) or analysis.is_ordered(node) or is_constant(node):
        return False
    weight, bias = node.kwargs["weight"], node.kwargs["bias"]
    return (
        is_constant(weight)
        and is_constant(bias)
        and symbolic(weight).rank == 2
        and analysis.is_dense(weight)
        and 0 not in shape_of(weight)
        and (bias is None or shape_of(bias) == shape_of(weight)[:1])
        and not any(is_call(user, *ACTIVATIONS) for user in node.users)  # an epilogue gains more
        and not analysis.escapes(node)
    )


def _merge_linears(module: fx.GraphModule) -> bool:
    groups: dict[Any, list[Any]] = {}
    for node in filter(_can_merge, module.graph.nodes):
        groups.setdefault(node.kwargs["input"], []).append(node)
    siblings = [group for group in groups.values() if len(group) > 1]
    if siblings:
        _hoist_constants(module.graph)
    return any([_merge(module, group) for group in siblings])  # noqa: C419  (each must run)


def _hoist_constants(graph: fx.Graph) -> None:
    """The merged product stands where the first one did, and needs the weights of all."""
    first = next(
        n
        for n in graph.nodes
        if n.op != "placeholder" and n not in derived.argument and not is_constant(n)
    )
    passed = False
    for node in list(graph.nodes):
        passed |= node is first
        if passed and is_constant(node):
            first.prepend(node)


def _bias(weight: Any, bias: Any) -> Any:
    return bias or ops.full_like(input=ops.getitem(input=weight, idx=(..., 0)), fill_value=0)


def _aligned(tensor: Any) -> Any:
    """A weight or a bias, with outputs of zero added so that the next one starts aligned."""
    spare, inner = -shape_of(tensor)[0] % _ALIGNMENT, (0, 0) * (symbolic(tensor).rank - 1)
    return ops.pad(input=tensor, pad=(*inner, 0, spare)) if spare else tensor


def _merge(module: fx.GraphModule, group: list[Any]) -> bool:
    weights, biases = ([node.kwargs[name] for node in group] for name in ("weight", "bias"))
    with building(module, before=group[0]) as builder:
        wide = list(map(_aligned, weights))
        bias = None
        if any(biases):
            bias = ops.cat(tensors=list(map(_aligned, map(_bias, weights, biases))))
        merged = ops.linear(input=group[0].kwargs["input"], weight=ops.cat(tensors=wide), bias=bias)
        starts = itertools.accumulate((shape_of(weight)[0] for weight in wide[:-1]), initial=0)
        parts = [
            ops.slice_tensor(input=merged, dim=-1, start=start, stop=start + shape_of(weight)[0])
            for start, weight in zip(starts, weights, strict=True)
        ]
        try:
            substitute(builder, dict(zip(group, parts, strict=True)))
        except DeclineError:
            builder.undo()
            return False
    for node in group:
        erase_if_dead(node)
    return True


merge_linears = Pass(
    "merge_linears", _merge_linears, needs=("functionalize",), after=("fold_weights",)
)
