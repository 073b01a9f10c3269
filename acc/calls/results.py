"""How to put a call's result back together from the graph's flat outputs."""

from __future__ import annotations

import abc
import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from acc.ir import structure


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
