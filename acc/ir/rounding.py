"""The narrow formats: the values that each gives a layer's activations and weights.

This is their definition. A kernel must find the same codes from the same floats, so every step
here is one float32 operation. A NaN or an infinity makes its scale NaN.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32  # int4 weights that share a step and a base
_MOST = 127  # of an int8 code, either way. Two products of such codes add up within 16 bits
_LEVELS = 15  # the largest int4 code
_LEAST_SCALE = torch.finfo(torch.float32).tiny

Dims = tuple[int, ...]


class Quantized(NamedTuple):
    """Stands for `codes * scale`. Both are floats, and the scale has size 1 where it is shared."""

    codes: Tensor
    scale: Tensor


def _unscaled(codes: Tensor, dims: Dims) -> Quantized:
    return Quantized(codes, codes.new_ones([1] * codes.dim()))


def bf16(values: Tensor, dims: Dims) -> Quantized:
    return _unscaled(values.bfloat16().to(values.dtype), dims)


def finite_scale(step: Tensor) -> Tensor:
    return step.clamp_min(_LEAST_SCALE).where(step.isfinite(), torch.nan)


def int8_activations(values: Tensor, dims: Dims) -> Quantized:
    """255 levels from the least value to the largest, of which one is 0."""
    low = values.amin(dims, keepdim=True).clamp_max(0)
    high = values.amax(dims, keepdim=True).clamp_min(0)
    scale = finite_scale(high / (2 * _MOST) - low / (2 * _MOST))
    factor = scale.reciprocal()
    codes = (values * factor).round().minimum((low * factor).round() + 2 * _MOST)
    return Quantized(codes.nan_to_num(0), scale)


def int8_weights(values: Tensor, dims: Dims) -> Quantized:
    scale = finite_scale(values.abs().amax(dims, keepdim=True) / _MOST)
    return Quantized((values / scale).round_().nan_to_num_(0), scale)


class Nibbles(NamedTuple):
    """Stands for the int8 codes `levels * step + base`, by [output][group][member]."""

    levels: Tensor
    step: Tensor
    base: Tensor
    scale: Tensor

    @classmethod
    def of(cls, matrix: Tensor) -> Nibbles:
        """Zeros fill the last group."""
        scale = finite_scale(matrix.abs().amax(1, keepdim=True) / _MOST)
        padded = F.pad((matrix / scale).nan_to_num_(0), (0, -matrix.shape[1] % GROUP))
        groups = padded.unflatten(1, (-1, GROUP))
        low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
        step = ((high - low) / _LEVELS).round().clamp(1, 2 * _MOST // _LEVELS)
        base = ((low + high - step * _LEVELS) / 2).round().clamp_min(-_MOST)
        base = base.minimum(_MOST - step * _LEVELS)
        return cls(((groups - base) / step).round_().clamp_(0, _LEVELS), step, base, scale)

    @property
    def codes(self) -> Tensor:
        return (self.levels * self.step + self.base).flatten(1)


def int4_weights(values: Tensor, dims: Dims) -> Quantized:
    nibbles = Nibbles.of(values)
    return Quantized(nibbles.codes[:, : values.shape[1]], nibbles.scale)


@dataclass(frozen=True)
class Rounding:
    """Each function takes the values, and the dims along which they may share a scale."""

    activations: Callable[[Tensor, Dims], Quantized]
    weights: Callable[[Tensor, Dims], Quantized]


ROUNDINGS = {
    "bf16": Rounding(bf16, bf16),
    "int8": Rounding(int8_activations, int8_weights),
    "int4": Rounding(int8_activations, int4_weights),  # of matrices alone
}
_IS_OFF = ContextVar("rounding is off", default=False)


def is_off() -> bool:
    return _IS_OFF.get()


def rounding_of(format: str) -> Rounding:
    return Rounding(_unscaled, _unscaled) if is_off() else ROUNDINGS[format]


@contextlib.contextmanager
def without_rounding() -> Iterator[None]:
    """Meanwhile, a narrow op that torch runs is the layer that it was made from."""
    token = _IS_OFF.set(True)
    try:
        yield
    finally:
        _IS_OFF.reset(token)
