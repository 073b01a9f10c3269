"""Blocks of memory for weights and arenas."""

from __future__ import annotations

import contextlib
import ctypes
import mmap

import torch
from torch import Tensor

from acc.torch_private.raw_tensors import real_empty, real_ops

_HUGE_PAGE = 2 << 20


def allocate(length: int) -> Tensor:
    """Bytes, aligned to a cache line. Huge pages spare a large block most of its TLB misses."""
    if length < _HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return real_empty((length,), (1,), torch.uint8)
    try:
        pages = mmap.mmap(-1, (length // _HUGE_PAGE + 2) * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"the system refused {length:,} bytes") from error
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(pages)) % _HUGE_PAGE
    with real_ops():
        return torch.frombuffer(pages, dtype=torch.uint8, offset=start, count=length)
