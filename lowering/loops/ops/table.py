"""The table of lowerings, and what they all need: operands as expressions, and common checks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from acc.ir.registry import Function
from acc.ir.rounding import HALVES
from lowering.kit.backend import Backend, Check
from lowering.kit.checks import is_number
from lowering.loops import expr, views
from lowering.loops.arrays import Array, Computed, Index
from lowering.loops.expr import Expr
from lowering.loops.loop_builder import LoopBuilder
from passes.core import analysis
from passes.core.builder import env_of
from passes.shapes.inference import symbolic
from passes.shapes.sizes import Shape

_TABLE: list[tuple[tuple[Any, ...], Callable[..., Any], tuple[Check, ...]]] = []


def lowers(*ops: Any, requires: Iterable[Check] = ()) -> Callable[[Function], Function]:
    def register(lower: Function) -> Function:
        _TABLE.append((ops, lower, tuple(requires)))
        return lower

    return register


def add_converters(backend: Backend) -> None:
    """A converter that the backend registers afterwards takes the place of the one from here."""
    for ops, lower, requires in _TABLE:
        backend.converter(*ops, requires=(_NAMES_ITS_DIMS, *requires))(labelled(lower))


def labelled(convert: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a converter, so that profiles and generated code can name the node of its array."""

    @functools.wraps(convert)
    def label(builder: LoopBuilder, **kwargs: Any) -> Any:
        result = convert(builder, **kwargs)
        for array in result if isinstance(result, tuple | list) else [result]:
            array.nodes = array.nodes or (builder.node.name,)
        return result

    return label


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic is done in."""
    return torch.float32 if dtype in HALVES else dtype


def element(operand: Any, index: Index, shape: Shape, dtype: torch.dtype) -> Expr:
    """An array broadcast to `shape`, or a number, at `index`."""
    if isinstance(operand, Array):
        return operand[views.spread(index, shape, operand.shape)].to(dtype)
    return expr.const(operand, dtype)


def as_array(operand: Any, dtype: torch.dtype) -> Array:
    return (
        views.cast(operand, dtype)
        if isinstance(operand, Array)
        else views.filled((), operand, dtype)
    )


def result(b: LoopBuilder, value: Callable[[Index], Expr], *, is_stored: bool = False) -> Array:
    """The array of the node being converted."""
    shape, dtype = b.result.shape, b.result.dtype
    assert dtype is not None
    return Computed(shape, dtype, lambda index: value(index).to(dtype), is_stored)


def is_strided(node: fx.Node) -> str | None:
    tensors = [n for n in (node, *node.all_input_nodes) if analysis.dtype_of(n)]
    return None if all(map(analysis.is_dense, tensors)) else "a tensor is not strided"


def is_floating(node: fx.Node) -> str | None:
    dtypes = (t.dtype for t in analysis.tensors_of(symbolic(node)))
    return next((f"it gives {t}" for t in dtypes if t and not t.is_floating_point), None)


def is_never_empty(*names: str) -> Check:
    def check(node: fx.Node) -> str | None:
        env = env_of(node.graph.owning_module)
        for name in names:
            tensors = analysis.tensors_of(fx.map_arg(node.kwargs.get(name), symbolic))
            if any(not env.decide("gt", size, 0) for t in tensors for size in t.shape):
                return f"its {name} may be empty"
        return None

    return check


def has_fixed_window(node: fx.Node) -> str | None:
    """For a convolution."""
    if any(analysis.dtype_of(operand) is None for operand in node.all_input_nodes):
        return "its window is computed at run time"
    return "its input is empty" if 0 in symbolic(analysis.argument(node, "input")).shape else None


_NAMES_ITS_DIMS = is_number("dim", "dim1", "dim2", "dimension", "permutation")
