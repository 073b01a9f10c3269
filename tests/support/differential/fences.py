"""Guard pages around all the memory that the cpu backend's native code is given.

A block can touch only one of its two guard pages, so each is picked at random. Fresh memory is
full of NaN, which shows in the result if it is read before it is written.
"""

import contextlib
import ctypes
import mmap
import random
from unittest import mock

import torch

from lowering.backends.cpu.converters import cpu_builder
from lowering.backends.cpu.runtime import arenas, native

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_GUARD = 16 * mmap.PAGESIZE


class _Fences:
    def __init__(self, seed):
        self._chance = random.Random(seed)

    def block(self, length):
        if not length:
            return torch.empty(0, dtype=torch.uint8)
        room = -(-length // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = mmap.mmap(-1, room + 2 * _GUARD, flags=mmap.MAP_PRIVATE)
        first = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        assert _mprotect(first, _GUARD, 0) == _mprotect(first + _GUARD + room, _GUARD, 0) == 0
        start = _GUARD + (room - length) * (self._chance.random() < 0.7)
        return torch.frombuffer(pages, dtype=torch.uint8, offset=start, count=length).fill_(0xFF)

    def empty_strided(self, shape, strides, dtype):
        last = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        storage = self.block(0 if 0 in shape else (last + 1) * dtype.itemsize).untyped_storage()
        return torch.empty(0, dtype=dtype).set_(storage, 0, shape, strides)

    def copy(self, tensor):
        strides = torch.empty_like(tensor).stride()
        return self.empty_strided(tensor.shape, strides, tensor.dtype).copy_(tensor)


@contextlib.contextmanager
def fenced(seed):
    """For the modules that are lowered inside it."""
    fences, load, store = _Fences(seed), cpu_builder.CpuBuilder.load, cpu_builder.stored_weights

    def fenced_weights(*arguments):
        return list(map(fences.copy, store(*arguments)))

    def fenced_load(builder, weights):
        program = load(builder, weights)

        def run(*inputs):
            with (
                mock.patch.object(native, "real_empty", fences.empty_strided),
                mock.patch.object(arenas, "allocate", fences.block),
                mock.patch.object(arenas, "_idle", []),  # a larger one would hide a stray write
            ):
                return program(*map(fences.copy, inputs))

        return run

    with (
        mock.patch.object(cpu_builder, "stored_weights", fenced_weights),
        mock.patch.object(cpu_builder.CpuBuilder, "load", fenced_load),
    ):
        yield
