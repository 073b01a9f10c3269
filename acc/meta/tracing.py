"""Tracing with no data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, fx

from acc import acc_tracer
from acc.ir import structure


def symbolic_trace(
    model: Callable[..., Any],
    meta_args: Mapping[str, Any],
    concrete_args: Mapping[str, Any] | None = None,
    **options: Any,
) -> fx.GraphModule:
    """`acc_tracer.trace` on tensors that have only a shape, so nothing is computed or allocated.

    `meta_args` gives the arguments by name; only the shapes and dtypes of its tensors are used.
    The model's own weights may be real or meta. Other options are those of `trace`.
    """
    sample = structure.map_leaves(
        dict(meta_args), lambda leaf: leaf.to("meta") if isinstance(leaf, Tensor) else leaf
    )
    return acc_tracer.trace(model, [], concrete_args=concrete_args, sample_kwargs=sample, **options)
