"""The guards on a call's arguments: their structure, ranks, dtypes and Python values."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acc.ir import inert, structure, subclasses
from acc.torch_private import is_buffer_object, overrides_torch_function


class MismatchError(Exception):
    """How a value differs from its pattern. Containers add their keys on the way out."""

    def __init__(self, aspect: str, traced: Any, now: Any) -> None:
        self.aspect, self.traced, self.now = aspect, traced, now
        self.path: structure.Path = ()


class Found:
    """The tensors and containers of a call, in the order of the patterns."""

    __slots__ = ("containers", "tensors")

    def __init__(self, tensors: list[Tensor] | None = None) -> None:
        self.tensors = [] if tensors is None else tensors
        self.containers: list[Any] = []


@dataclass
class TensorPattern:
    dtype: torch.dtype
    device: torch.device | None
    sample_shape: tuple[int, ...]
    layout: torch.layout
    cls: type  # Tensor, unless a subclass gives torch's functions a meaning of its own
    shape: tuple[int | None, ...] | None = None  # the sizes that are fixed, if any are
    strides: tuple[int, ...] | None = None
    dense_order: tuple[int, ...] | None = None  # for dynamic sizes: the dims, outermost first
    attributes: dict[str, ValuePattern] | None = None  # Python's, if the sample had any

    @property
    def rank(self) -> int:
        return len(self.sample_shape)

    def match(self, value: Any, found: Found) -> None:
        if type(value) is not self.cls and _tensor_class(value) is not self.cls:
            raise MismatchError("type", self.cls.__name__, type(value).__name__)
        if value.dtype is not self.dtype:
            raise MismatchError("dtype", self.dtype, value.dtype)
        if self.device is not None and value.device != self.device:
            raise MismatchError("device", self.device, value.device)
        if value.layout is not self.layout:
            raise MismatchError("layout", self.layout, value.layout)
        if (shape := value.shape) != self.shape:
            self._match_shape(shape)
        if self.strides is not None and value.stride() != self.strides:
            raise MismatchError("strides", self.strides, value.stride())
        if self.dense_order is not None and not value.permute(self.dense_order).is_contiguous():
            raise MismatchError("strides", f"dense in the order {self.dense_order}", value.stride())
        if self.attributes is not None:
            ContainerPattern(dict, dict(self.attributes), False).match(
                attributes_of(value), Found()
            )
        found.tensors.append(value)

    def _match_shape(self, shape: torch.Size) -> None:
        if len(shape) != len(self.sample_shape):
            raise MismatchError("rank", self.rank, f"{len(shape)}, with shape {list(shape)}")
        for fixed, size in zip(self.shape or (), shape, strict=False):
            if fixed is not None and fixed != size:
                traced = ", ".join("any" if n is None else str(n) for n in self.shape or ())
                raise MismatchError("shape", f"[{traced}]", list(shape))


@dataclass
class ValuePattern:
    value: Any

    def match(self, value: Any, found: Found) -> None:
        if value is not self.value and not _same_value(value, self.value):
            raise MismatchError("value", _brief(self.value), _brief(value))


@dataclass
class ContainerPattern:
    cls: type
    parts: dict[Any, Pattern]
    ordered: bool = True

    def match(self, value: Any, found: Found) -> None:
        parts = structure.children(value)
        if parts is None or inert.class_of(value) is not self.cls:
            raise MismatchError("type", self.cls.__name__, type(value).__name__)
        if parts.keys() != self.parts.keys() or (self.ordered and list(parts) != list(self.parts)):
            if isinstance(value, tuple | list):
                raise MismatchError("length", len(self.parts), len(parts))
            traced, now = ([getattr(key, "name", key) for key in p] for p in (self.parts, parts))
            raise MismatchError("keys", traced, now)
        found.containers.append(value)
        for key, pattern in self.parts.items():
            try:
                pattern.match(parts[key], found)
            except MismatchError as mismatch:
                mismatch.path = (key, *mismatch.path)
                raise


Pattern = TensorPattern | ValuePattern | ContainerPattern


def pattern_of(value: Any, path: structure.Path) -> Pattern:
    structure.check_depth(path)
    if isinstance(value, Tensor):
        device = None if value.is_meta else value.device
        shape = tuple(value.shape)
        cls = type(value) if subclasses.is_special(value) else Tensor
        pattern = TensorPattern(value.dtype, device, shape, value.layout, cls)
        pattern.attributes = {k: ValuePattern(v) for k, v in attributes_of(value).items()} or None
        return pattern
    if (parts := structure.children(value)) is None:
        return ValuePattern(copy.copy(value) if isinstance(value, np.ndarray | set) else value)
    patterns = {key: pattern_of(part, (*path, key)) for key, part in parts.items()}
    return ContainerPattern(inert.class_of(value), patterns, ordered=inert.is_a(value, dict))


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """What the user has set on a tensor. Names with an underscore are torch's own marks."""
    marks = ["persistent"] if is_buffer_object(tensor) else []
    marks += subclasses.inner_tensors(tensor)  # the graph reads those afresh
    return {k: v for k, v in vars(tensor).items() if not k.startswith("_") and k not in marks}


def copy_pattern(pattern: Any) -> Any:
    """A copy to tighten. Values are shared, since some are guarded by identity."""
    if isinstance(pattern, ContainerPattern):
        return replace(pattern, parts={k: copy_pattern(p) for k, p in pattern.parts.items()})
    return copy.copy(pattern)


def tensor_patterns(pattern: Pattern) -> list[TensorPattern]:
    if isinstance(pattern, ContainerPattern):
        return [found for part in pattern.parts.values() for found in tensor_patterns(part)]
    return [pattern] if isinstance(pattern, TensorPattern) else []


def _tensor_class(value: Any) -> type:
    cls = type(value)
    return Tensor if issubclass(cls, Tensor) and not overrides_torch_function(cls) else cls


def _same_value(a: Any, b: Any) -> bool:
    if a.__class__ is not b.__class__:
        return False
    if isinstance(b, Tensor):
        return a.dtype == b.dtype and torch.equal(a, b)
    if isinstance(b, np.ndarray):
        return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()
    if isinstance(b, float):
        return repr(float(a)) == repr(float(b))  # NaN is itself, and -0.0 is not 0.0
    return bool(a == b)


def _brief(value: Any) -> str:
    text = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
