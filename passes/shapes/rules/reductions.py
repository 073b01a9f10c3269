"""Reductions, scans and orderings."""

from __future__ import annotations

import math
from typing import Any

from passes.shapes.env import MisfitError, Shaped, ShapeEnv
from passes.shapes.rules.table import (
    broadcast,
    distinct_positions,
    position,
    positions,
    replaced,
    require_at_least,
    require_dims,
    require_one_of,
    require_shape,
    rule,
    shaped,
    size_along,
)
from passes.shapes.sizes import Size


def _without(input: Shaped, dims: Any, keepdim: bool) -> Shaped:
    if keepdim:
        return shaped(1 if at in dims else size for at, size in enumerate(input.shape))
    return shaped(size for at, size in enumerate(input.shape) if at not in dims)


def _reduced_dims(input: Shaped, dim: Any) -> Any:
    return ([] if dim is None else distinct_positions(dim, input.rank)) or range(input.rank)


@rule("sum mean prod logsumexp var std")
def _reduce(env: ShapeEnv, *, input: Shaped, dim: Any, keepdim: bool, **_: Any) -> Shaped:
    return _without(input, _reduced_dims(input, dim), keepdim)


@rule("amax amin max_full_reduce min_full_reduce")
def _extreme(env: ShapeEnv, *, input: Shaped, dim: Any = None, keepdim: bool = False) -> Shaped:
    """There is no largest of no elements."""
    dims = _reduced_dims(input, dim)
    require_at_least(env, 1, "a reduced size", (size_along(input, at) for at in dims))
    return _without(input, dims, keepdim)


@rule("vector_norm")
def _vector_norm(
    env: ShapeEnv, *, input: Shaped, ord: Any, dim: Any, keepdim: bool, **_: Any
) -> Shaped:
    is_sum = isinstance(ord, int | float) and 0 <= ord < math.inf
    return (_reduce if is_sum else _extreme)(env, input=input, dim=dim, keepdim=keepdim)


@rule("linalg_norm")
def _norm(env: ShapeEnv, *, input: Shaped, ord: Any, dim: Any, keepdim: bool, **_: Any) -> Shaped:
    count = input.rank if dim is None else len(positions(dim, input.rank))
    if ord is not None or dim is not None:
        require_one_of("the number of dims", count, 1, 2)
    if ord is None or count == 1:
        return _vector_norm(
            env, input=input, ord=2 if ord is None else ord, dim=dim, keepdim=keepdim
        )
    return (_reduce if isinstance(ord, str) else _extreme)(
        env, input=input, dim=dim, keepdim=keepdim
    )


@rule("any all")
def _logical(env: ShapeEnv, *, input: Shaped, dim: Any, keepdim: bool) -> Shaped:
    """Unlike the others, these reduce nothing when given no dims."""
    dims = range(input.rank) if dim is None else distinct_positions(dim, input.rank)
    return _without(input, dims, keepdim)


@rule("max_dim_reduce min_dim_reduce")
def _with_indices(env: ShapeEnv, **arguments: Any) -> tuple[Shaped, ...]:
    return (_extreme(env, **arguments),) * 2


@rule("cumsum cumprod softmax log_softmax")
def _scan(env: ShapeEnv, *, input: Shaped, dim: int, **_: Any) -> Shaped:
    position(dim, input.rank)
    return shaped(input.shape)


@rule("sort cummax")
def _ordered(env: ShapeEnv, **arguments: Any) -> tuple[Shaped, ...]:
    return (_scan(env, **arguments),) * 2


@rule("topk")
def _topk(
    env: ShapeEnv, *, input: Shaped, k: Size, dim: int, first: bool, **_: Any
) -> tuple[Shaped, ...]:
    require_at_least(env, 0, "k", [k])
    env.require("le", k, size_along(input, dim), "k is {}, more than the size {}")
    if first:
        env.equal(k, 1, "k and the number of first places")
    return (replaced(input.shape, dim, k) if input.rank else shaped(()),) * 2


@rule("searchsorted")
def _searchsorted(env: ShapeEnv, *, sorted_sequence: Shaped, input: Any, **_: Any) -> Shaped:
    require_dims(sorted_sequence)
    shape = getattr(input, "shape", ())
    if sorted_sequence.rank > 1:
        require_shape(env, "the leading sizes", shape[:-1], sorted_sequence.shape[:-1])
    return shaped(shape)


@rule("histc")
def _histc(env: ShapeEnv, *, bins: Size, min: Any, max: Any, **_: Any) -> Shaped:
    require_at_least(env, 1, "the number of bins", [bins])
    if isinstance(min, int | float) and isinstance(max, int | float) and min > max:
        raise MisfitError(f"no range goes from {min} to {max}")
    return shaped([bins])


@rule("cdist")
def _cdist(env: ShapeEnv, *, input: Shaped, other: Shaped, p: Any, **_: Any) -> Shaped:
    if isinstance(p, int | float) and p < 0:
        raise MisfitError(f"p is {p}, and must not be negative")
    require_dims(input, 2)
    require_dims(other, 2)
    env.equal(input.shape[-1], other.shape[-1], "the numbers of coordinates")
    batch = broadcast(env, input.shape[:-2], other.shape[:-2])
    return shaped((*batch, input.shape[-2], other.shape[-2]))


@rule("rfft_pairs")
def _rfft_pairs(env: ShapeEnv, *, input: Shaped, window: Any, **_: Any) -> Shaped:
    require_dims(input)
    require_at_least(env, 1, "a size", input.shape)
    if window is not None:
        require_shape(env, "the sizes of the window and a row", window.shape, input.shape[-1:])
    return shaped((*input.shape[:-1], env.floor_div(input.shape[-1], 2) + 1, 2))


@rule("fftn")
def _fftn(env: ShapeEnv, *, input: Shaped, s: Any, dim: Any, **_: Any) -> Shaped:
    shape = list(input.shape)
    if dim is None:
        dim = list(range(-(input.rank if s is None else len(s)), 0))
    dims = distinct_positions(dim, input.rank)
    if s is not None:
        env.equal(len(s), len(dims), "the numbers of sizes and dims")
        for at, size in zip(dims, s, strict=True):
            shape[at] = shape[at] if env.is_special(size, -1) else size
    require_at_least(env, 1, "a size", shape)
    return shaped(shape)
