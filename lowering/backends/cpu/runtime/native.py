"""Calling a built program."""

from __future__ import annotations

import ctypes
import itertools
import math
import struct
from collections.abc import Callable, Sequence

from torch import Tensor

from acc.torch_private.addresses import address_of
from acc.torch_private.raw_tensors import real_empty, real_ops
from lowering import KernelTime
from lowering.backends.cpu.runtime import arenas, team
from lowering.backends.cpu.runtime.executable import Dense, Executable, Plan
from lowering.kit.backend import NoCompilerError

Key = tuple[int, ...]  # as `Executable.plan` takes it
Repeats = tuple[tuple[int, ...], ...]  # for each input, the dims along which it is expanded

_MAX_PLANS = 256
_WORTH_A_BUILD = 32 << 20  # bytes that making a call's expanded inputs dense would add


class NativeProgram:
    """Safe to call from many threads: each call has an arena of its own, and holds no GIL.

    `rebuild` gives the same program for inputs that have size 1 where they repeat.
    """

    def __init__(
        self,
        executable: Executable,
        weights: Sequence[Tensor],
        rebuild: Callable[[Repeats], Executable],
    ) -> None:
        self.executable, self._rebuild = executable, rebuild
        with real_ops():
            self.weights = [w.clone() if address_of(w) % w.itemsize else w for w in weights]
        self._pointers = (ctypes.c_void_p * len(weights))(*map(address_of, self.weights))
        self._acc_run = executable.library.acc_run
        self._pack = struct.Struct(f"{1 + len(executable.inputs) + len(executable.outputs)}P").pack
        self._readers = [binding.read for binding in executable.symbols.values()]
        self._plans: dict[Key, Plan] = {}
        self._rebuilt: dict[Repeats, NativeProgram] = {}

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        key = self._key(inputs) if self._readers else (team.count(),)
        plan = self._plans.get(key) or self.plan(key)
        addresses = []
        for tensor, (_, strides, dtype) in zip(inputs, plan.inputs):  # noqa: B905  (it is slower)
            address = address_of(tensor)
            if tensor.stride() != strides or address % dtype.itemsize or tensor.is_neg():
                return self._call_on_any_layout(key, inputs)
            addresses.append(address)
        return self.run(plan, addresses)

    def plan(self, key: Key) -> Plan:
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self.executable.plan(key, self._pointers)
        return plan

    def run(self, plan: Plan, addresses: list[int]) -> list[Tensor]:
        """The inputs lie at these addresses, as the plan says."""
        outputs = list(itertools.starmap(real_empty, plan.outputs))
        self.run_at(plan, *addresses, *map(address_of, outputs))
        return outputs

    def run_at(self, plan: Plan, *addresses: int) -> None:
        arena = arenas.borrow(plan.arena_bytes)
        memory = self._pack(arena.address, *addresses)
        status = self._acc_run(plan.call, memory, 0)
        while status < 0:  # it has paused, so that Python can handle signals
            status = self._acc_run(plan.call, memory, -status)
        arenas.give_back(arena)
        if status:
            raise self.executable.faults[status - 1].error()

    def profile(self, *inputs: Tensor) -> list[KernelTime]:
        clock = (ctypes.c_double * (len(self.executable.steps) + 1))()
        self._run_by(lambda key: self.executable.plan(key, self._pointers, clock), inputs)
        spans = zip(self.executable.steps, itertools.pairwise(clock), strict=True)
        return [KernelTime(*step, end - start) for step, (start, end) in spans]

    def _run_by(self, plan_for: Callable[[Key], Plan], inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._run_on_copies(plan_for(self._key(inputs)), inputs)

    def _key(self, inputs: Sequence[Tensor]) -> Key:
        return (team.count(), *[read(inputs) for read in self._readers])

    def _call_on_any_layout(self, key: Key, inputs: Sequence[Tensor]) -> list[Tensor]:
        if sum(_repeated_bytes(x) for x in inputs if 0 in x.stride()) < _WORTH_A_BUILD:
            return self._run_on_copies(self.plan(key), inputs)
        repeats = tuple(map(_repeating_dims, inputs))
        with real_ops():
            cores = [x[tuple(slice(None if step else 1) for step in x.stride())] for x in inputs]
            if (program := self._rebuilt.get(repeats)) is None:
                try:
                    program = NativeProgram(self._rebuild(repeats), self.weights, self._rebuild)
                except NoCompilerError:
                    return self._run_on_copies(self.plan(key), inputs)
                self._rebuilt[repeats] = program
        return program._run_on_copies(program.plan(key), cores)

    def _run_on_copies(self, plan: Plan, inputs: Sequence[Tensor]) -> list[Tensor]:
        dense = list(map(laid_out, inputs, plan.inputs))
        return self.run(plan, list(map(address_of, dense)))


def laid_out(tensor: Tensor, dense: Dense) -> Tensor:
    """The tensor itself, if native code can read it as it is."""
    strides = tensor.stride()
    is_dense = strides == dense.strides or all(
        size == 1 or wanted == actual
        for size, wanted, actual in zip(dense.shape, dense.strides, strides, strict=True)
    )
    if is_dense and not (address_of(tensor) % dense.dtype.itemsize or tensor.is_neg()):
        return tensor
    with real_ops():
        return real_empty(*dense).copy_(tensor)


def _repeating_dims(tensor: Tensor) -> tuple[int, ...]:
    return tuple(d for d, step in enumerate(tensor.stride()) if step == 0 and tensor.shape[d] > 1)


def _repeated_bytes(tensor: Tensor) -> int:
    copies = math.prod(tensor.shape[dim] for dim in _repeating_dims(tensor))
    return tensor.nbytes - tensor.nbytes // copies
