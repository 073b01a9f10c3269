"""Finding the calls to calibrate on, where a program makes them and not the user."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from acc.arguments import usage_error
from acc.ir import structure
from lowering.runtime import accuracy
from lowering.runtime.given_calls import several_calls
from lowering.runtime.verify import Call
from lowering.tuning.trials import blamed

MAX_RECORDED = 64  # calls of one module by a function. Each is copied, with any cache in it

Calls = dict[str, list[Call]]  # by the path of the module


def calls_in(calibration: Any, model: Callable[..., Any]) -> Calls:
    """From a list of the model's calls, or a function that uses the model."""
    if not callable(calibration) or isinstance(calibration, Iterable):
        if isinstance(calibration, Sequence) and any(isinstance(x, str) for x in calibration[:1]):
            hint = "pass a function that gives it to the model: lambda: model.encode(texts)"
            raise usage_error("there are no inputs to calibrate on, only text", hint)
        return {"": several_calls(calibration, "calibrate")}
    if not isinstance(model, nn.Module):
        what = "calibration is a function, and the model is no module, whose calls could be seen"
        raise usage_error(what, "pass a list of calls")
    with _recorded({"": model} | _parts(model), MAX_RECORDED) as found, torch.no_grad():
        calibration()
    if not found:
        hint = "pass a function that uses it, such as lambda: model.encode(texts)"
        raise usage_error("calibration never called the model", hint)
    return found


def calls_of_parts(model: nn.Module, calls: Sequence[Call]) -> Calls:
    with _recorded(_parts(model)) as found:
        for index, call in enumerate(calls):
            with blamed(index):
                accuracy.results_of(model, model, call, list(model.buffers()))
    return found


def _parts(model: nn.Module) -> dict[str, nn.Module]:
    """The modules inside it that have matrices."""
    inner = ((path, part) for path, part in model.named_modules() if path)
    return {path: part for path, part in inner if any(w.dim() > 1 for w in part.parameters())}


@contextlib.contextmanager
def _recorded(modules: Mapping[str, nn.Module], most: int | None = None) -> Iterator[Calls]:
    """The calls of these that are made inside no other's."""
    found: Calls = {}
    running: list[str] = []

    def copy(leaf: Any) -> Any:
        return leaf.clone() if isinstance(leaf, Tensor) else leaf

    def enter(path: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        running.append(path)
        if len(running) == 1 and len(calls := found.setdefault(path, [])) != most:
            with torch.inference_mode(False), torch.no_grad():
                calls.append(structure.map_leaves((list(args), kwargs), copy))

    def leave(*_: Any) -> None:
        running.pop()

    with contextlib.ExitStack() as hooks:
        for path, part in modules.items():
            before = functools.partial(enter, path)
            hooks.enter_context(
                part.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            )
            hooks.enter_context(part.register_forward_hook(leave, always_call=True))
        yield found
