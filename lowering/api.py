"""`lower` and `load`: from a model, or a file, to a faster module that is called alike."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from acc import acc_tracer, arguments
from acc.arguments import usage_error
from acc.capture.options import Options
from acc.ir import structure
from acc.ir.registry import OPS
from lowering.artifact import archive
from lowering.artifact.recipe import Recipe, Settings, dynamic_sizes
from lowering.build.pipeline import build, choose_backend, progress
from lowering.kit.backend import Backend
from lowering.runtime import verify as verification
from lowering.runtime.module import LoweredModule, rebuild
from lowering.runtime.refit import state_keys
from passes import PassManager
from passes.optimize.cleanup import remove_exceptions


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Building makes many objects and little garbage. With transformers imported, one full
    collection takes as long as all the passes."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collections()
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
    model, args, kwargs = arguments.prepare(model, sample_inputs, sample_kwargs)
    if not isinstance(min_partition_size, int):
        raise usage_error(f"min_partition_size is {min_partition_size!r}", "pass a number of ops")
    if not (edit_passes is None or callable(edit_passes)):
        raise usage_error(f"edit_passes is {edit_passes!r}", "pass a function of the PassManager")
    left = arguments.listed(
        "leave_to_pytorch", leave_to_pytorch, "acc ops, such as acc_ops.relu", _is_op
    )
    leaves = arguments.classes("leaf_module_list", leaf_module_list)
    settings = Settings(
        backend, precision, bool(fallback), bool(keep_checks), min_partition_size, left, edit_passes
    )
    chosen = choose_backend(settings, _devices(model, structure.tensors_in((args, kwargs))))

    progress.info("tracing")
    options = Options(leaves=leaves, rewrite_all=True, flat_outputs=True)
    graph, written = acc_tracer.record(model, args, kwargs, options)
    if not keep_checks and edit_passes is None:
        remove_exceptions.run(graph)  # now, so that the recipe holds none of the model's code
    recipe = Recipe.of(graph, state_keys(model, graph), settings)
    built = build(graph, chosen, settings, dynamic_shapes)
    lowered = LoweredModule(replace(recipe, dynamic=dynamic_sizes(graph)), built)
    if verify:
        progress.info("verifying against eager")
        call = (args, kwargs)
        verification.verify(model, lowered, built.optimized, precision, chosen.name, call, written)
    return lowered


@_without_collections()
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
    progress.info("reading %s", path)
    recipe = archive.read(path, classes, backend, edit_passes)
    with archive.blamed(path):
        return LoweredModule(recipe, rebuild(recipe))


def _is_op(value: Any) -> bool:
    return callable(value) and value in OPS


def _devices(model: Callable[..., Any], tensors: list[Tensor]) -> set[str]:
    """The types of the sample's devices, or of the model's if it is given no tensor."""
    weights = [*model.parameters()] if isinstance(model, nn.Module) else []
    if any(tensor.is_meta for tensor in tensors):
        raise usage_error("the sample has a meta tensor", "pass real inputs; acc.meta gives shapes")
    if weights and all(weight.is_meta for weight in weights):
        raise usage_error("the model's weights are meta tensors", "load its weights first")
    return {tensor.device.type for tensor in tensors or weights[:1]}
