"""What a trace knows of each storage that it meets. It keeps none of them alive."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from acc.capture.record.origins import Origin
from acc.torch_private import storage_of


@dataclass
class Memory:
    made_here: bool  # allocated during the trace, so that nothing outside can see a write
    views: dict[Any, Origin] = field(default_factory=dict)  # by geometry


class Storages:
    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], Memory]] = {}

    def of(self, tensor: Tensor, *, made_here: bool | None = None) -> Memory | None:
        """The record of a tensor's storage. Passing `made_here` starts one if there is none."""
        if (storage := storage_of(tensor)) is None:
            return None
        known = self._known.get(id(storage))
        if known and known[0]() is storage:
            return known[1]
        if made_here is None:
            return None
        self._known[id(storage)] = (weakref.ref(storage), memory := Memory(made_here))
        return memory


def geometry(tensor: Tensor) -> Any:
    if tensor.is_nested:
        return None
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
