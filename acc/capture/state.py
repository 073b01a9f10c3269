"""The Python state that `forward` writes: attributes, globals and what they contain."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from acc import structure
from acc.capture import reach

_MAX_DEPTH = 6  # of containers and objects below a module or a global
_WHOLE = (list, collections.deque, set)
_USUALLY_EMPTY = (collections.OrderedDict, set)
_SKIPPED = frozenset({*structure.SCALARS, Tensor, nn.Parameter})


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
        return _read(self.holder).get(self.key, MISSING)

    def set(self, value: Any) -> None:
        holder = self.holder
        if isinstance(holder, _WHOLE):
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(value)
        elif value is not MISSING:
            (holder.__setitem__ if isinstance(holder, dict) else _setter(holder))(self.key, value)
        elif isinstance(holder, dict):
            holder.pop(self.key, None)
        elif self.get() is not MISSING:
            delattr(holder, self.key)

    def __reduce__(self) -> Any:
        """A copy has state of its own, and is not tied to the model or its globals."""
        value = self.get()
        if isinstance(self.holder, _WHOLE):
            return Slot, (self.holder, self.key, self.name)
        return Slot, ({} if value is MISSING else {0: value}, 0, self.name)


def _setter(holder: Any) -> Callable[[str, Any], None]:
    setter: Any = type.__setattr__ if isinstance(holder, type) else object.__setattr__
    return lambda name, value: setter(holder, name, value)


def _read(holder: Any) -> Any:
    """A holder's entries. The whole of a list or set is one entry, with the key None."""
    if isinstance(holder, dict):
        return holder
    if isinstance(holder, _WHOLE):
        return {None: tuple(holder)}
    if isinstance(holder, type):
        return vars(holder)
    if isinstance(holder, types.CellType):
        return {"cell_contents": reach.contents_of(holder)}
    return {field.name: value for field, value in (structure.children(holder) or {}).items()}


@dataclass(eq=False)
class Change:
    slot: Slot
    old: Any
    new: Any
    appended: bool = False  # a list that the model appends to and never reads
    in_leaf: bool = False  # a leaf module runs on each call, and keeps its own state


class Snapshot:
    """A shallow copy of every mutable container that a model's code can reach."""

    def __init__(self, model: Callable[..., Any], is_leaf: Callable[[nn.Module], bool]) -> None:
        self.functions: dict[types.FunctionType, None] = {}  # the user's own, that may run
        self.objects: dict[int, Any] = {}
        self._is_leaf = is_leaf
        self._copies: list[tuple[Any, dict[Any, Any], structure.Path, bool]] = []
        self._global_names: dict[int, set[str]] = {}
        self._pending = collections.deque([(model, ("self",), 0, False)])
        while self._pending:
            self._visit(*self._pending.popleft())

    def _visit(self, value: Any, path: structure.Path, depth: int, in_leaf: bool) -> None:
        if id(value) in self.objects or depth > _MAX_DEPTH:
            return
        self.objects[id(value)] = value
        if isinstance(value, nn.Module):
            self._visit_module(value, path, in_leaf or self._is_leaf(value))
        elif isinstance(value, tuple):
            self._enqueue(dict(enumerate(value)), path, depth, in_leaf)
        elif isinstance(value, (dict, *_WHOLE)):
            self._copy(value, path, depth, in_leaf)
        elif isinstance(value, type):
            self._visit_class(value, in_leaf)
        elif functions := list(reach.functions_behind(value)):
            for function in functions:
                self._visit_function(function, in_leaf)
            self._enqueue({"__self__": getattr(value, "__self__", None)}, path, depth, in_leaf)
        elif _may_hold_model_state(type(value)):
            self._visit_class(type(value), in_leaf)
            holder = getattr(value, "__dict__", value)
            self._copy(holder, (*path, _ATTRIBUTES), depth, in_leaf)

    def _visit_module(self, module: nn.Module, path: structure.Path, in_leaf: bool) -> None:
        attributes = (*path, _ATTRIBUTES)
        for holder in ("_parameters", "_buffers", "_modules"):
            if isinstance(entries := vars(module).get(holder), dict):
                self._visit(entries, attributes, 0, in_leaf)
        self._copy(vars(module), attributes, 0, in_leaf)
        self._visit(type(module), path, 0, in_leaf)

    def _visit_class(self, cls: type, in_leaf: bool) -> None:
        self.objects[id(cls)] = cls
        entries = ("forward", "__call__") if issubclass(cls, nn.Module) else tuple(vars(cls))
        if not _may_hold_model_state(cls):
            return
        own = [f for f in reach.methods_run_by(cls, entries) if reach.is_users(f)]
        if own and not any(holder is cls for holder, *_ in self._copies):
            self._copy(cls, (cls.__name__, _ATTRIBUTES), 0, in_leaf)
        for function in own:
            self._visit_function(function, in_leaf)

    def _visit_function(self, function: types.FunctionType, in_leaf: bool) -> None:
        if function in self.functions or not reach.is_users(function):
            return
        self.functions[function] = None
        scope, names = function.__globals__, reach.names_in(function.__code__)
        if id(scope) not in self._global_names:
            self._copies.append((scope, dict(scope), (), False))
        self._global_names.setdefault(id(scope), set()).update(names)
        self._enqueue({name: scope[name] for name in names if name in scope}, (), 0, in_leaf)
        self._enqueue({"a default argument": function.__defaults__}, (), 0, in_leaf)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._copies.append((cell, _read(cell), (name,), in_leaf))
            self._enqueue({name: reach.contents_of(cell)}, (), 0, in_leaf)

    def _copy(self, holder: Any, path: structure.Path, depth: int, in_leaf: bool) -> None:
        entries = dict(_read(holder)) if holder or not isinstance(holder, dict) else {}
        self.objects[id(holder)] = holder
        self._copies.append((holder, entries, path, in_leaf))
        if entries:
            whole = isinstance(holder, _WHOLE)
            self._enqueue(
                dict(enumerate(entries[None])) if whole else entries, path, depth, in_leaf
            )

    def _enqueue(self, entries: Any, path: structure.Path, depth: int, in_leaf: bool) -> None:
        for key, value in entries.items():
            if type(value) in _SKIPPED or id(value) in self.objects:
                continue
            if type(value) in _USUALLY_EMPTY and not value:  # a module has a dozen of these
                self._copies.append((value, dict(_read(value)), _extend(path, key), in_leaf))
            else:
                below = 0 if isinstance(value, nn.Module) else depth + 1
                self._pending.append((value, _extend(path, key), below, in_leaf))

    def changes(self) -> list[Change]:
        found: dict[tuple[int, Any], Change] = {}
        for holder, before, path, in_leaf in self._copies:
            after = _read(holder)
            if not before and not after:
                continue
            for key in self._global_names.get(id(holder)) or before | dict(after):
                old, new = before.get(key, MISSING), after.get(key, MISSING)
                whole = isinstance(holder, _WHOLE)
                if old is new or (whole and _same_items(old, new)) or key == "__slotnames__":
                    continue
                is_cell = isinstance(holder, types.CellType)
                name = structure.describe_path(path if whole or is_cell else _extend(path, key))
                appended = whole and self._only_grew(holder, old, new, name)
                found[id(holder), key] = Change(
                    Slot(holder, key, name), old, new, appended, in_leaf
                )
        return list(found.values())

    def _only_grew(self, holder: Any, old: Any, new: Any, name: str) -> bool:
        grew = isinstance(holder, list) and _same_items(old, new[: len(old)])
        return grew and reach.only_appends_to(name.rpartition(".")[2], self.functions)

    def restore(self) -> None:
        for change in self.changes():
            change.slot.set(change.old)


_ATTRIBUTES = object()  # in a path: the next key is an attribute's name


def _extend(path: structure.Path, key: Any) -> structure.Path:
    if path and path[-1] is _ATTRIBUTES:
        return (*path[:-1], structure.Field(key))
    return (*path, key)


def _same_items(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))


def _may_hold_model_state(cls: type) -> bool:
    """False for loggers, locks and the like, and for what torch and numpy define."""
    package = (cls.__module__ or "").partition(".")[0]
    foreign = package in sys.stdlib_module_names or package in ("torch", "numpy")
    return cls is types.SimpleNamespace or not foreign or package == "__main__"
