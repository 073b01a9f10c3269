"""Applying the acc shape rules to any fx node.

A torch call goes through its mapper, and a `torch.nn` module through its own `forward`, on
tensors that are only a shape. Each acc op that this reaches answers by its rule. So the checker
knows every op and layer that the tracer does, and has no table of its own.
"""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from acc import acc_ops
from acc.acc_ops.scalars import SCALAR_FUNCTIONS
from acc.capture.record import spellings
from acc.ir.registry import OPS, Op, activated
from acc.torch_private import without_torchs_own
from passes.shapes.env import MisfitError, Shaped, ShapeEnv, UnknownError
from passes.shapes.rules import RULES, apply_rule
from passes.shapes.sizes import product

_SCALAR_NAMES = {function: name for name, function in SCALAR_FUNCTIONS.items()}


class _Size(tuple[Any, ...]):
    def numel(self) -> Any:
        return product(self)


class AbstractTensor:
    """A plain fx graph has no dtypes. The few mappers that ask are told float32."""

    dtype = torch.float32
    device = torch.device("cpu")
    is_quantized = is_nested = False

    def __init__(self, shaped: Shaped) -> None:
        self.shaped, self.shape, self.ndim = shaped, _Size(shaped.shape), shaped.rank

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Tensor

    def dim(self) -> int:
        return self.ndim

    def is_floating_point(self) -> bool:
        return True

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call(func, *args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        member = getattr(Tensor, name)
        return (
            functools.partial(call, member, self)
            if callable(member)
            else call(member.__get__, self)
        )


def _operator(name: str) -> Callable[..., Any]:
    return lambda *operands: call(getattr(Tensor, name), *operands)


for _name in "add sub mul truediv floordiv mod pow matmul and or xor".split():
    setattr(AbstractTensor, f"__{_name}__", _operator(f"__{_name}__"))
    setattr(AbstractTensor, f"__r{_name}__", _operator(f"__r{_name}__"))
for _name in "eq ne lt le gt ge neg abs invert getitem".split():
    setattr(AbstractTensor, f"__{_name}__", _operator(f"__{_name}__"))


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A torch function on abstract tensors. In place or not, the shape is the same."""
    spelling = spellings.lookup(function)
    options = {
        name: v for name, v in without_torchs_own(kwargs).items() if name not in ("inplace", "out")
    }
    mapped = spelling and spelling.bind(args, options)
    if not mapped or (result := mapped()) is NotImplemented:
        raise UnknownError
    return result


def _abstract(value: Any) -> Any:
    return fx.node.map_aggregate(value, lambda x: AbstractTensor(x) if isinstance(x, Shaped) else x)


def _shaped(value: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if type(leaf) is AbstractTensor:
            return leaf.shaped
        return Shaped(tuple(leaf.shape), leaf.dtype) if isinstance(leaf, Tensor) else leaf

    return fx.node.map_aggregate(value, convert)


class _Rules:
    def __init__(self, env: ShapeEnv) -> None:
        self._env = env

    def record(self, op: Op, kwargs: dict[str, Any]) -> Any:
        if op.function not in RULES:
            raise UnknownError
        result = apply_rule(self._env, op.function, dict(_shaped(kwargs)))
        return _Size(result) if op.function is acc_ops.size else _abstract(result)


def evaluate(env: ShapeEnv, module: fx.GraphModule, node: fx.Node, args: Any, kwargs: Any) -> Any:
    """The node's symbolic result. Raises `UnknownError` or `MisfitError`."""
    try:
        with activated(_Rules(env)):
            return _shaped(_dispatch(module, node, _abstract(args), _abstract(kwargs)))
    except (IndexError, ValueError) as error:  # a dim out of range, or a layer's own rank check
        raise MisfitError(str(error)) from error
    except (TypeError, AttributeError, RuntimeError, AssertionError) as error:
        raise UnknownError from error  # it needs more than shapes, or to know an unknown size


def _dispatch(module: fx.GraphModule, node: fx.Node, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    if node.op == "call_module":
        layer = copy.copy(module.get_submodule(target))
        if not type(layer).__module__.startswith("torch.nn."):
            raise UnknownError  # a user's code may do anything
        layer.training = False
        return layer.forward(*args, **kwargs)
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    on_tensors = any(type(operand) is AbstractTensor for operand in args)
    if target in _SCALAR_NAMES and not on_tensors and not isinstance(args[0], tuple):
        return acc_ops.scalar(op=_SCALAR_NAMES[target], operands=args)
    if target in OPS or target is getattr or target.__module__ == "_operator":
        return target(*args, **kwargs)
    return call(target, *args, **kwargs)


def expected_rank(module: fx.GraphModule, node: fx.Node) -> int | None:
    """The rank that a convolution, batch norm or adaptive pool gives to an input that has none."""
    is_layer = node.op == "call_module"
    name = (
        type(module.get_submodule(str(node.target))).__name__
        if is_layer
        else getattr(node.target, "__name__", "")
    )
    found = re.fullmatch(
        r"(conv_?(transpose)?|batchnorm|adaptive_?(avg|max)_?pool)([123])d", name.lower()
    )
    return int(found[4]) + 2 if found and name != "BatchNorm1d" else None
