"""Ops that only passes create: a product with its epilogue, `activation(product + residual)`.

`activation` is the name of a pointwise op and its other arguments, such as
`("hardtanh", {"min_val": 0, "max_val": 6})`. A narrow op first rounds its input and its weight
to a `format` of `acc.ir.rounding`.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from acc.acc_ops._arguments import Ints
from acc.ir.registry import acc_op, op_named
from acc.ir.rounding import Quantized, rounding_of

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


def _rounded(
    format: str, input: Tensor, dims: Ints, weight: Tensor, bias: Tensor | None
) -> tuple[Quantized, Quantized]:
    """The input, with one scale along `dims`, and the weight, with one for each output."""
    if (
        weight.dim() < 2
        or not weight.numel()
        or not (bias is None or bias.shape == weight.shape[:1])
    ):
        raise ValueError("a narrow layer needs a matrix of weights, and one bias for each output")
    rounding = rounding_of(format)
    within_an_output = tuple(range(1, weight.dim()))
    return rounding.activations(input, tuple(dims)), rounding.weights(weight, within_an_output)


@acc_op()
def narrow_linear(
    *,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    format: str,
    residual: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """Each row has a scale."""
    x, w = _rounded(format, input, (-1,), weight, bias)
    product = F.linear(x.codes, w.codes) * w.scale.view(-1) * x.scale
    return _epilogue(product if bias is None else product + bias, residual, activation)
