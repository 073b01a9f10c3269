"""One view of every container that models take and return.

A container's children are a dict: positions for sequences, keys for dicts, and `Field`s for
the attributes of dataclasses, `ModelOutput`s, key-value caches and other plain objects.
Reading, rebuilding and assigning them runs none of their class's code.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from acc.errors import TraceError
from acc.ir import inert
from acc.ir.source import Source

MAX_DEPTH = 50
Path = tuple[Any, ...]

SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_ATOMS = (*SCALARS, Tensor, enum.Enum, types.ModuleType, torch.ScriptObject)
_COMMON_ATOMS = frozenset({*SCALARS, Tensor, torch.nn.Parameter, slice})


@dataclass(frozen=True)
class Field:
    name: str


_MAXLEN = Field("maxlen")


@dataclass(frozen=True)
class _Layout:
    """Where the instances of a class keep their children."""

    base: Any  # the built-in container, if there is one
    slots: dict[Field, Any]  # the descriptors of the attributes that are not in `__dict__`


@functools.lru_cache(maxsize=256)
def _layout(cls: type) -> _Layout | None:
    base, namespaces = inert.base_of(cls), inert.namespaces(cls)
    if issubclass(cls, _ATOMS) or base is set:
        return None
    slots = {
        Field(name): member
        for space in namespaces
        if "__slots__" in space
        for name, member in space.items()
        if type(member) is types.MemberDescriptorType
    }
    for owner, name in (
        (collections.deque, "maxlen"),
        (collections.defaultdict, "default_factory"),
    ):
        if issubclass(cls, owner):
            slots[Field(name)] = vars(owner)[name]
    constructors = [space["__new__"] for space in namespaces[:-1] if "__new__" in space]
    hides_state_in_c = any(type(new) is not staticmethod for new in constructors)
    is_plain_object = not hides_state_in_c and (slots or inert.of_class(cls, "__dictoffset__"))
    return _Layout(base, slots) if base or is_plain_object or cls is types.SimpleNamespace else None


def children(value: Any) -> dict[Any, Any] | None:
    """None for anything that is not a container."""
    cls = type(value)
    if cls in _COMMON_ATOMS:
        return None
    if cls is tuple or cls is list:
        return dict(enumerate(value))
    if callable(value) or (layout := _layout(inert.class_of(value))) is None:
        return None
    found: dict[Any, Any] = {}
    if layout.base is not None:
        is_mapping = issubclass(cls, dict)
        found = inert.entries(value) if is_mapping else dict(enumerate(inert.items(value)))
    if cls is dict or issubclass(cls, inert.Disguised):
        return found
    if (attributes := inert.instance_dict(value)) is not None and attributes is not value:
        found |= {Field(name): part for name, part in inert.entries(attributes).items()}
    for field, slot in layout.slots.items():
        with contextlib.suppress(AttributeError):  # it is empty
            found[field] = slot.__get__(value)
    return found


@functools.lru_cache(maxsize=256)
def attributes_reader(cls: type) -> Callable[[Any], dict[str, Any]] | None:
    """For a class whose only children are in its instances' `__dict__`, what gives that dict."""
    layout, field = _layout(cls), inert.dict_field(cls)
    is_plain = layout is not None and layout.base is None and not layout.slots
    return field.__get__ if is_plain and field and not issubclass(cls, inert.Disguised) else None


def rebuild(cls: Any, parts: dict[Any, Any]) -> Any:
    """The container of class `cls` that has these children. No `__init__` runs."""
    if cls is tuple or cls is list:
        return cls(parts.values())
    if cls is dict:
        return dict(parts)
    base = inert.base_of(cls)
    if base is tuple:
        items = [part for key, part in parts.items() if type(key) is not Field]
        in_c = cls is torch.Size or "n_sequence_fields" in inert.of_class(cls, "__dict__")
        container = cls(items) if in_c else tuple.__new__(cls, items)
    elif base is collections.deque:
        container = collections.deque.__new__(cls)
        collections.deque.__init__(container, (), parts[_MAXLEN])
    else:
        container = (base or (cls if cls is types.SimpleNamespace else object)).__new__(cls)
    assign(container, parts)
    return container


def assign(container: Any, parts: dict[Any, Any]) -> None:
    """Replace a container's children, in place."""
    layout = _layout(inert.class_of(container)) or _Layout(None, {})
    base = layout.base
    items = {key: part for key, part in parts.items() if type(key) is not Field}
    if base not in (None, tuple):
        base.clear(container)
        if issubclass(base, dict):
            for key, item in items.items():
                base.__setitem__(container, key, item)
        else:
            base.extend(container, items.values())
    if len(items) < len(parts):
        attributes: Any = inert.instance_dict(container)
        if attributes is not None:
            dict.clear(attributes)
        for key, part in parts.items():
            if type(key) is not Field or (key == _MAXLEN and base is collections.deque):
                continue
            if key in layout.slots:
                layout.slots[key].__set__(container, part)
            else:
                dict.__setitem__(attributes, key.name, part)


def same_children(before: dict[Any, Any], after: dict[Any, Any] | None) -> bool:
    """Whether two readings of a container hold the very same objects, in the same order."""
    return (
        after is not None
        and len(before) == len(after)
        and all(a is b for a, b in zip(before.values(), after.values(), strict=True))
        and all(a is b or a == b for a, b in zip(before, after, strict=True))
    )


def check_depth(path: Path) -> None:
    if len(path) > MAX_DEPTH:
        raise TraceError(
            f"{describe_path(path[:4])}... contains itself, or is nested over {MAX_DEPTH} deep",
            Source.of_caller(),
            "pass and return the tensors that it holds instead",
        )


def leaves(value: Any, path: Path = ("a value",)) -> Iterator[Any]:
    check_depth(path)
    if (parts := children(value)) is None:
        yield value
    else:
        for key, part in parts.items():
            yield from leaves(part, (*path, key))


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if issubclass(type(leaf), Tensor)]


def map_leaves(value: Any, function: Callable[[Any], Any], path: Path = ("a value",)) -> Any:
    """A copy of `value` with fresh containers and `function(leaf)` for each leaf."""
    check_depth(path)
    if (parts := children(value)) is None:
        return function(value)
    mapped = {key: map_leaves(part, function, (*path, key)) for key, part in parts.items()}
    return rebuild(inert.class_of(value), mapped)


def describe_path(path: Path) -> str:
    """`batch['ids'].mask`, for a path that starts with a name."""
    steps = (f".{key.name}" if type(key) is Field else f"[{_spelled(key)}]" for key in path[1:])
    return f"{path[0]}{''.join(steps)}"


def _spelled(key: Any) -> str:
    cls = inert.class_of(key)
    if cls is tuple or cls is torch.Size:
        return f"({', '.join(map(_spelled, key))}{',' * (len(key) == 1)})"
    return repr(key) if cls in SCALARS else f"<{inert.of_class(cls, '__name__')}>"
