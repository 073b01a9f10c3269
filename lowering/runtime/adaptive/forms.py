"""What calls have in common, and which of their sizes and numbers change.

Calls have the same *form* if they differ only in tensors' sizes and elements, and in numbers.
"""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from acc.calls.convention import Convention
from acc.calls.patterns import Found, MismatchError
from acc.ir import structure
from acc.traced import TracedModule
from passes.optimize import caches
from passes.shapes.dynamic import FreeSizes

# A number with two values is often a flag, which a graph does better to know. A length is no flag.
VALUES_TO_FREE = 3
MAX_FREE_NUMBERS = 256
WIDENINGS = 3  # after this many sizes have come free one at a time, all do
MAX_TEXTS = 6
_COMPARABLE = (slice, range, set, frozenset, torch.memory_format, torch.layout)
_DTYPES = {int: torch.int64, float: torch.float64}

Values = dict[structure.Path, set[str]]  # that each number has had


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def describe(self) -> Description:
        found = Description()

        def outline(value: Any, path: structure.Path) -> Any:
            structure.check_depth(path)
            cls = type(value)
            if isinstance(value, Tensor):
                return value.dtype, value.device, value.dim()
            if (cls in structure.SCALARS and cls not in _DTYPES) or isinstance(value, enum.Enum):
                found.texts += [value] if cls is str else []
                return cls, value
            if cls in _DTYPES:
                found.numbers[path] = value
            elif (parts := structure.children(value)) is not None:
                found.note_lengths(parts, path)
                return cls, *((key, outline(part, (*path, key))) for key, part in parts.items())
            elif not callable(value):
                found.objects.append(value)
            return cls

        given = (*enumerate(self.args), *self.kwargs.items())
        found.note_lengths(dict(given), ())
        found.form = tuple((key, outline(value, (key,))) for key, value in given)
        return found


@dataclass
class Description:
    form: Hashable = None
    numbers: dict[structure.Path, Any] = field(default_factory=dict)  # from a position or keyword
    texts: list[str] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)  # that the tracer cannot look into
    lengths: set[structure.Path] = field(default_factory=set)  # ints that are a neighbour's size

    def note_lengths(self, parts: dict[Any, Any], path: structure.Path) -> None:
        tensors = (x for x in parts.values() if isinstance(x, Tensor) and not x.is_nested)
        sizes = {size for tensor in tensors for size in tensor.shape if size > 1}
        self.lengths |= {(*path, key) for key, n in parts.items() if type(n) is int and n in sizes}


class Baggage:
    """Notices arguments that are new on each call, such as the texts beside a batch's tensors.

    A graph holds for one value of each, so it would be no use to go on building.
    """

    def __init__(self) -> None:
        self._texts: set[tuple[str, ...]] = set()
        self._objects: dict[type, list[Any]] = {}

    def ever_new(self, call: Description) -> str | None:
        """What in this call is one novelty too many."""
        if (texts := tuple(call.texts)) not in self._texts:
            if texts and len(self._texts) >= MAX_TEXTS:
                return "string"
            self._texts.add(texts)
        for cls in dict.fromkeys(map(type, call.objects)):
            objects = [value for value in call.objects if type(value) is cls]
            known = self._objects.setdefault(cls, objects)
            if not {*map(id, objects)} <= {*map(id, known)} and cls not in _COMPARABLE:
                return cls.__name__
        return None


@dataclass
class History:
    """Of the calls of one form that something was built for."""

    _in_any_form: Values  # so a prompt tells of the steps that follow it
    _values: Values = field(default_factory=dict)
    _free_numbers: set[structure.Path] = field(default_factory=set)
    _shapes: list[tuple[int, ...]] = field(default_factory=list)
    _free: frozenset[tuple[int, int]] = frozenset()
    _widenings: int = 0

    def free_numbers(self, call: Description) -> FreeNumbers:
        for path, value in call.numbers.items():
            own, all_ = (each.setdefault(path, set()) for each in (self._values, self._in_any_form))
            own.add(repr(value))
            all_.add(repr(value))
            if len(own) >= VALUES_TO_FREE or (len(all_) > 1 and path in call.lengths):
                self._free_numbers.add(path)
        paths = [path for path in call.numbers if path in self._free_numbers]
        return FreeNumbers.of({path: call.numbers[path] for path in paths[:MAX_FREE_NUMBERS]})

    def free_sizes(self, graph: TracedModule, numbers: FreeNumbers) -> FreeSizes:
        convention, skipped = graph.convention, len(numbers.paths)
        shapes = [pattern.sample_shape for pattern in convention.tensor_patterns()[skipped:]]
        dims = {(at, dim): n for at, shape in enumerate(shapes) for dim, n in enumerate(shape)}
        if list(map(len, shapes)) != list(map(len, self._shapes)):  # the model's state may differ
            self._shapes, self._free = shapes, frozenset()
        differing = {(at, dim) for (at, dim), size in dims.items() if self._shapes[at][dim] != size}
        if not differing <= self._free:
            self._widenings += 1
            self._free = frozenset(dims if self._widenings > WIDENINGS else self._free | differing)
        self._free |= {(at - skipped, dim) for at, dim in caches.growing_dims(graph.graph)}
        return FreeSizes(frozenset((at + skipped, dim) for at, dim in self._free))


@dataclass(frozen=True)
class _AnyNumber:
    """The pattern in the place of a free number."""

    cls: type

    def match(self, value: Any, found: Found) -> None:
        if type(value) is not self.cls:
            raise MismatchError("type", self.cls.__name__, type(value).__name__)


@dataclass(frozen=True)
class FreeNumbers:
    """Numbers that a graph is given as tensors too, ahead of the call's own arguments.

    The model is handed what `item` returns, which the tracer follows.
    """

    paths: tuple[structure.Path, ...] = ()
    classes: tuple[type, ...] = ()

    @classmethod
    def of(cls, numbers: dict[structure.Path, Any]) -> FreeNumbers:
        return cls(tuple(numbers), tuple(map(type, numbers.values())))

    def arguments(self, call: Call) -> Sequence[Any]:
        """The positional arguments of `function`. It fails on a call of another form."""
        if not self.paths:
            return call.args
        tensors = []
        for (first, *rest), cls in zip(self.paths, self.classes, strict=True):
            value = call.args[first] if type(first) is int else call.kwargs[first]
            for key in rest:
                value = (structure.children(value) or {})[key]
            _AnyNumber(cls).match(value, Found())
            tensors.append(torch.tensor(value, dtype=_DTYPES[cls], device="cpu"))
        return tuple(tensors), *call.args

    def function(self, model: Callable[..., Any]) -> Callable[..., Any]:
        if not self.paths:
            return model
        paths = self.paths

        def with_numbers(owner: Any, _numbers: Any, /, *args: Any, **kwargs: Any) -> Any:
            given: dict[Any, Any] = dict(enumerate(args)) | kwargs
            for path, tensor in zip(paths, _numbers, strict=True):
                _put(given, path, tensor.item())
            positional = [given.pop(index) for index in range(len(args))]
            return model(*positional, **given)

        # The tracer finds a model's weights and state through the owner of a method.
        return types.MethodType(with_numbers, getattr(model, "__self__", model))

    def loosen(self, convention: Convention) -> None:
        """Let the convention of a trace of `function` take any values for these numbers."""
        for (first, *rest), cls in zip(self.paths, self.classes, strict=True):
            holder: Any = convention.patterns
            key = f"args_{first}" if type(first) is int else first
            for step in rest:
                holder, key = holder[key].parts, step
            holder[key] = _AnyNumber(cls)


def _put(container: Any, path: structure.Path, value: Any) -> Any:
    if not path:
        return value
    parts = structure.children(container) or {}
    part = _put(parts[path[0]], path[1:], value)
    if part is not parts[path[0]]:
        if isinstance(container, tuple):
            return structure.rebuild(container.__class__, parts | {path[0]: part})
        structure.assign(container, parts | {path[0]: part})
    return container
