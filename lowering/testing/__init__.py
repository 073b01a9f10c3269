"""A test of every converter of a backend against eager, in one line of a pytest file:

test_converters = converter_tests(my_backend)
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from acc import acc_ops, acc_tracer, agreement
from acc.arguments import usage_error
from acc.ir import structure
from acc.ir.registry import OPS, Trait
from lowering.api import lower
from lowering.kit.backend import Backend
from lowering.kit.discovery import find_backend
from lowering.kit.fallback import FallbackWarning
from lowering.testing import registered
from lowering.testing.samples import Sample, samples_of
from passes import PassManager

__all__ = ["check_converter", "converter_tests"]

_NEEDED_PASSES = ("infer_shapes", "functionalize")
_TRACED_AWAY = (acc_ops.tuple_construct,)  # a graph uses the parts, so no call can reach it
_FOLDED_IF_STATIC = (acc_ops.full, acc_ops.arange, acc_ops.linspace, acc_ops.tensor)


Op = Callable[..., Any]
Calls = Sequence[Mapping[str, Any]]
_NAN, _INFINITY, _DYNAMIC = _KINDS = ("NaN", "infinity", "dynamic sizes")


def converter_tests(
    backend: Backend | str,
    *,
    exclude: Collection[Op] = (),
    samples: Mapping[Op, Calls] | None = None,
    waive: Mapping[str | tuple[Op, str], str] | None = None,
) -> Callable[..., None]:
    """A pytest test with a case for each acc op that the backend has a converter for.

    A case fails if the converter takes none of the op's samples, since nothing was then checked.

    Args:
        exclude: Ops that you test yourself.
        samples: More calls of some ops, each as its keywords. A weight is an `nn.Parameter`.
        waive: The reason for leaving out "NaN", "infinity" or "dynamic sizes", for every op or, by
            `(op, kind)`, for one. Each is reported as a skipped case.
    """
    import pytest

    chosen = backend if isinstance(backend, Backend) else find_backend(backend)
    given, waivers = samples or {}, _checked(waive)
    left_out = {*exclude, *_TRACED_AWAY, *(_FOLDED_IF_STATIC if chosen.sizes == "static" else ())}
    cases = [
        pytest.param(op, id=OPS[op].name)
        for op in dict.fromkeys((*chosen.converters, *given))
        if op not in left_out and (samples_of(op) or op in given or OPS[op].traits & Trait.FOREIGN)
    ]
    for (op, kind), reason in waivers.items():
        name = f"{OPS[op].name} with {kind}" if op else kind
        cases.append(pytest.param(op, id=name, marks=pytest.mark.skip(f"{name}: {reason}")))

    @pytest.mark.parametrize("op", cases)
    def test_converter(op: Op) -> None:
        if not check_converter(chosen, op, samples=given.get(op, ()), waive=waive):
            tried = "".join(f"\n  {sample}" for sample in _samples(op, given.get(op, ())))
            raise AssertionError(
                f"the converter takes none of the samples:{tried or ' there are none'}\n"
                "  next: give calls that it takes, as samples={op: [keywords]}"
            )

    return test_converter


def check_converter(
    backend: Backend,
    op: Op,
    *,
    samples: Calls = (),
    waive: Mapping[str | tuple[Op, str], str] | None = None,
) -> int:
    """Run the samples of `op` that the backend takes, and return how many there were.

    Each runs on ordinary values and again with NaN and infinities, and at another batch size if
    the backend takes dynamic sizes. Raises `AssertionError` at the first that differs from eager.
    """
    waived = {kind for waived_op, kind in _checked(waive) if waived_op in (None, op)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* of the work is left to PyTorch")
        warnings.simplefilter("error", FallbackWarning)  # PyTorch's result would prove nothing
        if backend.devices is None or "cpu" in backend.devices:
            return sum(_check(backend, sample, waived) for sample in _samples(op, samples))
        with torch.device(backend.devices[0]):
            runnable = filter(_has_kernel, _samples(op, samples))
            return sum(_check(backend, sample, waived) for sample in runnable)


def _has_kernel(sample: Sample) -> bool:
    """Eager has no products of integers on a GPU, for one."""
    try:
        sample.model()(*sample.inputs())
    except NotImplementedError:
        return False
    return True


def _samples(op: Op, given: Calls) -> list[Sample]:
    own = [sample for call in given for sample in registered.like(op, call)]
    can_guess = not given and OPS[op].traits & Trait.FOREIGN
    return [*samples_of(op), *own, *(registered.guessed(op) if can_guess else ())]


def _checked(waive: Mapping[Any, str] | None) -> dict[tuple[Op | None, str], str]:
    waivers = {}
    for key, reason in waive.items() if isinstance(waive, Mapping) else ():
        op, kind = key if isinstance(key, tuple) and len(key) == 2 else (None, key)
        if (
            kind in _KINDS
            and (op is None or op in OPS)
            and isinstance(reason, str)
            and reason.strip()
        ):
            waivers[op, kind] = reason
    if len(waivers) != len(waive or ()):
        hint = f'give a reason for each kind, as {{"NaN": "why"}}; the kinds are {_KINDS}'
        raise usage_error(f"waive is {waive!r}", hint)
    return waivers


def _only_needed(manager: PassManager) -> None:
    """No pass may turn the op under test into another."""
    for name in dict.fromkeys(each.name for each in reversed(manager.passes)):
        if name not in _NEEDED_PASSES:
            manager.remove(name)


def _check(backend: Backend, sample: Sample, waived: Collection[str]) -> bool:
    model = sample.model()
    step = agreement.quantization_step(acc_tracer.trace(model, sample.inputs()).graph)
    converted = False
    may_vary = backend.sizes != "static" and sample.is_batched and _DYNAMIC not in waived
    for dynamic in (False, True)[: 1 + may_vary]:
        lowered = lower(
            model,
            sample.inputs(),
            backend=backend,
            dynamic_shapes=sample.dynamic_shapes() if dynamic else None,
            verify=False,
            edit_passes=_only_needed,
        )
        if not any(op.op == OPS[sample.op].name for ops in lowered.report.partitions for op in ops):
            continue
        converted = True
        batch = 3 if dynamic else 2
        for inputs in (sample.inputs(batch, seed=1), sample.inputs(batch, seed=2, special=True)):
            if waived:
                inputs = [_without(waived, x) if x.is_floating_point() else x for x in inputs]
            outcomes = []
            for candidate in (model, lowered):
                with torch.no_grad(), torch.random.fork_rng(devices=[]):
                    outcomes.append(agreement.outcome(candidate, [x.clone() for x in inputs], {}))
            for pair in zip(*map(structure.tensors_in, outcomes), strict=False) if waived else ():
                if pair[0].is_floating_point() and pair[0].shape == pair[1].shape:
                    made = _is_waived(pair[0], waived)  # as by the root of a negative number
                    for tensor in pair:
                        tensor.masked_fill_(made, 0)
            if problem := agreement.difference(*outcomes, slack=step):
                raise AssertionError(f"{sample}: {problem}")
    return converted


def _without(waived: Collection[str], values: Tensor) -> Tensor:
    return values.masked_fill(_is_waived(values, waived), 1)


def _is_waived(values: Tensor, waived: Collection[str]) -> Tensor:
    return values.isnan() & (_NAN in waived) | values.isinf() & (_INFINITY in waived)
