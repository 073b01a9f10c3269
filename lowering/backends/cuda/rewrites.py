"""Rewrites that save launches around cuDNN, which adds a bias only together with a ReLU."""

from __future__ import annotations

from typing import Any

from torch import fx

from acc.ir import facts, metadata
from passes.core.analysis import dtype_of, is_call, is_constant
from passes.core.builder import ops
from passes.core.rewrite import require, rewrite_pass, rule
from passes.optimize.halves import cast, widened


@rule(ops.fused_conv2d)
def bias_of_shortcut(root: fx.Node, residual: Any, bias: Any, **layer: Any) -> Any:
    """(W x + b) + (V y + c)  =  (W x + (b + c)) + V y"""
    if not is_call(residual, ops.conv2d) or (moved := residual.kwargs["bias"]) is None:
        return None
    require(len(residual.users) == 1, f"the output of {residual.name} has another user")
    require(is_constant(bias) and is_constant(moved), "the biases change")
    shortcut = ops.conv2d(**residual.kwargs | {"bias": None})
    metadata.set_source(shortcut, facts.source[residual])
    total = ops.add(input=widened(bias), other=widened(moved)) if bias else moved
    return ops.fused_conv2d(**layer, bias=cast(total, dtype_of(root)), residual=shortcut)


join_biases = rewrite_pass("join_biases", [bias_of_shortcut], after=["fuse_epilogues"])
