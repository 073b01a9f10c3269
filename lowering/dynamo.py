"""The entry point behind `torch.compile(model, backend="acc")`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from acc.torch_private import is_module_state
from lowering.api import lower
from lowering.runtime.module import refuse_backward

_MAX_VARIANTS = 16


def backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` are keyword arguments for `lower`, such as `{"backend": "onnx"}`.

    Dynamo passes a model's weights as inputs. They are lowered as weights, so that they are folded
    and packed; the lowered module notices when they change. Each set of weights and of input
    shapes is lowered on its first call.
    """
    is_weight = [isinstance(x, nn.Parameter) or is_module_state(x) for x in example_inputs]
    variants: OrderedDict[Any, Any] = OrderedDict()

    def lowered_for(inputs: Sequence[Any], given: list[Any]) -> Any:
        weights = [x if constant else None for x, constant in zip(inputs, is_weight, strict=True)]

        def model(*arguments: Any) -> Any:
            supply = iter(arguments)
            return graph.forward(
                *(next(supply) if weight is None else weight for weight in weights)
            )

        return lower(model, given, **options or {}), weights  # held, so that their ids stay theirs

    def run(*inputs: Any) -> Any:
        given = [x for x, constant in zip(inputs, is_weight, strict=True) if not constant]
        key = tuple(
            id(x) if constant else (x.shape, x.stride()) if isinstance(x, Tensor) else x
            for x, constant in zip(inputs, is_weight, strict=True)
        )
        variant = variants.pop(key, None) or lowered_for(inputs, given)
        variants[key] = variant
        if len(variants) > _MAX_VARIANTS:
            variants.popitem(last=False)
        with torch.no_grad():
            outputs = variant[0](*given)
        return refuse_backward(outputs, inputs) if torch.is_grad_enabled() else outputs

    return run
