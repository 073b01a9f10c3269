"""A schedule as two C files: its loops, which are optimized, and its steps, which need not be."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowering.backends.cpu.codegen import c_syntax
from lowering.backends.cpu.codegen.loop_body import Nest
from lowering.backends.cpu.codegen.memory import Arena, Slot
from lowering.backends.cpu.headers import JOBS, STRUCTS, Struct
from lowering.loops.arrays import Buffer, Strided
from lowering.loops.layout import Sample
from lowering.loops.nest import Loop
from lowering.loops.schedule import Step, buffers_of

_MEMORY = "const int64_t *restrict sizes, void *const *buffers"
_PARAMETERS = {
    "loop": f"const acc_team *team, {_MEMORY}",
    "epilogue": f"acc_range rows, acc_range columns, {_MEMORY}",
}
_STEPS_IN_A_FUNCTION = 64  # which bounds its frame on the stack

_STEPS = """\
#include "program.h"

#define ARENA(slot) (memory[0] + call->offsets[slot])
#define END(slot) acc_round_up(offsets[slot] + bytes[slot], 64)

{declarations}

{measure}

{place}

{functions}

const acc_program program = {program};
"""


@dataclass(frozen=True)
class Kernel:
    """One of kernels.h, with the fields of its job that the schedule does not fill in."""

    name: str
    fields: Mapping[str, Any]  # numbers, sizes, mappings for structs, and None for what is absent
    results: tuple[str, ...]


@dataclass(frozen=True)
class Sources:
    loops: str
    steps: str
    slots: int


class Emitter:
    def __init__(
        self,
        symbols: Sequence[Any],
        sample: Sample,
        lanes: int,
        *,
        inputs: int,
        outputs: int,
        checks: int,
    ) -> None:
        self._size, self._sample, self._lanes = c_syntax.Sizes(symbols), sample, lanes
        self._inputs, self._outputs, self._checks = inputs, outputs, checks
        self._functions: dict[tuple[str, ...], str] = {}  # equal layers share their loops
        self._definitions: list[str] = []
        self._declarations: list[str] = []
        self._slot_numbers: dict[Buffer, int] = {}

    def sources(self, steps: Sequence[Step], checked_by: int) -> Sources:
        arena = Arena(steps, self._sample)
        numbers = {slot: number for number, slot in enumerate(arena.slots)}
        self._slot_numbers = {buffer: numbers[slot] for buffer, slot in arena.slot_of.items()}
        # A kernel's scratch lies above all that is alive. Its offset is kept as an empty slot's.
        scratch = [Slot(0, 0, 0, alive[-1:]) for alive in arena.alive]
        numbers |= {slot: len(arena.slots) + at for at, slot in enumerate(scratch)}
        texts = [self._step(step, numbers[slot]) for step, slot in zip(steps, scratch, strict=True)]
        program = {
            **{name: name for name in ("measure", "place", "steps")},
            "slots": str(len(numbers)),
            "tensors": str(self._inputs + self._outputs),
            "checks": str(self._checks),
            "checked_by": str(checked_by),
        }
        text = _STEPS.format(
            declarations="\n".join(self._declarations),
            measure=self._measure(numbers),
            place=self._place(numbers),
            functions=self._in_functions(texts),
            program=STRUCTS["acc_program"].initializer(program),
        )
        head = f'#include "loops.h"\n_Static_assert(LANES == {self._lanes}, "as the loops count");'
        loops = "\n\n".join([head, *self._definitions]) if self._definitions else ""
        return Sources(loops, text, len(numbers))

    def _measure(self, numbers: Mapping[Slot, int]) -> str:
        head = "static void measure(const int64_t *sizes, int64_t *bytes, int *overflow)"
        lines = (f"bytes[{n}] = {self._size.checked(slot.bytes)};" for slot, n in numbers.items())
        return c_syntax.block(head, lines)

    def _place(self, numbers: Mapping[Slot, int]) -> str:
        floor = -(-self._checks // 64) * 64
        lines = []
        for slot, number in numbers.items():
            *others, top = [f"END({numbers[lower]})" for lower in slot.under] or [str(floor)]
            top = "".join(f"acc_max({other}, " for other in others) + top + ")" * len(others)
            lines.append(f"offsets[{number}] = {top};")
        return c_syntax.block("static void place(const int64_t *bytes, int64_t *offsets)", lines)

    @staticmethod
    def _in_functions(steps: list[str]) -> str:
        def function(name: str, lines: list[str]) -> str:
            head = f"static void {name}(acc_walk *walk, const acc_call *call, char *const *memory)"
            return c_syntax.block(head, lines)

        starts = range(0, len(steps), _STEPS_IN_A_FUNCTION)
        sizes = "__attribute__((unused)) const int64_t *sizes = call->sizes;"
        parts = [
            function(f"steps_from_{at}", [sizes, *steps[at : at + _STEPS_IN_A_FUNCTION]])
            for at in starts
        ]
        whole = function("steps", [f"steps_from_{at}(walk, call, memory);" for at in starts])
        return "\n\n".join([*parts, whole])

    def _step(self, step: Step, scratch: int) -> str:
        kernel = "loop" if isinstance(step, Loop) else step.kernel.name
        job = JOBS[kernel]
        if isinstance(step, Loop):
            text = job.initializer(self._closure("loop", step))
        else:
            fields = dict(step.kernel.fields, **step.operands)
            fields |= zip(step.kernel.results, step.results, strict=True)
            if step.epilogue or "epilogue" in job.types:
                fields["epilogue"] = step.epilogue
            text = self._struct(job, fields, "\n    ")
        length = self._size(sum(each.count * each.dtype.itemsize for each in {*buffers_of(step)}))
        memory = f"call->offsets[{scratch}], {length}"
        call = f"acc_step(walk, &acc_{kernel}, &({job.name}){text},\n    {memory});"
        return f"\n{c_syntax.comment(step.nodes)}\n{call}"

    def _struct(self, struct: Struct, fields: Mapping[str, Any], separator: str = " ") -> str:
        struct.require(fields)
        texts = {name: self._value(kind, fields[name]) for name, kind in struct.types.items()}
        return struct.initializer(texts, separator)

    def _value(self, kind: str, value: Any) -> str:
        if value is None:
            return "{0}" if kind in STRUCTS else "0"
        if kind == "acc_view":
            return STRUCTS[kind].initializer(self._view(value))
        if kind == "acc_epilogue":
            return STRUCTS[kind].initializer(self._closure("epilogue", value))
        if kind in STRUCTS:
            return self._struct(STRUCTS[kind], value)
        return c_syntax.number(float(value)) if kind == "float" else self._size(value)

    def _view(self, memory: Strided) -> dict[str, str]:
        address = self._address(memory.buffer)
        if memory.offset != 0:
            address += f" + {self._size(memory.offset * memory.buffer.dtype.itemsize)}"
        strides = ", ".join(map(self._size, memory.strides or (0,)))
        return {"data": address, "strides": f"{{{strides}}}"}

    def _address(self, buffer: Buffer) -> str:
        if buffer.role == "temporary":
            return f"ARENA({self._slot_numbers[buffer]})"
        return {
            "status": "memory[0]",
            "weight": f"call->weights[{buffer.number}]",
            "input": f"memory[{1 + buffer.number}]",
            "output": f"memory[{1 + self._inputs + buffer.number}]",
        }[buffer.role]

    def _closure(self, kind: str, loop: Loop) -> dict[str, str]:
        nest = Nest(loop, self._size, self._sample, self._lanes, is_epilogue=kind == "epilogue")
        lines, sizes = c_syntax.with_own_sizes(nest.lines)
        key = (kind, *lines)
        if key not in self._functions:
            name = self._functions[key] = f"{kind}_{len(self._functions)}"
            head = f"void {name}({_PARAMETERS[kind]})"
            self._declarations.append(f"{head};")
            self._definitions.append(
                f"{c_syntax.comment(loop.nodes)}\n{c_syntax.block(head, lines)}"
            )
        buffers = ", ".join(map(self._address, nest.buffers))
        return {
            "run": self._functions[key],
            "sizes": f"(int64_t[]){{{', '.join(sizes)}}}" if sizes else "0",
            "buffers": f"(void *[]){{{buffers}}}",
        }
