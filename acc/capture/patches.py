"""Process-wide changes that last for one trace. Other threads pass straight through them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from types import FrameType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint
from torch import nn

from acc import torch_private
from acc.calls.control_flow import CONTROL_FLOW
from acc.calls.stand_ins import module_behind
from acc.capture.python.reach import is_users, names_in
from acc.capture.record import extensions, tracked
from acc.capture.record.interface import Recorder, current
from acc.capture.record.opaque import Call, record_opaque
from acc.capture.shadows import SHADOWS
from acc.ir import inert
from acc.ir.registry import MODULE_MAPPERS, active
from acc.ir.source import user_frame

LOCK = threading.RLock()  # one trace at a time
_INSTALLED: list[contextlib.ExitStack] = []  # more than one, if a model itself starts a trace


def _leave_the_trace_to_the_parent() -> None:
    global LOCK
    LOCK = threading.RLock()
    if _INSTALLED:
        active.recording = None
    while _INSTALLED:
        _INSTALLED[-1].close()


os.register_at_fork(after_in_child=_leave_the_trace_to_the_parent)


@contextlib.contextmanager
def installed(model: Any, functions: Collection[FunctionType]) -> Iterator[contextlib.ExitStack]:
    """`functions` are those of the user's own that the model may run.

    Yields the stack of what is undone at the end, or at once in a forked child.
    """
    with contextlib.ExitStack() as stack:
        _INSTALLED.append(stack)
        stack.callback(_INSTALLED.pop)
        _Patches(model, functions, stack.enter_context(contextlib.ExitStack())).install()
        yield stack


class _Patches:
    def __init__(
        self, model: Any, functions: Collection[FunctionType], undo: contextlib.ExitStack
    ) -> None:
        self._scopes, self._functions, self._undo = _scopes(model, functions), functions, undo
        self._thread = threading.get_ident()

    def install(self) -> None:
        undo, intercept = self._undo, self._intercept
        undo.enter_context(torch_private.compilation_off())
        self._replace(importlib._bootstrap, "_find_and_load", self._import)
        self._replace(torch, "compile", _compile_nothing)
        for name in ("is_compiling", "is_exporting"):
            intercept(torch.compiler, name, _is_compiling)
        intercept(type(torch.ops.higher_order.cond), "__call__", _call_cond)
        for kind in CONTROL_FLOW:
            intercept(kind, "__call__", _call_control_flow)
        intercept(np.random, "default_rng", _new_generator)
        intercept(nn.Module, "__call__", _call_module)
        intercept(nn.Module, "__setattr__", _set_attribute)
        for cls, mapper in _mapped_classes():
            intercept(cls, "forward", functools.partial(_call_mapped_forward, mapper))
        for scripted in (torch.jit.ScriptFunction, torch_private.ScriptMethod):
            intercept(scripted, "__call__", _call_script)
        for space in (torch, torch.random):
            for name in ("manual_seed", "get_rng_state", "set_rng_state"):
                intercept(space, name, _call_on_generator)
        for space in (torch.cuda, torch.cuda.random):
            for name in ("manual_seed", "manual_seed_all", "get_rng_state", "set_rng_state"):
                intercept(space, name, _call_on_generator)
        intercept(*torch_private.VMAP_SETUP, _call_unrecorded)
        for owner, name in torch_private.VMAP_PRIMITIVES:
            intercept(owner, name, _call_as_written)
        for scope, name in _mapped_globals(self._functions):
            undo.callback(scope.__setitem__, name, scope[name])
            scope[name] = _intercepted(scope[name], _call_mapped_function)
        for scope in self._scopes:
            for name in SHADOWS.keys() - scope.keys():
                undo.callback(scope.pop, name)
                scope[name] = SHADOWS[name]

    def _intercept(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        """`handler` takes the calls that are being recorded."""
        original = getattr(owner, name)
        self._undo.callback(setattr, owner, name, original)
        setattr(owner, name, _intercepted(original, handler))

    def _replace(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        """`handler` takes all the calls on this thread, also those inside a leaf module."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            is_ours = threading.get_ident() == self._thread and getattr(owner, name) is call
            return handler(original, args, kwargs) if is_ours else original(*args, **kwargs)

        self._undo.callback(setattr, owner, name, original)
        setattr(owner, name, call)

    def _import(self, original: Any, args: Any, kwargs: Any) -> Any:
        """A module would keep for ever the patches that it found, as Dynamo's tables do."""
        self._undo.close()
        try:
            if (recorder := current()) is None:
                return original(*args, **kwargs)
            with recorder.paused(), recorder.generators.excused():
                return original(*args, **kwargs)
        finally:
            self.install()


def rebound(model: Callable[..., Any]) -> Callable[..., Any]:
    """A `forward` that was bound before the patches would go past its class's mapper."""
    for cls, _ in _mapped_classes():
        patched = vars(cls)["forward"]
        if type(model) is MethodType and model.__func__ is patched.__wrapped__:
            return MethodType(patched, model.__self__)
    return model


def _scopes(model: Any, functions: Iterable[FunctionType]) -> list[dict[str, Any]]:
    """The globals of the code that the model is written in."""
    modules = () if (root := module_behind(model)) is None else root.modules()
    names = {base.__module__ for cls in set(map(type, modules)) for base in cls.__mro__[:-1]}
    theirs = [
        name for name in names if name in sys.modules and not name.startswith(("torch.", "acc."))
    ]
    return [*(vars(sys.modules[name]) for name in theirs), *(f.__globals__ for f in functions)]


def _intercepted(original: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (recorder := current()) is None:
            return original(*args, **kwargs)
        return handler(recorder, original, args, kwargs)

    return call


def _mapped_classes() -> Iterator[tuple[type, Callable[..., Any]]]:
    for name, mapper in MODULE_MAPPERS.items():
        module, _, cls = name.rpartition(".")
        if module in sys.modules:
            yield getattr(sys.modules[module], cls), mapper


def _mapped_globals(functions: Iterable[FunctionType]) -> list[tuple[dict[str, Any], str]]:
    found = {
        (id(function.__globals__), name): (function.__globals__, name)
        for function in (functions if extensions.MAPPINGS else ())
        for name in names_in(function.__code__)
        if type(value := function.__globals__.get(name)) is FunctionType
        and extensions.find(("call_function", value))
    }
    return list(found.values())


def _is_compiling(recorder: Recorder, original: Any, args: Any, kwargs: Any) -> bool:
    """Libraries then skip their data-dependent shortcuts. The user's code runs as in eager."""
    caller = sys._getframe(2)
    in_transformers = caller.f_globals.get("__name__", "").startswith("transformers.")
    return (in_transformers or not is_users(caller.f_code)) and not _keeps_thread_state(caller)


def _keeps_thread_state(frame: FrameType) -> bool:
    """Whether it is a method of an object that holds a `ContextVar`, or a helper that one calls.

    Dynamo cannot trace those, so for a compiler such an object puts a global in its place, which
    the eager calls of other threads would then share.
    """
    while not frame.f_code.co_argcount and frame.f_back:
        frame = frame.f_back
    names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
    state = inert.instance_dict(frame.f_locals.get(names[0])) if names else None
    return any(type(value) is ContextVar for value in inert.entries(state or {}).values())


def _compile_nothing(original: Any, args: Any, kwargs: Any) -> Any:
    """`torch.cond` compiles its branches, and Dynamo would take the patches for torch's own."""
    model = args[0] if args else kwargs.get("model")
    return (lambda model: model) if model is None else model


def _call_cond(recorder: Recorder, original: Any, args: Any, kwargs: Any) -> Any:
    """The op itself takes no nested operands, which Dynamo would have flattened."""

    def flat(op: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any:
        branches = (functools.partial(branch, *operands) for branch in (true_fn, false_fn))
        return original(op, pred, *branches, ())

    return flat(*args, **kwargs)


def _call_control_flow(recorder: Recorder, original: Any, args: Any, kwargs: Any) -> Any:
    return record_opaque(recorder, "call_function", args[0], args[0], args[1:], kwargs)


def _new_generator(recorder: Recorder, original: Any, args: Any, kwargs: Any) -> Any:
    generator = original(*args, **kwargs)
    if all(seed is None for seed in (*args, *kwargs.values())) and is_users(user_frame().f_code):
        raise recorder.tape.refuse(
            "the model makes a NumPy generator with no seed, so one draw would be frozen into "
            "the graph",
            "use torch.rand, or put the module that draws in leaf_module_list",
        )
    return generator


def _call_module(recorder: Recorder, original: Any, args: Any, kwargs: Any) -> Any:
    return recorder.call_module(args[0], functools.partial(original, args[0]), args[1:], kwargs)


def _call_mapped_forward(
    mapper: Any, recorder: Recorder, original: Any, args: Any, kwargs: Any
) -> Any:
    result = mapper(*args, **kwargs)
    return original(*args, **kwargs) if result is NotImplemented else result


def _set_attribute(recorder: Recorder, original: Any, args: Any, kwargs: Any) -> None:
    recorder.note_attribute_write(args[1])
    original(*args, **kwargs)


def _call_script(recorder: Recorder, original: Any, args: Any, kwargs: Any) -> Any:
    function, *rest = args
    target = Call(function, function.name)
    return record_opaque(recorder, "call_function", target, function, tuple(rest), kwargs)


def _call_unrecorded(recorder: Recorder, original: Any, args: Any, kwargs: Any) -> Any:
    with recorder.paused():
        return original(*args, **kwargs)


def _call_as_written(recorder: Recorder, original: Any, args: Any, kwargs: Any) -> Any:
    target = Call(original, original.__name__.strip("_"))
    result = record_opaque(recorder, "call_function", target, original, args, kwargs)
    return result.pin() if isinstance(result, tracked.Number) else result


def _call_on_generator(recorder: Recorder, original: Any, args: Any, kwargs: Any) -> Any:
    if sys._getframe(2).f_globals is vars(torch.utils.checkpoint):  # it is for the backward pass
        return _call_unrecorded(recorder, original, args, kwargs)
    recorder.generators.note_draw()
    return _call_as_written(recorder, original, args, kwargs)


def _call_mapped_function(recorder: Recorder, original: Any, args: Any, kwargs: Any) -> Any:
    mapping = extensions.find(target := ("call_function", original))
    is_mapped = recorder.options.normalize and target not in recorder.options.blocked
    result = mapping.apply(args, kwargs) if mapping and is_mapped else NotImplemented
    if result is NotImplemented:
        return record_opaque(recorder, "call_function", original, original, args, kwargs)
    return result
