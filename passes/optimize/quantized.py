"""Computing a quantized model on floats that are whole numbers.

A quantized tensor stands for `(code - zero point) * scale`, and is carried as the first factor, its
steps. Layers sum products of steps exactly. Scales are applied in float32, in the order in which
torch's fbgemm engine applies them, so that nearly every rounding falls the same way.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from acc import agreement
from acc.acc_utils import build_raw_tensor_meta
from acc.ir import facts, metadata
from acc.ir.registry import Trait
from passes.core import analysis, derived
from passes.core.analysis import dtype_of
from passes.core.builder import add, building, div, env_of, mul, named_ops, ops
from passes.core.manager import Pass
from passes.core.rewrite import DeclineError, require
from passes.shapes.inference import shape_of

WHOLE_OPS = (ops.whole_linear, ops.whole_conv2d)
_CODES = {"torch.quint8": (0, 255), "torch.qint8": (-128, 127)}
_LEAST_DYNAMIC_SCALE = 6.1e-5  # fbgemm's


@dataclass(frozen=True)
class Grid:
    """The values that a tensor may have. Both broadcast against it."""

    scale: fx.Node
    zero: int | fx.Node
    codes: tuple[int, int]  # the least and the largest
    is_uniform: bool = True
    qparams: Any = None  # as torch was given them

    @classmethod
    def of(cls, tensor: fx.Node, qparams: dict[str, Any] | None = None) -> Grid:
        meta = metadata.of_tensor(tensor)
        qparams = qparams or meta.qparams
        require(meta.qparams, "a pass made it, so its scale is not known")
        require(str(meta.dtype) in _CODES, f"it is {meta.dtype}")
        require("float" not in str(meta.qparams["qscheme"]), "its zero points are floats")
        after = len(meta.shape) - 1 - qparams["axis"] % len(meta.shape) if "axis" in qparams else 0
        shape = (-1, *[1] * after) if "axis" in qparams else ()

        def floats(value: Any) -> fx.Node:
            is_number = isinstance(value, fx.Node) and not metadata.is_tensor(value)
            require(not is_number, "its scale is a number computed at run time")
            if not isinstance(value, fx.Node):
                value = ops.tensor(data=value, dtype=torch.float32, device="cpu")
            return ops.reshape(input=ops.to_dtype(input=value, dtype=torch.float32), shape=shape)

        zero = qparams["zero_point"]
        zero = zero if isinstance(zero, int) else floats(zero)
        return cls(floats(qparams["scale"]), zero, _CODES[str(meta.dtype)], not shape, qparams)

    def nearest(self, steps: fx.Node) -> Steps:
        below = -self.zero if isinstance(self.zero, int) else ops.neg(input=self.zero)
        low, high = (below + n if isinstance(below, int) else add(below, n) for n in self.codes)
        return Steps(ops.clamp(input=ops.round(input=steps), min=low, max=high), self)

    def quantized(self, values: fx.Node) -> Steps:
        return self.nearest(mul(values, ops.reciprocal(input=self.scale)))


@dataclass(frozen=True)
class Steps:
    counts: fx.Node
    grid: Grid

    @property
    def values(self) -> fx.Node:
        return mul(self.counts, self.grid.scale)


def _of_weight(tensor: fx.Node) -> Steps:
    """It was copied out of a packed object when it was traced, so its scales cannot change."""
    require(analysis.is_constant(tensor), "its weight is computed at run time")
    grid = Grid.of(tensor)
    return Steps(ops.round(input=div(ops.dequantize(input=tensor), grid.scale)), grid)


def _by_channel(vector: fx.Node, later_dims: int) -> Any:
    return ops.reshape(input=vector, shape=(-1, *[1] * later_dims))


def _sums(input: Steps, weight: fx.Node, **window: Any) -> tuple[fx.Node, fx.Node]:
    """Of a linear layer, or with a window of a convolution; and the value of one, by channel."""
    steps, qparams = _of_weight(weight), metadata.of_tensor(weight).qparams
    require(qparams.get("axis", 0) == 0, "its weight's scales are not by output")
    operands, zero = {"input": input.counts, "weight": steps.counts}, input.grid.zero
    is_bytes = steps.grid.codes[0] < 0 and not torch.tensor(qparams["zero_point"]).any()
    if is_bytes and isinstance(zero, int) and window.get("groups", 1) == 1:
        window.pop("groups", None)
        whole = ops.whole_conv2d if window else ops.whole_linear
        sums = whole(**operands, zero=zero - input.grid.codes[0], **window)
    else:  # which is exact too, up to 2^24
        sums = (ops.conv2d if window else ops.linear)(**operands, bias=None, **window)
    return sums, _by_channel(mul(steps.grid.scale, input.grid.scale), 2 * bool(window))


def _layer(out: Grid, input: Steps, weight: fx.Node, bias: Any, **window: Any) -> Steps:
    sums, unit = _sums(input, weight, **window)
    if bias is not None:
        bias, is_uniform = _by_channel(bias, 2 * bool(window)), shape_of(unit)[0] == 1
        in_units = mul(bias, ops.reciprocal(input=unit)) if is_uniform else div(bias, unit)
        sums = add(sums, in_units)
    return out.nearest(mul(sums, div(unit, out.scale)))


def _dynamic_linear(input: fx.Node, weight: fx.Node, bias: Any, reduce_range: bool) -> fx.Node:
    """One grid spans the whole input, and 0."""
    env = env_of(input.graph.owning_module)
    require(all(env.decide("gt", size, 0) for size in shape_of(input)), "its input may be empty")
    low = ops.clamp(input=ops.min_full_reduce(input=input), max=0)
    span = ops.sub(input=ops.clamp(input=ops.max_full_reduce(input=input), min=0), other=low)
    levels = 127 if reduce_range else 255
    scale = ops.clamp(input=div(span, levels), min=_LEAST_DYNAMIC_SCALE)
    zero = ops.round(input=div(mul(low, -levels), ops.clamp(input=span, min=1e-37)))
    codes = ops.round(input=add(mul(input, ops.reciprocal(input=scale)), zero))
    counts = ops.sub(input=ops.clamp(input=codes, min=0, max=255), other=zero)
    # With half the range in use, the counts fit bytes whatever the zero point is.
    grid = Grid(scale, levels if reduce_range else zero, (0, 255))
    sums, unit = _sums(Steps(counts, grid), weight)
    return mul(sums, unit) if bias is None else add(mul(sums, unit), bias)


def _sum(out: Grid, input: Steps, other: Steps) -> Steps:
    return out.quantized(add(_as_one_fma(input), _as_one_fma(other)))


def _as_one_fma(steps: Steps) -> fx.Node:
    """`code * scale - float(zero * scale)`, rounded once. Each part of the scale has so few bits
    that only the last sum rounds."""
    scale, zero = steps.grid.scale, steps.grid.zero
    if zero == 0:
        return steps.values
    high = ops.to_dtype(input=ops.to_dtype(input=scale, dtype=torch.bfloat16), dtype=torch.float32)
    low = ops.sub(input=scale, other=high)
    lost = add(ops.sub(input=mul(high, zero), other=mul(scale, zero)), mul(low, zero))
    return add(mul(steps.counts, high), add(mul(steps.counts, low), lost))


def _product(out: Grid, input: Steps, other: Steps) -> Steps:
    unit = mul(mul(input.grid.scale, other.grid.scale), ops.reciprocal(input=out.scale))
    return out.nearest(mul(mul(input.counts, other.counts), unit))


def _batch_norm(out: Grid, input: Steps, weight: Any, bias: Any, eps: float, **stats: Any) -> Steps:
    factor = mul(ops.rsqrt(input=add(stats["running_var"], eps)), weight)
    shift = div(ops.sub(input=bias, other=mul(stats["running_mean"], factor)), out.scale)
    factor = mul(factor, div(input.grid.scale, out.scale))
    return out.nearest(add(mul(input.counts, _by_channel(factor, 2)), _by_channel(shift, 2)))


def _joined(out: Grid, tensors: Sequence[Steps], dim: int) -> Steps:
    parts = [each if each.grid is out else out.quantized(_as_one_fma(each)) for each in tensors]
    return Steps(ops.cat(tensors=[part.counts for part in parts], dim=dim), out)


def _hardswish(out: Grid, input: Steps) -> Steps:
    values = _as_one_fma(input)
    return out.quantized(div(mul(values, ops.clamp(input=add(values, 3), min=0, max=6)), 6))


def _quantize(out: Grid, input: fx.Node) -> Steps:
    """A NaN must become some code. Eager's depends on where it stands."""
    return out.quantized(ops.nan_to_num(input=input, nan=float("inf")))


# Each takes the result's grid, and the op's arguments.
_TO_A_GRID: dict[Any, Callable[..., Steps]] = {
    **dict.fromkeys(named_ops("quantize_per_tensor quantize_per_channel"), _quantize),
    **dict.fromkeys(
        named_ops("rescale_quantize_per_tensor rescale_quantize_per_channel"),
        lambda out, input: out.quantized(input.values),
    ),
    **dict.fromkeys(named_ops("quantized_linear quantized_conv2d"), _layer),
    ops.quantized_cat: _joined,
    ops.quantized_hardswish: _hardswish,
    ops.quantized_add: _sum,
    ops.quantized_mul: _product,
    ops.quantized_batch_norm2d: _batch_norm,
}
QUANTIZED_OPS = (*_TO_A_GRID, ops.dequantize, ops.quantized_dynamic_linear)
# These keep their input's grid, as views do.
_PICKING = named_ops("clone contiguous flip getitem laid_out max_pool1d max_pool2d relu size tile")
_AVERAGING = named_ops("adaptive_avg_pool2d avg_pool2d mean")
_SQUASHING = named_ops("hardsigmoid sigmoid tanh")  # onto a grid that follows from the dtype


class _Unpacker:
    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self.steps: dict[fx.Node, Steps] = {}

    def visit(self, node: fx.Node) -> None:
        with building(self._module, before=node) as builder:
            try:
                result = self._result(node)
            except DeclineError:
                return builder.undo()
        if isinstance(result, Steps):
            self.steps[node] = result
        else:
            self._replace(node, result)

    def finish(self) -> None:
        """What PyTorch or the caller still reads is quantized again, which is exact."""
        for node, steps in reversed(self.steps.items()):
            if not node.users:
                node.graph.erase_node(node)
            elif metadata.is_tensor(node) and steps.grid.is_uniform:
                out_type = build_raw_tensor_meta(dtype=dtype_of(node), qparams=steps.grid.qparams)
                with building(self._module, before=node):
                    again = ops.quantize_per_tensor(input=steps.values, acc_out_ty=out_type)
                if all(user.op == "output" for user in node.users):
                    analysis.reserve_for_caller(again)
                self._replace(node, again)

    @staticmethod
    def _replace(node: fx.Node, new: fx.Node) -> None:
        if metadata.is_tensor(node):
            metadata.set_described(new, facts.tensor_meta[node])  # for eager's strides
        node.replace_all_uses_with(new)
        node.graph.erase_node(node)

    def _operand(self, tensor: Any, *, is_uniform: bool = True) -> Any:
        if tensor not in self.steps and not _is_quantized(tensor):
            return tensor
        if tensor not in self.steps:  # a buffer may be given another scale, and no op reads that
            is_folded = analysis.is_constant(tensor) and tensor.op == "call_function"
            require(is_folded, f"{tensor.name} is quantized outside the graph")
        steps: Any = self.steps.get(tensor) or self._result(tensor)
        require(steps.grid.is_uniform or not is_uniform, "it has a scale for each channel")
        return steps

    def _result(self, node: fx.Node) -> Steps | fx.Node:
        op: Any = node.target
        kwargs: dict[str, Any] = dict(node.kwargs)
        if op is ops.quantized_dynamic_linear:
            return _dynamic_linear(**kwargs)
        if op is ops.dequantize:
            return self._operand(kwargs["input"], is_uniform=False).values
        if op is ops.cat:
            first, *others = map(self._operand, kwargs["tensors"])
            return _joined(first.grid, [first, *others], kwargs["dim"])
        if op in _TO_A_GRID:
            out = Grid.of(node, kwargs.pop("acc_out_ty").qparams)
            for name in filter(kwargs.__contains__, ("input", "other", "tensors")):
                kwargs[name] = fx.map_arg(kwargs[name], self._operand)
            return _TO_A_GRID[op](out, **kwargs)
        input = kwargs.pop("input", None)
        require(input in self.steps or _is_quantized(input), "its input is not quantized")
        return self._on_its_own_grid(node, self._operand(input), kwargs)

    def _on_its_own_grid(self, node: fx.Node, input: Steps, options: dict[str, Any]) -> Any:
        op: Any = node.target
        is_view = metadata.traits(node) & (Trait.VIEW | Trait.MAYBE_VIEW) and op is not ops.to_dtype
        if op in _PICKING or is_view or (op is ops.interpolate and "nearest" in options["mode"]):
            counts = op(input=input.counts, **options)
            return counts if op is ops.size else dataclasses.replace(input, counts=counts)
        if op in _AVERAGING and options.get("dtype") is None:
            return input.grid.nearest(op(input=input.counts, **options))
        if op in _SQUASHING:
            return Grid.of(node).quantized(op(input=input.values))
        require(op is ops.hardtanh and len(node.all_input_nodes) == 1, "it has no form on steps")
        low, high = (
            input.grid.quantized(ops.tensor(data=options[end], dtype=torch.float32, device="cpu"))
            for end in ("min_val", "max_val")
        )
        return Steps(ops.clamp(input=input.counts, min=low.counts, max=high.counts), input.grid)


def _is_quantized(node: fx.Node) -> bool:
    return metadata.is_quantized(dtype_of(node))


def unpack_quantized(leave: Collection[Any]) -> Pass:
    """Calls of the ops in `leave` stay as they are."""

    def run(module: fx.GraphModule) -> bool:
        unpacker, before = _Unpacker(module), list(module.graph.nodes)
        for node in before:
            touches = any(n in unpacker.steps or _is_quantized(n) for n in node.all_input_nodes)
            is_free = node.op == "call_function" and node.target not in leave
            is_free = is_free and not (analysis.is_ordered(node) or analysis.is_constant(node))
            if is_free and (touches or _is_quantized(node)) and node not in derived.for_caller:
                unpacker.visit(node)
        step = agreement.quantization_step(module.graph)
        unpacker.finish()
        if is_changed := before != list(module.graph.nodes):
            derived.coarsest_step[module] = step
        return is_changed

    return Pass("unpack_quantized", run, needs=("functionalize",), after=("fuse_epilogues",))
