"""Capturing a run as a CUDA graph, once for each set of sizes. This has not yet run on a GPU."""

from __future__ import annotations

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

Run = Callable[[Sequence[Tensor]], list[Tensor]]

MAX_GRAPHS = 8  # each keeps the memory of a whole call
_capturing = threading.Lock()  # torch allows one capture at a time in a process


class Captured:
    """A graph reads and writes fixed addresses, so each call copies its tensors in and out."""

    def __init__(self, run: Run, inputs: Sequence[Tensor]) -> None:
        caller, side = torch.cuda.current_stream(), torch.cuda.Stream()
        self._inputs = [tensor.clone() for tensor in inputs]
        self._graph, self.idle = torch.cuda.CUDAGraph(), torch.cuda.Event()
        side.wait_stream(caller)
        with torch.cuda.stream(side):
            run(self._inputs)  # compiles, tunes and lets the libraries choose, which no capture can
        with (
            _capturing,
            torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"),
        ):
            self._outputs = run(self._inputs)
        self.idle.record(side)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        stream = torch.cuda.current_stream()
        stream.wait_event(self.idle)  # the last call may have been on another stream
        for fixed, given in zip(self._inputs, inputs, strict=True):
            fixed.copy_(given)
        self._graph.replay()
        outputs = [tensor.clone() for tensor in self._outputs]
        self.idle.record(stream)
        return outputs


class Replays:
    """The graphs of one program. The one that was used longest ago makes room for a new one."""

    def __init__(self) -> None:
        self._graphs: OrderedDict[Hashable, Captured | None] = OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, key: Hashable, run: Run, inputs: Sequence[Tensor]) -> list[Tensor]:
        if torch.cuda.is_current_stream_capturing():  # the caller is making a graph of their own
            return run(inputs)
        with self._lock:
            if key not in self._graphs:
                self._make_room()
                self._graphs[key] = self._capture(run, inputs)
            self._graphs.move_to_end(key)
            return (self._graphs[key] or run)(inputs)

    def _make_room(self) -> None:
        if len(self._graphs) >= MAX_GRAPHS and (oldest := self._graphs.popitem(last=False)[1]):
            oldest.idle.synchronize()

    @staticmethod
    def _capture(run: Run, inputs: Sequence[Tensor]) -> Captured | None:
        try:
            with torch.inference_mode(False), torch.no_grad():
                return Captured(run, inputs)
        except RuntimeError as error:
            warnings.warn(f"the call runs without a CUDA graph: {error}", stacklevel=1)
            return None
