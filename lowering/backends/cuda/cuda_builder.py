"""The cuda backend, and the builder that its converters work with."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from acc import acc_ops as ops
from acc.ir import facts, metadata
from acc.ir.rounding import HALVES_BY_NAME
from lowering import Backend, Partition, Weights, argument_in, dtype_in
from lowering.backends.cuda import kernels, machine, rewrites
from lowering.backends.cuda.cuda_program import CudaProgram
from lowering.backends.cuda.program import Library, Steps
from lowering.backends.cuda.reporting import Reporter, can_be_spoiled
from lowering.kit.backend import Program
from lowering.loops import expr, views
from lowering.loops.arrays import Array, Operand, Strided
from lowering.loops.loop_builder import LoopBuilder, are_weights
from lowering.loops.ops import add_converters
from lowering.loops.ops.table import is_strided
from lowering.loops.schedule import Schedule
from passes.core import analysis
from passes.shapes.sizes import Shape


def _rearranged(weight: Tensor, dtype: torch.dtype, order: tuple[int, ...]) -> Tensor:
    return weight.permute(order).to(dtype)


class CudaBuilder(LoopBuilder):
    can_overwrite = True

    def __init__(self, partition: Partition) -> None:
        super().__init__(partition)
        self.device = analysis.device_of((partition.inputs or partition.outputs)[0])
        self.masks: dict[Any, Array] = {}  # as attention takes them, made once for all layers

    def library_dtype(self, array: Array) -> torch.dtype:
        """What products of this array are computed in."""
        lower = HALVES_BY_NAME.get(self.partition.precision or "")
        return lower if lower and array.dtype == torch.float32 else array.dtype

    def operand(
        self, array: Array, order: tuple[int, ...] | None = None, *, is_dense: bool = False
    ) -> Operand:
        """An array as a library takes it, with its dims in this order."""
        dtype, order = self.library_dtype(array), order or tuple(range(array.rank))
        if are_weights(array) and (dtype != array.dtype or list(order) != sorted(order)):
            shape = tuple(array.shape[dim] for dim in order)
            return Operand(self.derived(shape, dtype, _rearranged, array, dtype, order))
        accepts = Strided.is_dense if is_dense else functools.partial(self.suits_torch, among=2)
        return Operand(
            views.cast(views.permuted(array, order), dtype), accepts, dtype != array.dtype
        )

    def suits_torch(self, memory: Strided, among: int) -> bool:
        """Whether one of the last `among` dims is dense, and no stride is negative."""
        last = zip(memory.shape[-among:], memory.strides[-among:], strict=True)
        is_forward = all(self.env.decide("ge", stride, 0) for stride in memory.strides)
        return is_forward and any(size == 1 or stride == 1 for size, stride in last)

    def library(
        self, kernel: Library, operands: Mapping[str, Operand | None], shape: Shape
    ) -> Array:
        """The result lies where torch put it, and counts as having the node's dtype."""
        dtype: Any = self.result.dtype
        for operand in filter(None, operands.values()):  # fused kernels skip work on empty ones
            self.expect_elements(*operand.array.shape)
        (result,) = self.call(
            kernel,
            operands,
            shape,
            dtype=next(filter(None, operands.values())).array.dtype,
            accepts=lambda _: False,
        )
        return views.cast(result, dtype)

    def matmul(self, left: Array, right: Array) -> Array:
        operands = {"input": self.operand(left), "other": self.operand(right)}
        shape = (*left.shape[:-1], right.shape[-1])
        return self.library(Library("matmul", torch.matmul), operands, shape)

    def compile(self, schedule: Schedule) -> None:
        from lowering.backends.cuda.stages import Stages  # it imports Triton

        planned = Stages(schedule.steps, self.env, self.typical)
        fresh = {at: port for at, port in enumerate(self.outputs) if at not in self.homes}
        self.steps = Steps(planned.stages, fresh, len(self.faults), self.device)
        self.weights, self.generated = schedule.weights, planned.generated
        dtypes = [port.dtype for port in fresh.values()]
        self.reporter = Reporter(self.faults, dtypes) if self.faults else None
        self.why_it_waits = self._why_it_must_wait() if self.faults else None
        if self.why_it_waits:
            self.notes.append(f"it waits for the GPU to check indices, because {self.why_it_waits}")
        if folder := os.environ.get("ACC_DUMP"):
            text = "\n\n\n".join(f"# {nodes!a}\n{source.text}" for source, nodes in self.generated)
            Path(folder, f"cuda-{self.node.name}.py").write_text(f"{text}\n", encoding="utf-8")

    def _why_it_must_wait(self) -> str | None:
        """A fault is reported later only if spoiled outputs reach the caller, and harm nothing."""
        if self.partition.interruption:
            return self.partition.interruption
        if not all(can_be_spoiled(port.dtype) for port in self.outputs):
            return "an output is boolean"
        module: Any = self.node.graph.owning_module
        spoiled = set(self.partition.outputs)
        for node in module.graph.nodes:
            if not spoiled.isdisjoint(node.all_input_nodes):
                spoiled.add(node)
        if any(map(metadata.has_effects, spoiled)):
            return "the call has a guard on a value, or changes an input or a buffer"
        if module.convention.state or module.convention.updates:
            return "the call leaves its results in the model or in an argument"
        return None

    def load(self, weights: Weights) -> Program:
        return CudaProgram(self, weights)


def _is_on_one_device(node: fx.Node) -> str | None:
    """A program runs on the device of the graph's first tensor."""
    first = next(n for n in node.graph.nodes if metadata.is_tensor(n))
    tensors = (n for n in (first, node, *node.all_input_nodes) if n in facts.tensor_meta)
    indices = {analysis.device_of(each).index for each in tensors} - {None}
    return "it has a tensor on a second GPU" if len(indices) > 1 else None


backend = Backend(
    "cuda",
    CudaBuilder,
    devices=("cpu",) if machine.IS_INTERPRETED else ("cuda",),
    sizes="symbolic",
    requires=[dtype_in(*kernels.TYPES), is_strided, _is_on_one_device],
    precisions=tuple(HALVES_BY_NAME),
    passes=[rewrites.join_biases],
    check_available=machine.check_available,
)
add_converters(backend)


def _has_an_exact_form(node: fx.Node) -> str | None:
    is_float = analysis.dtype_of(node).is_floating_point
    return "Triton has no exact remainder of floats" if is_float else None


def _adds_atomically(node: fx.Node) -> str | None:
    dtype = analysis.dtype_of(node)
    return None if dtype in (torch.float32, torch.int64, torch.int32) else f"it adds up {dtype}"


for _name in set(expr.FLOAT_FUNCTIONS) - set(kernels.ON_FLOATS):
    del backend.converters[getattr(ops, _name)]
backend.restrict(ops.fmod, ops.remainder, ops.floor_div, requires=[_has_an_exact_form])
backend.restrict(
    *(ops.index_add, ops.index_accumulate, ops.scatter_reduce),
    requires=[_adds_atomically, argument_in("reduce", "sum")],
)
