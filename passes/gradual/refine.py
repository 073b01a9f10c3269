"""Giving unknown sizes names, and finding which of them are the same."""

from __future__ import annotations

from typing import Any

import sympy
from torch import fx
from torch.fx.tensor_type import Dyn, TensorType

from acc.errors import ShapeError
from acc.ir import facts
from passes.gradual.checker import GraphTypeChecker, compute, dims_of, symbols_in, with_dtype
from passes.gradual.env import Equality, GradualEnv
from passes.shapes import sizes
from passes.shapes.env import Shaped


class Refine:
    """Replaces each `Dyn` dim of a checked graph by a symbol, and relates the symbols.

    `constraints` are the equalities between dims. `definitions` has, for a node and a dim, the
    expression in its operands' dims that gives it.
    """

    def __init__(self, traced: fx.GraphModule) -> None:
        self.traced = traced
        self.constraints: list[Equality] = []
        self.definitions: dict[tuple[fx.Node, int], Any] = {}
        self.origins: dict[Equality, fx.Node] = {}

    def refine(self) -> bool:
        graph = self.traced.graph
        naming = GradualEnv(symbols_in(graph))
        for node in graph.nodes:
            if (dims := dims_of(node)) is not None:
                node.type = TensorType(tuple(naming.fresh() if dim == Dyn else dim for dim in dims))
        env = GradualEnv(symbols_in(graph))
        values: dict[fx.Node, Any] = {}
        self.constraints = env.equalities
        for node in graph.nodes:
            known = len(self.constraints)
            values[node] = computed = compute(env, self.traced, node, values)
            if node.op == "output" and isinstance(computed, Shaped):
                node.type = TensorType(computed.shape)
            elif (dims := dims_of(node)) is not None:
                if isinstance(computed, Shaped):
                    self._relate(node, dims, computed, env)
                values[node] = with_dtype(node, dims, computed)
            for equality in self.constraints[known:]:
                self.origins.setdefault(equality, node)
        return True

    def _relate(
        self, node: fx.Node, dims: tuple[Any, ...], computed: Shaped, env: GradualEnv
    ) -> None:
        carried = [dim for operand in node.all_input_nodes for dim in dims_of(operand) or ()]
        for index, (dim, size) in enumerate(zip(dims, computed.shape, strict=True)):
            if env.unknowns & getattr(size, "free_symbols", set()):
                continue
            if size in carried or (_is_atom(size) and size != dim):
                self.constraints.append(Equality(dim, size))
            elif not _is_atom(size):
                self.definitions[node, index] = size


def _is_atom(size: Any) -> bool:
    return isinstance(size, int | sympy.Symbol)


def infer_symbolic_types(traced: fx.GraphModule) -> None:
    """Give equal dims one symbol, and write a dim that is computed from symbols as a formula.

    A formula is one op deep: a dim that is computed from another formula keeps a symbol of its
    own, so that types stay short however deep the network is.
    """
    GraphTypeChecker({}, traced).type_check()
    while True:
        (refined := Refine(traced)).refine()
        if not (solution := _unify(refined)):
            break
        _substitute(traced.graph, solution)

    formulas: dict[Any, Any] = {}
    for (node, index), formula in refined.definitions.items():
        dims = list(dims_of(node) or ())
        if formula.free_symbols.isdisjoint({*formulas, dims[index]}) and _is_atom(dims[index]):
            if isinstance(dims[index], sympy.Symbol):
                formulas.setdefault(dims[index], formula)
            else:
                dims[index] = formula
                node.type = TensorType(tuple(dims))
    _substitute(traced.graph, formulas)
    for node in traced.graph.find_nodes(op="output"):
        if isinstance(result := node.args[0], fx.Node):
            node.type = result.type


def _unify(refined: Refine) -> dict[Any, Any]:
    """What each symbol that can go equals: an int, a name the user gave, or an older symbol."""
    parent: dict[Any, Any] = {}

    def find(size: Any) -> Any:
        while size in parent:
            size = parent[size]
        return size

    for equality in refined.constraints:
        a, b = find(equality.lhs), find(equality.rhs)
        if a == b or not (_is_atom(a) and _is_atom(b)):
            continue
        if sizes.is_static(a, b):
            node = refined.origins[equality]
            raise ShapeError(
                f"{node.name} needs a size to be both {a} and {b}", facts.source.get(node)
            )
        kept, dropped = sorted(
            (a, b), key=lambda x: (not isinstance(x, int), "~" in str(x), len(str(x)), str(x))
        )
        parent[dropped] = kept
    return {symbol: find(symbol) for symbol in parent}


def _substitute(graph: fx.Graph, values: dict[Any, Any]) -> None:
    def substituted(dim: Any) -> Any:
        return (
            sizes.simplest(sympy.sympify(dim.xreplace(values)))
            if isinstance(dim, sympy.Expr)
            else dim
        )

    for node in graph.nodes:
        if (dims := dims_of(node)) is not None:
            node.type = TensorType(tuple(map(substituted, dims)))
