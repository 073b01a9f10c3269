"""A mode in which every tensor is a meta tensor."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from acc.capture.record import spellings
from acc.errors import TraceError
from acc.ir import structure
from acc.ir.source import Source
from acc.ir.subclasses import is_special
from acc.shape_impls import shape_impl
from acc.torch_private import device_constructors, storage_of

MAX_SHADOW_BYTES = 64 * 1024
_MOVES = frozenset({"to", "cpu", "cuda"})
_READS = frozenset("item tolist numpy __array__ __bool__ __int__ __float__ __index__".split())


class MetaTensorMode(TorchFunctionMode):
    """Like `torch.device("meta")`, except that constructors may compute with tensors.

    RegNet works out its widths with `arange` and `tolist`, and many models their drop rates with
    `linspace` and `item`. So a tensor of up to 64 KiB keeps a real shadow while the mode is on, and
    Python can read its values. Real operands take part as meta tensors, and are never changed.
    """

    def __init__(self) -> None:
        super().__init__()
        # The bytes of each small meta storage, so that views and writes need no bookkeeping.
        self._shadows: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = spellings.name_of(func), dict(kwargs or {})
        if spellings.descriptor_of(func) is not None:
            return func(*args, **kwargs)
        args, kwargs = _map((args, kwargs), self.adopt)
        if name in _MOVES and isinstance(args[0], Tensor):
            func, args, kwargs = _without_device(args, kwargs)
        makes = func in device_constructors() or kwargs.get("device") is not None
        operands = structure.tensors_in((args, kwargs))
        if not operands and not makes:
            return func(*args, **kwargs)

        def run_on(device: str) -> Any:
            placed = kwargs | {"device": device} if makes else kwargs
            if device == "meta":
                return shape_impl(func)(*args, **placed)
            real_args, real_kwargs = _map((args, placed), self._shadow)
            return func(*real_args, **real_kwargs)

        known = all(self._shadow(operand) is not None for operand in operands)
        if name in _READS and not known:
            raise TraceError(
                f"{name} reads a meta tensor that has no values: it is, or came from, one of "
                f"over {MAX_SHADOW_BYTES // 1024} KiB",
                Source.of_caller(),
                "compute it outside MetaTensorMode",
            )
        try:
            result = run_on("cpu" if name in _READS else "meta")
        except (NotImplementedError, RuntimeError):  # its shape depends on values
            if not known:
                raise
            return _map(run_on("cpu"), self.adopt)
        made = [result] if isinstance(result, Tensor) else structure.tensors_in(result)
        self._follow(name, operands, made, known, run_on)
        return result

    def _follow(
        self, name: str, operands: list[Tensor], made: list[Tensor], known: bool, run_on: Any
    ) -> None:
        """Do to the shadows what a call did to their tensors."""
        writes = name == "__setitem__" or any(a is b for a in made for b in operands)
        if known and (made or writes) and all(map(_is_small, made)):
            for tensor, real in zip(made, structure.tensors_in(run_on("cpu")), strict=False):
                if self._shadow(tensor) is None:
                    self._remember(tensor, real)
        elif writes and (storage := storage_of(operands[0])) is not None:
            self._shadows.pop(storage, None)

    def adopt(self, tensor: Tensor) -> Tensor:
        """A meta tensor like `tensor`."""
        if tensor.is_meta:
            return tensor
        if is_special(tensor):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        meta = tensor.detach().to("meta")
        if _is_small(meta):
            self._remember(meta, tensor)
        return meta

    def _remember(self, tensor: Tensor, real: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._shadows[storage] = torch.zeros(storage.nbytes(), dtype=torch.uint8, device="cpu")
        self._shadow(tensor).copy_(real.detach())

    def _shadow(self, tensor: Tensor) -> Any:
        if (storage := storage_of(tensor)) is None or (
            memory := self._shadows.get(storage)
        ) is None:
            return None
        geometry = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
            memory.untyped_storage(), *geometry
        )


def _is_small(tensor: Tensor) -> bool:
    storage = storage_of(tensor)
    return storage is not None and storage.nbytes() <= MAX_SHADOW_BYTES


def _map(value: Any, function: Any) -> Any:
    if not structure.tensors_in(value):
        return value
    return structure.map_leaves(value, lambda x: function(x) if isinstance(x, Tensor) else x)


def _without_device(args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    """A move between devices as the change of dtype that comes with it, if any."""
    tensor, *targets = args
    dtypes = [getattr(t, "dtype", t) for t in (*targets, kwargs.get("dtype"))]
    dtype = next((d for d in dtypes if isinstance(d, torch.dtype)), tensor.dtype)
    return Tensor.to, (tensor, dtype), {"copy": bool(kwargs.get("copy"))}
