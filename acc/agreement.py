"""Whether two runs of a model agree: the one place that holds tolerances."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from acc.ir import metadata, structure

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


@dataclass(frozen=True)
class Finding:
    """How one tensor, or one other part of an outcome, compares."""

    where: str
    problem: str | None
    type: str = ""  # of the expected tensor
    error: float = 0.0  # measured as `TOLERANCES` are, and infinite if it is beyond measuring
    tolerance: float = 0.0


def difference(
    expected: dict[str, Any], actual: dict[str, Any], *, values: bool = True, slack: float = 0
) -> str | None:
    """How two outcomes first differ, if they do."""
    found = findings(expected, actual, slack=slack if values else math.inf)
    return next((f"{each.where} {each.problem}" for each in found if each.problem), None)


def findings(
    expected: dict[str, Any],
    actual: dict[str, Any],
    *,
    tolerances: Mapping[torch.dtype, float] = TOLERANCES,
    slack: float = 0,
    stands_for: Callable[[type, type], bool] = operator.is_,
) -> Iterator[Finding]:
    """One for each tensor of two outcomes, and one for each other difference between them.

    `slack` is an absolute error to allow besides. If it is infinite, no values are compared.
    """

    def walk(expected: Any, actual: Any, path: structure.Path) -> Iterator[Finding]:
        where = structure.describe_path(path)
        parts, others = structure.children(expected), structure.children(actual)
        problem = None
        if isinstance(expected, Tensor) and isinstance(actual, Tensor):
            yield _compare(where, expected, actual, tolerances, slack)
        elif not stands_for(actual.__class__, expected.__class__):
            problem = f"is a {type(actual).__name__}, not a {type(expected).__name__}"
        elif parts is not None and others is not None:
            if parts.keys() != others.keys():
                problem = f"has the entries {list(others)}, not {list(parts)}"
            for key in () if problem else parts:
                yield from walk(parts[key], others[key], (*path, key))
        elif isinstance(expected, float):
            pair = (torch.tensor(number, dtype=torch.float32) for number in (expected, actual))
            if _compare(where, next(pair), next(pair), tolerances, slack).problem:
                problem = f"is {actual!r}, not {expected!r}"
        elif isinstance(expected, structure.SCALARS) and expected != actual and slack != math.inf:
            problem = f"is {actual!r}, not {expected!r}"
        if problem:
            yield Finding(where, problem, error=math.inf)

    for name in expected:
        yield from walk(expected[name], actual[name], (name,))


def quantization_step(graph: fx.Graph) -> float:
    """The coarsest step in a graph. A value on the edge of two steps may round to either."""
    metas = (metadata.of_tensor(node) for node in graph.nodes if metadata.is_tensor(node))
    scales = [meta.qparams["scale"] for meta in metas if meta.is_quantized]
    return max((max(scale) if isinstance(scale, list) else scale for scale in scales), default=0.0)


def _compare(
    where: str,
    expected: Tensor,
    actual: Tensor,
    tolerances: Mapping[torch.dtype, float],
    slack: float,
) -> Finding:
    wanted, got = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in (expected, actual))
    if wanted != got:
        return Finding(where, f"is {got}, not {wanted}", wanted, math.inf)
    if math.isinf(slack) or not expected.numel() or expected.is_meta:
        return Finding(where, None, wanted)
    if expected.is_quantized:
        expected, actual = expected.dequantize(), actual.dequantize()
    expected, actual = expected.to_dense(), actual.to_dense().to(expected.device)
    if expected.is_complex():
        expected, actual = (torch.view_as_real(t.resolve_conj()) for t in (expected, actual))

    wrong = expected != actual
    error, tolerance = math.inf if wrong.any() else 0.0, tolerances.get(expected.dtype, 0.0)
    if error and expected.dtype in tolerances:
        scale = max(float(expected.nan_to_num(0, 0, 0).abs().max()), _FLOOR)
        wide = torch.promote_types(expected.dtype, torch.float32)
        gaps = (actual.to(wide) - expected.to(wide)).abs().nan_to_num(math.inf, math.inf)
        gaps = gaps.masked_fill(~wrong | (expected.isnan() & actual.isnan()), 0)
        tolerance += slack / scale
        error, wrong = float(gaps.max()) / scale, gaps > tolerance * scale
    if not wrong.any():
        return Finding(where, None, wanted, error, tolerance)
    first = tuple(wrong.nonzero()[0].tolist())
    problem = (
        f"differs in {int(wrong.sum())} of {wrong.numel()} values; at {list(first)} it is "
        f"{actual[first].item()}, not {expected[first].item()}"
    )
    return Finding(where, problem, wanted, error, tolerance)
