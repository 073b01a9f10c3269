"""The table of shape rules, and the steps that many of them share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from acc.ir.registry import OPS, Function, Trait, op_named
from passes.shapes import sizes
from passes.shapes.env import MisfitError, Shaped, ShapeEnv
from passes.shapes.sizes import Shape, Size

RULES: dict[Callable[..., Any], Callable[..., Any]] = {}


def rule(names: str) -> Callable[[Function], Function]:
    """Declare the rule of the ops with these space-separated names."""

    def declare(function: Function) -> Function:
        RULES.update({op_named(name).function: function for name in names.split()})
        return function

    return declare


def apply_rule(env: ShapeEnv, op: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    return RULES[op](env, **OPS[op].complete(kwargs))


def shaped(shape: Iterable[Size]) -> Shaped:
    return Shaped(tuple(map(sizes.simplest, shape)))


def position(dim: Any, rank: int) -> int:
    """`dim` counted from the front. A 0-dim tensor has the dims 0 and -1."""
    extent = max(rank, 1)
    if not -extent <= dim < extent:
        raise MisfitError(f"a tensor of rank {rank} has no dim {dim}")
    return int(dim % extent)


def positions(dims: Any, rank: int) -> list[int]:
    return [position(dim, rank) for dim in (dims if isinstance(dims, tuple | list) else [dims])]


def replaced(shape: Shape, dim: int, *new: Size) -> Shaped:
    at = position(dim, len(shape))
    return shaped((*shape[:at], *new, *shape[at + 1 :]))


def require_rank(tensor: Shaped, *ranks: int) -> None:
    if tensor.rank not in ranks:
        raise MisfitError(f"the rank must be {' or '.join(map(str, ranks))}, not {tensor.rank}")


def broadcast(env: ShapeEnv, *shapes: Shape) -> Shape:
    result: Shape = ()
    for shape in shapes:
        pairs = itertools.zip_longest(reversed(result), reversed(shape), fillvalue=1)
        result = tuple(env.broadcast(a, b) for a, b in pairs)[::-1]
    return result


def require_broadcasts_to(env: ShapeEnv, shape: Shape, target: Shape) -> None:
    if len(shape) > len(target):
        raise MisfitError(f"{list(shape)} does not broadcast to {list(target)}")
    for size, wanted in zip(reversed(shape), reversed(target), strict=False):
        if size != 1 and not env.depends_on_data(size, wanted):
            env.broadcast(size, wanted)
            if wanted == 1:
                env.equal(size, wanted)


def _pointwise(env: ShapeEnv, **operands: Any) -> Shaped:
    return shaped(broadcast(env, *(x.shape for x in operands.values() if isinstance(x, Shaped))))


RULES.update({op.function: _pointwise for op in OPS.values() if op.traits & Trait.POINTWISE})
