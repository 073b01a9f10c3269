"""Computing an output in the memory of the input that it replaces.

Such an output has a buffer of its own for that memory, so the schedule tells old values from new.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from lowering.loops.arrays import Buffer
from lowering.loops.nest import Loop
from lowering.loops.schedule import Schedule, Step, buffers_of


def settle(schedule: Schedule, overwritten: Collection[Buffer]) -> set[Buffer]:
    """Put the checks first, so that a call which fails can stop with its inputs as they were.

    Returns those of the buffers that would be written too early: before a check, or before the
    last read of the old values.
    """
    checks = _behind_status(schedule.steps)
    first = set(map(id, checks))
    schedule.steps = [*checks, *(step for step in schedule.steps if id(step) not in first)]
    schedule.checked_by = len(checks)

    by_input = {buffer.number: buffer for buffer in overwritten}
    early = {buffer for step in checks for buffer in _written(step) if buffer in overwritten}
    begun: set[Buffer] = set()
    for step in schedule.steps:
        begun.update(_written(step))
        for old in (buffer for buffer in buffers_of(step) if buffer.role == "input"):
            if (new := by_input.get(old.number)) in begun and new is not old:
                early.add(by_input[old.number])
    return early


def _written(step: Step) -> Iterator[Buffer]:
    if isinstance(step, Loop):
        yield step.target.value
    else:
        yield from (result.buffer for result in step.results)


def _behind_status(steps: list[Step]) -> list[Step]:
    found, needed = [], set[Buffer]()
    for step in reversed(steps):
        if any(buffer.role == "status" or buffer in needed for buffer in _written(step)):
            found.append(step)
            needed.update(buffers_of(step))
    return found[::-1]
