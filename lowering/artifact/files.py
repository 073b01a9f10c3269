"""Writing a file whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from acc.errors import UsageError

StrPath = str | os.PathLike[str]


def as_path(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise UsageError(f"{path!r} is not a path", hint="pass the name of a file")
    return Path(os.path.expanduser(path))


def writable(path: StrPath) -> Path:
    """The file that `path` stands for. Call it before long work, to refuse a bad path early."""
    target = Path(os.path.realpath(as_path(path)))
    if not os.path.isdir(target.parent):
        raise cannot_write(path, "its folder does not exist")
    if os.path.exists(target) and not target.is_file():
        raise cannot_write(path, "it is not a regular file")
    return target


@contextlib.contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """A stream whose contents take the place of `path` if the block succeeds."""
    target = writable(path)
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as stream:
            with contextlib.suppress(OSError):  # there may be no such file yet
                shutil.copymode(target, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise cannot_write(path, error.strerror or str(error)) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def writable_folder(path: StrPath) -> Path:
    target = Path(os.path.realpath(as_path(path)))
    if not os.path.isdir(target.parent):
        raise cannot_write(path, "the folder above it does not exist")
    if os.path.exists(target) and not target.is_dir():
        raise cannot_write(path, "it is not a folder")
    return target


@contextlib.contextmanager
def filling(path: StrPath) -> Iterator[Path]:
    """An empty folder, whose entries go into `path` if the block succeeds. Each takes the place of
    any that has its name, and the others there stay."""
    target = writable_folder(path)
    is_new = not target.exists()
    drafts = (target.parent if is_new else target) / f".{secrets.token_hex(8)}.part"
    try:
        drafts.mkdir()
        (draft := drafts / "new").mkdir()
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        for entry in [] if is_new else sorted(draft.iterdir()):
            if entry.is_dir() and (target / entry.name).exists():
                (target / entry.name).rename(drafts / f"old-{entry.name}")
            entry.replace(target / entry.name)
        if is_new:
            draft.rename(target)
    except OSError as error:
        raise cannot_write(path, error.strerror or str(error)) from error
    finally:
        shutil.rmtree(drafts, ignore_errors=True)


def write_text(path: StrPath, text: str) -> None:
    with replacing(path) as stream:
        stream.write(text.encode("utf-8", "backslashreplace"))


def cannot_write(path: StrPath, why: str) -> UsageError:
    return UsageError(
        f"cannot write {os.fspath(path)!r}: {why}", hint="name a file in a folder that has room"
    )
