"""A second pair of eyes, below the recorder, on the ops that reach torch's dispatcher.

Inside an opaque call it learns what the call writes, in time to save the old values.
Anywhere else, an op that gets this far was missed by the recorder, and must not be allowed to
turn an input into a constant.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from acc.capture.record.tape import Tape
from acc.capture.state.backups import Backups
from acc.ir import metadata, structure
from acc.torch_private import DispatchMode, no_torch_function, written_operands
from acc.torch_private.higher_order import HigherOrderOperator

_MAKE_A_LEAF = "put the module in leaf_module_list, and pass it every tensor that it reads"


@dataclass
class OpaqueCall:
    operands: list[Tensor]
    writes: bool = False
    writes_outside: bool = False
    random: bool = False


class Watch(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tape: Tape, backups: Backups) -> None:
        super().__init__()
        self.tape, self.backups = tape, backups
        self._call: OpaqueCall | None = None
        self._process = os.getpid()

    @contextlib.contextmanager
    def during(self, call: OpaqueCall) -> Iterator[None]:
        self._call = call
        try:
            yield
        finally:
            self._call = None

    def before_write(self, tensor: Tensor) -> bool:
        """Save `tensor` if it outlives the trace. Returns whether it does."""
        memory = self.tape.storages.of(tensor)
        outside = memory is None or not memory.made_here
        if outside:
            self.backups.save(tensor)
        return outside

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if os.getpid() != self._process:  # the model has forked
            return func(*args, **kwargs)
        if isinstance(func, HigherOrderOperator):  # in a leaf module
            watched = func.name() in ("cond", "while_loop")
            return func(
                *(self._inside(x) if watched and callable(x) else x for x in args), **kwargs
            )
        with no_torch_function():
            operands = structure.tensors_in((args, kwargs))
            for tensor in written_operands(func, args, kwargs):
                outside = self.before_write(tensor)
                if self._call and (outside or metadata.shares_memory(tensor, self._call.operands)):
                    self._call.writes = True
                    self._call.writes_outside |= outside
            result = func(*args, **kwargs)
            if self._call is None:
                self._check_missed(func, operands, result)
            else:
                self._call.random |= torch.Tag.nondeterministic_seeded in func.tags
                self._check_hidden_operands(self._call, operands)
            if "lift_fresh" in func.__name__ or not metadata.shares_memory(result, operands):
                for tensor in structure.tensors_in(result):
                    self.tape.storages.of(tensor, made_here=True)
        return result

    def _inside(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any) -> Any:
            with self:
                return function(*args)

        return watched

    def _check_missed(self, func: Any, operands: list[Tensor], result: Any) -> None:
        if func.namespace == "prim":  # a special tensor's layout or device
            return
        tape = self.tape
        known = [t for t in operands if tape.origin_of(t) or tape.attributes.path_of(t)]
        if func.is_view and known and isinstance(result, Tensor):
            if result.shape == known[0].shape and result.stride() == known[0].stride():
                tape.bind_tensor(result, tape.argument(known[0]))
                return
        if known or torch.Tag.nondeterministic_seeded in func.tags:
            what = f"{func} was called where the tracer cannot record it (from C++?)"
            raise tape.refuse(what, _MAKE_A_LEAF)

    def _check_hidden_operands(self, call: OpaqueCall, operands: list[Tensor]) -> None:
        for tensor in operands:
            if self.tape.is_computed(tensor) and not metadata.shares_memory(tensor, call.operands):
                what = "this call reads a computed tensor that is not among its arguments"
                raise self.tape.refuse(what, _MAKE_A_LEAF)
