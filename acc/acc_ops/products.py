"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acc.ir.registry import acc_op, maps
from acc.ir.rounding import HALVES


@acc_op("linear")
def linear(*, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(input, weight, bias)


@acc_op("matmul", "linalg.matmul", "Tensor.__matmul__")
def matmul(*, input: Tensor, other: Tensor) -> Tensor:
    return torch.matmul(input, other)


@maps("mm")
def _mm(input: Tensor, mat2: Tensor) -> Any:
    return matmul(input=input, other=mat2) if input.dim() == mat2.dim() == 2 else NotImplemented


@maps("bmm")
def _bmm(input: Tensor, mat2: Tensor) -> Any:
    return matmul(input=input, other=mat2) if input.dim() == mat2.dim() == 3 else NotImplemented


@maps("outer")
def _outer(input: Tensor, vec2: Tensor) -> Any:
    return input[:, None] * vec2 if input.dim() == vec2.dim() == 1 else NotImplemented


@maps("addmm")
def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _scaled_product(2, input, mat1, mat2, beta, alpha)


@maps("baddbmm")
def _baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    return _scaled_product(3, input, batch1, batch2, beta, alpha)


def _scaled_product(rank: int, input: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Any:
    """`alpha * a @ b + beta * input`, where a zero factor drops its term, NaN and all."""
    if not (a.dim() == b.dim() == rank >= input.dim() and a.is_floating_point()) or alpha == 0:
        return NotImplemented
    dtype = a.dtype
    if torch.is_autocast_enabled(a.device.type) or not input.dtype == dtype == b.dtype:
        return NotImplemented
    if dtype in HALVES:  # torch rounds once, at the end
        if rank == 2 and input.dim() == 1 and alpha == beta == 1:
            return linear(input=a, weight=b.t(), bias=input)
        return _scaled_product(rank, input.float(), a.float(), b.float(), beta, alpha).to(dtype)
    product = matmul(input=a, other=b)
    if alpha != 1:
        product = product * alpha
    if beta == 0:
        return product
    return product + (input if beta == 1 else input * beta)


@acc_op()
def grouped_mm(*, input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """The rows from `offs[i - 1]` up to `offs[i]` times `weight[i]`. Any later rows are 0."""
    return _by_groups(input, weight, offs, torch.matmul)


def _by_groups(
    input: Tensor, weight: Tensor, offs: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    output, ends = input.new_zeros(input.shape[0], weight.shape[2]), offs.tolist()
    for start, end, matrix in zip([0, *ends][:-1], ends, weight, strict=True):
        output[start:end] = multiply(input[start:end], matrix)
    return output


@maps("torch._grouped_mm", "transformers.grouped_mm_fallback")
def _grouped_mm(
    input: Tensor, mat2: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    # A GPU has one kernel for it, which need not wait for the offsets.
    if input.device.type != "cpu" or torch.is_autocast_enabled("cpu") or offs is None:
        return NotImplemented
    is_plain = (input.dim(), mat2.dim(), offs.dim(), offs.dtype) == (2, 3, 1, torch.int32)
    if not is_plain or bias is not None or out_dtype not in (None, input.dtype):
        return NotImplemented
    is_offered = input.dtype in (torch.float32, *HALVES)
    return grouped_mm(input=input, weight=mat2, offs=offs) if is_offered else NotImplemented


@acc_op()
def einsum(*, equation: str, operands: Sequence[Tensor]) -> Tensor:
    return torch.einsum(equation, *operands)


@maps("torch.einsum")
def _einsum(equation: Any, *operands: Any) -> Any:
    if not isinstance(equation, str):
        return NotImplemented
    tensors = operands[0] if isinstance(operands[0], tuple | list) else operands
    return einsum(equation=equation.replace(" ", ""), operands=list(tensors))
