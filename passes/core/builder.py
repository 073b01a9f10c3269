"""Adding nodes to a graph by calling acc ops on the nodes that are there."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.passes.shape_prop import TensorMetadata

from acc import acc_ops
from acc.ir import facts, metadata
from acc.ir.registry import OPS, Op, Trait, activated
from passes.core import analysis, derived
from passes.shapes import sizes
from passes.shapes.env import Shaped, ShapeEnv
from passes.shapes.inference import infer_node, leave_open, set_symbolic, symbolic
from passes.shapes.rules.views import Pieces
from passes.shapes.sizes import Size

ops: Any = acc_ops  # for calls on nodes and symbolic sizes, which their annotations do not allow


def add(a: Any, b: Any) -> Any:
    return ops.add(input=a, other=b)


def mul(a: Any, b: Any) -> Any:
    return ops.mul(input=a, other=b)


def div(a: Any, b: Any) -> Any:
    return ops.div(input=a, other=b)


def named_ops(names: str) -> frozenset[Any]:
    """The ops with these space-separated names."""
    return frozenset(getattr(ops, name) for name in names.split())


def env_of(module: fx.GraphModule | None) -> ShapeEnv:
    assert module is not None
    return derived.shape_env[module]


class NodeBuilder:
    """While it is active, a call of an acc op adds a node with all its metadata, and returns it.

    Arguments are nodes, constants and symbolic sizes.
    """

    def __init__(self, module: fx.GraphModule, like: fx.Node) -> None:
        self.module, self.like = module, like
        self.added: list[fx.Node] = []
        self._env_before: ShapeEnv | None = None

    def record(self, op: Op, kwargs: dict[str, Any]) -> fx.Node:
        self._env_before = self._env_before or env_of(self.module).scratch()
        arguments: Any = fx.node.map_aggregate(op.complete(kwargs), self._computed)
        node = self.module.graph.call_function(op.function, kwargs=dict(arguments))
        self.added.append(node)
        metadata.set_source(node, facts.source[self.like])
        annotate(node, env_of(self.module))
        return node

    def _computed(self, value: Any) -> Any:
        return self.size(value) if hasattr(value, "free_symbols") else value

    def size(self, size: Size) -> Any:
        """An int, or a node that computes the size from those of the graph's inputs.

        One that depends on data is read from the first node that has it: see `can_read`.
        """

        def leaf(value: Size) -> Any:
            if isinstance(value, int):
                return value
            if value in env_of(self.module).data_dependent:
                return read_size(*_first_with(self.module, value))
            index, dim, scale, offset = env_of(self.module).definitions[value]
            whole = read_size(self._input(index), dim)
            return (
                whole
                if (scale, offset) == (1, 0)
                else apply("floordiv", apply("sub", whole, offset), scale)
            )

        def apply(name: str, a: Any, b: Any) -> Any:
            return acc_ops.scalar(op=name, operands=(a, b))

        return sizes.fold(size, leaf, apply)

    def _input(self, index: int) -> fx.Node:
        return next(n for n in self.module.graph.nodes if facts.input_index.get(n) == index)

    def undo(self) -> None:
        """Take back the nodes, and the conditions that their shapes rested on."""
        if self._env_before is not None:
            env_of(self.module).restore(self._env_before)
        while self.added:
            self.module.graph.erase_node(self.added.pop())


def read_size(node: Any, dim: int | None) -> Any:
    """Inside `building`: that size of a tensor, or with no dim the node, which is a number."""
    return node if dim is None else ops.getitem(input=ops.size(input=node), idx=dim)


def can_read(before: fx.Node, *values: Size) -> bool:
    """Whether these sizes can be computed before a node runs."""
    module = before.graph.owning_module
    unknown = sizes.symbols_in(*values) & env_of(module).data_dependent
    holders = (_first_with(module, symbol)[0] for symbol in unknown)
    return all(holder is not None and holder < before for holder in holders)


def _first_with(module: Any, symbol: Any) -> tuple[Any, int | None]:
    """The first node that is this number, or has it as a size, and then the dim."""
    node, dim = derived.holders.get(module, {}).get(symbol, (None, None))
    if node is not None and node.prev.next is node:  # it has not been erased
        return node, dim
    holders = derived.holders[module] = {}
    for node in module.graph.nodes:
        value = derived.symbolic.get(node)
        for dim, size in enumerate(value.shape) if isinstance(value, Shaped) else [(None, value)]:
            if isinstance(size, sympy.Symbol):
                holders.setdefault(size, (node, dim))
    return holders.get(symbol, (None, None))


@contextlib.contextmanager
def building(
    module: fx.GraphModule, before: fx.Node, like: fx.Node | None = None
) -> Iterator[NodeBuilder]:
    """New nodes go before `before`, and take their source line from `like`."""
    builder = NodeBuilder(module, like or before)
    with activated(builder), module.graph.inserting_before(before):
        yield builder


def unrecorded() -> contextlib.AbstractContextManager[None]:
    """Inside `building`, let acc ops compute on real tensors again."""
    return activated(None)


def annotate(node: fx.Node, env: ShapeEnv) -> None:
    """Work out the metadata of a new call from its shape rule, without running it."""
    traits = metadata.traits(node)
    if _on_numbers(node):
        metadata.set_value(node, _sample_value(node))
    elif traits & (Trait.VIEW | Trait.MAYBE_VIEW) and not _converts(node):
        metadata.note_behaviour(node, aliases=True)
        for source in (s for s in analysis.memory_sources(node) if s in derived.in_place):
            analysis.keep_in_place(node, derived.in_place[source])
    infer_node(node, env)
    if traits & (Trait.FOREIGN | Trait.OPAQUE) and node in derived.unruled:
        with unrecorded():
            metadata.infer(node)
        leave_open(node, env)
    elif analysis.tensors_of(result := symbolic(node)):
        typed, described = _described(result, node, env)
        set_symbolic(node, typed)
        metadata.set_described(node, described)
    analysis.mark_constant(node)


def _on_numbers(node: fx.Node) -> bool:
    operand: Any = node.kwargs.get("input")
    picks_number = node.target is acc_ops.getitem and operand not in facts.tensor_meta
    return picks_number or node.target in (acc_ops.size, acc_ops.scalar)


def _sample_value(node: fx.Node) -> Any:
    if node.target is acc_ops.size:
        return metadata.of_tensor(analysis.argument(node, "input")).shape
    kwargs: Any = fx.map_arg(node.kwargs, lambda operand: facts.value[operand])
    return OPS[analysis.op_of(node)].run(**kwargs)


def _converts(node: fx.Node) -> bool:
    wanted = node.kwargs.get("dtype")
    return wanted is not None and wanted != analysis.dtype_of(node.kwargs["input"])


def _described(result: Any, node: fx.Node, env: ShapeEnv, index: int = 0) -> tuple[Any, Any]:
    """(the symbolic result with dtypes, its `tensor_meta`). The strides are the dense ones."""
    if not isinstance(result, Shaped):
        if isinstance(result, Pieces):
            trial, count = env.scratch(), env.sample(result.length) or 0
            each = (result.part(trial, index) for index in range(count))
            return result, tuple(_described(part, node, env)[1] for part in each)
        parts = [_described(part, node, env, index) for index, part in enumerate(result)]
        return tuple(part for part, _ in parts), tuple(meta for _, meta in parts)
    is_typed = analysis.is_element(node) or metadata.traits(node) & Trait.FOREIGN
    dtype = result.dtype if is_typed else _result_dtype(node, index)
    shape = torch.Size([env.sample(size) or 0 for size in result.shape])
    strides = tuple(sizes.product(shape[dim + 1 :]) for dim in range(len(shape)))
    meta = TensorMetadata(shape, dtype, False, strides, torch.contiguous_format, False, {})  # type: ignore[arg-type]
    return Shaped(result.shape, dtype), meta


def _result_dtype(node: fx.Node, index: int) -> Any:
    """Run the op on one-element stand-ins where it may promote. Other ops keep their input's."""
    tensors = [operand for operand in node.all_input_nodes if metadata.is_tensor(operand)]
    if node.kwargs.get("dtype") is not None:
        return node.kwargs["dtype"]
    if node.target is acc_ops.quantize_per_tensor:
        return analysis.argument(node, "acc_out_ty").dtype
    if node.target is acc_ops.dequantize:
        return torch.float32

    def tiny(operand: fx.Node) -> Any:
        if operand not in tensors:
            return facts.value[operand]
        return torch.ones([1] * symbolic(operand).rank, dtype=analysis.dtype_of(operand))

    if metadata.traits(node) & Trait.POINTWISE or node.target in _CHANGE_DTYPE:
        kwargs: Any = fx.map_arg(node.kwargs, tiny)
        result = OPS[analysis.op_of(node)].run(**{**kwargs, "k": 1} if "k" in kwargs else kwargs)
        return (result[index] if isinstance(result, tuple) else result).dtype
    if node.target is acc_ops.view_as_real:
        return analysis.dtype_of(tensors[0]).to_real()
    if node.target in _FIXED_DTYPES:
        return _FIXED_DTYPES[node.target]
    is_lookup = node.target in (acc_ops.embedding, acc_ops.narrow_embedding)
    operand = node.kwargs["weight"] if is_lookup else tensors[0]
    return analysis.dtype_of(operand)


_FIXED_DTYPES: dict[Any, Any] = {ops.nonzero_static: torch.int64, ops.nms_mask: torch.bool}
_CHANGE_DTYPE = named_ops(
    "cat sum prod cumsum cumprod cummax any all sort topk max_dim_reduce min_dim_reduce nonzero "
    "one_hot searchsorted arange tensor linspace"
)
