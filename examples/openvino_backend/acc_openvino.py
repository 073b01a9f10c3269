"""A graph-building acc backend: it runs ResNets and BERT on OpenVINO, at dynamic sizes."""

import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as opset
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from acc import acc_ops, acc_utils
from acc.acc_normalizer import register_acc_op
from acc.errors import RunError
from lowering import (
    Backend,
    Builder,
    Partition,
    Weight,
    Weights,
    argument_in,
    cached_build,
    dtype_in,
    rank_in,
)
from passes import require, rewrite_pass, rule
from passes.shapes import shape_of

TYPES = {torch.float32: ov.Type.f32, torch.int64: ov.Type.i64, torch.bool: ov.Type.boolean}
ON_SIZES = {
    "add": opset.add,
    "mul": opset.multiply,
    "floordiv": opset.divide,  # which rounds integers down
    "min": opset.minimum,
    "max": opset.maximum,
}
CONFIG = {"INFERENCE_PRECISION_HINT": "f32"}  # its default is bfloat16 where the processor has it
CORE = ov.Core()


def ints(*values: int) -> ov.Node:
    return opset.constant(np.array(values, np.int64))


class OpenVinoBuilder(Builder):
    """A converter gets OpenVINO nodes. A weight is a parameter until `load` has its value."""

    def __init__(self, partition: Partition) -> None:
        super().__init__(partition)
        self.inputs: list[ov.Node] = []
        self.weights: dict[Weight, ov.Node] = {}
        self.checks: list[ov.Node] = []  # more outputs, which must be true

    def input(self, node: fx.Node) -> ov.Node:
        shape = [size if isinstance(size, int) else -1 for size in shape_of(node)]
        self.inputs.append(opset.parameter(shape, TYPES[acc_utils.get_tensor_meta(node).dtype]))
        return self.inputs[-1]

    def constant(self, weight: Weight) -> ov.Node:
        self.weights[weight] = opset.parameter(list(weight.shape), TYPES[weight.dtype])
        return self.weights[weight]

    def sizes(self, *sizes: Any) -> ov.Node:
        """A vector of sizes, each an int or an expression."""

        def input_size(index: int, dim: int) -> ov.Node:
            return opset.gather(opset.shape_of(self.inputs[index]), ints(dim), 0)

        def operation(name: str, a: ov.Node, b: ov.Node) -> ov.Node:
            return ON_SIZES[name](a, b)

        parts = [
            self.partition.translate(n, number=ints, input_size=input_size, operation=operation)
            for n in sizes
        ]
        return opset.concat(parts, 0) if parts else ints()

    def reshaped(self, tensor: ov.Node) -> ov.Node:
        """With the shape of the node being converted."""
        return opset.reshape(tensor, self.sizes(*self.result.shape), special_zero=False)

    def check_index(self, index: ov.Node, size: Any) -> None:
        """OpenVINO takes an index that is out of range, where eager raises."""
        fits = opset.greater_equal(index, ints(0)), opset.less(index, self.sizes(size))
        self.checks.append(opset.logical_and(*fits))

    def finish(self, outputs: list[ov.Node]) -> None:
        self.model = ov.Model(
            list(map(opset.result, outputs + self.checks)), [*self.inputs, *self.weights.values()]
        )

    def load(self, weights: Weights) -> Callable[..., Sequence[Tensor]]:
        values = [weights[weight] for weight in self.weights]
        machine = ov.get_version(), CORE.get_property("CPU", "FULL_DEVICE_NAME"), CONFIG
        engine = cached_build(
            (machine, described(self.model), values), lambda: self.compile(values)
        )
        compiled = CORE.import_model(engine, "CPU", CONFIG)

        def run(*inputs: Tensor) -> list[Tensor]:
            request = compiled.create_infer_request()  # its own, since threads may call at once
            results = request.infer([tensor.detach().contiguous().numpy() for tensor in inputs])
            tensors = [torch.from_numpy(results[index]) for index in range(len(compiled.outputs))]
            if not all(check.all() for check in tensors[len(self.partition.outputs) :]):
                raise RunError("an index is out of range", hint="check the call's values")
            return tensors[: len(self.partition.outputs)]

        return run

    def compile(self, values: list[Tensor]) -> bytes:
        model = self.model.clone()
        for parameter, value in zip(
            model.get_parameters()[len(self.inputs) :], values, strict=True
        ):
            parameter.output(0).replace(opset.constant(value.contiguous().numpy()).output(0))
            model.remove_parameter(parameter)
        CORE.compile_model(model, "CPU", CONFIG).export_model(stream := io.BytesIO())
        return stream.getvalue()


def described(model: ov.Model) -> list[Any]:
    """The whole graph as plain data, without the names that OpenVINO makes up."""
    ends = [*model.get_parameters(), *model.get_results()]
    places = {node.get_name(): place for place, node in enumerate(model.get_ordered_ops())}
    return [places[node.get_name()] for node in ends] + [
        (
            node.get_type_name(),
            node.data.tobytes()
            if node.get_type_name() == "Constant"
            else repr(node.get_attributes()),
            [(places[x.get_node().get_name()], x.get_index()) for x in node.input_values()],
            [f"{x.get_element_type()}{x.get_partial_shape()}" for x in node.outputs()],
        )
        for node in model.get_ordered_ops()
    ]


# A fused op: what it means, the rewrite that makes it, and, further down, its converter.


@register_acc_op(pure=True)
def add_layer_norm(
    *, input: Tensor, other: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    return F.layer_norm(input + other, weight.shape, weight, bias, eps)


@rule(
    lambda x, y, shape, weight, bias, eps: acc_ops.layer_norm(
        input=acc_ops.add(input=x, other=y),
        normalized_shape=shape,
        weight=weight,
        bias=bias,
        eps=eps,
    )
)
def fuse_add_and_norm(
    root: fx.Node, x: Any, y: Any, shape: Any, weight: Any, bias: Any, eps: float
) -> Any:
    require(all(isinstance(each, fx.Node) for each in (x, y)), "it adds a number")
    require(weight is not None and bias is not None, "the norm lacks a weight or a bias")
    return add_layer_norm(input=x, other=y, weight=weight, bias=bias, eps=eps)


backend = Backend(
    "openvino",
    OpenVinoBuilder,
    sizes="symbolic",
    requires=[dtype_in(*TYPES)],
    passes=[rewrite_pass("openvino_fusions", [fuse_add_and_norm])],
)
FLOATS = dtype_in(torch.float32)
IMAGES = [FLOATS, rank_in("input", 4)]


@backend.converter(acc_ops.layer_norm, requires=[FLOATS])
def layer_norm(
    builder: OpenVinoBuilder,
    *,
    input: ov.Node,
    normalized_shape: Any,
    weight: Any,
    bias: Any,
    eps: float,
) -> ov.Node:
    result = opset.mvn(input, ints(*range(-len(normalized_shape), 0)), True, eps, "inside_sqrt")
    result = result if weight is None else opset.multiply(result, weight)
    return result if bias is None else opset.add(result, bias)


@backend.converter(add_layer_norm, requires=[FLOATS])
def fused_norm(builder: OpenVinoBuilder, *, input: ov.Node, other: ov.Node, **norm: Any) -> ov.Node:
    shape = list(norm["weight"].shape)
    return layer_norm(builder, input=opset.add(input, other), normalized_shape=shape, **norm)


ARITHMETIC = {
    acc_ops.add: opset.add,
    acc_ops.mul: opset.multiply,
    acc_ops.tanh: opset.tanh,
    acc_ops.relu: opset.relu,
}


def takes_no_size(node: fx.Node) -> str | None:
    are_tensors = all("tensor_meta" in operand.meta for operand in node.all_input_nodes)
    return None if are_tensors else "an operand is a size"


@backend.converter(*ARITHMETIC, requires=[FLOATS, takes_no_size])
def arithmetic(builder: OpenVinoBuilder, **operands: Any) -> ov.Node:
    nodes = (
        x if isinstance(x, ov.Node) else opset.constant(np.float32(x)) for x in operands.values()
    )
    return ARITHMETIC[builder.node.target](*nodes)


@backend.converter(acc_ops.gelu, requires=[FLOATS])
def gelu(builder: OpenVinoBuilder, *, input: ov.Node, approximate: str) -> ov.Node:
    return opset.gelu(input, "tanh" if approximate == "tanh" else "erf")


@backend.converter(acc_ops.linear, requires=[FLOATS, rank_in("weight", 2)])
def linear(builder: OpenVinoBuilder, *, input: ov.Node, weight: ov.Node, bias: Any) -> ov.Node:
    product = opset.matmul(input, weight, False, True)
    return product if bias is None else opset.add(product, bias)


@backend.converter(acc_ops.conv2d, requires=[*IMAGES, argument_in("groups", 1)])
def conv2d(
    builder: OpenVinoBuilder,
    *,
    input: ov.Node,
    weight: ov.Node,
    bias: Any,
    padding: Any,
    **window: Any,
) -> ov.Node:
    result = opset.convolution(
        input, weight, window["stride"], padding, padding, window["dilation"]
    )
    return result if bias is None else opset.add(result, opset.unsqueeze(bias, ints(1, 2)))


@backend.converter(acc_ops.max_pool2d, requires=[*IMAGES, argument_in("ceil_mode", False)])
def max_pool2d(builder: OpenVinoBuilder, *, input: ov.Node, padding: Any, **window: Any) -> ov.Node:
    stride, dilation, kernel = (window[name] for name in ("stride", "dilation", "kernel_size"))
    pooled = opset.max_pool(input, stride, dilation, padding, padding, kernel)
    return opset.convert(pooled.output(0), ov.Type.f32)  # a node with one output


@backend.converter(acc_ops.adaptive_avg_pool2d, requires=IMAGES)
def adaptive_avg_pool2d(builder: OpenVinoBuilder, *, input: ov.Node, **_: Any) -> ov.Node:
    return opset.adaptive_avg_pool(input, builder.sizes(*builder.result.shape[2:]))


@backend.converter(
    acc_ops.scaled_dot_product_attention,
    requires=[argument_in(name, False) for name in ("is_causal", "enable_gqa", "plain_softmax")],
)
def attention(
    builder: OpenVinoBuilder,
    *,
    query: ov.Node,
    key: ov.Node,
    value: ov.Node,
    attn_mask: Any,
    scale: Any,
    **_: Any,
) -> ov.Node:
    depth = opset.convert(builder.sizes(shape_of(builder.node.kwargs["query"])[-1]), ov.Type.f32)
    factor = opset.power(depth, np.float32(-0.5)) if scale is None else np.float32(scale)
    scores = opset.multiply(opset.matmul(query, key, False, True), factor)
    if attn_mask is None:
        return opset.matmul(opset.softmax(scores, -1), value, False, False)
    hidden = np.float32(-math.inf)
    if attn_mask.get_element_type() == ov.Type.boolean:
        attn_mask = opset.select(attn_mask, np.float32(0), hidden)
    result = opset.matmul(opset.softmax(opset.add(scores, attn_mask), -1), value, False, False)
    sees_a_key = opset.reduce_logical_or(opset.greater(attn_mask, hidden), ints(-1), True)
    return opset.select(sees_a_key, result, np.float32(0))  # as torch gives


@backend.converter(acc_ops.reshape, acc_ops.flatten, acc_ops.squeeze, acc_ops.unsqueeze)
def reshape(builder: OpenVinoBuilder, *, input: ov.Node, **_: Any) -> ov.Node:
    return builder.reshaped(input)


@backend.converter(acc_ops.expand)
def expand(builder: OpenVinoBuilder, *, input: ov.Node, **_: Any) -> ov.Node:
    return opset.broadcast(input, builder.sizes(*builder.result.shape))


@backend.converter(acc_ops.permute)
def permute(builder: OpenVinoBuilder, *, input: ov.Node, permutation: Any) -> ov.Node:
    return opset.transpose(input, ints(*(dim % len(permutation) for dim in permutation)))


@backend.converter(acc_ops.to_dtype, requires=[argument_in("dtype", torch.bool, torch.float32)])
def to_dtype(builder: OpenVinoBuilder, *, input: ov.Node, dtype: torch.dtype, **_: Any) -> ov.Node:
    floats = opset.convert(input, ov.Type.f32)
    return opset.not_equal(floats, np.float32(0)) if dtype == torch.bool else floats


@backend.converter(acc_ops.slice_tensor)
def slice_tensor(
    builder: OpenVinoBuilder, *, input: ov.Node, dim: int, start: Any, stop: Any, **_: Any
) -> ov.Node:
    size = shape_of(builder.node.kwargs["input"])[dim]
    start, stop = (start + size, stop + size) if builder.assume("lt", start, 0) else (start, stop)
    return opset.slice(input, builder.sizes(start), builder.sizes(stop), ints(1), ints(dim))


def entries_of(idx: Any) -> tuple[Any, ...]:
    return idx if isinstance(idx, tuple) else (idx,)


def takes_ints_and_slices(node: fx.Node) -> str | None:
    is_plain = all(type(entry) in (int, slice) for entry in entries_of(node.kwargs["idx"]))
    return None if is_plain else "its index is not of ints and slices"


@backend.converter(acc_ops.getitem, requires=[takes_ints_and_slices])
def getitem(builder: OpenVinoBuilder, *, input: ov.Node, idx: Any) -> ov.Node:
    for dim, entry in enumerate(entries_of(idx)):
        part = entry if isinstance(entry, slice) else slice(entry, entry + 1 or None)
        if part != slice(None):
            bounds = part.start or 0, 2**31 - 1 if part.stop is None else part.stop, part.step or 1
            input = opset.slice(input, *map(builder.sizes, bounds), ints(dim))
    return builder.reshaped(input)


@backend.converter(acc_ops.embedding)
def embedding(builder: OpenVinoBuilder, *, input: ov.Node, weight: ov.Node) -> ov.Node:
    builder.check_index(input, weight.shape[0])
    return opset.gather(weight, input, 0)


def takes_whole_rows(node: fx.Node) -> str | None:
    ours, theirs = list(shape_of(node)), list(shape_of(node.kwargs["input"]))
    ours[node.kwargs["dim"]] = theirs[node.kwargs["dim"]]
    return None if ours == theirs else "its index is smaller than its input"


@backend.converter(acc_ops.gather, requires=[rank_in("input", 1, 2, 3, 4), takes_whole_rows])
def gather(builder: OpenVinoBuilder, *, input: ov.Node, dim: int, index: ov.Node) -> ov.Node:
    builder.check_index(index, shape_of(builder.node.kwargs["input"])[dim])
    return opset.gather_elements(input, index, dim)
