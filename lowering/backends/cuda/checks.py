"""The loops that check indices and divisors, and the writes that must not follow a failed one."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from lowering.backends.cuda.merging import LoopWithStores, Uses, stores_of
from lowering.loops import expr
from lowering.loops.arrays import Buffer, Strided
from lowering.loops.nest import Loop
from lowering.loops.schedule import Step


def _writes(step: Step, role: str) -> bool:
    return isinstance(step, Loop) and step.target.value.role == role


def _checks(steps: Sequence[Step]) -> dict[int, Loop]:
    return {
        at: step
        for at, step in enumerate(steps)
        if isinstance(step, Loop) and _writes(step, "status")
    }


def joined(steps: Sequence[Step]) -> list[Step]:
    """Each check is one small program, so they share the launch of the last. One that also stores
    a value stays where it is, for the steps that read that."""
    if len(checks := _checks(steps)) < 2:
        return list(steps)
    uses, last = Uses(steps), max(checks)
    main = checks.pop(last)
    moved = {
        at: check
        for at, check in checks.items()
        if len(stores_of(check)) == 1 and uses.reads_the_same(at, last)
    }
    nodes = dict.fromkeys(node for check in (*moved.values(), main) for node in check.nodes)
    others = (*moved.values(), *stores_of(main)[:-1])
    whole = LoopWithStores((), main.target, main.value, tuple(nodes), others=others)
    return [whole if at == last else step for at, step in enumerate(steps) if at not in moved]


def guarded(steps: Sequence[Step]) -> list[Step]:
    """After a failed check, a loop that writes an input stores what is there already. The host
    cannot decide that, since it would have to wait in the middle of a graph."""
    writes = [at for at, step in enumerate(steps) if _writes(step, "input")]
    if not (writes and (checks := _checks(steps))):
        return list(steps)
    assert max(checks) < writes[0]
    status: Buffer = checks[max(checks)].target.value
    flags = Strided.dense(status, (status.count,))
    has_failed = Strided.dense(Buffer(torch.bool, 1), ())[()]
    summary = Loop((), has_failed, expr.reduce("maximum", flags.shape, flags.__getitem__), ())

    def guard(step: Step) -> Step:
        if not (isinstance(step, Loop) and _writes(step, "input")):
            return step
        unchanged = expr.identity(step.combine, step.value.dtype) if step.combine else step.target
        return dataclasses.replace(step, value=expr.where(has_failed, unchanged, step.value))

    return [*steps[: writes[0]], summary, *map(guard, steps[writes[0] :])]
