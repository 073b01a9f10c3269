"""Native CPU code: each partition becomes one shared library, and runs as one call."""

from lowering.backends.cpu.converters import (
    bags,  # noqa: F401  (they register converters)
    experts,  # noqa: F401  (they register converters)
    layers,  # noqa: F401  (they register converters)
    narrow_layers,  # noqa: F401  (they register converters)
    ordering,  # noqa: F401  (they register converters)
    sequences,  # noqa: F401  (they register converters)
    spectral,  # noqa: F401  (they register converters)
    warping,  # noqa: F401  (they register converters)
    whole,  # noqa: F401  (they register converters)
)
from lowering.backends.cpu.converters.cpu_builder import backend
from lowering.backends.cpu.export.library import write_library

backend.write_library = write_library

__all__ = ["backend"]
