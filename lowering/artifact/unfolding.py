"""The way back from a layer's folded weight to the rows of the model's matrices that are in it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from acc import acc_ops as ops
from acc.ir import metadata
from lowering.kit.rounded import Step
from lowering.kit.weights import Weight, Weights
from passes.core import analysis
from passes.core.analysis import argument, is_call
from passes.shapes.inference import shape_of

_LEAST_FACTOR = 1e-20  # a smaller one may have wiped out what it scaled


def unfoldings(
    node: fx.Node, weights: Weights, steps: tuple[Step, ...] = ()
) -> Iterator[tuple[Tensor, range, tuple[Step, ...]]]:
    if rows := _rows_of_a_matrix(node):
        yield weights.sources(Weight(node))[0], rows, steps
    for operand, more in _inverses(node, weights):
        if analysis.dtype_of(operand) in (torch.float32, torch.bfloat16, torch.float16):
            yield from unfoldings(operand, weights, (*steps, *more))


def _rows_of_a_matrix(node: fx.Node) -> range | None:
    """Those that a node is. `nn.MultiheadAttention` has three layers in one matrix."""
    if node.op == "get_attr":
        return range(sum(shape_of(node)[:1]))
    whole, index = argument(node, "input"), argument(node, "idx")
    if is_call(node, ops.slice_tensor) and argument(node, "dim") in (0, -len(shape_of(node))):
        index = slice(argument(node, "start"), argument(node, "stop"))
    if not isinstance(index, slice) or index.step is not None or node.all_input_nodes != [whole]:
        return None
    return range(shape_of(whole)[0])[index] if whole.op == "get_attr" else None


def _inverses(node: fx.Node, weights: Weights) -> Iterator[tuple[Any, list[Step]]]:
    """Each operand that can be had again from the node's result, and how."""
    operand = argument(node, "input")
    if is_call(node, ops.to_dtype, ops.contiguous, ops.clone, ops.detach, ops.laid_out):
        yield operand, []
    elif analysis.is_reshape(node):
        yield operand, [("reshape", shape_of(operand))]
    elif is_call(node, ops.permute):
        order = [dim % len(shape_of(node)) for dim in argument(node, "permutation")]
        yield operand, [("permute", tuple(map(order.index, range(len(order)))))]
    elif is_call(node, ops.pad) and min(pad := argument(node, "pad"), default=0) >= 0:
        starts = enumerate(pad[::2], 1)
        yield operand, [("narrow", -dim, at, shape_of(operand)[-dim]) for dim, at in starts]
    elif is_call(node, ops.cat):
        dim, start = argument(node, "dim"), 0
        for part in argument(node, "tensors"):
            if len(shape_of(part)) == len(shape_of(node)):
                yield part, [("narrow", dim, start, length := shape_of(part)[dim])]
                start += length
    elif is_call(node, ops.mul, ops.div):
        pairs = [(operand, argument(node, "other"))]
        for scaled, by in [*pairs, pairs[0][::-1]] if node.target is ops.mul else pairs:
            if _is_as_large(scaled, node) and not _is_as_large(by, node):
                factor = weights[Weight(by)] if isinstance(by, fx.Node) else by
                factor = torch.as_tensor(factor, device="cpu").float().contiguous()
                if (factor.isfinite() & (factor.abs() >= _LEAST_FACTOR)).all():
                    yield scaled, [("div" if node.target is ops.mul else "mul", factor)]


def _is_as_large(value: Any, node: fx.Node) -> bool:
    return metadata.is_tensor(value) and analysis.same_shape(value, node)
