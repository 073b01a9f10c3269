"""Reading and replacing elements by index. None of these changes its input."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from acc.acc_ops._arguments import is_basic_index, number
from acc.ir.registry import Trait, acc_op, maps


@acc_op(traits=Trait.MAYBE_VIEW)
def getitem(*, input: Any, idx: Any) -> Any:
    """`input[idx]`, of a tensor, a size or a container."""
    return input[idx]


@acc_op()
def setitem(*, input: Tensor, idx: Any, value: Any) -> Tensor:
    """A copy of `input` after `copy[idx] = value`."""
    result = input.clone()
    result[idx] = value
    return result


@acc_op()
def index_accumulate(*, input: Tensor, idx: tuple[Tensor, ...], value: Tensor) -> Tensor:
    """A copy of `input` with `value` added at `idx`, as many times as that names a place."""
    return input.index_put(idx, value, accumulate=True)


def _canonical_index(idx: Any) -> Any:
    """Slices hold numbers, and lists of indices are tensors."""
    if isinstance(idx, tuple):
        return tuple(_canonical_entry(entry) for entry in idx)
    if isinstance(idx, list) and not all(isinstance(entry, int) for entry in idx):
        return _canonical_index(tuple(idx)) if len(idx) < 32 else idx  # torch's legacy reading
    return _canonical_entry(idx)


def _canonical_entry(entry: Any) -> Any:
    if isinstance(entry, slice):
        return slice(number(entry.start), number(entry.stop), number(entry.step))
    if isinstance(entry, np.ndarray):
        return torch.tensor(entry)
    if isinstance(entry, list | tuple | range):
        return torch.tensor(list(entry), dtype=None if len(entry) else torch.long)
    return entry


@maps("Tensor.__getitem__")
def _getitem(input: Tensor, idx: Any) -> Any:
    return getitem(input=input, idx=_canonical_index(idx))


@maps("Tensor.__setitem__")
def _setitem(input: Tensor, idx: Any, value: Any) -> None:
    idx = _canonical_index(idx)
    entries = idx if isinstance(idx, tuple) else (idx,)
    if all(map(is_basic_index, entries)):
        target = input[idx]
        if not isinstance(value, Tensor):
            target.fill_(value)
            return
        while value.dim() > target.dim():  # assignment drops leading dims of size 1
            value = value.flatten(0, 1) if value.dim() > 1 else value.reshape(())
        target.copy_(value)
    else:
        input.copy_(setitem(input=input, idx=idx, value=value))


@maps("aten.index")
def _index(input: Tensor, indices: Any) -> Any:
    return input[tuple(slice(None) if index is None else index for index in indices)]


@maps("index_put")
def _index_put(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    if accumulate and any(index is None for index in indices):
        return NotImplemented
    if accumulate:
        return index_accumulate(input=input, idx=tuple(indices), value=values)
    idx = tuple(slice(None) if index is None else index for index in indices)
    return setitem(input=input, idx=idx, value=values)


@acc_op("index_select")
def index_select(*, input: Tensor, dim: int, index: Tensor) -> Tensor:
    return input.index_select(dim, index)


@acc_op("index_copy")
def index_copy(*, input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return input.index_copy(dim, index, source)


@acc_op("index_add")
def index_add(
    *, input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1
) -> Tensor:
    return input.index_add(dim, index, source, alpha=alpha)


@acc_op("gather")
def gather(*, input: Tensor, dim: int, index: Tensor) -> Tensor:
    return input.gather(dim, index)


@acc_op()
def scatter(*, input: Tensor, dim: int, index: Tensor, src: Any) -> Tensor:
    return input.scatter(dim, index, src)


@maps("scatter")
def _scatter(input: Tensor, dim: int, index: Tensor, src: Any = None, value: Any = None) -> Tensor:
    return scatter(input=input, dim=dim, index=index, src=value if src is None else src)


@acc_op("scatter_reduce")
def scatter_reduce(
    *, input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    return input.scatter_reduce(dim, index, src, reduce, include_self=include_self)


@maps("scatter_add")
def _scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter_reduce(input=input, dim=dim, index=index, src=src, reduce="sum")


@acc_op("masked_scatter")
def masked_scatter(*, input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return input.masked_scatter(mask, source)


@acc_op("one_hot")
def one_hot(*, input: Tensor, num_classes: int = -1) -> Tensor:
    return F.one_hot(input, num_classes)


@acc_op()
def embedding(*, input: Tensor, weight: Tensor) -> Tensor:
    return F.embedding(input, weight)


@maps("F.embedding")
def _embedding(input: Tensor, weight: Tensor, max_norm: Any = None, **for_training: Any) -> Any:
    # With max_norm, torch rescales the weight in place.
    return embedding(input=input, weight=weight) if max_norm is None else NotImplemented


@maps("torch.embedding")
def _weight_first_embedding(weight: Tensor, indices: Tensor, *for_training: Any) -> Tensor:
    return embedding(input=indices, weight=weight)


@acc_op()
def embedding_bag(
    *,
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    return F.embedding_bag(**locals())


@maps("F.embedding_bag")
def _embedding_bag(input: Tensor, weight: Tensor, **options: Any) -> Any:
    if options.get("max_norm") is not None:
        return NotImplemented
    if input.is_floating_point():  # torch still takes the two in their old order
        input, weight = weight, input
    return embedding_bag(input=input, weight=weight, **options)
