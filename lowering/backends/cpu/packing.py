"""Weights in the layouts that the kernels read. kernels.h describes each."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

# G of F(m, 3): each row evaluates the filter at one point. The points are 0, 1, -1, then 2 and
# -2 for m = 4, then infinity, and must match the transforms in winograd.c.
_FILTER_TRANSFORMS = {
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


def padded(tensor: Tensor, panel: int) -> Tensor:
    """With zeros after the last output channel, up to a whole number of panels."""
    missing = -tensor.shape[0] % panel
    return F.pad(tensor, (*[0, 0] * (tensor.dim() - 1), 0, missing)) if missing else tensor


def direct(weight: Tensor, panel: int) -> Tensor:
    """From [out][in] or [out][in][y][x] to [panel][y][x][in][panel's channels]."""
    panels = padded(weight, panel).reshape(-1, panel, weight.shape[1], weight.shape[2:].numel())
    return panels.permute(0, 3, 2, 1).contiguous()


def winograd(weight: Tensor, m: int, panel: int) -> Tensor:
    """G g G' for every pair of channels, as [panel][point][in][panel's channels]."""
    transform = torch.tensor(_FILTER_TRANSFORMS[m], dtype=torch.float64, device=weight.device)
    return torch.kron(transform, transform).float() @ direct(weight, panel).flatten(2)
