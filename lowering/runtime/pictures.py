"""Pictures of Python values: comparable copies, which say where a change would show."""

from __future__ import annotations

import collections
import dis
import functools
import gc
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from acc.calls.slots import MISSING, contents_of
from acc.calls.stand_ins import is_stand_in
from acc.capture.python import reach
from acc.ir import inert
from acc.torch_private import tables

MAX_DEPTH = 6  # of containers and objects below a module or a global
MAX_ARRAY_BYTES = 1 << 16  # of a NumPy array whose elements are compared on each call
_BY_VALUE = frozenset({type(None), bool, int, str, bytes, torch.dtype, torch.device})
_SEQUENCES = (tuple, list, collections.deque, set, frozenset)
_NOT_THE_MODEL = frozenset({"torch", "numpy", "acc", "passes", "lowering"})

Look = Callable[["Painter"], object]  # finds a value, and outlines it


@dataclass
class Picture:
    outline: object = None  # equal for values that no code could tell apart, but for tensors
    tensors: list[Tensor] = field(default_factory=list)
    holders: list[Any] = field(default_factory=list)  # where a change to it would show
    objects: list[Any] = field(default_factory=list)  # which the outline has by their ids

    def is_same(self, other: Picture) -> bool:
        return self.outline == other.outline and all(
            a is b for a, b in zip(self.tensors, other.tensors, strict=True)
        )


class Painter:
    """Makes one picture. It runs none of the user's code."""

    def __init__(self, state: dict[int, set[Any]]) -> None:
        self._state, self._picture = state, Picture()

    def picture(self, look: Look) -> Picture:
        self._picture.outline = look(self)
        return self._picture

    def attribute(self, owner: Any, name: str) -> object:
        """As Python finds it. The methods of `nn.Module` itself count as absent."""
        own = object.__getattribute__(owner, "__dict__")
        holders = (own, *_class_dicts(type(owner)), *tables.tables_of(owner))
        for holder in holders:
            found = self.entry(holder, name)
            if found is not MISSING:
                return found
        return None

    def entry(self, holder: dict[str, Any], key: str) -> object:
        if key in self._state.get(id(holder), ()):
            return "state"
        self._picture.holders.append(holder)
        value = dict.get(holder, key, MISSING)
        is_absent = value is MISSING or is_stand_in(value)
        return MISSING if is_absent else self.value(value)

    def cell(self, cell: types.CellType) -> object:
        if id(cell) in self._state:
            return "state"
        self._picture.holders.append(cell)
        return self.value(contents_of(cell))

    def slots(self, owner: Any) -> object:
        self._picture.holders.append(owner)
        return tuple(
            self.value(part) for part in gc.get_referents(owner) if part is not type(owner)
        )

    def value(self, value: Any, depth: int = 0) -> object:
        cls, picture = type(value), self._picture
        if cls in _BY_VALUE:
            return cls, value
        if issubclass(cls, float | complex | np.generic):
            return cls, np.asarray(value).tobytes()  # NaN is itself, and -0.0 is not 0.0
        if issubclass(cls, Tensor):
            picture.tensors.append(value)
            return Tensor if cls is nn.Parameter else cls
        if cls is types.MethodType:
            return self.value((value.__func__, value.__self__), depth)
        if cls is functools.partial:
            return self.value((value.func, value.args, value.keywords), depth)
        is_state = id(value) in self._state  # a call writes to this very container
        if cls is np.ndarray and value.nbytes <= MAX_ARRAY_BYTES and not is_state:
            picture.holders.append(value)
            return value.dtype.str, value.shape, value.tobytes()
        items = None
        if depth < MAX_DEPTH and issubclass(cls, dict):
            items = self._items(value, depth + 1)
        elif depth < MAX_DEPTH and issubclass(cls, _SEQUENCES) and not is_state:
            base: Any = inert.base_of(cls) or frozenset
            picture.holders += [] if base in (tuple, frozenset) else [value]
            items = tuple([self.value(item, depth + 1) for item in base.__iter__(value)])
        if items is None or is_state or (issubclass(cls, dict) and is_model_code(cls.__module__)):
            picture.objects.append(value)
            return id(value), items
        return cls, items

    def _items(self, mapping: dict[Any, Any], depth: int) -> object:
        self._picture.holders.append(mapping)
        skipped = self._state.get(id(mapping), ())
        base = inert.base_of(type(mapping))
        return tuple(
            [
                (self.value(key, depth), self.value(item, depth))
                for key, item in base.items(mapping)
                if not (skipped and key in skipped)
            ]
        )


Lead = tuple[tuple[int, str], str, Look]


def leads_of(value: Any, name: str) -> Iterator[Lead]:
    """What else code may read, given an object: a key, a name and a look for each.

    A module has none, since what was asked of it is known exactly.
    """
    cls = type(value)
    if issubclass(cls, nn.Module):
        return
    if cls is types.FunctionType:
        yield from _names_used_by(value)
    elif cls in (property, staticmethod, classmethod):
        inner = value.fget if cls is property else value.__func__
        yield (id(value), ""), name, lambda paint: paint.value(inner)
    elif issubclass(cls, type):
        if _is_users_class(value):
            yield from _public_entries(_class_dicts(value), value.__name__)
    elif (
        cls is types.SimpleNamespace or cls.__name__ == "Namespace" or is_model_code(cls.__module__)
    ):
        if (own := inert.instance_dict(value)) is not None:
            yield (id(value), ""), name, lambda paint: paint.value(own)
        slots = [slot for held in _class_dicts(cls) for slot in held.values() if _is_slot(slot)]
        if slots:
            yield (id(value), "slots"), name, functools.partial(Painter.slots, owner=value)
        yield (id(cls), ""), name, lambda paint: paint.value(cls)


def _is_slot(value: Any) -> bool:
    return type(value) is types.MemberDescriptorType


def _names_used_by(function: types.FunctionType) -> Iterator[Lead]:
    """The closure and globals of the user's own function. A library's globals are its business."""
    code, scope, cells = function.__code__, function.__globals__, function.__closure__ or ()
    if not reach.is_users(code):
        if (inner := vars(function).get("__wrapped__")) is not None:
            yield (id(function), ""), function.__name__, lambda paint: paint.value(inner)
        return
    for name, cell in zip(code.co_freevars, cells, strict=True):
        yield (id(cell), ""), name, functools.partial(Painter.cell, cell=cell)
    defaults = (function.__defaults__, function.__kwdefaults__)
    yield (
        (id(function), ""),
        f"a default of {function.__name__}",
        lambda paint: paint.value(defaults),
    )
    for name in _globals_loaded_by(code):
        yield (id(scope), name), name, functools.partial(Painter.entry, holder=scope, key=name)
        if reach.is_users_module(module := scope.get(name)):
            used = reach.names_in(code)
            yield from _public_entries([vars(module)], name, used.__contains__)


def _public_entries(
    holders: Iterable[dict[str, Any]], owner: str, wanted: Callable[[str], bool] = bool
) -> Iterator[Lead]:
    for holder in holders:
        for key in list(holder):
            if wanted(key) and (key == "__call__" or not key.startswith(("__", "_abc_"))):
                look = functools.partial(Painter.entry, holder=holder, key=key)
                yield (id(holder), key), f"{owner}.{key}", look


@functools.lru_cache(maxsize=4096)
def _globals_loaded_by(code: types.CodeType) -> list[str]:
    steps = (step for inner in reach.code_within(code) for step in dis.get_instructions(inner))
    return sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")})


def _class_dicts(cls: type) -> list[dict[str, Any]]:
    """The dicts behind the proxies. Every trace patches `nn.Module`'s, so that is left out."""
    bases = (base for base in cls.__mro__ if base is not nn.Module and base is not object)
    return gc.get_referents(*map(vars, bases))


def _is_users_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return reach.is_users_module(module) and not issubclass(cls, nn.Module)


def is_model_code(module_name: str | None) -> bool:
    package = (module_name or "").partition(".")[0]
    return package == "__main__" or not (
        package in _NOT_THE_MODEL or package in sys.stdlib_module_names
    )
