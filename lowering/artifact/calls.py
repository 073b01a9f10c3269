"""How a model is called, as JSON: its signature, argument guards, result and state."""

from __future__ import annotations

import contextlib
import enum
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from acc.calls.convention import Convention, Signature, State
from acc.calls.patterns import ContainerPattern, Found, Pattern, TensorPattern, ValuePattern
from acc.calls.results import Build, Given, Literal, Output, Template
from acc.calls.slots import Slot
from acc.capture.state.snapshot import MISSING
from lowering.artifact.values import (
    Reader,
    UnsavableError,
    Writer,
    cannot_save,
    typed,
    whole_numbers,
)

_Parameter = inspect.Parameter
_KINDS: dict[str, Any] = {
    name: getattr(_Parameter, name.upper())
    for name in (
        "positional_only",
        "positional_or_keyword",
        "var_positional",
        "keyword_only",
        "var_keyword",
    )
}


@dataclass(frozen=True)
class _Default:
    """Takes the place of a default that a file cannot hold, such as a function."""

    name: str | None = None  # see `_name_of`. With none, the argument can only be left out.

    def __repr__(self) -> str:
        return self.name or "its default"


class _DefaultPattern(ValuePattern):
    def match(self, value: Any, found: Found) -> None:
        if self.value.name is None or _name_of(value) != self.value.name:
            super().match(value, found)


def _name_of(value: Any) -> str | None:
    """The full name of a function, a class or an enum's member, if that leads to this very one."""
    if isinstance(value, _Default):
        return value.name
    if isinstance(value, enum.Enum):
        return (owner := _name_of(type(value))) and f"{owner}.{value.name}"
    module = str(getattr(value, "__module__", None))
    for name in (str(getattr(value, kind, None)) for kind in ("__qualname__", "__name__")):
        found: Any = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is value:
            return f"{module}.{name}"
    return None


def write(convention: Convention, writer: Writer) -> dict[str, Any]:
    @contextlib.contextmanager
    def naming(subject: str) -> Iterator[None]:
        try:
            yield
        except UnsavableError as what:
            raise cannot_save(
                f"{subject} has {what}, which a file cannot hold",
                convention.defined_at,
                "use tensors, numbers, strings and containers, or pickle the lowered module",
            ) from None

    parameters = convention.signature.parameters
    arguments, state = {}, []
    for name, pattern in convention.patterns.items():
        with naming(f"the argument {name}"):
            arguments[name] = _pattern(pattern, writer) if name in convention.inputs else None
    for each in convention.state:
        with naming(each.slot.name):
            state.append(_state(each, writer))
    with naming("the result"):
        return {
            "source": writer.source(convention.defined_at),
            "signature": [_parameter(parameter, writer) for parameter in parameters.values()],
            "arguments": arguments,
            "autocast": writer.plain(convention.autocast),
            "result": _template(convention.result, writer),
            "updates": [[at, _parts(parts, writer)] for at, parts in convention.updates.items()],
            "state": state,
            "same_tensors": writer.plain(convention.same_tensors),
        }


def _parameter(parameter: inspect.Parameter, writer: Writer) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": parameter.name, "kind": parameter.kind.name.lower()}
    if parameter.default is not parameter.empty:
        entry["optional"] = True
        try:
            entry["default"] = writer.plain(parameter.default)
        except UnsavableError:
            entry["default_name"] = _name_of(parameter.default)
    return entry


def _pattern(pattern: Pattern, writer: Writer) -> dict[str, Any]:
    if isinstance(pattern, ValuePattern):
        return {"value": writer.value(pattern.value)}
    if pattern.cls is type(MISSING):
        return {"value": writer.value(MISSING)}
    if isinstance(pattern, ContainerPattern):
        parts = [[writer.value(key), _pattern(part, writer)] for key, part in pattern.parts.items()]
        return {"class": writer.cls(pattern.cls), "parts": parts, "ordered": pattern.ordered}
    if pattern.cls is not Tensor:
        raise UnsavableError(f"a {pattern.cls.__name__}")
    names = ("dtype", "device", "layout", "sample_shape", "shape", "strides", "dense_order")
    entry = {"tensor": {name: writer.plain(getattr(pattern, name)) for name in names}}
    if pattern.attributes:
        entry["attributes"] = {k: writer.value(p.value) for k, p in pattern.attributes.items()}
    return entry


def _template(template: Template, writer: Writer) -> dict[str, Any]:
    match template:
        case Output(index):
            return {"output": index}
        case Given(index):
            return {"given": index}
        case Literal(value):
            return {"value": writer.value(value)}
    assert isinstance(template, Build)
    return {"class": writer.cls(template.cls), "parts": _parts(template.parts, writer)}


def _parts(parts: dict[Any, Template], writer: Writer) -> list[Any]:
    return [[writer.value(key), _template(part, writer)] for key, part in parts.items()]


def _state(state: State, writer: Writer) -> dict[str, Any]:
    whole = state.slot.key is None
    return {
        "name": state.slot.name,
        "container" if whole else "value": writer.value(
            state.slot.holder if whole else state.slot.get()
        ),
        "before": state.before and _pattern(state.before, writer),
        "after": _template(state.after, writer),
        "accumulates": state.accumulates,
        "source": writer.source(state.written_at),
    }


def read(call: Any, reader: Reader) -> Convention:
    parameters = [_read_parameter(entry, reader) for entry in call["signature"]]
    signature = Signature(parameters, __validate_parameters__=False)
    patterns = {
        name: _default_pattern(signature.parameters[name].default)
        if entry is None
        else _read_pattern(entry, reader, real=True)
        for name, entry in call["arguments"].items()
    }
    return Convention(
        signature,
        patterns,
        [name for name, entry in call["arguments"].items() if entry is not None],
        reader.source(call["source"]),
        typed(reader.plain(call["autocast"]), tuple),
        _read_template(call["result"], reader),
        {typed(at, int): _read_parts(parts, reader) for at, parts in call["updates"]},
        [_read_state(entry, reader) for entry in call["state"]],
        same_tensors=typed(reader.plain(call["same_tensors"]), tuple, type(None)),
    )


def _default_pattern(default: Any) -> ValuePattern:
    return _DefaultPattern(default) if isinstance(default, _Default) else ValuePattern(default)


def _read_parameter(entry: Any, reader: Reader) -> inspect.Parameter:
    name = typed(entry.get("default_name"), str, type(None))
    default: Any = _Default(name) if entry.get("optional") else _Parameter.empty
    if "default" in entry:
        default = reader.plain(entry["default"])
    return _Parameter(entry["name"], _KINDS[entry["kind"]], default=default)


def _read_pattern(entry: Any, reader: Reader, *, real: bool) -> Pattern:
    """`real` is for arguments: callers pass their own classes, never records."""
    if "value" in entry:
        return ValuePattern(reader.value(entry["value"], real=real))
    if "class" in entry:
        parts = {reader.value(k): _read_pattern(p, reader, real=real) for k, p in entry["parts"]}
        return ContainerPattern(reader.cls(entry["class"], real=real), parts, entry["ordered"])
    given = {name: reader.plain(value) for name, value in entry["tensor"].items()}
    typed(given["dtype"], torch.dtype)
    typed(given["device"], torch.device)
    whole_numbers(list(given["sample_shape"]))
    if given["shape"] not in (None, given["sample_shape"]):
        raise ValueError("an argument's fixed shape is not its sample's")
    attributes = {
        name: ValuePattern(reader.value(value, real=real))
        for name, value in entry.get("attributes", {}).items()
    }
    # The tensors of the state are loaded without their attributes, and no caller can set any.
    return TensorPattern(
        cls=Tensor, attributes=attributes if real and attributes else None, **given
    )


def _read_template(entry: Any, reader: Reader) -> Template:
    match entry:
        case {"output": int(index)}:
            return Output(index)
        case {"given": int(index)}:
            return Given(index)
        case {"value": value}:
            return Literal(reader.value(value))
    return Build(reader.cls(entry["class"]), _read_parts(entry["parts"], reader))


def _read_parts(entries: Any, reader: Reader) -> dict[Any, Template]:
    return {reader.value(key): _read_template(part, reader) for key, part in entries}


def _read_state(entry: Any, reader: Reader) -> State:
    name = typed(entry["name"], str)
    if "container" in entry:
        slot = Slot(reader.value(entry["container"]), None, name)
    else:
        slot = Slot({}, 0, name)
        slot.set(reader.value(entry["value"]))
    before = entry["before"] and _read_pattern(entry["before"], reader, real=False)
    after = _read_template(entry["after"], reader)
    accumulates = typed(entry["accumulates"], bool)
    return State(slot, before, after, accumulates, reader.source(entry["source"]))
