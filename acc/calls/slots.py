"""The places in which a model keeps Python state."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from acc.ir import structure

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
        return entries_of(self.holder).get(self.key, MISSING)

    def set(self, value: Any) -> None:
        holder = self.holder
        if isinstance(holder, np.ndarray):
            holder[...] = value
        elif isinstance(holder, WHOLE):
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(value)
        elif value is not MISSING:
            (holder.__setitem__ if isinstance(holder, dict) else _setter(holder))(self.key, value)
        elif isinstance(holder, dict):
            holder.pop(self.key, None)
        elif self.get() is not MISSING:
            delattr(holder, self.key)

    def add(self, value: Any) -> None:
        if isinstance(self.holder, list):
            self.holder.extend(value)
        else:
            self.set(self.get() + value)

    def __reduce__(self) -> Any:
        """A copy has state of its own, and is not tied to the model or its globals."""
        value = self.get()
        if self.key is ALL:
            return Slot, (self.holder, self.key, self.name)
        return Slot, ({} if value is MISSING else {0: value}, 0, self.name)


def _setter(holder: Any) -> Callable[[str, Any], None]:
    setter: Any = type.__setattr__ if isinstance(holder, type) else object.__setattr__
    return lambda name, value: setter(holder, name, value)


def entries_of(holder: Any) -> Any:
    if isinstance(holder, dict):
        return holder
    if isinstance(holder, WHOLE):
        return {ALL: tuple(holder)}
    if isinstance(holder, np.ndarray):
        return {ALL: holder.copy()}
    if isinstance(holder, type):
        return vars(holder)
    if isinstance(holder, types.CellType):
        return {"cell_contents": contents_of(holder)}
    return {field.name: value for field, value in (structure.children(holder) or {}).items()}


def contents_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
