"""Which functions a model can run, judging by the names in its code."""

from __future__ import annotations

import dis
import functools
import itertools
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

import acc
from acc.calls.slots import contents_of
from acc.ir import inert, structure
from acc.ir.source import OUR_PACKAGES, Source

_IS = dis.opmap["IS_OP"]
_MAX_WRAPPERS = 20
_WRAP_NOTHING = (type, nn.Module, *structure.SCALARS)
_ROOT = os.path.dirname(os.path.dirname(acc.__file__))
_INSTALLED = tuple(
    os.path.join(path, "")
    for path in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        *(os.path.join(_ROOT, package) for package in OUR_PACKAGES),
    )
)


def is_users(code: CodeType) -> bool:
    """False for installed libraries, whose globals are their own business."""
    return not code.co_filename.startswith((*_INSTALLED, "<frozen", "<eval_with_key"))


def last_users_line(error: Exception) -> Source | None:
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    theirs = (Source(c.co_filename, n, c.co_name) for c, n in reversed(frames) if is_users(c))
    return next(theirs, None)


def is_users_module(value: Any) -> bool:
    if not inert.is_a(value, ModuleType):
        return False
    package = (inert.stored(value, "__name__") or "").partition(".")[0]
    built_in = package != "__main__" and (package in sys.stdlib_module_names or package == "torch")
    return not built_in and not (inert.stored(value, "__file__") or "").startswith(_INSTALLED)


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
    if type(value) is FunctionType:
        yield value
        if (wrapped := vars(value).get("__wrapped__")) is not None and depth < _MAX_WRAPPERS:
            yield from functions_behind(wrapped, depth + 1)
    elif depth < _MAX_WRAPPERS and not inert.is_a(value, _WRAP_NOTHING):
        for name in ("__func__", "__wrapped__", "fget", "func"):
            if callable(inner := inert.stored(value, name)):
                yield from functions_behind(inner, depth + 1)
                break


def methods_run_by(
    cls: type, entries: Iterable[str] = ("forward", "__call__")
) -> list[FunctionType]:
    """`forward` and the methods that it may call, in `cls` and its bases."""
    own = (base for base in inert.of_class(cls, "__mro__") if base not in (nn.Module, object))
    bases = [inert.of_class(base, "__dict__") for base in own]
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
    return [value for value in held if type(value) is FunctionType]


@functools.lru_cache(maxsize=4096)
def compares_identity(code: CodeType) -> bool:
    """Whether it has `a is b`, where `b` is a variable: not None, an enum member or a class."""
    if not any(_IS in inner.co_code[::2] for inner in code_within(code)):
        return False
    return any(
        step.opcode == _IS and _loads_variable(before)
        for inner in code_within(code)
        for before, step in itertools.pairwise(dis.get_instructions(inner))
    )


def _loads_variable(step: dis.Instruction) -> bool:
    return step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "BINARY_SUBSCR"))


def only_appends_to(name: str, functions: Iterable[FunctionType]) -> bool:
    """Whether the functions use `name`, and do nothing with it but `name.append(...)`."""
    return {following[0].argval for _, following in _uses(name, functions)} == {"append"}


def only_counts_with(name: str, functions: Iterable[FunctionType]) -> bool:
    """Whether the functions do nothing with `name` but add a constant to it, with `+=`."""
    uses = list(_uses(name, functions))
    loads = [following for step, following in uses if not step.opname.startswith("STORE")]
    return 0 < len(loads) == len(uses) - len(loads) and all(
        amount.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        and any(step.argrepr == "+=" or step.opname == "INPLACE_ADD" for step in operation)
        for amount, *operation in loads
    )


def _uses(
    name: str, functions: Iterable[FunctionType]
) -> Iterator[tuple[dis.Instruction, list[dis.Instruction]]]:
    """Each instruction that mentions `name`, with the next two."""
    for code in (inner for function in functions for inner in code_within(function.__code__)):
        if name in (*code.co_names, *code.co_freevars, *code.co_consts):
            steps = list(dis.get_instructions(code))
            for index, step in enumerate(steps):
                if step.argval == name and step.opname not in ("LOAD_CLOSURE", "MAKE_CELL"):
                    yield step, steps[index + 1 : index + 3]
