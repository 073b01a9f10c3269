"""Quantized ops, as float ops between quantize/dequantize pairs, which runtimes fuse."""

from __future__ import annotations

from typing import Any

import torch

from acc import acc_ops as ops
from acc.ir import metadata
from lowering.backends.onnx import layers
from lowering.backends.onnx.onnx_builder import OnnxBuilder, Value, converter
from lowering.kit.checks import is_number


def _rounded(b: OnnxBuilder, x: str) -> str:
    """`x` on the grid of the result that is being converted."""
    meta = metadata.of_tensor(b.node)
    storage = torch.uint8 if str(meta.dtype) == "torch.quint8" else torch.int8
    grid = (
        b.literal(meta.qparams["scale"], torch.float32),
        b.literal(meta.qparams["zero_point"], storage),
    )
    axis = {"axis": meta.qparams["axis"]} if "axis" in meta.qparams else {}
    return b.op("DequantizeLinear", b.op("QuantizeLinear", x, *grid, **axis), *grid, **axis)


_FIXED_GRID = is_number("acc_out_ty")


@converter(
    ops.quantize_per_tensor,
    ops.quantize_per_channel,
    ops.rescale_quantize_per_tensor,
    ops.rescale_quantize_per_channel,
    requires=[_FIXED_GRID],
    quantized=True,
)
def _quantize(b: OnnxBuilder, *, input: Value, **_: Any) -> str:
    return _rounded(b, input)


@converter(ops.quantized_add, ops.quantized_mul, requires=[_FIXED_GRID], quantized=True)
def _arithmetic(b: OnnxBuilder, *, input: Value, other: Value, **_: Any) -> str:
    return _rounded(b, b.op("Add" if b.node.target is ops.quantized_add else "Mul", input, other))


@converter(ops.quantized_linear, requires=[_FIXED_GRID], quantized=True)
def _linear(b: OnnxBuilder, *, input: Value, weight: Value, bias: Any, **_: Any) -> str:
    return _rounded(b, layers.linear(b, input, weight, bias))


@converter(ops.quantized_conv2d, requires=[_FIXED_GRID, layers.GEOMETRY], quantized=True)
def _conv2d(b: OnnxBuilder, *, acc_out_ty: Any, **layer: Any) -> str:
    return _rounded(b, layers.convolution(b, **layer))


@converter(ops.quantized_batch_norm2d, requires=[_FIXED_GRID], quantized=True)
def _batch_norm(b: OnnxBuilder, *, acc_out_ty: Any, **layer: Any) -> str:
    return _rounded(b, layers.batch_norm(b, **layer))
