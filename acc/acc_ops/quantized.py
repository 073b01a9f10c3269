"""Quantized ops. `acc_out_ty` carries the result's dtype, scale and zero point.

Scales and zero points that a module holds are constants of the graph. Nothing here touches
torch's deprecated quantization until a quantized op runs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.passes.shape_prop import TensorMetadata
from torch.utils.weak import WeakIdKeyDictionary

from acc.acc_ops._arguments import Ints
from acc.acc_utils import build_raw_tensor_meta
from acc.ir.registry import acc_op, maps, maps_module, named, tracing
from acc.torch_private import version_of

_Op = Callable[..., Tensor]


def _number(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    with contextlib.nullcontext() if tracing().is_computed(value) else tracing().paused():
        return value.item()


def _out_type(scale: Any, zero_point: Any, dtype: torch.dtype | None = None) -> TensorMetadata:
    qparams = {"scale": _number(scale), "zero_point": _number(zero_point)}
    return build_raw_tensor_meta(dtype=dtype, qparams=qparams)


def _scale_and_zero(acc_out_ty: TensorMetadata) -> tuple[Any, Any]:
    return acc_out_ty.qparams["scale"], acc_out_ty.qparams["zero_point"]


@acc_op()
def quantize_per_tensor(*, input: Tensor, acc_out_ty: TensorMetadata) -> Tensor:
    return torch.quantize_per_tensor(input, *_scale_and_zero(acc_out_ty), acc_out_ty.dtype)


@maps("torch.quantize_per_tensor")
def _quantize_per_tensor(input: Any, scale: Any, zero_point: Any, dtype: torch.dtype) -> Any:
    if not isinstance(input, Tensor):
        return NotImplemented
    qparams = {"scale": scale, "zero_point": zero_point}
    out_type = build_raw_tensor_meta(dtype=dtype, qparams=qparams)
    return quantize_per_tensor(input=input, acc_out_ty=out_type)


@maps_module("torch.ao.nn.quantized.modules.Quantize")
def _quantize_module(module: Any, X: Tensor) -> Tensor:
    out_type = _out_type(module.scale, module.zero_point, module.dtype)
    return quantize_per_tensor(input=X, acc_out_ty=out_type)


@acc_op()
def quantize_per_channel(*, input: Tensor, acc_out_ty: TensorMetadata) -> Tensor:
    scales, zero_points = _scale_and_zero(acc_out_ty)
    if not isinstance(scales, Tensor):
        scales = torch.tensor(scales, dtype=torch.float64)
    axis = acc_out_ty.qparams["axis"]
    zero_points = torch.as_tensor(zero_points)
    return torch.quantize_per_channel(input, scales, zero_points, axis, acc_out_ty.dtype)


@maps("torch.quantize_per_channel")
def _quantize_per_channel(
    input: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: torch.dtype
) -> Tensor:
    qparams = {"scale": scales, "zero_point": zero_points, "axis": axis}
    out_type = build_raw_tensor_meta(dtype=dtype, qparams=qparams)
    return quantize_per_channel(input=input, acc_out_ty=out_type)


@acc_op("dequantize")
def dequantize(*, input: Tensor) -> Tensor:
    return torch.dequantize(input)


@acc_op()
def rescale_quantize_per_tensor(*, input: Tensor, acc_out_ty: TensorMetadata) -> Tensor:
    return quantize_per_tensor(input=input.dequantize(), acc_out_ty=acc_out_ty)


@acc_op()
def rescale_quantize_per_channel(*, input: Tensor, acc_out_ty: TensorMetadata) -> Tensor:
    return quantize_per_channel(input=input.dequantize(), acc_out_ty=acc_out_ty)


def _map_with_relu(name: str, mapper: Callable[..., Any], suffix: str = "") -> None:
    def alone(*args: Any, **kwargs: Any) -> Any:
        packed = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.ScriptObject))
        if any(tracing().is_computed(x) for x in packed):  # unpacking would freeze it
            return NotImplemented
        return mapper(*args, **kwargs)

    def then_relu(*args: Any, **kwargs: Any) -> Any:
        result = alone(*args, **kwargs)
        return result if result is NotImplemented else result.relu()

    maps(f"quantized.{name}{suffix}")(functools.wraps(mapper)(alone))
    maps(f"quantized.{name}_relu{suffix}")(functools.wraps(mapper)(then_relu))


def _arithmetic(name: str) -> _Op:
    def run(*, input: Tensor, other: Tensor, acc_out_ty: TensorMetadata) -> Tensor:
        return getattr(torch.ops.quantized, name)(input, other, *_scale_and_zero(acc_out_ty))

    op = acc_op()(named(f"quantized_{name}", run))

    def mapper(qa: Any, qb: Any, scale: Any = None, zero_point: Any = None) -> Any:
        if zero_point is None:  # the overloads for scalars and for `out`
            return NotImplemented
        return op(input=qa, other=qb, acc_out_ty=_out_type(scale, zero_point))

    _map_with_relu(name, mapper)
    return op


quantized_add = _arithmetic("add")
quantized_mul = _arithmetic("mul")


def _unpacked(unpack: Callable[[], Any]) -> dict[str, Any]:
    """The weight and bias inside a packed object, named after the module that holds it."""
    with tracing().paused():
        tensors = dict(zip(("weight", "bias"), unpack(), strict=True))
    for role, tensor in tensors.items():
        if tensor is not None:
            tracing().name_constant(tensor, role)
    return tensors


@acc_op()
def quantized_linear(
    *, input: Tensor, weight: Tensor, bias: Tensor | None, acc_out_ty: TensorMetadata
) -> Tensor:
    if input.shape[-1:] == weight.shape[1:] == (0,):  # torch's kernel would leave it unwritten
        sums = F.linear(input.dequantize(), weight.dequantize(), bias)
        return torch.quantize_per_tensor(sums, *_scale_and_zero(acc_out_ty), input.dtype)
    packed = torch.ops.quantized.linear_prepack(weight, bias)
    return torch.ops.quantized.linear(input, packed, *_scale_and_zero(acc_out_ty))


def _linear(input: Tensor, packed: Any, scale: float, zero_point: int) -> Tensor:
    tensors = _unpacked(lambda: torch.ops.quantized.linear_unpack(packed))
    return quantized_linear(input=input, **tensors, acc_out_ty=_out_type(scale, zero_point))


_packed_weights: Any = WeakIdKeyDictionary()  # packing one takes longer than a call does


@acc_op()
def quantized_dynamic_linear(
    *, input: Tensor, weight: Tensor, bias: Tensor | None, reduce_range: bool
) -> Tensor:
    """A layer of `quantize_dynamic`, which finds one scale for its whole input on each call."""
    tensors = [tensor for tensor in (weight, bias) if tensor is not None]
    stamp = [object() if x.is_inference() else (id(x), version_of(x)) for x in tensors]
    stamped, packed, _ = _packed_weights.get(weight, (None, None, None))
    if stamped != stamp:
        packed = torch.ops.quantized.linear_prepack(weight, bias)
        _packed_weights[weight] = stamp, packed, bias
    return torch.ops.quantized.linear_dynamic(input, packed, reduce_range)


def _dynamic_linear(input: Tensor, packed: Any, reduce_range: bool = False) -> Tensor:
    tensors = _unpacked(lambda: torch.ops.quantized.linear_unpack(packed))
    return quantized_dynamic_linear(input=input, **tensors, reduce_range=reduce_range)


def _half_linear(input: Tensor, packed: Any) -> Tensor:
    return F.linear(input, **_unpacked(lambda: torch.ops.quantized.linear_unpack_fp16(packed)))


@acc_op()
def quantized_conv2d(
    *,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
    acc_out_ty: TensorMetadata,
) -> Tensor:
    packed = torch.ops.quantized.conv2d_prepack(weight, bias, stride, padding, dilation, groups)
    return torch.ops.quantized.conv2d(input, packed, *_scale_and_zero(acc_out_ty))


def _conv2d(input: Tensor, packed: Any, scale: float, zero_point: int) -> Tensor:
    with tracing().paused():
        geometry: dict[str, Any] = {"groups": packed.groups()}
        geometry |= {n: tuple(getattr(packed, n)()) for n in ("stride", "padding", "dilation")}
    return quantized_conv2d(
        input=input,
        **_unpacked(lambda: torch.ops.quantized.conv2d_unpack(packed)),
        **geometry,
        acc_out_ty=_out_type(scale, zero_point),
    )


@acc_op()
def quantized_batch_norm2d(
    *,
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    acc_out_ty: TensorMetadata,
) -> Tensor:
    if not input.numel():  # torch keeps the input's scale, which a sample would pass on to any call
        return torch.quantize_per_tensor(
            input.dequantize(), *_scale_and_zero(acc_out_ty), input.dtype
        )
    return torch.ops.quantized.batch_norm2d(
        input, weight, bias, running_mean, running_var, eps, *_scale_and_zero(acc_out_ty)
    )


def _batch_norm2d(
    input: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, eps: float, *out: Any
) -> Tensor:
    return quantized_batch_norm2d(
        input=input,
        running_mean=mean,
        running_var=var,
        weight=weight,
        bias=bias,
        eps=eps,
        acc_out_ty=_out_type(*out),
    )


@acc_op()
def quantized_cat(*, tensors: Sequence[Tensor], dim: int, acc_out_ty: TensorMetadata) -> Tensor:
    return torch.ops.quantized.cat(list(tensors), dim, *_scale_and_zero(acc_out_ty))


def _cat(qx: list[Tensor], dim: int, scale: Any, zero_point: Any) -> Any:
    if scale is None or zero_point is None:
        return NotImplemented
    return quantized_cat(tensors=qx, dim=dim, acc_out_ty=_out_type(scale, zero_point))


@acc_op()
def quantized_hardswish(*, input: Tensor, acc_out_ty: TensorMetadata) -> Tensor:
    return torch.ops.quantized.hardswish(input, *_scale_and_zero(acc_out_ty))


@maps("quantized.hardswish")
def _hardswish(input: Tensor, output_scale: Any, output_zero_point: Any) -> Tensor:
    return quantized_hardswish(input=input, acc_out_ty=_out_type(output_scale, output_zero_point))


@maps("quantized.relu6")
def _relu6(qx: Tensor, inplace: bool = False) -> Any:
    return NotImplemented if inplace else F.hardtanh(qx, 0.0, 6.0)


_map_with_relu("cat", _cat)
_map_with_relu("linear", _linear)
_map_with_relu("linear", _dynamic_linear, "_dynamic")
_map_with_relu("linear", _half_linear, "_dynamic_fp16")
_map_with_relu("conv2d", _conv2d)
_map_with_relu("batch_norm2d", _batch_norm2d)


def _rowwise_embedding_bag(name: str) -> _Op:
    def run(
        *,
        weight: Tensor,
        indices: Tensor,
        offsets: Tensor | None = None,
        scale_grad_by_freq: bool = False,
        mode: int = 0,
        pruned_weights: bool = False,
        per_sample_weights: Tensor | None = None,
        compressed_indices_mapping: Tensor | None = None,
        include_last_offset: bool = False,
    ) -> Tensor:
        return getattr(torch.ops.quantized, name)(
            weight,
            indices,
            offsets,
            scale_grad_by_freq,
            mode,
            pruned_weights,
            per_sample_weights,
            compressed_indices_mapping,
            include_last_offset,
        )

    return acc_op(f"quantized.{name}")(named(name, run))


embedding_bag_byte_rowwise_offsets = _rowwise_embedding_bag("embedding_bag_byte_rowwise_offsets")
embedding_bag_4bit_rowwise_offsets = _rowwise_embedding_bag("embedding_bag_4bit_rowwise_offsets")
