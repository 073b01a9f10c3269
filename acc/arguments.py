"""Checking the arguments of acc's own functions."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from acc.errors import UsageError
from acc.ir.source import Source
from acc.torch_private import uncompiled


def usage_error(what: str, hint: str) -> UsageError:
    return UsageError(what, Source.of_caller(), hint)


def listed(name: str, given: Any, what: str, fits: Callable[[Any], bool]) -> tuple[Any, ...]:
    """The items of an argument that must be None, or a list of `what`."""
    if isinstance(given, str | type | nn.Module) or not isinstance(given, Iterable | None):
        raise usage_error(f"{name} is {given!r}, not a list", f"pass a list of {what}")
    items = () if given is None else tuple(given)
    for item in items:
        if not fits(item):
            raise usage_error(f"{name} has {item!r}", f"pass a list of {what}")
    return items


def classes(name: str, given: Any) -> tuple[type, ...]:
    return listed(name, given, "classes", lambda item: isinstance(item, type))


def prepare(
    model: Any, sample_inputs: Any, sample_kwargs: Any
) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
    """Check a model and its sample, and put the model in eval mode."""
    _check_kind(model)
    if not isinstance(sample_inputs, Tensor | list | tuple):
        raise usage_error(
            f"sample_inputs is a {type(sample_inputs).__name__}",
            "pass a list of positional arguments; keyword arguments go in sample_kwargs",
        )
    if not isinstance(sample_kwargs, Mapping | None):
        raise usage_error(f"sample_kwargs is a {type(sample_kwargs).__name__}", "pass a dict")
    model = uncompiled(model)
    if isinstance(module := getattr(model, "__self__", model), nn.Module):
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            raise usage_error("the model has lazy layers with no weights yet", "call it once first")
        if module.training and "eval" not in vars(module):  # an exported module forbids it
            warnings.warn("acc compiles inference: putting the model in eval mode", stacklevel=3)
            module.eval()
    args = [sample_inputs] if isinstance(sample_inputs, Tensor) else list(sample_inputs)
    return model, args, dict(sample_kwargs or {})


def _check_kind(model: Any) -> None:
    if isinstance(model, type):
        raise usage_error(f"the model is a class, {model.__name__}", "pass an instance of it")
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise usage_error(
            "the model is TorchScript, which has no Python to trace",
            "pass the original module, from before torch.jit.script or torch.jit.trace",
        )
    if isinstance(model, torch.export.ExportedProgram):
        raise usage_error("the model is an ExportedProgram", "pass its .module()")
    if not callable(model):
        raise usage_error(f"the model is a {type(model).__name__}", "pass a module or a function")
