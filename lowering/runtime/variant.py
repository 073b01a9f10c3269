"""A built graph with its weights loaded: what `lower`, `optimize` and `torch.compile` all call."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from acc import acc_ops
from acc.calls import autocast
from acc.calls.convention import Convention
from acc.calls.patterns import Found
from acc.calls.unrolled import UnrolledConvention
from acc.errors import GuardError
from acc.ir import facts, metadata
from acc.ir.registry import Trait
from acc.torch_private.on_demand import OnDemand
from acc.torch_private.tables import tables_of
from lowering.artifact.recipe import Recipe
from lowering.build.partition import Place
from lowering.build.pipeline import Built, progress
from lowering.kit import door
from lowering.kit.backend import Program
from lowering.kit.forking import Lock, threads_that_exist
from lowering.kit.weights import Weights
from lowering.runtime.gradients import inference_only, refuse_backward
from lowering.runtime.stamps import WeightWatch
from lowering.runtime.store import WeightStore
from passes.core import derived

LOADING = Lock()  # variants of one build load through one graph, and all share the marks


class WeightError(GuardError):
    """A weight is no longer of the kind that the graph was built for."""


class _Loaded(NamedTuple):
    program: Program
    watch: WeightWatch


class Code:
    """A build, and what a call needs to know of it. Any number of variants may share one."""

    def __init__(self, built: Built, objects: Mapping[str, Any]) -> None:
        graph, places = built.optimized.graph, built.stitched.plan.places
        attributes = graph.find_nodes(op="get_attr")
        self.built, self.convention = built, built.optimized.convention
        self.changing = {str(node.target) for node in attributes if may_change(node)}
        self.writes_inputs = any(n in facts.input_index and may_change(n) for n in graph.nodes)
        # Everything else is given detached weights, and so records nothing for autograd.
        self.reaches_parameters = bool(self.changing) or any(
            metadata.traits(node) & Trait.OPAQUE for node in graph.nodes
        )
        self.kinds = {path: _kind(v) for path, v in objects.items() if isinstance(v, Tensor)}
        constants = [node for node in attributes if places[node] is Place.LOAD]
        taken = (Place.LOAD, Place.BACKEND)
        read = {n.target for n in constants if any(places[user] in taken for user in n.users)}
        self.read = self.kinds.keys() & read
        self.handed = self.kinds.keys() & {node.target for node in constants} - read
        # Eager's LSTM asks for writable pointers. That would clear a mark on every call, and torch
        # does not allow for two threads clearing one at once.
        recurrent = {n.target for n in constants if any(u.target is acc_ops.lstm for u in n.users)}
        self.compared = self.read & recurrent
        weakref.finalize(built, _release, built.optimized).atexit = False

    @functools.cached_property
    def unrolled(self) -> Convention:
        return UnrolledConvention.of(self.convention)


class Variant:
    """It packs its weights again when they change, and may be called from many threads."""

    def __init__(self, recipe: Recipe, code: Code, store: WeightStore) -> None:
        self.recipe, self.code, self._store = recipe, code, store
        self.loads = 0
        self._loaded: _Loaded | None = None

    @functools.cached_property
    def convention(self) -> Convention:
        """From its first use on, that of `code` must not change."""
        return self.code.unrolled

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs, found = self.convention.enter(args, kwargs)
        return self.run(self.program(), inputs, found)

    def program(self) -> Program:
        """For the weights as they are now."""
        loaded = self._loaded
        if loaded is None or loaded.watch.has_changed():
            with LOADING.held():
                loaded = self._loaded
                if loaded is None or loaded.watch.has_changed():
                    loaded = self._load(self.recipe.objects, self._store)
        return loaded.program

    def program_as_it_was(self) -> Program | None:
        """None if it may point to memory that is gone."""
        loaded = self._loaded
        return None if loaded is None or loaded.watch.has_moved() else loaded.program

    @property
    def is_stale(self) -> bool:
        return (loaded := self._loaded) is None or loaded.watch.has_changed()

    def weights(self) -> Weights:
        """For another program of its graph, which then shares the packed ones."""
        self.program()
        return self._store.weights_of(self.code.built.optimized, self.recipe.objects)

    def unload(self) -> None:
        self._loaded = None

    def use(self, tensors: Mapping[str, Tensor], store: WeightStore | None = None) -> None:
        """Take these weights, by path, in place of the present ones: all of them or none."""
        with LOADING.held():
            objects, store = self.recipe.objects | dict(tensors), store or self._store
            self._load(objects, store)
            self.recipe, self._store = replace(self.recipe, objects=objects), store

    def _load(self, objects: Mapping[str, Any], store: WeightStore) -> _Loaded:
        code, module = self.code, self.code.built.optimized
        tensors = {path: objects[path] for path in code.kinds}
        for path, tensor in tensors.items():
            self._admit(path, tensor)
        progress.debug("packing weights")
        install(module, tensors)
        try:
            with torch.inference_mode(False), torch.no_grad(), threads_that_exist():
                kinds = code.read, code.handed, code.compared
                watch = WeightWatch(*([objects[path] for path in paths] for paths in kinds))
                with watch.reading(), autocast.switched(autocast.settings(), on=False):
                    program = code.built.stitched.load(store.weights_of(module, objects))
        except BaseException:
            install(module, {path: self.recipe.objects[path] for path in tensors})
            raise
        self._loaded = loaded = _Loaded(program, watch)
        self.loads += 1
        return loaded

    def _admit(self, path: str, tensor: Tensor) -> None:
        built_for = self.code.kinds[path]
        if (now := _kind(tensor)) != built_for:
            raise WeightError(
                f"the weight {path} was {built_for} when it was lowered, and is now {now}",
                self.convention.defined_at,
                "lower the model again, or convert a copy of it",
            )

    def run(self, program: Program, inputs: Sequence[Any], found: Found) -> Any:
        """The rest of a call that `convention.enter` has taken."""
        convention = self.convention
        if convention.autocast or (torch.is_grad_enabled() and self._may_record(found.tensors)):
            return convention.leave(self._run_unrecorded(program, inputs, found.tensors), found)
        return convention.leave(program(*inputs), found)

    def _may_record(self, tensors: Sequence[Tensor]) -> bool:
        for tensor in tensors:
            if tensor.requires_grad:
                return True
        return self.code.reaches_parameters

    def _run_unrecorded(
        self, program: Program, inputs: Sequence[Any], tensors: Sequence[Tensor]
    ) -> Sequence[Any]:
        differentiated = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        if differentiated and self.code.writes_inputs:
            raise inference_only("an argument requires a gradient, and one is changed in place by")
        with torch.no_grad(), autocast.switched(self.convention.autocast, on=False):
            outputs = program(*inputs)
        return refuse_backward(outputs, tensors) if differentiated else outputs


def may_change(node: fx.Node) -> bool:
    """Whether a call may write the memory of an input or a weight, or depend on its layout."""
    return node in derived.mutated or node in derived.in_place


def _kind(tensor: Tensor) -> str:
    shape = "nested" if tensor.is_nested else list(tensor.shape)
    layout = "" if tensor.layout == torch.strided else f", {tensor.layout}"
    what = None if isinstance(tensor, OnDemand) else door.obstacle(tensor)
    obstacle = f", {what}" if what else ""
    return f"{tensor.dtype} {shape} on {tensor.device}{layout}{obstacle}"


def install(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """The submodules of a graph are mere holders of its own, so the model is not touched."""
    for path, tensor in tensors.items():
        owner, _, name = path.rpartition(".")
        holder = module.get_submodule(owner)
        if getattr(holder, name, None) is not tensor:
            if hasattr(holder, name):
                delattr(holder, name)
            holder.register_buffer(name, tensor)


def _release(module: nn.Module) -> None:
    """A graph is a cycle, which would keep the weights until the collector next runs."""
    for table in tables_of(module):
        table.clear()
