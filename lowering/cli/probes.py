"""Calls that a suite did not ask for, on which a wrong backend is likely to show."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from acc.ir import structure
from lowering.cli import dynamic
from lowering.runtime.variation import variations
from lowering.runtime.verify import Call

_OPEN_END = 64  # stands for the end of a range that has none, unless the sample is near it
GROWTH = 4  # from one size that is tried to the next


def of_other_values(model: Any, sample: Call) -> Iterator[tuple[str, Call]]:
    """In place of constant inputs, and of masks that hide nothing."""
    for call, _ in itertools.islice(variations(sample), 1):
        yield "random values in place of its constant ones", call
    padded = {
        id(mask): _with_padding(mask)
        for name, mask in dynamic.arguments_of(model, sample).items()
        if "mask" in name.lower() and isinstance(mask, Tensor) and mask.dim() and mask.numel()
        if mask.shape[-1] > 1
        and (mask.eq(1).all() or (mask.dtype == torch.bool and not mask.any()))
    }
    if padded:
        yield (
            "a mask that hides the end",
            structure.map_leaves(sample, lambda x: padded.get(id(x), x)),
        )


def _with_padding(mask: Tensor) -> Tensor:
    padded = mask.clone()
    padded[..., (mask.shape[-1] + 1) // 2 :] = not mask.any()
    return padded


@dataclass(frozen=True)
class Range:
    """One dynamic size, and the dims of the sample that have it."""

    name: str
    sample: Call
    dims: dict[int, list[int]]  # by the id of a tensor
    size: int  # in the sample
    limit: int | None

    def below(self) -> list[int]:
        """Sizes to try in turn, until eager and the candidate both take one."""
        return [2**power for power in range(self.size.bit_length()) if 2**power < self.size]

    def above(self) -> Iterator[int]:
        """Up to the end, by odd sizes, which leave a remainder in every kernel."""
        size, end = self.size, self.limit or max(_OPEN_END, 2 * self.size)
        middle = (size + end if size < end else end) // 2 | 1
        if end <= GROWTH * size + 1 and middle not in (1, size, end):
            yield middle
        while size < end:
            yield (size := min(GROWTH * size + 1, end))

    def call(self, size: int) -> Call:
        generator = torch.Generator().manual_seed(size)

        def resized(leaf: Any) -> Any:
            for dim in self.dims.get(id(leaf), ()):
                leaf = _resized(leaf, dim, size, generator)
            return leaf

        call: Call = structure.map_leaves(self.sample, resized)
        return call


def _resized(tensor: Tensor, dim: int, size: int, generator: torch.Generator) -> Tensor:
    """New entries are the old values in another order, since equal rows would hide a mix-up. A
    mask is repeated as it is."""
    old = tensor.shape[dim]
    result = tensor.index_select(dim, (torch.arange(size) % old).to(tensor.device))
    if size > old and tensor.dtype != torch.bool and not (tensor.eq(0) | tensor.eq(1)).all():
        added = result.narrow(dim, old, size - old)
        picks = torch.randint(tensor.numel(), added.shape, generator=generator)
        added.copy_(tensor.flatten()[picks.to(tensor.device)])
    return result


def ranges(model: Any, sample: Call, declared: dynamic.Dims) -> list[Range]:
    found: dict[str, Range] = {}
    arguments = dynamic.arguments_of(model, sample)
    for argument, dims in declared.items():
        tensor: Any = arguments.get(argument)
        for dim, symbol in dims.items() if isinstance(tensor, Tensor) else ():
            limit = symbol.max if isinstance(symbol.max, int) and symbol.max < 2**62 else None
            each = Range(symbol.__name__, sample, {}, tensor.shape[dim], limit)
            found.setdefault(each.name, each).dims.setdefault(id(tensor), []).append(dim)
    return list(found.values())
