"""Where torch samples an image faster than the loops do."""

from __future__ import annotations

import math

from torch import fx

from acc import acc_ops as ops
from acc.ir import metadata
from lowering.backends.cpu.converters.cpu_builder import backend
from lowering.loops.ops.warping import FEW_CHANNELS

_MANY_PLACES = 2**15  # whose cells and weights no longer stay in cache


def _has_few_channels(node: fx.Node) -> str | None:
    batch, channels, *sides = metadata.of_tensor(node).shape
    is_large = len(sides) == 2 and batch * math.prod(sides) >= _MANY_PLACES
    is_few = is_large and channels < FEW_CHANNELS and node.kwargs["mode"] != "bicubic"
    return "it stores no cells and weights, which few channels do not repay" if is_few else None


backend.restrict(ops.grid_sample, slower=[_has_few_channels])
