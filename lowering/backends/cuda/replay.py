"""Capturing the runs that repeat as CUDA graphs. This has not yet run on a GPU.

All the graphs of a device take their memory from one pool, so each may overwrite any other's. They
therefore run one after another, and a call copies its tensors in and out within its turn.

cuBLAS keeps a workspace for each stream, which anyone may free. Nothing but captures runs on the
pool's stream, so that workspace is the pool's too, and is a temporary like any other.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acc.torch_private.addresses import address_of
from lowering.backends.cuda import machine
from lowering.runtime.making import without_collections

Run = Callable[[Sequence[Tensor]], list[Tensor]]
Addresses = tuple[int, ...]

REPEATS, RECENT = 3, 32  # sizes are captured on their third call among the last 32 with no graph
MAX_GRAPHS = 32  # of one program; each keeps its inputs and outputs
FIRST_PAUSE = 16  # calls before a failed capture is tried again; it doubles each time


class Pool:
    def __init__(self, device: torch.device) -> None:
        gpu = machine.gpu
        self._stream, self._handle = machine.private_stream(), gpu.graph_pool_handle()
        self._lock, self._idle = threading.Lock(), gpu.Event()
        # torch frees a pool with its last graph, though cuBLAS may go on using the workspace.
        with self.capturing() as self._keeper:
            torch.zeros(1, device=device)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Any]:
        """`torch.cuda.graph` would wait for the whole device, and stay on the stream if it failed.
        A graph that the collector destroyed meanwhile would end the capture."""
        graph = machine.gpu.CUDAGraph()
        with without_collections(), machine.gpu.stream(self._stream):
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                yield graph
            finally:
                graph.capture_end()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        stream = machine.gpu.current_stream()
        with self._lock:
            stream.wait_event(self._idle)
            try:
                yield
            finally:
                self._idle.record(stream)


pools: dict[torch.device, Pool] = {}


class Captured:
    """It reads the inputs that are `in_place` where they lie, and serves only calls on those."""

    def __init__(
        self, pool: Pool, run: Run, inputs: Sequence[Tensor], in_place: Collection[int]
    ) -> None:
        self._pool = pool
        self._addresses = [(at, address_of(inputs[at])) for at in in_place]
        with pool.capturing() as self._graph:
            self._copies = {
                at: torch.empty_like(x) for at, x in enumerate(inputs) if at not in in_place
            }
            self._outputs = run([self._copies.get(at, x) for at, x in enumerate(inputs)])

    def serves(self, addresses: Addresses) -> bool:
        return all(addresses[at] == address for at, address in self._addresses)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with self._pool.turn():
            for at, copy in self._copies.items():
                copy.copy_(inputs[at])
            self._graph.replay()
            return [tensor.clone() for tensor in self._outputs]


class _Call(NamedTuple):
    key: Hashable
    addresses: Addresses


class Replays:
    """The graphs of one program. The one that was used longest ago makes room for a new one."""

    def __init__(self, device: torch.device, written: Collection[int]) -> None:
        self._device, self._written = device, written
        self._graphs: OrderedDict[Captured, Hashable] = OrderedDict()
        self._recent: deque[_Call] = deque(maxlen=RECENT)
        self._lock = threading.Lock()
        self._pause, self._next_pause = 0, FIRST_PAUSE

    def __call__(self, sizes: Hashable, run: Run, inputs: Sequence[Tensor]) -> list[Tensor]:
        addresses = tuple(map(address_of, inputs))
        call = _Call((sizes, *(addresses[at] for at in self._written)), addresses)
        if graph := self._graph_for(call):
            return graph(inputs)
        with machine.exclusive:
            # This compiles, tunes, and gives the thread its libraries' handles. No capture can.
            outputs = run(inputs)
            if not self._graph_for(call):
                self._note(call, run, inputs)
        return outputs

    def _graph_for(self, call: _Call) -> Captured | None:
        with self._lock:
            for graph, key in reversed(self._graphs.items()):
                if key == call.key and graph.serves(call.addresses):
                    self._graphs.move_to_end(graph)
                    return graph
        return None

    def _note(self, call: _Call, run: Run, inputs: Sequence[Tensor]) -> None:
        self._recent.append(call)
        self._pause -= 1
        alike = [each.addresses for each in self._recent if each.key == call.key]
        if len(alike) < REPEATS or self._pause > 0:
            return
        unmoved = {at for at, seen in enumerate(zip(*alike, strict=True)) if len(set(seen)) == 1}
        with torch.inference_mode(False), torch.no_grad():
            graph = self._capture(run, inputs, unmoved)
        with self._lock:
            if graph:
                self._graphs[graph] = call.key
            if len(self._graphs) > MAX_GRAPHS:
                self._graphs.popitem(last=False)

    def _capture(self, run: Run, inputs: Sequence[Tensor], in_place: set[int]) -> Captured | None:
        device = self._device
        try:
            pool = pools.pop(device, None) or Pool(device)
            graph = Captured(pool, run, inputs, in_place)
        except RuntimeError as error:
            self._pause, self._next_pause = self._next_pause, 2 * self._next_pause
            # torch may go on sending allocations to that pool, and refuses to draw random numbers
            # until a capture has ended well. A new pool is the cure for both.
            with contextlib.suppress(RuntimeError):
                pools[device] = Pool(device)
            warnings.warn(f"the call runs without a CUDA graph for now: {error}", stacklevel=1)
            return None
        pools[device] = pool
        return graph
