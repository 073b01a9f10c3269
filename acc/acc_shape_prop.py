"""fx2trt's way to give the nodes of a graph their shapes."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.fx.passes.shape_prop import ShapeProp

from acc.ir import metadata

__all__ = ["AccShapeProp"]


class AccShapeProp(ShapeProp):
    """`AccShapeProp(module).propagate(*inputs)` runs a graph, and sets on each node the
    `tensor_meta` and `tensor_rank` that a trace would have."""

    def run_node(self, n: fx.Node) -> Any:
        with torch.no_grad():
            result = super().run_node(n)
        metadata.set_result(n, result)
        return result
