"""Whether two runs of a model agree: the one place that holds tolerances."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from acc import metadata, structure

# The largest error allowed, as a share of the largest finite value in the tensor. Eager float32
# is itself up to 1e-4 from float64 on deep networks.
TOLERANCES = {
    torch.float64: 1e-9,
    torch.float32: 1e-3,
    torch.float16: 2e-2,
    torch.bfloat16: 1e-1,
}
_FLOOR = 1e-2  # a result of cancellation is as inexact as its terms, which are seldom smaller


def outcome(model: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A copy of a call's result, and of its arguments as the call left them."""
    args, kwargs = structure.map_leaves((args, kwargs), lambda leaf: leaf)
    result = model(*args, **kwargs)
    return structure.map_leaves(
        {"the result": result, "args": args, "kwargs": kwargs},
        lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf,
    )


def difference(
    expected: dict[str, Any], actual: dict[str, Any], *, values: bool = True, slack: float = 0
) -> str | None:
    """How two outcomes first differ, if they do. `slack` is an absolute error to allow besides."""
    slack = slack if values else math.inf
    found = (_difference(expected[name], actual[name], (name,), slack) for name in expected)
    return next(filter(None, found), None)


def quantization_step(graph: fx.Graph) -> float:
    """The coarsest step in a graph. A value on the edge of two steps may round to either."""
    metas = (node.meta["tensor_meta"] for node in graph.nodes if metadata.is_tensor(node))
    scales = [meta.qparams["scale"] for meta in metas if meta.is_quantized]
    return max((max(scale) if isinstance(scale, list) else scale for scale in scales), default=0.0)


def _difference(expected: Any, actual: Any, path: structure.Path, slack: float) -> str | None:
    where = structure.describe_path(path)
    if isinstance(expected, Tensor) and isinstance(actual, Tensor):
        problem = _tensor_difference(expected, actual, slack)
        return problem and f"{where} {problem}"
    if expected.__class__ is not actual.__class__:
        return f"{where} is a {type(actual).__name__}, not a {type(expected).__name__}"
    parts, others = structure.children(expected), structure.children(actual)
    if parts is None or others is None:
        if isinstance(expected, float):
            same = _tensor_difference(torch.tensor(expected), torch.tensor(actual), slack) is None
        else:
            same = (
                math.isinf(slack)
                or not isinstance(expected, structure.SCALARS)
                or expected == actual
            )
        return None if same else f"{where} is {actual!r}, not {expected!r}"
    if parts.keys() != others.keys():
        return f"{where} has the entries {list(others)}, not {list(parts)}"
    found = (_difference(part, others[key], (*path, key), slack) for key, part in parts.items())
    return next(filter(None, found), None)


def _tensor_difference(expected: Tensor, actual: Tensor, slack: float) -> str | None:
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return (
            f"is {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
        )
    if math.isinf(slack) or not expected.numel() or expected.is_meta:
        return None
    if expected.is_quantized:
        expected, actual = expected.dequantize(), actual.dequantize()
    expected, actual = expected.to_dense(), actual.to_dense()
    if expected.is_complex():
        expected, actual = (torch.view_as_real(t.resolve_conj()) for t in (expected, actual))
    wrong = expected != actual
    if expected.dtype in TOLERANCES:
        scale = float(expected.nan_to_num(0, 0, 0).abs().max())
        allowed = TOLERANCES[expected.dtype] * max(scale, _FLOOR) + slack
        wrong = ~torch.isclose(actual, expected, rtol=0, atol=allowed, equal_nan=True)
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    return (
        f"differs in {int(wrong.sum())} of {wrong.numel()} values; at {list(first)} it is "
        f"{actual[first].item()}, not {expected[first].item()}"
    )
