"""The module that `lower` returns."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from acc.capture import autocast
from acc.errors import UsageError
from acc.registry import active
from acc.source import Source
from acc.traced import TracedModule
from lowering.export import export
from lowering.report import Report
from lowering.stitch import Stitched
from lowering.weights import Weights, change_detector


class LoweredModule(nn.Module):
    """Called as the model was, for inference. `report` says what runs where.

    It refers to the model's weights and owns what its backend made of them, which it makes again
    if one of them is changed in place.
    """

    _optimized: TracedModule

    def __init__(self, optimized: TracedModule, stitched: Stitched, report: Report) -> None:
        super().__init__()
        self.training = False
        self.report = report
        # Not a submodule: what `.to()` or `.train()` would do to it, the program would not follow.
        vars(self)["_optimized"] = optimized
        self._convention, self._stitched = optimized.convention, stitched
        self._lock = threading.Lock()
        self._load()

    def _load(self) -> None:
        weights = Weights(self._optimized)
        with torch.inference_mode(False), torch.no_grad():
            self._program = self._stitched.load(weights)
        self._weights_changed = change_detector(weights.sources)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if active.recording is not None:  # a model that contains this one is being traced
            return self._optimized(*args, **kwargs)
        convention = self._convention
        inputs, found = convention.enter(args, kwargs)
        if self._weights_changed():
            with self._lock:
                if self._weights_changed():
                    self._load()
        if not torch.is_grad_enabled() and not convention.autocast:
            return convention.leave(self._program(*inputs), found)
        with torch.no_grad(), autocast.switched(convention.autocast, on=False):
            outputs = self._program(*inputs)
        if torch.is_grad_enabled():
            outputs = refuse_backward(outputs, found.tensors)
        return convention.leave(outputs, found)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the whole model in its backend's format, such as an .onnx file."""
        export(self._optimized, self._stitched.backend, path)

    def _apply(self, fn: Any, recurse: bool = True) -> LoweredModule:
        for pattern in self._convention.tensor_patterns():
            probe = torch.empty(0, dtype=pattern.dtype, device=pattern.device)
            if (fn(probe).dtype, fn(probe).device) != (probe.dtype, probe.device):
                raise UsageError(
                    "a lowered module cannot change its dtype or device",
                    Source.of_caller(),
                    "convert the model, then lower it",
                )
        return self


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: list[Tensor], *inputs: Tensor) -> Tensor:
        return output[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise UsageError(
            "a gradient was asked to flow through a lowered module, which is for inference only",
            hint="train with the original model, or detach the lowered module's inputs or outputs",
        )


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
