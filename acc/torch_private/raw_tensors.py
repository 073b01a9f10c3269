"""Making tensors with real memory, for native code, whatever modes are active."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from acc.torch_private import no_dispatch_modes, no_torch_function

# (shape, strides, dtype), the first two as tuples. It bypasses the dispatcher, so no mode sees it.
real_empty: Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]
real_empty = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
# (tensor, shape, strides, elements to add to its offset). It is like `as_strided`, but unchecked.
real_view: Callable[[Tensor, Sequence[int], Sequence[int], int], Tensor]
real_view = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


@contextlib.contextmanager
def real_ops() -> Iterator[None]:
    """Ops on real tensors give real tensors here, and are recorded by nothing."""
    functorch = torch._C._DisableFuncTorch
    with no_torch_function(), no_dispatch_modes(), functorch(), torch.no_grad():
        yield
