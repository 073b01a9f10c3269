"""The cuda backend, and the builder that its converters work with."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from acc import acc_ops as ops
from acc.ir import facts, metadata
from acc.torch_private import tf32_settings
from lowering import Backend, KernelTime, Partition, Weights, argument_in, dtype_in
from lowering.backends.cuda import kernels, machine
from lowering.backends.cuda.program import Generated, Library, Step, Steps
from lowering.backends.cuda.replay import Replays
from lowering.kit.backend import Program
from lowering.loops import expr, views
from lowering.loops.arrays import Array, Buffer, Operand, Strided
from lowering.loops.loop_builder import LoopBuilder, are_weights
from lowering.loops.nest import Loop
from lowering.loops.ops import add_converters
from lowering.loops.ops.table import is_strided
from lowering.loops.schedule import Schedule, buffers_of
from passes.core import analysis
from passes.shapes.sizes import Shape

_PRECISIONS = {"fp16": torch.float16, "bf16": torch.bfloat16}


def _rearranged(weight: Tensor, dtype: torch.dtype, order: tuple[int, ...]) -> Tensor:
    return weight.permute(order).to(dtype)


class CudaBuilder(LoopBuilder):
    def __init__(self, partition: Partition) -> None:
        super().__init__(partition)
        self.device = analysis.device_of((partition.inputs or partition.outputs)[0])
        if partition.interruption:
            self.notes.append(f"it runs without a CUDA graph, because {partition.interruption}")

    def library_dtype(self, array: Array) -> torch.dtype:
        """What products of this array are computed in."""
        lower = _PRECISIONS.get(self.partition.precision or "")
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
        self,
        name: str,
        function: Callable[..., Tensor],
        operands: Mapping[str, Operand | None],
        shape: Shape,
    ) -> Array:
        """The result lies where torch put it, and counts as having the node's dtype."""
        dtype: Any = self.result.dtype
        for operand in filter(None, operands.values()):  # fused kernels skip work on empty ones
            self.expect_elements(*operand.array.shape)
        (result,) = self.call(
            Library(name, function),
            operands,
            shape,
            dtype=next(filter(None, operands.values())).array.dtype,
            accepts=lambda _: False,
        )
        return views.cast(result, dtype)

    def matmul(self, left: Array, right: Array) -> Array:
        operands = {"input": self.operand(left), "other": self.operand(right)}
        return self.library("matmul", torch.matmul, operands, (*left.shape[:-1], right.shape[-1]))

    def compile(self, schedule: Schedule) -> None:
        from lowering.backends.cuda.launch import Launcher  # it imports Triton

        self.steps: list[Step] = []
        for step in schedule.steps:
            if isinstance(step, Loop):
                source = kernels.write_kernel(step, self.env, self.typical)
                self.steps.append(Generated(source, Launcher(source, self.typical), step.nodes))
            else:
                self.steps.append(step)
        last = {b: at for at, step in enumerate(schedule.steps) for b in buffers_of(step)}
        self._last_uses: list[list[Buffer]] = [[] for _ in self.steps]
        for buffer in (buffer for buffer in last if buffer.role == "temporary"):
            self._last_uses[last[buffer]].append(buffer)
        self._weights = schedule.weights
        if folder := os.environ.get("ACC_DUMP"):
            generated = (step for step in self.steps if isinstance(step, Generated))
            text = "\n\n\n".join(f"# {step.nodes!a}\n{step.source.text}" for step in generated)
            Path(folder, f"cuda-{self.node.name}.py").write_text(f"{text}\n", encoding="utf-8")

    def load(self, weights: Weights) -> Program:
        tensors = [array.source(weights).resolve_neg().contiguous() for array in self._weights]
        steps = Steps(
            self.steps, self._last_uses, tensors, self.outputs, len(self.faults), self.device
        )
        return CudaProgram(self, steps)


class CudaProgram:
    def __init__(self, builder: CudaBuilder, steps: Steps) -> None:
        self._symbols, self._steps = builder.partition.symbols, steps
        self._ports, self._faults = builder.inputs, builder.faults
        is_capturable = not (builder.partition.interruption or machine.IS_INTERPRETED)
        self._replays = Replays() if is_capturable else None

    def __call__(self, *inputs: Tensor, times: list[KernelTime] | None = None) -> list[Tensor]:
        known = {symbol: binding.read(inputs) for symbol, binding in self._symbols.items()}
        dense = [
            tensor.detach().permute(port.order).resolve_neg().contiguous()
            for tensor, port in zip(inputs, self._ports, strict=True)
        ]
        run = functools.partial(self._steps, known=known, times=times)
        device = self._steps.device
        with torch.cuda.device(device if device.type == "cuda" else -1):
            if self._replays is None or times is not None:
                *outputs, status = run(dense)
            else:
                key = (*known.values(), *tf32_settings())
                *outputs, status = self._replays(key, run, dense)
        for fault, has_failed in zip(
            self._faults, status.tolist() if self._faults else (), strict=True
        ):
            if has_failed:
                raise fault.error()
        return outputs

    def profile(self, *inputs: Tensor) -> list[KernelTime]:
        """Each kernel is launched and waited for by itself, which a replay does not do."""
        times: list[KernelTime] = []
        self(*inputs, times=times)
        return times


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
    precisions=tuple(_PRECISIONS),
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
