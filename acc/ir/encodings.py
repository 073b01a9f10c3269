"""A narrow weight as a few compact tensors, which are alike on every processor.

Narrow ops, and the backends that pack their weights, take their codes from `encoded` alone.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acc.ir import codes, filters, mixing
from acc.ir.rounding import AT_ONCE
from acc.torch_private.on_demand import OnDemand, real


def _pieces(matrix: Tensor) -> list[slice]:
    step = max(AT_ONCE // matrix.shape[1], 1)
    return [slice(at, at + step) for at in range(0, len(matrix), step)]


def _by_rows(compute: Callable[..., Sequence[Tensor]], *matrices: Tensor) -> list[Tensor]:
    """The results of `compute`, which treats each row alone, with no large temporary."""
    results: list[Tensor] = []
    for rows in _pieces(matrices[0]):
        parts = compute(*(matrix[rows] for matrix in matrices))
        results = results or [part.new_empty((len(matrices[0]), *part.shape[1:])) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[rows] = part
    return results


def widened_product(input: Tensor, weight: Tensor) -> Tensor:
    """With no wide copy of the whole weight, and no list of parts to fragment the heap."""
    product = input.new_empty((*input.shape[:-1], len(weight)))
    for rows in _pieces(weight):
        product[..., rows] = F.linear(input, weight[rows].to(input.dtype))
    return product


class Fp16(NamedTuple):
    """Of a model whose own weights and inputs these are, so that nothing is rounded."""

    values: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> Fp16:
        return cls(weight.half())

    def decoded(self, shape: Sequence[int]) -> Tensor:
        return self.values.float()

    def product(self, input: Tensor) -> Tensor:
        return widened_product(input, self.values)


class Bf16(NamedTuple):
    values: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> Bf16:
        return cls(weight.bfloat16())

    def decoded(self, shape: Sequence[int]) -> Tensor:
        return self.values.float()

    def rows(self, indices: Tensor, features: int) -> Tensor:
        return F.embedding(indices, self.values).float()

    def product(self, input: Tensor) -> Tensor:
        return widened_product(input.bfloat16().to(input.dtype), self.values)


def _mixed_parts(weight: Tensor, encode: Callable[[Tensor], Sequence[Tensor]]) -> list[Tensor]:
    """What `encode` makes of the mixed rows, and then the factors."""
    squares = sum(weight[rows].float().square().sum(0) for rows in _pieces(weight))
    factors = mixing.factors_for(torch.as_tensor(squares).sqrt())
    mixed = mixing.WeightMixer(factors)
    return [*_by_rows(lambda rows: encode(mixed(rows)), weight), factors]


class MixedInt8(NamedTuple):
    """A matrix whose mixed rows are `codes * scale`."""

    codes: Tensor
    scale: Tensor
    factors: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> MixedInt8:
        return cls(*_mixed_parts(weight, codes.int8_of_weights))

    def decoded(self, shape: Sequence[int]) -> Tensor:
        def decode(codes: Tensor, scale: Tensor) -> list[Tensor]:
            return [self._unmixed(codes, scale, shape[1])]

        return _by_rows(decode, self.codes, self.scale)[0]

    def rows(self, indices: Tensor, features: int) -> Tensor:
        codes, scale = (F.embedding(indices, part) for part in (self.codes, self.scale))
        return self._unmixed(codes, scale, features)

    def _unmixed(self, codes: Tensor, scale: Tensor, features: int) -> Tensor:
        return mixing.unmixed_weights(codes.to(scale.dtype), self.factors)[..., :features] * scale

    def product(self, input: Tensor) -> Tensor:
        x, scale = codes.of_inputs(mixing.mixed_inputs(input, self.factors))
        return widened_product(x, self.codes) * self.scale.view(-1) * scale


class MixedInt4(NamedTuple):
    """As `MixedInt8`, where the codes of a group of 32 are `nibble * step + base`."""

    nibbles: Tensor
    step: Tensor
    base: Tensor
    scale: Tensor
    factors: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> MixedInt4:
        return cls(*_mixed_parts(weight, codes.int4_of_weights))

    def _as_int8(self) -> MixedInt8:
        (whole,) = _by_rows(codes.int8_of_int4, self.nibbles, self.step, self.base)
        return MixedInt8(whole, self.scale, self.factors)

    def decoded(self, shape: Sequence[int]) -> Tensor:
        return self._as_int8().decoded(shape)

    def product(self, input: Tensor) -> Tensor:
        return self._as_int8().product(input)


_OF_MATRICES = {"fp16": Fp16, "bf16": Bf16, "int8": MixedInt8, "int4": MixedInt4}
_OF_KERNELS = {"bf16": Bf16, "int8": filters.Int8Filters}


def encoding_of(format: str, rank: int) -> Any:
    """The class whose fields are the parts of such a weight."""
    return (_OF_MATRICES if rank == 2 else _OF_KERNELS)[format]


class Decoded(OnDemand):
    """A weight of which only encodings are left, by format, with the most exact first."""

    def __init__(self, like: Tensor, encodings: Mapping[str, Any]) -> None:
        self.encodings = encodings

    def make(self) -> Tensor:
        values: Tensor = encoded(next(iter(self.encodings)), self).decoded(self.shape)
        return values.to(self.dtype).contiguous()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Decoded, (self.on_meta(), self.encodings)


def encoded(format: str, weight: Tensor) -> Any:
    encoding = encoding_of(format, weight.dim())
    if isinstance(weight, Decoded) and format in weight.encodings:
        return encoding(*map(real, weight.encodings[format]))
    return encoding.of(real(weight))
