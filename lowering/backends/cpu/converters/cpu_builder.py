"""The cpu backend, and the builder that its converters work with."""

from __future__ import annotations

import copy
import functools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from acc.errors import BuildError
from acc.ir import facts, metadata
from lowering import Backend, Partition, Weights, dtype_in
from lowering.backends.cpu import toolchain
from lowering.backends.cpu.codegen.emit import Emitter, Kernel
from lowering.backends.cpu.codegen.stages import Stages
from lowering.backends.cpu.converters import costs, packing
from lowering.backends.cpu.formats import FORMATS
from lowering.backends.cpu.headers import folders_for
from lowering.backends.cpu.runtime.caches import Caches
from lowering.backends.cpu.runtime.executable import Executable
from lowering.backends.cpu.runtime.in_place import InPlaceProgram
from lowering.backends.cpu.runtime.native import NativeProgram, Repeats
from lowering.backends.cpu.runtime.stored import stored_weights
from lowering.build.stitch import convert
from lowering.kit.backend import Program
from lowering.loops import views
from lowering.loops.arrays import Array, Operand, Strided
from lowering.loops.loop_builder import LoopBuilder, Port, are_weights
from lowering.loops.nest import Loop
from lowering.loops.ops import add_converters, products
from lowering.loops.ops.table import is_strided
from lowering.loops.schedule import Schedule
from passes.core import analysis, derived
from passes.optimize import caches, widening
from passes.shapes import sizes
from passes.shapes.sizes import Shape, Size

NO_CLAMP = (-math.inf, math.inf)


def axis(
    size: Size,
    out_size: Size,
    kernel: int = 1,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
) -> dict[str, Size]:
    """An `acc_axis`."""
    window = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    return {"size": size, "out_size": out_size, **window}


NO_AXIS = axis(1, 1)


def _require_wide_products(partition: Partition) -> None:
    """No converter refuses one in half precision, since passes fuse it before it is widened."""
    for node in filter(widening.is_half_product, partition.nodes):
        what = f"the cpu backend has no kernel for {metadata.target_name(node)} in half precision"
        raise BuildError(what, facts.source[node], "keep the pass widen_products")


class CpuBuilder(LoopBuilder):
    """With `repeats`, the program takes each input with size 1 along those of its dims."""

    def __init__(
        self, partition: Partition, tools: toolchain.Toolchain | None = None, repeats: Repeats = ()
    ) -> None:
        super().__init__(partition)
        self._tools, self._repeats = tools or toolchain.toolchain(), repeats
        self.vectors = self._tools.vectors
        self.can_overwrite = not repeats  # a `NativeProgram` runs that, and it has no homes
        _require_wide_products(partition)
        self._caches = self._give_room_to_caches()

    def _give_room_to_caches(self) -> list[Caches]:
        inputs = {node: index for index, node in enumerate(self.partition.inputs)}
        alike: dict[tuple[Shape, Shape, Any, int], dict[int, int]] = {}
        for at, node in enumerate(self.partition.outputs):
            if node in derived.appends:
                if (index := inputs.get(analysis.argument(node, "tensors")[0])) is not None:
                    old, new = self.inputs[index], self.outputs[at]
                    key = old.shape, new.shape, old.dtype, caches.dim_of(node)
                    alike.setdefault(key, {})[at] = index
        found: list[Caches] = []
        for (old_shape, new_shape, dtype, dim), homes in alike.items():
            capacity = self.own_symbol(f"~capacity{len(found)}", like=new_shape[dim])
            order, room = tuple(range(len(old_shape))), views.put(old_shape, dim, capacity)
            for index in homes.values():
                self.inputs[index] = Port(old_shape, dtype, order, room)
            self.homes |= homes
            added = sizes.difference(new_shape[dim], old_shape[dim])
            found.append(Caches(sorted(homes.values()), dim, added, capacity))
        return found

    def input(self, node: fx.Node) -> Array:
        given, number = super().input(node), len(self._given) - 1
        if not (dims := self._repeats and self._repeats[number]):
            return given
        whole, port = given.shape, self.inputs[number]
        given.shape = tuple(1 if dim in dims else size for dim, size in enumerate(whole))
        self.inputs[number] = Port(given.shape, port.dtype, port.order)
        return views.broadcast(given, whole)

    def stages(self, loop: Loop) -> list[Loop]:
        return Stages(*map(functools.cache, (self.sample, self.typical, self.large)))(loop)

    def launch(
        self,
        kernel: str,
        job: Mapping[str, Any],
        *,
        takes_epilogue: bool = False,
        dtype: torch.dtype = torch.float32,
        **results: Shape,
    ) -> list[Array]:
        """Run a kernel of kernels.h. Between them, `job` and `results` name each field of its job
        but the epilogue. An absent operand is None."""
        operands = {name: x for name, x in job.items() if isinstance(x, Array | Operand)}
        fields = {name: x for name, x in job.items() if name not in operands}
        return self.call(
            Kernel(kernel, fields, tuple(results)),
            operands,
            *results.values(),
            dtype=dtype,
            takes_epilogue=takes_epilogue,
        )

    def matmul(self, left: Array, right: Array) -> Array:
        *batch, rows, depth = left.shape
        columns = right.shape[-1]
        is_packed = are_weights(right) and not batch
        if costs.is_thin(rows, depth, columns, is_packed=is_packed):
            return products.in_loops(left, right)
        if is_packed:
            return self.linear(left, right, is_transposed=True)
        outer, inner = sizes.product(batch[:-1]), sizes.product(batch[-1:])
        fields = {"outer": outer, "inner": inner, "rows": rows, "depth": depth, "columns": columns}
        operands = {
            name: Operand(views.reshaped(x, (outer, inner, *x.shape[-2:])), lambda _: True)
            for name, x in (("left", left), ("right", right))
        }
        shape = (outer * inner * rows, columns)
        (product,) = self.launch("matmul", fields | operands, takes_epilogue=True, output=shape)
        return views.reshaped(product, (*batch, rows, columns))

    def linear(
        self, input: Array, weight: Array, *, is_transposed: bool = False, **epilogue: Any
    ) -> Array:
        """`weight` is a constant [out][in], or [in][out] if it is transposed."""
        out_features, features = weight.shape[:: -1 if is_transposed else 1]
        rows, panel = sizes.product(input.shape[:-1]), self.vectors.panel_for(out_features)
        packed = packing.direct(self, weight, 1, panel, is_transposed=is_transposed)
        fields = {"batch": 1, "groups": 1, "channels": features, "out_channels": out_features}
        fields |= {"z": NO_AXIS, "y": NO_AXIS, "x": axis(rows, rows), "panel": panel}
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
        job = dict.fromkeys(("tile", "is_whole", "zero")) | fields | operands
        job |= {"low": clamp[0], "high": clamp[1]}
        rows = sizes.product(shape[:-1])
        (matrix,) = self.launch(kernel, job, takes_epilogue=True, output=(rows, shape[-1]))
        return views.reshaped(matrix, shape)

    def emit(self, schedule: Schedule) -> None:
        self.steps, self._weights = schedule.steps, schedule.weights
        self.folders = folders_for({s.kernel.name for s in self.steps if not isinstance(s, Loop)})
        emitter = Emitter(
            [*self.partition.symbols, *(each.capacity for each in self._caches)],
            functools.cache(self.typical),
            self.vectors.lanes,
            inputs=len(self.inputs),
            outputs=len(self.outputs),
            checks=len(self.faults),
        )
        self.sources = emitter.sources(schedule.steps, schedule.checked_by)

    def compile(self, schedule: Schedule) -> None:
        self.emit(schedule)
        sources = self.sources
        if folder := os.environ.get("ACC_DUMP"):
            for kind, text in (("loops", sources.loops), ("steps", sources.steps)):
                Path(folder, f"cpu-{self.node.name}-{kind}.c").write_text(text, encoding="utf-8")
        self._executable = Executable(
            self._tools.library(sources.loops, sources.steps, self.folders),
            self.partition.symbols,
            self.inputs,
            self.outputs,
            self.faults,
            [("loop" if isinstance(s, Loop) else s.kernel.name, s.nodes) for s in self.steps],
            sources.slots,
            sum(sizes.product(weight.shape) * weight.dtype.itemsize for weight in self._weights),
            self.homes,
            self._caches,
        )

    def load(self, weights: Weights) -> Program:
        stored = stored_weights(self._weights, weights)
        kind = InPlaceProgram if self.homes else NativeProgram
        return kind(self._executable, stored, self._for_expanded_inputs)

    def _for_expanded_inputs(self, repeats: Repeats) -> Executable:
        variant = copy.copy(backend)
        variant.builder = functools.partial(CpuBuilder, tools=self._tools, repeats=repeats)
        other = convert(self.partition, variant)
        assert isinstance(other, CpuBuilder)
        assert [w.source for w in other._weights] == [w.source for w in self._weights]
        return other._executable


backend = Backend(
    "cpu",
    CpuBuilder,
    sizes="symbolic",
    requires=[dtype_in(*FORMATS), is_strided],
    widens_halves=True,
    passes=[caches.mark_appends],
    check_available=lambda: str(toolchain.installed()),
)
add_converters(backend)
