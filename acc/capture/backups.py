"""Undoing what a run did to tensors and random generators."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from acc.torch_private import storage_of


class Backups:
    """The old contents of whatever a trace changes outside itself."""

    def __init__(self) -> None:
        self._storages: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._geometries: dict[int, tuple[Tensor, Tensor]] = {}

    def save(self, tensor: Tensor) -> None:
        self._geometries.setdefault(id(tensor), (tensor, tensor.data))
        storage = storage_of(tensor)
        if storage is not None and not tensor.is_meta and id(storage) not in self._storages:
            self._storages[id(storage)] = (storage, storage.clone())

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._geometries.values()]

    def restore(self) -> None:
        for storage, old in self._storages.values():
            if storage.nbytes() != old.nbytes():
                storage.resize_(old.nbytes())
            storage.copy_(old)
        for tensor, old_data in self._geometries.values():
            tensor.data = old_data


@contextlib.contextmanager
def rng_preserved() -> Iterator[None]:
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=devices):
        yield


class PythonRng:
    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def restore(self) -> bool:
        """Returns whether either generator had moved."""
        now = np.random.get_state()
        same = now[2:] == self._numpy[2:] and np.array_equal(now[1], self._numpy[1])  # type: ignore[index]
        moved = not same or random.getstate() != self._python
        if moved:
            random.setstate(self._python)
            np.random.set_state(self._numpy)
        return moved
