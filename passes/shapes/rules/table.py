"""The table of shape rules, and the steps that many of them share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from acc.ir.registry import OPS, Function, Trait, op_named
from passes.shapes import sizes
from passes.shapes.env import MisfitError, Shaped, ShapeEnv, UnknownError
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
    if not isinstance(dim, int):
        raise UnknownError
    extent = max(rank, 1)
    if not -extent <= dim < extent:
        raise MisfitError(f"a tensor of rank {rank} has no dim {dim}")
    return int(dim % extent)


def positions(dims: Any, rank: int) -> list[int]:
    return [position(dim, rank) for dim in (dims if isinstance(dims, tuple | list) else [dims])]


def distinct_positions(dims: Any, rank: int) -> list[int]:
    found = positions(dims, rank)
    if len(set(found)) < len(found):
        raise MisfitError(f"{list(dims)} has a dim twice")
    return found


def size_along(tensor: Shaped, dim: Any) -> Size:
    """As in torch, a 0-dim tensor has one element along its dim 0."""
    return (tensor.shape or (1,))[position(dim, tensor.rank)]


def replaced(shape: Shape, dim: int, *new: Size) -> Shaped:
    at = position(dim, len(shape))
    return shaped((*shape[:at], *new, *shape[at + 1 :]))


def require_rank(tensor: Shaped, *ranks: int) -> None:
    if tensor.rank not in ranks:
        raise MisfitError(f"the rank must be {' or '.join(map(str, ranks))}, not {tensor.rank}")


def require_dims(tensor: Shaped, least: int = 1) -> None:
    if tensor.rank < least:
        raise MisfitError(f"the rank must be at least {least}, not {tensor.rank}")


def require_at_least(env: ShapeEnv, least: int, what: str, values: Iterable[Size]) -> None:
    for value in values:
        env.require("ge", value, least, f"{what} is {{}}, and must be at least {{}}")


def require_shape(env: ShapeEnv, what: str, shape: Shape, wanted: Shape) -> Shape:
    if len(shape) != len(wanted):
        raise MisfitError(f"{what} differ: {list(shape)} and {list(wanted)}")
    return tuple(env.equal(a, b, what) for a, b in zip(shape, wanted, strict=True))


def require_one_of(what: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        raise MisfitError(f"{what} cannot be {value!r} here")


def require_representable(env: ShapeEnv, value: Any, dtype: torch.dtype | None) -> None:
    """torch refuses to fill a tensor of narrow integers with a size that is too large for it."""
    if sizes.symbols_in(value) and dtype in (torch.uint8, torch.int8, torch.int16, torch.int32):
        limits = torch.iinfo(dtype)
        env.require("le", value, limits.max, f"{{}} overflows {dtype}")
        env.require("ge", value, limits.min or -limits.max, f"{{}} overflows {dtype}")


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
        if not env.depends_on_data(size, wanted):
            if sizes.same(size, wanted) or size == 1:
                continue
            if env.sample(wanted) == 1 or not env.is_special(size, 1):
                env.equal(size, wanted)


def with_residual(env: ShapeEnv, shape: Shape, residual: Shaped | None) -> Shaped:
    """Kernels read it at the product's shape, so it does not broadcast."""
    if residual is not None:
        require_shape(env, "the sizes of the residual and the product", residual.shape, shape)
    return shaped(shape)


def _pointwise(env: ShapeEnv, **operands: Any) -> Shaped:
    return shaped(broadcast(env, *(x.shape for x in operands.values() if isinstance(x, Shaped))))


RULES.update({op.function: _pointwise for op in OPS.values() if op.traits & Trait.POINTWISE})


@rule("pow")
def _pow(env: ShapeEnv, *, input: Any, exponent: Any) -> Shaped:
    dtype = getattr(input, "dtype", None)
    if dtype and not (dtype.is_floating_point or dtype.is_complex) and sizes.symbols_in(exponent):
        require_at_least(env, 0, "the power of an integer", [exponent])
    return _pointwise(env, input=input, exponent=exponent)


@rule("masked_fill")
def _masked_fill(env: ShapeEnv, *, input: Shaped, mask: Shaped, value: Any) -> Shaped:
    if isinstance(value, Shaped):
        require_rank(value, 0)
    require_representable(env, value, input.dtype)
    return _pointwise(env, input=input, mask=mask)
