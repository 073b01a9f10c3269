"""Winograd's F(m x m, 3 x 3) convolution, and its values in 16-bit integers.

A tile of m x m outputs is A' [(G g G') . (B' d B)] A, which takes a product at each of (m + 2)^2
points. Those are 0, 1, -1, then 2 and -2 for m = 4, then infinity.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acc.ir.rounding import finite_scale

_G = {
    2: [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
    4: [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ],
}
_A = {
    2: [[1, 1, 1, 0], [0, 1, -1, 1]],
    4: [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
}
TILES = tuple(_G)
_MOST_INPUT = 8191
_MOST_WEIGHT = 32767
_MOST_TOTAL = 2**31 // (_MOST_INPUT + 1)  # of the sizes of a point's weights, so no sum overflows
_LEAST_FACTOR = 2**-24
MOST_WHOLE_CHANNELS = 2**31 // (4 * 255 * 9 * 128)  # for the sums of `Int16Filters.whole`


def transformed(taps: Tensor, m: int) -> Tensor:
    """G g G', from [...][tap][pair of channels] to [...][point][pair of channels]."""
    one_way = torch.tensor(_G[m], dtype=torch.float64, device=taps.device)
    return torch.kron(one_way, one_way).to(taps.dtype) @ taps


def _spread(cells: Tensor, dim: int) -> Tensor:
    """B' d, along one dim. Kernels add in this order."""
    d = cells.unbind(dim)
    if len(d) == 4:
        return torch.stack([d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]], dim)
    even_near, odd_near = d[4] - 4 * d[2], d[3] - 4 * d[1]
    even_far, odd_far = d[4] - d[2], d[3] - d[1]
    near, far = (even_near + odd_near, even_near - odd_near), 2 * odd_far
    first, last = 4 * (d[0] - d[2]) + even_far, (d[5] - d[3]) - 4 * odd_far
    return torch.stack([first, *near, even_far + far, even_far - far, last], dim)


class Int16Filters(NamedTuple):
    """Each input channel is multiplied by its factor, so that its size is that of its effect."""

    codes: Tensor  # [point][out][in]
    scale: Tensor  # [point][out][1]
    factors: Tensor

    @classmethod
    def of(cls, weight: Tensor, m: int) -> Int16Filters:
        out_channels, channels = weight.shape[:2]
        taps = weight.flatten(2).permute(2, 0, 1).contiguous()
        peaks = taps.abs().amax(0).nan_to_num_(0, 0).amax(0)
        factors = (peaks / peaks.max()).nan_to_num_(1).clamp_min_(_LEAST_FACTOR)
        points = transformed((taps / factors).flatten(1), m).view(-1, out_channels, channels)
        scales = []
        for point in points:
            sizes = point.abs()
            step = (sizes.amax(1) / _MOST_WEIGHT).maximum(sizes.sum(1) / (_MOST_TOTAL - channels))
            scales.append(finite_scale(step)[:, None])
            point.div_(scales[-1]).round_().nan_to_num_(0)
        return cls(points, torch.stack(scales), factors)

    @classmethod
    def whole(cls, weight: Tensor) -> Int16Filters:
        """Of whole numbers, with no rounding: for m = 2, G g G' is in quarters."""
        points = transformed(4 * weight.flatten(0, 1).flatten(1).mT, 2).unflatten(
            1, weight.shape[:2]
        )
        return cls(points, torch.full_like(points[..., :1], 1 / 4), torch.ones_like(points[0, 0]))

    def convolved(self, images: Tensor, padding: Sequence[int]) -> Tensor:
        """Each point of each tile has a scale."""
        (top, left), side = padding, round(len(self.codes) ** 0.5)
        m, height, width = side - 2, images.shape[2] + 2 * top - 2, images.shape[3] + 2 * left - 2
        padded = F.pad(
            images.movedim(1, -1), (0, 0, left, left + -width % m, top, top + -height % m)
        )
        cells = padded.unfold(1, side, m).unfold(2, side, m).permute(4, 5, 0, 1, 2, 3)
        points = (_spread(_spread(cells, 1), 0) * self.factors).flatten(2, 4).flatten(0, 1)
        scale = finite_scale(points.abs().amax(2, keepdim=True) / _MOST_INPUT)
        codes = points.mul_(scale.reciprocal()).round_().nan_to_num_(0)
        products = codes @ self.codes.mT * self.scale.mT * scale
        squares = products.view(side, side, *cells.shape[2:5], products.shape[2])
        tiles = _collected(_collected(squares, m).transpose(0, 1), m)
        return tiles.permute(2, 5, 3, 1, 4, 0).flatten(4).flatten(2, 3)[..., :height, :width]


def _collected(points: Tensor, m: int) -> Tensor:
    """A' d, along the first dim. A point with no part in a row lends it no NaN."""
    rows = (zip(row, points, strict=True) for row in _A[m])
    return torch.stack([sum(a * point for a, point in row if a) for row in rows])  # type: ignore[misc]
