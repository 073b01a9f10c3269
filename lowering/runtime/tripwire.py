"""Telling, in microseconds, whether any of thousands of containers has changed.

After a model has run, its Python objects are out of the cache, and visiting them one by one costs
a miss each. One gather by address takes all those misses at once.
"""

from __future__ import annotations

import copy
import ctypes
import gc
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

# Up to Python 3.12, a dict counts its changes (PEP 509) in the word that follows its length.
_HAS_VERSIONS = sys.version_info < (3, 13)
_VERSION_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)
_SEPARATOR = (None,)  # so that an item cannot move unseen to the next container


def gather(addresses: Sequence[int], word: Any) -> Callable[[], bytes]:
    """A reader of the aligned words at these addresses, which the caller must keep valid."""
    if not addresses:
        return bytes
    start, size = min(addresses), np.dtype(word).itemsize
    offsets = (np.array(addresses, dtype=np.intp) - start) // size
    span = (ctypes.c_char * (max(addresses) - start + size)).from_address(start)
    take = np.frombuffer(memoryview(span), dtype=word).take
    return lambda: take(offsets).tobytes()


class Tripwire:
    """Over dicts, lists, sets and cells, whose items are compared by identity, and arrays."""

    def __init__(self, holders: Iterable[Any]) -> None:
        self._versioned: list[Any] = []
        self._arrays: list[np.ndarray[Any, Any]] = []
        self._listed: list[Any] = []
        for holder in holders:
            if _HAS_VERSIONS and issubclass(type(holder), dict):
                self._versioned.append(holder)
            elif type(holder) is np.ndarray:
                self._arrays.append(holder)
            else:
                self._listed += (holder, _SEPARATOR)
        self._read_versions = gather([id(d) + _VERSION_OFFSET for d in self._versioned], np.uint64)
        self._arm()

    def _arm(self) -> None:
        self._versions = self._read_versions()
        self._items = gc.get_referents(*self._listed)
        self._bytes = [array.tobytes() for array in self._arrays]

    def is_tripped(self) -> bool:
        return self._read_versions() != self._versions or self._others_differ()

    def _others_differ(self) -> bool:
        if self._listed:
            items = gc.get_referents(*self._listed)
            if len(items) != len(self._items) or not all(map(operator.is_, items, self._items)):
                return True
        return bool(self._arrays) and [array.tobytes() for array in self._arrays] != self._bytes

    def rearmed(self) -> tuple[Tripwire, list[Any]]:
        """A new wire over the same holders, and those of them that may have changed."""
        wire = copy.copy(self)
        wire._arm()
        old, new = (np.frombuffer(each._versions, np.uint64) for each in (self, wire))
        moved = [self._versioned[index] for index in (old != new).nonzero()[0]]
        return wire, moved + (self._listed[::2] + self._arrays if self._others_differ() else [])
