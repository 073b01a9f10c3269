"""Converters for elementwise ops, each a C expression in a generated loop."""

from __future__ import annotations

from typing import Any

from torch import fx

from acc import acc_ops as ops
from lowering import Weight, is_weight
from lowering.backends.cpu.builder import CpuBuilder, backend
from lowering.backends.cpu.emit import number
from lowering.backends.cpu.memory import View
from passes.shapes import shape_of

# Comparisons are written so that a NaN falls through to the result.
_EXPRESSIONS = {
    ops.add: "{input} + {other}",
    ops.sub: "{input} - {other}",
    ops.mul: "{input} * {other}",
    ops.div: "{input} / {other}",
    ops.neg: "-{input}",
    ops.relu: "{input} < 0 ? 0 : {input}",
    ops.hardtanh: "{input} < {min_val} ? {min_val} : {input} > {max_val} ? {max_val} : {input}",
}


@backend.converter(*_EXPRESSIONS)
def _pointwise(builder: CpuBuilder, **operands: Any) -> View:
    views: list[View] = []

    def in_c(operand: Any) -> str:
        if isinstance(operand, int | float):
            return number(operand)
        if not isinstance(operand, View | Weight):
            return f"(float){builder.c.size(operand)}"
        views.append(builder.view(operand))
        return f"x{len(views) - 1}"

    template = _EXPRESSIONS[builder.node.target]  # type: ignore[index]
    expression = template.format(**{name: in_c(operand) for name, operand in operands.items()})
    shape = builder.result.shape
    like = next((view for view in views if view.shape == shape), None)  # keep its layout
    return builder.loop(
        builder.allocate(shape, like and like.order(builder.sample)), expression, *views
    )


@backend.decomposition(ops.batch_norm)
def batch_norm_as_scale_and_shift(
    node: fx.Node,
    *,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    eps: Any,
) -> Any:
    if running_mean is None or is_weight("running_mean", "running_var", "weight", "bias")(node):
        return None

    def per_channel(vector: Any) -> Any:
        return ops.reshape(input=vector, shape=(-1, *[1] * (len(shape_of(input)) - 2)))

    scale = ops.rsqrt(input=ops.add(input=running_var, other=eps))
    if weight is not None:
        scale = ops.mul(input=scale, other=weight)
    shift = ops.sub(input=bias or 0, other=ops.mul(input=running_mean, other=scale))
    return ops.add(input=ops.mul(input=input, other=per_channel(scale)), other=per_channel(shift))
