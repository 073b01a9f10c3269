"""Where a tensor's memory is."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

# For reading. `data_ptr` counts as a write, and so clears the mark on a watched weight.
address_of: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)
