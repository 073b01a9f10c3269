"""Joining steps of a schedule, since on a GPU a launch costs more than arithmetic done twice."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from lowering.loops import expr, views
from lowering.loops.arrays import Buffer, Strided
from lowering.loops.expr import Expr
from lowering.loops.layout import Sample
from lowering.loops.nest import Loop
from lowering.loops.schedule import Launch, Step
from passes.shapes import sizes

_MAX_LOADS = 8  # in a loop that is computed again: three embeddings and their indices fit
_COSTLY = ("reduce", "scan", "div", *expr.FLOAT_FUNCTIONS)


@dataclass(frozen=True)
class LoopWithStores(Loop):
    """It also does the `others`, which have its variables."""

    others: tuple[Loop, ...] = ()


def stores_of(loop: Loop) -> tuple[Loop, ...]:
    return (*loop.others, loop) if isinstance(loop, LoopWithStores) else (loop,)


def loads_of(loop: Loop) -> list[Expr]:
    roots = (root for each in stores_of(loop) for root in (each.target.args[0], each.value))
    return [part for part in expr.parts_of(*roots) if part.op == "load"]


def _memory(buffer: Buffer) -> Hashable:
    """An input that is overwritten has two buffers."""
    return ("input", buffer.number) if buffer.role == "input" else buffer


def reads(step: Step) -> set[Hashable]:
    if isinstance(step, Launch):
        return {_memory(operand.buffer) for operand in step.operands.values()}
    return {_memory(load.value) for load in loads_of(step)}


def writes(step: Step) -> set[Hashable]:
    if isinstance(step, Launch):
        return {_memory(result.buffer) for result in step.results}
    return {_memory(each.target.value) for each in stores_of(step)}


def can_repeat(loop: Loop) -> bool:
    """Whether running it again, to time it, leaves the same result."""
    return loop.combine is None and reads(loop).isdisjoint(writes(loop))


def _order_over_all(load: Expr, over: Sequence[Expr], typical: Sample) -> list[int] | None:
    """If the variables take a load once to each element of its buffer, how they are nested."""
    shape = tuple(var.extent for var in over)
    memory = Strided.of(load, tuple(over), shape)
    if not memory or memory.offset != 0 or not sizes.same(sizes.product(shape), load.value.count):
        return None
    order = sorted(range(len(over)), key=lambda dim: -typical(memory.strides[dim]))
    return order if memory.is_dense(order) else None


def where_loaded(
    exprs: Sequence[Expr], over: Sequence[Expr], load: Expr, offset: Expr, typical: Sample
) -> list[Expr]:
    """The expressions at those values of the variables that take `load` to `offset`."""
    order = _order_over_all(load, over, typical)
    assert order is not None
    shape = tuple(var.extent for var in over)
    fresh = expr.variables(shape, fresh=True)  # the offset may have the same variables
    renamed = expr.substituted(exprs, dict(zip(over, fresh, strict=True)))
    index = views.unraveled(offset, shape, tuple(order))
    return expr.substituted(renamed, dict(zip(fresh, index, strict=True)))


class Uses:
    """Which steps touch which memory."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._users: dict[Hashable, list[int]] = {}
        self._writers: dict[Hashable, list[int]] = {}
        for at, step in enumerate(steps):
            for memory in reads(step) | writes(step):
                self._users.setdefault(memory, []).append(at)
            for memory in writes(step):
                self._writers.setdefault(memory, []).append(at)

    def after(self, at: int) -> list[int]:
        """The later steps that touch what this one writes."""
        users = {user for memory in writes(self._steps[at]) for user in self._users[memory]}
        return sorted(user for user in users if user > at)

    def can_move(self, at: int, into: int) -> bool:
        return self.reads_the_same(at, into) and self._stay(writes(self._steps[at]), at, into)

    def reads_the_same(self, at: int, into: int) -> bool:
        """Whether a step would, in the place of a later one."""
        return self._stay(reads(self._steps[at]), at, into)

    def _stay(self, memories: set[Hashable], at: int, into: int) -> bool:
        writers = (self._writers.get(memory, ()) for memory in memories)
        return not any(at < writer <= into for each in writers for writer in each)


def _has(loop: Loop, ops: Sequence[str]) -> bool:
    return any(part.op in ops for part in expr.parts_of(loop.target, loop.value))


def _covering(loop: Loop, buffer: Buffer, typical: Sample) -> Iterator[Expr]:
    """Its loads that visit each element of a buffer once."""
    for load in loads_of(loop) if not (loop.may_collide or loop.combine) else ():
        if load.value is buffer and _order_over_all(load, loop.variables, typical) is not None:
            yield load


def sums_into_norms(steps: Sequence[Step], typical: Sample) -> list[Step]:
    """A norm or a softmax reads its input in several passes, so the schedule stores that. If it is
    as cheap as a residual sum, each pass computes it instead, and the last stores it for others."""
    merged: dict[int, Step] = dict(enumerate(steps))
    uses = Uses(steps)
    for at, cheap in enumerate(steps):
        if not _is_cheap(cheap, typical) or not (users := uses.after(at)):
            continue
        assert isinstance(cheap, Loop)
        norm, buffer = merged[users[0]], cheap.target.value
        if not (isinstance(norm, Loop) and _has(norm, ["reduce"]) and uses.can_move(at, users[0])):
            continue
        if (whole := next(_covering(norm, buffer, typical), None)) is not None:
            is_needed = len(users) > 1 or buffer.role != "temporary"
            merged[users[0]] = _inlined(cheap, norm, whole if is_needed else None, typical)
            del merged[at]
    return list(merged.values())


def _is_cheap(step: Step, typical: Sample) -> bool:
    if not isinstance(step, Loop) or step.may_collide or not can_repeat(step):
        return False
    fills_its_buffer = _order_over_all(step.target, step.variables, typical) is not None
    return fills_its_buffer and not _has(step, _COSTLY) and len(loads_of(step)) <= _MAX_LOADS


def _inlined(cheap: Loop, norm: Loop, kept: Expr | None, typical: Sample) -> Loop:
    def computed(part: Expr) -> Expr:
        if part.op != "load" or part.value is not cheap.target.value:
            return part
        return where_loaded([cheap.value], cheap.variables, cheap.target, part.args[0], typical)[0]

    inline = expr.rewriter(computed)
    *others, main = (
        dataclasses.replace(each, target=inline(each.target), value=inline(each.value))
        for each in stores_of(norm)
    )
    if kept is not None:
        others.append(Loop(norm.variables, kept, inline(kept), cheap.nodes))
    nodes = tuple(dict.fromkeys((*cheap.nodes, *norm.nodes)))
    return LoopWithStores(norm.variables, main.target, main.value, nodes, others=tuple(others))


def epilogues(steps: Sequence[Step], products: Sequence[int], typical: Sample) -> dict[int, int]:
    """For each loop that alone reads one of these products, element by element, which that is.
    The product can wait until then."""
    uses, found = Uses(steps), {}
    for at in products:
        product, users = steps[at], uses.after(at)
        loop = steps[users[0]] if len(users) == 1 else None
        if not isinstance(loop, Loop) or _has(loop, ["reduce", "scan"]) or not can_repeat(loop):
            continue
        assert isinstance(product, Launch)
        buffer = product.results[0].buffer
        loads = [load for load in loads_of(loop) if load.value is buffer]
        if (
            len(loads) == 1
            and any(_covering(loop, buffer, typical))
            and uses.can_move(at, users[0])
        ):
            found[users[0]] = at
    return found
