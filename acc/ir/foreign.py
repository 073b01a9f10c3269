"""Making a third party's function keep the promises that passes rely on in a pure op."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from acc.errors import UsageError
from acc.ir import metadata, structure
from acc.ir.registry import OPS, Trait
from acc.ir.source import Source


def declare_pure(function: Callable[..., Any]) -> None:
    """Passes change layouts and merge equal calls, so the op is given dense tensors, and no
    result of its shares memory with another tensor."""
    if not (op := OPS[function]).traits & Trait.OPAQUE:
        return

    def run(**kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it traces through the op, and cannot see memory
            return op.run(
                **{k: _dense(v) if isinstance(v, Tensor) else v for k, v in kwargs.items()}
            )
        dense: Any = {name: _map(value, _dense) for name, value in kwargs.items()}
        result = op.run(**dense)
        parts = result if isinstance(result, tuple | list) else [result]
        if not (parts and all(isinstance(part, Tensor) for part in parts)):
            raise UsageError(
                f"the pure op {op.name} returns a {type(result).__name__}",
                Source.of_function(op.run),
                "return a tensor, or a tuple of tensors",
            )
        seen = structure.tensors_in(dense)

        def fresh(tensor: Tensor) -> Tensor:
            seen.append(tensor.clone() if metadata.shares_memory(tensor, seen) else tensor)
            return seen[-1]

        return _map(result, fresh)

    OPS[function] = replace(op, run=run, traits=Trait.FOREIGN)


def _map(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if not isinstance(value, Tensor) and not structure.tensors_in(value):
        return value
    return structure.map_leaves(value, lambda x: function(x) if isinstance(x, Tensor) else x)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.layout is torch.strided else tensor
