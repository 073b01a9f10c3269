"""Running a schedule: each step in turn, on the current stream, with no read by the host."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowering import KernelTime
from lowering.backends.cuda.kernels import KernelSource
from lowering.backends.cuda.machine import IS_INTERPRETED
from lowering.loops.arrays import Buffer, Strided
from lowering.loops.loop_builder import Port
from lowering.loops.schedule import Launch
from passes.shapes import sizes
from passes.shapes.sizes import Size

_interpreter = threading.Lock()  # it patches Triton's globals while it runs


@dataclass(frozen=True)
class Library:
    """A torch function of the operands, by name. Its result must have the call's shape."""

    name: str
    function: Callable[..., Tensor]


@dataclass(frozen=True)
class Generated:
    source: KernelSource
    launch: Callable[[Sequence[Tensor], Sequence[int], int], None]
    nodes: tuple[str, ...]


Step = Generated | Launch


class Memory:
    """The buffers of one run. Each is a flat tensor, allocated when it is first used."""

    def __init__(
        self, given: Mapping[str, Sequence[Tensor]], known: Mapping[Any, int], device: torch.device
    ) -> None:
        self._given, self._device = given, device
        self.size: Callable[[Size], int] = functools.partial(sizes.evaluate, values=known)
        self.temporaries: dict[Buffer, Tensor] = {}

    def flat(self, buffer: Buffer) -> Tensor:
        if buffer.role != "temporary":
            return self._given[buffer.role][buffer.number]
        if buffer not in self.temporaries:
            count = self.size(buffer.count)
            self.temporaries[buffer] = torch.empty(count, dtype=buffer.dtype, device=self._device)
        return self.temporaries[buffer]

    def view(self, memory: Strided) -> Tensor:
        flat, shape = self.flat(memory.buffer), list(map(self.size, memory.shape))
        strides = list(map(self.size, memory.strides))
        for dim in reversed(range(len(shape))):  # torch reads a layout even from dims of size 1
            if shape[dim] == 1:
                strides[dim] = strides[dim + 1] * shape[dim + 1] if dim + 1 < len(shape) else 1
        return flat.as_strided(shape, strides, flat.storage_offset() + self.size(memory.offset))


@dataclass(frozen=True)
class Steps:
    steps: Sequence[Step]
    last_uses: Sequence[Sequence[Buffer]]  # for each step, the temporaries that it frees
    weights: Sequence[Tensor]
    outputs: Sequence[Port]
    checks: int
    device: torch.device

    def __call__(
        self,
        inputs: Sequence[Tensor],
        known: Mapping[Any, int],
        times: list[KernelTime] | None = None,
    ) -> list[Tensor]:
        """The outputs, then a flag for each check. Each input is dense, in its port's order."""
        results = [
            torch.empty_permuted(
                [sizes.evaluate(size, known) for size in port.shape],
                port.order,
                dtype=port.dtype,
                device=self.device,
            )
            for port in self.outputs
        ]
        status = torch.empty(self.checks, dtype=torch.bool, device=self.device)
        given = {"input": inputs, "weight": self.weights, "output": results, "status": [status]}
        memory = Memory(given, known, self.device)
        for step, finished in zip(self.steps, self.last_uses, strict=True):
            start = 0 if times is None else self._now()
            _run(step, memory)
            if times is not None:
                name = "triton" if isinstance(step, Generated) else step.kernel.name
                times.append(KernelTime(name, step.nodes, self._now() - start))
            for buffer in finished:
                del memory.temporaries[buffer]
        return [*results, status]

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()


def _run(step: Step, memory: Memory) -> None:
    if isinstance(step, Launch):
        result = step.kernel.function(**{name: memory.view(m) for name, m in step.operands.items()})
        memory.temporaries[step.results[0].buffer] = result.contiguous().view(-1)
        return
    source = step.source
    with contextlib.ExitStack() as stack:
        if IS_INTERPRETED:
            stack.enter_context(_interpreter)
            stack.enter_context(np.errstate(all="ignore"))
        tensors = list(map(memory.flat, source.buffers))
        step.launch(tensors, list(map(memory.size, source.sizes)), memory.size(source.rows))
