"""Choosing how to compute a convolution, from its shape."""

from __future__ import annotations

import math
import os
from typing import NamedTuple

from acc.ir.winograd import TILES
from passes.shapes import sizes
from passes.shapes.sizes import Size

# Estimates, in multiply-adds at the peak.
_BYTE_READ = 3.5  # of weights from main memory: 2 on one Zen 4 core, 5.5 on two of Zen 5
_TRANSFORM = 24  # transforming one channel of one point of a tile, on the way in or out


class Arithmetic(NamedTuple):
    speedup: float  # of its tile, over fp32's
    bytes: int  # of a weight
    unit: int = 1  # a run of channels is padded to a multiple of it
    rounding: float = 0  # the cost of making one input a code
    scaling: float = 0  # and of making one sum a float


FP32 = Arithmetic(1, 4)


class Convolution(NamedTuple):
    """With one group."""

    images: int
    height: int  # of the result
    width: int
    channels: int
    out_channels: int
    kernel: tuple[int, int] = (3, 3)
    stride: int = 1  # input pixels for each output

    def costs(self, direct: Arithmetic, winograd: Arithmetic | None) -> dict[int, float]:
        """By the side of Winograd's tile, or 0 for computing it directly."""
        pixels, (lines, taps) = self.images * self.height * self.width, self.kernel
        depth = lines * math.ceil(taps * self.channels / direct.unit) * direct.unit
        inputs = self.channels * min(self.stride, lines * taps)
        costs = {0: self._product(direct, pixels, depth, inputs)}
        if winograd and os.environ.get("ACC_CPU_WINOGRAD") != "0":
            for m in TILES:
                tiles = self.images * math.ceil(self.height / m) * math.ceil(self.width / m)
                transforms = _TRANSFORM * tiles * (self.channels + self.out_channels)
                product = self._product(winograd, tiles, self.channels, self.channels)
                costs[m] = (m + 2) ** 2 * (product + transforms)
        return costs

    def _product(self, kind: Arithmetic, rows: int, depth: int, inputs: int) -> float:
        # Weights are prefetched during the arithmetic, which hides most of the smaller of the two.
        each_weight = math.hypot(rows / kind.speedup, kind.bytes * _BYTE_READ)
        each_row = inputs * kind.rounding + self.out_channels * kind.scaling
        return depth * self.out_channels * each_weight + rows * each_row


def cheapest(costs: dict[int, float]) -> int:
    return min(costs, key=costs.__getitem__)


def is_thin(rows: Size, depth: Size, columns: Size, *, is_packed: bool) -> bool:
    """Whether plain loops beat the tiles of a product: it would fill too little of one, or use the
    right matrix too seldom to pay for packing it, unless that `is_packed` at load time."""

    def is_at_most(size: Size, most: int) -> bool:
        return bool(sizes.is_static(size) and size <= most)

    if is_packed:
        return columns == 1 or (is_at_most(depth, 4) and is_at_most(columns, 4))
    return columns == 1 or is_at_most(depth, 4) or is_at_most(rows, 4)
