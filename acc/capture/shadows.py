"""Stand-ins for builtins, which a trace puts among the globals of the model's code."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from acc.capture.record.interface import current
from acc.ir import inert


def _len(value: Any) -> Any:
    """The builtin must return a plain int, which would pin the size in `x.view(len(x), -1)`."""
    if isinstance(value, Tensor) and current() is not None and value.dim():
        return value.shape[0]
    return len(value)


def _next(iterator: Any, *default: Any) -> Any:
    recorder = current()
    if recorder is not None and id(iterator) in recorder.snapshot.objects:
        raise recorder.tape.refuse(
            "the model advances an iterator that outlives the call, so one item would be frozen "
            "into the graph",
            "keep the position in a buffer, or put the module in leaf_module_list",
        )
    return next(iterator, *default)


class _LikeType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _Type:  # a metaclass that was defined during a trace
            return super().__call__(*args, **kwargs)
        return inert.class_of(*args) if len(args) == 1 else type(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, type) if cls is _Type else super().__instancecheck__(instance)

    def __getitem__(cls, parameter: Any) -> Any:
        return type[parameter]


class _Type(type, metaclass=_LikeType):
    """Makes `type(n) is int` hold for a tracked number."""


SHADOWS = {"len": _len, "next": _next, "type": _Type}
