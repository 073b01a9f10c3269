"""The plan that packs a schedule's temporary buffers into one arena."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from lowering.loops import expr
from lowering.loops.arrays import Buffer
from lowering.loops.layout import Sample
from lowering.loops.nest import Loop
from lowering.loops.schedule import Step, buffers_of
from passes.shapes import sizes
from passes.shapes.sizes import Size


@dataclass(eq=False)
class Slot:
    """Memory that holds a buffer, and then any that are computed in its place."""

    bytes: Size
    first: int  # the steps that use it
    last: int
    under: list[Slot] = field(default_factory=list)  # those that it must lie above


class Arena:
    """The largest slots are placed first, each in the lowest gap among those alive with it.

    That is decided at the sample's sizes, and the order that results is valid at any.
    """

    def __init__(self, steps: Sequence[Step], sample: Sample) -> None:
        self.slot_of = _slots(steps)
        self.alive: list[list[Slot]] = [[] for _ in steps]
        lengths = {slot: max(sample(slot.bytes), 1) for slot in self.slot_of.values()}
        offsets: dict[Slot, int] = {}
        for slot in sorted(lengths, key=lambda slot: -lengths[slot]):
            offset = 0
            for other in sorted(self._alive_with(slot), key=offsets.__getitem__):
                if offsets[other] - offset >= lengths[slot]:
                    break
                offset = max(offset, offsets[other] + lengths[other])
            offsets[slot] = offset
            for step in range(slot.first, slot.last + 1):
                self.alive[step].append(slot)
        self.slots = sorted(offsets, key=offsets.__getitem__)  # from the bottom up
        for alive in self.alive:
            alive.sort(key=offsets.__getitem__)
            for lower, upper in itertools.pairwise(alive):
                if lower not in upper.under:
                    upper.under.append(lower)

    def _alive_with(self, slot: Slot) -> dict[Slot, None]:
        return {other: None for alive in self.alive[slot.first : slot.last + 1] for other in alive}


def _slots(steps: Sequence[Step]) -> dict[Buffer, Slot]:
    used = [[b for b in buffers_of(step) if b.role == "temporary"] for step in steps]
    last_use = {buffer: at for at, buffers in enumerate(used) for buffer in buffers}
    slots: dict[Buffer, Slot] = {}
    for at, step in enumerate(steps):
        for new, old in _replacements(step):
            is_free = last_use.get(old) == at and old in slots
            if is_free and new in last_use and new not in slots and _are_alike(new, old):
                slots[new] = slots[old]
                slots[new].last = last_use[new]
        for buffer in (buffer for buffer in used[at] if buffer not in slots):
            slots[buffer] = Slot(buffer.count * buffer.dtype.itemsize, at, last_use[buffer])
    return slots


def _are_alike(a: Buffer, b: Buffer) -> bool:
    return a.dtype == b.dtype and sizes.same(a.count, b.count)


def _replacements(step: Step) -> Iterator[tuple[Buffer, Buffer]]:
    """(written, read), where each element is read only just before its place is written.

    Writing over memory that is already in cache saves fetching other memory to write to.
    """
    if isinstance(step, Loop):
        loads = [part for part in expr.parts_of(step.value) if part.op == "load"]
        elsewhere = {load.value for load in loads if load.args != step.target.args}
        for load in () if step.may_collide else loads:
            if load.value not in elsewhere:
                yield step.target.value, load.value
    elif (residual := step.operands.get("residual")) is not None:
        (result,) = step.results
        is_read_once = list(buffers_of(step)).count(residual.buffer) == 1
        if is_read_once and (residual.strides, residual.offset) == (result.strides, result.offset):
            yield result.buffer, residual.buffer
