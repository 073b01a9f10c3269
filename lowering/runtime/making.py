"""From a model and a call to a variant."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from acc import acc_tracer, arguments
from acc.calls.stand_ins import module_behind
from acc.capture.options import Options
from acc.ir import structure
from acc.ir.registry import OPS
from acc.traced import TracedModule
from lowering.artifact.recipe import Recipe, Settings, StateKeys, dynamic_sizes
from lowering.build.pipeline import build, choose_backend, progress
from lowering.kit.backend import Backend
from lowering.kit.discovery import find_backend
from lowering.runtime import accuracy, lockstep, verify
from lowering.runtime.reads import Reads
from lowering.runtime.rebuilding import loaded
from lowering.runtime.refit import location
from lowering.runtime.store import WeightStore
from lowering.runtime.variant import Code, Variant, install
from passes import PassManager
from passes.optimize.cleanup import remove_exceptions


@dataclass(frozen=True)
class Traced:
    graph: TracedModule
    written: list[Tensor]  # what a call changes in place


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Building makes many objects and little garbage. With transformers imported, one full
    collection takes as long as all the passes."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def checked_settings(
    backend: str | Backend = "auto",
    precision: str | None = None,
    fallback: bool = True,
    keep_checks: bool = False,
    min_partition_size: int = 1,
    leave_to_pytorch: Collection[Callable[..., Any]] = (),
    edit_passes: Callable[[PassManager], object] | None = None,
) -> Settings:
    if not isinstance(min_partition_size, int):
        what = f"min_partition_size is {min_partition_size!r}"
        raise arguments.usage_error(what, "pass a number of ops")
    check_edit_passes(edit_passes)
    left = arguments.listed(
        "leave_to_pytorch",
        leave_to_pytorch,
        "acc ops, such as acc_ops.relu",
        lambda value: callable(value) and value in OPS,
    )
    return Settings(
        backend, precision, bool(fallback), bool(keep_checks), min_partition_size, left, edit_passes
    )


def check_edit_passes(edit_passes: Any) -> None:
    if not (edit_passes is None or callable(edit_passes)):
        what = f"edit_passes is {edit_passes!r}"
        raise arguments.usage_error(what, "pass a function of the PassManager")


def check_backend(model: Callable[..., Any], settings: Settings) -> None:
    """Before there is a call. The model may yet be moved to the backend's device."""
    named = settings.backend
    backend = find_backend(named) if isinstance(named, str) and named != "auto" else named
    weight = next(model.parameters(), None) if isinstance(model, nn.Module) else None
    devices = [] if weight is None else [weight.device.type]
    if settings.precision is not None or named != "auto":
        choose_backend(settings, set(getattr(backend, "devices", None) or devices))


def backend_for(model: Callable[..., Any], call: Any, settings: Settings) -> Backend:
    """By the devices of the call's tensors, or of the model's if it is given none."""
    tensors = structure.tensors_in(call)
    weights = [] if (owner := module_behind(model)) is None else [*owner.parameters()]
    if any(tensor.is_meta for tensor in tensors):
        hint = "pass real inputs; acc.meta gives shapes"
        raise arguments.usage_error("the sample has a meta tensor", hint)
    if weights and all(weight.is_meta for weight in weights):
        raise arguments.usage_error(
            "the model's weights are meta tensors", "load its weights first"
        )
    return choose_backend(settings, {tensor.device.type for tensor in tensors or weights[:1]})


def trace(
    model: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], options: Options
) -> Traced:
    progress.info("tracing")
    return Traced(*acc_tracer.record(model, args, kwargs, replace(options, flat_outputs=True)))


def settle(reads: Reads, graph: TracedModule, *, written: bool) -> None:
    """Finish `reads`, and have the graph refer to the very tensors that the model does."""
    objects = graph.objects()
    leaves = [value for value in objects.values() if isinstance(value, nn.Module)]
    reads.settle([state.slot for state in graph.convention.state], leaves, written=written)
    read = {id(tensor): tensor for tensor in reads.tensors}
    if aliases := {p: v for p, v in objects.items() if isinstance(v, Tensor) and id(v) not in read}:
        places = {location(tensor): tensor for tensor in read.values()}
        install(graph, {p: places[at] for p, v in aliases.items() if (at := location(v)) in places})


def recipe_of(graph: TracedModule, settings: Settings, keys: StateKeys | None = None) -> Recipe:
    if not settings.keep_checks and settings.edit_passes is None:
        remove_exceptions.run(graph)  # now, so that the recipe holds none of the model's code
    return Recipe.of(graph, keys or StateKeys(), settings)


def variant_of(
    graph: TracedModule,
    backend: Backend,
    settings: Settings,
    dynamic_shapes: Any,
    store: WeightStore,
    keys: StateKeys | None = None,
) -> Variant:
    """`graph` is edited in place."""
    recipe = recipe_of(graph, settings, keys)
    code = Code(build(graph, backend, settings, dynamic_shapes), recipe.objects)
    return loaded(Variant(replace(recipe, dynamic=dynamic_sizes(graph)), code, store))


def verify_variant(
    model: Callable[..., Any], variant: Variant, call: verify.Call, written: list[Tensor]
) -> None:
    progress.info("verifying against eager")
    built, precision = variant.code.built, variant.recipe.settings.precision
    if lockstep.has_narrow_layers(built.optimized.graph):
        outcomes = lockstep.verify_narrow(model, variant, call, written)
        return None if precision is None else _note_error(variant, outcomes)
    if built.stitched.backend.format_for:
        precision = None  # no layer has taken it
    verify.verify(model, variant, built.optimized, precision, built.report.backend, call, written)


def _note_error(variant: Variant, outcomes: tuple[verify.Outcome, verify.Outcome]) -> None:
    """Unless calibration has, on calls that are more like the real ones."""
    if variant.recipe.error is None:
        eager, ours = map(accuracy.results_in, outcomes)
        error = accuracy.summary([accuracy.error_of(eager, ours, variant.code.built.optimized)])
        variant.recipe = replace(variant.recipe, error=error)
        accuracy.warn_if_large(error, variant.recipe.settings.precision)
