"""The integers that stand for mixed rows, of a linear layer's input and of its weight.

A chunk is [2][8 words][2][2]: a *run* is the 16 values that have the same first and third index.
The norm of a run's codes is at most 161 in an input and 203 in a weight, so their product fits 16
bits. A kernel with no instruction for int8 can then add up a run in half a word, and be exact.

A kernel must find the same codes from the same input, so each step for those is one float32
operation, or is on integers. A NaN or an infinity makes its row's scale NaN.
"""

from __future__ import annotations

import torch
from torch import Tensor

from acc.ir.mixing import CHUNK
from acc.ir.rounding import finite_scale

MOST_INPUTS = 2**16
_MOST = 127  # of a code, either way

# Rounding adds at most 2 to the norm of a run.
_INPUT_NORM, _WEIGHT_NORM = 161 - 2, 203 - 2
_MOST_LEVELS = 2**13
_LEVELS_OF_A_ROW = 2**25  # at most, which keeps its sum of products within 32 bits

# In int4 it adds at most 53, and no code is over 17 from its weight.
_INT4_NORM, _INT4_MOST = 148, 100
_NIBBLES = 15
_STEPS_IN_A_SPAN = 15.3  # more than there are: it is better to clip a group's ends a little


def of_inputs(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Codes times their chunk's multiplier, and each row's scale.

    The sizes of two neighbouring codes add up to 128 at most, or x86 would saturate their sum.
    """
    count = min(_MOST_LEVELS, 1 << (_LEVELS_OF_A_ROW // rows.shape[-1]).bit_length() - 1)
    scale = finite_scale(rows.abs().amax(-1, keepdim=True) / count)
    levels = (rows * scale.reciprocal()).round().nan_to_num(0).view(-1, CHUNK)
    first, second = levels.int().view(-1, 2, 8, 2, 2).unbind(-1)
    norms = (first * first + second * second).sum(2).amax((1, 2)).double().sqrt().int()
    pairs = (first.abs() + second.abs()).amax((1, 2, 3))
    multipliers = (torch.maximum(norms // _INPUT_NORM, pairs // _MOST) + 1).to(rows.dtype)[:, None]
    return ((levels * multipliers.reciprocal()).round() * multipliers).view(rows.shape), scale


def _scaled(mixed: Tensor, most: int, norm: int) -> tuple[Tensor, Tensor]:
    """Weights of [place][row][chunk] within those bounds, and the scales of [row][1]."""
    sizes = mixed.abs()
    peak = finite_scale(sizes.amax(0).amax(1, keepdim=True))
    squares = sizes.mul_(peak.reciprocal()).square_().view(2, 8, 4, *mixed.shape[1:]).sum(1)
    norms = (squares[:, ::2] + squares[:, 1::2]).amax((0, 1)).amax(1, keepdim=True).sqrt()
    scale = finite_scale(peak * (norms / norm).clamp_min(1 / most))
    return mixed.mul_(scale.reciprocal()).nan_to_num_(0), scale


def _by_row(codes: Tensor) -> Tensor:
    """From [place][row][chunk] to [row][chunk, place], as bytes that are moved a word at a time."""
    planes = codes.to(torch.int32).bitwise_and_(0xFF).unflatten(0, (-1, 4)).unbind(1)
    words = planes[0]
    for number, plane in enumerate(planes[1:], 1):
        words = words.add(plane, alpha=1 << 8 * number)
    return words.permute(1, 2, 0).reshape(-1).view(torch.int8).view(codes.shape[1], -1)


def int8_of_weights(mixed: Tensor) -> list[Tensor]:
    """The codes and the scales."""
    weights, scale = _scaled(mixed, _MOST, _WEIGHT_NORM)
    return [_by_row(weights.round_()), scale]


def _misses(steps: Tensor, shift: float) -> tuple[Tensor, Tensor]:
    """If weights in steps are moved and rounded: where the base is best, and the squared error."""
    misses = (steps - shift).round_().clamp_(0, _NIBBLES).neg_().add_(steps)
    mean = misses.mean(0).mean(1, keepdim=True)
    return mean, misses.square_().mean(0).mean(1, keepdim=True) - mean * mean


def int4_of_weights(mixed: Tensor) -> list[Tensor]:
    """Nibbles, then a step and a base for each group, and the scales. A group is the two runs of a
    chunk that have the same third index. Of two words, the first has the low nibbles."""
    weights, scale = _scaled(mixed, _INT4_MOST, _INT4_NORM)
    groups = weights.unflatten(0, (-1, 2, 2))
    low, high = groups.amin(0).amin(1, keepdim=True), groups.amax(0).amax(1, keepdim=True)
    step = ((high - low) / _STEPS_IN_A_SPAN).round_().clamp_min_(1)
    centered = (low + high - step * _NIBBLES) / 2
    steps = groups.sub_(centered).div_(step)
    (below, error_below), (above, error_above) = _misses(steps, -1 / 4), _misses(steps, 1 / 4)
    base = (centered + below.where(error_below < error_above, above) * step).round_()
    nibbles = steps.sub_((base - centered) / step).round_().clamp_(0, _NIBBLES)
    both = nibbles[::2].add(nibbles[1::2], alpha=16).flatten(0, 2)
    step, base = (each.squeeze(1).permute(1, 2, 0).flatten(1) for each in (step, base))
    return [_by_row(both), step.to(torch.int8), base.to(torch.int8), scale]


def int8_of_int4(nibbles: Tensor, step: Tensor, base: Tensor) -> list[Tensor]:
    words = nibbles.view(torch.int32)
    levels = torch.stack([words, words >> 4], 2).bitwise_and_(0x0F0F0F0F).view(torch.int8)
    step, base = (each.view(-1, 2).repeat_interleave(2, 1).repeat(1, 16) for each in (step, base))
    return [(levels.view(-1, CHUNK) * step + base).view(len(words), -1)]
