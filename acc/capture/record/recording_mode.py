"""The mode that sees each torch call of a running model, and records it as acc ops."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from acc import acc_ops
from acc.calls import autocast
from acc.capture.options import Options
from acc.capture.python import reach, syntax
from acc.capture.python.checks import ConditionalExceptionWrapper
from acc.capture.record import casts, extensions, higher_order, queries, spellings, tracked
from acc.capture.record.attributes import Attributes
from acc.capture.record.generators import Generators
from acc.capture.record.interface import Recorder
from acc.capture.record.listener import Checks
from acc.capture.record.opaque import Call, record_opaque
from acc.capture.record.spellings import Spelling
from acc.capture.record.tape import Tape
from acc.capture.record.watch import Watch
from acc.capture.state.backups import Backups
from acc.capture.state.snapshot import Snapshot
from acc.ir import facts, metadata, structure
from acc.ir.registry import Op, Trait, activated, active
from acc.ir.source import Source, is_library, user_frame
from acc.ir.subclasses import any_special
from acc.shape_impls import ShapeImpls, shape_impl
from acc.torch_private import (
    ambient,
    inside_vmap,
    no_torch_function,
    overrides_torch_function,
    storage_of,
    with_torch_function,
    without_torchs_own,
)
from acc.torch_private.higher_order import HigherOrderOperator

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]
_RESHAPES_IN_PLACE = frozenset({"squeeze_", "unsqueeze_", "transpose_", "swapdims_", "t_"})
_CHANGES_GEOMETRY = _RESHAPES_IN_PLACE | {"swapaxes_", "as_strided_"}
_READS_LAYOUT = (acc_ops.size, acc_ops.strides, acc_ops.is_contiguous)
_MAY_DO_NOTHING = (acc_ops.contiguous, acc_ops.to_dtype, acc_ops.flatten)


def _has_special(types: Any, args: _Args, kwargs: _Kwargs) -> bool:
    """`types` leaves out the classes that only the dispatcher hands a call to."""
    return any(map(overrides_torch_function, types)) or any_special((*args, *kwargs.values()))


class RecordingMode(TorchFunctionMode, Recorder):
    def __init__(
        self, model: Any, snapshot: Snapshot, backups: Backups, options: Options, arguments: Any
    ) -> None:
        super().__init__()
        self.snapshot, self.options = snapshot, options
        self.tape = tape = Tape(
            self, Attributes(model), normalized=options.normalize, keys_differ=options.keys_differ
        )
        self.on_meta = any(tensor.is_meta for tensor in structure.tensors_in(arguments))
        self.watch = Watch(tape, backups)
        reachable = (*snapshot.objects.values(), *structure.leaves(arguments))
        self.generators = Generators(tape, reachable)
        self.dtype_read_at: Source | None = None
        self.outside_writes: set[fx.Node] = set()
        self.written_at: dict[Any, Source] = {}  # by attribute name
        self._caller: FrameType | None = None  # of the model
        self._default_device = ambient.default_device()
        self._twins: set[int] = set()
        self._overwritten: dict[int, Any] = {}  # real memory to which a meta tensor was written

    @contextlib.contextmanager
    def running(self, caller: FrameType) -> Iterator[None]:
        """`caller` is the frame that will call the model."""
        self._caller = caller
        try:
            with activated(self), self, self.watch:
                yield
        finally:
            self._caller = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with activated(None), no_torch_function(), self.watch.lifted():
            yield

    def resumed(self) -> RecordingMode:
        return self

    def may_be_caught(self) -> bool:
        frame = inspect.currentframe()
        while frame and frame is not self._caller:
            if not is_library(frame.f_globals.get("__name__")) and syntax.may_catch(frame):
                return True
            frame = frame.f_back
        return False

    def name_constant(self, tensor: Tensor, role: str) -> None:
        self.tape.attributes.name(tensor, f"{self.tape.place.module_path}_{role}")

    def is_computed(self, value: Any) -> bool:
        return self.tape.is_computed(value)

    def note_dtype_read(self) -> None:
        self.dtype_read_at = self.dtype_read_at or self.tape.source()

    def note_attribute_write(self, name: str) -> None:
        self.written_at[name] = self.tape.source()

    def note_outside_write(self, node: fx.Node) -> None:
        self.outside_writes.add(node)

    # Torch functions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if active.recording is not self:
            return func(*args, **kwargs)
        name = spellings.name_of(func)
        if isinstance(func, HigherOrderOperator):
            return higher_order.record(self, func, args, kwargs)
        if (answer := queries.answer(self, func, name, args, kwargs)) is not NotImplemented:
            return answer
        with self.tape.within(called=self.tape.place.called or name):
            try:
                result = NotImplemented
                if name in queries.SIZES or not _has_special(types, args, kwargs):
                    with self.options.unobserved():
                        result = self._normalize(func, name, args, kwargs)
                if result is NotImplemented:
                    result = self._record_as_written(func, name, args, kwargs)
            except Exception as error:
                queries.after_failure(self, name, error, (args, kwargs))
                raise
        return bool(result) if name == "__bool__" else result

    def _normalize(self, func: Any, name: str, args: _Args, kwargs: _Kwargs) -> Any:
        spelling = spellings.lookup(func)
        reads_python_value = name in queries.SIZES or name in queries.VALUES
        if not reads_python_value:
            if not self.options.normalize or inside_vmap():
                return NotImplemented
            if self.options.blocked or extensions.MAPPINGS:
                target = spellings.target_of(func)
                if target in self.options.blocked:
                    return NotImplemented
                if mapping := extensions.find(target):
                    return mapping.apply(args, kwargs)
        if spelling is None:
            return NotImplemented
        if name in queries.NEEDS_STRIDES and syntax.may_catch(user_frame()):
            with self:  # other strides could make it fail, and send the model another way
                if not args[0].is_contiguous():
                    hash(args[0].stride())
            return NotImplemented
        kwargs = without_torchs_own(kwargs)
        destination = kwargs.pop("out", None)
        if kwargs.pop("inplace", False) or spelling.in_place:
            return self._in_place(spelling, name, args, kwargs)
        if destination is None:
            return self._trace_mapper(spelling, args, kwargs)
        if not isinstance(destination, Tensor):
            return NotImplemented
        return self._write(destination, self._trace_mapper(spelling, args, kwargs), resizes=True)

    def _trace_mapper(self, spelling: Spelling, args: _Args, kwargs: _Kwargs) -> Any:
        if (call := spelling.bind(args, kwargs)) is None:
            return NotImplemented
        with self:
            return call()

    def _in_place(self, spelling: Spelling, name: str, args: _Args, kwargs: _Kwargs) -> Any:
        destination = args[0] if args else kwargs["input"]
        name = name.partition(".")[0]
        if name == "detach_":
            return destination
        if name in _CHANGES_GEOMETRY:
            return self._reshape_in_place(spelling, name, args, kwargs)
        with autocast.switched(autocast.settings(), on=False):
            return self._write(destination, self._trace_mapper(spelling, args, kwargs))

    def _write(self, destination: Tensor, value: Any, *, resizes: bool = False) -> Any:
        """An in-place call is its pure op and a write, unless torch would refuse or resize."""
        if value is destination or not isinstance(value, Tensor):
            return value
        fits = value.shape == destination.shape and torch.can_cast(value.dtype, destination.dtype)
        if not fits or (resizes and value.dtype != destination.dtype):
            return NotImplemented
        return acc_ops.copy_(input=destination, src=value)

    def _reshape_in_place(self, spelling: Spelling, name: str, args: _Args, kwargs: _Kwargs) -> Any:
        """The tensor object comes to stand for a view of what it was."""
        tensor = args[0]
        if id(tensor) in self._twins:
            raise self.tape.refuse(
                f"{name} changes a tensor that may go by a second name, depending on strides",
                f"use {name[:-1]}, which returns a view",
            )
        memory = self.tape.storages.of(tensor)
        if name not in _RESHAPES_IN_PLACE or memory is None or not memory.made_here:
            return NotImplemented
        view = self._trace_mapper(spelling, args, kwargs)
        if view is NotImplemented:
            return view
        with self.paused():
            tensor.as_strided_(view.shape, view.stride(), view.storage_offset())
        self.tape.bind_tensor(tensor, self.tape.argument(view))
        return tensor

    def _record_as_written(self, func: Any, name: str, args: _Args, kwargs: _Kwargs) -> Any:
        kind, target = spellings.target_of(func)
        if name == "requires_grad_":
            with self.paused():
                self.watch.backups.save_requires_grad(args[0])
        if spellings.descriptor_of(func) is not None:
            if func.__name__ == "__set__":
                with self.paused():
                    self.watch.before_write(args[0])
            accessor = setattr if func.__name__ == "__set__" else getattr
            args = (args[0], name, *args[1:])
            kind, target, func = "call_function", accessor, accessor
        elif name in ("__getitem__", "__setitem__"):
            kind, target = "call_function", getattr(operator, name.strip("_"))
        return record_opaque(self, kind, target, func, args, kwargs)

    # Acc ops

    def record(self, op: Op, kwargs: _Kwargs) -> Any:
        kwargs = op.complete(kwargs)
        if op.traits & Trait.OPAQUE:
            return record_opaque(self, "call_function", op.function, op.run, (), kwargs)
        if (answer := self._without_a_node(op, kwargs)) is not NotImplemented:
            return answer
        if op.function not in _READS_LAYOUT and any_special(kwargs.values()):
            return record_opaque(
                self, "call_function", Call(op.function, op.name), op.run, (), kwargs
            )
        takes_casts = not op.traits & (Trait.EFFECTS | Trait.READS_VALUES | Trait.FOREIGN)
        if autocast.settings() and takes_casts:
            return self._record_under_autocast(op, kwargs)
        if op.traits & Trait.FOREIGN:  # watched, since its purity is only its author's word
            return record_opaque(self, "call_function", op.function, op.run, (), kwargs)

        is_factory = "device" in kwargs and "input" not in kwargs
        if is_factory and kwargs["device"] is None and self._default_device.type != "cpu":
            kwargs["device"] = self._default_device
        with no_torch_function():
            arguments = self.tape.argument(kwargs)  # before a write, constants are adopted
            values = tracked.plain(kwargs)
            with self.paused():
                outside = op.traits & Trait.WRITES and self.watch.before_write(values["input"])
                if op.traits & Trait.RANDOM:
                    self.generators.before_draw()
                    self.generators.note_draw()
                result = self._run(op, values)
                if op.traits & Trait.RANDOM:
                    self.generators.after_draw()
                if op.traits & (Trait.VIEW | Trait.MAYBE_VIEW) and not op.traits & Trait.WRITES:
                    result = self.distinct(result, [values.get("input")])
            if is_factory:
                arguments["dtype"] = result.dtype
            node = self.tape.call(op.function, result, **arguments)
            if op.traits & (Trait.VIEW | Trait.MAYBE_VIEW):
                if op.traits & Trait.VIEW or metadata.shares_memory(result, [values["input"]]):
                    metadata.note_behaviour(node, aliases=True)
            if outside:
                self.note_outside_write(node)
            return self._bind(op, node, values["input"] if op.traits & Trait.WRITES else result)

    def _run(self, op: Op, values: _Kwargs) -> Any:
        values = self.placed(values, op)
        if not self.on_meta or not any(t.is_meta for t in structure.tensors_in(values)):
            return op.run(**values)
        with with_torch_function(), ShapeImpls():
            return shape_impl(op.function)(**values)

    def _without_a_node(self, op: Op, kwargs: _Kwargs) -> Any:
        """Ops on Python values, which tracked numbers and containers record by themselves."""
        if op.function is acc_ops.scalar:
            if kwargs["op"] == "len":
                return len(kwargs["operands"][0])
            return tracked.compute(kwargs["op"], *kwargs["operands"])
        if op.function is acc_ops.guard:
            value = kwargs["value"]
            op.run(
                **kwargs | {"value": value.pin() if isinstance(value, tracked.Number) else value}
            )
            return None
        operand = kwargs.get("input")
        if op.function in _MAY_DO_NOTHING and reach.compares_identity(user_frame().f_code):
            return operand if self._does_nothing(op, kwargs) else NotImplemented
        if op.function in (acc_ops.getitem, acc_ops.attribute) and not isinstance(operand, Tensor):
            return op.run(**kwargs)
        if op.function is acc_ops.size and isinstance(operand, nn.Parameter):
            with no_torch_function():
                return NotImplemented if self.tape.is_computed(operand) else operand.shape
        return NotImplemented

    def _does_nothing(self, op: Op, kwargs: _Kwargs) -> bool:
        """Whether a call returns its operand, for code that can tell. The answer is guarded."""
        if op.function is acc_ops.contiguous:
            return bool(acc_ops.is_contiguous(**kwargs))
        self.note_dtype_read()
        with self.paused():
            return op.run(**tracked.plain(kwargs)) is kwargs["input"]

    def _record_under_autocast(self, op: Op, kwargs: _Kwargs) -> Any:
        with self.paused():
            explicit, dtype = casts.explicit_cast(op, self.placed(tracked.plain(kwargs), op))
        if not explicit:
            return record_opaque(self, "call_function", op.function, op.run, (), kwargs)

        def cast(value: Any) -> Any:
            if isinstance(value, tuple | list) and structure.tensors_in(value):
                return [cast(item) for item in value]
            with no_torch_function():
                needed = dtype and casts.is_eligible(value) and value.dtype != dtype
            return acc_ops.to_dtype(input=value, dtype=dtype) if needed else value

        self.note_dtype_read()
        with autocast.switched(autocast.settings(), on=False):
            return self.record(op, {name: cast(value) for name, value in kwargs.items()})

    def _bind(self, op: Op, node: fx.Node, result: Any) -> Any:
        tape = self.tape
        if op.traits & Trait.VARIABLE_RANK:
            shape = result.shape

            def guard_rank() -> None:
                size = tape.call(acc_ops.size, shape, input=node)
                tape.guard_length(size, len(shape), "the rank of a squeezed tensor")

            tape.guard_on_use(node, guard_rank)
        if op.function is not acc_ops.tuple_construct:
            result = tape.bind(result, node)
        if op.traits & Trait.VARIABLE_LENGTH and isinstance(result, tuple):
            length = len(result)
            tape.guard_on_use(node, lambda: tape.guard_length(node, length, "a number of parts"))
            result = tracked.Parts(result)
            result.on_read, result.on_pick = functools.partial(tape.node, node), tape.pick
        if isinstance(result, tuple) and node in facts.tensor_meta:
            tape.note_tuple(result, node)
        return result

    def distinct(self, result: Any, operands: list[Any]) -> Any:
        if not isinstance(result, Tensor) or not any(result is operand for operand in operands):
            return result
        twin = result.detach()
        twin.__dict__ = result.__dict__
        self._twins |= {id(result), id(twin)}
        return twin

    def placed(self, values: Any, op: Op | None = None) -> Any:
        if not self.on_meta:
            return values
        tensors = structure.tensors_in(values)
        if not any(t.is_meta or id(storage_of(t)) in self._overwritten for t in tensors):
            return values
        if op and op.traits & Trait.WRITES and (storage := storage_of(values["input"])) is not None:
            self._overwritten[id(storage)] = storage
        if op and op.traits & Trait.READS_VALUES:
            raise self.tape.refuse(
                "the model reads the value of a tensor, and a meta tensor has none",
                "trace with real inputs",
            )
        moved = structure.map_leaves(values, lambda v: v.to("meta") if isinstance(v, Tensor) else v)
        return moved | {"device": None} if op and "device" in moved else moved

    # Modules

    def call_module(
        self, module: nn.Module, call: Callable[..., Any], args: _Args, kwargs: _Kwargs
    ) -> Any:
        tape = self.tape
        path = tape.attributes.path_of(module)
        with tape.within(module_path=tape.place.module_path if path is None else path):
            if isinstance(module, ConditionalExceptionWrapper):
                return Checks(self).replay(module, *args)
            is_mapped = path != "" and self.options.normalize and extensions.mapping_for(module)
            if self._is_leaf(module) or is_mapped:
                target = tape.attributes.use(module)
                return record_opaque(self, "call_module", target, call, args, kwargs)
            return call(*args, **kwargs)

    def _is_leaf(self, module: nn.Module) -> bool:
        if isinstance(module, torch.jit.ScriptModule):
            return True
        return (
            isinstance(module, self.options.leaves) and self.tape.attributes.path_of(module) != ""
        )
