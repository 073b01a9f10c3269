"""From a captured graph to built programs: choose the backend, run the passes, partition."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import fx

from acc import acc_ops, arguments
from acc.errors import AccError, BuildError, PassError, UnsupportedOpError
from acc.ir import facts, metadata
from acc.ir.source import Source
from acc.traced import TracedModule
from lowering.artifact.recipe import Settings
from lowering.build import partition
from lowering.build.outputs import prepare_outputs
from lowering.build.report import Report, report_on
from lowering.build.stitch import Stitched
from lowering.kit.backend import Backend, NoCompilerError
from lowering.kit.discovery import find_backend
from passes import PassManager, default_pipeline, rewrite_pass
from passes.core.rewrite import Refusal, require, restricted_by
from passes.core.text import format_type
from passes.optimize import widening
from passes.optimize.calibration import calibrate_layers, tuning_of
from passes.optimize.cleanup import merge_common_subexpressions
from passes.optimize.filters import count_filters
from passes.optimize.narrowing import Choice, narrow_layers
from passes.optimize.quantized import unpack_quantized
from passes.shapes.expectation import expect_sizes

progress = logging.getLogger("acc.progress")  # at INFO: the stage that is starting

_NATIVE_BACKENDS = ("cpu", "cuda")  # each is named after its device


@dataclass(frozen=True)
class Built:
    optimized: TracedModule
    stitched: Stitched
    report: Report


def build(graph: TracedModule, backend: Backend, settings: Settings, dynamic_shapes: Any) -> Built:
    """`graph` is edited in place."""
    manager = run_passes(graph, backend, settings, dynamic_shapes)
    refusal = refusals_under(backend, settings)
    if backend.sizes != "any":
        expect_sizes(graph)

    plan = partition.plan(
        graph, backend, refusal, settings.min_partition_size, thrifty=settings.fallback
    )
    if plan.reasons and not settings.fallback:
        raise _unsupported(plan, backend)
    for each in plan.partitions:
        each.precision = settings.precision
    report = report_on(graph, plan, backend.name)
    if manager.dump is not None:
        Path(manager.dump, "report.txt").write_text(f"{report}\n", encoding="utf-8")
    progress.info("building %d partition(s) for %s", len(plan.partitions), backend.name)
    stitched = Stitched(graph, plan, backend)
    notes = dict.fromkeys(note for builder in stitched.builders for note in builder.notes)
    return Built(graph, stitched, replace(report, notes=tuple(notes)))


def run_passes(
    graph: TracedModule, backend: Backend, settings: Settings, dynamic_shapes: Any
) -> PassManager:
    progress.info("optimizing %d nodes", len(graph.graph.nodes))
    manager = pipeline(backend, settings, dynamic_shapes)
    manager.dump = os.environ.get("ACC_DUMP") or None
    with restricted_by(refusals_under(backend, settings)):
        manager.run_in_place(graph)
    return manager


def refusals_under(backend: Backend, settings: Settings) -> Refusal:
    return partition.refusals(backend, settings.leave_to_pytorch, defers=settings.fallback)


def pipeline(backend: Backend, settings: Settings, dynamic_shapes: Any) -> PassManager:
    manager = default_pipeline(dynamic_shapes=dynamic_shapes, keep_checks=settings.keep_checks)
    if backend.decompositions:
        decompose = rewrite_pass("decompose", list(backend.decompositions.values()))
        manager.insert(decompose, before="fuse_epilogues")
    if backend.widens_halves:
        manager.insert(widening.widen_bfloat16, after="recognize")
        manager.insert(widening.widen_products, after="fuse_epilogues")
    if acc_ops.whole_linear in backend.converters:
        manager.insert(unpack_quantized(settings.leave_to_pytorch), after="fuse_epilogues")
    if acc_ops.nonzero_static in backend.converters and backend.sizes == "symbolic":
        manager.insert(count_filters, before="remove_dead_code")
        manager.insert(merge_common_subexpressions, after="count_filters")
    for each in backend.passes:
        manager.insert(each)
    if backend.format_for and settings.precision in backend.precisions:
        manager.insert(narrow_layers(functools.partial(_format_for, backend, settings)))
        if settings.tunings:
            manager.insert(calibrate_layers(settings.tunings))
    if backend.widens_halves and backend.format_for and settings.precision not in ("fp32", "bf16"):
        choose = functools.partial(_own_format, backend, settings)
        manager.insert(narrow_layers(choose, only=lambda layer: bool(widening.own_format(layer))))
    if settings.edit_passes is not None:
        try:
            settings.edit_passes(manager)
        except AccError:
            raise
        except Exception as error:
            raise PassError(f"edit_passes failed: {error!r}", Source.of_caller()) from error
    manager.insert(prepare_outputs)
    return manager


def _own_format(backend: Backend, settings: Settings, layer: fx.Node) -> Choice:
    return _format_for(backend, replace(settings, precision=widening.own_format(layer)), layer)


def _format_for(backend: Backend, settings: Settings, layer: fx.Node) -> Choice:
    assert backend.format_for and settings.precision
    refusal = partition.refusals(backend, settings.leave_to_pytorch)(layer)
    require(refusal is None, str(refusal))
    format = backend.format_for(layer, settings.precision)
    if settings.tunings and (wider := tuning_of(layer, settings.tunings).precision):
        require(wider in backend.precisions, "max_error keeps it wide")
        return backend.format_for(layer, wider)
    return format


def choose_backend(settings: Settings, devices: set[str], *, is_cached: bool = False) -> Backend:
    """`devices` are the types of those that the inputs are on. Code that `is_cached` needs no
    compiler."""
    backend, devices = settings.backend, devices or {"cpu"}
    if not isinstance(backend, str | Backend):
        raise arguments.usage_error(
            f"backend is a {type(backend).__name__}", 'pass a name, such as "cpu"'
        )
    if backend == "auto":
        chosen = _automatic(devices, settings.precision, is_cached)
    else:
        chosen = backend if isinstance(backend, Backend) else find_backend(backend)
        _check_available(chosen, is_cached)
    if chosen.devices is not None and devices.isdisjoint(chosen.devices):
        raise arguments.usage_error(
            f"the {chosen.name} backend takes tensors on {' or '.join(chosen.devices)}, and the "
            f"sample is on {' and '.join(sorted(devices))}",
            'move the model and the sample, or use backend="auto"',
        )
    if settings.precision not in (None, "fp32", *chosen.precisions):
        offered = ", ".join(map(repr, (None, *chosen.precisions)))
        offered += "" if chosen.precisions else ', or use backend="cpu"'
        raise arguments.usage_error(
            f"the {chosen.name} backend has no precision {settings.precision!r}",
            f"choose from {offered}",
        )
    return chosen


def _check_available(backend: Backend, is_cached: bool) -> None:
    with contextlib.suppress(NoCompilerError) if is_cached else contextlib.nullcontext():
        backend.check_available()


def _automatic(devices: set[str], precision: str | None, is_cached: bool) -> Backend:
    # A model on an accelerator often takes lengths or offsets on the CPU as well.
    name, *others = sorted(devices - {"cpu"}) or ["cpu"]
    try:
        if others or name not in _NATIVE_BACKENDS:
            raise BuildError(f"there is no native backend for {' and '.join(sorted(devices))}")
        backend = find_backend(name)
        _check_available(backend, is_cached)
    except BuildError as error:
        return _second_best(devices, precision, error)
    return backend


def _second_best(devices: set[str], precision: str | None, error: BuildError) -> Backend:
    backend, speed = find_backend("reference"), "no faster than PyTorch"
    if devices == {"cpu"}:
        with contextlib.suppress(BuildError):
            (onnx := find_backend("onnx")).check_available()
            backend, speed = onnx, "slower than native code"
    if precision not in (None, "fp32", *backend.precisions):
        raise error
    warnings.warn(f"using the {backend.name} backend, which is {speed}: {error}", stacklevel=5)
    return backend


def _unsupported(plan: partition.Plan, backend: Backend) -> UnsupportedOpError:
    node, reason = partition.first_refusal(plan.reasons)
    return UnsupportedOpError(
        f"the {backend.name} backend cannot lower {metadata.target_name(node)} "
        f"{format_type(node)}: {reason}",
        facts.source[node],
        "pass fallback=True, so that PyTorch runs it",
    )
