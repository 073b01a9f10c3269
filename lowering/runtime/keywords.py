"""Keywords that a model takes through `**kwargs`, at the values that change nothing.

No signature gives the default of `return_dict=True`. So the model is traced again with the keyword,
and the keyword is *neutral* if the graph comes out the same.
"""

from __future__ import annotations

import dis
import inspect
import itertools
import typing
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from acc.calls.patterns import ContainerPattern, Pattern, TensorPattern, ValuePattern
from acc.capture.python import reach
from acc.ir import codec, structure
from lowering.artifact.recipe import Keyword, Recipe

Retrace = Callable[[Any, list[Any], dict[str, Any]], Recipe]

_SIMPLE = (type(None), bool, int, float, str)
_MAX_TRIALS = 64  # traces, over the life of one module


class NeutralKeywords:
    """Without a model to trace, it knows those of the recipe alone."""

    def __init__(self, recipe: Recipe, model: Any = None, retrace: Retrace | None = None) -> None:
        weights = recipe.keys.of_path
        self._constants = {p: value for p, value in recipe.objects.items() if p not in weights}
        self._recipe, self._retrace = replace(recipe, objects={}), retrace
        self._model: Any = None
        self._known = {_key(keyword): True for keyword in recipe.neutral_keywords}
        takes_any = any(
            p.kind is p.VAR_KEYWORD for p in recipe.convention.signature.parameters.values()
        )
        self._trials = 0
        if retrace and takes_any and type(model).__weakrefoffset__:
            self._model, self._trials = weakref.ref(model), _MAX_TRIALS  # `refit` lets it go

    def without(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's keywords, less the neutral ones that the sample did not have."""
        convention = self._recipe.convention
        extra = [
            (name, value)
            for name, value in kwargs.items()
            if name not in convention.patterns and name not in convention.signature.parameters
            if type(value) in _SIMPLE
        ]
        self._try(extra)
        neutral = {name for name, value in extra if self._known.get(_key((name, value)))}
        return {name: value for name, value in kwargs.items() if name not in neutral}

    def all(self) -> tuple[Keyword, ...]:
        """For a copy that will have no model: those of past calls, and those in the code."""
        if self._trials and (model := self._model()) is not None:
            named = dict.fromkeys(_named_in(model))
            patterns = self._recipe.convention.patterns
            names = [name for name in dict.fromkeys(n for n, _ in named) if name not in patterns]
            self._try([(name, None) for name in names])
            self._try([(name, False) for name in names])
            self._try([(name, True) for name in names if not self._known.get(_key((name, False)))])
            for keyword in named:
                self._try([keyword] if keyword[0] in names else [])
        return tuple((name, value) for (name, _, value), holds in self._known.items() if holds)

    def _try(self, keywords: list[Keyword]) -> None:
        """All at once, since most are neutral, and by halves if one is not."""
        if not (keywords := [each for each in keywords if _key(each) not in self._known]):
            return
        if not self._trials:
            return
        self._trials -= 1
        if (holds := self._changes_nothing(dict(keywords))) or len(keywords) == 1:
            self._known = self._known | dict.fromkeys(map(_key, keywords), holds)
        else:
            self._try(keywords[::2])
            self._try(keywords[1::2])

    def _changes_nothing(self, extra: dict[str, Any]) -> bool:
        recipe, convention = self._recipe, self._recipe.convention
        assert self._retrace is not None
        try:
            values = {name: _example(convention.patterns[name]) for name in convention.inputs}
            args = [values.pop(name) for name in convention.inputs[: _positionals(recipe)]]
            other = self._retrace(self._model(), args, values | extra)
        except Exception:
            return False
        return _meaning(other) == _meaning(recipe) and all(
            _same(value, other.objects[path]) for path, value in self._constants.items()
        )


def _key(keyword: Keyword) -> tuple[str, type, Any]:
    return keyword[0], type(keyword[1]), keyword[1]


def _positionals(recipe: Recipe) -> int:
    """How many of the sample's arguments came first and in order, and so may go by position."""
    parameters = recipe.convention.signature.parameters
    spread = next((n for n, p in parameters.items() if p.kind is p.VAR_POSITIONAL), None)
    fixed = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    places = itertools.chain(fixed, (f"{spread}_{index}" for index in itertools.count()))
    pairs = zip(recipe.convention.inputs, places, strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _example(pattern: Pattern) -> Any:
    if isinstance(pattern, TensorPattern):
        return torch.ones(pattern.sample_shape, dtype=pattern.dtype, device=pattern.device)
    if isinstance(pattern, ContainerPattern):
        return structure.rebuild(pattern.cls, {k: _example(p) for k, p in pattern.parts.items()})
    assert isinstance(pattern, ValuePattern)
    return pattern.value


def _meaning(recipe: Recipe) -> Any:
    graph, convention = codec.decode(recipe.nodes), recipe.convention
    nodes = [node.format_node() for node in graph.nodes if node.users or node.op != "placeholder"]
    state = [(each.slot.name, each.after) for each in convention.state]
    return nodes, repr((convention.result, convention.updates, state))


def _same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b))


def _named_in(model: Any) -> Iterator[Keyword]:
    """From `kwargs.get("name", default)` in `forward` or a decorator, and `Unpack[...]`."""
    forward = model.forward if isinstance(model, nn.Module) else model
    if inspect.isbuiltin(forward):
        return
    parameters = inspect.signature(forward).parameters.values()
    for parameter in (each for each in parameters if each.kind is each.VAR_KEYWORD):
        for declared in typing.get_args(parameter.annotation):
            yield from ((name, None) for name in getattr(declared, "__annotations__", ()))
        for function in reach.functions_behind(forward):
            steps = [(step.opname, step.argval) for step in dis.get_instructions(function)]
            steps = [step for step in steps if step[0].startswith(("LOAD_", "CALL", "PRECALL"))]
            for (_, method), (load, name), (then, value) in zip(
                steps, steps[1:], steps[2:], strict=False
            ):
                if method in ("get", "pop") and load == "LOAD_CONST" and isinstance(name, str):
                    is_given = then in ("LOAD_CONST", "LOAD_SMALL_INT") and type(value) in _SIMPLE
                    yield name, value if is_given else None
