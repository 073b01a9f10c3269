"""Other values for a sample such as zeros, on which a wrong program would agree with eager."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from acc.ir import structure


def variations(call: Any) -> Iterator[tuple[Any, list[Tensor]]]:
    """Calls with random values in place of its constant tensors, and those values.

    The first is normal, and the second lies between 0 and 1, for a model that needs that. There are
    none if the sample is informative, as it is where the only constants are scalars beside data.
    """
    floats = [x for x in structure.tensors_in(call) if x.is_floating_point() and x.numel()]
    constant = {id(x): x for x in floats if _is_constant(x)}
    if all(x.numel() == 1 for x in constant.values()) and any(x.numel() > 1 for x in floats):
        return
    for draw in (torch.randn, torch.rand) if constant else ():
        generator = torch.Generator().manual_seed(0)
        drawn = {
            key: torch.empty_like(x).copy_(draw(x.shape, generator=generator, device="cpu"))
            for key, x in constant.items()
        }
        yield _with(call, drawn), list(drawn.values())


def _is_constant(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not tensor.is_nested
    return is_plain and bool((tensor == tensor[(0,) * tensor.dim()]).all())


def _with(call: Any, drawn: dict[int, Tensor]) -> Any:
    return structure.map_leaves(call, lambda leaf: drawn.get(id(leaf), leaf))
