"""The cpu backend, and the builder that its converters work with."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lowering import Backend, Partition, Weights, dtype_in
from lowering.backends.cpu import toolchain
from lowering.backends.cpu.codegen import c_syntax
from lowering.backends.cpu.codegen.emit import Emitter, Kernel
from lowering.backends.cpu.converters import costs, packing
from lowering.backends.cpu.runtime.native import Interface, NativeProgram
from lowering.backends.cpu.runtime.stored import stored_weights
from lowering.kit.backend import Program
from lowering.loops import views
from lowering.loops.arrays import Array, Operand, Strided
from lowering.loops.loop_builder import LoopBuilder, are_weights
from lowering.loops.nest import Loop
from lowering.loops.ops import add_converters
from lowering.loops.ops.table import is_strided
from lowering.loops.schedule import Schedule
from passes.shapes import sizes
from passes.shapes.sizes import Shape

NO_AXIS = (1, 1, 1, 1, 0, 1)  # an `acc_axis` along which there is one cell
NO_CLAMP = (-math.inf, math.inf)


@functools.cache
def _vectors(tools: toolchain.Toolchain) -> costs.Vectors:
    library = tools.library()
    return costs.Vectors(library.acc_lanes(), library.acc_panel_vectors())


class CpuBuilder(LoopBuilder):
    def __init__(self, partition: Partition) -> None:
        super().__init__(partition)
        self._tools = toolchain.toolchain()
        self.vectors = _vectors(self._tools)

    def matmul(self, left: Array, right: Array) -> Array:
        *batch, rows, depth = left.shape
        columns = right.shape[-1]
        if are_weights(right) and not batch:
            return self.linear(left, right, is_transposed=True)
        outer, inner = sizes.product(batch[:-1]), sizes.product(batch[-1:])
        fields = {"outer": outer, "inner": inner, "rows": rows, "depth": depth, "columns": columns}
        operands = {
            name: Operand(views.reshaped(x, (outer, inner, *x.shape[-2:])), lambda _: True)
            for name, x in (("left", left), ("right", right))
        }
        shape = (outer * inner * rows, columns)
        (product,) = self.call(Kernel("matmul", fields), operands, shape, takes_epilogue=True)
        return views.reshaped(product, (*batch, rows, columns))

    def linear(
        self, input: Array, weight: Array, *, is_transposed: bool = False, **epilogue: Any
    ) -> Array:
        """`weight` is a constant [out][in], or [in][out] if it is transposed."""
        out_features, features = weight.shape[:: -1 if is_transposed else 1]
        rows, panel = sizes.product(input.shape[:-1]), self.vectors.panel_for(out_features)
        packed = packing.direct(self, weight, 1, panel, is_transposed=is_transposed)
        fields = {"batch": 1, "groups": 1, "channels": features, "out_channels": out_features}
        fields |= {"z": NO_AXIS, "y": NO_AXIS, "x": (rows, rows, 1, 1, 0, 1), "panel": panel}
        image = views.reshaped(input, (1, 1, 1, rows, features))
        return self.layer(
            "linear", fields, image, packed, (*input.shape[:-1], out_features), **epilogue
        )

    def layer(
        self,
        kernel: str,
        fields: dict[str, Any],
        image: Array,
        weights: Array,
        shape: Shape,
        *,
        bias: Array | None = None,
        residual: Array | None = None,
        clamp: Sequence[float] = NO_CLAMP,
    ) -> Array:
        """Run an `acc_layer_job`. The residual and the result have `shape`, channels last."""
        operands: dict[str, Any] = {
            "input": image,
            "weights": Operand(weights, Strided.is_dense),
            "bias": bias,
            "residual": residual and views.as_matrix(residual),
        }
        job = Kernel(kernel, fields | {"low": float(clamp[0]), "high": float(clamp[1])}, "layer")
        matrix = (sizes.product(shape[:-1]), shape[-1])
        return views.reshaped(self.call(job, operands, matrix, takes_epilogue=True)[0], shape)

    def compile(self, schedule: Schedule) -> None:
        symbols, lanes = list(self.partition.symbols), self.vectors.lanes
        emitter = Emitter(symbols, self.sample, lanes, len(self.inputs), len(self.faults))
        self.sources = sources = emitter.sources(schedule.steps)
        if folder := os.environ.get("ACC_DUMP"):
            for kind, text in (("loops", sources.loops), ("steps", sources.steps)):
                Path(folder, f"cpu-{self.node.name}-{kind}.c").write_text(text, encoding="utf-8")
        self._library = self._tools.library(sources.loops, sources.steps)
        self.steps, self._weights = schedule.steps, schedule.weights
        steps = [
            ("loop" if isinstance(s, Loop) else s.kernel.name, s.nodes) for s in schedule.steps
        ]
        self._interface = Interface(
            self.partition.symbols, self.inputs, self.outputs, self.faults, steps, sources.offsets
        )

    def load(self, weights: Weights) -> Program:
        return NativeProgram(self._library, self._interface, stored_weights(self._weights, weights))


backend = Backend(
    "cpu",
    CpuBuilder,
    sizes="symbolic",
    requires=[dtype_in(*c_syntax.TYPES), is_strided],
    check_available=lambda: str(toolchain.toolchain()),
)
add_converters(backend)
