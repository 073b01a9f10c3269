"""Finding a backend by name: the built-in ones, then those that other packages provide."""

from __future__ import annotations

import difflib
import importlib
import pkgutil
from importlib import metadata

from acc.errors import BuildError, UsageError
from acc.ir.source import Source
from lowering import backends
from lowering.kit.backend import Backend

ENTRY_POINT_GROUP = "acc.backends"
BUILT_IN = tuple(module.name for module in pkgutil.iter_modules(backends.__path__))


def backend_names() -> list[str]:
    return [*BUILT_IN, *(entry.name for entry in metadata.entry_points(group=ENTRY_POINT_GROUP))]


def find_backend(name: str) -> Backend:
    """Only the plug-in that is asked for is imported, so a broken one affects no other."""
    if name in BUILT_IN:
        backend: Backend = importlib.import_module(f"lowering.backends.{name}").backend
        return backend
    plug_ins = {entry.name: entry for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)}
    if name not in plug_ins:
        names = ["auto", *backend_names()]
        close = difflib.get_close_matches(str(name).lower(), names, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"
        raise UsageError(f"there is no backend named {name!r}", Source.of_caller(), hint)
    entry = plug_ins[name]
    hint = f"fix or reinstall the package that provides {entry.value}"
    try:
        loaded = entry.load()
    except Exception as error:
        raise BuildError(f"the backend {name!r} failed to load: {error!r}", hint=hint) from error
    if not isinstance(loaded, Backend):
        raise BuildError(
            f"the entry point {name!r} is a {type(loaded).__name__}, not a Backend", hint=hint
        )
    return loaded
