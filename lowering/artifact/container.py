"""The saved file: a zip of a manifest, the graph and the weights, none of them compressed."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import struct
import sys
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import acc
from acc.errors import AccError, ArchiveError
from lowering.artifact import files, tensors
from lowering.artifact.shelf import Shelf

FORMAT = 2
MANIFEST, GRAPH, WEIGHTS = "manifest.json", "graph.json", "weights.safetensors"
_MAX_BYTES = {MANIFEST: 1 << 16, GRAPH: 64 << 20}
# What zipfile, json and torch raise on bytes that are not what they should be.
_DAMAGE = (
    zipfile.BadZipFile,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
    struct.error,
)


def memory_limit() -> int:
    """The machine's memory in bytes. What a file says needs more is refused, not tried."""
    if not hasattr(os, "sysconf"):
        return sys.maxsize
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def write(
    path: files.StrPath, format: int, graph: Mapping[str, Any], weights: Mapping[str, Tensor]
) -> None:
    """The same model gives the same bytes. `format` is the oldest that can hold it."""
    text = json.dumps(graph, separators=(",", ":"), allow_nan=False).encode()
    if len(text) > _MAX_BYTES[GRAPH]:
        raise ArchiveError(
            f"cannot save the model: its graph takes {len(text)} bytes, and the limit is "
            f"{_MAX_BYTES[GRAPH]}",
            hint="lower and save its parts, such as one step of a loop",
        )
    digest = hashlib.sha256()
    with files.replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(_member(GRAPH), text)
        with archive.open(_member(WEIGHTS), "w", force_zip64=True) as member:

            def put(data: Any) -> None:
                digest.update(data)
                member.write(data)

            tensors.write(weights, put)
        manifest = {
            "format": format,
            "written_by": {"acc": acc.__version__, "torch": str(torch.__version__)},
            "sha256": {GRAPH: hashlib.sha256(text).hexdigest(), WEIGHTS: digest.hexdigest()},
        }
        archive.writestr(_member(MANIFEST), json.dumps(manifest, indent=1))


def _member(name: str) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(name)
    info.external_attr = 0o644 << 16
    return info


@dataclass(frozen=True)
class Contents:
    manifest: dict[str, Any]
    graph: Any
    weights: dict[str, Tensor]


def read(path: files.StrPath) -> Contents:
    file = files.as_path(path)
    if not os.path.isfile(file):
        why = "it is not a regular file" if os.path.exists(file) else "there is no such file"
        raise cannot_load(path, why, "pass a file that `save` or `acc build` wrote")
    with _opened(path) as archive:
        manifest = _manifest(path, archive)
        text = archive.read(_stored(path, archive, GRAPH))
        _check_digest(path, manifest, GRAPH, hashlib.sha256(text))
        digest, info = hashlib.sha256(), _stored(path, archive, WEIGHTS)
        with archive.open(info) as member:

            def take(count: int) -> bytes:
                digest.update(data := member.read(count))
                return data

            weights = tensors.read(take, info.file_size, _shelf(archive, info))
        _check_digest(path, manifest, WEIGHTS, digest)
        return Contents(manifest, json.loads(text), weights)


def _shelf(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Shelf | None:
    """A member's bytes follow a header of 30, which ends with the lengths of two more fields."""
    if not hasattr(os, "preadv"):
        return None
    stream: Any = archive.fp
    lengths = struct.unpack("<HH", os.pread(stream.fileno(), 4, info.header_offset + 26))
    return Shelf(stream, info.header_offset + 30 + sum(lengths))


def describe(path: files.StrPath) -> tuple[dict[str, Any], dict[str, Any]]:
    """The manifest and the settings of a file that has been read before."""
    with _opened(path) as archive:
        return _manifest(path, archive), json.loads(archive.read(GRAPH))["settings"]


def cannot_load(path: files.StrPath, why: str, hint: str = "copy or save it again") -> ArchiveError:
    return ArchiveError(f"cannot load {os.fspath(path)!r}: {why}", hint=hint)


@contextlib.contextmanager
def _opened(path: files.StrPath) -> Iterator[zipfile.ZipFile]:
    try:
        with files.as_path(path).open("rb") as stream:
            if stream.read(2) != b"PK":
                raise _foreign(path)
            with zipfile.ZipFile(stream) as archive:
                yield archive
    except AccError:
        raise
    except PermissionError as error:
        raise cannot_load(path, "permission is denied", "make it readable") from error
    except _DAMAGE as error:
        raise cannot_load(path, f"it is truncated or damaged ({error})") from error


def _foreign(path: files.StrPath) -> ArchiveError:
    return cannot_load(
        path,
        "it is not a model that acc saved",
        "for a PyTorch checkpoint, load it into its model, and lower that",
    )


def _stored(path: files.StrPath, archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo:
    """Since nothing is compressed, reading a member takes no more memory than the file's size."""
    if name not in archive.namelist():
        raise _foreign(path) if name == MANIFEST else cannot_load(path, f"it lacks {name}")
    info = archive.getinfo(name)
    if info.compress_type != zipfile.ZIP_STORED:
        raise cannot_load(path, f"its {name} is compressed", "use the file as it was saved")
    if info.file_size > os.path.getsize(files.as_path(path)):
        raise cannot_load(path, f"its {name} claims to be larger than the whole file")
    if info.file_size > (limit := _MAX_BYTES.get(name) or memory_limit()):
        why = f"its {name} is too large: {info.file_size} bytes, where the limit is {limit}"
        raise cannot_load(
            path, why, "load it on a machine with more memory, or save a smaller model"
        )
    return info


def _manifest(path: files.StrPath, archive: zipfile.ZipFile) -> dict[str, Any]:
    manifest = json.loads(archive.read(_stored(path, archive, MANIFEST)))
    match manifest:
        case {"format": int(number)} if number > FORMAT:
            why = f"it has format {number}, and acc {acc.__version__} reads up to format {FORMAT}"
            raise cannot_load(path, why, "upgrade acc-compiler")
        case {"format": 1 | 2, "written_by": dict(), "sha256": dict()}:
            return dict(manifest)
    raise _foreign(path)


def _check_digest(path: files.StrPath, manifest: dict[str, Any], name: str, digest: Any) -> None:
    if manifest["sha256"].get(name) != digest.hexdigest():
        raise cannot_load(path, f"its {name} was altered after it was saved")
