"""The targets that stand for `torch.cond` and `torch.while_loop`, with graphs for their parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from acc.ir import codec, metadata, structure

Values = Sequence[Any]


class Subgraph:
    """It takes flat values and returns a tuple of them."""

    def __init__(self, records: list[codec.NodeRecord], modules: dict[str, Any]) -> None:
        self._parts = (records, modules)
        self._module = fx.GraphModule(modules, codec.decode(records))

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        return self._module.forward(*values)

    def __repr__(self) -> str:
        return self._module.code

    def __reduce__(self) -> Any:
        return Subgraph, self._parts


@dataclass(eq=False)
class Cond:
    if_true: Subgraph
    if_false: Subgraph
    __name__ = "cond"

    def __call__(self, predicate: Any, for_true: Values, for_false: Values) -> tuple[Any, ...]:
        results = self.if_true(*for_true) if predicate else self.if_false(*for_false)
        return _fresh(results, (*for_true, *for_false))


@dataclass(eq=False)
class WhileLoop:
    condition: Subgraph
    body: Subgraph
    __name__ = "while_loop"

    def __call__(self, initial: Values, for_condition: Values, for_body: Values) -> tuple[Any, ...]:
        carried = initial
        while self.condition(*carried, *for_condition)[0]:
            carried = self.body(*carried, *for_body)
        return _fresh(carried, (*initial, *for_body))


CONTROL_FLOW = (Cond, WhileLoop)


def _fresh(results: Values, operands: Values) -> tuple[Any, ...]:
    """What shares memory must not depend on the path that a call takes."""
    taken, fresh = structure.tensors_in(operands), []
    for value in results:
        if isinstance(value, Tensor):
            value = value.clone() if metadata.shares_memory(value, taken) else value
            taken.append(value)
        fresh.append(value)
    return tuple(fresh)
