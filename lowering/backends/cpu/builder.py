"""The builder that the cpu backend's converters write a program with."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from lowering import Backend, Builder, Partition, Weight, Weights, dtype_in
from lowering.backends.cpu import toolchain
from lowering.backends.cpu.emit import Emitter, Step
from lowering.backends.cpu.memory import Storage, View
from lowering.backends.cpu.native import Layout, NativeProgram
from lowering.kit import Program
from passes import analysis
from passes.builder import env_of
from passes.shapes import shape_of, sizes
from passes.shapes.sizes import Shape

Operand = View | Weight


@functools.cache
def _vector_sizes(tools: toolchain.Toolchain) -> tuple[int, int]:
    library = tools.library("")
    return library.acc_lanes(), library.acc_panel()


class CpuBuilder(Builder):
    def __init__(self, partition: Partition) -> None:
        super().__init__(partition)
        self._tools = toolchain.toolchain()
        self.lanes, self.panel = _vector_sizes(self._tools)
        self.sample: Callable[..., Any] = env_of(partition.nodes[0].graph.owning_module).sample  # type: ignore[arg-type]
        self.c = Emitter(list(partition.symbols), self.sample)
        self._steps: list[Step] = []
        self._storages: list[Storage] = []
        self._inputs: list[Layout] = []
        self._outputs: list[Layout] = []
        self._packers: dict[Any, tuple[Callable[[Weights], Tensor], View]] = {}
        self._copies: dict[tuple[View, Any], View] = {}

    def input(self, node: fx.Node) -> View:
        layout = Layout(shape_of(node), analysis.memory_order(node))
        storage = Storage(sizes.product(layout.shape), f"inputs[{len(self._inputs)}]")
        self._inputs.append(layout)
        return View.dense(storage, layout.shape, layout.order)

    def constant(self, weight: Weight) -> Weight:
        return weight  # each converter has it packed in its own way

    def packed(self, key: Any, pack: Callable[[Weights], Tensor], shape: Shape = ()) -> View:
        """A constant that `pack` makes at load time. Equal keys share one copy."""
        if key not in self._packers:
            storage = Storage(0, f"weights[{len(self._packers)}]")
            self._packers[key] = (pack, View.dense(storage, shape))
        return self._packers[key][1]

    def view(self, operand: Operand) -> View:
        if isinstance(operand, View):
            return operand
        return self.packed(operand, lambda weights: weights[operand], operand.shape)

    def allocate(self, shape: Shape, order: Sequence[int] | None = None) -> View:
        self._storages.append(storage := Storage(sizes.product(shape)))
        return View.dense(storage, tuple(shape), order)

    def dense(self, operand: Operand, order: Sequence[int] | None = None) -> View:
        """The operand with its dims in this order in memory, copied only if they are not."""
        view = self.view(operand)
        if not view.is_dense(order) and (view, order) not in self._copies:
            self._copies[view, order] = self.loop(self.allocate(view.shape, order), "x0", view)
        return view if view.is_dense(order) else self._copies[view, order]

    def step(
        self, views: Sequence[View | None], text: Callable[[], str], scratch: str | None = None
    ) -> None:
        """Add C that uses these views. The team finishes one step before it starts the next."""
        for view in filter(None, views):
            view.storage.steps.append(len(self._steps))
        self._steps.append(Step(self.node.name, text, scratch))

    def loop(self, out: View, expression: str, *operands: View) -> View:
        """Fill `out` with a C expression in `x0`, `x1`..., the operands' broadcast elements."""
        spread = [operand.broadcast(out.shape) for operand in operands]
        if 0 not in out.shape:
            self.step([out, *operands], lambda: self.c.loop(out, expression, spread))
        return out

    def finish(self, outputs: list[Operand]) -> None:
        for index, (node, operand) in enumerate(zip(self.partition.outputs, outputs, strict=True)):
            self.node, view, order = node, self.view(operand), analysis.memory_order(node)
            whole = view.offset == 0 and sizes.same(sizes.product(view.shape), view.storage.count)
            if not (view.storage.pointer is None and whole and view.is_dense(order)):
                view = self.loop(self.allocate(view.shape, order), "x0", view)
            view.storage.pointer = f"outputs[{index}]"  # its producer writes it there directly
            self._outputs.append(Layout(view.shape, order))
        in_arena = [
            storage for storage in self._storages if storage.pointer is None and storage.steps
        ]
        self.source = self.c.program(self._steps, in_arena)
        if folder := os.environ.get("ACC_DUMP"):
            Path(folder, f"cpu-{self.node.name}.c").write_text(self.source, encoding="utf-8")
        self._library = self._tools.library(self.source)

    def load(self, weights: Weights) -> Program:
        packed = [pack(weights).resolve_neg().contiguous() for pack, _ in self._packers.values()]
        return NativeProgram(
            self._library, packed, self.partition.symbols, self._inputs, self._outputs
        )


def _is_plain_cpu_tensor(node: fx.Node) -> str | None:
    metas = [n.meta["tensor_meta"] for n in (node, *node.all_input_nodes) if analysis.dtype_of(n)]
    return None if all(len(m.stride) == len(m.shape) for m in metas) else "a tensor is not strided"


backend = Backend(
    "cpu",
    CpuBuilder,
    sizes="symbolic",
    requires=[dtype_in(torch.float32), _is_plain_cpu_tensor],
    check_available=toolchain.toolchain,
)
