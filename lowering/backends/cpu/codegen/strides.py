"""How an index moves with each step of a variable."""

from __future__ import annotations

import functools
import math

import torch

from lowering.loops import expr
from lowering.loops.expr import Expr
from passes.shapes import sizes
from passes.shapes.sizes import Size

_ANY = (-math.inf, math.inf)


def step_of(index: Expr, var: Expr) -> Size | None:
    """What each step adds, or None if the steps differ."""
    terms = expr.terms_of(index)[0]
    is_even = all(term is var for term in terms if var in term.free)
    return terms.get(var, 0) if is_even else None


def is_adjacent(load: Expr, var: Expr) -> bool:
    return bool(step_of(load.args[0], var) == 1)


def usual_step(load: Expr, var: Expr) -> int | None:
    """A step that a vector can be loaded with. If the load's steps differ, as they do at a padded
    edge, none goes further than this one. So a vector's first and last lanes tell whether all of
    its steps are this."""
    least, most = _slope(load.args[0], var)
    usual = most if most > 0 else least
    return int(usual) if usual == 1 or (usual in (-1, 2) and load.dtype == torch.float32) else None


@functools.lru_cache(1024)
def _slope(index: Expr, var: Expr) -> tuple[float, float]:
    """The least and the most that a step adds."""
    if var not in index.free or index is var:
        return (index is var,) * 2
    if index.op == "linear":
        least = most = 0.0
        for term, factor in expr.terms_of(index)[0].items():
            factors = (factor,) if sizes.is_static(factor) else sizes.bounds(factor, {})
            ends = [float(f) * s if f and s else 0 for f in factors for s in _slope(term, var)]
            least, most = least + min(ends), most + max(ends)
        return least, most
    if index.op not in ("clamp", "quot", "abs"):
        return _ANY
    least, most = _slope(index.args[0], var)
    if index.op == "abs":
        return min(least, -most), max(most, -least)
    # A quotient moves too seldom to be worth a test, unless it is subtracted to wrap an index.
    return min(least, 0), max(most, 0) * (math.inf if index.op == "quot" and most > 0 else 1)
