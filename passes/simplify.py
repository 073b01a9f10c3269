"""Identities that remove or merge ops, and that bring equal things to one form."""

from __future__ import annotations

from typing import Any

from torch import fx

from acc import acc_ops as ops
from acc import metadata
from passes import analysis
from passes.analysis import dtype_of, is_call
from passes.builder import env_of
from passes.rewrite import require, rewrite_pass, rule
from passes.shapes import sizes
from passes.shapes.inference import shape_of, symbolic

RESHAPES = (ops.reshape, ops.flatten, ops.unflatten, ops.squeeze, ops.unsqueeze)


def same_shape(a: fx.Node, b: fx.Node) -> bool:
    return symbolic(a).rank == symbolic(b).rank and all(map(sizes.same, shape_of(a), shape_of(b)))


def _shares_nothing_new(root: fx.Node) -> None:
    require(not analysis.escapes(root), "the caller would get another tensor's memory")


@rule(*RESHAPES, ops.expand, ops.slice_tensor, ops.tile)
def same_shape_is_identity(root: fx.Node, input: fx.Node, **_: Any) -> Any:
    if not same_shape(root, input):
        return None
    if root.target is ops.tile:
        _shares_nothing_new(root)
    return input


@rule(ops.clone, ops.contiguous, ops.detach)
def copy_is_identity(root: fx.Node, input: fx.Node, **_: Any) -> Any:
    """Values do not depend on layout, and nothing is written any more."""
    _shares_nothing_new(root)
    return input


@rule(ops.to_dtype)
def cast_to_own_type(root: fx.Node, input: fx.Node, **_: Any) -> Any:
    return input if "aliases" in root.meta and dtype_of(root) == dtype_of(input) else None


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
    step, length = symbolic(input)[0].shape[dim], shape_of(root)[dim]
    require(
        not env_of(root.graph.owning_module).depends_on_data(step, length), "sizes depend on data"
    )
    return ops.slice_tensor(input=whole, dim=dim, start=idx * step, stop=idx * step + length)


@rule(*RESHAPES)
def reshape_of_reshape(root: fx.Node, input: Any, **_: Any) -> Any:
    if not is_call(input, *RESHAPES):
        return None
    _shares_nothing_new(root)
    require(
        not env_of(root.graph.owning_module).depends_on_data(*shape_of(root)),
        "sizes depend on data",
    )
    return ops.reshape(input=input.kwargs["input"], shape=shape_of(root))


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
    _shares_nothing_new(root)
    return tensors[0]


@rule(lambda x: ops.pow(input=x, exponent=2))
def square_is_product(root: fx.Node, x: Any) -> Any:
    return ops.mul(input=x, other=x) if dtype_of(x) == dtype_of(root) else None


@rule(lambda x: ops.log(input=ops.add(input=x, other=1)))
def restore_log1p(root: fx.Node, x: Any) -> Any:
    """Only where the user wrote log1p: their own `log(1 + x)` keeps its rounding."""
    return ops.log1p(input=x) if "log1p" in root.meta.get("called", "") else None


@rule(ops.matmul)
def product_with_weight_is_linear(root: fx.Node, input: Any, other: Any) -> Any:
    if analysis.is_constant(input) or not analysis.is_constant(other) or symbolic(other).rank != 2:
        return None
    if not dtype_of(root).is_floating_point:
        return None
    return ops.linear(input=input, weight=ops.permute(input=other, permutation=(1, 0)))


log1p = rewrite_pass("restore_log1p", [restore_log1p])
simplify = rewrite_pass(
    "simplify",
    [
        same_shape_is_identity,
        copy_is_identity,
        cast_to_own_type,
        whole_slice,
        part_of_split_is_slice,
        reshape_of_reshape,
        permute_of_permute,
        cat_of_one,
        square_is_product,
        product_with_weight_is_linear,
    ],
    after=["restore_log1p"],
)
