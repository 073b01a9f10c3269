"""Stand-ins for a model's result classes, in a process that does not have them."""

from __future__ import annotations

import functools
from typing import Any, ClassVar, NamedTuple

from acc.ir import structure


class ClassName(NamedTuple):
    module: str
    name: str  # qualified
    kind: str  # what it derives from: "dict", "tuple", "list" or "object"
    fields: tuple[str, ...] = ()  # of a named tuple

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


class Record:
    """A result whose own class is not at hand. `out.logits` is `out["logits"]`, and `out[0]`.

    It is a dict, a tuple or a list if the class that it stands for was one.
    """

    _stands_for: ClassVar[ClassName]

    def _entries(self) -> dict[Any, Any]:
        if isinstance(self, tuple):
            return dict(zip(self._stands_for.fields, self, strict=False))
        return dict(dict.items(self)) if isinstance(self, dict) else vars(self)

    def __getitem__(self, key: Any) -> Any:
        entries = self._entries()
        if isinstance(key, slice) or (isinstance(key, int) and key not in entries):
            return tuple(self if isinstance(self, tuple | list) else entries.values())[key]
        return entries[key]

    def __getattr__(self, name: str) -> Any:
        entries = self._entries()
        if name not in entries:
            raise AttributeError(
                f"this record of a {self._stands_for.name} has no {name!r}; for the class's own "
                f"methods, use load(path, types=[{self._stands_for.name}])"
            )
        return entries[name]

    def __repr__(self) -> str:
        parts = [f"{key}={value!r}" for key, value in self._entries().items()]
        if not parts and isinstance(self, tuple | list):
            parts = list(map(repr, self))
        return f"{type(self).__name__}({', '.join(parts)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _rebuild, (self._stands_for, structure.children(self))


def _rebuild(name: ClassName, parts: dict[Any, Any]) -> Any:
    return structure.rebuild(record_class(name), parts)


KINDS: dict[str, type] = {"dict": dict, "tuple": tuple, "list": list, "object": object}


@functools.cache
def record_class(name: ClassName) -> type:
    return type(name.name.rpartition(".")[2], (Record, KINDS[name.kind]), {"_stands_for": name})


def name_of(cls: type) -> ClassName:
    if issubclass(cls, Record):
        return cls._stands_for
    kind = next(kind for kind, base in KINDS.items() if issubclass(cls, base))
    fields = getattr(cls, "_fields", getattr(cls, "__match_args__", ())) if kind == "tuple" else ()
    return ClassName(cls.__module__, cls.__qualname__, kind, tuple(fields))


def stands_for(actual: type, expected: type) -> bool:
    """Whether a class is the expected one, or its record."""
    return actual is expected or (
        issubclass(actual, Record) and name_of(actual) == name_of(expected)
    )
