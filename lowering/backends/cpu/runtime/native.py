"""Calling a built program."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acc.torch_private import native_library_path
from lowering import KernelTime
from lowering.backends.cpu.runtime.blocks import allocate
from lowering.kit.backend import Binding
from lowering.loops.loop_builder import Fault, Port
from passes.shapes import sizes

_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
_WORTH_THREADS = 1 << 15  # bytes that a call touches; a smaller one ends before a thread wakes
_MAX_PLANS = 256
_CPU = torch.device("cpu")
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True  # the child has none of the pool's threads, and would wait for them for ever


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@functools.cache
def _openmp() -> Any:
    """An `acc_openmp` for the runtime that torch links to, or None if it has none."""
    try:
        library = ctypes.CDLL(native_library_path())
        addresses = [ctypes.cast(getattr(library, name), ctypes.c_void_p) for name in _OPENMP]
    except (OSError, AttributeError):
        return None
    return (ctypes.c_void_p * len(addresses))(*addresses)


@dataclass(frozen=True)
class Interface:
    symbols: Mapping[Any, Binding]
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    faults: Sequence[Fault]
    steps: Sequence[tuple[str, tuple[str, ...]]]  # each one's kernel and nodes
    offsets: int  # how many `acc_plan` fills in


class _Plan(NamedTuple):
    """What follows from the sizes of a call and the number of threads."""

    head: tuple[int, ...]  # the fields of `acc_call` before the arena
    arena_bytes: int
    outputs: list[tuple[list[int], tuple[int, ...], torch.dtype]]
    held: Any  # the memory that `head` points to


class NativeProgram:
    """Safe to call from many threads: each call has an arena of its own, and holds no GIL."""

    def __init__(self, library: ctypes.CDLL, interface: Interface, weights: list[Tensor]) -> None:
        self._library, self._interface, self._weights = library, interface, weights
        self._program = ctypes.addressof(ctypes.c_char.in_dll(library, "program"))
        for function in (library.acc_plan, library.acc_run):
            function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_char_p], ctypes.c_int64
        self._pointers = (ctypes.c_void_p * len(weights))(*map(Tensor.data_ptr, weights))
        self._tensors = len(interface.inputs) + len(interface.outputs)
        self._pack = struct.Struct(f"{7 + self._tensors}Q").pack
        self._bindings = list(interface.symbols.values())
        self._orders = [
            None if list(x.order) == sorted(x.order) else x.order for x in interface.inputs
        ]
        self._plans: dict[tuple[int, ...], _Plan] = {}
        # Reused, since fresh pages cost more than a small model does.
        self._idle_arenas: list[tuple[int, int, Tensor]] = []

    def __call__(self, *inputs: Tensor, seconds: int = 0) -> list[Tensor]:
        key = (1 if _forked else torch.get_num_threads(), *[b.read(inputs) for b in self._bindings])
        head, needed, layouts, _held = self._plans.get(key) or self.plan(key)
        dense = [
            (tensor if order is None else tensor.permute(order)).resolve_neg().contiguous()
            for tensor, order in zip(inputs, self._orders, strict=True)
        ]
        outputs = [
            torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
            for shape, strides, dtype in layouts
        ]
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            arena = None
        if arena is None or arena[0] < needed:
            block = allocate(needed)
            arena = needed, block.data_ptr(), block
        call = self._pack(*head, arena[1], seconds, *map(Tensor.data_ptr, dense + outputs))
        status = self._library.acc_run(self._program, call)
        self._idle_arenas.append(arena)
        if status:
            raise self._interface.faults[status - 1].error()
        return outputs

    def profile(self, *inputs: Tensor) -> list[KernelTime]:
        clock = (ctypes.c_double * (len(self._interface.steps) + 1))()
        self(*inputs, seconds=ctypes.addressof(clock))
        spans = zip(self._interface.steps, itertools.pairwise(clock), strict=True)
        return [KernelTime(*step, end - start) for step, (start, end) in spans]

    def plan(self, key: tuple[int, ...]) -> _Plan:
        """`key` is the number of threads, then the value of each symbol."""
        (threads, *values), openmp = key, _openmp()
        known = dict(zip(self._interface.symbols, values, strict=True))
        outputs = []
        for port in self._interface.outputs:
            shape = [sizes.evaluate(size, known) for size in port.shape]
            strides = torch.empty_permuted(shape, port.order, device="meta").stride()
            outputs.append((shape, strides, port.dtype))
        held = (ctypes.c_int64 * len(values))(*values), (ctypes.c_int64 * self._interface.offsets)()
        arrays: Any = (*held, self._pointers)
        addresses, unread = list(map(ctypes.addressof, arrays)), 64  # planning follows no address

        def planned(*team: int) -> _Plan:
            call = self._pack(*team, *addresses, unread, 0, *[unread] * self._tensors)
            return _Plan(
                (*team, *addresses), self._library.acc_plan(self._program, call), outputs, held
            )

        plan = planned(0, 1)
        ports = (*self._interface.inputs, *self._interface.outputs)
        touched = sum(
            sizes.evaluate(sizes.product(p.shape), known) * p.dtype.itemsize for p in ports
        )
        touched += sum(weight.nbytes for weight in self._weights) + plan.arena_bytes
        if openmp and threads > 1 and touched >= _WORTH_THREADS:
            plan = planned(ctypes.addressof(openmp), threads)
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        self._plans[key] = plan
        return plan
