"""Each light acc op as an array. `add_converters` gives a backend all of them."""

from lowering.loops.ops import (  # noqa: F401  (they fill the table)
    distances,
    indexing,
    movement,
    norms,
    pointwise,
    products,
    reductions,
    resampling,
    warping,
)
from lowering.loops.ops.table import add_converters, labelled

__all__ = ["add_converters", "labelled"]
