"""The folder of built files, which processes share without waiting for each other.

A file is built in a private folder and renamed into place, so others see all of it or nothing. It
ends in its own checksum, because loading a truncated library would kill the process. Any file may
be deleted at any time: a loaded library outlives its name, and a missing one is built again.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from acc.errors import BuildError, UsageError

Result = TypeVar("Result")

_DEFAULT_MEGABYTES = 512
_CHECKSUM_BYTES = 32
# The folder may hold the user's files too, and only these are ever removed.
_BUILT = re.compile(r"\w+-[0-9a-f]{32}\.(s?o|json|engine)")
_WORKSHOP = re.compile(r"building-\w{8}")
_LOCKED = "locked"  # a file that a builder adds to its workshop once it holds the lock
_LONGEST_BUILD = 3600  # seconds


def folder() -> Path:
    if chosen := os.environ.get("ACC_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "acc")


def limit() -> float:
    """In bytes."""
    text = os.environ.get("ACC_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= math.inf:
            return float(text) * 2**20
    raise UsageError(f"ACC_CACHE_MB is {text!r}", hint="set it to a number of megabytes, or inf")


def digest(*parts: str) -> str:
    """For the name of a file, from all that it depends on."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def cached(path: Path, build: Callable[[Path], object], use: Callable[[Path], Result]) -> Result:
    """`use` a file of the cache, which is built if it is missing or damaged."""
    with contextlib.suppress(OSError):
        if read(path) is not None:
            return use(path)
    most = limit()
    try:
        result = _in_workshop(path.parent, path.name, build, use, path)
    except OSError as error:
        warnings.warn(f"acc cannot write its cache, so builds are not kept: {error}", stacklevel=1)
        try:
            return _in_workshop(Path(tempfile.gettempdir()), path.name, build, use)
        except OSError as second:
            hint = "set ACC_CACHE_DIR to a folder that can be written"
            raise BuildError(f"there is nowhere to build: {second}", hint=hint) from second
    _tidy(path.parent, most)
    return result


def read(path: Path) -> bytes | None:
    """None if the file is missing or damaged."""
    with contextlib.suppress(OSError):
        sealed = path.read_bytes()
        if _sealed(content := sealed[:-_CHECKSUM_BYTES]) == sealed:
            _note_use(path)
            return content
    return None


def write(path: Path, content: bytes) -> None:
    """If the cache can be written."""
    if read(path) != content:
        with contextlib.suppress(OSError):
            _in_workshop(path.parent, path.name, lambda draft: draft.write_bytes(content), id, path)


def content_of(path: Path) -> bytes:
    """For `use`: the file as it was built."""
    return path.read_bytes()[:-_CHECKSUM_BYTES]


def _sealed(content: bytes) -> bytes:
    return content + hashlib.sha256(content).digest()


def _note_use(path: Path) -> None:
    with contextlib.suppress(OSError):  # the cache may be read-only
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


def _in_workshop(
    parent: Path,
    name: str,
    build: Callable[[Path], object],
    use: Callable[[Path], Result],
    kept_at: Path | None = None,
) -> Result:
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Not a TemporaryDirectory, which a forked child would remove as it exits.
    workshop = tempfile.mkdtemp(prefix="building-", dir=parent)
    held = os.open(workshop, os.O_RDONLY)
    try:
        if _lock(held):
            Path(workshop, _LOCKED).touch()
        build(draft := Path(workshop, name))
        draft.write_bytes(_sealed(draft.read_bytes()))
        result = use(draft)  # while no other process can remove it
        if kept_at:
            _note_use(draft.replace(kept_at))
        return result
    finally:
        shutil.rmtree(workshop, ignore_errors=True)
        os.close(held)


def _lock(descriptor: int) -> bool:
    """Whether it was free. The lock ends with its process, however that ends."""
    import fcntl  # Windows has none, and must be able to list the backends

    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _tidy(cache: Path, most: float) -> None:
    """Remove what killed builds left, and the files that were used longest ago."""
    files = []
    for path in cache.glob("*-*"):
        with contextlib.suppress(OSError):  # another process is tidying too
            if _BUILT.fullmatch(path.name):
                status = path.stat()
                files.append((status.st_atime_ns, status.st_size, path))
            elif _WORKSHOP.fullmatch(path.name) and _is_abandoned(path):
                shutil.rmtree(path)
    total = 0
    for _, length, path in sorted(files, reverse=True):
        if (total := total + length) > most:
            with contextlib.suppress(OSError):
                path.unlink()


def _is_abandoned(workshop: Path) -> bool:
    if not (workshop / _LOCKED).exists():  # not yet, or its builder has no locks
        return time.time() - workshop.stat().st_mtime > _LONGEST_BUILD
    descriptor = os.open(workshop, os.O_RDONLY)
    try:
        return _lock(descriptor)
    finally:
        os.close(descriptor)
