"""Pattern rewrites, and the one driver that applies them.

    @rule(lambda x: acc_ops.mul(input=x, other=acc_ops.sigmoid(input=x)))
    def silu(root, x):
        return acc_ops.silu(input=x)

The pattern is written in acc ops, and its parameters match anything. Arguments that it leaves out
must be at their defaults, and `add` and `mul` match either way round. A bare op in place of a
pattern matches every call of it, and passes its arguments. The rule returns what replaces `root`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from acc import acc_ops
from acc.errors import PassError
from acc.ir import facts, metadata
from acc.ir.registry import OPS, Op, Trait, activated
from acc.ir.source import is_library
from passes.core import analysis, derived
from passes.core.builder import NodeBuilder, building, can_read
from passes.core.manager import Pass
from passes.shapes.inference import shape_of
from passes.shapes.sizes import Shape

Bindings = dict[str, Any]
_COMMUTATIVE = (acc_ops.add, acc_ops.mul)
_REWRITES_PER_NODE = 20  # more than this means that rules undo each other


Refusal = Callable[[fx.Node], str | None]  # why a backend cannot run a node, or None if it can
_REFUSAL: ContextVar[Refusal] = ContextVar("refusal", default=lambda node: None)


@contextlib.contextmanager
def restricted_by(refusal: Refusal) -> Iterator[None]:
    """Meanwhile, decline every rewrite that would add a node which the backend refuses."""
    token = _REFUSAL.set(refusal)
    try:
        yield
    finally:
        _REFUSAL.reset(token)


class DeclineError(Exception):
    """A rule matched but does not apply."""


def require(condition: Any, reason: str) -> None:
    """Decline the rewrite unless `condition` holds. The reason is kept, to explain the miss."""
    if not condition:
        raise DeclineError(reason)


def require_private(root: fx.Node) -> None:
    """For a replacement that may share memory, or lie in it, otherwise than `root` does."""
    require(not analysis.escapes(root), "code outside the graph would see other memory")
    is_complex = getattr(analysis.dtype_of(root), "is_complex", False)
    require(not is_complex, "a copy also resolves a lazy conjugate")


def require_sizes(node: fx.Node) -> Shape:
    """A node's shape, to use as an argument."""
    shape = shape_of(node)
    require(can_read(node, *shape), "sizes depend on data")
    return shape


def require_wide_float(root: fx.Node, *operands: Any) -> None:
    """In half precision, rounding at other steps than the user's formula does would show."""
    dtypes = {analysis.dtype_of(node) for node in (root, *operands)}
    require(dtypes in ({torch.float32}, {torch.float64}), "it is not float32 or float64")


@dataclass(frozen=True)
class _Variable:
    name: str


@dataclass(frozen=True)
class _Call:
    op: Callable[..., Any]
    kwargs: dict[str, Any]


class _PatternRecorder:
    def record(self, op: Op, kwargs: dict[str, Any]) -> _Call:
        return _Call(op.function, op.complete(kwargs))


def _compile(pattern: Callable[..., Any]) -> _Call:
    if pattern in OPS:
        return _Call(pattern, {name: _Variable(name) for name in OPS[pattern].parameters})
    with activated(_PatternRecorder()):
        tree: _Call = pattern(*map(_Variable, inspect.signature(pattern).parameters))
    return tree


def _match(
    pattern: Any, value: Any, bound: Bindings, calls: list[fx.Node]
) -> Iterator[tuple[Bindings, list[fx.Node]]]:
    """Every way in which `value` fits: the variables' values, and the calls that were matched."""
    if isinstance(pattern, _Variable):
        if pattern.name not in bound or bound[pattern.name] == value:
            yield bound | {pattern.name: value}, calls
    elif not isinstance(pattern, _Call):
        numbers = all(type(x) in (int, float) for x in (pattern, value))
        rounded = numbers and pattern % 0.5  # such as 1 / sqrt(2), which people write out in digits
        if math.isclose(pattern, value, rel_tol=1e-7) if rounded else pattern == value:
            yield bound, calls
    elif analysis.is_call(value, pattern.op):
        given = [value.kwargs[name] for name in pattern.kwargs]
        for operands in [given, given[::-1]][: 1 + (pattern.op in _COMMUTATIVE)]:
            ways = [(bound, [*calls, value])]
            for part, operand in zip(pattern.kwargs.values(), operands, strict=True):
                ways = [found for way in ways for found in _match(part, operand, *way)]
            yield from ways


@dataclass(frozen=True)
class Rule:
    patterns: tuple[_Call, ...]
    replace: Callable[..., Any]


def rule(*patterns: Callable[..., Any]) -> Callable[[Callable[..., Any]], Rule]:
    """Declare a rewrite. Any one of the patterns may match."""
    return functools.partial(Rule, tuple(map(_compile, patterns)))


def rewrite_pass(name: str, rules: Sequence[Rule], *, after: Sequence[str] = ()) -> Pass:
    """A pass that applies `rules` until none matches."""
    run = functools.partial(apply_rules, rules=rules)
    return Pass(name, run, needs=("infer_shapes", "functionalize"), after=tuple(after))


def apply_rules(module: fx.GraphModule, rules: Sequence[Rule]) -> bool:
    by_op: dict[Any, list[tuple[_Call, Rule]]] = {}
    for each in rules:
        for pattern in each.patterns:
            by_op.setdefault(pattern.op, []).append((pattern, each))
    pending, applied = deque(module.graph.nodes), Counter[str]()
    budget = _REWRITES_PER_NODE * len(pending)
    erased: set[fx.Node] = set()
    while pending:
        node = pending.popleft()
        for pattern, each in by_op.get(node.target, ()) if node not in erased else ():
            users, operands = list(node.users), node.all_input_nodes
            if (added := _attempt(module, node, pattern, each)) is None:
                continue
            operands = [*operands, *(x for operand in operands for x in operand.all_input_nodes)]
            for unused in (node, *added):
                erased.update(() if unused in erased else erase_if_dead(unused))
            # A node that is now its operand's only user may match where it did not before.
            lone = [
                user for operand in operands if len(operand.users) == 1 for user in operand.users
            ]
            pending.extendleft(reversed(added))
            pending.extend([*users, *lone])
            applied[each.replace.__name__] += 1
            if applied.total() > budget:
                looping = ", ".join(name for name, _ in applied.most_common(2))
                raise PassError(
                    f"rewriting does not end; the busiest rules are {looping}",
                    hint="make sure that no rule undoes another",
                )
            break
    return bool(applied)


def _attempt(
    module: fx.GraphModule, root: fx.Node, pattern: _Call, each: Rule
) -> list[fx.Node] | None:
    """The nodes that were added, or None if the rule did not apply."""
    for bound, calls in _match(pattern, root, {}, []):
        with building(module, before=root) as builder:
            try:
                if (replacement := each.replace(root, **bound)) is not None:
                    _require_replaceable(calls)
                    substitute(builder, {root: replacement})
                    return builder.added
            except DeclineError as reason:
                declined = {each.replace.__name__: str(reason)}
                derived.declined[root] = derived.declined.get(root, {}) | declined
                if not is_library(each.replace.__module__):
                    known = derived.foreign_rules.get(module, frozenset())
                    derived.foreign_rules[module] = known | declined.keys()
            builder.undo()
    return None


def _require_replaceable(calls: list[fx.Node]) -> None:
    require(not any(map(analysis.is_ordered, calls)), "it touches memory that changes")
    for inner in calls[1:]:
        require(inner.users.keys() <= set(calls), f"{inner.name} has another user")


def substitute(builder: NodeBuilder, replacements: dict[fx.Node, fx.Node]) -> None:
    """Hand each node's users to its replacement, or decline if that would do harm."""
    refusal = _REFUSAL.get()
    for node in builder.added:
        is_opaque = metadata.traits(node) & Trait.OPAQUE
        require(not is_opaque, f"{metadata.target_name(node)} is not registered as pure")
        require(not analysis.is_ordered(node), "it touches memory that changes")
        computed = node in facts.tensor_meta and not analysis.is_constant(node)
        computed &= node not in derived.for_caller
        why = computed and refusal(node)
        require(not why, f"the backend would refuse {node.name}: {why}")
    for old, new in replacements.items():
        require(new not in derived.in_place, "it touches memory that changes")
        if metadata.is_tensor(old):
            require(analysis.dtype_of(new) == analysis.dtype_of(old), "the dtype would change")
            require(analysis.same_shape(old, new), "the shape would change")
    for old, new in replacements.items():
        if new in builder.added and old in facts.tensor_meta:
            metadata.set_described(new, facts.tensor_meta[old])  # for eager's strides
        old.replace_all_uses_with(new)


def erase_if_dead(node: fx.Node) -> set[fx.Node]:
    """Erase a node that was replaced, and whatever only it needed. Returns them."""
    erased: set[fx.Node] = set()
    pending, replaced = [node], node
    while pending:
        node = pending.pop()
        kept = node.users or node.op == "placeholder" or node in facts.input_index
        is_needed = metadata.has_effects if node is replaced else metadata.is_needed
        if not kept and node not in erased and not is_needed(node):
            pending += node.all_input_nodes
            node.graph.erase_node(node)
            erased.add(node)
    return erased
