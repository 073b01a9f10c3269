"""How each weight of a schedule is made, when its program is loaded."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lowering.kit.weights import Weight, Weights


@dataclass(frozen=True)
class PlainWeight:
    """The loader of a weight that is used as it is, and so may be the model's own memory."""

    weight: Weight

    @property
    def recipe(self) -> Hashable:
        return self.weight

    def __call__(self, weights: Weights) -> Tensor:
        tensor: Tensor = weights[self.weight]
        return tensor


@dataclass(frozen=True)
class DerivedWeight:
    """The loader of `compute(*arguments)`, where a loader stands for its tensor."""

    compute: Callable[..., Tensor]
    arguments: tuple[Any, ...]

    @property
    def recipe(self) -> Hashable:
        return self.compute, *(a.recipe if isinstance(a, Loader) else a for a in self.arguments)

    def __call__(self, weights: Weights) -> Tensor:
        return self.compute(*(a(weights) if isinstance(a, Loader) else a for a in self.arguments))


Loader = PlainWeight | DerivedWeight
