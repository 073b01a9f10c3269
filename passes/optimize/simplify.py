"""Identities that remove or merge ops, and that bring equal things to one form."""

from __future__ import annotations

import re
from typing import Any

from torch import fx

from acc.ir import facts, metadata
from passes.core import analysis
from passes.core.analysis import RESHAPES, argument, dtype_of, is_call, is_reshape, same_shape
from passes.core.builder import env_of, ops
from passes.core.rewrite import require, require_private, require_sizes, rewrite_pass, rule
from passes.optimize import masks
from passes.shapes.inference import shape_of, symbolic
from passes.shapes.rules.views import Pieces


@rule(*RESHAPES, ops.expand, ops.slice_tensor, ops.tile)
def same_shape_is_identity(root: fx.Node, input: fx.Node, **_: Any) -> Any:
    if not same_shape(root, input):
        return None
    if root.target is ops.tile:
        require_private(root)
    return input


@rule(ops.clone, ops.contiguous, ops.detach)
def copy_is_identity(root: fx.Node, input: fx.Node, **_: Any) -> Any:
    """Values do not depend on layout, and nothing is written any more."""
    require_private(root)
    return input


@rule(ops.to_dtype)
def cast_to_own_type(root: fx.Node, input: fx.Node, **_: Any) -> Any:
    return input if root in facts.aliases and dtype_of(root) == dtype_of(input) else None


@rule(ops.getitem)
def whole_slice(root: fx.Node, input: Any, idx: Any) -> Any:
    if is_call(input, ops.tuple_construct):
        return input.kwargs["tensors"][idx] if isinstance(idx, int) else None
    entries = idx if isinstance(idx, tuple) else (idx,)
    slices = all(entry is Ellipsis or isinstance(entry, slice) for entry in entries)
    return input if metadata.is_tensor(input) and slices and same_shape(root, input) else None


@rule(ops.getitem)
def part_of_split_is_slice(root: fx.Node, input: Any, idx: Any) -> Any:
    if not is_call(input, ops.split, ops.chunk) or not isinstance(idx, int):
        return None
    whole, dim = input.kwargs["input"], input.kwargs["dim"]
    require_sizes(whole)
    require(idx >= 0, "it counts from the end")
    pieces, length = symbolic(input), require_sizes(root)[dim]
    step = pieces.step if isinstance(pieces, Pieces) else pieces[0].shape[dim]
    is_open = env_of(root.graph.owning_module).depends_on_data(step, length)
    require(not is_open, "only the split can tell whether there is such a part")
    return ops.slice_tensor(input=whole, dim=dim, start=idx * step, stop=idx * step + length)


@rule(*RESHAPES, ops.getitem)
def reshape_of_reshape(root: fx.Node, input: Any, **_: Any) -> Any:
    if not is_reshape(root) or not is_reshape(input):
        return None
    require_private(root)
    return ops.reshape(input=input.kwargs["input"], shape=require_sizes(root))


@rule(ops.expand)
def expand_of_expand(root: fx.Node, input: Any, sizes: Any) -> Any:
    if not is_call(input, ops.expand):
        return None
    return ops.expand(input=input.kwargs["input"], sizes=require_sizes(root))


@rule(
    lambda x: ops.mul(input=x, other=1),
    lambda x: ops.div(input=x, other=1),
    lambda x: ops.pow(input=x, exponent=1),
    lambda x: ops.add(input=x, other=0),
)
def neutral_number(root: fx.Node, x: Any) -> Any:
    """Not a float plus 0, which turns -0.0 into 0.0, nor a complex number, whose parts mix."""
    dtype = dtype_of(root)
    if dtype != dtype_of(x) or dtype.is_complex:
        return None
    if root.target is ops.add and dtype.is_floating_point:
        return None
    require_private(root)
    return x


@rule(ops.pad)
def pad_by_nothing(root: fx.Node, input: Any, pad: Any, **_: Any) -> Any:
    if any(cells != 0 for cells in pad):
        return None
    require_private(root)
    return input


@rule(ops.conv1d, ops.conv2d, ops.conv3d)
def pad_into_convolution(root: fx.Node, input: Any, padding: Any, **layer: Any) -> Any:
    if not is_call(input, ops.pad) or argument(input, "mode") != "constant":
        return None
    cells = tuple(argument(input, "pad"))
    if argument(input, "value") not in (None, 0) or len(cells) != 2 * len(padding):
        return None
    even = cells[::2] == cells[1::2] and all(type(n) is int and n >= 0 for n in (*cells, *padding))
    require(even, "the padding is uneven, or not fixed")
    padding = tuple(own + more for own, more in zip(padding, cells[::-2], strict=True))
    return analysis.op_of(root)(input=argument(input, "input"), padding=padding, **layer)


@rule(ops.permute)
def permute_of_permute(root: fx.Node, input: Any, permutation: Any) -> Any:
    if list(permutation) == list(range(len(permutation))):
        return input
    if not is_call(input, ops.permute):
        return None
    order = tuple(input.kwargs["permutation"][dim] for dim in permutation)
    return ops.permute(input=input.kwargs["input"], permutation=order)


@rule(ops.cat)
def cat_of_one(root: fx.Node, tensors: Any, dim: int) -> Any:
    if len(tensors) != 1:
        return None
    require_private(root)
    return tensors[0]


@rule(lambda x: ops.pow(input=x, exponent=2))
def square_is_product(root: fx.Node, x: Any) -> Any:
    return ops.mul(input=x, other=x) if dtype_of(x) == dtype_of(root) else None


@rule(lambda x: ops.log(input=ops.add(input=x, other=1)))
def restore_log1p(root: fx.Node, x: Any) -> Any:
    """Only where the user wrote log1p: their own `log(1 + x)` keeps its rounding."""
    return ops.log1p(input=x) if "log1p" in facts.called.get(root, "") else None


@rule(ops.matmul)
def product_with_weight_is_linear(root: fx.Node, input: Any, other: Any) -> Any:
    if analysis.is_constant(input) or not analysis.is_constant(other) or symbolic(other).rank != 2:
        return None
    if not dtype_of(root).is_floating_point:
        return None
    require(analysis.is_dense(input) and analysis.is_dense(other), "an operand is sparse")
    return ops.linear(input=input, weight=ops.permute(input=other, permutation=(1, 0)))


@rule(ops.einsum)
def einsum_is_matmul(root: fx.Node, equation: str, operands: Any) -> Any:
    """Where it sums over one letter, and one more belongs to the second operand alone."""
    if not (found := re.fullmatch(r"(\w+),(\w+)->(\w+)", equation)):
        return None
    left, right, result = found.groups()
    batch = [x for x in result if x in left and x in right]
    rows, columns = ([x for x in result if x not in other] for other in (right, left))
    summed = [x for x in left if x not in result]
    orders = ([*batch, *rows, *summed], [*batch, *summed, *columns])
    if len(summed) != 1 or len(columns) != 1 or (batch and len(rows) != 1):
        return None
    if list(map(sorted, orders)) != [sorted(left), sorted(right)]:
        return None
    a, b = (
        ops.permute(input=operand, permutation=tuple(map(letters.index, order)))
        for operand, letters, order in zip(operands, (left, right), orders, strict=True)
    )
    require(shape_of(a)[-1] == shape_of(b)[-2], "the summed dim is broadcast")
    require(dtype_of(a) == dtype_of(b) and dtype_of(a).is_floating_point, "it is not on floats")
    made = [*batch, *rows, *columns]
    product = ops.matmul(input=a, other=b)
    return ops.permute(input=product, permutation=tuple(map(made.index, result)))


VIEW_RULES = [same_shape_is_identity, reshape_of_reshape, permute_of_permute, expand_of_expand]

log1p = rewrite_pass("restore_log1p", [restore_log1p])
simplify = rewrite_pass(
    "simplify",
    [
        *VIEW_RULES,
        copy_is_identity,
        cast_to_own_type,
        whole_slice,
        part_of_split_is_slice,
        neutral_number,
        pad_by_nothing,
        pad_into_convolution,
        cat_of_one,
        square_is_product,
        product_with_weight_is_linear,
        einsum_is_matmul,
        *masks.RULES,
    ],
    after=["restore_log1p"],
)
