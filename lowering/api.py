"""`lower`: from a model to a faster module that is called in the same way."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from acc import acc_tracer, metadata, structure
from acc.capture.recorder import Options
from acc.errors import BuildError, UnsupportedOpError, UsageError
from acc.registry import OPS
from acc.source import Source
from lowering import partition
from lowering import verify as verification
from lowering.discovery import find_backend
from lowering.kit import Backend
from lowering.outputs import prepare_outputs
from lowering.report import report_on
from lowering.runtime import LoweredModule
from lowering.stitch import Stitched
from passes import PassManager, default_pipeline, rewrite_pass
from passes.text import format_type

_BACKEND_OF_DEVICE = {"cpu": "cpu"}


def lower(
    model: Callable[..., Any],
    sample_inputs: Any,
    *,
    sample_kwargs: Mapping[str, Any] | None = None,
    backend: str | Backend = "auto",
    dynamic_shapes: Any = None,
    precision: str | None = None,
    fallback: bool = True,
    keep_checks: bool = False,
    verify: bool = True,
    min_partition_size: int = 1,
    leave_to_pytorch: Collection[Callable[..., Any]] = (),
    leaf_module_list: Collection[type] = (),
    edit_passes: Callable[[PassManager], object] | None = None,
) -> LoweredModule:
    """Trace, optimize and build `model` for calls like the sample.

    Args:
        model: A module, which is put in eval mode, or a function.
        sample_inputs: The positional arguments, as a list or tuple. A tensor means `[tensor]`.
        sample_kwargs: The keyword arguments.
        backend: A name or a `Backend`. "auto" follows the device of the sample.
        dynamic_shapes: The sizes that may vary between calls, spelled as in `torch.export`.
        precision: A lower precision to compute in, if the backend offers it.
        fallback: If false, refuse the model unless the backend converts every op.
        keep_checks: Keep the model's `assert`s and `raise`s on tensor values.
        verify: Run the result once on the sample, and compare it with eager.
        min_partition_size: Leave smaller runs of convertible ops to PyTorch.
        leave_to_pytorch: Acc ops that the backend must not take.
        leaf_module_list: Classes that are not traced, and run in PyTorch as they are.
        edit_passes: Called with the `PassManager` before it runs, to insert or remove passes.
    """
    model, args, kwargs = acc_tracer.prepare(model, sample_inputs, sample_kwargs)
    chosen = _choose(backend, structure.tensors_in((args, kwargs)), precision)
    if unknown := [op for op in leave_to_pytorch if op not in OPS]:
        hint = "name ops as in acc.acc_ops, such as acc_ops.relu"
        raise UsageError(
            f"leave_to_pytorch has {unknown[0]!r}, which is not an acc op", Source.of_caller(), hint
        )
    options = Options(leaves=tuple(leaf_module_list), rewrite_all=True, flat_outputs=True)
    graph, written = acc_tracer.record(model, args, kwargs, options)

    refusal = partition.refusals(chosen, leave_to_pytorch)
    graph.meta["accepts"] = lambda node: refusal(node) is None
    manager = _pipeline(chosen, dynamic_shapes, keep_checks)
    if edit_passes is not None:
        edit_passes(manager)
    manager.insert(prepare_outputs)
    manager.run_in_place(graph)
    del graph.meta["accepts"]

    plan = partition.plan(graph, chosen, refusal, min_partition_size)
    if plan.reasons and not fallback:
        raise _unsupported(plan, chosen)
    for each in plan.partitions:
        each.precision = precision
    lowered = LoweredModule(
        graph, Stitched(graph, plan, chosen), report_on(graph, plan, chosen.name)
    )
    if manager.dump is not None:
        Path(manager.dump, "report.txt").write_text(f"{lowered.report}\n", encoding="utf-8")
    if verify:
        verification.verify(model, lowered, graph, (args, kwargs), written)
    return lowered


def _choose(backend: str | Backend, tensors: list[torch.Tensor], precision: str | None) -> Backend:
    def refuse(what: str, hint: str) -> UsageError:
        return UsageError(what, Source.of_caller(), hint)

    devices = {tensor.device.type for tensor in tensors} or {"cpu"}
    if "meta" in devices:
        raise refuse(
            "the sample has a meta tensor", "lower with real inputs; acc.meta gives shapes"
        )
    if backend == "auto":
        chosen = _automatic(devices)
    else:
        chosen = backend if isinstance(backend, Backend) else find_backend(backend)
        chosen.check_available()
    if chosen.devices is not None and not devices <= set(chosen.devices):
        raise refuse(
            f"the {chosen.name} backend takes tensors on {' or '.join(chosen.devices)}, and the "
            f"sample is on {' and '.join(sorted(devices))}",
            'move the model and the sample, or use backend="auto"',
        )
    if precision not in (None, "fp32", *chosen.precisions):
        offered = ", ".join(map(repr, (None, *chosen.precisions)))
        raise refuse(
            f"the {chosen.name} backend has no precision {precision!r}", f"choose from {offered}"
        )
    return chosen


def _automatic(devices: set[str]) -> Backend:
    name = _BACKEND_OF_DEVICE.get(next(iter(devices))) if len(devices) == 1 else None
    try:
        if name is None:
            raise BuildError(f"there is no native backend for {' and '.join(sorted(devices))}")
        backend = find_backend(name)
        backend.check_available()
    except BuildError as error:
        warnings.warn(
            f"using the reference backend, which is no faster than PyTorch: {error}", stacklevel=4
        )
        return find_backend("reference")
    return backend


def _pipeline(backend: Backend, dynamic_shapes: Any, keep_checks: bool) -> PassManager:
    manager = default_pipeline(dynamic_shapes=dynamic_shapes, keep_checks=keep_checks)
    if backend.decompositions:
        decompose = rewrite_pass("decompose", list(backend.decompositions.values()))
        manager.insert(decompose, before="fuse_epilogues")
    for each in backend.passes:
        manager.insert(each)
    manager.dump = os.environ.get("ACC_DUMP") or None
    return manager


def _unsupported(plan: partition.Plan, backend: Backend) -> UnsupportedOpError:
    (node, reason), *others = plan.reasons.items()
    names = sorted({metadata.target_name(other) for other, _ in others})
    also = f"\n  also refused: {', '.join(names)}" if names else ""
    return UnsupportedOpError(
        f"the {backend.name} backend cannot lower {metadata.target_name(node)} "
        f"{format_type(node)}: {reason}{also}",
        node.meta["source"],
        "pass fallback=True, so that PyTorch runs it",
    )
