"""How many threads a call has, and the OpenMP runtime that gives them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from acc.torch_private import native_library_path
from lowering.backends.cpu.headers import STRUCTS
from lowering.kit import forking

_PROCESS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def count() -> int:
    """torch's number, but no more than there are cores: the rest would only wait for one."""
    if (wanted := torch.get_num_threads()) == 1:
        return 1
    if forking.is_child:
        _say(logging.WARNING, 1, wanted, 'a forked process has none of torch\'s. Use "spawn"')
        return 1
    if openmp() is None:
        _say(logging.WARNING, 1, wanted, "this torch has no OpenMP. Install an official build")
        return 1
    if (most := cores()) < wanted:
        _say(logging.INFO, most, wanted, "this process has no more cores")
    return min(wanted, most)


@functools.cache
def _say(level: int, granted: int, wanted: int, why: str) -> None:
    logging.getLogger("acc").log(level, "acc uses %d of %d threads, since %s", granted, wanted, why)


@functools.cache
def cores() -> int:
    """That this process may use, by its affinity and its container's quota."""
    return min([_processors(), *map(math.ceil, _quotas())])


def _processors() -> int:
    """OpenMP knows the affinity that the process had before it bound this thread to one core."""
    return int(ctypes.CDLL(native_library_path()).omp_get_num_procs())


def _quotas() -> Iterator[float]:
    """In cores, of its control groups of either version and of those above them."""
    for line in _PROCESS.read_bytes().splitlines() if _PROCESS.exists() else ():
        _, controllers, path = os.fsdecode(line).split(":", 2)
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        if not controllers or "cpu" in controllers.split(","):
            for group in (own := Path(path.lstrip("/")), *own.parents):
                with contextlib.suppress(OSError, ValueError):  # it has none, or one of "max"
                    texts = ((_GROUPS / controllers / group / name).read_bytes() for name in names)
                    quota, period = map(int, b" ".join(texts).split())
                    yield from [quota / period] * (quota > 0)


@functools.cache
def openmp() -> Any:
    """An `acc_openmp` for the runtime that torch links to, or None if it has none."""
    try:
        library = ctypes.CDLL(native_library_path())
        functions = {
            "parallel": library.GOMP_parallel,
            "thread_index": library.omp_get_thread_num,
            "thread_count": library.omp_get_num_threads,
        }
    except (OSError, AttributeError):
        return None
    addresses: Any = {name: ctypes.cast(f, ctypes.c_void_p).value for name, f in functions.items()}
    return ctypes.create_string_buffer(STRUCTS["acc_openmp"].packed(**addresses))
