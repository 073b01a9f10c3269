"""Large weights stay in their file, so that memory holds only what a backend has made of them.

The file is kept open, and may be removed or replaced. It is not mapped: one that was written over
would then change a running model, or crash it.
"""

from __future__ import annotations

import functools
import os
import weakref
import zlib
from typing import BinaryIO

import torch
from torch import Tensor

from acc.errors import ArchiveError
from acc.torch_private.on_demand import OnDemand

LEAST_BYTES = 1 << 16  # a smaller tensor is read at once
_CHUNK = 1 << 20


class Shelf:
    def __init__(self, stream: BinaryIO, start: int) -> None:
        """Offsets are counted from `start`."""
        self._name, self._start = stream.name, start
        self._descriptor = os.dup(stream.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def tensor(self, like: Tensor, offset: int, checksum: int) -> Tensor:
        return OnDemand(like, functools.partial(self._read, like, offset, checksum))

    def _read(self, like: Tensor, offset: int, checksum: int) -> Tensor:
        with torch.inference_mode(False):
            data = torch.empty(like.nbytes, dtype=torch.uint8, device="cpu")
            memory, found = data.numpy().data, 0
            for at in range(0, len(memory), _CHUNK):
                chunk = memory[at : at + _CHUNK]
                count = os.preadv(self._descriptor, [chunk], self._start + offset + at)
                found = zlib.crc32(chunk[:count], found)
            if found != checksum:
                raise ArchiveError(
                    f"{self._name!r} is needed for its weights, and has been written over",
                    hint="load it again; to update a file that is in use, rename a new one onto it",
                )
            return data.view(like.dtype).view(like.shape)
