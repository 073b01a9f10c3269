"""Keeping what a plug-in's own compiler made in acc's cache."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from acc.arguments import usage_error
from lowering.kit import disk_cache
from lowering.kit.raw_bytes import bytes_of


def cached_build(key: Any, build: Callable[[], bytes]) -> bytes:
    """What `build()` gave for an equal key, in any process, or else what it gives now.

    Args:
        key: All that the bytes depend on: the program, the weights that it holds, the device and
            the compiler's version. It is made of strings, bytes, numbers, None and tensors, in
            lists, tuples and dicts. A tensor counts by its contents.
    """
    digest = hashlib.sha256()
    for part in _parts(key):
        digest.update(part)
    path = disk_cache.folder() / f"plugin-{disk_cache.digest(digest.hexdigest())}.engine"
    if (kept := disk_cache.read(path)) is not None:
        return kept
    built = build()  # here, so that an OSError of its own is not taken for the cache's
    if not isinstance(built, bytes | bytearray | memoryview):
        raise usage_error(f"a cached build gave a {type(built).__name__}", "return bytes")
    return disk_cache.cached(path, lambda draft: draft.write_bytes(built), disk_cache.content_of)


def _parts(key: Any) -> Iterator[Any]:
    """Each value follows its type and its length, so that no two keys give the same bytes."""
    if isinstance(key, Tensor):
        yield f"{key.dtype}{list(key.shape)}".encode()
        yield bytes_of(key)
    elif isinstance(key, tuple | list | Mapping):
        yield f"{'dict' if isinstance(key, Mapping) else 'list'}[{len(key)}]".encode()
        for part in key.items() if isinstance(key, Mapping) else key:
            yield from _parts(part)
    elif isinstance(key, str | bytes | int | float | None):
        content = key if isinstance(key, bytes) else ascii(key).encode()
        yield f"{type(key).__name__}[{len(content)}]".encode()
        yield content
    else:
        what = f"the key of a cached build has a {type(key).__name__}"
        raise usage_error(what, "describe it with strings, bytes, numbers and tensors")
