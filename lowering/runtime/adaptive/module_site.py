"""The site of a module or a function that `optimize` was given, or of a module inside it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from acc.calls.stand_ins import module_behind
from acc.capture.options import Options
from acc.errors import TraceError
from acc.ir import structure
from lowering.artifact.recipe import ByWeight, MeasuredError, Settings
from lowering.kit import door
from lowering.kit.backend import Program
from lowering.runtime import making, verify
from lowering.runtime.adaptive import outside_effects
from lowering.runtime.adaptive.forms import Call
from lowering.runtime.adaptive.learned import (
    NEEDS_GRADIENT,
    Cause,
    Learned,
    Miss,
    needs_gradient,
    require_reusable,
)
from lowering.runtime.adaptive.site import Failure, Plan, Site
from lowering.runtime.adaptive.turns import Turns
from lowering.runtime.following import Follower
from lowering.runtime.module import LoweredModule
from lowering.runtime.notices import warn
from lowering.runtime.reads import Findings, Reads
from lowering.runtime.store import WeightStore
from lowering.runtime.variant import Variant
from passes.optimize.calibration import Tuning

IN_TRAINING = Miss(Cause.EAGER, "it is in training mode")
_NO_GRAD = (
    "a gradient would be recorded, so this call of an optimized model runs in PyTorch. For "
    "inference, call it under torch.no_grad() or torch.inference_mode()"
)
_EVAL = "an optimized model runs in PyTorch while it is in training mode. Call model.eval() first"


class _Thread(threading.local):
    is_plain = False  # inside a call that is eager's as a whole


thread = _Thread()


@contextlib.contextmanager
def plain() -> Iterator[None]:
    """Meanwhile, on this thread, every optimized module is the module that it was."""
    previous, thread.is_plain = thread.is_plain, True
    try:
        yield
    finally:
        thread.is_plain = previous


@dataclass(eq=False)
class Optimization:
    """What the modules of one optimized model share."""

    settings: Settings
    tunings: ByWeight = field(default_factory=ByWeight)
    measured: ByWeight | None = None  # under max_error: the weights that calibration reached
    errors: dict[str, MeasuredError] = field(default_factory=dict)  # on calibration, by path
    store: WeightStore = field(default_factory=WeightStore)
    turns: Turns = field(default_factory=Turns)
    _bindings: list[weakref.ref[_ModelBinding]] = field(default_factory=list)
    _said: set[str] = field(default_factory=set)

    def settings_for(self, objects: dict[str, Any]) -> Settings:
        """Under max_error, a layer whose error was never measured stays wide."""
        tunings = ByWeight(self.tunings)
        if self.measured is not None:
            unknown = (x for x in objects.values() if torch.is_tensor(x) and x not in self.measured)
            tunings.update((tensor, Tuning(precision="fp32")) for tensor in unknown)
        return tunings.applied_to(self.settings, objects)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warn(message)

    def bind(self, follower: Follower) -> _ModelBinding:
        binding = _ModelBinding(follower, self)
        self._bindings = [*(each for each in self._bindings if each()), weakref.ref(binding)]
        return binding

    def drop_stale_weights(self) -> None:
        """Or a variant that is not called would hold a packed copy of the old ones."""
        for binding in filter(None, (each() for each in self._bindings)):
            binding.follower.unload_if_stale()


@dataclass(eq=False)
class _ModelBinding:
    follower: Follower
    optimization: Optimization
    _loads: int = 1

    def program(self, subject: Any) -> tuple[Variant, Program] | Miss:
        program = self.follower.program_if_unchanged()
        if isinstance(program, Findings):
            return Miss(Cause.MODEL, f"{program} has changed")
        if (loads := self.follower.variant.loads) != self._loads:
            self._loads = loads
            self.optimization.drop_stale_weights()
        return self.follower.variant, program


class ModuleSite(Site):
    """Its subject is the function to stand in for: a module's `forward`, as a bound method."""

    def __init__(
        self, name: str, optimization: Optimization, before_parts: Callable[[], None]
    ) -> None:
        super().__init__(name)
        self.optimization, self._before_parts = optimization, before_parts

    def eager(self, subject: Any, call: Call) -> Any:
        with self.optimization.turns.shared(), plain():
            return subject(*call.args, **call.kwargs)

    def eager_in_parts(self, subject: Any, call: Call) -> Any:
        with self.optimization.turns.shared():
            self._before_parts()
            return subject(*call.args, **call.kwargs)

    def note_eager(self, miss: Miss) -> None:
        super().note_eager(miss)
        if miss is NEEDS_GRADIENT or (miss is IN_TRAINING and torch.is_grad_enabled()):
            self.optimization.warn_once("no_grad", _NO_GRAD)
        elif miss is IN_TRAINING:
            self.optimization.warn_once("eval", _EVAL)

    def obstacle(self, subject: Any, call: Call) -> Miss | None:
        if not torch.is_grad_enabled():
            return None
        module = module_behind(subject)
        weights = module.parameters() if module is not None else ()
        with contextlib.suppress(TraceError):
            if needs_gradient(weights) or needs_gradient(_tensors_of(call)):
                return NEEDS_GRADIENT
        return None

    def obstacle_to_building(self, subject: Any, call: Call) -> Miss | None:
        module = module_behind(subject)
        weights = [*module.parameters(), *module.buffers()] if module is not None else []
        if any(map(nn.parameter.is_lazy, weights)):
            return Miss(Cause.EAGER, "it has lazy layers with no weights yet")
        if any(isinstance(leaf, fx.Proxy) for leaf in structure.leaves((call.args, call.kwargs))):
            return Miss(Cause.EAGER, "torch.fx is tracing it")
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return Miss(Cause.EAGER, "a CUDA graph is being captured")
        for tensor in _tensors_of(call):
            if what := "a meta tensor" if tensor.is_meta else door.obstacle(tensor):
                return Miss(Cause.EAGER, f"an argument is {what}")
        return None

    def build(self, subject: Any, call: Call, plan: Plan) -> Learned | Failure:
        module = module_behind(subject)
        if module is not None and any(isinstance(m, LoweredModule) for m in module.modules()):
            return Failure(Miss(Cause.CALL, "it holds a lowered module"), is_the_models=True)
        function = plan.numbers.function(subject)

        @contextlib.contextmanager
        def observer() -> Iterator[None]:
            with reads.observer(), outside_effects.forbidden():
                yield

        with plain(), contextlib.ExitStack() as turn:
            turn.enter_context(self.optimization.turns.alone())
            reads = Reads(subject)
            try:
                sample = list(plan.numbers.arguments(call)), call.kwargs
                options = Options(observer=observer, unobserved=outside_effects.overlooked)
                traced = making.trace(function, *sample, options)
            except Exception as error:
                reads.settle(written=False)
                miss = Miss.of(Cause.CALL, error)
                return Failure(miss, isinstance(error, TraceError), reads.differ)
            try:
                making.settle(reads, traced.graph, written=True)
                turn.close()
                return self._learn(function, sample, traced, reads, plan)
            except Exception as error:
                miss, is_the_models = Miss.of(Cause.CALL, error), isinstance(error, TraceError)
        if not is_the_models:
            self.optimization.warn_once(
                "build",
                f"{self.name} could not be built, so it runs in PyTorch: {miss.why}. "
                "lowering.stats(model) has each such module",
            )
        return Failure(miss, is_the_models, reads.differ)

    def _learn(
        self, function: Any, sample: verify.Call, traced: making.Traced, reads: Reads, plan: Plan
    ) -> Learned:
        optimization, graph = self.optimization, traced.graph
        settings = optimization.settings_for(graph.objects())
        require_reusable(graph)
        backend = making.backend_for(function, sample, settings)
        sizes = plan.history.free_sizes(graph, plan.numbers)
        variant = making.variant_of(graph, backend, settings, sizes, optimization.store)
        binding = optimization.bind(Follower(variant, reads))
        learned = Learned(variant, binding, plan.form, plan.numbers)
        with optimization.turns.alone():
            making.verify_variant(function, variant, sample, traced.written)
        optimization.drop_stale_weights()
        return learned


def _tensors_of(call: Call) -> list[torch.Tensor]:
    return structure.tensors_in((call.args, call.kwargs))
