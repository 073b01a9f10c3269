"""Shape functions by name. Each takes torch's arguments, real or meta, and returns meta tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acc.errors import UsageError
from acc.ir.source import Source
from acc.meta.mode import MetaTensorMode

__all__ = [
    "torch_max",
    "torch_nn_functional_conv1d",
    "torch_nn_functional_conv2d",
    "torch_nn_functional_conv3d",
    "torch_nn_functional_convtranspose1d",
    "torch_nn_functional_convtranspose2d",
    "torch_nn_functional_convtranspose3d",
    "torch_repeat_interleave",
]


def _on_meta(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with MetaTensorMode():
            return function(*args, **kwargs)

    return run


torch_max = _on_meta(torch.max)
torch_nn_functional_conv1d = _on_meta(F.conv1d)
torch_nn_functional_conv2d = _on_meta(F.conv2d)
torch_nn_functional_conv3d = _on_meta(F.conv3d)
torch_nn_functional_convtranspose1d = _on_meta(F.conv_transpose1d)
torch_nn_functional_convtranspose2d = _on_meta(F.conv_transpose2d)
torch_nn_functional_convtranspose3d = _on_meta(F.conv_transpose3d)


class _RepeatsError(UsageError, AssertionError):
    """Callers of this function expect an AssertionError."""


def torch_repeat_interleave(
    input: Tensor, repeats: Tensor | int, dim: int | None = None, output_size: int | None = None
) -> Any:
    """The size depends on the values of `repeats`, so that must be real, or `output_size` given."""
    if not isinstance(repeats, Tensor | int):
        raise _RepeatsError(
            f"repeats is a {type(repeats).__name__}", Source.of_caller(), "pass an int or a tensor"
        )
    if isinstance(repeats, Tensor) and output_size is None and not repeats.is_meta:
        slices = input.numel() if dim is None else input.shape[dim]
        output_size = int(repeats.expand(slices).sum())
    return _on_meta(torch.repeat_interleave)(input, repeats, dim, output_size=output_size)
