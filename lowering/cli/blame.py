"""Naming the user's line for a failure, and never ours or click's."""

from __future__ import annotations

import functools
import importlib
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FunctionType
from typing import TypeVar

from acc.errors import AccError, UsageError
from acc.ir.source import OUR_PACKAGES, Source

Value = TypeVar("Value")

_FRAME = re.compile(r'^  File "(.+)", line (\d+) in (.+)$', re.M)  # as faulthandler prints it
_LAST_WORDS = 1500  # characters of a dead process's output


def explained(error: Exception) -> str:
    """One message, with the user's own line if there is one."""
    if isinstance(error, AccError):
        is_the_users = not isinstance(error.at, Source) or _is_the_users(error.at.file)
        return str(AccError(error.what, error.at if is_the_users else None, error.hint))
    frames = reversed(traceback.extract_tb(error.__traceback__))
    at = _innermost(Source(frame.filename, frame.lineno or 0, frame.name) for frame in frames)
    hint = f"check that the model takes {getattr(error, 'acc_inputs', 'these inputs')}"
    return str(AccError(f"{type(error).__name__}: {error}", at, f"{hint}; --traceback shows more"))


def last_words(what: str, output: str) -> str:
    """Of a process that died: where the user's code was, and the end of what it printed."""
    printed, _, stacks = output.partition("Fatal Python error")
    stack = stacks.rpartition("Current thread")[2] if "Current thread" in stacks else stacks
    at = _innermost(Source(file, int(line), name) for file, line, name in _FRAME.findall(stack))
    return f"{AccError(what, at)}\n{printed[-_LAST_WORDS:]}".strip()


def on_behalf_of(line: Source, function: Callable[[], Value]) -> Value:
    """Call `function` from a frame that stands at `line`.

    An op's line is that of the innermost frame that is not torch's or ours. A model made of
    torch's layers alone has none, and here it gets the line that defines it.
    """
    code = (lambda function: function()).__code__
    code = code.replace(co_filename=line.file, co_firstlineno=line.line, co_name=line.function)
    try:
        result: Value = FunctionType(code, {"__name__": "__model__"})(function)
    except UsageError as error:
        error.at = None if error.at == line else error.at  # it is an option that is at fault
        raise
    return result


def _innermost(sources: Iterable[Source]) -> Source | None:
    return next((source for source in sources if _is_the_users(source.file)), None)


def _is_the_users(file: str) -> bool:
    path = Path(file)
    is_pythons = path.is_relative_to(sysconfig.get_path("stdlib"))
    is_pythons &= "site-packages" not in path.parts
    return not (file.startswith("<") or is_pythons or any(map(path.is_relative_to, _ours())))


@functools.cache
def _ours() -> list[Path]:
    names = (*OUR_PACKAGES, "torch", "click")
    return [Path(str(importlib.import_module(name).__file__)).parent for name in names]
