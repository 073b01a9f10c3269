"""A built library, and the plan of a call to it at given sizes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lowering.backends.cpu.headers import STRUCTS
from lowering.backends.cpu.runtime import arenas, team
from lowering.backends.cpu.runtime.caches import Caches
from lowering.kit.backend import Binding
from lowering.loops.loop_builder import Fault, Port
from passes.shapes import sizes
from passes.shapes.sizes import Shape

_WORTH_THREADS = 1 << 15  # bytes that a call touches; a smaller one ends before a thread wakes
_PATIENCE = 200  # milliseconds. Taking the GIL again can cost 5
_CALL = STRUCTS["acc_call"]


class Dense(NamedTuple):
    """How a port's tensor lies in memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return int(sizes.product(self.shape) * self.dtype.itemsize)


def _geometry(port: Port) -> tuple[Shape, Shape]:
    strides, step = [0] * len(port.shape), 1
    for dim in reversed(port.order):
        size = (port.room or port.shape)[dim]
        strides[dim], step = step, step * sizes.simplest(sizes.Max(size, 1))
    return port.shape, tuple(strides)


class Plan(NamedTuple):
    """What follows from the sizes of a call and the number of threads."""

    call: bytes  # an `acc_call`
    arena_bytes: int
    inputs: list[Dense]
    outputs: list[Dense]
    held: Any  # the memory that `call` points to


@dataclass(frozen=True)
class Executable:
    library: ctypes.CDLL
    symbols: Mapping[Any, Binding]
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    faults: Sequence[Fault]
    steps: Sequence[tuple[str, tuple[str, ...]]]  # each one's kernel and nodes
    slots: int
    weight_bytes: int
    homes: Mapping[int, int]  # for an output that lies in an input's memory, which input
    caches: Sequence[Caches]

    @functools.cached_property
    def _layouts(self) -> Callable[[Sequence[int]], list[Dense]]:
        """Of each port. A decoder has new sizes on every call, and many ports of few kinds."""
        numbers: dict[Port, int] = {}
        kinds = [numbers.setdefault(port, len(numbers)) for port in (*self.inputs, *self.outputs)]
        symbols = [*self.symbols, *(each.capacity for each in self.caches)]
        evaluate = sizes.evaluator(symbols, tuple(map(_geometry, numbers)))
        dtypes = [port.dtype for port in numbers]

        def layouts(values: Sequence[int]) -> list[Dense]:
            pairs = zip(evaluate(*values), dtypes, strict=True)
            found = [Dense(shape, strides, dtype) for (shape, strides), dtype in pairs]
            return list(map(found.__getitem__, kinds))

        return layouts

    def plan(self, key: Sequence[int], weights: Any, clock: Any = None) -> Plan:
        """`key` is the number of threads, the value of each symbol, then each capacity. `weights`
        is an array of addresses, and `clock` one that receives the times of the steps."""
        threads, *values = key
        layouts = self._layouts(values)
        inputs, outputs = layouts[: len(self.inputs)], layouts[len(self.inputs) :]
        held = (ctypes.c_int64 * len(values))(*values), (ctypes.c_int64 * self.slots)()
        measure = self.library.acc_plan
        measure.restype = ctypes.c_int64

        def planned(count: int) -> Plan:
            call = _CALL.packed(
                openmp=ctypes.addressof(team.openmp()) if count > 1 else 0,
                threads=count,
                sizes=ctypes.addressof(held[0]),
                offsets=ctypes.addressof(held[1]),
                weights=ctypes.addressof(weights),
                seconds=ctypes.addressof(clock) if clock else 0,
                patience=0 if clock else _PATIENCE,
            )
            if (length := measure(call)) < 0:
                raise arenas.too_large("exabytes")
            return Plan(call, length, inputs, outputs, held)

        if threads == 1:
            return planned(1)
        if self.weight_bytes >= _WORTH_THREADS:
            return planned(threads)
        plan = planned(1)
        touched = self.weight_bytes + plan.arena_bytes + sum(each.bytes for each in layouts)
        return planned(threads) if touched >= _WORTH_THREADS else plan
