"""A tensor that takes no memory until its elements are asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from acc.torch_private import written_operands


class OnDemand(Tensor):
    """On the cpu, and never written. Each op that takes it is given what `make` then returns."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, *_: Any) -> Any:
        geometry: Any = {"strides": like.stride(), "dtype": like.dtype, "device": "cpu"}
        with torch.inference_mode(False):
            return Tensor._make_wrapper_subclass(cls, like.shape, **geometry)

    def __init__(self, like: Tensor, make: Callable[[], Tensor]) -> None:
        """`like` has its shape, strides and dtype, and may be a meta tensor."""
        self._make = make

    def make(self) -> Tensor:
        return self._make()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(isinstance(each, OnDemand) for each in written_operands(func, args, kwargs or {})):
            raise RuntimeError(f"{func} cannot write to a weight that is left in its file")
        args, kwargs = _pytree.tree_map_only(OnDemand, real, (args, kwargs or {}))
        return func(*args, **kwargs)

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")

    def __deepcopy__(self, memo: Any) -> OnDemand:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return real, (self.make(),)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.dtype}, {list(self.shape)})"


def real(tensor: Tensor) -> Tensor:
    return tensor.make() if isinstance(tensor, OnDemand) else tensor
