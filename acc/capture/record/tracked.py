"""The numbers and sizes that a model sees while it is traced.

Each is its real value plus the node that computes it. Arithmetic adds nodes. When Python needs
the value itself (`if`, `range`, a list index), a guard pins it. Numbers subclass `torch.SymInt`
and its siblings, since torch accepts those as sizes and Python cannot read one unnoticed, as it
can a subclass of `int`. Once its trace has ended, a tracked value acts as the plain one.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch

from acc.acc_ops.scalars import SCALAR_FUNCTIONS
from acc.capture.python import syntax
from acc.capture.record.origins import Origin
from acc.ir.inert import Disguised
from acc.ir.source import user_frame
from acc.torch_private import register_as_dict


class Tracker(Protocol):
    """What a tracked value needs of the tape that made it."""

    @property
    def is_current(self) -> bool: ...

    def compare_with_kept(self, name: str, kept: Any, now: Any, value: bool) -> Any: ...

    def tracks(self, origin: Origin) -> bool: ...

    def guard(self, origin: Origin, expected: Any) -> None: ...

    def scalar(self, name: str, operands: tuple[Any, ...], value: Any) -> Any: ...

    def element(self, whole: Origin, key: Any, value: Any) -> Origin: ...

    def bind(self, value: Any, origin: Origin) -> Any: ...


class Number(Disguised):
    def __init__(self, value: Any, origin: Origin, tape: Tracker) -> None:
        self.value, self.origin, self.tape = value, origin, tape

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # so that isinstance(n, int) holds

    @property
    def live(self) -> bool:
        """Whether the trace that made it is the one that this thread is recording."""
        return self.tape.tracks(self.origin)

    def pin(self) -> Any:
        if self.live:
            self.tape.guard(self.origin, self.value)
        return self.value

    @property
    def node(self) -> _Constant:
        """What torch's C++ reads, when it meets the number outside any recorded call."""
        return _Constant(self.pin())

    def _text(self) -> Any:
        return self.value if syntax.is_saying_something(user_frame()) else self.pin()

    def __repr__(self) -> str:
        return repr(self._text())

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        return format(self._text(), spec)

    def __bool__(self) -> bool:
        return bool(self.pin() if isinstance(self.value, bool) else self != 0)

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __int__(self) -> int:
        return int(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __hash__(self) -> int:
        return hash(self.pin())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.pin(), dtype)

    def __deepcopy__(self, memo: Any) -> Number:
        return self

    def __reduce__(self) -> Any:
        return type(self.value), (self.pin(),)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __pos__(self) -> Number:
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.value, name):
            raise AttributeError(f"{type(self.value).__name__!r} object has no attribute {name!r}")
        return getattr(self.pin(), name)


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    function = SCALAR_FUNCTIONS[name]

    def method(self: Number, *others: Any) -> Any:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        if all(other.__class__ in (bool, int, float) for other in others):
            return compute(name, *operands)
        if name in ("eq", "ne") and isinstance(others[0], str | type(None)):
            return NotImplemented
        return function(*(x.pin() if x is self else x for x in operands))

    return method


for _name in "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor".split():
    setattr(Number, f"__{_name.rstrip('_')}__", _operator(_name))
    setattr(Number, f"__r{_name.rstrip('_')}__", _operator(_name, reflected=True))
for _name in "eq ne lt le gt ge neg abs invert ceil floor trunc round".split():
    setattr(Number, f"__{_name}__", _operator(_name))


class Int(Number, torch.SymInt):  # type: ignore[misc]
    def bit_length(self) -> Any:
        return self.pin().bit_length()


class Float(Number, torch.SymFloat):  # type: ignore[misc]
    def is_integer(self) -> Any:
        return self.pin().is_integer()


class Bool(Number):
    """The condition of a check, which becomes a node instead of a guard."""


class _Constant:
    """The little of torch's SymNode interface that C++ needs to read a known number."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def is_int(self) -> bool:
        return isinstance(self.value, int)

    def is_float(self) -> bool:
        return isinstance(self.value, float)

    def is_nested_int(self) -> bool:
        return False

    def maybe_as_int(self, *where: Any) -> Any:
        return self.value

    int_ = guard_int = constant_int = guard_float = maybe_as_int


def compute(name: str, *operands: Any) -> Any:
    """One of `SCALAR_FUNCTIONS`, recorded if any operand is being tracked."""
    value = SCALAR_FUNCTIONS[name](*plain(operands))
    if name in ("eq", "ne") and (sides := _kept_and_current(*operands)):
        kept, now = sides
        return now[0].tape.compare_with_kept(name, kept, now, value)
    tape = next((number.tape for number in _numbers(operands) if number.live), None)
    return value if tape is None else tape.scalar(name, operands, value)


def _kept_and_current(a: Any, b: Any) -> list[list[Number]] | None:
    """The two sides of a comparison, if one is all of an earlier trace and one of this."""
    sides = [list(side) if type(side) is tuple else [side] for side in (a, b)]
    if not sides[0] or not all(isinstance(x, Number) for side in sides for x in side):
        return None
    sides.sort(key=lambda side: side[0].tape.is_current)
    kept, now = ([number.tape.is_current for number in side] for side in sides)
    return sides if len(kept) == len(now) and all(now) and not any(kept) else None


def _numbers(value: Any) -> Iterator[Number]:
    if isinstance(value, Number):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _numbers(item)


class Size(Disguised, tuple[Any, ...]):
    """A `torch.Size` of tracked numbers."""

    origin: Origin | None = None  # set on a whole size, which a tracked number can index
    tape: Tracker

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, Number) and self.origin and index.live and index.tape is self.tape:
            value = plain(self)[index.value]
            return self.tape.bind(value, self.tape.element(self.origin, index, value))
        item = super().__getitem__(index)
        return Size(item) if isinstance(index, slice) else item

    def __add__(self, other: Any) -> Any:
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, tuple) or len(other) != len(self):
            return False
        return compute("eq", tuple(self), tuple(other))

    def __ne__(self, other: object) -> Any:
        if not isinstance(other, tuple) or len(other) != len(self):
            return True
        return compute("ne", tuple(self), tuple(other))

    __hash__ = tuple.__hash__

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"

    def __deepcopy__(self, memo: Any) -> Size:
        return self

    def __reduce__(self) -> Any:
        return torch.Size, (tuple(map(int, self)),)

    def numel(self) -> Any:
        return functools.reduce(operator.mul, self) if self else 1


class Parts(Disguised, tuple[Any, ...]):
    """A tuple whose length depends on sizes. Looking at it guards that length."""

    on_read: Callable[[], Any]
    on_pick: Callable[[Any], Any]  # of a part that is counted from the front

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return tuple

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        if type(index) is int and index >= 0:
            self.on_pick(part)
        else:
            self.on_read()
        return part

    def __len__(self) -> int:
        self.on_read()
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        self.on_read()
        return super().__iter__()


class WatchedDict(Disguised, dict[Any, Any]):
    """A dict argument. Only if the model goes through it in order must later calls keep that."""

    order_was_read = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return dict

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (list(self.items()),)


def _noting_order(name: str) -> Callable[..., Any]:
    def method(self: WatchedDict) -> Any:
        self.order_was_read = True
        return getattr(dict, name)(self)

    return method


for _name in ("__iter__", "__reversed__", "keys", "values", "items", "popitem", "copy"):
    setattr(WatchedDict, _name, _noting_order(_name))
register_as_dict(WatchedDict)


def plain(value: Any) -> Any:
    """A call's argument with the real values in place of the tracked ones."""
    cls = type(value)
    if cls is tuple or cls is Parts:
        return tuple([plain(item) for item in value])
    if cls is list:
        return [plain(item) for item in value]
    if cls is dict or cls is WatchedDict:
        return {key: plain(item) for key, item in value.items()}
    if cls is slice:
        return slice(plain(value.start), plain(value.stop), plain(value.step))
    if cls is Size or cls is torch.Size:
        return torch.Size([plain(item) for item in value])
    if issubclass(cls, Number):
        return value.value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(cls, map(plain, value))
    if isinstance(value, list | dict) and cls.__module__ == "torch.fx.immutable_collections":
        return plain(list(value) if isinstance(value, list) else dict(value))
    return value
