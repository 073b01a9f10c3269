"""Linear layers and embeddings in fewer bits: which format each gets, and their converters."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from acc import acc_ops as ops
from acc.ir import codes
from lowering import is_weight
from lowering.backends.cpu.converters import experts, layers, narrow_convolutions, strips
from lowering.backends.cpu.converters.cpu_builder import CpuBuilder, backend
from lowering.loops import views
from lowering.loops.arrays import Array
from lowering.loops.ops import labelled
from lowering.loops.ops.indexing import positions
from lowering.loops.ops.pointwise import activated
from passes.core import analysis
from passes.core.rewrite import require
from passes.optimize.narrowing import Choice
from passes.shapes import sizes
from passes.shapes.inference import shape_of
from passes.shapes.sizes import Shape

_LEAST_CHANNELS = 16  # with fewer, narrowing the input takes longer than it saves
_LEAST_VOCABULARY = 10_000  # a table of positions is shorter


def _scores_tokens(layer: fx.Node) -> bool:
    """Whether its weight is like a table of tokens. No later layer evens out its errors."""
    shape = shape_of(analysis.argument(layer, "weight"))
    tables = (n for n in layer.graph.nodes if n.target in (ops.embedding, ops.narrow_embedding))
    is_like = (shape_of(analysis.argument(table, "weight")) == shape for table in tables)
    return bool(shape[0] >= _LEAST_VOCABULARY and any(is_like))


def _sides(layer: fx.Node) -> Shape:
    """Its outputs, its inputs, and a convolution's kernel."""
    shape = shape_of(analysis.argument(layer, "weight"))
    return shape[:0:-1] if layer.target in (ops.grouped_mm, ops.narrow_grouped_mm) else shape


def _format_for(layer: fx.Node, precision: str) -> Choice:
    """The batch size has no say, or a row's result would depend on what it was sent with."""
    outputs, inputs, *kernel = _sides(layer)
    if kernel:
        return narrow_convolutions.format_for(layer, precision)
    require(min(inputs, outputs) >= _LEAST_CHANNELS, "it has few inputs or outputs")
    if precision == "int4" and (layer.target is ops.embedding or _scores_tokens(layer)):
        precision = "int8"
    refusal = _fits_the_kernels(layer, precision)
    require(refusal is None, str(refusal))
    return precision


def _fits_the_kernels(layer: fx.Node, format: Any = None) -> str | None:
    format = format or layer.kwargs["format"]
    if analysis.dtype_of(layer) != torch.float32:
        return "it is not float32"
    if strips.LAYOUTS[format].is_scaled and _sides(layer)[1] > codes.MOST_INPUTS:
        return "its sums could overflow"
    return None


backend.precisions, backend.format_for = ("bf16", "int8", "int4"), _format_for


@backend.converter(ops.narrow_linear, requires=[is_weight("weight"), _fits_the_kernels])
@labelled
def _linear(
    b: CpuBuilder,
    *,
    input: Array,
    weight: Array,
    bias: Array | None,
    format: str,
    residual: Array | None,
    activation: Any,
) -> Array:
    (outputs, inputs), rows = weight.shape, sizes.product(input.shape[:-1])
    (low, high), rest = layers.split_activation(activation)
    job = {
        "input": views.as_matrix(input),
        "residual": residual and views.as_matrix(residual),
        "weights": strips.packed(b, weight, format),
        "bias": bias,
        **{"rows": rows, "inputs": inputs, "outputs": outputs, "low": low, "high": high},
    }
    (matrix,) = b.launch(format, job, takes_epilogue=True, output=(rows, outputs))
    return activated(views.reshaped(matrix, b.result.shape), rest)


@backend.converter(ops.narrow_grouped_mm, requires=[is_weight("weight"), _fits_the_kernels])
@labelled
def _grouped(b: CpuBuilder, *, input: Array, weight: Array, offs: Array, format: str) -> Array:
    packed = strips.packed_by_group(b, weight, format)
    return experts.launch(b, f"{format}_grouped", input, weight, offs, weights=packed, panel=None)


@backend.converter(ops.narrow_embedding, requires=[is_weight("weight"), _fits_the_kernels])
@labelled
def _embedding(b: CpuBuilder, *, input: Array, weight: Array, format: str) -> Array:
    (rows, features), count = weight.shape, sizes.product(input.shape)
    job = {
        "table": strips.packed(b, weight, format),
        "indices": views.reshaped(positions(b, input, rows), (count,)),
        **{"count": count, "features": features},
    }
    (matrix,) = b.launch(f"{format}_lookup", job, output=(count, features))
    return views.reshaped(matrix, b.result.shape)
