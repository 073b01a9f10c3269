"""A strict stand-in for `torch.cuda`, on CPU tensors and Triton's interpreter.

Work runs at once, or is recorded while its stream is captured. What CUDA and torch document as an
error, or leave undefined, is noted in `violations`:

- two accesses to memory, one of them a write, that no stream or event puts in order;
- a wait for a stream or an event during the thread's own capture, or for the whole device during
  anyone's. Loading a kernel counts as the latter;
- a thread's first use of cuBLAS, or a timed event, inside a capture;
- work of another thread on a stream that is being captured. `Stream()` lends one of 32;
- two captures at once, or one on the default stream;
- a replay whose cuBLAS workspace has been freed.

The graphs of a pool share its memory, so a replay fills all the others' tensors with rubbish.
"""

import contextlib
import itertools
import threading
import time
import weakref
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _pop_mode,
    _push_mode,
)

from acc.ir import structure
from lowering.backends.cuda import launch, machine, replay, tuning

aten = torch.ops.aten
_CUBLAS = (aten.mm, aten.addmm, aten.bmm, aten._addmm_activation, aten.linear, aten.matmul)
_POOLED_STREAMS = 32


class CudaError(RuntimeError):
    pass


def _bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def _spoil(storage):
    _bytes(storage).fill_(0xFF)


def _storages(value):
    return [tensor.untyped_storage() for tensor in structure.tensors_in(value)]


@dataclass(eq=False)
class Stream:
    gpu: "Gpu"
    seen: Counter = field(default_factory=Counter)  # of each stream's work, how much precedes ours
    capture: "Graph | None" = None

    def wait_event(self, event):
        with self.gpu.lock:
            self.gpu.require(self.capture is None, "a capture waits for work outside it")
            self.seen |= event.seen

    def synchronize(self):
        self.gpu.require(self.capture is None, "a wait for a stream that is being captured")
        self.gpu.wait_for(self.seen)


@dataclass(eq=False)
class Event:
    gpu: "Gpu"
    is_timed: bool
    seen: Counter = field(default_factory=Counter)
    at: float = 0.0

    def record(self, stream=None):
        stream = stream or self.gpu.current_stream()
        with self.gpu.lock:
            self.gpu.require(stream.capture is None, "an event is recorded in a capture")
            self.seen, self.at = stream.seen.copy(), self.gpu.thread.spent
            self.gpu.counts["timings"] += self.is_timed

    def synchronize(self):
        self.gpu.wait_for(self.seen)

    def elapsed_time(self, end):
        return end.at - self.at


@dataclass(eq=False)
class Pool:
    """It lives for as long as one of its graphs."""

    graphs: weakref.WeakSet = field(default_factory=weakref.WeakSet)
    is_wedged: bool = False


@dataclass(eq=False)
class Workspace:
    pool: Pool | None
    is_freed: bool = False


class Graph:
    def __init__(self, gpu):
        self._gpu, self.work, self.storages, self.workspaces = gpu, [], [], set()
        self.is_broken = self._is_whole = False

    def capture_begin(self, pool, capture_error_mode="global"):
        gpu, stream = self._gpu, self._gpu.current_stream()
        with gpu.lock:
            gpu.require(stream is not gpu.default_stream, "a capture of the default stream")
            gpu.require(gpu.capturing is None, "two captures at once")
            gpu.require(capture_error_mode == "thread_local", "other threads' calls would fail")
            gpu.require(not pool.is_wedged, "a capture into the pool of one that failed")
            self.pool, self.stream, self.thread = pool, stream, threading.get_ident()
            stream.capture = gpu.capturing = self
            pool.graphs.add(self)
            weakref.finalize(self, gpu.clear_workspaces, stream)  # as torch does
        time.sleep(0.01)  # other threads get a turn

    def capture_end(self):
        gpu = self._gpu
        with gpu.lock:
            self.stream.capture = gpu.capturing = None
            gpu.counts["failed captures" if self.is_broken else "captures"] += 1
        if self.is_broken:
            self.pool.is_wedged = True
            raise CudaError("operation failed due to a previous error during capture")
        self._is_whole = True

    def replay(self):
        gpu, stream = self._gpu, self._gpu.current_stream()
        with gpu.lock, gpu.unwatched():
            gpu.require(self._is_whole and stream.capture is None, "a replay that cannot be made")
            for each in self.workspaces:
                is_there = not each.is_freed or each.pool is self.pool
                gpu.require(is_there, "a graph uses a cuBLAS workspace that was freed")
            theirs = [s for graph in self.pool.graphs if graph is not self for s in graph.storages]
            gpu.access(stream, [], theirs)
            for storage in theirs:
                _spoil(storage)
            for run in self.work:
                gpu.access(stream, *run())
            gpu.counts["replays"] += 1


class _Thread(threading.local):
    stream, has_cublas, spent = None, False, 0.0


class Gpu:
    def __init__(self):
        self.lock, self.thread = threading.RLock(), _Thread()
        self.violations, self.counts = [], Counter()
        self.default_stream, self.capturing = Stream(self), None
        self.costs = {"cublas": 1.0, "triton": 1.0}  # of a launch, as timed events see it
        self.failures = 0  # so many more captures of a program break at a kernel
        self._lent = itertools.cycle([Stream(self) for _ in range(_POOLED_STREAMS)])
        self._finished = Counter()  # what the host has waited for
        self._accesses = weakref.WeakKeyDictionary()  # by storage: the last write, and reads since
        self._workspaces, self._loaded = {}, set()
        self._interpret = launch.launch

    def install(self, monkeypatch):
        monkeypatch.setattr(machine, "gpu", self)
        monkeypatch.setattr(machine, "private_stream", lambda: Stream(self))
        monkeypatch.setattr(launch, "launch", self._launch)
        monkeypatch.setattr(Tensor, "record_stream", lambda tensor, stream: None)
        monkeypatch.setattr(replay, "pools", {})
        monkeypatch.setattr(tuning, "_fastest", {})
        monkeypatch.setattr(tuning, "FILLER_BYTES", 64)
        return self

    # What torch.cuda has

    def Stream(self):
        return next(self._lent)

    def Event(self, enable_timing=False):
        return Event(self, enable_timing)

    def CUDAGraph(self):
        return Graph(self)

    def graph_pool_handle(self):
        return Pool()

    def current_stream(self):
        return self.thread.stream or self.default_stream

    def is_current_stream_capturing(self):
        return self.current_stream().capture is not None

    def synchronize(self):
        self.require(self.capturing is None, "a wait for the device during a capture")
        for write, reads in list(self._accesses.values()):
            self.wait_for(Counter(write) | Counter(reads))

    @contextlib.contextmanager
    def stream(self, stream):
        previous, self.thread.stream = self.thread.stream, stream
        try:
            yield
        finally:
            self.thread.stream = previous

    @contextlib.contextmanager
    def device(self, device=None):
        """Inside it, torch's ops are work on the current stream."""
        with _HostReads(self), _Ops(self):
            yield

    def clear_workspaces(self, stream=None):
        with self.lock:
            for key in [key for key in self._workspaces if stream in (None, key[1])]:
                self._workspaces.pop(key).is_freed = True

    # The rules

    def require(self, holds, violation):
        if not holds:
            self.violations.append(violation)
            if self.capturing:
                self.capturing.is_broken = True
            raise CudaError(violation)

    def wait_for(self, seen):
        with self.lock:
            is_ours = self.capturing and self.capturing.thread == threading.get_ident()
            self.require(not is_ours, "a wait during the thread's capture")
            self._finished |= seen
            self.counts["waits"] += 1

    def access(self, stream, read, written):
        stream.seen[stream] += 1
        before, now = stream.seen | self._finished, (stream, stream.seen[stream])
        for storage, is_write in [*((s, False) for s in read), *((s, True) for s in written)]:
            write, reads = self._accesses.get(storage, ({}, {}))
            for other, count in [*write.items(), *(reads.items() if is_write else ())]:
                self.require(before[other] >= count, "two streams use memory in no order")
            self._accesses[storage] = (
                (dict([now]), {}) if is_write else (write, reads | dict([now]))
            )

    @contextlib.contextmanager
    def unwatched(self):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            yield

    def submit(self, run):
        """`run` does the work, and returns the storages that it read and wrote."""
        stream = self.current_stream()
        if (graph := stream.capture) is None:
            return self.access(stream, *run())
        self.require(graph.thread == threading.get_ident(), "work lands in another's capture")
        return graph.work.append(run)

    def use_cublas(self):
        stream = self.current_stream()
        graph, key = stream.capture, (threading.get_ident(), stream)
        self.require(self.thread.has_cublas or not graph, "cuBLAS starts up in a capture")
        self.thread.has_cublas = True
        self.thread.spent += self.costs["cublas"]
        self.counts["cublas"] += 1
        workspace = self._workspaces.setdefault(key, Workspace(graph and graph.pool))
        if graph:
            graph.workspaces.add(workspace)

    def _launch(self, function, programs, arguments, *options, **named):
        def run():
            storages = _storages(list(arguments))
            before = [_bytes(storage).clone() for storage in storages]
            self._interpret(function, programs, arguments, *options, **named)
            pairs = zip(storages, before, strict=True)
            return storages, [s for s, old in pairs if not torch.equal(_bytes(s), old)]

        with self.lock, self.unwatched():
            if function not in self._loaded:
                self.require(self.capturing is None, "a kernel is loaded during a capture")
                self._loaded.add(function)
            if self.failures and (graph := self.current_stream().capture):
                self.failures, graph.is_broken = self.failures - 1, True
                raise CudaError("a planted failure")
            self.thread.spent += self.costs["triton"]
            self.counts["triton"] += 1
            self.submit(run)


class _HostReads(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (Tensor.tolist, Tensor.item, Tensor.cpu, Tensor.numpy, Tensor.__bool__):
            self._gpu.current_stream().synchronize()
        return func(*args, **kwargs or {})


class _Ops(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __enter__(self):
        """torch's own also sets flags of the process, which threads would restore out of order."""
        _push_mode(self)
        return self

    def __exit__(self, *_):
        _pop_mode()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        gpu, kwargs = self._gpu, kwargs or {}
        if func.is_view or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        with gpu.lock, gpu.unwatched():
            if func.overloadpacket in _CUBLAS:
                gpu.use_cublas()
            read = _storages((args, kwargs))
            if func._schema.is_mutable:
                gpu.submit(lambda: (read, _storages(func(*args, **kwargs))))
                return args[0]
            result = func(*args, **kwargs)
            made = _storages(result)
            if graph := gpu.current_stream().capture:
                graph.storages += made
            is_captured, is_empty = graph is not None, "empty" in func.__name__
            for storage in made if is_captured or is_empty else ():
                _spoil(storage)

            def run():
                if is_captured:
                    for storage, new in zip(made, _storages(func(*args, **kwargs)), strict=True):
                        storage.copy_(new)
                return read, made

            if not is_empty:
                gpu.submit(run)
            return result
