"""The converter for Fourier transforms."""

from __future__ import annotations

import math
from typing import Any

import sympy
import torch
from torch import Tensor

from acc import acc_ops as ops
from lowering import dtype_in
from lowering.backends.cpu.converters.cpu_builder import CpuBuilder, backend
from lowering.loops import views
from lowering.loops.arrays import Array
from lowering.loops.ops import labelled
from passes.shapes import shape_of, sizes

_LARGE_PRIME = 64  # a pass of radix p takes p steps for each point
_LONG_ROW = 8192  # samples, of which a row in each lane no longer stays in cache
_FEW_ROWS, _SHORT_ROW = 4, 1024  # most lanes are idle, for longer than a return to Python takes


def _radices(length: int) -> tuple[int, ...]:
    points = length if length % 2 else length // 2
    primes = sympy.factorint(points, multiple=True)
    twos = primes.count(2)
    return (*[2] * (twos % 2), *primes[twos:], *[4] * (twos // 2))


def _turns(length: int) -> Tensor:
    angles = torch.arange(length, dtype=torch.float64, device="cpu") * (-2 * math.pi / length)
    return torch.stack([angles.cos(), angles.sin()], 1).float()


def _listed(radices: tuple[int, ...]) -> Tensor:
    return torch.tensor([*radices, 1], dtype=torch.int32, device="cpu")


def _places(radices: tuple[int, ...]) -> Tensor:
    """The passes reverse the digits of each frequency."""
    in_memory = torch.arange(math.prod(radices), dtype=torch.int32, device="cpu").view(radices)
    return in_memory.permute([*reversed(range(len(radices)))]).flatten()


def _has_a_fixed_length(node: Any) -> str | None:
    is_fixed = sizes.is_static(shape_of(node.kwargs["input"])[-1])
    return None if is_fixed else "the length of its transform is dynamic"


def _does_not_suit_lanes(node: Any) -> str | None:
    *rows, length = shape_of(node.kwargs["input"])
    if length > _LONG_ROW or max(_radices(length), default=1) > _LARGE_PRIME:
        return f"it has better ways to transform {length} samples"
    are_few = sizes.is_static(*rows) and math.prod(rows) < _FEW_ROWS and length > _SHORT_ROW
    return "it puts vectors to use within one row" if are_few else None


@backend.converter(
    ops.rfft_pairs,
    requires=[dtype_in(torch.float32), _has_a_fixed_length],
    slower=[_does_not_suit_lanes],
)
@labelled
def _rfft(b: CpuBuilder, *, input: Array, window: Array | None, norm: str | None) -> Array:
    *signals, frames, length = (1, *input.shape[:-1], int(input.shape[-1]))
    rows, radices, bins = sizes.product((*signals, frames)), _radices(length), length // 2 + 1
    job = {
        "input": views.reshaped(input, (sizes.product(signals), frames, length)),
        "window": window,
        "turns": b.derived((length, 2), torch.float32, _turns, length),
        "radices": b.derived((len(radices) + 1,), torch.int32, _listed, radices),
        "places": b.derived((math.prod(radices),), torch.int32, _places, radices),
        "scale": {"forward": 1 / length, "ortho": length**-0.5}.get(str(norm), 1),
        **{"rows": rows, "frames": frames, "length": length},
    }
    (parts,) = b.launch("rfft", job, output=(rows, 2, bins))
    return views.reshaped(views.moved(parts, 1, 2), b.result.shape)
