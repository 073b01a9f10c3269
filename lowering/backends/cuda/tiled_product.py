"""A linear layer and the loop that reads it, as one Triton kernel."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch

from acc.acc_ops.fused import Activation
from acc.ir.rounding import HALVES
from lowering.backends.cuda.kernels import KernelSource, Tile, Writer, block
from lowering.backends.cuda.merging import loads_of, where_loaded
from lowering.backends.cuda.program import Library
from lowering.loops import expr
from lowering.loops.arrays import Buffer, Strided
from lowering.loops.expr import Expr
from lowering.loops.layout import Sample
from lowering.loops.nest import Loop
from lowering.loops.ops.pointwise import FORMULAS
from lowering.loops.schedule import Launch, Step
from passes.shapes import ShapeEnv, sizes

_GROUP = 8  # tiles of rows that go through the columns together, and share weights in the cache
_LEAST = 16  # inputs and outputs, which one tensor-core instruction takes


@dataclass(frozen=True)
class Linear(Library):
    """Its function is `activation(input @ weight' + bias)`."""

    activation: Activation | None = None


def can_be_tiled(step: Step) -> bool:
    """float32 stays with cuBLAS, which follows torch's flags for TF32."""
    if not (isinstance(step, Launch) and isinstance(step.kernel, Linear)):
        return False
    weight = step.operands["weight"]
    is_half = weight.buffer.dtype in HALVES
    return is_half and sizes.is_static(*weight.shape) and min(weight.shape) >= _LEAST


def write_product(
    product: Launch, epilogue: Loop | None, env: ShapeEnv, typical: Sample
) -> KernelSource:
    """With an epilogue, the product itself is never stored."""
    (result,) = product.results
    row, column = index = expr.variables(result.shape, fresh=True)
    total = Strided.dense(Buffer(torch.float32, result.buffer.count), result.shape)[index]
    value = total
    if bias := product.operands.get("bias"):
        value += bias[(column,)].to(torch.float32)
    if activation := product.kernel.activation:
        value = FORMULAS[activation[0]](value, **activation[1])
    target, value = result[index], value.to(result.buffer.dtype)
    if epilogue is not None:
        (load,) = (each for each in loads_of(epilogue) if each.value is result.buffer)
        stores = expr.substituted([epilogue.target, epilogue.value], {load: value})
        target, value = where_loaded(stores, epilogue.variables, load, target.args[0], typical)
    store = Loop(index, target, value, product.nodes)
    return _ProductWriter(env).product(product, row, column, total, store)


class _ProductWriter(Writer):
    def product(
        self, product: Launch, row: Expr, column: Expr, total: Expr, store: Loop
    ) -> KernelSource:
        (count, width), depth = product.results[0].shape, product.operands["weight"].shape[1]
        top = Tile(shape=self._unit)
        top.lines += [
            f"per_group = {_GROUP} * (({width} + RBLOCK - 1) // RBLOCK)",
            f"first = tl.program_id(0) // per_group * {_GROUP}",
            f"tall = tl.minimum(({self._size(count)} + XBLOCK - 1) // XBLOCK - first, {_GROUP})",
            "place = tl.program_id(0) % per_group",
        ]
        rows = self._open_rows(top, [row] * (row.op == "var"), "(first + place % tall)")
        tile = Tile(rows, [column], shape="[XBLOCK, RBLOCK]", mask="r_inside")
        tile.lines += [
            "r = place // tall * RBLOCK + tl.arange(0, RBLOCK)[None, :]",
            f"r_inside = r < {width}",
            "total = tl.zeros([XBLOCK, RBLOCK], tl.float32)",
        ]
        left = self._load(product.operands["input"], "x", "k[None, :]", depth)
        right = self._load(product.operands["weight"], "r", "k[:, None]", depth)
        steps = ["k = k_start + tl.arange(0, KBLOCK)", f"total = fn.dot({left}, {right}, total)"]
        tile.lines.append(block(f"for k_start in range(0, {depth}, KBLOCK)", steps))
        self._bind(tile, "r")
        tile.names[total] = "total"
        self._store(store, tile)
        source = self._source([*top.lines, *rows.lines, *tile.lines], count, width)
        return dataclasses.replace(source, is_product=True)

    def _load(self, matrix: Strided, outer: str, inner: str, depth: int) -> str:
        offset, *strides = map(self._size, (matrix.offset, *matrix.strides))
        places = (self._widened_for(matrix.buffer.count, each) for each in (outer, inner))
        steps = " + ".join(f"{at} * {stride}" for at, stride in zip(places, strides, strict=True))
        mask = f"{outer}_inside & ({inner} < {depth})"
        return f"tl.load({self._pointer(matrix.buffer)} + {offset} + ({steps}), {mask}, 0)"
