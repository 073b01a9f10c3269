"""What a native call does about autograd, which it cannot serve."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from acc.errors import UsageError


def inference_only(what: str) -> UsageError:
    return UsageError(
        f"{what} a lowered module, which is for inference only",
        hint="train with the original model, or detach the lowered module's inputs or outputs",
    )


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: list[Tensor], *inputs: Tensor) -> Tensor:
        return output[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise inference_only("a gradient was asked to flow through")


def refuse_backward(outputs: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
    """Without this, a gradient would silently leave out the path through the module."""
    if not (inputs := [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]):
        return outputs
    return [
        _NoBackward.apply([output], *inputs)
        if isinstance(output, Tensor) and (output.is_floating_point() or output.is_complex())
        else output
        for output in outputs
    ]
