"""Python numbers in the graph: sizes, arithmetic on them, values read from tensors, guards."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from acc.errors import GuardError
from acc.ir.registry import Trait, acc_op, maps

_OPERATORS = (
    "add sub mul truediv floordiv mod pow neg abs lshift rshift and_ or_ xor invert "
    "eq ne lt le gt ge"
)
SCALAR_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{f.__name__: f for f in (math.ceil, math.floor, math.trunc, round, len, min, max, float)},
    "isin": lambda value, options: value in options,
}


@acc_op("Tensor.shape")
def size(*, input: Tensor) -> torch.Size:
    return input.shape


@maps("Tensor.size", "aten.size", "aten.sym_size")
def _size(input: Tensor, dim: int | None = None) -> Any:
    return input.shape if dim is None else input.shape[dim]


@maps("numel", "Tensor.nelement", "aten.sym_numel")
def _numel(input: Tensor) -> int:
    return input.shape.numel()


@maps("Tensor.__len__")
def _len(input: Tensor) -> Any:
    return input.shape[0] if input.dim() else NotImplemented


@acc_op()
def scalar(*, op: str, operands: Sequence[Any]) -> Any:
    """Python's own arithmetic, on numbers that the graph computes."""
    return SCALAR_FUNCTIONS[op](*operands)


@maps("torch.sym_max")
def _sym_max(a: float, b: float) -> Any:
    return scalar(op="max", operands=(a, b))


@maps("torch.sym_min")
def _sym_min(a: float, b: float) -> Any:
    return scalar(op="min", operands=(a, b))


@maps("torch.sym_float")
def _sym_float(a: float) -> Any:
    return scalar(op="float", operands=(a,))


@acc_op()
def attribute(*, input: Any, name: str) -> Any:
    """A field of an argument that is a dataclass or another object."""
    return getattr(input, name)


@acc_op("Tensor.item", "aten._local_scalar_dense", traits=Trait.READS_VALUES)
def item(*, input: Tensor) -> Any:
    return input.item()


@acc_op("Tensor.tolist", traits=Trait.READS_VALUES)
def tolist(*, input: Tensor) -> Any:
    return input.tolist()


@acc_op("Tensor.__bool__", "is_nonzero", traits=Trait.READS_VALUES)
def truth(*, input: Tensor) -> bool:
    return bool(input)


@maps("Tensor.__int__")
def _int(input: Tensor) -> int:
    return int(input.item())


@maps("Tensor.__float__")
def _float(input: Tensor) -> float:
    return float(input.item())


@maps("Tensor.__index__")
def _index(input: Tensor) -> int:
    if input.is_floating_point() or input.numel() != 1:
        raise TypeError("only integer tensors of a single element can be converted to an index")
    return int(input.item())


@maps("Tensor.__contains__")
def _contains(input: Tensor, element: Any) -> bool:
    return truth(input=(input == element).any())


@acc_op("equal", traits=Trait.READS_VALUES)
def equal(*, input: Tensor, other: Tensor) -> bool:
    return torch.equal(input, other)


@acc_op("allclose", traits=Trait.READS_VALUES)
def allclose(
    *, input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    return torch.allclose(input, other, rtol, atol, equal_nan)


@acc_op(traits=Trait.READS_STRIDES)
def strides(*, input: Tensor) -> tuple[int, ...]:
    return input.stride()


@maps("Tensor.stride")
def _stride(input: Tensor, dim: int | None = None) -> Any:
    return strides(input=input) if dim is None else strides(input=input)[dim]


@acc_op("Tensor.is_contiguous", traits=Trait.READS_STRIDES)
def is_contiguous(
    *, input: Tensor, memory_format: torch.memory_format = torch.contiguous_format
) -> bool:
    return input.is_contiguous(memory_format=memory_format)


@acc_op(traits=Trait.RAISES)
def guard(*, value: Any, expected: Any, what: str, at: str) -> None:
    """Fail unless `value` is what Python saw while it was traced."""
    if value != expected and not (value != value and expected != expected):
        raise GuardError(
            f"the model's Python code depends on {what}, which was {expected!r} when traced "
            f"and is {value!r} now",
            at,
            "trace again with inputs like these, or make the choice with tensor ops (torch.where)",
        )


@acc_op(traits=Trait.RAISES)
def guard_size(*, size: int, low: int, high: float, what: str, at: str) -> None:
    """Fail unless an input's size is as the user declared it."""
    if not low <= size <= high:
        span = f"at least {low}" if math.isinf(high) else f"from {low} to {high}"
        raise GuardError(
            f"{what} is {size}, and must be {low if low == high else span}",
            at,
            "pass inputs that fit dynamic_shapes, or lower again with other Dims",
        )


@maps("torch._assert")
def _assert(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)
