"""Turning the conditions on the inputs' sizes into guards, which run before everything else."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import fx

from acc.errors import GuardError
from acc.ir import metadata
from acc.ir.source import Source
from passes.core import derived
from passes.core.builder import building, ops
from passes.shapes import sizes
from passes.shapes.env import Condition, ShapeEnv


def after_inputs(graph: fx.Graph) -> fx.Node:
    """The first node that does more than take the arguments apart."""
    return next(n for n in graph.nodes if n.op != "placeholder" and n not in derived.argument)


@contextlib.contextmanager
def hoisting(module: Any, at: Source) -> Iterator[None]:
    """Add nodes at the top of the graph, after those that were hoisted before."""
    first = after_inputs(module.graph)
    while first in derived.hoisted:
        first = first.next
    with building(module, first) as builder:
        yield
    for node in builder.added:
        derived.hoisted.add(node)
        metadata.set_source(node, at)


def guard_conditions(module: Any, *, refuse_pins: bool = False) -> None:
    """Guard each condition that has no guard yet. The ops themselves check those on data."""
    if (env := derived.shape_env.get(module)) is None:
        return
    for condition, source in list(env.conditions.items()):
        if condition in env.guarded or env.depends_on_data(condition.left, condition.right):
            continue
        at = source or module.convention.defined_at
        if refuse_pins:
            _refuse_if_pinned(env, condition, at)
        env.guarded.add(condition)
        with hoisting(module, at):
            holds = ops.scalar(op=condition.op, operands=(condition.left, condition.right))
            ops.guard(value=holds, expected=True, what=f"the condition {condition}", at=str(at))


def _refuse_if_pinned(env: ShapeEnv, condition: Condition, at: Source) -> None:
    """A size that the model allows one value for cannot be dynamic. Say so now, not on a call."""
    gap = sizes.difference(condition.left, condition.right)
    if condition.op != "eq" or sizes.is_static(gap):
        return
    if (symbol := sizes.in_parts(gap)[1]).is_Symbol and len(set(env.ranges[symbol])) > 1:
        raise GuardError(
            f"{symbol} cannot be dynamic: the model holds only where it is {env.samples[symbol]}",
            at,
            f"leave {symbol} out of dynamic_shapes, or keep Python from reading it "
            "(arithmetic on sizes is followed; int(), range() and iteration are not)",
        )
