"""Python values as JSON. What JSON lacks is an object with one key, such as `{"tuple": [1, 2]}`.

Reading never imports: a name is looked up in a fixed table, or among the caller's own classes.
"""

from __future__ import annotations

import collections
import enum
import math
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.shape_prop import TensorMetadata

from acc.acc_utils import build_raw_tensor_meta
from acc.capture.state.snapshot import MISSING
from acc.errors import ArchiveError
from acc.ir import structure
from acc.ir.source import Source
from acc.torch_private.on_demand import real as made
from lowering.artifact import container, weights
from lowering.artifact.records import KINDS, ClassName, name_of, record_class

_TORCH_KINDS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
_TORCH_CONSTANTS = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if type(value) in _TORCH_KINDS
}
_BUILT_IN_CLASSES = (
    *(tuple, list, dict, set, int, float, str, torch.Size, types.SimpleNamespace),
    *(collections.OrderedDict, collections.deque, collections.defaultdict),
    *(cls for cls in vars(torch.return_types).values() if hasattr(cls, "n_sequence_fields")),
)


class UnsavableError(Exception):
    """Describes a value that has no JSON form. Whoever catches it says where the value is."""


class MissingClassError(Exception):
    """The file needs a class for which no record can stand in."""


def cannot_save(what: str, at: Source | None, hint: str) -> ArchiveError:
    return ArchiveError(f"cannot save the model: {what}", at, hint)


@dataclass(frozen=True)
class SavedSource(Source):
    """A line on the machine that saved the model. A file of that name here is never opened."""

    @property
    def text(self) -> str:
        return ""


def typed(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise ValueError(f"{value!r:.40} is not a {kinds[0].__name__}")
    return value


def whole_numbers(values: Any) -> tuple[int, ...]:
    if not all(0 <= typed(value, int) < 2**63 for value in typed(values, list)):
        raise ValueError(f"{values!r:.40} has a number out of range")
    return tuple(values)


class Writer:
    """Encodes values, and collects the tensors, classes and source lines that they refer to."""

    def __init__(self, keys: Mapping[int, str]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._keys = dict(keys)  # by the tensor's id
        self._classes: dict[ClassName, int] = {}
        self._sources: dict[tuple[str, int, str, str], int] = {}

    def tables(self) -> dict[str, Any]:
        return {
            "classes": [name._asdict() for name in self._classes],
            "sources": list(self._sources),
        }

    def source(self, at: Source) -> int:
        entry = (at.file, at.line, at.function, at.module)
        return self._sources.setdefault(entry, len(self._sources))

    def cls(self, cls: type) -> int:
        return self._classes.setdefault(name_of(cls), len(self._classes))

    def tensor(self, tensor: Tensor) -> str:
        if problem := weights.obstacle(tensor):
            raise UnsavableError(problem)
        if id(tensor) not in self._keys:
            self._keys[id(tensor)] = f".constant.{len(self.tensors)}"  # no state dict's key
        self.tensors[self._keys[id(tensor)]] = tensor
        return self._keys[id(tensor)]

    def plain(self, value: Any) -> Any:
        """What may be written into a graph's code."""
        return self._encode(value, objects=False)

    def value(self, value: Any) -> Any:
        """A plain value, or one that has tensors and objects in it."""
        return self._encode(value, objects=True)

    def _encode(self, value: Any, objects: bool, depth: int = 0) -> Any:
        def each(items: Iterable[Any]) -> list[Any]:
            return [self._encode(item, objects, depth + 1) for item in items]

        cls = type(value)
        if depth > structure.MAX_DEPTH:
            raise UnsavableError("a container that holds itself")
        if value is None or cls in (bool, int, str) or (cls is float and math.isfinite(value)):
            return value
        if cls in (list, fx.immutable_collections.immutable_list):
            return each(value)
        if cls in (dict, fx.immutable_collections.immutable_dict):
            return {"dict": [each(item) for item in value.items()]}
        if cls in (tuple, torch.Size):
            return {"tuple" if cls is tuple else "size": each(value)}
        if cls is slice:
            return {"slice": each((value.start, value.stop, value.step))}
        if cls is complex:
            return {"complex": each((value.real, value.imag))}
        if cls in (float, torch.device):
            return {cls.__name__: str(value)}
        if cls in _TORCH_KINDS:
            return {"torch": str(value).removeprefix("torch.")}
        if cls is bytes:
            return {"bytes": value.hex()}
        if cls is fx.Node:
            return {"node": value.name}
        if cls is TensorMetadata and value.shape is None:  # a quantized op's `acc_out_ty`
            return {"quantization": each((value.dtype, value.qparams))}
        if cls is TensorMetadata:
            return {"type": self._type(value)}
        if value is ...:
            return {"ellipsis": None}
        if not objects and isinstance(value, tuple):  # to an op, a named tuple is a tuple
            return {"tuple": each(value)}
        if not objects:
            raise UnsavableError(f"a {cls.__name__}")

        if value is MISSING:
            return {"unset": None}
        if cls is structure.Field:
            return {"field": value.name}
        if cls is set:
            return {"set": each(sorted(value, key=repr))}
        if isinstance(value, Tensor):
            return {"tensor": self.tensor(value)}
        if isinstance(value, type):
            return {"class": self.cls(value)}
        if isinstance(value, enum.Enum):
            return {"enum": [self.cls(cls), *each([value.value])]}
        if (parts := structure.children(value)) is None:
            raise UnsavableError(f"a {cls.__name__}")
        return {"object": [self.cls(cls), [each(item) for item in parts.items()]]}

    def _type(self, meta: TensorMetadata) -> dict[str, Any]:
        dtype = str(meta.dtype).removeprefix("torch.")
        described = {"dtype": dtype, "shape": list(meta.shape), "strides": list(meta.stride)}
        return described | ({"quantized": self.plain(meta.qparams)} if meta.is_quantized else {})


class Reader:
    """Raises ValueError, or a lookup's own error, on what no `Writer` wrote."""

    def __init__(
        self, graph: Mapping[str, Any], tensors: dict[str, Tensor], classes: Iterable[type]
    ) -> None:
        self.tensors = tensors
        self.nodes: dict[str, fx.Node] = {}
        self._known = {str(name_of(cls)): cls for cls in _BUILT_IN_CLASSES}
        self._given = list(classes)
        self._classes = [_class_name(**entry) for entry in graph["classes"]]
        self._sources = [
            SavedSource(typed(file, str), typed(line, int), typed(function, str), typed(layer, str))
            for file, line, function, layer in graph["sources"]
        ]
        self._memory = container.memory_limit()

    def source(self, index: Any) -> Source:
        return self._sources[typed(index, int)]

    def cls(self, index: Any, *, real: bool = False) -> type:
        """With `real`, a record will not do."""
        name = self._classes[typed(index, int)]
        if str(name) in self._known:
            return self._known[str(name)]
        # A class is known by its name alone if it has moved, as from `__main__` to a package.
        named = [cls for cls in self._given if cls.__name__ == name.name.rpartition(".")[2]]
        if found := [cls for cls in named if name_of(cls)[:2] == name[:2]] or named:
            return found[0]
        if real:
            raise MissingClassError(name)
        return record_class(name)

    def plain(self, data: Any) -> Any:
        return self._decode(data, objects=False, real=False)

    def value(self, data: Any, *, real: bool = False) -> Any:
        return self._decode(data, objects=True, real=real)

    def _decode(self, data: Any, objects: bool, real: bool) -> Any:
        def each(items: Any) -> list[Any]:
            return [self._decode(item, objects, real) for item in typed(items, list)]

        if isinstance(data, list):
            return each(data)
        if not isinstance(data, dict):
            return data
        ((tag, content),) = data.items()
        match tag:
            case "node" if not objects:
                return self.nodes[content]
            case "tuple":
                return tuple(each(content))
            case "type":
                return self._type(**content)
            case "quantization":
                dtype, qparams = each(content)
                return build_raw_tensor_meta(dtype=dtype, qparams=typed(qparams, dict))
            case "dict":
                return dict(each(content))
            case "size":
                return torch.Size(whole_numbers(content))
            case "slice":
                return slice(*each(content))
            case "complex":
                return complex(*each(content))
            case "float":
                return float(content)
            case "device":
                return torch.device(typed(content, str))
            case "torch":
                return _TORCH_CONSTANTS[content]
            case "bytes":
                return bytes.fromhex(content)
            case "ellipsis":
                return ...
            case "unset" if objects:
                return MISSING
            case "field" if objects:
                return structure.Field(typed(content, str))
            case "set" if objects:
                return set(each(content))
            case "tensor" if objects:
                self.tensors[content] = made(self.tensors[content])
                return self.tensors[content]
            case "class" if objects:
                return self.cls(content, real=real)
            case "enum" if objects and issubclass(
                cls := self.cls(content[0], real=True), enum.Enum
            ):
                return cls(*each(content[1:]))
            case "object" if objects:
                return structure.rebuild(self.cls(content[0], real=real), dict(each(content[1])))
        raise ValueError(f"{tag!r:.40} is no kind of value")

    def _type(self, dtype: str, shape: Any, strides: Any, quantized: Any = None) -> TensorMetadata:
        size, steps = torch.Size(whole_numbers(shape)), whole_numbers(strides)
        element = typed(_TORCH_CONSTANTS[dtype], torch.dtype)
        if math.prod(n for n, step in zip(size, steps, strict=False) if step) > self._memory:
            raise MemoryError(f"a tensor has the shape {list(size)}")
        qparams = typed(self.plain(quantized), dict) if quantized else {}
        layout = _memory_format(size, steps)
        return TensorMetadata(size, element, False, steps, layout, bool(quantized), qparams)


def _memory_format(shape: torch.Size, strides: tuple[int, ...]) -> torch.memory_format | None:
    if len(strides) != len(shape):  # it is sparse
        return None
    like = torch.empty_strided(shape, strides, device="meta")
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return next((each for each in formats if like.is_contiguous(memory_format=each)), None)


def _class_name(module: Any, name: Any, kind: Any, fields: Any) -> ClassName:
    if kind not in KINDS:
        raise ValueError(f"{kind!r:.40} is no kind of class")
    names = tuple(typed(field, str) for field in fields)
    return ClassName(typed(module, str), typed(name, str), kind, names)
