"""Undoing what a run did to tensors and random generators."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acc.ir import inert, subclasses
from acc.torch_private import overrides_dispatch, set_version, storage_of, version_of


class Backups:
    """The old contents of whatever a trace changes outside itself."""

    def __init__(self) -> None:
        self._storages: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._geometries: dict[int, tuple[Tensor, Tensor]] = {}
        self._versions: list[tuple[Tensor, int]] = []
        self._trainable: dict[int, tuple[Tensor, bool]] = {}

    def save(self, tensor: Tensor) -> None:
        for inner in (held := subclasses.inner_tensors(tensor)).values():
            self.save(inner)
        if held and overrides_dispatch(type(tensor)):  # its own storage is a pretence
            return
        if id(tensor) not in self._geometries:
            self._geometries[id(tensor)] = (tensor, tensor.data)
            if not tensor.is_inference():
                self._versions.append((tensor, version_of(tensor)))
        storage = storage_of(tensor)
        if storage is not None and not tensor.is_meta and id(storage) not in self._storages:
            self._storages[id(storage)] = (storage, storage.clone())

    def save_requires_grad(self, tensor: Tensor) -> None:
        self._trainable.setdefault(id(tensor), (tensor, tensor.requires_grad))

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._geometries.values()]

    def restore(self) -> None:
        for storage, old in self._storages.values():
            if storage.nbytes() != old.nbytes():
                storage.resize_(old.nbytes())
            storage.copy_(old)
        self._storages.clear()  # the copies may be large, and the tape outlives the trace
        for tensor, old_data in self._geometries.values():
            tensor.data = old_data
        for tensor, version in reversed(self._versions):  # views share one count
            set_version(tensor, version)
        for tensor, requires_grad in self._trainable.values():
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad


@contextlib.contextmanager
def rng_preserved() -> Iterator[None]:
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=devices):
        yield


PYTHON_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


class PythonRng:
    """The states of Python's and NumPy's global generators, and of those that a model keeps."""

    def __init__(self, kept: Iterable[Any]) -> None:
        accessors = map(_accessors, (random, np.random, *kept))
        self._saved = [(get, put, get()) for get, put in accessors]

    def restore(self) -> bool:
        """Returns whether any generator had moved."""
        moved = [(put, old) for get, put, old in self._saved if not _same_state(get(), old)]
        for put, old in moved:
            put(old)
        return bool(moved)


def _accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if inert.is_a(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    if inert.is_a(generator, torch.Generator):
        return generator.get_state, generator.set_state
    if inert.is_a(generator, random.SystemRandom):
        return lambda: None, lambda state: None
    if generator is random or inert.is_a(generator, random.Random):
        return generator.getstate, generator.setstate
    return functools.partial(generator.get_state, legacy=False), generator.set_state


def _same_state(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(_same_state(part, b[key]) for key, part in a.items())
    return bool(np.array_equal(a, b) if isinstance(a, np.ndarray | Tensor) else a == b)
