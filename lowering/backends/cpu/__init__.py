"""Native CPU code: each partition becomes one shared library, and runs as one call."""

from lowering.backends.cpu.converters import (  # noqa: F401  (they register converters)
    bags,
    experts,
    layers,
    narrow_layers,
    ordering,
    sequences,
    spectral,
    warping,
    whole,
)
from lowering.backends.cpu.converters.cpu_builder import backend
from lowering.backends.cpu.export.library import write_library

backend.write_library = write_library

__all__ = ["backend"]
