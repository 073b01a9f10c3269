"""Keeping what a plug-in's own compiler made in acc's cache."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from acc.arguments import usage_error
from lowering.kit import disk_cache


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
    return disk_cache.cached(
        disk_cache.folder() / f"plugin-{disk_cache.digest(digest.hexdigest())}.engine",
        lambda path: path.write_bytes(build()),
        disk_cache.content_of,
    )


def _parts(key: Any) -> Iterator[Any]:
    """Each value follows its type and its length, so that no two keys give the same bytes."""
    if isinstance(key, Tensor):
        yield f"{key.dtype}{list(key.shape)}".encode()
        yield key.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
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
