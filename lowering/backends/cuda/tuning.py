"""Timing the ways to compute a stage, and keeping the fastest. This has not yet run on a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from triton.runtime.errors import OutOfResources

from lowering.backends.cuda import machine
from lowering.backends.cuda.program import Memory, Way
from lowering.loops.arrays import Buffer
from passes.shapes.sizes import Size

_TRIALS = 5
# Filling this memory empties the cache, as the model's other layers would. It also keeps the GPU
# busy while Python launches the kernels, so that the time is theirs alone.
FILLER_BYTES, _FILLS = 128 << 20, 6
_fastest: dict[Hashable, int] = {}


@dataclass(eq=False)
class Choice:
    """Stages of one `kind` are timed once, for each power of two of their rows."""

    kind: Hashable
    rows: Size
    ways: Callable[[int], Sequence[Way]]  # for about this many rows; the first always works
    buffers: Sequence[Buffer]

    def __post_init__(self) -> None:
        self._chosen: dict[int, Way] = {}

    def way_for(self, memory: Memory) -> Way:
        """Call it with `machine.exclusive` held."""
        magnitude = max(memory.size(self.rows) - 1, 0).bit_length()
        if magnitude not in self._chosen:
            ways, key = self.ways(1 << magnitude), (self.kind, magnitude, memory.device)
            if machine.gpu is None or len(ways) == 1:
                return self._chosen.setdefault(magnitude, ways[-1])  # ours is the one to interpret
            if torch.are_deterministic_algorithms_enabled():
                return ways[0]
            if key not in _fastest:
                if machine.gpu.is_current_stream_capturing():
                    return ways[0]
                _fastest[key] = _fastest_of(ways, memory)
            self._chosen[magnitude] = ways[_fastest[key]]
        return self._chosen[magnitude]


def _fastest_of(ways: Sequence[Way], memory: Memory) -> int:
    try:
        filler = torch.empty(FILLER_BYTES, dtype=torch.uint8, device=memory.device)
    except torch.OutOfMemoryError:
        return 0
    times = [_milliseconds(way, memory, filler) for way in ways]
    return times.index(min(times))


def _milliseconds(way: Way, memory: Memory, filler: torch.Tensor) -> float:
    launches = []
    try:
        for kernel in way:  # compiles it, and gives the next its operand
            launches.append(kernel.bound_to(memory))
            launches[-1]()
    except OutOfResources:
        return math.inf
    trials = [[machine.gpu.Event(enable_timing=True) for _ in range(2)] for _ in range(_TRIALS)]
    for start, end in trials:
        for _ in range(_FILLS):
            filler.zero_()
        start.record()
        for each in launches:
            each()
        end.record()
    end.synchronize()
    return float(min(start.elapsed_time(end) for start, end in trials))
