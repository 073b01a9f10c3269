"""The one op that writes, and those that draw random numbers.

Every in-place spelling becomes its pure op followed by `copy_`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acc.acc_ops._arguments import Ints, placement, variadic
from acc.errors import GuardError
from acc.ir.registry import Trait, acc_op, maps
from acc.torch_private.addresses import address_of


@acc_op(traits=Trait.WRITES | Trait.VIEW)
def copy_(*, input: Tensor, src: Tensor) -> Tensor:
    """Write `src`, broadcast and cast, into `input`, and return `input`."""
    # Models write to their parameters inside `no_grad` blocks, which a graph does not keep.
    with torch.set_grad_enabled(torch.is_grad_enabled() and not _is_trainable(input)):
        return input.copy_(src)


def _is_trainable(tensor: Tensor) -> bool:
    return tensor.requires_grad and (tensor.is_leaf or tensor.grad_fn is None)


@maps("Tensor.copy_", "aten.copy_")
def _copy(input: Tensor, src: Any, non_blocking: bool = False) -> Any:
    return copy_(input=input, src=src) if isinstance(src, Tensor) else NotImplemented


@acc_op(traits=Trait.RAISES)
def guard_disjoint(*, written: Sequence[Tensor], others: Sequence[Tensor], at: str) -> None:
    """Fail if a write could be seen through another tensor. A pass that defers writes needs it."""
    spans = [(*_span(x), index < len(written)) for index, x in enumerate((*written, *others))]
    reach = written_reach = 0  # of the spans that start earlier
    for start, end, is_written in sorted(spans):
        if start < (reach if is_written else written_reach):
            raise GuardError(
                "a tensor that the model changes in place shares memory with another of its inputs",
                at,
                "pass a clone of one of them",
            )
        reach = max(reach, end)
        written_reach = max(written_reach, end) if is_written else written_reach


def _span(tensor: Tensor) -> tuple[int, int]:
    if tensor.layout is not torch.strided or not (length := tensor.nbytes):
        return 0, 0
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        length = (1 + sum((size - 1) * step for size, step in steps)) * tensor.itemsize
    return (start := address_of(tensor)), start + length


@acc_op(traits=Trait.RANDOM)
def rand(*, size: Ints, dtype: torch.dtype, device: Any = None) -> Tensor:
    return torch.rand(size, dtype=dtype, device=device)


@acc_op(traits=Trait.RANDOM)
def randn(*, size: Ints, dtype: torch.dtype, device: Any = None) -> Tensor:
    return torch.randn(size, dtype=dtype, device=device)


@acc_op("torch.rand_like", traits=Trait.RANDOM)
def rand_like(*, input: Tensor, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    return torch.rand_like(input, dtype=dtype, device=device)


@acc_op("torch.randn_like", traits=Trait.RANDOM)
def randn_like(*, input: Tensor, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    return torch.randn_like(input, dtype=dtype, device=device)


def _map_draw(spelling: str, op: Callable[..., Tensor]) -> None:
    @maps(spelling)
    def draw(*sizes: Any, size: Any = None, **options: Any) -> Any:
        where = placement(options, torch.get_default_dtype())
        return NotImplemented if where is None else op(size=variadic(sizes, size), **where)


_map_draw("torch.rand", rand)
_map_draw("torch.randn", randn)


@acc_op(traits=Trait.RANDOM)
def dropout(*, input: Tensor, p: float) -> Tensor:
    """Dropout that is active. The identity, as it is in eval mode, leaves no node."""
    return F.dropout(input, p, training=True)


@maps("F.dropout")
def _dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Any:
    if not 0 <= p <= 1:
        return NotImplemented
    return dropout(input=input, p=p) if training and p else input


@maps("torch.dropout")
def _torch_dropout(input: Tensor, p: float, train: bool) -> Any:
    return _dropout(input, p, train)


@maps("F.dropout1d", "F.dropout2d", "F.dropout3d", "F.alpha_dropout", "F.feature_alpha_dropout")
def _other_dropout(input: Tensor, *, p: float, training: bool) -> Any:
    return input if 0 <= p <= 1 and not training else NotImplemented
