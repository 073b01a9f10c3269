"""Finding attention that was written out by hand, and giving it the simplest operands.

    softmax(hide(scale * q @ k' + terms)) @ v

A mask that fills in a finite number, such as -1e9, is left alone: a query that sees no key then
gets the mean of the values, which no mask of `scaled_dot_product_attention` gives.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import torch
from torch import fx

from acc.ir import metadata
from passes.core import analysis
from passes.core.analysis import argument, dtype_of, is_call, is_reshape, same_shape
from passes.core.builder import ops
from passes.core.rewrite import require, rule
from passes.optimize import masks
from passes.optimize.halves import before_rounding, before_widening, require_one_float
from passes.shapes import sizes
from passes.shapes.inference import shape_of, symbolic

_sdpa = ops.scaled_dot_product_attention
_MAX_TERMS = 4


@rule(lambda shares, value: ops.matmul(input=shares, other=value))
def attention(root: fx.Node, shares: Any, value: Any) -> Any:
    """Half scores may be widened for the softmax, and its result rounded again."""
    if not is_call(softmax := before_rounding(shares), ops.softmax):
        return None
    scores, dim = before_widening(argument(softmax, "input")), argument(softmax, "dim")
    steps = (shares, softmax, argument(softmax, "input"))
    require(all(len(step.users) == 1 for step in steps), "the shares have another user")
    require(not any(map(analysis.is_ordered, steps)), "it touches memory that changes")
    require(dtype_of(softmax) in (dtype_of(root), torch.float32), "the softmax has another dtype")
    rank = symbolic(scores).rank
    require(rank >= 2 and dim % rank == rank - 1, "the softmax is not over the keys")
    visible, unmasked = _hidden_by(scores)
    path = _path_to_product(unmasked, _MAX_TERMS)
    require(path, "the scores are not a product")
    product = path[-1]
    require(all(len(step.users) == 1 for step in (scores, *path)), "the scores have another user")
    require(same_shape(product, scores), "the mask is larger than the scores")
    query, keys = argument(product, "input"), argument(product, "other")
    require(all(symbolic(x).rank == rank for x in (query, keys, value)), "the ranks differ")
    require_one_float(root, query, keys, value, scores)

    terms = [_term(step, below, product) for step, below in itertools.pairwise(path)]
    terms = [term for term in reversed(terms) if term is not None]
    require(visible is None or not terms, "it has both an added and a boolean mask")
    mask = functools.reduce(lambda a, b: ops.add(input=a, other=b), terms) if terms else visible
    return _sdpa(
        query=query,
        key=ops.permute(input=keys, permutation=(*range(rank - 2), rank - 1, rank - 2)),
        value=value,
        attn_mask=mask,
        scale=(len(path) > 1 and _factor(path[-2])) or 1.0,
        plain_softmax=True,
    )


def _hidden_by(scores: fx.Node) -> tuple[Any, Any]:
    """(the boolean mask of the scores that are not set to minus infinity, the scores before)."""

    def is_lowest(name: str) -> bool:
        fill = argument(scores, name)
        return bool((masks.uniform_value(fill) if metadata.is_tensor(fill) else fill) == -math.inf)

    if is_call(scores, ops.masked_fill) and is_lowest("value"):
        return ops.logical_not(input=argument(scores, "mask")), argument(scores, "input")
    if is_call(scores, ops.where) and dtype_of(argument(scores, "condition")) == torch.bool:
        if is_lowest("other"):
            return argument(scores, "condition"), argument(scores, "input")
        if is_lowest("input"):
            return ops.logical_not(input=argument(scores, "condition")), argument(scores, "other")
    return None, scores


def _path_to_product(node: Any, terms: int) -> list[Any]:
    """The nodes from `node` back to a matmul, through sums, reshapes and one last scaling."""
    if is_call(node, ops.matmul):
        return [node]
    if _factor(node) and is_call(argument(node, "input"), ops.matmul):
        return [node, argument(node, "input")]
    if terms and (is_call(node, ops.add) or is_reshape(node)):
        for operand in node.all_input_nodes:
            if path := _path_to_product(operand, terms - 1):
                return [node, *path]
    return []


def _term(step: fx.Node, below: fx.Node, product: fx.Node) -> Any:
    """What a step adds to the scores, if anything, in a shape that broadcasts to theirs."""
    if step.target is not ops.add:
        return None
    term = argument(step, "other" if argument(step, "input") is below else "input")
    require(term is not below and dtype_of(term) == dtype_of(product), "what is added is no mask")
    require(same_shape(step, below), "the mask is larger than the scores")
    if same_shape(step, product):
        return term
    is_fixed = analysis.is_constant(term) and sizes.is_static(*shape_of(step))
    require(is_fixed, "a mask that changes is added to reshaped scores")
    return ops.reshape(input=ops.expand(input=term, sizes=shape_of(step)), shape=shape_of(product))


def _factor(node: Any) -> float | None:
    """The moderate, positive number that a node multiplies its input by."""
    number = argument(node, "other") if is_call(node, ops.mul, ops.div) else None
    if not isinstance(number, int | float) or not 1e-6 < number < 1e6:
        return None
    return float(number if node.target is ops.mul else 1 / number)


@rule(_sdpa)
def scale_of_query_or_key(root: fx.Node, scale: Any, **arguments: Any) -> Any:
    for role in ("query", "key"):
        if factor := _factor(scaled := arguments[role]):
            features = shape_of(scaled)[-1]
            require(len(scaled.users) == 1, f"{scaled.name} has another user")
            require(not isinstance(scale, fx.Node) and sizes.is_static(features), "it is dynamic")
            require_one_float(root, argument(scaled, "input"))
            scale = factor * (max(features, 1) ** -0.5 if scale is None else scale)
            return _sdpa(**arguments | {role: argument(scaled, "input")}, scale=scale)
    return None


@rule(_sdpa)
def plainer_mask(root: fx.Node, attn_mask: Any, **arguments: Any) -> Any:
    """A mask that hides nothing is dropped, a causal one is a flag, and none needs expanding."""
    if attn_mask is None or arguments["is_causal"]:
        return None
    if masks.uniform_value(attn_mask) == (dtype_of(attn_mask) == torch.bool):  # True, or 0
        return _sdpa(**arguments)
    if is_call(attn_mask, ops.expand) and symbolic(argument(attn_mask, "input")).rank >= 2:
        return _sdpa(**arguments, attn_mask=argument(attn_mask, "input"))
    lengths = tuple(shape_of(arguments[role])[-2] for role in ("query", "key"))
    if shape_of(attn_mask)[-2:] == lengths and not arguments["plain_softmax"]:
        return _sdpa(**arguments | {"is_causal": True}) if masks.is_causal(attn_mask) else None
    return None


@rule(_sdpa)
def grouped_heads(root: fx.Node, key: Any, value: Any, **arguments: Any) -> Any:
    """Each head of the keys and values is repeated for a group of queries."""
    if arguments["plain_softmax"] or symbolic(root).rank != 4:
        return None
    shared = [_before_repeating_heads(x) for x in (key, value)]
    if None in shared or len({shape_of(x)[:2] for x in shared}) != 1:
        return None
    if not shape_of(arguments["query"])[:-2] == shape_of(key)[:2] == shape_of(value)[:2]:
        return None
    return _sdpa(**arguments | {"enable_gqa": True}, key=shared[0], value=shared[1])


def _before_repeating_heads(node: Any) -> Any:
    if is_call(node, ops.repeat_interleave) and argument(node, "dim") in (1, -3):
        is_even = isinstance(argument(node, "repeats"), int) and symbolic(node).rank == 4
        return argument(node, "input") if is_even else None
    if not is_reshape(node) or not is_call(wide := argument(node, "input"), ops.expand):
        return None
    source = argument(wide, "input")
    if symbolic(source).rank != 5 or len(node.users) != 1:
        return None
    batch, heads, one, *rest = shape_of(source)
    copies = shape_of(wide)[2]
    expected = (1, (batch, heads, copies, *rest), (batch, heads * copies, *rest))
    if (one, shape_of(wide), shape_of(node)) != expected:
        return None
    return ops.squeeze(input=source, dim=2)


RULES = [attention, scale_of_query_or_key, plainer_mask, grouped_heads]
