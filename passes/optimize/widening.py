"""Computing a half-precision model in float32, for a backend whose kernels take nothing else.

A product's last bit depends on the order of its sum, so no program can count on the bits of what
follows from one. In bfloat16, that is computed in float32, and is rounded only where its bits
show: where it leaves the graph, reaches an op that is not continuous, or is cast down and up
again. Every op then reads the rounded value. All else stays as eager has it.

float16 also overflows, so there each product alone is widened, and its result is rounded.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.fx.passes.shape_prop import TensorMetadata

from acc.ir import facts, metadata
from acc.ir.registry import OPS, Trait
from acc.ir.rounding import HALVES
from passes.core import analysis, derived
from passes.core.analysis import argument, dtype_of, is_call
from passes.core.builder import building, named_ops, ops
from passes.core.manager import Pass
from passes.shapes import Shaped
from passes.shapes.inference import set_symbolic, symbolic

_PRODUCTS = named_ops(
    "linear fused_linear matmul einsum grouped_mm scaled_dot_product_attention lstm gru conv1d "
    "conv2d conv3d fused_conv2d conv_transpose1d conv_transpose2d conv_transpose3d rnn_tanh "
    "rnn_relu"
)
# Like any op whose result is not a float, these turn a last bit into a whole step.
_STEPPED = named_ops(
    "floor ceil round trunc sign floor_div trunc_div remainder fmod nan_to_num histc"
)
# Like views, these only pick elements, and are exact in any dtype.
_MOVES = named_ops(
    "cat clone flip gather getitem index_copy index_select laid_out masked_fill masked_scatter pad "
    "repeat_interleave roll scatter setitem tile to_dtype tril triu where"
)
_SEES_MEMORY = Trait.READS_VALUES | Trait.READS_STRIDES


def _dtypes(*nodes: fx.Node) -> set[Any]:
    return {tensor.dtype for node in nodes for tensor in analysis.tensors_of(symbolic(node))}


def _is_move(node: fx.Node) -> bool:
    return node.target in _MOVES or bool(metadata.traits(node) & (Trait.VIEW | Trait.MAYBE_VIEW))


def _can_widen(node: fx.Node, half: torch.dtype) -> bool:
    if node.target not in OPS or node.target.__module__ != ops.__name__ or node.target in _STEPPED:
        return False
    if analysis.is_constant(node) or analysis.is_ordered(node) or node in derived.for_caller:
        return False
    if node in derived.unruled or metadata.traits(node) & _SEES_MEMORY:
        return False
    is_plain = isinstance(symbolic(node), Shaped) or (
        isinstance(symbolic(node), tuple)  # whose parts are rounded as they are picked
        and all(analysis.is_element(user) and _can_widen(user, half) for user in node.users)
    )
    if len({analysis.device_of(n) for n in (node, *node.all_input_nodes) if _dtypes(n)}) != 1:
        return False
    floats = {dtype for dtype in _dtypes(*node.all_input_nodes) if dtype.is_floating_point}
    return is_plain and bool(_dtypes(node)) and _dtypes(node) | floats <= {half, torch.float32}


def is_half_product(node: fx.Node, halves: Collection[torch.dtype] = HALVES) -> bool:
    return node.target in _PRODUCTS and not _dtypes(node, *node.all_input_nodes).isdisjoint(halves)


def _after_products(graph: fx.Graph, half: torch.dtype) -> set[fx.Node]:
    """The ops that could be widened, among the products and the floats that follow from them."""
    inexact: set[fx.Node] = set()
    for node in graph.nodes:
        follows = not inexact.isdisjoint(node.all_input_nodes) or is_half_product(node, [half])
        is_float = follows and any(dtype.is_floating_point for dtype in _dtypes(node))
        if is_float and not analysis.is_constant(node):
            inexact.add(node)
    return {node for node in inexact if _can_widen(node, half)}


def _whose_bits_show(graph: fx.Graph, candidates: Collection[fx.Node]) -> set[fx.Node]:
    shown: set[fx.Node] = set()
    promoted: set[fx.Node] = set()  # they reach float32 with no arithmetic on the way
    for node in filter(candidates.__contains__, reversed(graph.nodes)):
        users = [user for user in node.users if user.target is not ops.size]
        moves = list(filter(_is_move, users))
        if torch.float32 in _dtypes(*users) or not promoted.isdisjoint(moves):
            promoted.add(node)
        is_round_trip = node in promoted and is_call(node, ops.to_dtype) and _narrows(node)
        if is_round_trip or any(u not in candidates for u in users) or not shown.isdisjoint(moves):
            shown.add(node)
    return shown


def _narrows(cast: fx.Node) -> bool:
    return bool(dtype_of(cast).itemsize < dtype_of(argument(cast, "input")).itemsize)


def _in_float32(described: Any) -> Any:
    if isinstance(described, TensorMetadata):
        return described._replace(dtype=torch.float32)
    if isinstance(described, Shaped):
        return dataclasses.replace(described, dtype=torch.float32)
    return type(described)(map(_in_float32, described))


class _Widener:
    def __init__(self, module: fx.GraphModule, half: torch.dtype) -> None:
        self._module, self._half = module, half
        self._casts: dict[fx.Node, fx.Node] = {}

    def widen(self, node: fx.Node, *, rounds: bool) -> None:
        """Its operands must have had their turn."""
        described, is_half = facts.tensor_meta[node], dtype_of(node) == self._half
        reads_wide = torch.float32 in _dtypes(*node.all_input_nodes)
        if _is_move(node) and (not reads_wide or (rounds and not analysis.is_element(node))):
            return
        if is_call(node, ops.to_dtype):  # its operand is float32 by now, and no caller sees it
            node.replace_all_uses_with(argument(node, "input"))
            node.graph.erase_node(node)
            return
        kwargs: Any = fx.map_arg(node.kwargs, lambda operand: self._wide(operand, node))
        node.kwargs = {n: torch.float32 if x is self._half else x for n, x in kwargs.items()}
        metadata.set_described(node, _in_float32(described))
        set_symbolic(node, _in_float32(symbolic(node)))
        if rounds and is_half:
            with building(self._module, before=node.next, like=node):
                rounded = ops.to_dtype(input=node, dtype=self._half)
            metadata.set_described(rounded, described)
            node.replace_all_uses_with(rounded, lambda user: user is not rounded)

    def _wide(self, operand: fx.Node, user: fx.Node) -> fx.Node:
        if dtype_of(operand) != self._half:
            return operand
        if operand not in self._casts:
            # The model's own cast would be merged with this one, and its layers are not 16-bit.
            is_alone = not any(is_call(other, ops.to_dtype) for other in operand.users)
            with building(self._module, before=user):
                self._casts[operand] = ops.to_dtype(input=operand, dtype=torch.float32)
            if is_alone:
                derived.widened_from[self._casts[operand]] = self._half
        return self._casts[operand]


def _widen(
    module: fx.GraphModule, half: torch.dtype, nodes: set[fx.Node], rounded: set[fx.Node]
) -> bool:
    widener = _Widener(module, half)
    for node in [node for node in module.graph.nodes if node in nodes]:
        widener.widen(node, rounds=node in rounded)
    if nodes:
        derived.widened_from[module] = half
    return bool(nodes)


def _widen_bfloat16(module: fx.GraphModule) -> bool:
    nodes = _after_products(module.graph, torch.bfloat16)
    return _widen(module, torch.bfloat16, nodes, _whose_bits_show(module.graph, nodes))


def _widen_products(module: fx.GraphModule) -> bool:
    changed = False
    for half in HALVES:
        products = {
            n for n in module.graph.nodes if is_half_product(n, [half]) and _can_widen(n, half)
        }
        products.update(*[n.users for n in products if not metadata.is_tensor(n)])
        changed |= _widen(module, half, products, products)
    return changed


widen_bfloat16 = Pass("widen_bfloat16", _widen_bfloat16, needs=("functionalize",))
widen_products = Pass("widen_products", _widen_products, needs=("functionalize",))


def own_format(layer: fx.Node) -> str | None:
    """The 16-bit format that the model has this float32 layer in, if it is in one."""

    def was(half: torch.dtype, weight: Any) -> bool:
        while isinstance(weight, fx.Node) and not is_call(weight, ops.to_dtype):
            if is_call(weight, ops.cat):
                return all(was(half, part) for part in argument(weight, "tensors"))
            weight = argument(weight, "input")  # through what has been folded into it
        return isinstance(weight, fx.Node) and derived.widened_from.get(weight) == half

    weight = argument(layer, "weight")
    if was(torch.bfloat16, weight):
        return "bf16"
    is_linear = len(symbolic(weight).shape) == 2 or layer.target is ops.grouped_mm
    return "fp16" if is_linear and was(torch.float16, weight) else None
