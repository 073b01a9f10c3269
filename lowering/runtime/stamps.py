"""Telling whether a weight is what it was, without reading it all.

torch's own count of writes misses those through `.data` and NumPy, fused optimizers and inference
mode. So a weight's memory is marked, and torch clears the mark for anything that may write. Memory
that cannot be marked has only that count. On the host, either kind also has its first, middle and
last words compared, which shows a write of the whole through a pointer that was taken earlier.
"""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import itertools
import mmap
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from acc.torch_private import ambient, marks, storage_of, tensor_headers, version_of
from acc.torch_private.addresses import address_of
from lowering.runtime.tripwire import gather

_MAPS = Path("/proc/self/maps")
_PAGES = Path("/proc/self/pagemap")


@dataclass
class _Memory:
    serial: int  # a new one after each write that was seen
    contents: bytes = b""  # of memory that is compared whole
    mapping: torch.UntypedStorage | None = None  # where it was, which a NumPy view may still be


_memories: weakref.WeakKeyDictionary[torch.UntypedStorage, _Memory] = weakref.WeakKeyDictionary()
_serials = itertools.count()
_remarkings = 0  # one watch's new mark must not hide a write from another


class WeightWatch:
    """`read` are tensors whose values were taken; `handed` are only referred to.

    Those of `read` that are also `compared` get no mark, and are compared byte for byte.
    """

    def __init__(
        self, read: Sequence[Tensor], handed: Sequence[Tensor], compared: Sequence[Tensor]
    ) -> None:
        files = _PrivateFiles()
        in_memory = [tensor for tensor in read if _is_memory(tensor)]
        self._compared = [tensor.data for tensor in compared if _is_on_host(tensor)]
        self._contents = list(map(_serial_by_contents, self._compared))
        unmarked = set(map(id, compared))
        self._marked = [t.data for t in in_memory if id(t) not in unmarked and _mark(t, files)]
        self._remarkings, self._serials = _remarkings, list(map(_serial, self._marked))
        self._counted = [t for t in read if not (t.is_inference() or _is_marked(t))]
        self._versions = list(map(version_of, self._counted))
        self._tensors = [tensor for tensor in (*read, *handed) if _is_strided(tensor)]
        self._aliases = [tensor.data for tensor in self._tensors]
        self._in_memory = [tensor.data for tensor in in_memory]
        self._addresses = list(map(address_of, self._in_memory))
        found = list(map(tensor_headers.header_words, self._tensors))
        self._has_headers = None not in found
        known = self._tensors if self._has_headers else []
        self._read_handles = gather(list(map(tensor_headers.handle_word, known)), np.uintp)
        self._read_headers = gather(
            [at for words in found[: len(known)] for at in words or ()], np.uintp
        )
        self._handles = self._read_handles()
        self._headers: bytes | None = None  # as they were when torch last said that all was well
        self._read_words = gather([at for t in in_memory for at in _sampled(t)], np.uint32)
        self._words = self._read_words()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Around a backend's load, whose own requests for pointers are no writes."""
        yield
        for tensor in itertools.filterfalse(marks.is_marked, self._marked):
            marks.mark(tensor)

    def has_changed(self) -> bool:
        if self._read_handles() != self._handles:  # first: the headers may have been freed
            return True
        if (now := self._read_headers()) != self._headers:
            if not self._are_marked_and_in_place():
                return True
            self._headers = now if self._has_headers else None
        return (
            (self._remarkings != _remarkings and self._was_marked_again())
            or (self._counted != [] and list(map(version_of, self._counted)) != self._versions)
            or self._read_words() != self._words  # late: these may have been freed too
            or (
                self._compared != []
                and list(map(_serial_by_contents, self._compared)) != self._contents
            )
        )

    def _are_marked_and_in_place(self) -> bool:
        return (
            all(map(marks.is_marked, self._marked))
            and all(map(Tensor.is_set_to, self._tensors, self._aliases))
            and not self.has_moved()
        )

    def has_moved(self) -> bool:
        """Whether a pointer to one of the weights may now dangle."""
        return list(map(address_of, self._in_memory)) != self._addresses

    def _was_marked_again(self) -> bool:
        remarkings = _remarkings
        if list(map(_serial, self._marked)) != self._serials:
            return True
        self._remarkings = remarkings
        return False


def stamp(tensor: Tensor) -> Hashable:
    """Of a watched tensor: the same for as long as no change to it is seen."""
    if not _is_strided(tensor):
        return next(_serials)
    version = None if tensor.is_inference() or _is_marked(tensor) else version_of(tensor)
    geometry = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.is_neg()
    return _serial(tensor), version, *geometry, *sampled_words(tensor)


def sampled_words(tensor: Tensor) -> list[bytes]:
    return [ctypes.string_at(at, 4) for at in _sampled(tensor)]


def _is_strided(tensor: Tensor) -> bool:
    is_odd = tensor.is_nested or tensor.is_quantized or ambient.stand_in_kind(tensor)
    return not is_odd and storage_of(tensor) is not None and tensor.numel() > 0


def _is_memory(tensor: Tensor) -> bool:
    return (tensor.is_cpu or tensor.is_cuda) and _is_strided(tensor)


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu and _is_strided(tensor)


def _is_marked(tensor: Tensor) -> bool:
    return _is_memory(tensor) and marks.is_marked(tensor)


def _memory_of(tensor: Tensor) -> _Memory:
    return _memories.setdefault(tensor.untyped_storage(), _Memory(next(_serials)))


def _serial(tensor: Tensor) -> int:
    return _memory_of(tensor).serial


def _serial_by_contents(tensor: Tensor) -> int:
    memory = _memory_of(tensor)
    contents = ctypes.string_at(_start_of_storage(tensor), tensor.untyped_storage().nbytes())
    if contents != memory.contents:
        memory.serial, memory.contents = next(_serials), contents
    return memory.serial


def _start_of_storage(tensor: Tensor) -> int:
    return address_of(tensor) - int(tensor.storage_offset()) * tensor.itemsize


def _mark(tensor: Tensor, files: _PrivateFiles) -> bool:
    global _remarkings
    if marks.is_marked(tensor):
        return True
    is_known, memory = tensor.untyped_storage() in _memories, _memory_of(tensor)
    previous, memory.serial = memory.serial, next(_serials)  # before the mark, for other threads
    _remarkings += is_known
    if marks.mark(tensor):
        return True
    # Checkpoints are loaded by mapping their files. No other process sees it, so it can move.
    if _is_on_host(tensor) and files.hold(address := _start_of_storage(tensor)):
        memory.mapping = marks.moved_to_own_memory(tensor.untyped_storage())
        if memory.mapping is not None:
            _drop_pages(address, memory.mapping.nbytes())
            return marks.mark(tensor)
    memory.serial = previous
    return False


def _drop_pages(address: int, length: int) -> None:
    """Unless the file could not bring them back: a NumPy view may still read them."""
    start = address + -address % mmap.PAGESIZE
    whole = (address + length - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if whole > 0 and _are_as_in_the_file(start // mmap.PAGESIZE, whole // mmap.PAGESIZE):
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(whole), mmap.MADV_DONTNEED
        )


def _are_as_in_the_file(first_page: int, count: int) -> bool:
    try:
        with _PAGES.open("rb") as stream:
            stream.seek(8 * first_page)
            entries = np.frombuffer(stream.read(8 * count), np.uint64)
    except OSError:
        return False
    states = entries >> np.uint64(61)  # from the top: in memory, swapped out, the file's own
    return len(states) == count and bool(np.isin(states, (0b000, 0b101)).all())


def _sampled(tensor: Tensor) -> list[int]:
    """The addresses of three aligned words inside a tensor, if the host can read them."""
    if not _is_on_host(tensor):
        return []
    start, storage = address_of(tensor), tensor.untyped_storage()
    room = storage.nbytes() - int(tensor.storage_offset()) * tensor.itemsize
    first, last = -(-start // 4), (start + min(tensor.nbytes, room)) // 4 - 1
    return [4 * first, 4 * ((first + last) // 2), 4 * last] if first <= last else []


class _PrivateFiles:
    """The files that this process has mapped so that its writes stay its own."""

    @functools.cached_property
    def _edges(self) -> list[int]:
        rows = map(bytes.split, _MAPS.read_bytes().splitlines() if _MAPS.exists() else ())
        spans = (row[0] for row in rows if row[1].endswith(b"p") and row[4] != b"0")
        return [int(edge, 16) for span in spans for edge in span.split(b"-")]

    def hold(self, address: int) -> bool:
        return bisect.bisect(self._edges, address) % 2 == 1
