"""The places in which a model keeps Python state."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from acc.ir import inert, structure

WHOLE = (list, collections.deque, set)
ALL = None  # the key of the one entry that is the whole of a list, a set or an array


class _Missing:
    def __repr__(self) -> str:
        return "unset"

    def __reduce__(self) -> str:
        return "MISSING"


MISSING = _Missing()


@dataclass(eq=False)
class Slot:
    """A place that holds a value: an entry of a dict, a cell, a class attribute, a whole list."""

    holder: Any
    key: Any
    name: str

    def get(self) -> Any:
        if inert.is_a(self.holder, dict):
            return dict.get(self.holder, self.key, MISSING)
        return entries_of(self.holder).get(self.key, MISSING)

    def set(self, value: Any) -> None:
        """No override of the holder's runs: it would not see the value that the model gave it."""
        holder, key = self.holder, self.key
        base = inert.base_of(type(holder))
        if inert.is_a(holder, np.ndarray):
            np.asarray(holder)[...] = value
        elif base in WHOLE:
            base.clear(holder)
            (base.update if base is set else base.extend)(holder, value)
        elif value is not MISSING:
            _accessors(holder, key)[0](value)
        elif self.get() is not MISSING:
            _accessors(holder, key)[1]()

    def add(self, value: Any) -> None:
        if inert.is_a(self.holder, list):
            list.extend(self.holder, value)
        else:
            self.set(self.get() + value)

    def __reduce__(self) -> Any:
        """A copy has state of its own, and is not tied to the model or its globals."""
        value = self.get()
        if self.key is ALL:
            return Slot, (self.holder, self.key, self.name)
        return Slot, ({} if value is MISSING else {0: value}, 0, self.name)


def _accessors(holder: Any, key: Any) -> list[Callable[..., None]]:
    """What sets an entry, and what deletes it."""
    if base := inert.base_of(type(holder)):
        return [partial(method, holder, key) for method in (base.__setitem__, base.__delitem__)]
    owner: Any = type if inert.is_a(holder, type) else object
    return [partial(method, holder, key) for method in (owner.__setattr__, owner.__delattr__)]


def entries_of(holder: Any) -> dict[Any, Any]:
    """A copy of what each slot of `holder` has."""
    cls = type(holder)
    if issubclass(cls, dict):
        return inert.entries(holder)
    if issubclass(cls, WHOLE):
        return {ALL: inert.items(holder)}
    if issubclass(cls, np.ndarray):
        return {ALL: np.array(holder)}
    if issubclass(cls, type):
        return inert.of_class(holder, "__dict__").copy()
    if cls is types.CellType:
        return {"cell_contents": contents_of(holder)}
    return {field.name: value for field, value in (structure.children(holder) or {}).items()}


def contents_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
