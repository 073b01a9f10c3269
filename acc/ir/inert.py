"""Looking at an object without running any of its code.

`isinstance`, `getattr`, `vars`, `len` and `dict(...)` all call methods that a class may override,
and lazy modules, proxies and registries do override them. These go to the built-in base instead.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Mapping
from typing import Any

_CONTAINERS = (collections.OrderedDict, dict, list, tuple, collections.deque, set)
_NATIVE_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Disguised:
    """A value of the tracer's own, whose `__class__` is the one that it has in eager."""

    __slots__ = ()


def class_of(value: Any) -> Any:
    cls = type(value)
    return value.__class__ if issubclass(cls, Disguised) else cls


def is_a(value: Any, classes: Any) -> bool:
    return issubclass(class_of(value), classes)


def of_class(cls: type, name: str) -> Any:
    """`cls.__mro__`, `cls.__module__` and their like, past a metaclass."""
    return type.__getattribute__(cls, name)


def namespaces(cls: type) -> list[Mapping[str, Any]]:
    """What a class and each of its bases define."""
    return [of_class(base, "__dict__") for base in of_class(cls, "__mro__")]


def dict_field(cls: type) -> Any:
    """The descriptor of its instances' own `__dict__`, or None."""
    for base in of_class(cls, "__mro__"):
        if type(field := of_class(base, "__dict__").get("__dict__")) in _NATIVE_FIELDS:
            return field
    return None


def instance_dict(value: Any) -> dict[str, Any] | None:
    field = dict_field(type(value))
    return found if field is not None and is_a(found := field.__get__(value), dict) else None


def stored(value: Any, name: str) -> Any:
    """An attribute as it is stored on the object or its class; None if it would be computed."""
    declared = next((space[name] for space in namespaces(type(value)) if name in space), None)
    if type(declared) in _NATIVE_FIELDS:
        try:
            return declared.__get__(value)  # type: ignore[union-attr]
        except AttributeError:  # an empty slot
            return None
    return dict.get(instance_dict(value) or {}, name, declared)


def base_of(cls: type) -> Any:
    """The built-in container whose methods to use, if `cls` extends one."""
    return next((base for base in _CONTAINERS if issubclass(cls, base)), None)


def entries(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """A plain copy, in order."""
    cls = type(mapping)
    return mapping.copy() if cls is dict else dict(base_of(cls).items(mapping))


def items(container: Any) -> tuple[Any, ...]:
    """Of a list, a tuple, a deque or a set."""
    cls = type(container)
    return tuple(container if issubclass(cls, Disguised) else base_of(cls).__iter__(container))
