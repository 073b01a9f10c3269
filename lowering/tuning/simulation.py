"""Running a built graph in torch with no rounding, to look at its narrow layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from acc.calls import autocast
from acc.capture import session
from acc.ir import structure
from acc.ir.rounding import without_rounding
from lowering.kit.weights import Weight, Weights
from lowering.runtime.variant import Variant, may_change
from lowering.runtime.verify import Call
from passes.core import analysis
from passes.optimize.narrowing import NARROW_OPS

Visit = Callable[[fx.Node, dict[str, Any], Tensor], object]  # a layer, its arguments and its result


class Simulation(fx.Interpreter):
    """It writes only to copies, and works under autograd."""

    def __init__(self, model: Callable[..., Any], variant: Variant) -> None:
        module = variant.code.built.optimized
        super().__init__(module)
        self.extra_traceback = False
        self._model, self._convention = model, variant.convention
        weights = Weights(module)
        self.constants: dict[fx.Node, Any] = {
            node: None if all(map(analysis.is_constant, node.users)) else weights[Weight(node)]
            for node in filter(analysis.is_constant, module.graph.nodes)
        }

    def outputs(self, call: Call, visit: Visit, *, with_gradients: bool = False) -> list[Tensor]:
        self._visit = visit
        with session.undone(self._model, ()), torch.set_grad_enabled(with_gradients):
            inputs = structure.map_leaves(self._convention.enter(*call)[0], _copy)
            with autocast.switched(self._convention.autocast, on=False):
                return structure.tensors_in(self.run(*inputs, initial_env=dict(self.constants)))

    def run_node(self, node: fx.Node) -> Any:
        if node.target not in NARROW_OPS:
            result = super().run_node(node)
            return _copy(result) if node.op == "get_attr" and may_change(node) else result
        with without_rounding():
            result = super().run_node(node)
        self._visit(node, self.fetch_args_kwargs_from_env(node)[1], result)
        return result


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value
