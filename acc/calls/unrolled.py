"""A finished convention as straight-line Python. A decoder's call has hundreds of parts.

The code has a quick test for the usual case of each pattern, and asks the pattern about any other.
It takes no text from the call: every key and value is a constant in its globals.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from acc.calls.convention import Convention
from acc.calls.patterns import (
    ContainerPattern,
    Found,
    MismatchError,
    Pattern,
    TensorPattern,
    ValuePattern,
)
from acc.calls.results import Literal, Output, Template, fill_parts
from acc.ir import structure

_MOST_PARTS = 256  # of one container. Compiling more would take longer than it could save
_COMPARED_BY_VALUE = (int, str, torch.device)
_Lines = Iterator[str]


class UnrolledConvention(Convention):
    @classmethod
    def of(cls, convention: Convention) -> UnrolledConvention:
        """It follows no later change to the patterns."""
        return cls(**{f.name: getattr(convention, f.name) for f in dataclasses.fields(cls)})

    def __post_init__(self) -> None:
        super().__post_init__()
        self._quick_match = _Writer().matcher(list(self.patterns.values()))
        self._quick_update = _Writer().updater(self)

    def _match(self, values: list[Any]) -> Found:
        try:
            self._quick_match(found := Found(), found.tensors.append, *values)
        except MismatchError:
            return super()._match(values)  # which says where
        return found

    def _update(self, outputs: Sequence[Any], given: list[Any]) -> None:
        self._quick_update(outputs, given)


class _Writer:
    def __init__(self) -> None:
        self._scope: dict[str, Any] = {"Tensor": Tensor, "strided": torch.strided}
        self._names = (f"v{number}" for number in itertools.count())
        self._shapes: dict[Any, str] = {}  # for each pattern of sizes, the last shape that fitted

    def _constant(self, value: Any) -> str:
        self._scope[name := f"c{id(value)}"] = value
        return name

    def _function(self, parameters: Sequence[str], lines: Sequence[str]) -> Any:
        text = "\n ".join([f"def function({', '.join(parameters)}):", *lines, "pass"])
        exec(compile(text, "<acc call>", "exec"), self._scope)
        return self._scope.pop("function")

    def matcher(self, patterns: Sequence[Pattern]) -> Any:
        names = [next(self._names) for _ in patterns]
        lines = [line for each in map(self._matching, patterns, names) for line in each]
        starts = [f"{name} = {self._constant(shape)}" for shape, name in self._shapes.items()]
        return self._function(["found", "take", *names], [*starts, *lines])

    def _matching(self, pattern: Pattern, value: str) -> _Lines:
        ask = f"{self._constant(pattern)}.match({value}, found)"
        if isinstance(pattern, TensorPattern) and _is_usual(pattern):
            shape = self._shapes.setdefault(pattern.shape, next(self._names))
            is_cpu = pattern.device == torch.device("cpu")
            device = "is_cpu" if is_cpu else f"device == {self._constant(pattern.device)}"
            tests = [f"dtype is {self._constant(pattern.dtype)}", device, "layout is strided"]
            test = " and ".join(f"{value}.{each}" for each in (*tests, f"shape == {shape}"))
            yield f"if type({value}) is Tensor and {test}: take({value})"
            yield f"else: {ask}; {shape} = {value}.shape"
        elif isinstance(pattern, ValuePattern):
            traced, cls = self._constant(pattern.value), type(pattern.value)
            differs = f"(type({value}) is not {self._constant(cls)} or {value} != {traced})"
            tests = [f"{value} is not {traced}", *[differs] * (cls in _COMPARED_BY_VALUE)]
            yield f"if {' and '.join(tests)}: {ask}"
        elif isinstance(pattern, ContainerPattern) and (opening := self._opening(pattern, value)):
            test, parts = opening
            names = [next(self._names) for _ in pattern.parts]
            yield f"if type({value}) is {self._constant(pattern.cls)} and {test}:"
            yield f" found.containers.append({value}); [{', '.join(names)}] = {parts}"
            for lines in map(self._matching, pattern.parts.values(), names):
                yield from (f" {line}" for line in lines)
            yield f"else: {ask}"
        else:
            yield ask

    def _opening(self, pattern: ContainerPattern, value: str) -> tuple[str, str] | None:
        """A test that a container of its class has these children, and what then lists them."""
        if len(pattern.parts) > _MOST_PARTS:
            return None
        if pattern.cls in (tuple, list):
            return f"len({value}) == {len(pattern.parts)}", value
        if read := structure.attributes_reader(pattern.cls):
            own, names = f"own := {self._constant(read)}({value})", [k.name for k in pattern.parts]
            return f"type({own}) is dict and [*own] == {self._constant(names)}", "own.values()"
        return None

    def updater(self, convention: Convention) -> Any:
        lines, patterns = [], list(_containers(*convention.patterns.values()))
        for index, parts in convention.updates.items():
            if parts and (read := structure.attributes_reader(patterns[index].cls)):
                items = (f"{self._constant(k.name)}: {self._filled(t)}" for k, t in parts.items())
                lines += [f"own = {self._constant(read)}(given[{index}]); dict.clear(own)"]
                lines += [f"dict.update(own, {{{', '.join(items)}}})"]
            else:
                filled = f"{self._constant(fill_parts)}({self._constant(parts)}, outputs, given)"
                lines += [f"{self._constant(structure.assign)}(given[{index}], {filled})"]
        return self._function(["outputs", "given"], lines)

    def _filled(self, template: Template) -> str:
        if isinstance(template, Output):
            return f"outputs[{template.index:d}]"
        if isinstance(template, Literal) and template.is_plain():
            return self._constant(template.value)
        return f"{self._constant(template)}.fill(outputs, given)"


def _is_usual(pattern: TensorPattern) -> bool:
    is_plain = pattern.cls is Tensor and pattern.layout is torch.strided
    more = pattern.strides, pattern.dense_order, pattern.attributes
    return is_plain and None not in (pattern.shape, pattern.device) and more == (None, None, None)


def _containers(*patterns: Pattern) -> Iterator[ContainerPattern]:
    """In the order of `Found.containers`."""
    for pattern in patterns:
        if isinstance(pattern, ContainerPattern):
            yield pattern
            yield from _containers(*pattern.parts.values())
