"""The Python state that `forward` writes: attributes, globals and what they contain.

Taking a snapshot and restoring it run none of the code of the objects in it.
"""

from __future__ import annotations

import argparse
import collections
import operator
import sys
import types
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from acc.calls.slots import ALL, MISSING, WHOLE, Slot, contents_of, entries_of
from acc.calls.stand_ins import is_stand_in
from acc.capture.python import reach
from acc.capture.state.backups import PYTHON_GENERATORS
from acc.ir import inert, structure
from acc.torch_private import MODULE_TABLES

_MAX_DEPTH = 6  # of containers and objects below a module or a global
_USUALLY_EMPTY = (collections.OrderedDict, set)
_SCALARS = frozenset(structure.SCALARS)
_PYTHONS_OWN = frozenset({"__slotnames__"})  # what copying an instance leaves on its class

_Copy = tuple[Any, dict[Any, Any], structure.Path, bool]  # a holder, its entries, its path, in_leaf


@dataclass(eq=False)
class Change:
    slot: Slot
    old: Any
    new: Any
    accumulates: bool = False  # a list or a count that the model adds to and never reads
    in_leaf: bool = False  # a leaf module runs on each call, and keeps its own state

    @property
    def stored(self) -> Any:
        """What a call puts in the slot, or adds to it."""
        if not self.accumulates:
            return self.new
        return self.new - self.old if isinstance(self.new, int) else self.new[len(self.old) :]


class Snapshot:
    """A shallow copy of every mutable container that a model's code can reach."""

    def __init__(self, model: Callable[..., Any], is_leaf: Callable[[nn.Module], bool]) -> None:
        self.functions: dict[types.FunctionType, None] = {}  # the user's own, that may run
        self.objects: dict[int, Any] = {}
        self.generators: list[Any] = []  # Python's and NumPy's
        self.compares_identity = False  # whether the model's code has an `a is b`
        self._is_leaf = is_leaf
        self._copies: list[_Copy] = []
        self._global_names: dict[int, set[str]] = {}
        root = inert.stored(model, "__wrapped__") if is_stand_in(model) else model
        self._pending: collections.deque[tuple[Any, structure.Path, int, bool]]
        self._pending = collections.deque([(root, ("self",), 0, False)])
        while self._pending:
            self._visit(*self._pending.popleft())

    def _visit(self, value: Any, path: structure.Path, depth: int, in_leaf: bool) -> None:
        if id(value) in self.objects or depth > _MAX_DEPTH:
            return
        self.objects[id(value)] = value
        cls = type(value)
        if issubclass(cls, nn.Module):
            self._visit_module(value, path, in_leaf or self._is_leaf(value))
        elif issubclass(cls, tuple):
            self._enqueue(dict(enumerate(tuple.__iter__(value))), path, depth, in_leaf)
        elif issubclass(cls, (dict, *WHOLE)):
            self._copy(value, path, depth, in_leaf)
            if cls not in (dict, *WHOLE):
                self._visit_object(value, path, depth, in_leaf)
        elif issubclass(cls, type):
            self._visit_class(value, in_leaf)
        elif issubclass(cls, np.ndarray):
            if np.asarray(value).flags.writeable and not issubclass(cls, np.memmap):
                self._copies.append((value, entries_of(value), path, in_leaf))
        elif issubclass(cls, PYTHON_GENERATORS):
            self.generators.append(value)
        elif not issubclass(cls, (types.ModuleType, inert.Disguised)) and not is_stand_in(value):
            self._visit_wrapped(value, path, depth, in_leaf)
            self._visit_object(value, path, depth, in_leaf)

    def _visit_wrapped(self, value: Any, path: structure.Path, depth: int, in_leaf: bool) -> None:
        if functions := list(reach.functions_behind(value)):
            for function in functions:
                self._visit_function(function, in_leaf)
            if (owner := inert.stored(value, "__self__")) is not None:
                named = path if len(path) == 1 else (*path, structure.Field("__self__"))
                self._pending.append((owner, named, depth, in_leaf))
            bound = {n: inert.stored(value, n) for n in ("__wrapped__", "func", "args", "keywords")}
            self._enqueue(bound, (*path, _ATTRIBUTES), depth, in_leaf)

    def _visit_object(self, value: Any, path: structure.Path, depth: int, in_leaf: bool) -> None:
        if not _may_hold_model_state(type(value)):
            return
        self._visit(type(value), path, 0, in_leaf)
        attributes = inert.instance_dict(value)
        if attributes is not None and attributes is not value:
            self._copy(attributes, (*path, _ATTRIBUTES), depth, in_leaf)
        elif inert.base_of(type(value)) is None:  # it has slots
            self._copy(value, (*path, _ATTRIBUTES), depth, in_leaf)

    def _visit_module(self, module: nn.Module, path: structure.Path, in_leaf: bool) -> None:
        attributes = (*path, _ATTRIBUTES)
        for name in MODULE_TABLES:
            if inert.is_a(entries := inert.stored(module, name), dict):
                self._visit(entries, attributes, 0, in_leaf)
        self._copy(inert.instance_dict(module), attributes, 0, in_leaf)
        self._visit(type(module), path, 0, in_leaf)

    def _visit_class(self, cls: type, in_leaf: bool) -> None:
        if not _may_hold_model_state(cls):
            return
        is_module = issubclass(cls, nn.Module)
        entries = ("forward", "__call__") if is_module else tuple(entries_of(cls))
        methods = reach.methods_run_by(cls, entries)
        self.compares_identity |= is_module and any(
            reach.compares_identity(method.__code__)
            for method in methods
            if _is_model_code(method.__module__)
        )
        own = [method for method in methods if reach.is_users(method.__code__)]
        if own:
            self._copy(cls, (inert.of_class(cls, "__name__"), _ATTRIBUTES), 0, in_leaf)
        for function in own:
            self._visit_function(function, in_leaf)

    def _visit_function(self, function: types.FunctionType, in_leaf: bool) -> None:
        code = function.__code__
        if function in self.functions or not reach.is_users(code):
            return
        self.functions[function] = None
        self.compares_identity |= reach.compares_identity(code)
        names, cells = reach.names_in(code), function.__closure__ or ()
        self._visit_scope(function.__globals__, names, (), in_leaf)
        imported = {name: sys.modules[name] for name in names if name in sys.modules}
        held = dict(zip(code.co_freevars, map(contents_of, cells), strict=True))
        defaults = {"a default argument": (function.__defaults__, function.__kwdefaults__)}
        self._follow(imported | held | defaults, names, (), in_leaf)
        self._copy(vars(function), (function.__name__, _ATTRIBUTES), 0, in_leaf)
        for name, cell in zip(code.co_freevars, cells, strict=True):
            self._copies.append((cell, entries_of(cell), (name,), in_leaf))

    def _visit_scope(
        self, scope: dict[str, Any], names: Set[str], path: structure.Path, in_leaf: bool
    ) -> None:
        """The globals that a function names, in its own Python module or in one it imports."""
        if id(scope) not in self._global_names:
            self._copies.append((scope, dict(scope), path, False))
        seen = self._global_names.setdefault(id(scope), set())
        new = {name: scope[name] for name in sorted(names - seen) if name in scope}
        seen |= names
        self._follow(new, names, path, in_leaf)

    def _follow(self, values: Any, names: Set[str], path: structure.Path, in_leaf: bool) -> None:
        self._enqueue(values, path, 0, in_leaf)
        for module in filter(reach.is_users_module, values.values()):
            scope = inert.instance_dict(module) or {}
            self._visit_scope(scope, names, (scope.get("__name__"), _ATTRIBUTES), in_leaf)

    def _copy(self, holder: Any, path: structure.Path, depth: int, in_leaf: bool) -> None:
        entries = entries_of(holder)
        self.objects[id(holder)] = holder
        self._copies.append((holder, entries, path, in_leaf))
        if entries:
            whole = inert.is_a(holder, WHOLE)
            self._enqueue(dict(enumerate(entries[ALL])) if whole else entries, path, depth, in_leaf)

    def _enqueue(self, entries: Any, path: structure.Path, depth: int, in_leaf: bool) -> None:
        for key, value in entries.items():
            cls = type(value)
            if cls in _SCALARS or id(value) in self.objects:
                continue
            if cls is Tensor or cls is nn.Parameter:
                attributes = (*_extend(path, key), _ATTRIBUTES)
                self._copies.append((vars(value), vars(value).copy(), attributes, in_leaf))
            elif cls in _USUALLY_EMPTY and not value:  # a module has a dozen of these
                empty = {ALL: ()} if cls is set else {}
                self._copies.append((value, empty, _extend(path, key), in_leaf))
            else:
                below = 0 if issubclass(cls, nn.Module) else depth + 1
                self._pending.append((value, _extend(path, key), below, in_leaf))

    def changes(self) -> list[Change]:
        found: dict[tuple[int, Any], Change] = {}
        for holder, before, path, in_leaf in self._touched():
            after = entries_of(holder)
            whole = inert.is_a(holder, (*WHOLE, np.ndarray))
            for key in self._global_names.get(id(holder)) or before | after:
                old, new = before.get(key, MISSING), after.get(key, MISSING)
                if old is new or key in _PYTHONS_OWN or (whole and _same_items(old, new)):
                    continue
                is_cell = type(holder) is types.CellType
                name = structure.describe_path(path if whole or is_cell else _extend(path, key))
                slot = Slot(holder, key, name)
                found[id(holder), key] = Change(slot, old, new, self._only_grew(slot, old), in_leaf)
        return list(found.values())

    def _touched(self) -> Iterator[_Copy]:
        """The copies that may differ from their holders."""
        for copy in self._copies:
            holder, before, *_ = copy
            if not before and type(holder) in (dict, collections.OrderedDict) and not holder:
                continue
            after = entries_of(holder)
            if not (_same_items(before, after) and _same_items(before.values(), after.values())):
                yield copy

    def _only_grew(self, slot: Slot, old: Any) -> bool:
        name, new = slot.name.rpartition(".")[2], slot.get()
        if inert.is_a(slot.holder, list):
            return _same_items(old, new[: len(old)]) and reach.only_appends_to(name, self.functions)
        return type(old) is type(new) is int and reach.only_counts_with(name, self.functions)

    def restore(self) -> None:
        for change in self.changes():
            change.slot.set(change.old)
        for holder, before, *_ in self._touched():
            if inert.is_a(holder, dict) and id(holder) not in self._global_names:
                _reorder(holder, before)


def _reorder(holder: dict[Any, Any], before: dict[Any, Any]) -> None:
    """An entry that is put back goes last, and layers and hooks run in their table's order."""
    for key, value in before.items():
        slot = Slot(holder, key, "")
        slot.set(MISSING)
        slot.set(value)


_ATTRIBUTES = object()  # in a path: the next key is an attribute's name


def _extend(path: structure.Path, key: Any) -> structure.Path:
    if path and path[-1] is _ATTRIBUTES:
        return (*path[:-1], structure.Field(key))
    return (*path, key)


def _same_items(a: Any, b: Any) -> bool:
    if type(a) is np.ndarray:
        return bool(a.tobytes() == b.tobytes())
    return len(a) == len(b) and all(map(operator.is_, a, b))


def _may_hold_model_state(cls: type) -> bool:
    """False for loggers, locks and the like, and for what torch and numpy define."""
    is_namespace = cls is types.SimpleNamespace or cls is argparse.Namespace
    return is_namespace or _is_model_code(inert.of_class(cls, "__module__"))


def _is_model_code(module_name: str | None) -> bool:
    package = module_name.partition(".")[0] if type(module_name) is str else ""
    foreign = package in sys.stdlib_module_names or package in ("torch", "numpy")
    return not foreign or package == "__main__"
