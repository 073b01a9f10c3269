"""The builder of an exported program."""

from __future__ import annotations

import copy
import functools
from dataclasses import replace

from lowering.backends.cpu.converters.cpu_builder import CpuBuilder
from lowering.backends.cpu.formats import FORMATS
from lowering.backends.cpu.runtime.caches import Caches
from lowering.backends.cpu.toolchain import Toolchain
from lowering.build.stitch import convert
from lowering.export.state import unexportable
from lowering.export.whole import Whole
from lowering.kit.backend import Backend, Partition
from lowering.loops.schedule import Schedule
from passes.shapes.inference import symbolic

MAX_RANK = 8  # as in runtime/model.h


class LibraryBuilder(CpuBuilder):
    """Its tensors are the caller's: dense, row-major, and with no room to spare."""

    def __init__(self, partition: Partition, tools: Toolchain) -> None:
        super().__init__(partition, tools)
        for ports in (self.inputs, self.outputs):
            ports[:] = [replace(port, order=tuple(range(len(port.shape)))) for port in ports]

    def _give_room_to_caches(self) -> list[Caches]:
        return []

    def compile(self, schedule: Schedule) -> None:
        self.emit(schedule)
        self.weights = schedule.weights


def built(whole: Whole, backend: Backend, tools: Toolchain) -> LibraryBuilder:
    for terminal in (*whole.inputs, *whole.outputs):
        tensor, at = symbolic(terminal.node), whole.module.convention.defined_at
        if tensor.dtype not in FORMATS:
            what = f"{terminal.name} is {tensor.dtype}"
            raise unexportable(what, at, "give it one of the dtypes that the cpu backend has")
        if tensor.rank > MAX_RANK:
            what = f"{terminal.name} has {tensor.rank} dims"
            raise unexportable(what, at, f"reshape it to {MAX_RANK} or fewer")
    variant = copy.copy(backend)
    variant.builder = functools.partial(LibraryBuilder, tools=tools)
    builder = convert(whole.program, variant)
    assert isinstance(builder, LibraryBuilder)
    return builder
