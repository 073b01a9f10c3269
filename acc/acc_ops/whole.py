"""Layers on floats that are whole numbers, whose sums are exact. Only passes create them.

An input plus `zero` is from 0 to 255, and a weight is from -128 to 127.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from acc.acc_ops._arguments import Ints
from acc.ir.registry import acc_op


@acc_op()
def whole_linear(*, input: Tensor, weight: Tensor, zero: int) -> Tensor:
    return F.linear(input.double(), weight.double()).to(input.dtype)


@acc_op()
def whole_conv2d(
    *, input: Tensor, weight: Tensor, zero: int, stride: Ints, padding: Ints, dilation: Ints
) -> Tensor:
    sums = F.conv2d(input.double(), weight.double(), None, stride, padding, dilation)
    return sums.to(input.dtype)
