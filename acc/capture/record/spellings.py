"""Finding the mapper for a torch function, and fitting a call to it."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acc.capture.options import Target
from acc.errors import UsageError
from acc.ir.registry import OPS, SPELLINGS
from acc.ir.source import Source
from acc.torch_private import qualified_op_name

_NAMESPACES = {
    "torch": torch,
    "Tensor": Tensor,
    "F": F,
    "special": torch.special,
    "linalg": torch.linalg,
    "fft": torch.fft,
}
# Other names that torch accepts for an argument.
ALIASES = {
    "axis": "dim",
    "keepdims": "keepdim",
    "self": "input",
    "x": "input",
    "split_size_or_sections": "split_size",
    "split_sizes": "split_size",
}
_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__"
    for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()
)
# Python's operators reach a mode as these methods.
_OPERATOR_METHODS = {
    **{getattr(operator, name): name for name in "add sub mul matmul neg pow eq ne".split()},
    operator.truediv: "div",
    operator.floordiv: "__floordiv__",
    operator.getitem: "__getitem__",
}


@dataclass(frozen=True)
class Spelling:
    mapper: Callable[..., Any]
    in_place: bool = False

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
        """The call of the mapper, or None if these arguments are not ones that it knows."""
        signature = _positional_signature(self.mapper)
        kwargs = {
            name if name in signature.parameters else ALIASES.get(name, name): value
            for name, value in kwargs.items()
        }
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            return None
        if self.mapper in OPS:
            return functools.partial(self.mapper, **bound.arguments)
        return functools.partial(self.mapper, *args, **kwargs)


@functools.cache
def _positional_signature(mapper: Callable[..., Any]) -> inspect.Signature:
    if mapper not in OPS:
        return inspect.signature(mapper)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [
        inspect.Parameter(name, kind, default=default)
        for name, default in OPS[mapper].parameters.items()
    ]
    return inspect.Signature(parameters, __validate_parameters__=False)


def _expand(spelling: str) -> list[tuple[str, str]]:
    namespace, _, name = spelling.rpartition(".")
    namespaces = {"": ("torch", "Tensor", "F", "aten"), "torch": ("torch", "aten")}
    return [(space, name) for space in namespaces.get(namespace, (namespace,))]


@functools.cache
def _table() -> dict[Any, Spelling]:
    """By function, or by qualified name for what lives under `torch.ops`."""
    table: dict[Any, Spelling] = {}
    for suffix in ("_", ""):  # a name that is spelled out wins over a derived in-place one
        for spelling, mapper in SPELLINGS.items():
            for namespace, name in _expand(spelling):
                entry = Spelling(mapper, bool(suffix) or name in _IN_PLACE_OPERATORS)
                if namespace not in _NAMESPACES:
                    table[f"{namespace}.{name}{suffix}"] = entry
                elif function := getattr(_NAMESPACES[namespace], name + suffix, None):
                    table[function] = entry
    return table


def descriptor_of(function: Any) -> Any:
    """A mode sees `x.shape` as a call of the descriptor's `__get__`; return the descriptor."""
    is_accessor = getattr(function, "__name__", None) in ("__get__", "__set__")
    return function.__self__ if is_accessor else None


def name_of(function: Any) -> str:
    named = descriptor_of(function) or function
    return str(getattr(getattr(named, "fget", named), "__name__", type(named).__name__))


def lookup(function: Any) -> Spelling | None:
    if getattr(function, "__name__", None) == "__get__":
        return _table().get(function.__self__)
    return _table().get(qualified_op_name(function) or function)


def target_of(function: Any) -> Target:
    """How fx would record a call of `function`."""
    name = name_of(function)
    owner = getattr(function, "__qualname__", "").partition(".")[0]
    if owner in ("Tensor", "TensorBase") or getattr(Tensor, name, None) is function:
        return "call_method", name
    return "call_function", function


def checked(target: Any, subject: str) -> Target:
    """A target as users name it, in the form that `target_of` gives."""
    match target:
        case ("call_function", function) if callable(function) and function in _OPERATOR_METHODS:
            return "call_method", _OPERATOR_METHODS[function]
        case ("call_function", function) if callable(function):
            return "call_function", function
        case ("call_method", str()) | ("call_module", type()):
            return target[0], target[1]
    raise UsageError(
        f"{subject} {target!r}",
        Source.of_caller(),
        'pass ("call_function", torch.add), ("call_method", "add") or ("call_module", nn.ReLU)',
    )


def block_list(targets: Iterable[Any] | None) -> frozenset[Target]:
    return frozenset(checked(x, "acc_normalization_block_list has") for x in targets or ())
