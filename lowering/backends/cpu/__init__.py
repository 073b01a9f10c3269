"""Native CPU code: each partition becomes one shared library, and runs as one call."""

from lowering.backends.cpu import layers, pointwise, views  # noqa: F401  (they register converters)
from lowering.backends.cpu.builder import backend

__all__ = ["backend"]
