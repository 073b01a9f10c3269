"""Blocks of memory for weights and arenas."""

from __future__ import annotations

import contextlib
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


def allocate(length: int) -> Tensor:
    """Bytes, aligned to a cache line. Huge pages spare a large block most of its TLB misses."""
    if length < _HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(length, dtype=torch.uint8, device="cpu")
    pages = mmap.mmap(-1, (length // _HUGE_PAGE + 2) * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    block = torch.frombuffer(pages, dtype=torch.uint8)
    return block[-block.data_ptr() % _HUGE_PAGE :][:length]
