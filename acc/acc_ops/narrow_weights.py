"""Ops on a weight in a `format` of `acc.ir.encodings`. Only passes create them."""

from __future__ import annotations

import functools

import torch.nn.functional as F
from torch import Tensor

from acc.acc_ops.fused import Activation, _epilogue
from acc.acc_ops.products import _by_groups
from acc.ir import encodings, rounding
from acc.ir.registry import acc_op, op_named


def _require_a_matrix(weight: Tensor) -> None:
    if weight.dim() != 2 or not weight.numel():
        raise ValueError("a narrow layer needs a matrix of weights")


@acc_op()
def rounded_weight(*, weight: Tensor, format: str) -> Tensor:
    """The values that a narrow layer of that format multiplies by."""
    if weight.dim() < 2 or not weight.numel():
        raise ValueError("a narrow layer needs a matrix of weights")
    if rounding.is_off():
        return weight.clone()
    decoded: Tensor = encodings.encoded(format, weight).decoded(weight.shape)
    return decoded.to(weight.dtype)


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
    """As `fused_linear`. Each row of the input is rounded alone."""
    _require_a_matrix(weight)
    if input.shape[-1:] != weight.shape[1:] or not (bias is None or bias.shape == weight.shape[:1]):
        raise ValueError("a narrow layer needs a weight for each input, and a bias for each output")
    if rounding.is_off() or input.is_meta:
        product = F.linear(input, weight)
    else:
        product = encodings.encoded(format, weight).product(input)
    return _epilogue(product if bias is None else product + bias, residual, activation)


@acc_op()
def narrow_grouped_mm(*, input: Tensor, weight: Tensor, offs: Tensor, format: str) -> Tensor:
    """As `grouped_mm`, where each group is a `narrow_linear`."""
    linear = functools.partial(op_named("narrow_linear").run, bias=None, format=format)
    return _by_groups(input, weight, offs, lambda rows, w: linear(input=rows, weight=w.T))


@acc_op()
def narrow_embedding(*, input: Tensor, weight: Tensor, format: str) -> Tensor:
    """In bf16 or int8."""
    _require_a_matrix(weight)
    if rounding.is_off() or input.is_meta:
        return F.embedding(input, weight)
    rows: Tensor = encodings.encoded(format, weight).rows(input, weight.shape[1])
    return rows
