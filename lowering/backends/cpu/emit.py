"""Writing C: sizes, numbers, loop nests and the entry points of a program."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowering.backends.cpu.memory import Storage, View, stack
from passes.shapes import sizes
from passes.shapes.sizes import Size

_PROGRAM = """\
#include <math.h>

#include "kernels.h"

// Where each tensor starts in the arena, in floats. The last offset is the kernels' scratch.
static void plan(const int64_t *sizes, int64_t *offsets) {{
{plan}
}}

static void program(const acc_team *team, const acc_call *call) {{
  const int64_t *sizes = call->sizes;
  float *const *weights = call->weights, *const *inputs = call->inputs;
  float *const *outputs = call->outputs, *arena = call->arena;
  int64_t offsets[{count} + 1];
  plan(sizes, offsets);
  float *scratch = arena + offsets[{count}];

{steps}
}}

int64_t acc_arena_floats(const int64_t *sizes, int threads) {{
  int64_t offsets[{count} + 1], scratch = 0;
  plan(sizes, offsets);
{scratch}
  return offsets[{count}] + scratch;
}}

// Returns 0 on success.
int acc_run(const int64_t *sizes, float *const *weights, float *const *inputs,
            float *const *outputs, float *arena, int threads, const acc_openmp *openmp) {{
  acc_launch(program, &(acc_call){{sizes, weights, inputs, outputs, arena}}, threads, openmp);
  return 0;
}}
"""


@dataclass
class Step:
    """A piece of the program. Its text is made last, when every view has an address."""

    name: str
    text: Callable[[], str]
    scratch: str | None = None  # a C expression for the floats that it needs


def number(value: float) -> str:
    with np.errstate(over="ignore"):
        value = float(np.float32(value))
    if math.isfinite(value):
        return f"({value!r}f)" if math.copysign(1, value) < 0 else f"{value!r}f"
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"


class Emitter:
    def __init__(self, symbols: Sequence[Any], sample: Callable[[Size], Any]) -> None:
        self._symbols = {symbol: f"sizes[{index}]" for index, symbol in enumerate(symbols)}
        self.sample = sample

    def size(self, size: Size) -> str:
        def apply(name: str, a: str, b: str) -> str:
            sign = {"add": "+", "mul": "*"}.get(name)
            return f"({a} {sign} {b})" if sign else f"acc_{name}({a}, {b})"

        return str(sizes.fold(size, lambda leaf: self._symbols.get(leaf) or str(leaf), apply))

    def pointer(self, view: View | None) -> str:
        if view is None:
            return "NULL"
        base = str(view.storage.pointer)
        return base if view.offset == 0 else f"{base} + {self.size(view.offset)}"

    def loop(self, out: View, expression: str, operands: Sequence[View]) -> str:
        """`out = expression`, in which `x0`, `x1`... are elements of operands of `out`'s shape."""
        views = [out, *operands]
        dims = self._merged_dims(views)
        (inner, inner_steps), outer = dims[-1], dims[:-1]

        lines = []
        rows = self.size(sizes.product(extent for extent, _ in outer))
        lines.append(
            f"const acc_range mine = acc_share(team, {rows if outer else self.size(inner)});"
        )
        body, offsets = [], [[self.pointer(view)] for view in views]
        for level, (extent, steps) in enumerate(outer):
            below = self.size(sizes.product(size for size, _ in outer[level + 1 :]))
            body.append(f"const int64_t i{level} = row / {below} % {self.size(extent)};")
            for offset, step in zip(offsets, steps, strict=True):
                offset += [f"i{level} * {self.size(step)}"] if step != 0 else []
        body.append(f"float *restrict out = {' + '.join(offsets[0])};")
        body += [
            f"const float *in{i} = {' + '.join(offset)};" for i, offset in enumerate(offsets[1:])
        ]
        span = f"i = 0; i < {self.size(inner)}" if outer else "i = mine.begin; i < mine.end"
        body.append(f"for (int64_t {span}; i++) {{")
        body += [
            f"  const float x{i} = in{i}[i * {self.size(step)}];"
            for i, step in enumerate(inner_steps[1:])
        ]
        body += [f"  out[i * {self.size(inner_steps[0])}] = {expression};", "}"]
        if outer:
            body = ["for (int64_t row = mine.begin; row < mine.end; row++) {", _indent(*body), "}"]
        return f"{{\n{_indent(*lines, *body)}\n}}"

    def _merged_dims(self, views: list[View]) -> list[tuple[Size, list[Size]]]:
        """(extent, each view's stride), outermost first. Dims that all step through as one are one."""
        dims: list[tuple[Size, list[Size]]] = []
        for dim in views[0].order(self.sample):
            extent, steps = views[0].shape[dim], [view.strides[dim] for view in views]
            if extent == 1:
                continue
            if dims and all(map(sizes.same, dims[-1][1], (step * extent for step in steps))):
                extent *= dims.pop()[0]
            dims.append((extent, steps))
        return dims or [(1, [0] * len(views))]

    def program(self, steps: list[Step], storages: list[Storage]) -> str:
        """`storages` are those that live in the arena."""
        below = stack(storages, self.sample)
        index = {storage: at for at, storage in enumerate(below)}

        def top_of(under: list[Storage]) -> str:
            ends = [f"offsets[{index[s]}] + acc_aligned({self.size(s.count)})" for s in under]
            top = ends.pop() if ends else "0"
            return "".join(f"acc_max({end}, " for end in ends) + top + ")" * len(ends)

        plan = [f"offsets[{index[storage]}] = {top_of(under)};" for storage, under in below.items()]
        covered = {storage for under in below.values() for storage in under}
        plan.append(f"offsets[{len(below)}] = 0;")
        plan += [
            f"offsets[{len(below)}] = acc_max(offsets[{len(below)}], {top_of([storage])});"
            for storage in below
            if storage not in covered
        ]
        for storage, at in index.items():
            storage.pointer = f"arena + offsets[{at}]"
        texts = [f"// {re.sub(r'[^A-Za-z0-9_]', '_', step.name)}\n{step.text()}" for step in steps]
        needs = dict.fromkeys(step.scratch for step in steps if step.scratch)
        return _PROGRAM.format(
            count=len(below),
            plan=_indent(*plan),
            steps=_indent("\nacc_wait(team);\n\n".join(texts)),
            scratch=_indent(*(f"scratch = acc_max(scratch, {need});" for need in needs)),
        )


def _indent(*lines: str) -> str:
    return textwrap.indent("\n".join(lines), "  ")
