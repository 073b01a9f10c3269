"""The module that `lower` and `load` return."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from acc.arguments import usage_error
from acc.calls import autocast
from acc.errors import GuardError
from acc.ir import rounding
from acc.ir.registry import activated, active
from acc.ir.source import Source
from acc.torch_private import Convertible, ambient
from acc.torch_private.raw_tensors import real_ops
from lowering.artifact import archive
from lowering.artifact.recipe import Recipe
from lowering.build.pipeline import Built
from lowering.build.report import Report
from lowering.export.one_file import export
from lowering.kit import door
from lowering.kit.forking import threads_that_exist
from lowering.kit.rounded import Rounded
from lowering.runtime import refit
from lowering.runtime.following import Follower
from lowering.runtime.gradients import inference_only
from lowering.runtime.keywords import NeutralKeywords
from lowering.runtime.notices import warn
from lowering.runtime.reads import Reads
from lowering.runtime.rebuilding import rebuilt
from lowering.runtime.store import WeightStore
from lowering.runtime.variant import LOADING, Variant


class LoweredModule(Convertible):
    """Called as the model was, for inference, from any number of threads.

    It refers to the model's weights and owns what its backend made of them, which it makes again
    if they change. A deep copy or a pickle of it has weights of its own.
    """

    def __init__(
        self, variant: Variant, reads: Reads | None = None, keywords: NeutralKeywords | None = None
    ) -> None:
        super().__init__()
        self.training = False
        self._start(variant, reads, keywords)

    def _start(
        self, variant: Variant, reads: Reads | None = None, keywords: NeutralKeywords | None = None
    ) -> None:
        self._variant, self._keywords = variant, keywords or NeutralKeywords(variant.recipe)
        self._follower = follower = Follower(variant, reads) if reads else None
        self._program = follower.program_as_traced if follower else variant.program

    @property
    def report(self) -> Report:
        """What runs where, and why."""
        return replace(self._variant.code.built.report, error=self._variant.recipe.error)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if ambient.is_under_dynamo():  # it would compile the code that reads memory by address
            return self._forward_without_dynamo(*args, **kwargs)
        variant = self._variant
        if active.recording is not None:  # a model that contains this one is being traced
            return self._run_in_pytorch(args, kwargs)
        try:
            inputs, found = variant.convention.enter(args, kwargs)
        except GuardError:
            if len(fewer := self._keywords.without(kwargs)) == len(kwargs):
                raise
            return self.forward(*args, **fewer)
        for tensor in found.tensors:
            if door.obstacle(tensor):
                self._check_stand_ins(found.tensors)
        if ambient.is_intercepted() and self._must_show_its_ops(found.tensors):
            return self._run_in_pytorch(args, kwargs)
        if ambient.is_transformed() or rounding.is_off():  # ops mean something else meanwhile
            return self._run_in_pytorch(args, kwargs)
        return variant.run(self._program(), inputs, found)

    _forward_without_dynamo = ambient.without_dynamo(forward)

    def _run_in_pytorch(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with real_ops(), activated(None):
            self._require_weights("run op by op")
        return self._variant.code.built.optimized(*args, **self._keywords.without(kwargs))

    def _require_weights(self, purpose: str) -> None:
        """Have the recipe and the graph refer to the weights that a call would use."""
        if self._follower:
            self._follower.require_weights(purpose)

    def _check_stand_ins(self, tensors: Sequence[Tensor]) -> None:
        """A subclass that the model was traced with goes to PyTorch's ops alone."""
        for tensor, pattern in zip(
            tensors, self._variant.convention.tensor_patterns(), strict=True
        ):
            if pattern.cls is Tensor and (what := door.obstacle(tensor)):
                raise GuardError(
                    f"an argument is {what}, which native code cannot read",
                    Source.of_caller(),
                    "pass ordinary tensors, or call the model itself",
                )

    def _must_show_its_ops(self, tensors: Sequence[Tensor]) -> bool:
        if torch.jit.is_tracing() or ambient.is_faking():
            tool = "torch.jit.trace" if torch.jit.is_tracing() else "a FakeTensorMode"
            raise usage_error(
                f"{tool} cannot see into a lowered module", "give it the model itself"
            )
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise inference_only("a tangent was given to")
        return ambient.is_making_a_graph()

    def save(self, path: str | os.PathLike[str], *, full_weights: bool = False) -> None:
        """Write the graph and the weights to one file for `load`, whole or not at all.

        Under a `precision`, narrow layers' weights are saved narrow, unless `full_weights` is set.
        """
        recipe, code = self._recipe_now("saved"), self._variant.code
        is_rounded = any(isinstance(each, Rounded) for each in recipe.objects.values())
        if full_weights and is_rounded:
            raise usage_error(
                "the full weights cannot be saved: the model's file had only narrow ones",
                "first refit it with the model's state dict",
            )
        is_narrow = is_rounded or (recipe.settings.precision is not None and not full_weights)
        with threads_that_exist(), autocast.switched(autocast.settings(), on=False):
            archive.write(path, recipe, code.changing, code.built.optimized if is_narrow else None)

    @threads_that_exist()
    def export(
        self, path: str | os.PathLike[str], *, name: str | None = None, target: str | None = None
    ) -> None:
        """Write the whole model in its backend's format: an .onnx file, or on cpu a folder with a
        C library that needs neither Python nor torch.

        Args:
            name: Of the library, and the prefix of its names. By default, the folder's.
            target: Its instruction set, such as "avx2" or "neon". By default, this machine's.
        """
        self._require_weights("exported")
        self._program()
        built = self._variant.code.built
        backend = built.stitched.backend
        if backend.write_library and not str(path).endswith(".onnx"):
            with LOADING.held():
                return backend.write_library(self._variant.recipe, backend, path, name, target)
        if name is not None or target is not None:
            hint = 'leave them out, or lower with backend="cpu" and name a folder'
            raise usage_error("only a C library has a name and a target", hint)
        export(built.optimized, backend, path)

    @threads_that_exist()
    def refit(self, state_dict: Mapping[str, Any], *, strict: bool = True) -> None:
        """Use these weights from now on. Nothing is compiled, and the model keeps its own.

        With `strict=False`, the weights that `state_dict` lacks stay as they are.
        """
        with LOADING.held():
            variant = self._variant
            recipe, changing = variant.recipe, variant.code.changing
            new = refit.replacements(
                recipe.keys, recipe.objects, changing, state_dict, strict=strict
            )
            if new.keys() != recipe.keys.of_path.keys():
                self._require_weights("refitted in part")
            variant.use(new, WeightStore())  # so that even a write that was not seen is packed
            variant.recipe = replace(variant.recipe, error=None)
            self._start(variant, None, self._keywords)  # which lets go of the model

    def _recipe_now(self, purpose: str) -> Recipe:
        self._require_weights(purpose)
        self._program()  # which refuses a weight of another kind
        return replace(self._variant.recipe, neutral_keywords=self._keywords.all())

    def __getstate__(self) -> dict[str, Any]:
        state = {name: vars(self)[name] for name in vars(nn.Module())}
        return state | {"_recipe": self._recipe_now("copied")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start(rebuilt(vars(self).pop("_recipe")))

    def extra_repr(self) -> str:
        return self.report.summary

    def before_conversion(self, fn: Callable[[Tensor], Tensor]) -> None:
        for pattern in self._variant.convention.tensor_patterns():
            probe = torch.empty(0, dtype=pattern.dtype, device=pattern.device)
            if (fn(probe).dtype, fn(probe).device) != (probe.dtype, probe.device):
                raise usage_error(
                    "a lowered module cannot change its dtype or device",
                    "convert the model, then lower it",
                )


def variant_in(lowered: LoweredModule) -> Variant:
    """For the debugging tools."""
    if not isinstance(lowered, LoweredModule):
        raise usage_error(
            f"a {type(lowered).__name__} is not a lowered module",
            "pass what `lower` or `load` returned",
        )
    return lowered._variant


def parts_of(lowered: LoweredModule) -> tuple[Recipe, Built]:
    variant = variant_in(lowered)
    return variant.recipe, variant.code.built


def _warn_if_forward(owner: nn.Module, name: str, child: nn.Module) -> None:
    if name == "forward" and isinstance(child, LoweredModule):
        warn(
            "torch keeps a module that is assigned to `forward` as a child, and never calls it. "
            "To speed up a model in place, use lowering.optimize(model)"
        )


nn.modules.module.register_module_module_registration_hook(_warn_if_forward)
