"""The bytes of a tensor, for a file or a digest."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from acc.torch_private.on_demand import real


def bytes_of(tensor: Tensor) -> memoryview:
    """Its elements in order. This may be the tensor's own memory."""
    dense = real(tensor).detach().cpu().resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided((dense.numel(),), (1,))  # one element is contiguous at any stride
    # By way of DLPack, since `Tensor.numpy` would stop the tensor from resizing.
    return np.from_dlpack(flat.view(torch.uint8)).data
