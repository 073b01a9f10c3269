"""Giving a convolution or a linear layer the addition and the activation that follow it."""

from __future__ import annotations

from typing import Any

from torch import fx

from acc.ir import facts, metadata
from passes.core.analysis import dtype_of, is_call, same_shape
from passes.core.builder import ops
from passes.core.rewrite import require, rewrite_pass, rule

ACTIVATIONS = (
    ops.relu,
    ops.hardtanh,
    ops.leaky_relu,
    ops.gelu,
    ops.silu,
    ops.sigmoid,
    ops.tanh,
    ops.hardswish,
    ops.hardsigmoid,
)
_FUSED: dict[Any, Any] = {ops.conv2d: ops.fused_conv2d, ops.linear: ops.fused_linear}
_FUSED |= {fused: fused for fused in _FUSED.values()}


def _is_open(layer: Any) -> bool:
    return is_call(layer, *_FUSED) and layer.kwargs.get("activation") is None


def _extended(layer: Any, **epilogue: Any) -> Any:
    require(len(layer.users) == 1, f"the output of {layer.name} has another user")
    fused = _FUSED[layer.target](**layer.kwargs | epilogue)
    metadata.set_source(fused, facts.source[layer])
    return fused


@rule(lambda layer, residual: ops.add(input=layer, other=residual))
def fuse_residual(root: fx.Node, layer: Any, residual: Any) -> Any:
    if not _is_open(layer) or layer.kwargs.get("residual") or not metadata.is_tensor(residual):
        return None
    require(residual is not layer, "it is added to itself")
    require(
        same_shape(residual, layer) and dtype_of(residual) == dtype_of(layer),
        "the addition broadcasts",
    )
    return _extended(layer, residual=residual)


@rule(*ACTIVATIONS)
def fuse_activation(root: fx.Node, input: Any, **options: Any) -> Any:
    if not _is_open(input):
        return None
    require(root.all_input_nodes == [input], "its options are computed")
    return _extended(input, activation=(metadata.target_name(root), options))


fuse_epilogues = rewrite_pass(
    "fuse_epilogues",
    [fuse_residual, fuse_activation],
    after=["fold_weights", "recognize", "merge_linears"],
)
