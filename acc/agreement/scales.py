"""What the error of each value in a tensor is measured against.

A sum is as inexact as its terms, however small it comes out, so a value is measured against the
others of its tensor. But only against those of its kind: a mask of -1e9 says nothing of the scores
beside it, nor a box's corners of its probability. Values are taken for a smaller kind only where
they are too many, or too small, to have cancelled by chance.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

FLOOR = 1e-2  # the terms of a sum are seldom smaller
_SPREAD = 16  # the largest value of one kind, as a multiple of their mean
_SPREAD_IN_AN_IMAGE = 256  # Winograd gives a pixel the rounding of larger ones near it
_GAP = 4  # powers of two with no value in them, between two kinds
_EVIDENCE = 12  # chance gives this much once in 2**12 tensors
_EXPONENTS = range(-1024, 1024)


def of(expected: Tensor, actual: Tensor) -> Tensor:
    sizes = expected.abs().nan_to_num_(0, 0, 0)
    terms = _without_fills(sizes, expected, actual)
    if not (gaps := _gaps(terms)):
        return sizes.clamp_min_(_of_one_kind(terms)).clamp_min_(FLOOR)
    scales = sizes.clamp_min(FLOOR)
    for low, high in itertools.pairwise([-1.0, *gaps, math.inf]):
        inside = (terms > low) & (terms <= high)
        scales = scales.maximum(_of_one_kind(terms * inside) * inside)
    return scales


def _without_fills(sizes: Tensor, expected: Tensor, actual: Tensor) -> Tensor:
    """A largest value that recurs, and that both sides have to the bit, was put there."""
    largest = sizes == sizes.max()
    recurs = (expected[largest] == actual[largest]).count_nonzero() > 1
    return sizes.masked_fill(largest, 0) if recurs else sizes


def _gaps(terms: Tensor) -> list[float]:
    """A size within each gap that parts two kinds, in rising order."""
    least, most = _EXPONENTS[0], _EXPONENTS[-1] + 1
    counts = terms.log2().histc(len(_EXPONENTS), least, most).tolist()
    present = [pair for pair in zip(_EXPONENTS, counts, strict=True) if pair[1]]
    gaps, below = [], 0
    for (low, count), (high, _) in itertools.pairwise(present):
        below, empty = below + count, high - low - 1
        if empty >= _GAP and below * empty >= _EVIDENCE and high + 1 > math.log2(FLOOR):
            gaps.append(2.0 ** (low + 2))
    return gaps


def _of_one_kind(terms: Tensor) -> Tensor:
    """Their largest, but less in a row, or a slice along any dim, whose values are all small."""
    if not (largest := terms.max()):
        return largest
    limits = [limit * largest for limit in _limits(terms, largest)]
    return functools.reduce(Tensor.minimum, limits)


def _limits(terms: Tensor, largest: Tensor) -> Iterator[Tensor]:
    """Of the whole, and of each way to slice it. Zeros are not counted: ReLU makes them."""
    dims = [dim for dim, size in enumerate(terms.shape) if size > 1]
    slices = (tuple(other for other in dims if other != dim) for dim in dims)
    ways = {(dims[-1],), *slices} if len(dims) > 1 else ()
    present = terms.sign()
    count, counted = present.sum(), {over: present.sum(over, keepdim=True) for over in ways}
    shares = torch.div(terms, largest, out=present)  # in place of another copy
    mean = shares.sum() / count
    yield (mean * _SPREAD).clamp_max(1)
    for over, counts in counted.items():
        means = shares.sum(over, keepdim=True) / counts
        is_smaller = counts * (mean / (2 * means)).log2() >= _EVIDENCE + math.log2(counts.numel())
        parts_an_image = shares.dim() >= 4 and counts.shape[-2:].numel() > 1
        spread = _SPREAD_IN_AN_IMAGE if parts_an_image else _SPREAD
        yield (means * spread).where(is_smaller, 1)
