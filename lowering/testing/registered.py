"""Samples of the ops that third parties register."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from acc.ir.registry import OPS, REQUIRED
from lowering.testing.samples import Drawn, N, Sample, w, x

_ACTIVATIONS = (x(N, 5, 7), x(N, 7), x(N, 7, 7, 7))
_WEIGHTS = (w(7), w(7, 7), w(7, 7, 3, 3))
_WEIGHT_NAMES = ("weight", "bias", "gamma", "beta")
_NUMBERS = {"float": 0.5, "int": 1, "bool": True}
_MOST_GUESSES = 81  # for each shape of the activations


def guessed(op: Callable[..., Any]) -> list[Sample]:
    """Calls that the op takes, of those with floats for its tensors and 7 for most sizes."""
    types = {k: getattr(v, "__name__", str(v)) for k, v in op.__annotations__.items()}
    required = [name for name, default in OPS[op].parameters.items() if default is REQUIRED]

    def choices(name: str, activation: Drawn) -> Sequence[Any]:
        if types.get(name) in _NUMBERS or name in ("eps", "dim"):
            return [{"eps": 1e-5, "dim": -1}.get(name) or _NUMBERS[types[name]]]
        return _WEIGHTS if any(word in name for word in _WEIGHT_NAMES) else [activation]

    found: list[Sample] = []
    for activation in _ACTIVATIONS:
        tried = itertools.product(*(choices(name, activation) for name in required))
        samples = (Sample(op, dict(zip(required, values, strict=True))) for values in tried)
        found += itertools.islice(filter(_runs, itertools.islice(samples, _MOST_GUESSES)), 1)
    return found


def like(op: Callable[..., Any], call: Mapping[str, Any]) -> Iterator[Sample]:
    """An author's call as it is, and then with other floats and batch sizes if the op takes it."""
    op(**call)
    leaves: list[Any] = []
    fx.node.map_aggregate(dict(call), leaves.append)
    inputs = [t for t in leaves if isinstance(t, Tensor) and not isinstance(t, nn.Parameter)]
    batch = next((tensor.shape[0] for tensor in inputs if tensor.dim()), None)

    def fixed(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        tensor, is_weight = value.detach(), isinstance(value, nn.Parameter)
        return Drawn(tuple(tensor.shape), tensor.dtype, is_weight, then=lambda _: tensor.clone())

    def varied(value: Any) -> Any:
        drawn = fixed(value)
        if not isinstance(drawn, Drawn) or drawn.is_weight:
            return drawn
        if drawn.shape[:1] != (batch,):
            return replace(drawn, then=None) if value.is_floating_point() else drawn
        drawn = replace(drawn, shape=(N, *drawn.shape[1:]), then=None)
        if value.is_floating_point():
            return drawn
        return replace(drawn, then=lambda rows: value[torch.arange(len(rows)) % len(value)])

    exact, general = (
        Sample(op, {name: fx.node.map_aggregate(value, form) for name, value in call.items()})
        for form in (fixed, varied)
    )
    yield exact
    yield from filter(_runs, [general])


def _runs(sample: Sample) -> bool:
    try:
        for batch in (2, 3):
            sample.model()(*sample.inputs(batch))
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError, AssertionError):
        return False
    return True
