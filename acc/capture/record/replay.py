"""Tracing a graph again, node by node, so that each node keeps what it knew."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx
from torch.fx.immutable_collections import immutable_dict, immutable_list

from acc.capture.record.place import Deferred
from acc.capture.record.tape import Tape
from acc.ir import facts


def replay(tape: Tape, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    return _thawed(_Replay(tape, module).run(*inputs))


def _thawed(value: Any) -> Any:
    """The interpreter returns fx's immutable lists and dicts."""
    if isinstance(value, immutable_dict):
        return {key: _thawed(item) for key, item in value.items()}
    if isinstance(value, immutable_list):
        return list(map(_thawed, value))
    return tuple(map(_thawed, value)) if type(value) is tuple else value


class _Replay(fx.Interpreter):
    def __init__(self, tape: Tape, module: fx.GraphModule) -> None:
        super().__init__(module)
        self._tape = tape
        self.extra_traceback = False

    def run_node(self, n: fx.Node) -> Any:
        tape = self._tape
        source, check = facts.source.get(n, tape.place.source), tape.place.check
        # A condition stays symbolic until its guard or check, which says whose it is.
        if n in facts.check or isinstance(facts.value.get(n), bool):
            check = Deferred(facts.check.get(n))
        with tape.within(source=source, called=facts.called.get(n, ""), check=check):
            result = super().run_node(n)
        if isinstance(result, Tensor) and n.op != "output" and tape.is_computed(result):
            node = tape.argument(result, used=False)
            node.meta = {k: v for k, v in n.meta.items() if k not in _PER_TRACE} | node.meta
            node.type = node.type or n.type
        return result


_PER_TRACE = frozenset(
    fact.name
    for fact in (
        facts.aliases,
        facts.writes,
        facts.random,
        facts.from_values,
        facts.value,
        facts.pure,
    )
)
