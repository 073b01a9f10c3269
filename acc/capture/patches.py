"""Process-wide changes that last for one trace. Other threads pass straight through them."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

from acc import torch_private
from acc.capture import extensions, tracked
from acc.capture.opaque import Call, record_opaque
from acc.capture.reach import names_in
from acc.registry import active

LOCK = threading.RLock()  # one trace at a time


@contextlib.contextmanager
def installed(model: Any, functions: Collection[FunctionType]) -> Iterator[None]:
    """`functions` are those of the user's own that the model may run."""
    with contextlib.ExitStack() as stack:

        def replace(owner: Any, name: str, value: Any) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        def intercept(owner: Any, name: str, handler: Callable[..., Any]) -> None:
            replace(owner, name, _intercepted(getattr(owner, name), handler))

        for owner, name in torch_private.COMPILING_FLAGS:
            replace(owner, name, True)
        intercept(nn.Module, "__call__", _call_module)
        intercept(nn.Module, "__setattr__", _set_attribute)
        intercept(torch.jit.ScriptFunction, "__call__", _call_script)
        for owner in (torch, torch.random):
            for name in ("manual_seed", "get_rng_state", "set_rng_state"):
                intercept(owner, name, _call_as_written)
        intercept(*torch_private.VMAP_SETUP, _call_unrecorded)
        for owner, name in torch_private.VMAP_PRIMITIVES:
            intercept(owner, name, _call_as_written)
        for scope, name in _mapped_globals(functions):
            stack.callback(scope.__setitem__, name, scope[name])
            scope[name] = _intercepted(scope[name], _call_mapped_function)
        for scope in _scopes(model, functions):
            if "len" not in scope:
                stack.callback(scope.pop, "len")
                scope["len"] = _tracked_len
        yield


def _scopes(model: Any, functions: Iterable[FunctionType]) -> list[dict[str, Any]]:
    """The globals of the code that the model is written in."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    names = {base.__module__ for cls in set(map(type, modules)) for base in cls.__mro__[:-1]}
    theirs = [
        name for name in names if name in sys.modules and not name.startswith(("torch.", "acc."))
    ]
    return [*(vars(sys.modules[name]) for name in theirs), *(f.__globals__ for f in functions)]


def _tracked_len(value: Any) -> Any:
    """The builtin must return a plain int, which would pin the size in `x.view(len(x), -1)`."""
    if isinstance(value, torch.Tensor) and active.recording is not None and value.dim():
        return value.shape[0]
    return len(value)


def _intercepted(original: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if active.recording is None:
            return original(*args, **kwargs)
        return handler(active.recording, original, args, kwargs)

    return call


def _mapped_globals(functions: Iterable[FunctionType]) -> list[tuple[dict[str, Any], str]]:
    found = {
        (id(function.__globals__), name): (function.__globals__, name)
        for function in (functions if extensions.MAPPINGS else ())
        for name in names_in(function.__code__)
        if isinstance(value := function.__globals__.get(name), FunctionType)
        and ("call_function", value) in extensions.MAPPINGS
    }
    return list(found.values())


def _call_module(recorder: Any, original: Any, args: Any, kwargs: Any) -> Any:
    return recorder.call_module(args[0], functools.partial(original, args[0]), args[1:], kwargs)


def _set_attribute(recorder: Any, original: Any, args: Any, kwargs: Any) -> None:
    recorder.written_at[args[1]] = recorder.tape.source()
    original(*args, **kwargs)


def _call_script(recorder: Any, original: Any, args: Any, kwargs: Any) -> Any:
    function, *rest = args
    target = Call(function, function.name)
    return record_opaque(recorder, "call_function", target, function, tuple(rest), kwargs)


def _call_unrecorded(recorder: Any, original: Any, args: Any, kwargs: Any) -> Any:
    with recorder.paused():
        return original(*args, **kwargs)


def _call_as_written(recorder: Any, original: Any, args: Any, kwargs: Any) -> Any:
    target = Call(original, original.__name__.strip("_"))
    result = record_opaque(recorder, "call_function", target, original, args, kwargs)
    return result.pin() if isinstance(result, tracked.Number) else result


def _call_mapped_function(recorder: Any, original: Any, args: Any, kwargs: Any) -> Any:
    if not recorder.options.normalize or ("call_function", original) in recorder.options.blocked:
        result = NotImplemented
    else:
        result = extensions.MAPPINGS["call_function", original].apply(args, kwargs)
    if result is NotImplemented:
        return record_opaque(recorder, "call_function", original, original, args, kwargs)
    return result
