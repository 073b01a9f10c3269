"""Converters for the layers of a quantized model."""

from __future__ import annotations

from typing import Any

from acc import acc_ops as ops
from lowering import rank_in
from lowering.backends.cpu.converters.cpu_builder import CpuBuilder, backend
from lowering.backends.cpu.converters.layers import IS_A_CONVOLUTION
from lowering.backends.cpu.converters.narrow_convolutions import whole_sums
from lowering.loops import views
from lowering.loops.arrays import Array
from lowering.loops.ops import labelled

backend.converter(ops.whole_conv2d, requires=IS_A_CONVOLUTION)(labelled(whole_sums))


def _as_filters(weight: Any) -> Any:
    return weight[..., None]


@backend.converter(ops.whole_linear, requires=[*IS_A_CONVOLUTION, rank_in("weight", 2)])
@labelled
def _linear(b: CpuBuilder, *, input: Array, weight: Array, zero: int) -> Array:
    """As a convolution along the rows."""
    filters = b.derived((*weight.shape, 1), weight.dtype, _as_filters, weight)
    line = views.permuted(views.as_matrix(input), (1, 0))
    sums = whole_sums(b, line, filters, zero, stride=(1,), padding=(0,), dilation=(1,))
    return views.reshaped(views.permuted(sums, (1, 0)), b.result.shape)
