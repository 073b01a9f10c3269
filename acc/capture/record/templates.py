"""Describing a value that the model holds as a template of the graph's nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Set, ValuesView
from typing import Any, Protocol

from torch import Tensor, fx

from acc.calls.results import Build, Literal, Output, Template
from acc.capture.record import tracked
from acc.ir import inert, structure


class Nodes(Protocol):
    """What a template needs of the tape."""

    def argument(self, value: Any, *, used: bool = True) -> Any: ...

    def is_computed(self, tensor: Tensor) -> bool: ...

    def refuse(self, what: str, hint: str) -> Exception: ...


def template_of(
    value: Any,
    tape: Nodes,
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
    return Build(inert.class_of(value), templates)


def _hides_results(value: Any, tape: Nodes) -> bool:
    if isinstance(value, Iterator):
        return True
    held = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
    if isinstance(value, functools.partial):
        held += [value.args, value.keywords]
    elif isinstance(value, Set | ValuesView):
        held += value
    return any(tape.is_computed(tensor) for tensor in structure.tensors_in(held))
