"""Whether two runs of a model agree: the one place that holds tolerances."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from acc.agreement import scales
from acc.ir import metadata, structure

# The largest error allowed, as a share of the value's scale. Eager float32 is itself up to 1e-4
# from float64 on deep networks.
TOLERANCES = {
    torch.float64: 1e-9,
    torch.float32: 1e-3,
    torch.float16: 2e-2,
    torch.bfloat16: 3e-2,
}
# For `compare`, of a model that was lowered with one of these precisions.
QUANTIZED_TOLERANCES = {"int8": 0.1, "int4": 0.5}
# How far a result may be from eager's, as a multiple of eager's own error. Winograd's sums round
# more than direct ones. In 16 bits, it is storing that rounds, and both sides store alike.
_RATIO, _RATIO_IN_16_BITS = 8, 2


@dataclass(frozen=True)
class ElementWise:
    """In place of tolerances by dtype: each error is at most `atol + rtol * abs(expected)`."""

    rtol: float
    atol: float


Tolerances = Mapping[torch.dtype, float] | ElementWise


def outcome(model: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A copy of a call's result, and of its arguments as the call left them."""
    args, kwargs = structure.map_leaves((args, kwargs), lambda leaf: leaf)
    result = model(*args, **kwargs)
    copy = functools.cache(lambda tensor: tensor.clone())  # a result may hold its logits twice
    return structure.map_leaves(
        {"the result": result, "args": args, "kwargs": kwargs},
        lambda leaf: copy(leaf) if isinstance(leaf, Tensor) else leaf,
    )


@dataclass(frozen=True)
class Finding:
    """How one tensor, or one other part of an outcome, compares."""

    where: str
    problem: str | None
    type: str = ""  # of the expected tensor
    error: float = 0.0  # measured as `TOLERANCES` are, and infinite if it is beyond measuring
    tolerance: float = 0.0
    error_of_largest: float = 0.0  # as a share of the tensor's largest finite value
    share_wrong: float = 1.0  # of its values, if there is a problem
    raised: Exception | None = None  # by the call
    remark: str | None = None  # why agreeing with the expected tensor shows little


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
    tolerances: Tolerances = TOLERANCES,
    slack: float = 0,
    stands_for: Callable[[type, type], bool] = operator.is_,
    yardstick: dict[str, Any] | None = None,
) -> Iterator[Finding]:
    """One for each tensor of two outcomes, and one for each other difference between them.

    `slack` is an absolute error to allow besides. If it is infinite, no values are compared.
    `yardstick` is the expected outcome in another precision. Its distance from the expected one is
    rounding, and errors like that are then allowed.
    """
    yardsticks = dict(
        pair for name, value in (yardstick or {}).items() for pair in named_tensors(value, (name,))
    )

    def walk(wanted: Any, got: Any, path: structure.Path) -> Iterator[Finding]:
        where = structure.describe_path(path)
        comparison = tolerances, slack, yardsticks.get(where)
        if isinstance(wanted, Tensor) and isinstance(got, Tensor):
            yield _compare(where, wanted, got, *comparison)
            return
        parts, others, problem = structure.children(wanted), structure.children(got), None
        if not stands_for(got.__class__, wanted.__class__):
            problem = f"is a {type(got).__name__}, not a {type(wanted).__name__}"
        elif parts is None or others is None:
            if _scalars_differ(wanted, got, *comparison):
                problem = f"is {got!r}, not {wanted!r}"
        elif parts.keys() != others.keys():
            problem = f"has the entries {list(others)}, not {list(parts)}"
        else:
            for key in parts:
                yield from walk(parts[key], others[key], (*path, key))
        if problem:
            yield Finding(where, problem, error=math.inf)

    for name in expected:
        yield from walk(expected[name], actual[name], (name,))


def _scalars_differ(
    expected: Any, actual: Any, tolerances: Tolerances, slack: float, yardstick: Tensor | None
) -> bool:
    if isinstance(expected, float):
        wanted, got = torch.tensor([expected, actual], dtype=torch.float32)
        return bool(_compare("", wanted, got, tolerances, slack, yardstick).problem)
    return isinstance(expected, structure.SCALARS) and expected != actual and slack != math.inf


def named_tensors(value: Any, path: structure.Path) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, float):
        value = torch.tensor(value, dtype=torch.float64)
    if isinstance(value, Tensor):
        yield structure.describe_path(path), value
    for key, part in (structure.children(value) or {}).items():
        yield from named_tensors(part, (*path, key))


def quantization_step(graph: fx.Graph) -> float:
    """The coarsest step in a graph. A value on the edge of two steps may round to either."""
    metas = (metadata.of_tensor(node) for node in graph.nodes if metadata.is_tensor(node))
    scales = [meta.qparams["scale"] for meta in metas if meta.is_quantized]
    return max((max(scale) if isinstance(scale, list) else scale for scale in scales), default=0.0)


def _compare(
    where: str,
    expected: Tensor,
    actual: Tensor,
    tolerances: Tolerances,
    slack: float,
    yardstick: Tensor | None,
) -> Finding:
    wanted, got = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in (expected, actual))
    if wanted != got:
        return Finding(where, f"is {got}, not {wanted}", wanted, math.inf)
    if math.isinf(slack) or not expected.numel() or expected.is_meta:
        return Finding(where, None, wanted)
    expected, actual = as_reals(expected), as_reals(actual).to(expected.device)
    bounds = tolerances if isinstance(tolerances, ElementWise) else None
    tolerances = TOLERANCES if isinstance(tolerances, ElementWise) else tolerances
    wrong, tolerance = expected != actual, tolerances.get(expected.dtype, 0.0)
    if not wrong.any():
        return Finding(where, None, wanted, 0.0, tolerance)

    if yardstick is not None:
        yardstick = as_reals(yardstick).to(expected.device)
        yardstick = yardstick if yardstick.shape == expected.shape else None
    if expected.dtype not in tolerances:
        error = of_largest = math.inf
        if yardstick is not None and _are_within(wrong.int(), (expected != yardstick).int()):
            return Finding(where, None, wanted, error, math.inf, of_largest)
    else:
        wide = torch.promote_types(expected.dtype, torch.float32)
        expected, actual = expected.to(wide), actual.to(wide)
        scale = scales.of(expected, actual)
        same = ~wrong | (expected.isnan() & actual.isnan())
        gaps = (actual - expected).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)
        of_largest = float(gaps.max() / scale.max())
        errors = gaps.div_(scale) if bounds is None else gaps / scale  # logits may be large
        error, allowed = float(errors.max()), tolerance + slack / scale if slack else tolerance
        ratio = _RATIO if tolerance < TOLERANCES[torch.float16] else _RATIO_IN_16_BITS
        wrong, tolerance = errors > allowed, tolerance + slack / float(scale.min())
        if bounds is not None:
            limits = bounds.atol + bounds.rtol * expected.abs().nan_to_num(0, 0, 0)
            wrong, tolerance = gaps > limits, float((limits / scale).flatten()[errors.argmax()])
        elif yardstick is not None and wrong.any():
            eagers = torch.empty_like(errors).copy_(yardstick).sub_(expected).abs_()
            eagers.div_(scale).mul_(ratio).nan_to_num_(0, 0, 0)
            if _are_within(errors.masked_fill_(~wrong, 0), eagers):
                return Finding(where, None, wanted, error, float(eagers.max()), of_largest)
    if not (count := int(wrong.count_nonzero())):
        return Finding(where, None, wanted, error, tolerance, of_largest)
    first = tuple(map(int, np.unravel_index(int(wrong.flatten().byte().argmax()), wrong.shape)))
    problem = (
        f"differs in {count} of {wrong.numel()} values; at {list(first)} it is "
        f"{actual[first].item()}, not {expected[first].item()}"
    )
    return Finding(where, problem, wanted, error, tolerance, of_largest, count / wrong.numel())


def remark_on(expected: Tensor) -> str | None:
    """Why agreeing with a tensor shows little, if it does."""
    if not expected.numel() or expected.is_meta or expected.is_nested:
        return None
    values = as_reals(expected).flatten()
    if values.isnan().all():
        return "is all NaN"
    is_constant = len(values) > 1 and (values == values[0]).all()
    return f"is constant: all its values are {values[0].item()}" if is_constant else None


def as_reals(tensor: Tensor) -> Tensor:
    tensor = (tensor.dequantize() if tensor.is_quantized else tensor).detach().to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _are_within(errors: Tensor, bounds: Tensor) -> bool:
    """A bound covers two errors at most, so that one ill-conditioned value excuses no tensor.
    Either tensor may be left in another order."""
    own, allowed = (x.numpy(force=True).ravel("K") for x in (errors, bounds))
    own.sort()  # torch would make indices too, several times the size of the values
    allowed.sort()
    every_other = own[::-2]
    return bool((every_other <= allowed[::-1][: len(every_other)]).all())
