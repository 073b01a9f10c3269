"""A convolution's int8 codes. A kernel must find the same ones from the same floats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acc.ir.rounding import AT_ONCE, Dims, Quantized, finite_scale

STEP = 8  # neighbouring weights of a kernel's row that a tile takes at once
_INPUT_STEPS = 255
_QUAD = 124  # rounding adds under 1 to each of four, and 128 * 255 fits 16 bits
_HALVINGS = 5


def int8_inputs(values: Tensor, dims: Dims) -> Quantized:
    """256 levels from the least value to the largest, of which one is 0."""
    low = values.amin(dims, keepdim=True).clamp_max(0)
    high = values.amax(dims, keepdim=True).clamp_min(0)
    scale = finite_scale(high / _INPUT_STEPS - low / _INPUT_STEPS)
    factor = scale.reciprocal()
    codes = (values * factor).round().minimum((low * factor).round() + _INPUT_STEPS)
    return Quantized(codes.nan_to_num(0), scale)


class Int8Filters(NamedTuple):
    """A weight of [out][in][taps...], with a scale for each output."""

    codes: Tensor
    scale: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> Int8Filters:
        parts = weight.split(max(AT_ONCE // weight[0].numel(), 1))
        return cls(*map(torch.cat, zip(*map(_int8_filters, parts), strict=True)))

    def decoded(self, shape: Sequence[int]) -> Tensor:
        return self.codes * self.scale


def _int8_filters(weight: Tensor) -> Quantized:
    taps = weight.flatten(2).mT.contiguous()
    scale = finite_scale(_largest_quad(taps.view(len(taps), -1, taps.shape[2] * weight.shape[-1])))
    values = (taps / scale.view(-1, 1, 1)).nan_to_num_(0)
    codes = _balanced(values, 1 if taps.shape[1] > 1 else 2)
    return Quantized(
        codes.to(torch.int8).mT.reshape(weight.shape), scale.view(-1, *[1] * (weight.dim() - 1))
    )


def _largest_quad(rows: Tensor) -> Tensor:
    """In `_QUAD`ths. Without VNNI, x86 adds the products of weights 0, 1, 4 and 5 of a step in 16
    bits, and likewise the others. Inputs are not negative, so each sign is bounded alone."""
    steps = F.pad(rows / _QUAD, (0, -rows.shape[2] % STEP)).view(len(rows), -1, STEP)
    members = steps.permute(2, 0, 1).contiguous()
    signs = torch.stack([members.clamp_min(0), -members.clamp_max(0)], 1)
    words = signs[:4] + signs[4:]
    return (words[0::2] + words[1::2]).amax(3).amax((0, 1))


def _balanced(values: Tensor, dim: int) -> Tensor:
    """Rounded so that the errors along `dim` nearly cancel. Neighbouring pixels are alike, and
    channels are mostly positive, so it is the sum of the errors that a result feels."""
    nearest = values.round()
    errors = values.sub_(nearest).mul_(256).round_().div_(256)  # whose sums are exact in any order
    wanted = errors.sum(dim, keepdim=True).round_()
    shift, step = torch.zeros_like(wanted), min(0.6 * values.shape[dim] ** -0.5, 0.25)
    for halving in range(_HALVINGS):
        missing = wanted - (errors + shift).round_().sum(dim, keepdim=True) if halving else wanted
        shift += missing.sign() * (step / 2**halving)
    return nearest.add_(errors.add_(shift).round_())
