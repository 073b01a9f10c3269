"""The converter for the products of a mixture of experts."""

from __future__ import annotations

from typing import Any

from acc import acc_ops as ops
from lowering import is_weight
from lowering.backends.cpu.converters import packing
from lowering.backends.cpu.converters.cpu_builder import CpuBuilder, backend
from lowering.loops import expr
from lowering.loops.arrays import Array, Index, Operand, Strided
from lowering.loops.ops import labelled
from lowering.loops.ops.table import is_floating, is_never_empty


@backend.converter(
    ops.grouped_mm, requires=[is_floating, is_weight("weight"), is_never_empty("weight")]
)
@labelled
def _grouped(b: CpuBuilder, *, input: Array, weight: Array, offs: Array) -> Array:
    panel = b.vectors.panel_for(weight.shape[2])
    packed = Operand(packing.by_group(b, weight, panel), Strided.is_dense)
    return launch(b, "grouped", input, weight, offs, weights=packed, panel=panel)


def launch(
    b: CpuBuilder, kernel: str, input: Array, weight: Array, offs: Array, **packed: Any
) -> Array:
    """Run an `acc_grouped_job`."""
    (groups, depth, columns), rows = weight.shape, input.shape[0]

    def falls(index: Index) -> expr.Expr:
        end = offs[index]
        return (end < 0) | (end < offs[(expr.clamped(index[0] - 1, groups),)])

    b.check((groups,), falls, "the offsets of the groups are negative, or fall")
    job = {"input": input, "ends": offs, **packed}
    job |= {"groups": groups, "rows": rows, "depth": depth, "columns": columns}
    return b.launch(kernel, job, output=(rows, columns))[0]
