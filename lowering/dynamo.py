"""The entry point behind `torch.compile(model, backend="acc")`.

Dynamo has guarded the Python, and passes a model's weights as inputs. They are lowered as weights,
so that they are folded and packed. Modules of one class come with the same graph, and share its
code.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from acc import arguments
from acc.capture.options import Options
from acc.errors import TraceError
from acc.torch_private import is_module_state
from acc.torch_private.dynamo_graphs import symbolic_inputs
from lowering.kit.backend import Program
from lowering.runtime import making, verify
from lowering.runtime.adaptive.forms import Call
from lowering.runtime.adaptive.learned import Cause, Learned, Miss
from lowering.runtime.adaptive.module_site import plain
from lowering.runtime.adaptive.site import Failure, Plan, Site
from lowering.runtime.gradients import refuse_backward
from lowering.runtime.notices import warn
from lowering.runtime.refit import location
from lowering.runtime.store import WeightStore
from lowering.runtime.variant import Variant
from passes.shapes.dynamic import FreeSizes

_STORE = WeightStore()  # the graphs of one model are not told apart from those of another
_OWN_OPTIONS = ("verify", "dynamic_shapes", "leaf_module_list")


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are keyword arguments for `lower`, such as `{"backend": "onnx"}`.

    Every `mode` builds alike, since acc has nothing to trade against the time of a build.
    """
    site = _GraphSite(graph, example_inputs, dict(options or {}))
    weights, given = site.weights, site.given

    def run(*inputs: Any) -> Any:
        is_recording = torch.is_grad_enabled()
        with torch.no_grad():
            call = Call(tuple([inputs[at] for at in given]), {})
            outputs = site.call([inputs[at] for at in weights], call)
        return refuse_backward(outputs, inputs) if is_recording else outputs

    return run


class _GraphSite(Site):
    """Its subject is the list of a call's weights."""

    differentiable = False

    def __init__(
        self, graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]
    ) -> None:
        super().__init__("a graph of torch.compile")
        known = (*inspect.signature(making.checked_settings).parameters, *_OWN_OPTIONS)
        for name in options.keys() - known:
            raise arguments.usage_error(f"options has {name!r}", f"choose from {', '.join(known)}")
        self._own = {name: options.pop(name) for name in _OWN_OPTIONS if name in options}
        self._graph, self._settings = graph, making.checked_settings(**options)
        places = range(len(inputs))
        self.weights = [
            at
            for at in places
            if isinstance(inputs[at], nn.Parameter) or is_module_state(inputs[at])
        ]
        examples = symbolic_inputs(graph.graph)
        dims = {
            str(size): (at, dim)
            for at, example in enumerate(examples)
            if isinstance(example, Tensor) and at not in self.weights
            for dim, size in enumerate(example.shape)
        }
        # Dynamo passes each symbolic size as a number too. Read from its tensor, it stays a size.
        self._sizes = {
            at: dims[str(example)]
            for at, example in enumerate(examples)
            if isinstance(example, torch.SymInt) and str(example) in dims
        }
        self.given = [at for at in places if at not in self.weights and at not in self._sizes]
        tensors = [examples[at] for at in self.given if isinstance(examples[at], Tensor)]
        self._symbolic = {
            (index, dim)
            for index, example in enumerate(tensors)
            for dim, size in enumerate(example.shape)
            if isinstance(size, torch.SymInt)
        }

    def _function(self, weights: Sequence[Tensor]) -> Callable[..., Any]:
        forward, given, sizes = self._graph.forward, self.given, self._sizes
        constants = dict(zip(self.weights, weights, strict=True))

        def model(*args: Any) -> Any:
            values = constants | dict(zip(given, args, strict=True))
            values |= {at: values[tensor].shape[dim] for at, (tensor, dim) in sizes.items()}
            return forward(*(values[at] for at in range(len(values))))

        return model

    def eager(self, subject: Any, call: Call) -> Any:
        return self._function(subject)(*call.args)

    def build(self, subject: Any, call: Call, plan: Plan) -> Learned | Failure:
        weights, numbers = [weight.detach() for weight in subject], plan.numbers
        model = numbers.function(self._function(weights))
        sample: verify.Call = list(numbers.arguments(call)), {}
        chosen = making.backend_for(model, (sample, weights[:1]), self._settings)
        leaves = arguments.classes("leaf_module_list", self._own.get("leaf_module_list"))
        with plain():
            try:
                traced = making.trace(model, *sample, Options(leaves=leaves))
            except TraceError as error:
                if not self._settings.fallback:
                    raise
                warn(f"a graph of torch.compile runs in PyTorch: {error}")
                return Failure(Miss.of(Cause.CALL, error), is_the_models=True)
            sizes = plan.history.free_sizes(traced.graph, numbers).dims
            sizes |= {(index + len(numbers.paths), dim) for index, dim in self._symbolic}
            dynamic = self._own.get("dynamic_shapes") or FreeSizes(sizes)
            variant = making.variant_of(traced.graph, chosen, self._settings, dynamic, _STORE)
            if self._own.get("verify", True):
                making.verify_variant(model, variant, sample, traced.written)
        return Learned(variant, _WeightSets(variant, subject), plan.form, numbers)


class _WeightSets:
    """A variant of one build for each set of weights, for as long as the set lives."""

    def __init__(self, first: Variant, weights: Sequence[Tensor]) -> None:
        places = {location(weight): at for at, weight in enumerate(weights)}
        tensors = ((p, v) for p, v in first.recipe.objects.items() if isinstance(v, Tensor))
        self._places = {p: places[location(v)] for p, v in tensors if location(v) in places}
        self._sharing = _sharing(weights)
        self._first = first
        self._variants: dict[tuple[int, ...], tuple[Variant, list[Tensor]]] = {}

    def program(self, subject: Sequence[Tensor]) -> tuple[Variant, Program] | Miss:
        known = self._variants.get(key := tuple(map(id, subject)))
        if known is None or not all(map(Tensor.is_set_to, subject, known[1])):
            if _sharing(subject) != self._sharing:
                return Miss(Cause.MODEL, "other weights are tied")
            known = self._add(key, subject)
        return known[0], known[0].program()

    def _add(self, key: tuple[int, ...], weights: Sequence[Tensor]) -> tuple[Variant, list[Tensor]]:
        aliases = [weight.detach() for weight in weights]  # so that the model can be freed
        objects = self._first.recipe.objects | {p: aliases[at] for p, at in self._places.items()}
        variant = Variant(replace(self._first.recipe, objects=objects), self._first.code, _STORE)
        variant.program()
        self._first.unload()
        for weight in weights if key not in self._variants else ():
            weakref.finalize(weight, self._variants.pop, key, None).atexit = False
        self._variants[key] = variant, aliases
        return variant, aliases


def _sharing(weights: Sequence[Tensor]) -> list[int]:
    first: dict[Any, int] = {}
    return [first.setdefault(location(weight), at) for at, weight in enumerate(weights)]
