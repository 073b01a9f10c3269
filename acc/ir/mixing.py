"""Evening out a linear layer's inputs, so that they share a scale with little loss.

A language model's rows have a few values far larger than the rest. With a Hadamard matrix H of
size n, which is its own inverse but for n, and any factors f,

    x · w = H(x f / n) · H(w / f)

and each large value is spread over its chunk of n. This needs no data.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64  # values that are mixed together
_STEPS = 16  # factors are multiples of its inverse, so the order of a sum seldom changes one
_LEAST_FACTOR = 1 / 8
_LEAST_USUAL = 2 / 3  # which bounds the harm, where that guess is wrong
# The Hadamard transform of these signs is flat, so a row's mean does not gather in one value.
_SIGNS = [(-1) ** (i & i >> 3).bit_count() for i in range(CHUNK)]


def padded(rows: Tensor, unit: int, value: float = 0) -> Tensor:
    missing = -rows.shape[-1] % unit
    return F.pad(rows, (0, missing), value=value) if missing else rows


def _transformed(rows: Tensor) -> Tensor:
    """Kernels add in this order."""
    shape = rows.shape
    for bit in range(CHUNK.bit_length() - 1):
        first, second = rows.reshape(-1, 2, 1 << bit).unbind(1)
        rows = torch.stack([first + second, first - second], 1)
    return rows.view(shape)


def _transposed(rows: Tensor, height: int) -> Tensor:
    """Mixed chunks are interleaved, which lets a kernel pack four codes in a word quickly."""
    return rows.reshape(-1, height, CHUNK // height).mT.reshape(rows.shape)


def factors_for(norms: Tensor) -> Tensor:
    """f / n, from the norm of each input's weights. An input whose weights are small matters less,
    and is scaled down to match. One whose weights are unusual either way is often large, so it is
    scaled down a little more."""
    ratios = (norms / norms.nanmedian()).nan_to_num(1)
    usual = ratios.minimum(ratios.rsqrt()).clamp_min(_LEAST_USUAL)
    sizes = (ratios.clamp_max(1) * usual).clamp_min(_LEAST_FACTOR)
    sizes = padded((sizes * _STEPS).round() / _STEPS, CHUNK, 1)
    return (sizes.view(-1, CHUNK) * norms.new_tensor(_SIGNS) / CHUNK).flatten()


def mixed_inputs(rows: Tensor, factors: Tensor) -> Tensor:
    return _transposed(_transformed(padded(rows, CHUNK) * factors), 4)


class WeightMixer:
    """No kernel repeats this, so a product will do, which is many times faster."""

    def __init__(self, factors: Tensor) -> None:
        self._factors = (factors * CHUNK).reciprocal()
        self._hadamard = mixed_inputs(factors.new_ones(CHUNK).diag(), factors.new_ones(())).mT

    def __call__(self, rows: Tensor) -> Tensor:
        """[place in a chunk][row][chunk], in which order torch is quick to reduce a chunk."""
        chunks = (padded(rows, CHUNK) * self._factors).reshape(-1, CHUNK)
        return (self._hadamard @ chunks.mT).view(CHUNK, len(rows), -1)


def unmixed_weights(rows: Tensor, factors: Tensor) -> Tensor:
    return _transformed(_transposed(rows, CHUNK // 4)) * factors
