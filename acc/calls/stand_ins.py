"""An object in a module's `__dict__` that stands in for its `forward`, and that a trace ignores.

It has `stands_in_for_forward = True`. Under a trace it calls `type(module).forward`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from acc.ir import inert


def is_stand_in(value: Any) -> bool:
    return callable(value) and inert.stored(value, "stands_in_for_forward") is True


def module_behind(model: Callable[..., Any]) -> nn.Module | None:
    """The module itself, or the one that a method is bound to."""
    owner = model if isinstance(model, nn.Module) else inert.stored(model, "__self__")
    return owner if isinstance(owner, nn.Module) else None


def forward_of(model: Callable[..., Any]) -> Callable[..., Any]:
    """The function whose arguments are the model's."""
    if not isinstance(model, nn.Module):
        return model
    if is_stand_in(vars(model).get("forward")):
        return type(model).forward.__get__(model)
    return model.forward
