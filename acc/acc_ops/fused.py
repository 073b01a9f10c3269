"""Ops that only passes create: a product with its epilogue, `activation(product + residual)`.

`activation` is the name of a pointwise op and its other arguments, such as
`("hardtanh", {"min_val": 0, "max_val": 6})`.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from acc.acc_ops._arguments import Ints
from acc.ir.registry import acc_op, op_named

Activation = tuple[str, dict[str, Any]]


def _epilogue(product: Tensor, residual: Tensor | None, activation: Activation | None) -> Tensor:
    if residual is not None:
        if residual.shape != product.shape:
            raise ValueError(f"the residual is {residual.shape}, and the product {product.shape}")
        product = product + residual
    if activation is None:
        return product
    name, options = activation
    return op_named(name).run(input=product, **options)


@acc_op()
def fused_conv2d(
    *,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
    residual: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    product = F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    return _epilogue(product, residual, activation)


@acc_op()
def fused_linear(
    *,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    return _epilogue(F.linear(input, weight, bias), residual, activation)
