"""Running a schedule: each step in turn, on the current stream, with no read by the host."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from lowering import KernelTime
from lowering.backends.cuda import machine
from lowering.loops.arrays import Buffer, Strided
from lowering.loops.loop_builder import Port
from lowering.loops.schedule import Launch, buffers_of
from passes.shapes import sizes
from passes.shapes.sizes import Size

Numbered = Sequence[Tensor] | Mapping[int, Tensor]


@dataclass(frozen=True)
class Library:
    """A function of the operands, by name. Its result must have the call's shape."""

    name: str
    function: Callable[..., Tensor]


class Memory:
    """The buffers of one run. Each is a flat tensor, allocated when it is first used."""

    def __init__(
        self, given: Mapping[str, Numbered], known: Mapping[Any, int], device: torch.device
    ) -> None:
        self._given, self.device = given, device
        # A decoder has new sizes on each call, and its layers ask for the same ones.
        self.size: Callable[[Size], int] = functools.cache(lambda n: sizes.evaluate(n, known))
        self.temporaries: dict[Buffer, Tensor] = {}

    def flat(self, buffer: Buffer) -> Tensor:
        if buffer.role != "temporary":
            return self._given[buffer.role][buffer.number]
        if buffer not in self.temporaries:
            count = self.size(buffer.count)
            self.temporaries[buffer] = torch.empty(count, dtype=buffer.dtype, device=self.device)
        return self.temporaries[buffer]

    def view(self, memory: Strided) -> Tensor:
        flat, shape = self.flat(memory.buffer), list(map(self.size, memory.shape))
        strides = list(map(self.size, memory.strides))
        for dim in reversed(range(len(shape))):  # torch reads a layout even from dims of size 1
            if shape[dim] == 1:
                strides[dim] = strides[dim + 1] * shape[dim + 1] if dim + 1 < len(shape) else 1
        return flat.as_strided(shape, strides, flat.storage_offset() + self.size(memory.offset))


class Kernel(Protocol):
    """One launch."""

    @property
    def name(self) -> str: ...

    @property
    def nodes(self) -> tuple[str, ...]: ...

    @property
    def buffers(self) -> Sequence[Buffer]: ...

    def bound_to(self, memory: Memory) -> Callable[[], None]: ...


Way = tuple[Kernel, ...]


class Stage(Protocol):
    """A part of a program that may be computed in several ways."""

    @property
    def buffers(self) -> Sequence[Buffer]: ...

    def way_for(self, memory: Memory) -> Way: ...


@dataclass(frozen=True)
class Called:
    call: Launch

    @property
    def name(self) -> str:
        return str(self.call.kernel.name)

    @property
    def nodes(self) -> tuple[str, ...]:
        return self.call.nodes

    @property
    def buffers(self) -> Sequence[Buffer]:
        return tuple(buffers_of(self.call))

    def way_for(self, memory: Memory) -> Way:
        return (self,)

    def bound_to(self, memory: Memory) -> Callable[[], None]:
        call = self.call
        operands = {name: memory.view(operand) for name, operand in call.operands.items()}

        def run() -> None:
            result = call.kernel.function(**operands)
            memory.temporaries[call.results[0].buffer] = result.contiguous().view(-1)

        return run


class Steps:
    def __init__(
        self,
        stages: Sequence[Stage],
        outputs: Mapping[int, Port],
        checks: int,
        device: torch.device,
    ) -> None:
        """`outputs` are those with memory of their own, by number."""
        self.stages, self.device = stages, device
        self._outputs, self._checks = outputs, checks
        last = {buffer: at for at, stage in enumerate(stages) for buffer in stage.buffers}
        self._last_uses: list[list[Buffer]] = [[] for _ in stages]
        for buffer, at in last.items():
            self._last_uses[at].append(buffer)

    def __call__(
        self,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        known: Mapping[Any, int],
        times: list[KernelTime] | None = None,
    ) -> list[Tensor]:
        """The outputs, then a flag for each check. Each input is dense, in its port's order."""
        results = {
            at: torch.empty_permuted(
                [sizes.evaluate(size, known) for size in port.shape],
                port.order,
                dtype=port.dtype,
                device=self.device,
            )
            for at, port in self._outputs.items()
        }
        status = torch.empty(self._checks, dtype=torch.bool, device=self.device)
        given: dict[str, Numbered] = {"input": inputs, "weight": weights, "output": results}
        memory = Memory(given | {"status": [status]}, known, self.device)
        for stage, finished in zip(self.stages, self._last_uses, strict=True):
            for kernel in stage.way_for(memory):
                start = 0 if times is None else _now()
                kernel.bound_to(memory)()
                if times is not None:
                    times.append(KernelTime(kernel.name, kernel.nodes, _now() - start))
            for buffer in finished:
                memory.temporaries.pop(buffer, None)
        return [*results.values(), status]


def _now() -> float:
    if machine.gpu:
        machine.gpu.current_stream().synchronize()
    return time.perf_counter()
