"""A weight as a narrow layer sees it. Only passes create these ops, and they run at load time."""

from __future__ import annotations

from torch import Tensor

from acc.ir import filters
from acc.ir.registry import acc_op
from acc.ir.rounding import is_off, rounding_of


@acc_op()
def rounded_weight(*, weight: Tensor, format: str) -> Tensor:
    """The values that a narrow layer of that format multiplies by."""
    if weight.dim() < 2 or not weight.numel():
        raise ValueError("a narrow layer needs a matrix of weights")
    if weight.dim() > 2 and not is_off():
        return filters.encoded(format, weight).decoded(weight.shape).to(weight.dtype)
    codes, scale = rounding_of(format).weights(weight, tuple(range(1, weight.dim())))
    return codes * scale
