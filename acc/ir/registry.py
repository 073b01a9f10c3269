"""The table of acc ops, and of the torch spellings that reach them.

An op is a plain keyword-only function. A spelling names a torch function:

    "relu"          torch.relu, Tensor.relu, F.relu, aten.relu, and `relu_` in each of them
    "F.pad"         one namespace only, for names that mean different things in different ones
    "torch.lstm"    torch.lstm and aten.lstm

A spelling whose arguments are the op's, in order, is listed on the op. Any other has a mapper:
a function with torch's signature that is traced in its place, written in torch or acc ops.
A mapper returns NotImplemented to leave the call in the graph as it is.
"""

from __future__ import annotations

import abc
import contextlib
import enum
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class Trait(enum.Flag):
    """What passes may assume about an op. One with no traits is pure and returns fresh memory."""

    NONE = 0
    POINTWISE = enum.auto()  # broadcasts its operands and maps them element by element
    VIEW = enum.auto()  # the result shares memory with `input`
    MAYBE_VIEW = enum.auto()  # shares memory with `input` or copies it, as strides allow
    WRITES = enum.auto()  # changes `input` in place
    RANDOM = enum.auto()  # draws from the global generator
    RAISES = enum.auto()  # is run for the error that it may raise
    OPAQUE = enum.auto()  # may do any of the above
    READS_VALUES = enum.auto()  # turns a tensor's elements into Python values
    READS_STRIDES = enum.auto()  # the result depends on the layout of `input`
    VARIABLE_LENGTH = enum.auto()  # returns a tuple whose length depends on sizes
    VARIABLE_RANK = enum.auto()  # returns a tensor whose rank depends on sizes
    FOREIGN = enum.auto()  # is a third party's pure op: only running it tells its shapes

    EFFECTS = WRITES | RANDOM | RAISES | OPAQUE


@dataclass(frozen=True)
class Op:
    name: str
    function: Callable[..., Any]  # the target of its nodes
    run: Callable[..., Any]  # the same, unseen by a trace
    parameters: dict[str, Any]  # name -> default, or REQUIRED
    traits: Trait

    def complete(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """`kwargs` in declaration order, with the defaults filled in."""
        full = self.parameters | kwargs
        unknown = [name for name in kwargs if name not in self.parameters]
        missing = [name for name, value in full.items() if value is REQUIRED]
        if unknown or missing:
            problem = f"takes no argument {unknown[0]!r}" if unknown else f"needs {missing[0]!r}"
            raise TypeError(f"acc op {self.name} {problem}")
        return full


REQUIRED = inspect.Parameter.empty
OPS: dict[Callable[..., Any], Op] = {}
SPELLINGS: dict[str, Callable[..., Any]] = {}
MODULE_MAPPERS: dict[str, Callable[..., Any]] = {}


class Recording(Protocol):
    """What takes a call of an acc op in place of running it: a trace, or a pass's builder."""

    def record(self, op: Op, kwargs: dict[str, Any]) -> Any: ...


class Tracing(abc.ABC):
    """What ops and mappers may ask of the trace in progress."""

    @abc.abstractmethod
    def record(self, op: Op, kwargs: dict[str, Any]) -> Any:
        """Run one acc op on real values, and add its node."""

    @abc.abstractmethod
    def name_constant(self, tensor: Tensor, role: str) -> None: ...

    @abc.abstractmethod
    def is_computed(self, value: Any) -> bool:
        """Whether a tensor or a packed object is an input or a result, as opposed to a constant."""

    @abc.abstractmethod
    def paused(self) -> AbstractContextManager[None]:
        """Run torch calls unrecorded and unwatched."""


class _Active(threading.local):
    recording: Recording | None = None


active = _Active()


@contextlib.contextmanager
def activated(recording: Recording | None) -> Iterator[None]:
    previous, active.recording = active.recording, recording
    try:
        yield
    finally:
        active.recording = previous


def tracing() -> Tracing:
    """For a mapper that only a trace calls."""
    return cast(Tracing, active.recording)


def acc_op(*spellings: str, traits: Trait = Trait.NONE) -> Callable[[Function], Function]:
    """Declare an op, with the spellings whose arguments are its own."""

    def declare(run: Function) -> Function:
        @functools.wraps(run)
        def function(**kwargs: Any) -> Any:
            trace, op = active.recording, OPS[function]
            return op.run(**kwargs) if trace is None else trace.record(op, kwargs)

        if run.__module__.startswith("acc.acc_ops"):
            function.__module__ = "acc.acc_ops"  # family modules are not part of an op's name
        parameters = {
            name: parameter.default
            for name, parameter in inspect.signature(run).parameters.items()
            if parameter.kind is not parameter.VAR_KEYWORD
        }
        OPS[function] = Op(run.__name__, function, run, parameters, traits)
        return cast(Function, maps(*spellings)(function))

    return declare


def maps(*spellings: str) -> Callable[[Function], Function]:
    """Declare the mapper that is traced in place of `spellings`."""

    def declare(mapper: Function) -> Function:
        for spelling in spellings:
            assert spelling not in SPELLINGS, f"{spelling} is mapped twice"
            SPELLINGS[spelling] = mapper
        return mapper

    return declare


def maps_module(class_name: str) -> Callable[[Function], Function]:
    """Declare a mapper `(module, *args, **kwargs)` to trace in place of one class's `forward`."""

    def declare(mapper: Function) -> Function:
        MODULE_MAPPERS[class_name] = mapper
        return mapper

    return declare


def named(name: str, function: Function) -> Function:
    """Give a function made by a factory the name of the op that it is."""
    function.__name__ = function.__qualname__ = name
    return function


@functools.cache
def op_named(name: str) -> Op:
    """The built-in op of that name."""
    return next(op for op in OPS.values() if op.name == name)
