"""One view of every container that models take and return.

A container's children are a dict: positions for sequences, keys for dicts, and `Field`s for
the attributes of dataclasses, `ModelOutput`s, key-value caches and other plain objects.
"""

from __future__ import annotations

import collections
import copyreg
import enum
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from acc.errors import TraceError
from acc.ir.source import Source

MAX_DEPTH = 50
Path = tuple[Any, ...]

SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_ATOMS = (*SCALARS, Tensor, enum.Enum, types.ModuleType, torch.ScriptObject)
_COMMON_ATOMS = frozenset({*SCALARS, Tensor, torch.nn.Parameter, slice})
_SEQUENCES = (tuple, list, collections.deque)


@dataclass(frozen=True)
class Field:
    name: str


_MAXLEN, _FACTORY = Field("maxlen"), Field("default_factory")


def children(value: Any) -> dict[Any, Any] | None:
    """None for anything that is not a container."""
    cls = type(value)
    if cls in _COMMON_ATOMS:
        return None
    if cls is tuple or cls is list:
        return dict(enumerate(value))
    if isinstance(value, _ATOMS) or callable(value):
        return None
    cls = value.__class__
    found: dict[Any, Any] = {}
    if isinstance(value, _SEQUENCES):
        found = dict(enumerate(value))
    elif isinstance(value, dict):
        found = dict(_base(cls).items(value))
    elif not _is_plain_object(cls):
        return None
    if cls not in (tuple, list, dict, torch.Size):
        found |= {Field(name): field for name, field in _fields(value).items()}
    return found


def _is_plain_object(cls: type) -> bool:
    """Whether an instance's attributes are all there is to it, with no state hidden in C."""
    if cls is types.SimpleNamespace:
        return True
    native = [base for base in cls.__mro__[:-1] if "__new__" in vars(base)]
    in_python = all(isinstance(vars(base)["__new__"], staticmethod) for base in native)
    return in_python and bool(cls.__dictoffset__ or _slots(cls))


def _slots(cls: type) -> list[str]:
    return copyreg._slotnames(cls) if hasattr(cls, "__slots__") else []  # type: ignore[attr-defined]


def _fields(value: Any) -> dict[str, Any]:
    names = _slots(type(value))
    if isinstance(value, collections.deque):
        names = [*names, _MAXLEN.name]
    elif isinstance(value, collections.defaultdict):
        names = [*names, _FACTORY.name]
    slots = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return getattr(value, "__dict__", {}) | slots


def _base(cls: type) -> Any:
    """The built-in class whose methods to use, past any overrides that forbid changes."""
    bases = (collections.OrderedDict, dict, list, collections.deque)
    return next((base for base in bases if issubclass(cls, base)), None)


def rebuild(cls: Any, parts: dict[Any, Any]) -> Any:
    """The container of class `cls` that has these children. No `__init__` runs."""
    if cls is tuple or cls is list:
        return cls(parts.values())
    if cls is dict:
        return dict(parts)
    if issubclass(cls, tuple):
        items = [part for key, part in parts.items() if not isinstance(key, Field)]
        in_c = cls is torch.Size or hasattr(cls, "n_sequence_fields")
        container = cls(items) if in_c else tuple.__new__(cls, items)
    elif issubclass(cls, collections.deque):
        container = collections.deque.__new__(cls)
        collections.deque.__init__(container, (), parts[_MAXLEN])
    else:
        container = (_base(cls) or (cls if cls is types.SimpleNamespace else object)).__new__(cls)
    assign(container, parts)
    return container


def assign(container: Any, parts: dict[Any, Any]) -> None:
    """Replace a container's children, in place."""
    items = {key: part for key, part in parts.items() if not isinstance(key, Field)}
    if base := _base(type(container)):
        base.clear(container)
        if issubclass(base, dict):
            for key, item in items.items():
                base.__setitem__(container, key, item)
        else:
            base.extend(container, items.values())
    if len(items) < len(parts):
        attributes = getattr(container, "__dict__", {})
        attributes.clear()
        for key, part in parts.items():
            if not isinstance(key, Field) or (key == _MAXLEN and base is collections.deque):
                continue
            if key == _FACTORY or key.name in _slots(type(container)):
                object.__setattr__(container, key.name, part)
            else:
                attributes[key.name] = part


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
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def map_leaves(value: Any, function: Callable[[Any], Any], path: Path = ("a value",)) -> Any:
    """A copy of `value` with fresh containers and `function(leaf)` for each leaf."""
    check_depth(path)
    if (parts := children(value)) is None:
        return function(value)
    mapped = {key: map_leaves(part, function, (*path, key)) for key, part in parts.items()}
    return rebuild(value.__class__, mapped)


def describe_path(path: Path) -> str:
    """`batch['ids'].mask`, for a path that starts with a name."""
    steps = (f".{key.name}" if isinstance(key, Field) else f"[{key!r}]" for key in path[1:])
    return f"{path[0]}{''.join(steps)}"
