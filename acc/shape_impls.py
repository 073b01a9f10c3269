"""Overrides of how functions run on meta tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from acc.capture.record import spellings
from acc.ir.registry import Function

_IMPLS: dict[Any, Callable[..., Any]] = {}


def register_shape_impl(function: Callable[..., Any]) -> Callable[[Function], Function]:
    """Run the decorated function in place of `function` wherever acc works on meta tensors.

    It takes the same arguments and returns meta tensors. It also stands in for the acc op that
    `function` maps to. Symbolic shape rules are not affected.
    """

    def register(impl: Function) -> Function:
        _IMPLS[function] = impl
        if (spelling := spellings.lookup(function)) is not None:
            _IMPLS[spelling] = impl  # the op may call another spelling of the same thing
        return impl

    return register


def shape_impl(function: Callable[..., Any]) -> Callable[..., Any]:
    return _IMPLS.get(function) or _IMPLS.get(spellings.lookup(function)) or function


class ShapeImpls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return shape_impl(func)(*args, **kwargs or {})
