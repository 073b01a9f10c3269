"""Giving each layer the narrow format that its backend chooses for it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from passes.core import analysis, derived
from passes.core.builder import ops
from passes.core.manager import Pass
from passes.core.rewrite import require, rewrite_pass, rule
from passes.shapes.inference import shape_of

_NARROWED = {
    **dict.fromkeys((ops.linear, ops.fused_linear), ops.narrow_linear),
    ops.conv1d: ops.narrow_conv1d,
    **dict.fromkeys((ops.conv2d, ops.fused_conv2d), ops.narrow_conv2d),
    ops.embedding: ops.narrow_embedding,
    ops.grouped_mm: ops.narrow_grouped_mm,
}
NARROW_OPS = tuple(dict.fromkeys(_NARROWED.values()))
Choice = str | dict[str, Any]  # a format, or all the arguments that the narrow op adds
_LEAST_TABLE = 2**20  # weights. A smaller embedding would save too little to be worth its error


def _is_large(table: fx.Node) -> bool:
    return analysis.is_constant(table) and math.prod(shape_of(table)) >= _LEAST_TABLE


def narrow_layers(
    choose: Callable[[fx.Node], Choice], only: Callable[[fx.Node], bool] = lambda layer: True
) -> Pass:
    """`choose` gives a layer's format, or declines with `require`, and the layer stays as it is."""

    @rule(*_NARROWED)
    def narrow(root: fx.Node, **layer: Any) -> Any:
        if analysis.is_constant(root) or not only(root):
            return None
        weight, bias = layer["weight"], layer.get("bias")
        if root.target is ops.embedding and not _is_large(weight):
            return None
        require(analysis.dtype_of(root) == torch.float32, "it is not float32")
        require(analysis.is_constant(weight), "its weight is computed at run time")
        is_plain = len(shape_of(weight)) > 1 and analysis.is_dense(weight)
        require(0 not in shape_of(weight), "its weight is empty")
        require(is_plain, "its weight is no dense matrix")
        require(bias is None or shape_of(bias) == shape_of(weight)[:1], "its bias broadcasts")
        chosen = choose(root)
        options = {"format": chosen} if isinstance(chosen, str) else chosen
        return _NARROWED[root.target](**layer, **options)

    return rewrite_pass("narrow_layers", [narrow], after=["fuse_epilogues"])


def why_wide(node: fx.Node) -> str | None:
    """The reason, if that pass has left this layer as it was."""
    return derived.declined.get(node, {}).get("narrow")


def formats_of(constant: fx.Node) -> set[str]:
    """Those in which calls take it, if they take it as nothing but the weight of narrow ops."""
    users = [user for user in constant.users if not analysis.is_constant(user)]
    roles = {name for user in users for name, value in user.kwargs.items() if value is constant}
    whole = set(NARROW_OPS) - {ops.narrow_grouped_mm}  # which rounds each group by itself
    is_narrow = roles == {"weight"} and all(user.target in whole for user in users)
    return {str(user.kwargs["format"]) for user in users} if is_narrow else set()
