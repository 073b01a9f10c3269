"""Running a partition in PyTorch where a backend's runtime will not."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

from torch import Tensor

from lowering.kit.backend import Partition, Program
from lowering.kit.interpreter import interpret, values_of
from lowering.kit.weights import Weights


class RejectedError(Exception):
    """A runtime will not load a program, or run it on some inputs."""

    def __init__(self, why: str, *, by_design: bool = False) -> None:
        super().__init__(why)
        self.by_design = by_design  # the program checks for this, so there is nothing to warn of


class FallbackWarning(UserWarning):
    """PyTorch runs ops that the report gives to a backend."""


class WithFallback:
    """PyTorch decides what a runtime rejects: it gives the result, or the op that is at fault."""

    def __init__(
        self, start: Callable[[], Program], partition: Partition, weights: Weights
    ) -> None:
        self._partition, self._weights = partition, weights
        self._has_warned = False
        self._program: Program | None = None
        try:
            self._program = start()
        except RejectedError as rejection:
            self._warn(rejection)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self._program is None:
            return self._in_pytorch(inputs)
        try:
            return self._program(*inputs)
        except RejectedError as rejection:
            outputs = self._in_pytorch(inputs)
            if not (rejection.by_design or self._has_warned):
                self._warn(rejection)
            return outputs

    def _warn(self, rejection: RejectedError) -> None:
        self._has_warned = True
        count = len(self._partition.nodes)
        what = f"PyTorch runs a partition of {count} op(s), since {rejection}"
        warnings.warn(what, FallbackWarning, stacklevel=2)

    def _in_pytorch(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return interpret(self._partition, values_of(self._partition, inputs), self._weights)
