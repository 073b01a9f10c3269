"""Subclasses of Tensor whose own code decides what a call does, such as torchao's weights.

Their memory is not their value, so no acc op ever takes one: each call on one stays as written.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx, nn

from acc.ir import inert
from acc.torch_private import overrides_dispatch, overrides_torch_function
from acc.torch_private.on_demand import OnDemand

_SEQUENCES = (tuple, list, fx.immutable_collections.immutable_list)


def is_special(value: Any) -> bool:
    cls = type(value)
    if cls is Tensor or cls is nn.Parameter or not issubclass(cls, Tensor):
        return False
    is_plain = issubclass(cls, OnDemand)  # it is only somewhere else
    return not is_plain and (overrides_torch_function(cls) or overrides_dispatch(cls))


def any_special(values: Any) -> bool:
    """Among the arguments of a torch function."""
    return any(any_special(v) if type(v) in _SEQUENCES else is_special(v) for v in values)


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """Those that a special tensor keeps as attributes, by name."""
    if not is_special(tensor):
        return {}
    slots = (space for space in inert.namespaces(type(tensor)) if "__slots__" in space)
    names = [*vars(tensor), *(name for space in slots for name in space if name[:2] != "__")]
    held = {name: inert.stored(tensor, name) for name in names}
    return {name: value for name, value in held.items() if inert.is_a(value, Tensor)}


def inner(tensor: Tensor, name: str) -> Tensor:
    """The target of a node that reads one of `inner_tensors`."""
    if not is_special(tensor):
        raise NotImplementedError(f"a plain tensor, such as a meta one, has no {name} inside it")
    return inner_tensors(tensor)[name]


def with_inner(tensors: list[Tensor]) -> list[Tensor]:
    return [
        each
        for tensor in tensors
        for each in (tensor, *with_inner([*inner_tensors(tensor).values()]))
    ]
