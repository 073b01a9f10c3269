"""The weights file: a header of 64 bytes, then each array as the kernels read it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from lowering.kit.raw_bytes import bytes_of

_MAGIC = b"acc weights\n".ljust(32, b"\0")  # as in runtime/src/weights.c
_ALIGNMENT = 64
_CHUNK = 1 << 20  # bytes


@dataclass(frozen=True)
class WeightsFile:
    offsets: list[int]
    length: int
    fingerprint: str  # of the contents and of the program that they are for. It ends the header
    checksum: tuple[int, int]  # of all after the header: Fletcher's two sums, over 32-bit words


def write_weights(path: Path, tensors: Iterable[Tensor], program: str) -> WeightsFile:
    """Only one of the tensors is held at a time."""
    digest, offsets, plain, running = hashlib.sha256(program.encode()), [], 0, 0
    with path.open("wb") as stream:
        stream.seek(_ALIGNMENT)
        for tensor in tensors:
            offsets.append(stream.tell())
            data = np.frombuffer(bytes_of(tensor), np.uint8)
            for start in range(0, len(data), _CHUNK):
                chunk = data[start : start + _CHUNK]
                words = np.pad(chunk, (0, -len(chunk) % _ALIGNMENT)).view("<u4")
                stream.write(words.data)
                digest.update(words.data)
                sums = words.cumsum(dtype=np.uint64)
                running += plain * len(words) + int(sums.sum())
                plain += int(sums[-1])
        length, fingerprint = stream.tell(), digest.hexdigest()[:32]
        stream.seek(0)
        stream.write(_MAGIC + fingerprint.encode())
    return WeightsFile(offsets, length, fingerprint, (plain % 2**64, running % 2**64))
