"""Computing with pairs of floats, where complex numbers are made from them and taken apart again.

No backend has a complex dtype, but a spectrum's magnitude and a rotary embedding need none.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from acc.ir import facts
from passes.core import analysis
from passes.core.builder import ops
from passes.core.rewrite import require, require_sizes, rewrite_pass, rule
from passes.shapes.inference import shape_of

_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}
_MAX_STEPS = 64  # of a computation that is followed back, such as an unrolled recurrence
_Pairs = Callable[[Any], Any]


def _parts(pairs: Any) -> list[Any]:
    return [ops.getitem(input=pairs, idx=(Ellipsis, part)) for part in (0, 1)]


def _paired(*parts: Any) -> Any:
    return ops.cat(tensors=[ops.unsqueeze(input=part, dim=-1) for part in parts], dim=-1)


def _pairs_of(z: Any) -> Any:
    """`view_as_real(z)`, with no op on complex numbers but those on weights."""

    @functools.cache
    def pairs(node: Any) -> Any:
        require(pairs.cache_info().misses <= _MAX_STEPS, "too many complex ops lead to it")
        require(analysis.dtype_of(node) == analysis.dtype_of(z), "it mixes complex and real")
        require(not analysis.is_ordered(node), "it touches memory that changes")
        if analysis.is_call(node, ops.view_as_complex):
            return node.kwargs["input"]
        if analysis.is_constant(node):
            return ops.view_as_real(input=ops.clone(input=node))  # it may be a lazy conjugate
        if node.target in (ops.add, ops.sub, ops.mul, ops.div):
            return _arithmetic(node, pairs)
        if analysis.is_call(node, ops.polar):
            size, angle = node.kwargs.values()
            return _paired(*(ops.mul(input=size, other=f(input=angle)) for f in (ops.cos, ops.sin)))
        return _moved(node, pairs)

    require(analysis.dtype_of(z) in _REAL, "it is in half precision")
    return pairs(z)


def _arithmetic(node: fx.Node, pairs: _Pairs) -> Any:
    op, dtype = analysis.op_of(node), analysis.dtype_of(node)
    left, right = node.kwargs.values()
    if op is ops.mul and analysis.dtype_of(left) != dtype:
        left, right = right, left
    if op in (ops.mul, ops.div) and analysis.dtype_of(right) == _REAL[dtype]:
        return op(input=pairs(left), other=ops.unsqueeze(input=right, dim=-1))
    if op in (ops.mul, ops.div) and isinstance(right, int | float):
        return op(input=pairs(left), other=right)
    require(op is not ops.div, "it divides by a complex number")
    if op is not ops.mul:
        return op(input=pairs(left), other=pairs(right))
    (a, b), (c, d) = _parts(pairs(left)), _parts(pairs(right))
    ac, bd, ad, bc = (ops.mul(input=x, other=y) for x, y in ((a, c), (b, d), (a, d), (b, c)))
    return _paired(ops.sub(input=ac, other=bd), ops.add(input=ad, other=bc))


def _moved(node: fx.Node, pairs: _Pairs) -> Any:
    input, idx = analysis.argument(node, "input"), analysis.argument(node, "idx")
    if analysis.is_call(node, ops.contiguous, ops.clone, ops.detach):
        return pairs(input)
    if analysis.is_reshape(node):
        return ops.reshape(input=pairs(input), shape=(*require_sizes(node), 2))
    rank = len(shape_of(node))
    if analysis.is_call(node, ops.permute):
        order = [dim % rank for dim in analysis.argument(node, "permutation")]
        return ops.permute(input=pairs(input), permutation=(*order, rank))
    if analysis.is_call(node, ops.slice_tensor):
        dim = analysis.argument(node, "dim") % rank
        return ops.slice_tensor(**{**node.kwargs, "input": pairs(input), "dim": dim})
    require(analysis.is_call(node, ops.getitem), f"{node.name} needs complex numbers")
    require(not analysis.is_element(node), f"{node.name} needs complex numbers")
    entries = idx if isinstance(idx, tuple) else (idx,)
    return ops.getitem(input=pairs(input), idx=(*entries, slice(None)))


@rule(ops.view_as_real)
def take_pairs(root: fx.Node, input: Any) -> Any:
    if analysis.is_constant(root):
        return None
    pairs = _pairs_of(input)
    if not analysis.escapes(root):
        return pairs
    whole = root
    while sources := analysis.memory_sources(whole):
        whole = sources[0]
    is_callers = whole.op == "get_attr" or whole in facts.input_index
    require(not is_callers, "it is a view of the caller's own tensor")
    return ops.clone(input=pairs)


@rule(ops.abs)
def magnitude(root: fx.Node, input: Any) -> Any:
    if not analysis.dtype_of(input).is_complex or analysis.is_constant(root):
        return None
    real, imaginary = _parts(_pairs_of(input))
    return ops.hypot(input=real, other=imaginary)


complex_pairs = rewrite_pass("complex_pairs", [take_pairs, magnitude])
