"""What happens around a graph on each call: guards before it, write-backs and results after."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from acc.calls import autocast
from acc.calls.patterns import (
    Found,
    MismatchError,
    Pattern,
    TensorPattern,
    copy_pattern,
    tensor_patterns,
)
from acc.calls.results import Output, Template, fill_parts
from acc.calls.slots import Slot
from acc.calls.stand_ins import forward_of
from acc.errors import GuardError, UsageError
from acc.ir import structure
from acc.ir.source import Source
from acc.torch_private import any_autocast

_Parameter = inspect.Parameter


def signature_of(model: Callable[..., Any], defaults: dict[str, Any]) -> inspect.Signature:
    """The signature without annotations, which need not be picklable, and with more defaults."""
    try:
        signature = inspect.signature(forward_of(model))
    except ValueError:  # a builtin, or a scripted module
        signature = inspect.signature(lambda *args, **kwargs: None)
    parameters = [
        parameter.replace(annotation=parameter.empty, default=defaults.get(name, parameter.default))
        for name, parameter in signature.parameters.items()
    ]
    return Signature(parameters, __validate_parameters__=False)


class Signature(inspect.Signature):
    """One in which a required argument may follow an argument that `concrete_args` fixed."""

    def __reduce__(self) -> Any:
        return _unchecked_signature, (list(self.parameters.values()),)


def _unchecked_signature(parameters: list[_Parameter]) -> Signature:
    return Signature(parameters, __validate_parameters__=False)


def name_arguments(
    signature: inspect.Signature, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments that were given, by name. Those of `*args` are `args_0`, `args_1`, ..."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(
            f"the model cannot be called with these arguments: {error}",
            Source.of_caller(),
            f"it takes ({', '.join(map(str, signature.parameters.values()))})",
        ) from None
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = signature.parameters[name].kind
        if kind is _Parameter.VAR_POSITIONAL:
            named |= {f"{name}_{index}": item for index, item in enumerate(value)}
        else:
            named |= value if kind is _Parameter.VAR_KEYWORD else {name: value}
    return named


def first_places(tensors: list[Tensor]) -> tuple[int, ...]:
    """Where each tensor first occurs: (0, 1, 0) for `f(x, y, x)`."""
    first: dict[int, int] = {}
    return tuple(first.setdefault(id(tensor), place) for place, tensor in enumerate(tensors))


@dataclass
class State:
    """A slot that `forward` writes."""

    slot: Slot
    before: Pattern | None  # None if the model does not read it
    after: Template
    accumulates: bool  # `after` is added to the slot, which the model never reads
    written_at: Source


@dataclass
class Convention:
    """The graph's placeholders are the arguments in `inputs`, then the tensors of the state."""

    signature: inspect.Signature
    patterns: dict[str, Pattern]  # of `inputs`, then of the arguments left to their defaults
    inputs: list[str]
    defined_at: Source
    autocast: autocast.Settings
    result: Template = field(default_factory=lambda: Output(0))
    updates: dict[int, dict[Any, Template]] = field(default_factory=dict)  # of given containers
    state: list[State] = field(default_factory=list)
    returns_result: bool = False  # the graph returns the result itself, not its leaves
    dtype_read_at: Source | None = None
    shapes_hint: str | None = None  # what to do about a size that whoever fixed it refuses
    same_tensors: tuple[int, ...] | None = None  # see `first_places`; set if the model uses `is`

    def __post_init__(self) -> None:
        parameters = self.signature.parameters.values()
        self._default_names = [p.name for p in parameters if p.default is not p.empty]
        self._default_values = [p.default for p in parameters if p.default is not p.empty]
        self._places: dict[Any, list[int]] = {}  # by the form of a call

    def copy(self) -> Convention:
        return replace(
            self,
            patterns={name: copy_pattern(pattern) for name, pattern in self.patterns.items()},
            state=[replace(state, before=copy_pattern(state.before)) for state in self.state],
        )

    def tensor_patterns(self) -> list[TensorPattern]:
        """In the order of `Found.tensors`."""
        patterns = [*self.patterns.values(), *(state.before for state in self.state)]
        return [found for pattern in patterns if pattern for found in tensor_patterns(pattern)]

    def enter(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Found]:
        """Check a call. Returns the values of the placeholders, and all that is inside them."""
        form = (len(args), *kwargs) if kwargs else len(args)
        places = self._places.get(form) or self._bind(form, len(args), list(kwargs))
        if (self.autocast or any_autocast()) and autocast.settings() != self.autocast:
            mismatch = MismatchError("settings", self.autocast, autocast.settings())
            raise self._guard_error("autocast", mismatch)
        given = (*args, *kwargs.values(), *self._default_values)
        values = [given[place] for place in places]
        found = self._match(values)
        del values[len(self.inputs) :]
        if self.same_tensors is not None:
            self._match_identities(found.tensors)
        if self.state:
            count = len(found.tensors)
            for state in self.state:
                self._match_state(state, found)
            values += found.tensors[count:]
        return values, found

    def _match(self, values: list[Any]) -> Found:
        found = Found()
        for (name, pattern), value in zip(self.patterns.items(), values, strict=True):
            try:
                pattern.match(value, found)
            except MismatchError as mismatch:
                path = structure.describe_path((name, *mismatch.path))
                raise self._guard_error(f"argument {path}", mismatch) from None
        return found

    def _bind(self, form: Any, count: int, keywords: list[str]) -> list[int]:
        """Where each pattern's value is, among a call's arguments followed by the defaults.

        Binding a signature takes longer than a small model does, so each form is bound once.
        """
        by_keyword = {name: count + index for index, name in enumerate(keywords)}
        named = {name: count + len(keywords) + i for i, name in enumerate(self._default_names)}
        named |= name_arguments(self.signature, range(count), by_keyword)
        traced, now = (
            [name for name in names if name not in self.signature.parameters]
            for names in (self.patterns, named)
        )
        if traced != now:
            raise self._guard_error("the call", MismatchError("extra arguments", traced, now))
        places = self._places[form] = [named[name] for name in self.patterns]
        return places

    def _match_identities(self, tensors: list[Tensor]) -> None:
        if (now := first_places(tensors)) != self.same_tensors:
            raise GuardError(
                "the model compares objects with `is`, and other arguments are the same tensor "
                f"than when it was traced: they were numbered {self.same_tensors}, and now {now}",
                self.defined_at,
                "trace it again with a sample like this call",
            )

    def _guard_error(self, subject: str, mismatch: MismatchError) -> GuardError:
        hint = "call it as it was traced, or trace it again with a sample like this call"
        if mismatch.aspect == "shape" and self.shapes_hint:
            hint = self.shapes_hint
        elif mismatch.aspect == "strides":
            hint = f"the model's result depends on the layout of its inputs, so {hint}"
        return GuardError(
            f"{subject} was traced with {mismatch.aspect} {mismatch.traced}, "
            f"and now has {mismatch.now}",
            self.defined_at,
            hint,
        )

    @staticmethod
    def _match_state(state: State, found: Found) -> None:
        if state.before is None:
            return
        try:
            state.before.match(state.slot.get(), Found(found.tensors))
        except MismatchError as mismatch:
            path = structure.describe_path((state.slot.name, *mismatch.path))
            raise GuardError(
                f"{path}, which the model reads and writes, was traced with {mismatch.aspect} "
                f"{mismatch.traced}, and now has {mismatch.now}",
                state.written_at,
                "keep changing state in a tensor (register_buffer), or reset it before each call",
            ) from None

    def leave(self, outputs: Sequence[Any], found: Found) -> Any:
        """Write back what the model changed, and build its result."""
        given = found.containers
        if self.updates:
            self._update(outputs, given)
        for state in self.state:
            value = state.after.fill(outputs, given)
            (state.slot.add if state.accumulates else state.slot.set)(value)
        return self.result.fill(outputs, given)

    def _update(self, outputs: Sequence[Any], given: list[Any]) -> None:
        for index, parts in self.updates.items():
            structure.assign(given[index], fill_parts(parts, outputs, given))
