"""One symbolic shape rule per op family.

A rule takes the `ShapeEnv` and the op's arguments, with a `Shaped` for each tensor and a size for
each integer, and returns the same for the result. It states every condition on sizes under which
eager takes the call, since native code checks none.
"""

from passes.shapes.rules import indexing, layers, reductions, scalars, views, windows  # noqa: F401
from passes.shapes.rules.table import RULES, apply_rule

__all__ = ["RULES", "apply_rule"]
