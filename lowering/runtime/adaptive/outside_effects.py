"""Stopping a trace just before the user's code does something that a graph cannot repeat.

A trace puts back the model's state, but not what was printed, sent or timed. Such a module must run
its own Python on each call, and the effect must not happen an extra time in finding that out.
"""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from acc.capture.python import reach
from acc.errors import TraceError
from acc.ir.source import Source

# The standard modules that only compute. The tracer has its own rule for `random`.
_HARMLESS = frozenset(
    "abc array bisect builtins cmath collections collections_abc contextlib contextvars copy "
    "copyreg dataclasses decimal enum fractions frozen_importlib functools heapq importlib inspect "
    "itertools json logging math numbers operator random re statistics string struct textwrap "
    "types typing weakref weakrefset".split()
)
_HARMLESS_CLASSES = frozenset({"lock", "RLock"})
_AMBIENT = frozenset(
    {print, open, input, torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.is_inference}
)
_LOGS = logging.Logger.handle.__code__
_USERS_FILES: dict[str, bool] = {}


class _Stop(BaseException):
    """No handler of the model's may catch it."""


def _is_users(code: CodeType) -> bool:
    """By file, since this is asked for every call that the tracer makes."""
    if (known := _USERS_FILES.get(code.co_filename)) is None:
        known = _USERS_FILES[code.co_filename] = reach.is_users(code)
    return known


@contextlib.contextmanager
def forbidden() -> Iterator[None]:
    previous: Any = sys.getprofile()
    sys.setprofile(_on_event)
    try:
        yield
    except _Stop as stop:
        name, at = stop.args
        hint = "move that call out of forward, and the module is captured whole"
        raise TraceError(f"it calls {name}, which a graph cannot do", at, hint) from None
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if previous is not None and not callable(previous):  # cProfile
            previous.enable()


@contextlib.contextmanager
def overlooked() -> Iterator[None]:
    """Watching each of the tracer's own calls would double its time."""
    if is_watching := sys.getprofile() is _on_event:
        sys.setprofile(None)
    try:
        yield
    finally:
        if is_watching:
            sys.setprofile(_on_event)


def _on_event(frame: FrameType, event: str, function: Any) -> None:
    if event == "c_call":
        if _is_users(frame.f_code) and (function in _AMBIENT or _is_effect(_home_of(function))):
            raise _Stop(function.__qualname__, Source.of_frame(frame))
    elif event == "call" and (caller := frame.f_back) is not None:
        if frame.f_code is _LOGS:
            while caller.f_back and caller.f_globals.get("__name__") == "logging":
                caller = caller.f_back
            if _is_users(caller.f_code):
                raise _Stop("a logger", Source.of_frame(caller))
        elif _is_users(caller.f_code) and not _is_users(frame.f_code):
            if _is_effect(module := frame.f_globals.get("__name__")):
                raise _Stop(f"{module}.{frame.f_code.co_name}", Source.of_frame(caller))


def _home_of(function: Any) -> str | None:
    owner = function.__self__
    if owner is None or type(owner) is ModuleType:
        return str(function.__module__)
    cls = owner if issubclass(type(owner), type) else type(owner)
    return None if cls.__name__ in _HARMLESS_CLASSES else cls.__module__


def _is_effect(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package != "__main__"
    return is_standard and package.lstrip("_") not in _HARMLESS
