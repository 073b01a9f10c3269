"""A schedule as two C files: its loops, which are optimized, and its steps, which need not be."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowering.backends.cpu.codegen import c_syntax
from lowering.backends.cpu.codegen.loop_body import Nest
from lowering.backends.cpu.codegen.memory import Arena, Slot
from lowering.loops.arrays import Buffer, Strided
from lowering.loops.layout import Sample
from lowering.loops.nest import Loop
from lowering.loops.schedule import Launch, Step

_PARAMETERS = {
    "loop": "const acc_team *team, const int64_t *sizes, void *const *buffers",
    "epilogue": "acc_range rows, acc_range columns, const int64_t *sizes, void *const *buffers",
}
_STEPS_IN_A_FUNCTION = 64  # which bounds its frame on the stack

_STEPS = """\
#include "program.h"

#define ARENA(slot) (call->arena + call->offsets[slot])
#define END(slot) acc_round_up(offsets[slot] + bytes[slot], 64)

{declarations}

{place}

{functions}

const acc_program program = {{place, steps, {checks}}};
"""


@dataclass(frozen=True)
class Kernel:
    """One of kernels.h, with the fields of its job that are not operands or results."""

    name: str
    fields: Mapping[str, Any]  # numbers, sizes, and tuples of them
    job: str | None = None  # if it is not named after the kernel
    results: tuple[str, ...] = ("output",)


@dataclass(frozen=True)
class Sources:
    loops: str
    steps: str
    offsets: int  # how many `acc_plan` fills in


class Emitter:
    def __init__(
        self, symbols: Sequence[Any], sample: Sample, lanes: int, inputs: int, checks: int
    ) -> None:
        self._size, self._sample, self._lanes = c_syntax.Sizes(symbols), sample, lanes
        self._inputs, self._checks = inputs, checks
        self._functions: dict[tuple[str, ...], str] = {}  # equal layers share their loops
        self._definitions: list[str] = []
        self._declarations: list[str] = []
        self._slot_numbers: dict[Buffer, int] = {}

    def sources(self, steps: Sequence[Step]) -> Sources:
        arena = Arena(steps, self._sample)
        numbers = {slot: number for number, slot in enumerate(arena.slots)}
        self._slot_numbers = {buffer: numbers[slot] for buffer, slot in arena.slot_of.items()}
        # A kernel's scratch lies above all that is alive. Its offset is kept as an empty slot's.
        scratch = [Slot(0, 0, 0, alive[-1:]) for alive in arena.alive]
        numbers |= {slot: len(arena.slots) + at for at, slot in enumerate(scratch)}
        texts = [self._step(step, numbers[slot]) for step, slot in zip(steps, scratch, strict=True)]
        text = _STEPS.format(
            declarations="\n".join(self._declarations),
            place=self._place(numbers),
            functions=self._in_functions(texts),
            checks=self._checks,
        )
        loops = "\n\n".join(['#include "loops.h"', *self._definitions]) if self._definitions else ""
        return Sources(loops, text, len(numbers))

    def _place(self, numbers: Mapping[Slot, int]) -> str:
        floor = -(-self._checks // 64) * 64
        lengths = ", ".join([*(self._size(slot.bytes) for slot in numbers), "0"])
        lines = [f"const int64_t bytes[] = {{{lengths}}};"]
        for slot, number in numbers.items():
            *others, top = [f"END({numbers[lower]})" for lower in slot.under] or [str(floor)]
            top = "".join(f"acc_max({other}, " for other in others) + top + ")" * len(others)
            lines.append(f"offsets[{number}] = {top};")
        lines += [
            f"int64_t top = {floor};",
            f"for (int slot = 0; slot < {len(numbers)}; slot++) top = acc_max(top, END(slot));",
            "return top;",
        ]
        return c_syntax.block("static int64_t place(const int64_t *sizes, int64_t *offsets)", lines)

    @staticmethod
    def _in_functions(steps: list[str]) -> str:
        def function(name: str, lines: list[str]) -> str:
            return c_syntax.block(
                f"static void {name}(acc_walk *walk, const acc_call *call)", lines
            )

        starts = range(0, len(steps), _STEPS_IN_A_FUNCTION)
        sizes = "const int64_t *sizes = call->sizes;"
        parts = [
            function(f"steps_from_{at}", [sizes, *steps[at : at + _STEPS_IN_A_FUNCTION]])
            for at in starts
        ]
        whole = function("steps", [f"steps_from_{at}(walk, call);" for at in starts])
        return "\n\n".join([*parts, whole])

    def _step(self, step: Step, scratch: int) -> str:
        if isinstance(step, Loop):
            kernel, job = "loop", f"(acc_loop_job){self._closure('loop', step)}"
        else:
            kernel, fields = step.kernel.name, ",\n    ".join(self._fields(step))
            job = f"(acc_{step.kernel.job or kernel}_job){{\n    {fields}}}"
        call = f"acc_step(walk, &acc_{kernel}, &{job}, call->offsets[{scratch}]);"
        return f"\n{c_syntax.comment(step.nodes)}\n{call}"

    def _fields(self, launch: Launch) -> list[str]:
        views = itertools.chain(
            launch.operands.items(), zip(launch.kernel.results, launch.results, strict=True)
        )
        fields = {name: self._view(memory) for name, memory in views}
        fields |= {name: self._literal(value) for name, value in launch.kernel.fields.items()}
        if launch.epilogue:
            fields["epilogue"] = self._closure("epilogue", launch.epilogue)
        return [f".{name} = {text}" for name, text in fields.items()]

    def _literal(self, value: Any) -> str:
        if isinstance(value, tuple):
            return f"{{{', '.join(map(self._literal, value))}}}"
        return c_syntax.number(value) if isinstance(value, int | float) else self._size(value)

    def _view(self, memory: Strided) -> str:
        address = self._address(memory.buffer)
        if memory.offset != 0:
            address += f" + {self._size(memory.offset * memory.buffer.dtype.itemsize)}"
        return f"{{{address}, {self._literal(memory.strides[:5] or (0,))}}}"

    def _address(self, buffer: Buffer) -> str:
        if buffer.role == "temporary":
            return f"ARENA({self._slot_numbers[buffer]})"
        return {
            "status": "call->arena",
            "weight": f"call->weights[{buffer.number}]",
            "input": f"call->tensors[{buffer.number}]",
            "output": f"call->tensors[{self._inputs + buffer.number}]",
        }[buffer.role]

    def _closure(self, kind: str, loop: Loop) -> str:
        nest = Nest(loop, self._size, self._sample, self._lanes, is_epilogue=kind == "epilogue")
        key = (kind, *nest.lines)
        if key not in self._functions:
            name = self._functions[key] = f"{kind}_{len(self._functions)}"
            head = f"void {name}({_PARAMETERS[kind]})"
            self._declarations.append(f"{head};")
            self._definitions.append(
                f"{c_syntax.comment(loop.nodes)}\n{c_syntax.block(head, nest.lines)}"
            )
        buffers = ", ".join(map(self._address, nest.buffers))
        return f"{{{self._functions[key]}, sizes, (void *[]){{{buffers}}}}}"
