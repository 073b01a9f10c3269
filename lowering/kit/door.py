"""The one door into native code, which admits only real, plain memory."""

from __future__ import annotations

from torch import Tensor, strided

from acc.torch_private import ambient
from acc.torch_private.addresses import address_of


def obstacle(tensor: Tensor) -> str | None:
    """What a tensor is, if no backend could read it. Its dtype and shape are the guards' job."""
    try:
        if type(tensor) is Tensor and address_of(tensor) and tensor.untyped_storage().nbytes():
            return None
    except (RuntimeError, NotImplementedError):  # it has no storage
        return ambient.stand_in_kind(tensor)
    if kind := ambient.stand_in_kind(tensor):
        return kind
    is_freed = not tensor.is_meta and _is_short(tensor)
    return "a tensor whose memory was freed" if is_freed else None


def _is_short(tensor: Tensor) -> bool:
    """Whether its storage ends before its last element."""
    if tensor.is_nested or tensor.is_quantized or not tensor.numel() or tensor.layout != strided:
        return False
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (int(tensor.storage_offset()) + reach + 1) * tensor.itemsize
    return tensor.untyped_storage().nbytes() < needed
