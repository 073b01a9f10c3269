"""Activation functions."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acc.ir.registry import Trait, acc_op, maps
from acc.ir.rounding import HALVES

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@acc_op("relu", traits=Trait.POINTWISE)
def relu(*, input: Tensor) -> Tensor:
    return torch.relu(input)


@acc_op("leaky_relu", traits=Trait.POINTWISE)
def leaky_relu(*, input: Tensor, negative_slope: float = 0.01) -> Tensor:
    return F.leaky_relu(input, negative_slope)


@acc_op("elu", traits=Trait.POINTWISE)
def elu(*, input: Tensor, alpha: float = 1.0) -> Tensor:
    return F.elu(input, alpha)


@acc_op("selu", traits=Trait.POINTWISE)
def selu(*, input: Tensor) -> Tensor:
    return F.selu(input)


@acc_op("celu", traits=Trait.POINTWISE)
def celu(*, input: Tensor, alpha: float = 1.0) -> Tensor:
    return F.celu(input, alpha)


@acc_op("gelu", traits=Trait.POINTWISE)
def gelu(*, input: Tensor, approximate: str = "none") -> Tensor:
    return F.gelu(input, approximate=approximate)


@acc_op("silu", traits=Trait.POINTWISE)
def silu(*, input: Tensor) -> Tensor:
    return F.silu(input)


@acc_op("mish", traits=Trait.POINTWISE)
def mish(*, input: Tensor) -> Tensor:
    return F.mish(input)


@acc_op("softplus", traits=Trait.POINTWISE)
def softplus(*, input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return F.softplus(input, beta, threshold)


@acc_op("F.logsigmoid", "aten.log_sigmoid", traits=Trait.POINTWISE)
def logsigmoid(*, input: Tensor) -> Tensor:
    return F.logsigmoid(input)


@acc_op("hardsigmoid", traits=Trait.POINTWISE)
def hardsigmoid(*, input: Tensor) -> Tensor:
    return F.hardsigmoid(input)


@acc_op(traits=Trait.POINTWISE)
def hardswish(*, input: Tensor) -> Tensor:
    return F.hardswish(input)


@acc_op("hardtanh", traits=Trait.POINTWISE)
def hardtanh(*, input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    return F.hardtanh(input, min_val, max_val)


@acc_op("prelu")
def prelu(*, input: Tensor, weight: Tensor) -> Tensor:
    return F.prelu(input, weight)


@maps("relu6")
def _relu6(input: Tensor) -> Tensor:
    return hardtanh(input=input, min_val=0.0, max_val=6.0)


@maps("F.softsign")
def _softsign(input: Tensor) -> Tensor:
    return input / (input.abs() + 1)


@maps("F.tanhshrink")
def _tanhshrink(input: Tensor) -> Tensor:
    return input - input.tanh()


@maps("hardswish")
def _hardswish(input: Tensor) -> Tensor:
    if input.is_quantized or input.dtype in HALVES:
        return hardswish(input=input)
    return hardsigmoid(input=input) * input


@maps("glu")
def _glu(input: Tensor, dim: int = -1) -> Any:
    if not input.dim() or input.shape[dim] % 2 or input.dtype in HALVES:
        return NotImplemented
    half = input.shape[dim] // 2
    return input.narrow(dim, 0, half) * input.narrow(dim, half, half).sigmoid()
