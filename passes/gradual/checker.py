"""Checking a graph's shapes against its annotations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx
from torch.fx.tensor_type import Dyn, TensorType

from acc.ir import facts, metadata
from passes.gradual.abstract import evaluate, expected_rank
from passes.gradual.env import GradualEnv
from passes.shapes import sizes
from passes.shapes.env import MisfitError, Shaped, UnknownError
from passes.shapes.inference import UNKNOWN, misfit


def dims_of(node: fx.Node) -> tuple[Any, ...] | None:
    """The dims of a node's type, or None if even its rank is unknown."""
    return tuple(node.type.__args__) if isinstance(node.type, TensorType) else None


def symbols_in(graph: fx.Graph) -> set[Any]:
    dims = (dim for node in graph.nodes for dim in dims_of(node) or ())
    return {symbol for dim in dims for symbol in getattr(dim, "free_symbols", ())}


def compute(
    env: GradualEnv, module: fx.GraphModule, node: fx.Node, values: Mapping[fx.Node, Any]
) -> Any:
    """What a node's operands say about its result: a `Shaped`, a number, a tuple, or UNKNOWN."""
    if node.op == "get_attr":
        value = metadata.fetch_attribute(module, node.target)
        return Shaped(tuple(value.shape), value.dtype) if isinstance(value, Tensor) else UNKNOWN
    if node.op == "placeholder" or node in facts.input_index:
        if not metadata.is_tensor(node) or node not in facts.input_index:
            return UNKNOWN
        return Shaped(tuple(env.fresh() for _ in metadata.of_tensor(node).shape))  # guarded rank
    args: Any
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "output":
        return args[0]
    try:
        if any(values[operand] is UNKNOWN for operand in node.all_input_nodes):
            raise UnknownError
        return evaluate(env, module, node, args, kwargs)
    except UnknownError:
        return UNKNOWN
    except MisfitError as problem:
        raise misfit(
            node, problem, _readable((args, kwargs, _weights(module, node)), env)
        ) from None


def _weights(module: fx.GraphModule, node: fx.Node) -> Any:
    is_layer = node.op == "call_module"
    weight = getattr(module.get_submodule(str(node.target)), "weight", None) if is_layer else None
    return Shaped(tuple(weight.shape)) if isinstance(weight, Tensor) else None


def _readable(value: Any, env: GradualEnv) -> Any:
    return fx.node.map_aggregate(
        value, lambda x: Shaped(erased(x.shape, env)) if isinstance(x, Shaped) else x
    )


def erased(shape: Any, env: GradualEnv) -> tuple[Any, ...]:
    """With `Dyn` for each size that involves an unknown."""
    return tuple(
        Dyn if env.unknowns & getattr(size, "free_symbols", set()) else size for size in shape
    )


def with_dtype(node: fx.Node, shape: Any, computed: Any) -> Shaped:
    traced = metadata.is_tensor(node)
    return Shaped(
        tuple(shape), metadata.of_tensor(node).dtype if traced else getattr(computed, "dtype", None)
    )


class GraphTypeChecker:
    """Gives every node the most precise type that its operands and its annotation allow.

    `env` maps the names of placeholders to types, in place of annotations.
    """

    def __init__(self, env: Mapping[str, Any], traced: fx.GraphModule) -> None:
        self.env, self.traced = env, traced

    def type_check(self) -> bool:
        """Returns True, or raises a `TypeError` that names the op, the shapes and the line."""
        graph = self.traced.graph
        for node in graph.find_nodes(op="placeholder"):
            node.type = self.env.get(node.target, node.type)
        env = GradualEnv(symbols_in(graph))
        values: dict[fx.Node, Any] = {}
        for node in graph.nodes:
            rank = expected_rank(self.traced, node)
            operand = node.all_input_nodes[0] if rank else None
            if rank and operand and values[operand] is UNKNOWN:
                values[operand] = Shaped(tuple(env.fresh() for _ in range(rank)))
            values[node] = _meet(node, compute(env, self.traced, node, values), env)
        for node, value in values.items():
            node.type = TensorType(erased(value.shape, env)) if isinstance(value, Shaped) else Dyn
        return True


def _meet(node: fx.Node, computed: Any, env: GradualEnv) -> Any:
    declared = dims_of(node)
    if not isinstance(computed, Shaped):
        if declared is None:
            return computed
        computed = Shaped(tuple(env.fresh() for _ in declared))
    if declared is None:
        return with_dtype(node, computed.shape, computed)
    pairs = list(zip(declared, computed.shape, strict=False))
    if len(declared) != computed.rank or any(sizes.is_static(a, b) and a != b for a, b in pairs):
        problem = f"it gives {list(erased(computed.shape, env))}, and is annotated {list(declared)}"
        raise misfit(node, MisfitError(problem), None)
    return with_dtype(
        node, (b if a == Dyn or sizes.is_static(b) else a for a, b in pairs), computed
    )
