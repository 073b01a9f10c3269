"""How to put a call's result back together from the graph's flat outputs."""

from __future__ import annotations

import abc
import copy
import functools
from collections.abc import Callable, Iterator, Sequence, Set, ValuesView
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, fx

from acc import structure
from acc.capture import tracked

if TYPE_CHECKING:
    from acc.capture.tape import Tape


class Template(abc.ABC):
    @abc.abstractmethod
    def fill(self, outputs: Sequence[Any], given: Sequence[Any] = ()) -> Any:
        """`given` are the containers among the call's own arguments."""

    def is_plain(self) -> bool:
        """Whether an fx output node can spell it."""
        return False


@dataclass(frozen=True)
class Output(Template):
    index: int

    def fill(self, outputs: Sequence[Any], given: Sequence[Any] = ()) -> Any:
        return outputs[self.index]

    def is_plain(self) -> bool:
        return True


@dataclass(frozen=True)
class Given(Template):
    index: int

    def fill(self, outputs: Sequence[Any], given: Sequence[Any] = ()) -> Any:
        return given[self.index]


@dataclass(frozen=True)
class Literal(Template):
    value: Any

    def fill(self, outputs: Sequence[Any], given: Sequence[Any] = ()) -> Any:
        return copy.copy(self.value) if isinstance(self.value, np.ndarray | set) else self.value

    def is_plain(self) -> bool:
        return type(self.value) in structure.SCALARS


@dataclass(frozen=True)
class Build(Template):
    cls: type
    parts: dict[Any, Template]

    def fill(self, outputs: Sequence[Any], given: Sequence[Any] = ()) -> Any:
        return structure.rebuild(self.cls, fill_parts(self.parts, outputs, given))

    def is_plain(self) -> bool:
        simple_keys = all(type(key) in (int, str) for key in self.parts)
        plain_parts = all(part.is_plain() for part in self.parts.values())
        return self.cls in (tuple, list, dict) and simple_keys and plain_parts


def build_object(template: Template, parts: Sequence[Any]) -> Any:
    """The target of a node that makes an argument for an opaque call."""
    return template.fill(parts)


def fill_parts(
    parts: dict[Any, Template], outputs: Sequence[Any], given: Sequence[Any]
) -> dict[Any, Any]:
    return {key: part.fill(outputs, given) for key, part in parts.items()}


def template_of(
    value: Any,
    tape: Tape,
    outputs: list[fx.Node],
    existing: Callable[[Any], Template | None] = lambda value: None,
    path: structure.Path = ("the result",),
) -> Template:
    """Describe `value`, and append the nodes of its tensors and numbers to `outputs`.

    `existing` gives the templates of the containers that were there before the call.
    """
    structure.check_depth(path)
    if (known := existing(value)) is not None:
        return known
    if isinstance(value, Tensor | tracked.Number):
        argument = tape.argument(value, used=False)
        if not isinstance(argument, fx.Node):
            return Literal(argument)
        outputs.append(argument)
        return Output(len(outputs) - 1)
    if (parts := structure.children(value)) is None:
        if _hides_results(value, tape):
            raise tape.refuse(
                f"{structure.describe_path(path)} is a {type(value).__name__}, which may hold "
                "tensors where the tracer cannot reach them",
                "return tensors, or lists, dicts and dataclasses of them",
            )
        return Literal(value)
    templates = {  # hashing a key has guarded any tracked number in it
        tracked.plain(key): template_of(part, tape, outputs, existing, (*path, key))
        for key, part in parts.items()
    }
    return Build(value.__class__, templates)


def _hides_results(value: Any, tape: Tape) -> bool:
    if isinstance(value, Iterator):
        return True
    held = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
    if isinstance(value, functools.partial):
        held += [value.args, value.keywords]
    elif isinstance(value, Set | ValuesView):
        held += value
    return any(tape.is_computed(tensor) for tensor in structure.tensors_in(held))
