"""Native CPU code: each partition becomes one shared library, and runs as one call.

layers, sequences   converters that call the hand-written kernels in kernels/
packing, costs      their weights, and the choice among them
nests               a loop of the schedule, as a C function
memory              where each tensor lies in the arena
emit                the sequence of steps, as C
toolchain, native   building that, and calling it
"""

from lowering.backends.cpu import layers, sequences  # noqa: F401  (they register converters)
from lowering.backends.cpu.builder import backend

__all__ = ["backend"]
