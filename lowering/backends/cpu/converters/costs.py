"""Choosing how to compute a layer, from its shape."""

from __future__ import annotations

import math
import os
from typing import NamedTuple

# Estimates, in multiply-adds at the peak.
_WEIGHT_READ = 14  # reading one weight from main memory: 8 on one Zen 4 core, 22 on two of Zen 5
_TRANSFORM = 24  # transforming one channel of one point of a tile, on the way in or out


class Direct(NamedTuple):
    """A format to compute a convolution directly in. Winograd's is always fp32."""

    speedup: float
    weight_bytes: float


_FP32 = Direct(1, 4)


def winograd_tile(
    images: int, height: int, width: int, channels: int, out_channels: int, direct: Direct = _FP32
) -> int | None:
    """The best output tile for a 3x3 convolution with stride 1, or None to compute it directly."""
    if os.environ.get("ACC_CPU_WINOGRAD") == "0":
        return None

    def cost(rows: int, points: int, format: Direct = _FP32) -> float:
        # Weights are prefetched during the arithmetic, which hides most of the smaller of the two.
        read = _WEIGHT_READ * format.weight_bytes / _FP32.weight_bytes
        return points * channels * out_channels * math.hypot(rows / format.speedup, read)

    costs: dict[int | None, float] = {None: cost(images * height * width, 9, direct)}
    for m in (2, 4):
        tiles, points = images * math.ceil(height / m) * math.ceil(width / m), (m + 2) ** 2
        costs[m] = cost(tiles, points) + _TRANSFORM * tiles * points * (channels + out_channels)
    return min(costs, key=costs.__getitem__)
