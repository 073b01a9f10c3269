"""What takes the place of `forward` on an optimized module, and leaves the rest of it as it was."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from acc import arguments
from acc.ir.registry import active
from acc.torch_private import ambient, tables, uncompiled
from lowering.runtime.adaptive.forms import Call
from lowering.runtime.adaptive.learned import Cause, Miss
from lowering.runtime.adaptive.module_site import IN_TRAINING, ModuleSite, Optimization, thread
from lowering.runtime.tripwire import Tripwire

# The methods by which a module is copied or pickled. Each would take the stand-ins along.
_COPIERS = ("__getstate__", tables.REPLICATE)
_WATCHED = Miss(Cause.EAGER, "a torch mode, tracer or transform must see each op")


class _Method:
    """An instance's entry in place of a method of its class, which it passes for."""

    stands_in_for_forward = True  # the tracer looks straight through it

    def __init__(self, owner: Any, name: str | None) -> None:
        self._owner, self._name = owner, name

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        if self._name is None:  # a function, which has no class to ask
            return self._owner
        for base in type(self._owner).__mro__:
            if (method := base.__dict__.get(self._name)) is not None:
                return method.__get__(self._owner) if hasattr(method, "__get__") else method
        raise AttributeError(self._name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__) if self._name else type(self)  # for `inspect.ismethod`

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """For a class with a `__deepcopy__` of its own."""
        return (getattr, (self._owner, self._name)) if self._name else (_itself, (self._owner,))


def _itself(value: Any) -> Any:
    return value


class _Copier(_Method):
    def __init__(self, owner: nn.Module, name: str, stand_in: StandIn) -> None:
        super().__init__(owner, name)
        self.stand_in = stand_in

    def __call__(self) -> Any:
        made = self.__wrapped__()
        if isinstance(made, nn.Module):
            remove(made)
        elif isinstance(made, dict):
            return {key: value for key, value in made.items() if not isinstance(value, _Method)}
        return made


class StandIn(_Method):
    def __init__(self, owner: Any, optimization: Optimization) -> None:
        self._module = owner if isinstance(owner, nn.Module) else None
        super().__init__(owner, None if self._module is None else "forward")
        self.__doc__ = self.__wrapped__.__doc__
        name = getattr(owner, "__name__", "") if self._module is None else type(owner).__name__
        self.site: ModuleSite | None = ModuleSite(name, optimization, self._cover_new_children)
        self._tree: Tripwire | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward, site = self.__wrapped__, self.site
        is_compiling = torch.compiler.is_compiling() or ambient.is_under_dynamo()
        if is_compiling or site is None or thread.is_plain or active.recording:
            return forward(*args, **kwargs)
        if self._module is not None and self._module.training:
            return site.run_whole(forward, Call(args, kwargs), IN_TRAINING)
        if ambient.is_intercepted() or ambient.is_transformed():
            return site.run_whole(forward, Call(args, kwargs), _WATCHED)
        return site.call(forward, Call(args, kwargs))

    def retire(self) -> None:
        """Whoever still holds it gets the module's own `forward`."""
        self.site = self._tree = None
        if self._module is not None:
            remove(self._module)

    def _cover_new_children(self) -> None:
        if self._module is not None and self.site is not None:
            if self._tree is None or self._tree.is_tripped():
                cover(self._module, self.site.optimization)
                self._tree = Tripwire(
                    t for m in self._module.modules() for t in tables.tables_of(m)
                )


def stand_ins_of(model: Any) -> dict[str, StandIn]:
    """By the paths of their modules, those that something else has since wrapped included."""
    if not isinstance(model, nn.Module):
        return {"": model} if isinstance(model, StandIn) else {}
    copiers = ((path, vars(module).get(_COPIERS[0])) for path, module in model.named_modules())
    return {path: copier.stand_in for path, copier in copiers if isinstance(copier, _Copier)}


def sites_of(model: Any) -> dict[str, ModuleSite]:
    sites = {path: each.site for path, each in stand_ins_of(model).items() if each.site}
    if not sites:
        what = f"this {type(model).__name__} is not optimized"
        raise arguments.usage_error(what, "pass what was given to lowering.optimize")
    return sites


def check_model(model: Any) -> None:
    if isinstance(model, torch.jit.ScriptModule):
        hint = "pass the original module, from before torch.jit.script or torch.jit.trace"
        raise arguments.usage_error("the model is TorchScript", hint)
    if uncompiled(model) is not model:
        hint = "pass the model itself, and call that"
        raise arguments.usage_error("the model is wrapped by torch.compile", hint)
    is_function = inspect.isroutine(model) or isinstance(model, functools.partial | StandIn)
    if not (is_function or isinstance(model, nn.Module)):
        what = f"the model is a {type(model).__name__}, not a module"
        raise arguments.usage_error(what, "pass the module that it holds, such as pipeline.model")


def cover(model: nn.Module, optimization: Optimization) -> None:
    """Stand in on the model, and on each module inside it that may be worth a build of its own."""
    has_matrix: dict[int, bool] = {}

    def visit(module: nn.Module) -> bool:
        if id(module) not in has_matrix:
            has_matrix[id(module)] = any(map(_is_matrix, module.parameters(recurse=False)))
            for child in module.children():
                has_matrix[id(module)] |= visit(child)
            if (module is model or has_matrix[id(module)]) and _has_own_forward(module):
                vars(module)["forward"] = stand_in = StandIn(module, optimization)
                vars(module).update({name: _Copier(module, name, stand_in) for name in _COPIERS})
        return has_matrix[id(module)]

    visit(model)


def _is_matrix(parameter: nn.Parameter) -> bool:
    return nn.parameter.is_lazy(parameter) or parameter.dim() > 1


def _has_own_forward(module: nn.Module) -> bool:
    """A `forward` that was set on the instance, as a stand-in is, runs as it is."""
    is_written = type(module).forward is not nn.Module.forward
    is_python = not isinstance(module, torch.jit.ScriptModule)
    return is_python and is_written and "forward" not in vars(module)


def remove(module: nn.Module) -> None:
    attributes = vars(module)
    for name in ("forward", *_COPIERS):
        if isinstance(attributes.get(name), _Method):
            del attributes[name]
