"""Eager's results as a baseline stores them, to catch a change that moves eager too."""

from __future__ import annotations

import base64
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from acc import agreement
from lowering.kit.raw_bytes import bytes_of

_BUDGET = 1 << 16  # values for one row, shared among its tensors
_LEAST = 64  # of one tensor
_STRIDE = 2_147_483_647  # a prime, so that the values kept lie in every row and column
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


@dataclass(frozen=True)
class Stored:
    shape: list[int]
    dtype: str
    values: str  # in base64: all of them, or some from all over a large tensor

    @classmethod
    def of(cls, tensor: Tensor, most: int) -> Stored:
        kept = bytes_of(_some(tensor := agreement.as_reals(tensor), most))
        return cls(list(tensor.shape), str(tensor.dtype), base64.b64encode(kept).decode())

    def tensor(self) -> Tensor:
        """Raises `ValueError`, `LookupError`, `TypeError` or `RuntimeError` if it is damaged."""
        content = bytearray(base64.b64decode(self.values, validate=True))
        dtype = _DTYPES[self.dtype]
        values = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
        if len(values) > (count := math.prod(self.shape)) or (count and not content):
            raise ValueError("a stored result does not fit its shape")
        return values.view(self.shape) if len(values) == count else values


Expected = dict[str, dict[str, Stored]]  # by the call, and then by the place in its result


def _some(tensor: Tensor, most: int) -> Tensor:
    if (count := tensor.numel()) > most:
        tensor = tensor.flatten()[torch.arange(most) * _STRIDE % count]
    return tensor.cpu().contiguous()


def store(results: Mapping[str, Mapping[str, Tensor]]) -> Expected:
    most = max(_BUDGET // max(sum(map(len, results.values())), 1), _LEAST)
    return {
        call: {where: Stored.of(tensor, most) for where, tensor in tensors.items()}
        for call, tensors in results.items()
    }


def decoded(data: Any) -> Expected:
    found = {
        call: {at: Stored(**each) for at, each in parts.items()} for call, parts in data.items()
    }
    for stored in (stored for parts in found.values() for stored in parts.values()):
        stored.tensor()
    return found


def differences(before: Expected, now: Expected, tolerances: agreement.Tolerances) -> Iterator[str]:
    """On the calls that both have."""
    for call in filter(before.__contains__, now):
        if before[call].keys() != now[call].keys():
            yield f"on {call}, it has {', '.join(now[call])}, not {', '.join(before[call])}"
            continue
        for where, old in before[call].items():
            if ((new := now[call][where]).dtype, new.shape) != (old.dtype, old.shape):
                yield f"on {call}, {where} is {new.dtype} {new.shape}, not {old.dtype} {old.shape}"
                continue
            pair = old.tensor(), new.tensor()
            if pair[0].shape != pair[1].shape:  # the row has gained or lost calls
                most = min(tensor.numel() for tensor in pair)
                first, second = (
                    _some(x, most) if x.numel() == math.prod(old.shape) else x[:most] for x in pair
                )
                pair = first, second
            found = agreement.findings({where: pair[0]}, {where: pair[1]}, tolerances=tolerances)
            yield from (f"on {call}, {where} {each.problem}" for each in found if each.problem)
