"""What a trace knows about each node. `passes.core.derived` has what the passes work out.

A fact is read as `facts.source[node]`, `facts.source.get(node)` or `node in facts.aliases`. It is
kept in `node.meta` under its name, so fx copies it with the node. Only its `writer` sets it;
anything else may do no more than copy it, as a saved file does.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar, overload

from torch.fx.passes.shape_prop import TensorMetadata

from acc.ir.source import Source

_Value = TypeVar("_Value")
_Default = TypeVar("_Default")

Described = TensorMetadata | Sequence["Described"] | Mapping[Any, "Described"] | None


class Annotated(Protocol):
    """A node, or a graph's module."""

    meta: dict[str, Any]


@dataclass(frozen=True)
class Fact(Generic[_Value]):
    name: str
    writer: str  # the one module that sets it

    def __contains__(self, node: Annotated) -> bool:
        return self.name in node.meta

    def __getitem__(self, node: Annotated) -> _Value:
        return node.meta[self.name]

    def __setitem__(self, node: Annotated, value: _Value) -> None:
        node.meta[self.name] = value

    def discard(self, node: Annotated) -> None:
        node.meta.pop(self.name, None)

    @overload
    def get(self, node: Annotated) -> _Value | None: ...

    @overload
    def get(self, node: Annotated, default: _Default) -> _Value | _Default: ...

    def get(self, node: Annotated, default: Any = None) -> Any:
        return node.meta.get(self.name, default)


class Flag(Fact[bool]):
    """A fact that holds of a node or does not."""

    def add(self, node: Annotated) -> None:
        self[node] = True


_METADATA, _TAPE = "acc.ir.metadata", "acc.capture.record.tape"

# The user's line, and the path of the module that was running it.
source = Fact[Source]("source", _METADATA)
# The same line, as fx's tools expect it.
stack_trace = Fact[str]("stack_trace", _METADATA)
# The result's `TensorMetadata` on the sample, or a container of them, if it has tensors.
tensor_meta = Fact[Described]("tensor_meta", _METADATA)
# The same, with each tensor's rank in its place, for code that was written for fx2trt.
tensor_rank = Fact[Any]("tensor_rank", _METADATA)
# The result on the sample, if it has no tensors.
value = Fact[Any]("value", _METADATA)
# The result shared memory with an operand on the sample.
aliases = Flag("aliases", _METADATA)
# An opaque call changed a tensor on the sample.
writes = Flag("writes", _METADATA)
# An opaque call drew random numbers, or seeded a generator.
random = Flag("random", _METADATA)
# "assert" or "raise": the node is, or guards the condition of, one of the model's own checks.
check = Fact[str]("check", _METADATA)

# The name of the torch function that the node came from.
called = Fact[str]("called", _TAPE)
# The result follows from a tensor's elements, and not from sizes alone.
from_values = Flag("from_values", _TAPE)
# The call is no acc op, but only picks from a container.
pure = Flag("pure", _TAPE)
# The tensor is written out in the model's code, and is not one of its weights.
literal = Flag("literal", _TAPE)

# Which of a call's tensors the node is, in the order of `Convention.tensor_patterns`.
input_index = Fact[int]("input_index", "acc.capture.session")
