"""Marking memory so that any write to it shows, by way of copy-on-write with no second owner."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

is_marked: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def mark(tensor: Tensor) -> bool:
    """False for memory that torch did not allocate. Nothing is copied, now or on the write."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def sharing(tensor: Tensor) -> Tensor:
    """A copy that has the same memory, storage and all, until torch writes to either."""
    return torch._lazy_clone(tensor)


def moved_to_own_memory(storage: torch.UntypedStorage) -> torch.UntypedStorage | None:
    """Give a storage, and so all its views, a copy of its bytes. Returns the old memory."""
    if not hasattr(storage, "_swap_data_ptr_"):  # torch 2.9
        return None
    other = storage.clone()
    storage._swap_data_ptr_(other)
    return other
