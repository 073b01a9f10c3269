"""Reductions, scans and orderings."""

from __future__ import annotations

from typing import Any

from passes.shapes.env import Shaped, ShapeEnv
from passes.shapes.rules.table import position, positions, replaced, rule, shaped
from passes.shapes.sizes import Size


def _without(input: Shaped, dims: Any, keepdim: bool) -> Shaped:
    if keepdim:
        return shaped(1 if at in dims else size for at, size in enumerate(input.shape))
    return shaped(size for at, size in enumerate(input.shape) if at not in dims)


@rule(
    "sum mean prod amax amin logsumexp var std vector_norm linalg_norm "
    "max_full_reduce min_full_reduce"
)
def _reduce(
    env: ShapeEnv, *, input: Shaped, dim: Any = None, keepdim: bool = False, **_: Any
) -> Shaped:
    dims = [] if dim is None else positions(dim, input.rank)
    return _without(input, dims or range(input.rank), keepdim)


@rule("any all")
def _logical(env: ShapeEnv, *, input: Shaped, dim: Any, keepdim: bool) -> Shaped:
    """Unlike the others, these reduce nothing when given no dims."""
    return _without(
        input, range(input.rank) if dim is None else positions(dim, input.rank), keepdim
    )


@rule("max_dim_reduce min_dim_reduce")
def _with_indices(env: ShapeEnv, **arguments: Any) -> tuple[Shaped, ...]:
    return (_reduce(env, **arguments),) * 2


@rule("cumsum cumprod softmax log_softmax")
def _scan(env: ShapeEnv, *, input: Shaped, dim: int, **_: Any) -> Shaped:
    position(dim, input.rank)
    return shaped(input.shape)


@rule("sort cummax")
def _ordered(env: ShapeEnv, **arguments: Any) -> tuple[Shaped, ...]:
    return (_scan(env, **arguments),) * 2


@rule("topk")
def _topk(env: ShapeEnv, *, input: Shaped, k: Size, dim: int, **_: Any) -> tuple[Shaped, ...]:
    if not input.rank:
        return (shaped(()),) * 2
    env.require("le", k, input.shape[position(dim, input.rank)], "k is {}, more than the size {}")
    return (replaced(input.shape, dim, k),) * 2


@rule("searchsorted")
def _searchsorted(env: ShapeEnv, *, input: Any, **_: Any) -> Shaped:
    return shaped(getattr(input, "shape", ()))


@rule("histc")
def _histc(env: ShapeEnv, *, bins: Size, **_: Any) -> Shaped:
    return shaped([bins])


@rule("fftn")
def _fftn(env: ShapeEnv, *, input: Shaped, s: Any, dim: Any, **_: Any) -> Shaped:
    shape = list(input.shape)
    if s is not None:
        dims = positions(list(range(-len(s), 0)) if dim is None else dim, input.rank)
        for at, size in zip(dims, s, strict=True):
            shape[at] = shape[at] if size == -1 else size
    return shaped(shape)
