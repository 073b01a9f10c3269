"""Which functions a model can run, judging by the names in its code."""

from __future__ import annotations

import dis
import functools
import itertools
import os
import site
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

_INSTALLED = tuple(
    os.path.join(path, "")
    for path in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(os.path.dirname(__file__)),
    )
)


def is_users(function: FunctionType) -> bool:
    """False for installed libraries, whose globals are their own business."""
    return not function.__code__.co_filename.startswith((*_INSTALLED, "<frozen", "<eval_with_key"))


def code_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_within(constant)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for inner in code_within(code) for name in inner.co_names)


def functions_behind(value: Any, depth: int = 0) -> Iterator[FunctionType]:
    """The plain functions in a method, a property, a partial or a stack of decorators."""
    if isinstance(value, FunctionType):
        yield value
    if depth < 20 and not isinstance(value, type | nn.Module):
        for name in ("__func__", "__wrapped__", "fget", "func"):
            if callable(inner := getattr(value, name, None)):
                yield from functions_behind(inner, depth + 1)
                break


def methods_run_by(
    cls: type, entries: Iterable[str] = ("forward", "__call__")
) -> list[FunctionType]:
    """`forward` and the methods that it may call, in `cls` and its bases."""
    bases = [vars(base) for base in cls.__mro__ if base not in (nn.Module, object)]
    found: dict[FunctionType, None] = {}
    pending = list(entries)
    seen = set(pending)
    while pending:
        name = pending.pop()
        for function in (f for base in bases if name in base for f in functions_behind(base[name])):
            found[function] = None
            # A decorator without functools.wraps keeps the method in its closure.
            for held in _closed_over(function):
                if held.__name__ == name:
                    found[held] = None
            for reached in (function, *_closed_over(function)):
                pending += names_in(reached.__code__) - seen
                seen |= names_in(reached.__code__)
    return list(found)


def _closed_over(function: FunctionType) -> list[FunctionType]:
    held = (contents_of(cell) for cell in function.__closure__ or ())
    return [value for value in held if isinstance(value, FunctionType)]


def contents_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def only_appends_to(name: str, functions: Iterable[FunctionType]) -> bool:
    """Whether the functions use `name`, and do nothing with it but `name.append(...)`."""
    followers = []
    for code in (inner for function in functions for inner in code_within(function.__code__)):
        if name in code.co_names or name in code.co_freevars:
            steps = list(dis.get_instructions(code))
            for step, following in itertools.pairwise(steps):
                if step.argval == name and step.opname not in ("LOAD_CLOSURE", "MAKE_CELL"):
                    followers.append(following.argval)
    return set(followers) == {"append"}
