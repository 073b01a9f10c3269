"""What the narrow formats share: how a scale is kept usable, and a switch for all rounding."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

HALVES_BY_NAME = {"fp16": torch.float16, "bf16": torch.bfloat16}
HALVES = tuple(HALVES_BY_NAME.values())
AT_ONCE = 1 << 18  # weights to round, so that what is made from them stays in cache
_LEAST_SCALE = torch.finfo(torch.float32).tiny
_IS_OFF = ContextVar("rounding is off", default=False)

Dims = tuple[int, ...]


class Quantized(NamedTuple):
    """Stands for `codes * scale`. Both are floats, and the scale has size 1 where it is shared."""

    codes: Tensor
    scale: Tensor


def finite_scale(step: Tensor) -> Tensor:
    """It has an inverse, unless a NaN or an infinity has made it NaN."""
    return step.clamp_min(_LEAST_SCALE).where(step.isfinite(), torch.nan)


def is_off() -> bool:
    return _IS_OFF.get()


@contextlib.contextmanager
def without_rounding() -> Iterator[None]:
    """Meanwhile, a narrow op that torch runs is the layer that it was made from."""
    token = _IS_OFF.set(True)
    try:
        yield
    finally:
        _IS_OFF.reset(token)
