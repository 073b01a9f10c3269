"""A suite file: TOML that lists models, their inputs, backends and tolerances."""

from __future__ import annotations

import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from acc.errors import UsageError
from lowering.artifact import files
from lowering.cli.libraries import nearest
from lowering.cli.models import Job

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Row:
    """One model on one backend, in one precision, through `lower` or through `optimize`."""

    name: str
    job: Job
    also_on: list[list[str]]  # more calls, such as ones at other sizes
    calls: int  # with fresh values in the job's own inputs
    tolerance: float | None
    timeout: float
    max_slowdown: float
    rtol: float | None = None
    atol: float | None = None
    optimize: bool = False

    @property
    def bounds(self) -> dict[str, Any]:
        """The keywords of `compare` that say how large an error may be."""
        return {"tolerance": self.tolerance, "rtol": self.rtol, "atol": self.atol}


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_text, value))


def _is_number_from(least: float) -> Callable[[Any], bool]:
    return lambda value: type(value) in (int, float) and least <= value < math.inf


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _one_or_more(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: value != [] and all(map(fits, _listed(value)))


_TEXT, _TEXTS = (_is_text, "a string"), (_are_texts, "a list of strings")
_SWITCH = (lambda value: isinstance(value, bool), "true or false")
# Each key's default, its test and what that wants. Any may also stand at the top, for every model.
_SETTINGS: dict[str, tuple[Any, Callable[[Any], bool], str]] = {
    "inputs": ([], *_TEXTS),
    "also_on": (
        [],
        lambda v: isinstance(v, list) and all(map(_are_texts, v)),
        "a list of lists of inputs",
    ),
    "backends": (["auto"], lambda value: _are_texts(value) and bool(value), "a list of backends"),
    "dynamic": ([], *_TEXTS),
    "pretrained": (None, *_SWITCH),
    "processor": (None, *_TEXT),
    "precision": (None, _one_or_more(_is_text), "a precision, or a list of them"),
    "optimize": (False, _one_or_more(_SWITCH[0]), "true, false or [false, true]"),
    "calibration": ([], *_TEXTS),
    "max_error": (None, _is_number_from(0), "a number such as 0.02"),
    "fallback": (True, *_SWITCH),
    "calls": (3, lambda value: type(value) is int and 1 <= value <= 1000, "from 1 to 1000"),
    "tolerance": (None, _is_number_from(0), "a number such as 1e-4"),
    "rtol": (None, _is_number_from(0), "a number such as 1e-4"),
    "atol": (None, _is_number_from(0), "a number such as 1e-5"),
    "timeout": (
        600,
        lambda value: _is_number_from(0.001)(value) and value <= 1e6,
        "a number of seconds",
    ),
    "max_slowdown": (1.5, _is_number_from(1), "a factor of 1 or more"),
}
_BOUNDS = ("tolerance", "rtol", "atol")
_OF_A_MODEL = _SETTINGS | {"model": (None, *_TEXT), "name": (None, *_TEXT)}


def read(path: str) -> list[Row]:
    document = _parsed(path)
    entries: Any = document.pop("models", None)
    shared = _checked(document, _SETTINGS, path, also=["models"])
    if not (entries and isinstance(entries, list) and all(isinstance(e, dict) for e in entries)):
        raise UsageError(
            "the suite lists no models",
            path,
            'add a [[models]] table with model = "torchvision:resnet18"',
        )
    defaults = {key: default for key, (default, *_) in _OF_A_MODEL.items()}
    rows: list[Row] = []
    for number, entry in enumerate(entries, 1):
        where = f"{path}, model {number}"
        own = _checked(entry, _OF_A_MODEL, where)
        overridden = dict.fromkeys(_BOUNDS if own.keys() & _BOUNDS else ())
        given: dict[str, Any] = defaults | shared | overridden | own
        if "tolerance" not in own:  # a model's rtol goes with the suite's atol
            given |= {key: shared[key] for key in ("rtol", "atol") if key in shared.keys() - own}
        if given["tolerance"] is not None and (given["rtol"], given["atol"]) != (None, None):
            raise UsageError("it has tolerance, and also rtol or atol", where, "keep one kind")
        if given["model"] is None:
            raise UsageError("the key 'model' is missing", where, 'add model = "file.py:factory"')
        rows += _rows(given, files.as_path(path).parent, where)
    for name in (name for name, count in Counter(row.name for row in rows).items() if count > 1):
        raise UsageError(
            f"two rows are both named {name}", path, "give each model a `name` of its own"
        )
    return rows


def _rows(given: dict[str, Any], folder: Path, where: str) -> Iterator[Row]:
    """A traced graph has no precision, and is not optimized."""
    options = {key.name: given[key.name] for key in fields(Job) if key.name in given}
    settings = {
        key: given[key] for key in ("also_on", "calls", "timeout", "max_slowdown", *_BOUNDS)
    }
    for backend in given["backends"]:
        ways = itertools.product(_listed(given["precision"]), _listed(given["optimize"]))
        for precision, optimize in [(None, False)] if backend == "trace" else ways:
            if optimize and not given["fallback"]:
                raise UsageError("optimize always falls back", where, "drop fallback = false")
            labels = [backend, precision if isinstance(given["precision"], list) else None]
            label = ", ".join(filter(None, [*labels, "optimize" * optimize]))
            job = Job(**options, backend=backend, folder=str(folder.resolve()))
            job = replace(job, precision=precision)
            if precision == "fp32" and isinstance(given["precision"], list):
                job = replace(job, calibration=(), max_error=None)
            yield Row(
                f"{given['name'] or given['model']} [{label}]", job, **settings, optimize=optimize
            )


def _parsed(path: str) -> dict[str, Any]:
    try:
        with files.as_path(path).open("rb") as stream:
            if len(content := stream.read(_MAX_BYTES + 1)) > _MAX_BYTES:
                raise UsageError(f"the suite has over {_MAX_BYTES} bytes", path, "split it")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(
            f"cannot read {path}: {error.strerror}", hint="name a TOML file"
        ) from error
    except UnicodeDecodeError as error:
        raise UsageError("the suite is not UTF-8 text", path, "save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(
            f"the suite is not valid TOML: {error}", path, "correct that line"
        ) from error


def _checked(
    table: dict[str, Any], keys: dict[str, Any], where: str, also: Any = ()
) -> dict[str, Any]:
    checked = {}
    for key, value in table.items():
        if key not in keys:
            raise UsageError(f"the key {key!r} is unknown", where, nearest(key, [*also, *keys]))
        default, fits, wanted = keys[key]
        checked[key] = [value] if isinstance(default, list) and isinstance(value, str) else value
        if not fits(checked[key]):
            raise UsageError(f"{key} is {value!r}", where, f"make it {wanted}")
    return checked
