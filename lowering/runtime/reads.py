"""What `forward` read of its model, and whether that is still so.

A graph has the model's attributes, layers, hooks and globals baked in. While the model is traced,
each attribute that it asks a module for is noted. Those values, and all that they hold, are then
pictured, and pictured again whenever a container that they came from changes.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from acc.calls.slots import Slot
from acc.calls.stand_ins import module_behind
from acc.torch_private import MODULE_TABLES, tables
from lowering.kit.forking import Lock
from lowering.runtime.pictures import MAX_DEPTH, Look, Painter, Picture, is_model_code, leads_of
from lowering.runtime.tripwire import Tripwire


@dataclass(frozen=True)
class Findings:
    """How the model differs now. It is the same object for as long as that stays the same."""

    changes: tuple[str, ...] = ()  # by name
    replaced: dict[int, Tensor] = field(default_factory=dict)  # by the id of the tensor that was

    def __str__(self) -> str:
        first, *others = self.changes
        return f"{first} (and {len(others)} more)" if others else first


@dataclass(eq=False)
class _Reading:
    name: str
    look: Look
    depth: int
    traced: Picture = field(default_factory=Picture)
    current: Picture = field(default_factory=Picture)


class Reads:
    """Pass `observer` to a trace, and call `settle` when the trace has put the model back."""

    def __init__(self, model: Callable[..., Any], ignored: Collection[str] = ()) -> None:
        self._model, self._ignored = model, tables.BOOKKEEPING.union(ignored)
        self._asked: dict[int, tuple[nn.Module, set[str]]] = {}
        if (owner := module_behind(model)) is not None and owner is not model:
            self._asked[id(owner)] = owner, {"forward"}
        self._readings: dict[tuple[int, str], _Reading] = {}
        self._state: dict[int, set[Any]] = {}
        self._lock = Lock()
        self._armed: tuple[Tripwire, Findings]
        self._arm(Findings())

    @contextlib.contextmanager
    def observer(self) -> Iterator[None]:
        try:
            with _noting_attributes(self._asked):
                yield
        finally:
            self._readings.clear()
            self._picture_all()
            self._arm(Findings())

    def settle(
        self, state: Iterable[Slot] = (), leaves: Iterable[Any] = (), *, written: bool = True
    ) -> None:
        """Take the model as it is now for the one that was traced.

        The graph's own guards see to `state`, and `leaves` run as they are on each call. Unless
        `written`, whatever else the trace stored is not watched either, since eager stores it too.
        """
        for slot in state:
            self._state.setdefault(id(slot.holder), set()).add(slot.key)
        inside = {id(module) for leaf in leaves for module in leaf.modules()}
        self.now()
        stale = []
        for key, reading in list(self._readings.items()):
            was_written = not reading.current.is_same(reading.traced)
            if key[0] in inside or (was_written and not written):
                del self._readings[key]
            elif was_written:
                stale.append(reading)
        self._paint(stale)
        self._asked.clear()
        self._arm(Findings())

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for each in self._readings.values() for tensor in each.traced.tensors]

    def now(self) -> Findings:
        wire, findings = self._armed
        if not wire.is_tripped():
            return findings
        with self._lock.held():
            return self._review()

    def differ(self) -> bool:
        return bool(self.now().changes)

    def _review(self) -> Findings:
        wire, findings = self._armed
        wire, moved = wire.rearmed()
        differs = rewire = False
        for reading in {each for holder in moved for each in self._on.get(id(holder), ())}:
            before, reading.current = reading.current, Painter(self._state).picture(reading.look)
            differs |= not before.is_same(reading.current)
            rewire |= list(map(id, before.holders)) != list(map(id, reading.current.holders))
        findings = self._findings() if differs else findings
        if rewire:
            self._arm(findings)
        else:
            self._armed = wire, findings
        return findings

    def _findings(self) -> Findings:
        changes = []
        successors: dict[int, Tensor] = {}
        for reading in self._readings.values():
            traced, current = reading.traced, reading.current
            pairs = zip(traced.tensors, current.tensors, strict=False)
            if traced.outline != current.outline or not all(
                successors.setdefault(id(old), new) is new and _fits(old, new) for old, new in pairs
            ):  # two tensors in place of one tied weight are another model too
                changes.append(reading.name)
        replaced = {old: new for old, new in successors.items() if old != id(new)}
        return Findings(tuple(changes), replaced)

    def _arm(self, findings: Findings) -> None:
        holders: dict[int, Any] = {}
        self._on: dict[int, list[_Reading]] = {}
        for reading in self._readings.values():
            for holder in reading.current.holders:
                holders[id(holder)] = holder
                self._on.setdefault(id(holder), []).append(reading)
        self._armed = Tripwire(holders.values()), findings

    def _picture_all(self) -> None:
        owner = module_behind(self._model)
        paths = {} if owner is None else {id(m): p for p, m in owner.named_modules()}
        model, hooks = self._model, tables.GLOBAL_HOOKS
        self._readings[0, "model"] = _Reading("the model", lambda paint: paint.value(model), 0)
        self._readings[0, "hooks"] = _Reading("a global hook", lambda paint: paint.value(hooks), 0)
        for module, names in self._asked.values():
            path = paths.get(id(module))
            label = type(module).__name__ if path is None else f"self.{path}".rstrip(".")
            for name in sorted(names - self._ignored):
                look = functools.partial(Painter.attribute, owner=module, name=name)
                self._readings[id(module), name] = _Reading(_named(label, name), look, 0)
        self._paint(list(self._readings.values()))

    def _paint(self, pending: list[_Reading]) -> None:
        """Picture these readings, and add one for each thing that they reach."""
        for reading in pending:
            reading.traced = reading.current = Painter(self._state).picture(reading.look)
            for value in reading.traced.objects if reading.depth < MAX_DEPTH else ():
                for key, name, look in leads_of(value, reading.name):
                    if key not in self._readings:
                        self._readings[key] = _Reading(name, look, reading.depth + 1)
                        pending.append(self._readings[key])


def _named(module: str, attribute: str) -> str:
    if attribute in tables.HOOKS:
        return f"a hook on {module}"
    return (
        f"a layer or weight of {module}" if attribute in MODULE_TABLES else f"{module}.{attribute}"
    )


def _fits(old: Tensor, new: Tensor) -> bool:
    return old is new or all(
        getattr(old, aspect) == getattr(new, aspect) for aspect in ("dtype", "device", "shape")
    )


@contextlib.contextmanager
def _noting_attributes(asked: dict[int, tuple[nn.Module, set[str]]]) -> Iterator[None]:
    """A write counts too: the graph leaves out one that changed nothing when it was traced."""
    thread, get, put = threading.get_ident(), nn.Module.__getattribute__, nn.Module.__setattr__

    def note(module: nn.Module, name: str) -> None:
        if threading.get_ident() == thread:
            names = (asked.get(id(module)) or asked.setdefault(id(module), (module, set())))[1]
            names.add(name)
            if name == "__dict__" and is_model_code(sys._getframe(2).f_globals.get("__name__")):
                names.update(get(module, name))

    def getter(module: nn.Module, name: str) -> Any:
        note(module, name)
        return get(module, name)

    def setter(module: nn.Module, name: str, value: Any) -> None:
        note(module, name)
        put(module, name, value)

    cls: Any = nn.Module
    was_patched = "__getattribute__" in vars(cls)
    cls.__getattribute__, cls.__setattr__ = getter, setter
    try:
        yield
    finally:
        cls.__getattribute__, cls.__setattr__ = get, put
        if not was_patched:
            del cls.__getattribute__
