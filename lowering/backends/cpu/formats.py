"""The types that tensors are stored in, and what generated C calls each."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Format:
    scalar: str
    total: str  # what a long sum of them is kept in
    vector: str | None = None  # None if loops take them one at a time
    splat: str | None = None  # the function from a scalar to that vector


FORMATS = {
    torch.float32: Format("float", "double", "vec", "vec_splat"),
    torch.int64: Format("int64_t", "int64_t"),
    torch.int32: Format("int32_t", "int32_t"),
    torch.bool: Format("uint8_t", "uint8_t", "vec_mask", "mask_splat"),
}
