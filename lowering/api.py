"""The ways in: `optimize` speeds up a model in place; `lower` and `load` give a faster module."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

from torch import nn

from acc import arguments
from acc.capture.options import Options
from lowering.artifact import archive
from lowering.artifact.recipe import Recipe, Settings
from lowering.build.pipeline import progress
from lowering.kit.backend import Backend
from lowering.kit.forking import threads_that_exist
from lowering.runtime import making
from lowering.runtime.adaptive import stand_in
from lowering.runtime.adaptive.module_site import Optimization, plain
from lowering.runtime.adaptive.statistics import Stats
from lowering.runtime.keywords import NeutralKeywords
from lowering.runtime.module import LoweredModule
from lowering.runtime.notices import at_work, warn_if_mostly_pytorch
from lowering.runtime.reads import Reads
from lowering.runtime.rebuilding import rebuilt
from lowering.runtime.refit import state_keys
from lowering.runtime.store import WeightStore
from lowering.tuning import tune
from passes import PassManager

Model = TypeVar("Model", bound=Callable[..., Any])


def optimize(
    model: Model,
    *,
    backend: str | Backend = "auto",
    precision: str | None = None,
    calibration: Iterable[Any] | Callable[[], object] | None = None,
    max_error: float | None = None,
) -> Model:
    """Speed up a module in place, and return it. It is built from the calls that it then gets.

    Every call gives what the model would give at that moment, and none is refused: what cannot
    run natively runs in PyTorch, and `stats` says why. A function is returned wrapped.

    Args:
        backend: A name or a `Backend`. "auto" follows the device of each call.
        precision: A lower precision to compute in, if the backend offers it.
        calibration: Real calls of the model, as for `lower`. They are run now.
        max_error: A bound on the error on each of those calls, as for `lower`. A layer that they
            do not reach stays wide.
    """
    optimization = Optimization(Settings(backend, precision))
    stand_in.check_model(model)
    making.check_backend(model, optimization.settings)
    with plain(), threads_that_exist():
        if request := tune.Request.checked(model, precision, calibration, max_error):
            with at_work("calibrating the model"):
                tune.tune_optimization(model, optimization, request)
    if not isinstance(model, nn.Module):
        function = model.__wrapped__ if isinstance(model, stand_in.StandIn) else model
        return cast(Model, stand_in.StandIn(function, optimization))
    stand_in.cover(restore(model), optimization)
    return model


def restore(model: Model) -> Model:
    """Undo `optimize`, and free what it built. Returns the model."""
    for each in stand_in.stand_ins_of(model).values():
        each.retire()
    return model


def stats(model: Callable[..., Any]) -> Stats:
    """The native calls, eager calls and builds of an optimized model. Print it for the reasons."""
    return Stats.of(stand_in.sites_of(model))


@making.without_collections()
@threads_that_exist()
def lower(
    model: Callable[..., Any],
    sample_inputs: Any,
    *,
    sample_kwargs: Mapping[str, Any] | None = None,
    backend: str | Backend = "auto",
    dynamic_shapes: Any = None,
    precision: str | None = None,
    calibration: Iterable[Any] | Callable[[], object] | None = None,
    max_error: float | None = None,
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
            True frees every size that the model does not pin.
        precision: A lower precision to compute in, if the backend offers it.
        calibration: Real calls, spelled as for `compare`, that make a narrow precision more exact.
            Or a function that makes some, such as `lambda: model.encode(texts)`.
        max_error: Keep the most sensitive layers wider, until ‖result - eager‖ / ‖eager‖ is at
            most this on each calibration call, or else on the sample.
        fallback: If false, refuse the model unless the backend converts every op.
        keep_checks: Keep the model's `assert`s and `raise`s on tensor values.
        verify: Run the result once on the sample, and compare it with eager.
        min_partition_size: Leave smaller runs of convertible ops to PyTorch.
        leave_to_pytorch: Acc ops that the backend must not take.
        leaf_module_list: Classes that are not traced, and run in PyTorch as they are.
        edit_passes: Called with the `PassManager` before it runs, to insert or remove passes.
    """
    model, args, kwargs = arguments.prepare(model, sample_inputs, sample_kwargs)
    leaves = arguments.classes("leaf_module_list", leaf_module_list)
    settings = making.checked_settings(
        backend, precision, fallback, keep_checks, min_partition_size, leave_to_pytorch, edit_passes
    )
    chosen = making.backend_for(model, (args, kwargs), settings)
    with plain():
        request = tune.Request.checked(model, precision, calibration, max_error)
    options, reads = Options(leaves=leaves, rewrite_all=True), Reads(model, ignored=["training"])
    with plain(), at_work("lowering the model"):
        traced = making.trace(model, args, kwargs, replace(options, observer=reads.observer))
        making.settle(reads, traced.graph, written=False)
        keys = state_keys(model, traced.graph)
        variant = making.variant_of(
            traced.graph, chosen, settings, dynamic_shapes, WeightStore(), keys
        )
        if request:
            sample = args, kwargs
            variant = tune.tuned_variant(model, sample, variant, traced.written, options, request)
        if verify:
            making.verify_variant(model, variant, (args, kwargs), traced.written)
    warn_if_mostly_pytorch(variant.code.built, settings)

    def retrace(model: Any, args: list[Any], kwargs: dict[str, Any]) -> Recipe:
        with plain():
            return making.recipe_of(making.trace(model, args, kwargs, options).graph, settings)

    return LoweredModule(variant, reads, NeutralKeywords(variant.recipe, model, retrace))


@making.without_collections()
def load(
    path: str | os.PathLike[str],
    *,
    types: Collection[type] = (),
    backend: str | Backend | None = None,
    edit_passes: Callable[[PassManager], object] | None = None,
) -> LoweredModule:
    """Build, for this machine, the model that `LoweredModule.save` wrote.

    Nothing is unpickled, and nothing that the file names is imported or run.

    Args:
        types: The model's own classes of arguments and results. A result of any other class,
            such as a `ModelOutput`, is returned as a `Record`.
        backend: In place of the one that it was lowered for. A plug-in must be named here.
        edit_passes: What was given to `lower`, if anything was: a file holds no code.
    """
    classes = arguments.classes("types", types)
    making.check_edit_passes(edit_passes)
    progress.info("reading %s", path)
    with threads_that_exist():
        recipe = archive.read(path, classes, backend, edit_passes)
    with archive.blamed(path, has_edited_passes=edit_passes is not None):
        return LoweredModule(rebuilt(recipe))
