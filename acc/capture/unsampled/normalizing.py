"""Turning the calls of an fx graph into acc ops, one node at a time.

Each call's mapper runs on stand-ins that know only what the graph does. If it asks for more, such
as a rank that no shape propagation has found, the call stays as it was.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from acc import acc_ops
from acc.capture.options import Target
from acc.capture.record import extensions, spellings
from acc.ir import facts, metadata
from acc.ir.registry import OPS, Op, Trait, activated
from acc.torch_private import has_hooks, without_torchs_own
from acc.torch_private.library_ops import aten_results

_COUNTS = ("numel", "dim", "ndim", "nelement")
_SIZES = ("size", "shape", "stride", "strides")
_PYTHON_VALUES = ("item", "tolist", "dtype", "device", "len")
_REFLECTED = {  # their ops take a number on the left too
    operator.add: torch.add,
    operator.sub: torch.sub,
    operator.mul: torch.mul,
    operator.truediv: torch.true_divide,
}
_WHOLE_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)


class _UnknownError(Exception):
    """A mapper needs to know more than the graph says."""


def _refuse(*args: Any, **kwargs: Any) -> Any:
    raise _UnknownError


class _Value:
    """A result that is no tensor, such as a shape or a tuple of tensors."""

    __bool__ = __eq__ = __iter__ = _refuse

    def __init__(self, node: fx.Node) -> None:
        self.node = node

    def __getitem__(self, index: Any) -> Any:
        return acc_ops.getitem(input=self, idx=index)


class _Sizes(_Value):
    """A tuple of `_Count`s."""


class _Parts(_Value):
    """A tuple of tensors."""


class _Count(int):
    """A size, which a mapper may pass on, and not look at."""

    node: fx.Node


for _name in "bool eq ne lt le gt ge neg add radd sub rsub mul rmul floordiv mod truediv".split():
    setattr(_Count, f"__{_name}__", _refuse)


class _Operand(Tensor):
    node: fx.Node

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = spellings.name_of(func), args[0] if args else None
        if isinstance(first, _Operand) and metadata.is_tensor(first.node):
            meta = metadata.of_tensor(first.node)
            known = {"dim": len(meta.shape), "ndim": len(meta.shape), "dtype": meta.dtype}
            known |= {"is_floating_point": meta.dtype.is_floating_point}
            if name in known:
                return known[name]
        return _mapped(func, args, kwargs or {})


def _mapped(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    kwargs = without_torchs_own(kwargs)
    in_place = kwargs.pop("inplace", False)
    if "out" in kwargs and kwargs["out"] is None:
        del kwargs["out"]
    spelling = spellings.lookup(function)
    if spelling is None or spelling.in_place or (call := spelling.bind(args, kwargs)) is None:
        raise _UnknownError
    if (result := call()) is NotImplemented:
        raise _UnknownError
    if in_place and result is not args[0] and not _is_private(args[0].node):
        return acc_ops.copy_(input=args[0], src=result)
    return result


def _is_private(node: fx.Node) -> bool:
    """Whether only the call being replaced, and its replacement, can see a write to a tensor."""
    is_fresh = node.target in OPS and not metadata.traits(node) & ~Trait.POINTWISE
    return is_fresh and node.target is not acc_ops.attribute and len(node.users) == 2


def normalize(module: fx.GraphModule, blocked: frozenset[Target]) -> None:
    extensions.apply_node_mappers(module, blocked)
    kinds: dict[fx.Node, type] = {}
    for node in list(module.graph.nodes):
        _kind_of(node, kinds)
        if node.op.startswith("call_") and node.target not in OPS:
            key = extensions.key_of(node, module)
            if key not in blocked and extensions.find(key) is None:
                _Expansion(module, node, kinds).attempt()
    module.delete_all_unused_submodules()
    module.recompile()


def _name_of(node: fx.Node) -> str:
    return str(node.args[1]) if node.target is getattr else metadata.target_name(node)


def _kind_of(node: fx.Node, kinds: dict[fx.Node, type]) -> type:
    """Which stand-in suits a node. Without facts, what is not plainly otherwise is a tensor."""
    if node not in kinds:
        kinds[node] = _guessed(node, [_kind_of(x, kinds) for x in node.all_input_nodes])
    return kinds[node]


def _guessed(node: fx.Node, operands: list[type]) -> type:
    if node in facts.tensor_meta or node in facts.value:
        is_count = type(facts.value.get(node)) is int
        return _Operand if metadata.is_tensor(node) else _Count if is_count else _Value
    if node.op == "placeholder":
        is_plain = node.type in (None, Tensor) and not node.args and "*" not in str(node.target)
        return _Operand if is_plain else _Value
    if node.op not in ("call_function", "call_method"):
        return _Operand
    name, module = _name_of(node), getattr(node.target, "__module__", None)
    if name in _COUNTS:
        return _Count
    if name in _SIZES:
        has_dim = node.target is not getattr and len(node.args) + len(node.kwargs) == 2
        return _Count if has_dim else _Sizes
    if name in _PYTHON_VALUES or module == "math":
        return _Value
    if name == "getitem":
        return _kind_of_part(operands[0], (*node.args, *node.kwargs.values())[1])
    if module == "_operator" and _Operand not in operands:
        is_whole = node.target in _WHOLE_ARITHMETIC and set(operands) == {_Count}
        return _Count if is_whole else _Value
    return _Operand if module == "_operator" or node.target is getattr else _declared(node, name)


def _kind_of_part(whole: type, index: Any) -> type:
    if whole is _Operand or isinstance(index, slice):
        return whole
    kinds: dict[type, type] = {_Sizes: _Count, _Parts: _Operand}
    return kinds.get(whole, _Value) if type(index) is int else _Value


def _declared(node: fx.Node, name: str) -> type:
    """By what an acc op, or aten's op of that name, says that it returns."""
    if callable(node.target) and node.target in OPS:
        results = [str(OPS[node.target].run.__annotations__.get("return", "Tensor"))]
    else:
        results = aten_results(name) or ["Tensor"]
    kinds = {
        _Value if "Tensor" not in each else _Parts if "[" in each else _Operand for each in results
    }
    return next(kind for kind in (_Operand, _Parts, _Value) if kind in kinds)


class _Expansion:
    """Takes the acc ops that one node's mapper calls."""

    def __init__(self, module: fx.GraphModule, node: fx.Node, kinds: dict[fx.Node, type]) -> None:
        self._module, self._node, self._kinds = module, node, kinds
        self._added: list[fx.Node] = []
        self._weights: dict[int, str] = {}

    def attempt(self) -> None:
        node, graph = self._node, self._module.graph
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._stand_in)
        try:
            with graph.inserting_before(node), activated(self):
                result = self._traced(args, dict(kwargs))
            replacement = result.node
        except (_UnknownError, AttributeError, TypeError, ValueError, RuntimeError):
            for added in reversed(self._added):
                graph.erase_node(added)
            return
        if replacement in self._added:
            replacement.meta = node.meta | replacement.meta
        node.replace_all_uses_with(replacement)
        graph.erase_node(node)

    def _traced(self, args: Any, kwargs: dict[str, Any]) -> Any:
        target: Any = self._node.target
        if self._node.op == "call_module":
            layer = self._module.get_submodule(target)
            if (
                has_hooks(layer)
                or layer.training
                or not type(layer).__module__.startswith("torch.nn.")
            ):
                raise _UnknownError
            named = (*layer.named_parameters(target), *layer.named_buffers(target))
            self._weights = {id(tensor): path for path, tensor in named}
            return layer.forward(*args, **kwargs)
        if target is operator.getitem:
            return acc_ops.getitem(input=args[0], idx=args[1])
        if any(isinstance(x, _Value) for x in (*args, *kwargs.values())):
            raise _UnknownError
        if target in _REFLECTED and type(args[1]) is _Operand:
            return _mapped(_REFLECTED[target], args, kwargs)
        is_python = target is getattr or getattr(target, "__module__", None) == "_operator"
        if not is_python and callable(target):
            return _mapped(target, args, kwargs)
        if type(args[0]) is not _Operand:
            raise _UnknownError
        return target(*args) if is_python else _mapped(getattr(Tensor, target), args, kwargs)

    def record(self, op: Op, kwargs: dict[str, Any]) -> Any:
        arguments: Any = fx.node.map_aggregate(op.complete(kwargs), self._argument)
        return self._stand_in(self._add("call_function", op.function, dict(arguments)))

    def _add(self, kind: str, target: Callable[..., Any] | str, kwargs: dict[str, Any]) -> fx.Node:
        self._added.append(node := self._module.graph.create_node(kind, target, (), kwargs))
        with activated(None):
            extensions.complete(node, self._node, self._module)
        return node

    def _argument(self, value: Any) -> Any:
        if isinstance(value, _Operand | _Count | _Value):
            return value.node
        if isinstance(value, Tensor) and id(value) not in self._weights:
            raise _UnknownError
        return (
            self._add("get_attr", self._weights[id(value)], {})
            if isinstance(value, Tensor)
            else value
        )

    def _stand_in(self, node: fx.Node) -> Any:
        if issubclass(kind := _kind_of(node, self._kinds), _Value):
            return kind(node)
        made: Any = _Count(1) if kind is _Count else torch.empty(0).as_subclass(_Operand)
        made.node = node
        return made
