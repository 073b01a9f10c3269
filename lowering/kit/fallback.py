"""Running a partition in PyTorch where a backend's runtime will not."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from acc import acc_ops
from acc.errors import RunError
from acc.ir import facts, metadata
from lowering.kit.backend import Partition, Program
from lowering.kit.weights import Weight, Weights
from passes.core import analysis
from passes.shapes import sizes
from passes.shapes.inference import symbolic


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
        partition = self._partition
        symbols = {symbol: at.read(inputs) for symbol, at in partition.symbols.items()}
        values: dict[fx.Node, Any] = dict(zip(partition.inputs, inputs, strict=True))

        def value_of(node: fx.Node) -> Any:
            if node in values:
                return values[node]
            if analysis.is_constant(node):
                return self._weights[Weight(node)]
            return sizes.evaluate(symbolic(node), symbols)

        for node in partition.nodes:
            kwargs: Any = fx.map_arg(node.kwargs, value_of)
            try:
                values[node] = analysis.op_of(node)(**kwargs)
            except (RuntimeError, IndexError, ValueError) as error:
                what = f"{metadata.target_name(node)} failed, as it does in eager: {error}"
                raise RunError(what, facts.source[node], "check the call's values") from error
        return [_fresh(values[node], node) for node in partition.outputs]


def _fresh(tensor: Tensor, node: fx.Node) -> Tensor:
    if tensor.is_quantized:
        return tensor.clone()
    return acc_ops.laid_out(input=tensor, order=analysis.memory_order(node))
