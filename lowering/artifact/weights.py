"""What safetensors cannot say of a tensor: its device, strides, and complex or quantized dtype."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from acc.ir import metadata
from acc.torch_private.on_demand import OnDemand, real
from lowering.artifact import container, tensors

_QUANTIZED = ("torch.qint8", "torch.quint8")


def obstacle(tensor: Tensor) -> str | None:
    """Why a tensor cannot be saved, if it cannot."""
    if type(tensor) not in (Tensor, nn.Parameter) and not isinstance(tensor, OnDemand):
        return f"a {type(tensor).__name__}"
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        return "a meta, nested or sparse tensor"
    known = tensor.dtype in tensors.DTYPES.values() or str(tensor.dtype) in _QUANTIZED
    return None if known or tensor.is_complex() else f"a tensor of {tensor.dtype}"


def split(tensor: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """The elements to store, and the notes that restore the rest."""
    notes: dict[str, Any] = {} if tensor.is_cpu else {"device": str(tensor.device)}
    if tensor.is_quantized:
        qparams = metadata.describe(tensor).qparams
        notes["quantized"] = {name: qparams[name] for name in qparams if name != "qscheme"}
        tensor = tensor.int_repr()
    elif tensor.is_complex():
        notes["complex"] = True
        tensor = torch.view_as_real(tensor.detach().resolve_conj())
    if tensor.stride() != torch.empty(tensor.shape, device="meta").stride():
        notes["strides"] = list(tensor.stride())
    return tensor, notes


def join(elements: Tensor, notes: Mapping[str, Any]) -> Tensor:
    if isinstance(elements, OnDemand) and notes.keys() == {"strides"}:
        like = _with_strides(elements.on_meta(), notes["strides"])
        return OnDemand(like, lambda: join(real(elements), notes))
    tensor = real(elements).to(notes.get("device", "cpu"))
    if "strides" in notes:
        tensor = _with_strides(tensor, notes["strides"])
    if "quantized" in notes:
        return _quantized(tensor, **notes["quantized"])
    return torch.view_as_complex(tensor) if notes.get("complex") else tensor


def _with_strides(dense: Tensor, strides: list[int]) -> Tensor:
    span = sum(size * stride for size, stride in zip(dense.shape, strides, strict=True))
    if span * dense.element_size() > container.memory_limit():
        raise ValueError(f"a tensor's strides are {strides}")
    strided = dense.new_empty_strided(dense.shape, strides)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    strided[once] = dense[once]
    return strided


def _quantized(integers: Tensor, scale: Any, zero_point: Any, axis: int | None = None) -> Tensor:
    dtype = {torch.int8: torch.qint8, torch.uint8: torch.quint8}[integers.dtype]
    if axis is None:
        values = (integers.float() - zero_point) * scale
        return torch.quantize_per_tensor(values, scale, zero_point, dtype)
    scales, zeros = torch.tensor(scale, dtype=torch.float64), torch.tensor(zero_point)
    along = [-1 if dim == axis else 1 for dim in range(integers.dim())]
    values = ((integers.double() - zeros.view(along)) * scales.view(along)).float()
    return torch.quantize_per_channel(values, scales, zeros, axis, dtype)
