"""Where a tensor's memory is."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def _by_its_storage(tensor: Tensor) -> int:
    """For torch 2.9."""
    start: int = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return start + int(tensor.storage_offset()) * tensor.itemsize if tensor.numel() else 0


# For reading. `data_ptr` counts as a write, and so clears the mark on a watched weight.
address_of: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _by_its_storage)
