"""Calling a built program."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from acc.errors import RunError
from acc.torch_private import native_library_path
from lowering.kit import Binding
from passes.shapes import sizes
from passes.shapes.sizes import Shape

_OPENMP = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")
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
class Layout:
    """A dense float32 tensor: its shape, and its dims from the outermost in memory."""

    shape: Shape
    order: tuple[int, ...]


def _pointers(tensors: Sequence[Tensor]) -> Any:
    return (ctypes.c_void_p * len(tensors))(*[tensor.data_ptr() for tensor in tensors])


class NativeProgram:
    """Safe to call from many threads: each call has an arena of its own, and holds no GIL."""

    def __init__(
        self,
        library: ctypes.CDLL,
        weights: list[Tensor],
        symbols: dict[Any, Binding],
        inputs: list[Layout],
        outputs: list[Layout],
    ) -> None:
        self._run, self._arena_floats = library.acc_run, library.acc_arena_floats
        self._run.argtypes = [*[ctypes.c_void_p] * 5, ctypes.c_int, ctypes.c_void_p]
        self._arena_floats.restype = ctypes.c_int64
        self._weights, self._weight_pointers = weights, _pointers(weights)
        self._symbols, self._outputs = symbols, outputs
        self._orders = [None if list(x.order) == sorted(x.order) else x.order for x in inputs]
        self._idle_arenas: list[
            Tensor
        ] = []  # reused, since fresh pages cost more than small models
        self._sized = functools.lru_cache(maxsize=64)(self._at_sizes)

    def _at_sizes(self, values: tuple[int, ...], threads: int) -> tuple[Any, int, list[Any]]:
        """(the sizes for C, the arena's length, each output's shape and strides)."""
        known = dict(zip(self._symbols, values, strict=True))
        outputs = []
        for layout in self._outputs:
            shape = [sizes.evaluate(size, known) for size in layout.shape]
            outputs.append(
                (shape, torch.empty_permuted(shape, layout.order, device="meta").stride())
            )
        array = (ctypes.c_int64 * len(values))(*values)
        return array, self._arena_floats(array, threads), outputs

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        openmp = _openmp()
        threads = 1 if _forked or openmp is None else torch.get_num_threads()
        values = tuple([binding.read(inputs) for binding in self._symbols.values()])
        array, floats, layouts = self._sized(values, threads)
        dense = [
            (tensor if order is None else tensor.permute(order)).resolve_neg().contiguous()
            for tensor, order in zip(inputs, self._orders, strict=True)
        ]
        outputs = [
            torch.empty_strided(*layout, dtype=torch.float32, device="cpu") for layout in layouts
        ]
        arena = self._take_arena(floats)
        pointers = (self._weight_pointers, _pointers(dense), _pointers(outputs), arena.data_ptr())
        status = self._run(array, *pointers, threads, openmp)
        self._idle_arenas.append(arena)
        if status:
            raise RunError(f"the native program failed with status {status}")
        return outputs

    def _take_arena(self, floats: int) -> Tensor:
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            arena = None
        if arena is None or arena.shape[0] < floats:
            arena = torch.empty(floats, dtype=torch.float32, device="cpu")
        return arena
