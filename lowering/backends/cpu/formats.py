"""The types that tensors are stored in, and what generated C calls each."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Format:
    """A value of 16 bits or fewer takes 32 in a register, but is always one that its type has."""

    name: str  # as in storage.h
    stored: str
    scalar: str
    total: str  # what a long sum of them is kept in
    vector: str

    def loaded(self, item: str) -> str:
        if self.name == "bool":
            return f"{item} != 0"
        return item if self.stored == self.scalar else f"float_from_{self.name}({item})"

    def to_store(self, value: str) -> str:
        return value if self.stored == self.scalar else f"float_to_{self.name}({value})"


FORMATS = {
    torch.float32: Format("f32", "float", "float", "double", "vec"),
    torch.bfloat16: Format("bf16", "uint16_t", "float", "double", "vec"),
    torch.float16: Format("f16", "uint16_t", "float", "double", "vec"),
    torch.int64: Format("i64", "int64_t", "int64_t", "int64_t", "vec_long"),
    torch.int32: Format("i32", "int32_t", "int32_t", "int32_t", "vec_int"),
    torch.int16: Format("i16", "int16_t", "int16_t", "int16_t", "vec_int"),
    torch.int8: Format("i8", "int8_t", "int8_t", "int8_t", "vec_int"),
    torch.uint8: Format("u8", "uint8_t", "uint8_t", "uint8_t", "vec_int"),
    torch.bool: Format("bool", "uint8_t", "uint8_t", "uint8_t", "vec_mask"),
}
