"""The weights of a model that was saved with its narrow layers' encodings alone.

A layer encodes its weight after folding, merging and calibration, so the file has those *folds*,
by a fingerprint of how each was computed. A graph that asks for the same fold gets the very codes
that were saved. Any other, such as a later release's or one with some weights refitted, computes
its own from the model's weights, which are what is left of them once a fold is undone.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from acc.torch_private.on_demand import OnDemand, real

Step = tuple[Any, ...]  # a name in STEPS, and its arguments
Block = tuple[str, Sequence[Step]]  # a fold, and the way from it to some rows of a weight
STEPS: dict[str, Callable[..., Tensor]] = {
    "narrow": Tensor.narrow,
    "reshape": Tensor.reshape,
    "permute": Tensor.permute,
    "mul": lambda values, factor: values.mul_(real(factor)),
    "div": lambda values, factor: values.div_(real(factor)),
}


class Rounded(OnDemand):
    """It is made of `blocks` of rows. `key` stands for it in fingerprints."""

    def __init__(
        self, like: Tensor, key: str, folds: Mapping[str, Tensor], blocks: Sequence[Block]
    ) -> None:
        self.key, self.folds, self._blocks = key, folds, blocks

    def make(self) -> Tensor:
        with torch.inference_mode(False):
            values = torch.cat([self._unfolded(*block) for block in self._blocks])
            return torch.empty_like(self.on_meta(), device="cpu").copy_(values)

    def _unfolded(self, fold: str, steps: Sequence[Step]) -> Tensor:
        values = real(self.folds[fold]).float()
        for name, *arguments in steps:
            values = STEPS[name](values, *arguments)
        return values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Rounded, (self.on_meta(), self.key, self.folds, self._blocks)
