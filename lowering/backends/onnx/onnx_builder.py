"""The builder that the ONNX converters write a graph with."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor, fx

from acc.ir.registry import Function
from lowering import Backend, Builder, Partition, Weight, Weights
from lowering.backends.onnx import files, session
from lowering.kit.backend import Binding, Check, Program
from lowering.kit.fallback import WithFallback
from passes.core import analysis
from passes.core.builder import env_of
from passes.shapes import Shaped, sizes
from passes.shapes.env import Condition, ShapeEnv
from passes.shapes.inference import symbolic
from passes.shapes.sizes import Shape, Size

OPSET, IR_VERSION = 20, 9
TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
    torch.int64: TensorProto.INT64,
    torch.int32: TensorProto.INT32,
    torch.bool: TensorProto.BOOL,
}
COMPARISONS = {  # "ne" is then negated
    "eq": "Equal",
    "ne": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}


def carrier(dtype: Any) -> torch.dtype:
    """A quantized tensor is carried as its float values, just after a quantize/dequantize pair."""
    return torch.float32 if session.is_quantized(dtype) else dtype


class Value(str):
    """The name of an ONNX value that stands for a node, with that node's shape and dtype."""

    shape: Shape
    dtype: torch.dtype

    def __new__(cls, name: str, shaped: Shaped) -> Value:
        value = super().__new__(cls, name)
        value.shape, value.dtype = shaped.shape, carrier(shaped.dtype)
        return value

    @property
    def rank(self) -> int:
        return len(self.shape)

    def named(self, name: str) -> Value:
        """Another value of this shape and dtype."""
        return Value(name, Shaped(self.shape, self.dtype))


class OnnxBuilder(Builder):
    def __init__(self, partition: Partition) -> None:
        super().__init__(partition)
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[Value] = []
        self._weights: dict[str, Weight] = {}
        self._literals: dict[str, Tensor] = {}
        self._known: dict[Any, str] = {}  # literals and sizes, so that each is there once
        self._counter = itertools.count()
        self._checks: list[str] = []

    def input(self, node: fx.Node) -> Value:
        self._inputs.append(Value(f"/{node.name}:input", symbolic(node)))
        return self._inputs[-1]

    def constant(self, weight: Weight) -> Value:
        node = weight.node
        # A buffer and a folded node may have one name, such as `mean`.
        name = f"/{node.target}:weight" if node.op == "get_attr" else f"/{node.name}:folded"
        self._weights[name] = weight
        return Value(name, symbolic(node))

    def ops(self, count: int, kind: str, *inputs: str | None, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs. None stands for an optional input that is left out."""
        name = f"/{getattr(self, 'node', 'size')}/{kind}_{next(self._counter)}"
        outputs = [f"{name}:{index}" for index in range(count)]
        given = [str(value or "") for value in inputs]
        self._nodes.append(helper.make_node(kind, given, outputs, name, **attributes))
        return outputs

    def op(self, kind: str, *inputs: str | None, **attributes: Any) -> str:
        return self.ops(1, kind, *inputs, **attributes)[0]

    def literal(self, data: Any, dtype: torch.dtype = torch.int64) -> str:
        """A number, a nested list or a small tensor that does not depend on any weight."""
        if isinstance(data, Tensor):
            tensor = data.to(dtype)
        else:  # through the widest dtype, to wrap or overflow as torch's own cast does
            wide = (
                torch.float64 if dtype.is_floating_point or isinstance(data, float) else torch.int64
            )
            tensor = torch.tensor(data, dtype=wide, device="cpu").to(dtype)
        key = (dtype, tensor.shape, tensor.numpy().tobytes())
        if key not in self._known:
            self._known[key] = name = f"/literal_{len(self._literals)}"
            self._literals[name] = tensor
        return self._known[key]

    def _size(self, size: Size) -> str:
        """A size as a vector of one int64."""

        def leaf(value: Size) -> str:
            if isinstance(value, int):
                return self.literal([value])
            at = self.partition.symbols[value]
            whole = self.op("Shape", self._inputs[at.index], start=at.dim, end=at.dim + 1)
            if (at.scale, at.offset) == (1, 0):
                return whole
            return self.op("Div", self.op("Sub", whole, leaf(at.offset)), leaf(at.scale))

        def apply(name: str, a: str, b: str) -> str:
            if name == "floordiv":  # Div rounds toward zero
                return self.op("Div", self.op("Sub", a, self.op("Mod", a, b)), b)
            return self.op(name.capitalize(), a, b)

        if size not in self._known:
            self._known[size] = sizes.fold(size, leaf, apply)
        return self._known[size]

    def ints(self, values: Iterable[Size]) -> str:
        """A vector of sizes."""
        values = [sizes.simplest(value) for value in values]
        if sizes.is_static(*values):
            return self.literal(values)
        return self.op("Concat", *map(self._size, values), axis=0)

    def cast(self, operand: Any, dtype: Any) -> str:
        """A value, a number or a size, as a tensor of `dtype`."""
        dtype = carrier(dtype)
        if isinstance(operand, int | float):
            return self.literal(operand, dtype)
        if not isinstance(operand, str):
            operand = Value(self.op("Squeeze", self._size(operand)), Shaped((), torch.int64))
        if getattr(operand, "dtype", None) == dtype:
            return str(operand)
        return self.op("Cast", operand, to=TYPES[dtype])

    def reshape(self, value: str, shape: Iterable[Size]) -> str:
        return self.op("Reshape", value, self.ints(shape), allowzero=1)

    def expand(self, value: str, shape: Iterable[Size]) -> str:
        """onnxruntime drops an Expand that turns a 1 into a constant 0, so that is a slice."""
        shape = list(shape)
        result = self.op("Expand", value, self.ints(1 if size == 0 else size for size in shape))
        for dim in (dim for dim, size in enumerate(shape) if size == 0):
            result = self.narrow(result, dim, 0, 0)
        return result

    def transpose(self, value: str, order: Iterable[int]) -> str:
        order = list(order)
        return value if order == sorted(order) else self.op("Transpose", value, perm=order)

    def narrow(self, value: str, dim: int, start: Size, stop: Size, step: Size = 1) -> str:
        return self.op("Slice", value, *(self.ints([size]) for size in (start, stop, dim, step)))

    def arange(self, count: Size) -> str:
        return self.op("Range", *(self.cast(size, torch.int64) for size in (0, count, 1)))

    def reduce(self, kind: str, value: str, dims: Sequence[int], keepdim: bool = True) -> str:
        axes = self.literal(list(dims))
        return self.op(kind, value, axes, keepdims=int(keepdim), noop_with_empty_axes=1)

    def where(self, condition: str, yes: Any, no: Any, dtype: Any) -> str:
        """`yes` and `no` are numbers, or values that have `dtype` already."""
        yes, no = (x if type(x) is str else self.cast(x, dtype) for x in (yes, no))
        if dtype != torch.bool:
            return self.op("Where", condition, yes, no)
        # onnxruntime has no boolean Where.
        otherwise = self.op("And", self.op("Not", condition), no)
        return self.op("Or", self.op("And", condition, yes), otherwise)

    def at_least(self, size: Size, least: Size) -> None:
        """Build only for calls where this holds. An exported file fails on the others."""
        env = env_of(self.node.graph.owning_module)
        if not env.decide("ge", size, least):
            env.record(Condition("ge", size, least))

    def fail_if(self, mask: str) -> None:
        """Make a run fail if any of `mask` is true. PyTorch then takes that call."""
        found = self.op("ReduceMax", self.cast(mask, torch.int32), keepdims=0)
        self._checks.append(self.op("Gather", self.literal([[0]]), found))
        self._nodes[-1].name = self._nodes[-1].name.replace("/Gather_", f"/{session.CHECK}_")

    def require_finite(self, *values: str) -> None:
        """For an op whose runtimes differ from torch on NaN and infinity."""
        total = self.op("Sum", *(self.op("ReduceSum", value, keepdims=0) for value in values))
        self.fail_if(self.op("Or", self.op("IsNaN", total), self.op("IsInf", total)))

    def _after_the_checks(self, values: Iterable[str]) -> list[str]:
        """Distinct and fresh values. A runtime may skip a check that no output depends on."""
        if not self._checks:
            return [self.op("Identity", value) for value in values]
        zero = functools.reduce(functools.partial(self.op, "Add"), self._checks)
        self._checks = []
        return [
            self.op("Reshape", value, self.op("Add", self.op("Shape", value), zero), allowzero=1)
            for value in values
        ]

    def finish(self, outputs: list[Value]) -> None:
        self._outputs = self._after_the_checks(outputs)

    def _model(self, names: dict[str, str]) -> onnx.ModelProto:
        """The graph without its constants' values. `names` renames inputs and outputs."""

        def described(name: str, node: fx.Node) -> onnx.ValueInfoProto:
            shaped = symbolic(node)
            dims = [size if isinstance(size, int) else str(size) for size in shaped.shape]
            return helper.make_tensor_value_info(
                names.get(name, name), TYPES[carrier(shaped.dtype)], dims
            )

        inputs = list(map(described, self._inputs, self.partition.inputs))
        graph = helper.make_graph(
            self._nodes, "acc", inputs, list(map(described, self._outputs, self.partition.outputs))
        )
        for node in graph.node if names else ():
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="acc"
        )

    def _constants(self, weights: Weights) -> Iterable[tuple[str, Tensor]]:
        used = {name for node in self._nodes for name in node.input}
        yield from ((name, tensor) for name, tensor in self._literals.items() if name in used)
        for name, weight in self._weights.items():
            if name in used:
                tensor = weights[weight]
                yield name, tensor.dequantize() if tensor.is_quantized else tensor

    def load(self, weights: Weights) -> Program:
        feeds = dict(zip(map(str, self._inputs), self.partition.inputs, strict=True))
        parts = (self._model({}), self._constants(weights), feeds, self.partition.outputs)
        return WithFallback(lambda: session.Session(*parts), self.partition, weights)

    def _check_sizes(self, env: ShapeEnv) -> None:
        """A file has no guards around it, and a runtime does not hold a named size to anything."""

        def require(op: str, left: str, right: Size) -> None:
            compared = self.op(COMPARISONS[op], left, self._size(right))
            self.fail_if(compared if op == "ne" else self.op("Not", compared))

        self.partition.symbols |= {symbol: Binding(*at) for symbol, at in env.definitions.items()}
        for symbol, (low, high) in env.ranges.items():
            require("ge", self._size(symbol), low)
            if math.isfinite(high):
                require("le", self._size(symbol), int(high))
        for value in self._inputs:
            for dim, size in enumerate(value.shape):
                if not sizes.is_static(size):
                    require("eq", self.op("Shape", value, start=dim, end=dim + 1), size)
        for condition in env.conditions:
            if condition.symbols <= self.partition.symbols.keys():
                require(condition.op, self._size(condition.left), condition.right)

    def export(self, path: Path, weights: Weights, inputs: list[str], outputs: list[str]) -> None:
        env = env_of(self.partition.outputs[0].graph.owning_module)
        self._check_sizes(env)
        self._outputs = self._after_the_checks(self._outputs) if self._checks else self._outputs
        names = dict(
            zip([*map(str, self._inputs), *self._outputs], [*inputs, *outputs], strict=True)
        )
        model = self._model(names)
        limits = {f"range of {s}": f"{low} to {high}" for s, (low, high) in env.ranges.items()}
        helper.set_model_props(model, limits)
        files.write(model, self._constants(weights), path)


def _sizes_around(node: fx.Node) -> dict[Size, None]:
    shapes = (
        t.shape for n in (node, *node.all_input_nodes) for t in analysis.tensors_of(symbolic(n))
    )
    return dict.fromkeys(size for shape in shapes for size in shape if not isinstance(size, int))


def _has_usable_tensors(node: fx.Node) -> str | None:
    for each in (node, *node.all_input_nodes):
        for tensor in analysis.tensors_of(symbolic(each)):
            if carrier(tensor.dtype) not in TYPES:
                return f"it has a {tensor.dtype} tensor"
            if session.is_quantized(tensor.dtype) and node.target not in TAKE_QUANTIZED:
                return "it has a quantized tensor"
            if 0 in tensor.shape and node.target not in TAKE_EMPTY:
                return "it has an empty tensor, on which ONNX runtimes differ"
    return None


TAKE_QUANTIZED: set[Any] = set()  # ops that quantize their result, or only move values about
TAKE_EMPTY: set[Any] = set()
backend = Backend(
    "onnx",
    OnnxBuilder,
    sizes="symbolic",
    requires=[_has_usable_tensors],
    check_available=session.runtime,
)


def converter(
    *ops: Any, requires: Iterable[Check] = (), quantized: bool = False, empty: bool = False
) -> Callable[[Function], Function]:
    """Register a converter that returns plain names. They are given the result's shape here.

    Unless `empty` is set, it is built only for calls on which none of its tensors is empty.
    """
    TAKE_QUANTIZED.update(ops if quantized else ())
    TAKE_EMPTY.update(ops if empty else ())

    def register(convert: Function) -> Function:
        @functools.wraps(convert)
        def with_shapes(b: OnnxBuilder, **kwargs: Any) -> Any:
            for size in () if empty else _sizes_around(b.node):
                b.at_least(size, 1)
            made, result = convert(b, **kwargs), symbolic(b.node)
            return Value(made, result) if isinstance(made, str) else tuple(map(Value, made, result))

        backend.converter(*ops, requires=requires)(with_shapes)
        return convert

    return register


def is_float32(node: fx.Node) -> str | None:
    """onnxruntime has many kernels for float32 alone."""
    tensors = (t for n in (node, *node.all_input_nodes) for t in analysis.tensors_of(symbolic(n)))
    kinds = {tensor.dtype for tensor in tensors}
    computed = analysis.tensors_of(symbolic(node))[0].dtype
    return (
        None
        if torch.float64 not in kinds and carrier(computed) == torch.float32
        else "it is not float32"
    )
