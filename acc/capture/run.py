"""One recorded call of a model."""

from __future__ import annotations

import inspect
import keyword
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from acc import arguments
from acc.calls import autocast
from acc.calls.convention import Convention, first_places, name_arguments, signature_of
from acc.calls.patterns import ContainerPattern, Pattern, ValuePattern, attributes_of, pattern_of
from acc.calls.results import Given, Literal, Template
from acc.calls.stand_ins import forward_of, module_behind
from acc.capture import patches
from acc.capture.options import Options
from acc.capture.python import reach, rewriter
from acc.capture.record import tracked
from acc.capture.record.listener import Checks
from acc.capture.record.origins import Origin
from acc.capture.record.recording_mode import RecordingMode
from acc.capture.record.replay import replay
from acc.capture.record.templates import template_of
from acc.capture.state.backups import Backups
from acc.capture.state.snapshot import Change, Snapshot
from acc.errors import TraceError
from acc.ir import metadata, structure
from acc.ir.registry import activated
from acc.ir.source import Source
from acc.torch_private import NORM_LAYERS


class Run:
    """Records the call on construction. The caller undoes what it did to the model."""

    def __init__(
        self,
        model: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        options: Options,
        snapshot: Snapshot,
        backups: Backups,
    ) -> None:
        self.model, self.options, self.snapshot = model, options, snapshot
        self.outputs: list[fx.Node] = []
        self.input_origins: list[Origin] = []  # of the tensors in the arguments
        self._tensors: list[tuple[Tensor, Tensor]] = []  # each with its stand-in
        self._given: list[tuple[Any, dict[Any, Any], ContainerPattern]] = []

        signature = signature_of(model, options.concrete)
        named = name_arguments(signature, args, kwargs)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        for name in (n for n in options.concrete if not (takes_any or n in signature.parameters)):
            takes = f"the model takes {', '.join(signature.parameters)}"
            raise arguments.usage_error(f"concrete_args has {name!r}, which is no argument", takes)
        self.recorder = RecordingMode(model, snapshot, backups, options, named)
        self.tape = self.recorder.tape
        generators = self.recorder.generators
        with self.tape.within(source=Source.of_function(forward_of(model))):
            self.convention = self._take_arguments(signature, named)
        values = list(named.items())  # split again as in the sample, since hooks can tell
        try:
            self._call([value for _, value in values[: len(args)]], dict(values[len(args) :]))
            generators.before_draw()
        finally:
            generators.restore()

    def _take_arguments(self, signature: inspect.Signature, named: dict[str, Any]) -> Convention:
        """Add the placeholders, and replace the values in `named` by the model's own copies."""
        tape, concrete = self.tape, self.options.concrete
        annotations = _annotations(forward_of(self.model))
        patterns: dict[str, Pattern] = {}
        for name, value in named.items():
            usable = name.isidentifier() and name.isascii() and not keyword.iskeyword(name)
            node = tape.add(
                "placeholder", name if usable and name != "self" else f"_{len(patterns)}"
            )
            node.type = annotations.get(name)
            if name in concrete:
                patterns[name], named[name] = ValuePattern(concrete[name]), concrete[name]
            else:
                patterns[name] = pattern_of(value, (name,))
                named[name] = self._stand_in(value, patterns[name], node)
            metadata.set_result(node, value)
        inputs = list(patterns)
        for name, parameter in signature.parameters.items():
            if name not in patterns and parameter.default is not parameter.empty:
                patterns[name] = ValuePattern(parameter.default)
        named |= concrete
        patterns |= {name: ValuePattern(value) for name, value in concrete.items()}
        convention = Convention(signature, patterns, inputs, tape.source(), autocast.settings())
        if self.snapshot.compares_identity and len(self._tensors) > 1:
            convention.same_tensors = first_places([tensor for tensor, _ in self._tensors])
        return convention

    def _stand_in(self, value: Any, pattern: Pattern, origin: Origin) -> Any:
        """A copy of an argument that shares only its tensors' memory, which is backed up."""
        if isinstance(value, Tensor):
            self.input_origins.append(origin)
            earlier = (alias for tensor, alias in self._tensors if tensor is value)
            if (alias := next(earlier, None) if self.snapshot.compares_identity else None) is None:
                alias = value.data
                vars(alias).update(attributes_of(value))
                self.tape.bind_tensor(alias, origin, made_here=False)
            self._tensors.append((value, alias))
            return alias
        if not isinstance(pattern, ContainerPattern):
            return value
        index = len(self._given)
        self._given.append((None, {}, pattern))
        parts = {
            key: self._stand_in(part, pattern.parts[key], self.tape.element(origin, key, part))
            for key, part in (structure.children(value) or {}).items()
        }
        copy = (
            tracked.WatchedDict(parts)
            if pattern.cls is dict
            else structure.rebuild(pattern.cls, parts)
        )
        self._given[index] = (copy, parts, pattern)
        return copy

    def _call(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        recorder, model = self.recorder, self.model
        with (
            torch.no_grad(),
            patches.installed(model, self.snapshot.functions) as undo,
        ):
            undo.enter_context(rewriter.rewritten(self._functions_to_rewrite(), Checks(recorder)))
            with recorder.running(sys._getframe()), self.options.observer():
                try:
                    if self.options.replay and type(model).__mro__[1] is fx.GraphModule:
                        self.result = replay(self.tape, model, [*args, *kwargs.values()])  # type: ignore[arg-type]
                    else:
                        self.result = patches.rebound(model)(*args, **kwargs)
                except Exception:
                    if recorder.tape.failure is None:
                        raise
        if recorder.tape.failure is not None:
            raise recorder.tape.failure from None
        self._refuse_strangers()
        with (
            activated(recorder),
            recorder.watch.lifted(),
            self.tape.within(source=self.convention.defined_at),
        ):
            self._describe_results()

    def _functions_to_rewrite(self) -> list[FunctionType]:
        model, options = self.model, self.options
        wanted = options.rewrite_all or model in options.rewritten
        own = list(reach.functions_behind(model)) if wanted else []
        if (root := module_behind(model)) is None:
            return own
        classes = {type(module) for module in root.modules()}
        listed = (*NORM_LAYERS, *(cls for cls in options.rewritten if isinstance(cls, type)))
        chosen = [
            cls
            for cls in classes
            if issubclass(cls, listed)
            or (options.rewrite_all and not cls.__module__.startswith(("torch.", "acc.")))
        ]
        entries = ("forward", "__call__", *(n for f in own for n in reach.names_in(f.__code__)))
        methods = (function for cls in chosen for function in reach.methods_run_by(cls, entries))
        return list(dict.fromkeys((*own, *methods)))

    def _refuse_strangers(self) -> None:
        """A tensor of unknown origin is a constant only if it was not made for this call."""
        for tensor, source in self.tape.strangers:
            if tensor() is None:
                raise TraceError(
                    "this tensor was made where the tracer cannot see it (on another thread?)",
                    source,
                    "compute it on the calling thread, or put its module in leaf_module_list",
                )

    def _describe_results(self) -> None:
        convention, tape = self.convention, self.tape
        self._existing: dict[int, Template] = {
            id(given): Given(index)
            for index, (given, _, _) in enumerate(self._given)
            if not isinstance(given, tuple)
        }
        if not self.options.flat_outputs and (whole := tape.node_of_tuple(self.result)):
            self.outputs.append(whole)
        else:
            convention.result = self.template(self.result, self.outputs)
        for index, (given, before, pattern) in enumerate(self._given):
            if isinstance(given, tracked.WatchedDict):
                pattern.ordered = given.order_was_read
            after = structure.children(given) or {}
            if not structure.same_children(before, after):
                updated = {key: self.template(part, self.outputs) for key, part in after.items()}
                convention.updates[index] = updated
        convention.dtype_read_at = self.recorder.dtype_read_at

    def template(self, value: Any, outputs: list[fx.Node]) -> Template:
        with activated(self.recorder):
            return template_of(value, self.tape, outputs, self._known)

    def _known(self, value: Any) -> Template | None:
        """Containers that were there before the call are returned themselves, not rebuilt."""
        if id(value) in self._existing:
            return self._existing[id(value)]
        is_object = not isinstance(value, tuple | list | dict | Tensor)
        if is_object and id(value) in self.snapshot.objects and not structure.tensors_in(value):
            return Literal(value)
        return None

    def written_at(self, change: Change) -> Source:
        return self.recorder.written_at.get(change.slot.key, self.convention.defined_at)


def _annotations(function: Callable[..., Any]) -> dict[str, Any]:
    """The `TensorType`s and `Dyn`s among a function's annotations."""
    function = inspect.unwrap(function)
    found = {}
    for name, annotation in getattr(function, "__annotations__", {}).items():
        if isinstance(annotation, str) and ("TensorType" in annotation or annotation == "Dyn"):
            try:
                annotation = eval(annotation, function.__globals__)
            except NameError:
                continue
        if type(annotation).__module__ == "torch.fx.tensor_type":
            found[name] = annotation
    return found
