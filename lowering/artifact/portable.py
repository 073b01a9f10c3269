"""Pickling for a worker that may lack the library that the model came from."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from acc.calls.results import Build, Literal, Template
from lowering.artifact.records import ClassName, Record, name_of, record_class
from lowering.kit.backend import Backend


@dataclass(frozen=True)
class _Call:
    """Unpickles as `function(*args)`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def __reduce__(self) -> Any:
        return self.function, self.args


def result(template: Template) -> Template:
    """A template whose classes unpickle as themselves if they can be imported, else as records."""
    if isinstance(template, Build):
        parts = {key: result(part) for key, part in template.parts.items()}
        return Build(_class(template.cls), parts)
    if isinstance(template, Literal) and isinstance(template.value, type):
        return Literal(_class(template.value))
    return template


def _class(cls: type) -> Any:
    name = name_of(cls)
    if issubclass(cls, Record):
        return _Call(record_class, (name,))
    if name.module == "__main__" or _class_or_record(name) is not cls:
        return cls  # cloudpickle can send these by value
    return _Call(_class_or_record, (name,))


def _class_or_record(name: ClassName) -> Any:
    try:
        return _imported(name.module, name.name)
    except (ImportError, AttributeError):
        return record_class(name)


def _imported(module: str, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))


def backend(value: str | Backend) -> Any:
    """A backend is code, and so is sent by name, as a function is."""
    home = home_of(value) if isinstance(value, Backend) else None
    return _Call(_imported, home) if home else value


def home_of(backend: Backend) -> tuple[str, str] | None:
    """The module and the name of a global that holds a backend."""
    homes = [
        (module_name, name)
        for module_name, module in list(sys.modules.items())
        for name, value in list(getattr(module, "__dict__", {}).items())
        if value is backend
    ]
    return min(homes, key=lambda home: home[0] in ("__main__", "__mp_main__"), default=None)
