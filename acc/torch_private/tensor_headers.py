"""Where, in a tensor's C++ objects, its geometry and its memory are recorded.

Asking torch about hundreds of weights costs several cache misses each, one after another. With
these addresses, one gather asks about them all. The offsets are found by looking for known values
in a probe, so that no layout is assumed.
"""

from __future__ import annotations

import ctypes
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from acc.torch_private import marks
from acc.torch_private.addresses import address_of
from acc.torch_private.raw_tensors import real_ops

MAX_RANK = 5  # the sizes of a tensor with more dims are kept elsewhere
_WORD = ctypes.sizeof(ctypes.c_void_p)
_REACH = 24  # words; no object here is much larger


class _Offsets(NamedTuple):
    implementation: int  # in the Python object
    fixed: list[int]  # in the implementation: its storage, rank and storage offset
    sizes: list[int]
    strides: list[int]
    memory: list[int]  # in the storage: its address, and the words that marking changes


def handle_word(tensor: Tensor) -> int:
    """The address of a word that changes if the others of `header_words` are no longer valid."""
    offsets = _offsets()
    assert offsets is not None
    return id(tensor) + offsets.implementation


def header_words(tensor: Tensor) -> list[int] | None:
    """The addresses of words that change with a strided tensor's geometry, memory or mark."""
    if (offsets := _offsets()) is None or (rank := tensor.dim()) > MAX_RANK:
        return None
    own = (*offsets.fixed, *offsets.sizes[:rank], *offsets.strides[:rank])
    storage = tensor.untyped_storage()._cdata
    return [*(tensor._cdata + at for at in own), *(storage + at for at in offsets.memory)]


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _find(start: int, value: int) -> int:
    return next(at for at in range(0, _REACH * _WORD, _WORD) if _word(start + at) == value)


@functools.cache
def _offsets() -> _Offsets | None:
    sizes, strides, offset = (11, 13, 17, 19, 23), (29, 31, 37, 41, 43), 47
    with real_ops():
        probe = torch.empty(4096, device="cpu").as_strided(sizes, strides, offset)
        own, storage = probe._cdata, probe.untyped_storage()._cdata
        try:
            # The address is followed by its deleter and context, which marking replaces.
            first = _find(storage, address_of(probe) - offset * probe.itemsize)
            memory = [first, first + _WORD, first + 2 * _WORD]
            unmarked = [_word(storage + at) for at in memory]
            marks.mark(probe)
            found = _Offsets(
                _find(id(probe), own),
                [_find(own, value) for value in (storage, len(sizes), offset)],
                [_find(own, size) for size in sizes],
                [_find(own, stride) for stride in strides],
                memory,
            )
        except StopIteration:
            return None
    return found if [_word(storage + at) for at in memory] != unmarked else None
