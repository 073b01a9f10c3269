"""Running eager code in float64, to learn how much of a difference is rounding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from acc.ir.encodings import widened_product
from acc.torch_private import storage_of, version_of

_NARROW = (torch.float32, torch.float16, torch.bfloat16, torch.complex64)
# Attributes and addresses must be the operand's own, and a size is not worth a copy.
_NOT_ARITHMETIC = {"__get__", "__set__", "data_ptr", "untyped_storage", "numpy", "size", "dim"}
_LARGE = 1 << 24  # weights. A language model's last layer may have a quarter of them all


def _is_quantized(func: Callable[..., Any]) -> bool:
    return str(func).startswith("quantized.") or "quantize_per" in getattr(func, "__name__", "")


def _is_a_large_matrix(weight: Tensor) -> bool:
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided
    return is_plain and weight.dtype in _NARROW and weight.dim() == 2 and weight.numel() > _LARGE


def _in_float32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.float64 else value


class InFloat64(TorchFunctionMode):
    """Each op is given wide copies of its operands, so no model is converted or copied whole.

    With `shake`, each weight is also off by about that share, as if the sums had been rounded in
    another order. That shows which choices, such as the order of near ties, hang on rounding.
    """

    def __init__(self, shake: float = 0.0) -> None:
        super().__init__()
        self._shake = shake

    def _wide(self, tensor: Tensor) -> Tensor:
        with torch.inference_mode(False):  # so that it counts writes
            wide = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64))
            if not (self._shake and isinstance(tensor, nn.Parameter)):
                return wide
            generator = torch.Generator(wide.device).manual_seed(0)
            return wide * torch.empty_like(wide).normal_(1, self._shake, generator=generator)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        product = widened_product(self._wide(input), weight.detach())
        return product if bias is None else product.add_(self._wide(bias))

    def _embedding(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._wide(F.embedding(*args, **kwargs))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _NOT_ARITHMETIC:
            return func(*args, **kwargs)
        if _is_quantized(func):  # it takes only float32
            args, kwargs = map_aggregate((args, kwargs), _in_float32)
            return func(*args, **kwargs)
        lean = {F.linear: self._linear, F.embedding: self._embedding}.get(func)
        if lean and not self._shake and len(args) > 1 and _is_a_large_matrix(args[1]):
            return lean(*args, **kwargs)  # with no wide copy of the whole weight
        copies: dict[int, tuple[Tensor, Tensor]] = {}

        def widened(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.dtype in _NARROW):
                return value
            if id(value) not in copies:
                copies[id(value)] = value, self._wide(value)
            return copies[id(value)][1]

        wide_args, wide_kwargs = map_aggregate((args, kwargs), widened)
        if not copies:
            return func(*args, **kwargs)
        versions = {id(wide): version_of(wide) for _, wide in copies.values()}
        result = func(*wide_args, **wide_kwargs)
        written = [pair for pair in copies.values() if version_of(pair[1]) != versions[id(pair[1])]]
        if written:
            for old, wide in written:
                if old.shape != wide.shape:  # as by `unsqueeze_`, or `out=`
                    return func(*args, **kwargs)
                old.copy_(wide)
            return next((old for old, wide in written if wide is result), result)
        first = result[0] if isinstance(result, tuple | list) and result else result
        memory = storage_of(first) if isinstance(first, Tensor) else None
        if memory is not None and any(memory is storage_of(wide) for _, wide in copies.values()):
            return func(*args, **kwargs)  # a view must be of the operand, which may be written
        return result
