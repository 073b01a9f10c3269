"""The module that `lower` and `load` return."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from acc.calls import autocast
from acc.errors import UsageError
from acc.ir import facts, metadata
from acc.ir.registry import Trait, active
from acc.ir.source import Source
from lowering.artifact import archive
from lowering.artifact.export import export
from lowering.artifact.recipe import Recipe
from lowering.build.pipeline import Built, build, choose_backend, progress
from lowering.build.report import Report
from lowering.kit.weights import Weights, change_detector
from lowering.runtime import refit
from passes.core import derived


class LoweredModule(nn.Module):
    """Called as the model was, for inference, from any number of threads.

    It refers to the model's weights and owns what its backend made of them, which it makes again
    if one of them is changed in place. A deep copy or a pickle of it has weights of its own.
    """

    def __init__(self, recipe: Recipe, built: Built) -> None:
        super().__init__()
        self.training = False
        self._recipe = recipe
        self._start(built)

    def _start(self, built: Built) -> None:
        self._built, self._convention = built, built.optimized.convention
        nodes = built.optimized.graph.nodes
        self._writes_inputs = any(n in facts.input_index and may_change(n) for n in nodes)
        # Everything else is given detached weights, and so records nothing for autograd.
        self._reaches_parameters = any(
            metadata.traits(n) & Trait.OPAQUE or (n.op == "get_attr" and may_change(n))
            for n in nodes
        )
        self._lock = threading.Lock()
        self._load()

    def _load(self) -> None:
        progress.info("packing weights")
        weights = Weights(self._built.optimized)
        changed = change_detector(weights.sources)
        with torch.inference_mode(False), torch.no_grad():
            self._program = self._built.stitched.load(weights)
        self._weights_changed = changed

    @property
    def report(self) -> Report:
        """What runs where, and why."""
        return self._built.report

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if active.recording is not None:  # a model that contains this one is being traced
            return self._built.optimized(*args, **kwargs)
        convention = self._convention
        inputs, found = convention.enter(args, kwargs)
        if self._weights_changed():
            with self._lock:
                if self._weights_changed():
                    self._load()
        if convention.autocast or (torch.is_grad_enabled() and self._may_record(found.tensors)):
            return convention.leave(self._run_unrecorded(inputs, found.tensors), found)
        return convention.leave(self._program(*inputs), found)

    def _may_record(self, tensors: Sequence[Tensor]) -> bool:
        for tensor in tensors:
            if tensor.requires_grad:
                return True
        return self._reaches_parameters

    def _run_unrecorded(self, inputs: Sequence[Any], tensors: Sequence[Tensor]) -> Sequence[Any]:
        differentiated = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        if differentiated and self._writes_inputs:
            raise _inference_only("an argument requires a gradient, and one is changed in place by")
        with torch.no_grad(), autocast.switched(self._convention.autocast, on=False):
            outputs = self._program(*inputs)
        return refuse_backward(outputs, tensors) if differentiated else outputs

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph and the weights to one file for `load`, whole or not at all."""
        with self._lock:
            archive.write(path, self._recipe, self._changing_paths())

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the whole model in its backend's format, such as an .onnx file."""
        export(self._built.optimized, self._built.stitched.backend, path)

    def refit(self, state_dict: Mapping[str, Any], *, strict: bool = True) -> None:
        """Use these weights from now on. Nothing is compiled, and the model keeps its own.

        With `strict=False`, the weights that `state_dict` lacks stay as they are.
        """
        with self._lock:
            recipe, module = self._recipe, self._built.optimized
            changing = self._changing_paths()
            new = refit.replacements(
                recipe.keys, recipe.objects, changing, state_dict, strict=strict
            )
            try:
                _install(module, new)
                self._load()
            except BaseException:
                _install(module, {path: recipe.objects[path] for path in new})
                raise
            self._recipe = replace(recipe, objects=recipe.objects | new)

    def _changing_paths(self) -> set[str]:
        nodes = self._built.optimized.graph.find_nodes(op="get_attr")
        return {str(node.target) for node in nodes if may_change(node)}

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in (*vars(nn.Module()), "_recipe")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start(rebuild(self._recipe))

    def extra_repr(self) -> str:
        return self.report.summary

    def _apply(self, fn: Any, recurse: bool = True) -> LoweredModule:
        for pattern in self._convention.tensor_patterns():
            probe = torch.empty(0, dtype=pattern.dtype, device=pattern.device)
            if (fn(probe).dtype, fn(probe).device) != (probe.dtype, probe.device):
                raise UsageError(
                    "a lowered module cannot change its dtype or device",
                    Source.of_caller(),
                    "convert the model, then lower it",
                )
        return self


def rebuild(recipe: Recipe) -> Built:
    patterns = recipe.convention.tensor_patterns()
    devices = {pattern.device.type for pattern in patterns if pattern.device}
    backend = choose_backend(recipe.settings, devices)
    return build(recipe.captured(), backend, recipe.settings, recipe.dynamic_shapes())


def parts_of(lowered: LoweredModule) -> tuple[Recipe, Built]:
    """For the debugging tools."""
    if not isinstance(lowered, LoweredModule):
        raise UsageError(
            f"a {type(lowered).__name__} is not a lowered module",
            Source.of_caller(),
            "pass what `lower` or `load` returned",
        )
    return lowered._recipe, lowered._built


def may_change(node: fx.Node) -> bool:
    """Whether a call may write the memory of an input or a weight, or depend on its layout."""
    return node in derived.mutated or node in derived.in_place


def _install(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """The submodules of a graph are mere holders of its own, so the model is not touched."""
    for path, tensor in tensors.items():
        owner, _, name = path.rpartition(".")
        holder = module.get_submodule(owner)
        if hasattr(holder, name):
            delattr(holder, name)
        holder.register_buffer(name, tensor)


def _inference_only(what: str) -> UsageError:
    return UsageError(
        f"{what} a lowered module, which is for inference only",
        hint="train with the original model, or detach the lowered module's inputs or outputs",
    )


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: list[Tensor], *inputs: Tensor) -> Tensor:
        return output[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise _inference_only("a gradient was asked to flow through")


def refuse_backward(outputs: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
    """Without this, a gradient would silently leave out the path through the module."""
    if not (inputs := [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]):
        return outputs
    return [
        _NoBackward.apply([output], *inputs)
        if isinstance(output, Tensor) and (output.is_floating_point() or output.is_complex())
        else output
        for output in outputs
    ]
