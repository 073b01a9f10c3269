"""A test of every converter of a backend against eager, in one line of a pytest file:

test_converters = converter_tests(my_backend)
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch

from acc import acc_ops, acc_tracer, agreement
from acc.ir.registry import OPS
from lowering.api import lower
from lowering.kit.backend import Backend
from lowering.kit.discovery import find_backend
from lowering.kit.fallback import FallbackWarning
from lowering.testing.samples import Sample, samples_of
from passes import PassManager

__all__ = ["check_converter", "converter_tests"]

_NEEDED_PASSES = ("infer_shapes", "functionalize")
_TRACED_AWAY = (acc_ops.tuple_construct,)  # a graph uses the parts, so no call can reach it
_FOLDED_IF_STATIC = (acc_ops.full, acc_ops.arange, acc_ops.linspace, acc_ops.tensor)


def converter_tests(
    backend: Backend | str, *, exclude: Collection[Callable[..., Any]] = ()
) -> Callable[..., None]:
    """A pytest test with a case for each built-in acc op that the backend has a converter for.

    A case fails if the converter takes none of the op's samples, since nothing was then checked.
    Test such a converter yourself, and name its op in `exclude`.
    """
    import pytest

    chosen = backend if isinstance(backend, Backend) else find_backend(backend)
    left_out = {*exclude, *_TRACED_AWAY, *(_FOLDED_IF_STATIC if chosen.sizes == "static" else ())}
    ops = [op for op in chosen.converters if samples_of(op) and op not in left_out]

    @pytest.mark.parametrize("op", ops, ids=[OPS[op].name for op in ops])
    def test_converter(op: Callable[..., Any]) -> None:
        if not check_converter(chosen, op):
            tried = "".join(f"\n  {sample}" for sample in samples_of(op))
            raise AssertionError(f"the converter takes none of the samples:{tried}")

    return test_converter


def check_converter(backend: Backend, op: Callable[..., Any]) -> int:
    """Run the samples of `op` that the backend takes, and return how many there were.

    Each runs on ordinary values and again with NaN and infinities, and at another batch size if
    the backend takes dynamic sizes. Raises `AssertionError` at the first that differs from eager.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)  # PyTorch's result would prove nothing
        if backend.devices is None or "cpu" in backend.devices:
            return sum(_check(backend, sample) for sample in samples_of(op))
        with torch.device(backend.devices[0]):
            return sum(_check(backend, sample) for sample in filter(_has_kernel, samples_of(op)))


def _has_kernel(sample: Sample) -> bool:
    """Eager has no products of integers on a GPU, for one."""
    try:
        sample.model()(*sample.inputs())
    except NotImplementedError:
        return False
    return True


def _only_needed(manager: PassManager) -> None:
    """No pass may turn the op under test into another."""
    for name in dict.fromkeys(each.name for each in reversed(manager.passes)):
        if name not in _NEEDED_PASSES:
            manager.remove(name)


def _check(backend: Backend, sample: Sample) -> bool:
    model = sample.model()
    step = agreement.quantization_step(acc_tracer.trace(model, sample.inputs()).graph)
    converted = False
    for dynamic in (False, True)[: 1 + (backend.sizes != "static" and sample.is_batched)]:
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
            outcomes = []
            for candidate in (model, lowered):
                with torch.no_grad(), torch.random.fork_rng(devices=[]):
                    outcomes.append(agreement.outcome(candidate, [x.clone() for x in inputs], {}))
            if problem := agreement.difference(*outcomes, slack=step):
                raise AssertionError(f"{sample}: {problem}")
    return converted
