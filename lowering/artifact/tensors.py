"""The safetensors format, over a stream.

The library reads only a file of its own or a buffer, which would hold every weight twice.
"""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lowering.artifact.shelf import LEAST_BYTES, Shelf
from lowering.kit.raw_bytes import bytes_of

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MAX_HEADER = 16 << 20
_CHUNK = 4 << 20


def write(tensors: Mapping[str, Tensor], put: Callable[[Any], object]) -> None:
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())  # keeps alignment
    header, end = {}, 0
    for key, tensor in ordered:
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[key] = {
            "dtype": _NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    put(len(text).to_bytes(8, "little") + text)
    for _, tensor in ordered:
        put(bytes_of(tensor))


def read(take: Callable[[int], bytes], size: int, shelf: Shelf | None) -> dict[str, Tensor]:
    """Raises ValueError if the `size` bytes that `take` gives are not a safetensors file."""
    length = int.from_bytes(take(8), "little")
    if length > min(size - 8, _MAX_HEADER):
        raise ValueError(f"its header claims to have {length} bytes")
    header = json.loads(take(length))
    if not isinstance(header, dict):
        raise ValueError("its header is not an object")
    header.pop("__metadata__", None)
    entries = sorted((_entry(key, entry) for key, entry in header.items()), key=lambda e: e[:2])
    ends = [0, *(end for _, end, *_ in entries)]
    if [start for start, *_ in entries] != ends[:-1] or ends[-1] != size - 8 - length:
        raise ValueError("its tensors do not add up to its size")

    tensors = {}
    for start, end, key, dtype, shape in entries:
        if shelf and end - start >= LEAST_BYTES:
            checksum = 0
            for at in range(start, end, _CHUNK):
                checksum = zlib.crc32(take(min(_CHUNK, end - at)), checksum)
            like = torch.empty(shape, dtype=dtype, device="meta")
            tensors[key] = shelf.tensor(like, 8 + length + start, checksum)
            continue
        tensors[key] = torch.empty(shape, dtype=dtype, device="cpu")
        memory = tensors[key].flatten().view(torch.uint8).numpy().data
        for at in range(0, len(memory), _CHUNK):
            memory[at : at + _CHUNK] = take(min(_CHUNK, len(memory) - at))
    return tensors


def _entry(key: str, entry: Any) -> tuple[int, int, str, torch.dtype, list[int]]:
    match entry:
        case {"dtype": str(name), "shape": list(shape), "data_offsets": [int(start), int(end)]}:
            if name not in DTYPES:
                raise ValueError(f"{key!r} has the unknown dtype {name!r}")
            sized = len(shape) <= 64 and all(type(n) is int and 0 <= n < 2**48 for n in shape)
            if sized and math.prod(shape) * DTYPES[name].itemsize == end - start:
                return start, end, key, DTYPES[name], shape
    raise ValueError(f"the entry for {key!r} makes no sense")
