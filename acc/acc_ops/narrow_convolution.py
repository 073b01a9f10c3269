"""A convolution that first rounds its input and its weight. Only passes create it."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from acc.acc_ops._arguments import Ints
from acc.acc_ops.fused import Activation, _epilogue
from acc.ir.registry import acc_op
from acc.ir.rounding import rounding_of


@acc_op()
def narrow_conv2d(
    *,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
    format: str,
    residual: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """Each image has a scale, or each pixel if the kernel sees no other."""
    is_pointwise = weight.shape[2:] == (1, 1) and not any(padding)
    if not weight.numel() or not (bias is None or bias.shape == weight.shape[:1]):
        raise ValueError("a narrow convolution needs weights, and one bias for each output")
    rounding = rounding_of(format)
    x = rounding.activations(input, (-3,) if is_pointwise else (-3, -2, -1))
    w = rounding.weights(weight, (1, 2, 3))
    scale = x.scale[..., :: stride[0], :: stride[1]]
    sums = F.conv2d(x.codes, w.codes, None, stride, padding, dilation, groups)
    product = sums * w.scale.view(-1, 1, 1) * scale
    return _epilogue(
        product if bias is None else product + bias[:, None, None], residual, activation
    )
