"""Deciding whether what `forward` stored changes what its next call does.

Many models store things that do not: a table built on first use, the last input's size, the
activations that a hook collects. Guarding those would refuse every second call. So the model is
recorded again from the state that the first call left. If it computes the same thing, and leaves
the same state, then one graph serves every call.

What was stored may fit the sample's sizes alone, and then those are pinned. A cache that compares
its key with the call's sizes is recorded a third time, as if they differed. If that fills it as
the first call did, and it follows from its key alone, then it is only a shortcut and pins nothing.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from acc import acc_ops
from acc.calls.control_flow import CONTROL_FLOW
from acc.capture.run import Run
from acc.ir import facts, metadata, structure
from acc.ir.registry import Trait
from acc.torch_private import storage_of

_MAY_KEEP_THEIR_INPUT = (acc_ops.to_dtype, acc_ops.contiguous, acc_ops.detach)


class Comparison:
    """Numbers the nodes of two runs, so that equal computations get equal numbers."""

    def __init__(self, first: Run, second: Run, *, buffers_change: bool) -> None:
        self._first, self._second = first, second
        is_filled = not second.recorder.outside_writes and filled_by(first)
        self._fills = first.recorder.outside_writes if is_filled else set()
        self._buffers_change = buffers_change and not is_filled
        self._table: dict[str, int] = {}
        self._numbers: dict[fx.Node, int] = {}
        self._reused = [*map(first.tape.node, first.tape.read_later), *self._fills]
        self._keys = [
            (
                [first.tape.node(n.origin) for n in kept if n.tape is first.tape],
                [second.tape.node(n.origin) for n in now],
            )
            for kept, now, _ in second.tape.lookups
        ]
        inherited = self._inherited()
        for run in (first, second):
            for node in run.tape.graph.nodes:
                old = inherited.get(node)
                self._numbers[node] = self._numbers[old] if old else self._number(node, run)

    def _inherited(self) -> dict[fx.Node, fx.Node]:
        """The second run's constants that the first run computed."""
        first, second = self._first.tape, self._second.tape
        stored = [tensor() for tensor, _ in second.strangers] + list(
            second.attributes.used.values()
        )
        found = {
            second.argument(tensor): first.argument(tensor)
            for tensor in stored
            if isinstance(tensor, Tensor) and first.is_computed(tensor) and second.origin_of(tensor)
        }
        self._reused += found.values()
        return found

    def _number(self, node: fx.Node, run: Run) -> int:
        target = node.target
        if target in _MAY_KEEP_THEIR_INPUT and node in facts.aliases:
            return self._numbers[node.all_input_nodes[0]]
        if node.op in ("get_attr", "call_module") and node not in facts.check:
            value = run.tape.attributes.used[str(target)]
            is_named = run.tape.attributes.path_of(value) == target and "_constant" not in str(
                target
            )
            target = str(target if is_named else facts.tensor_meta.get(node))
        kwargs = {k: v for k, v in node.kwargs.items() if target is not acc_ops.guard or k != "at"}
        operands = fx.map_arg((node.args, kwargs), lambda n: f"%{self._numbers[n]}")
        name = target if isinstance(target, CONTROL_FLOW) else getattr(target, "__name__", target)
        key = f"{node.op} {name} {operands}"
        return self._table.setdefault(key, len(self._table))

    def same_computation(self) -> bool:
        first, second = self._first, self._second
        read = [*self._reused, *(node for kept, _ in self._keys for node in kept)]
        if any(node in first.tape.from_inputs for node in read):
            return False
        if self._reused and self._buffers_change:
            return False
        if any(guard in facts.from_values for guard in self._new_guards()):
            return False
        return self._behaviour(first) == self._behaviour(second) and same_values(
            first.result, second.result
        )

    def depends_on_sizes(self) -> bool:
        """Whether what was stored fits the sample's sizes only."""
        reused_sizes = not self._first.tape.from_sizes.isdisjoint(self._reused)
        from_sizes = self._second.tape.from_sizes
        return reused_sizes or any(guard in from_sizes for guard in self._new_guards())

    def follows_from_its_key(self) -> bool:
        """Whether all lookups are by one key, and what was reused depends on no other size."""
        keys = {self.numbers(side) for sides in self._keys for side in sides}
        lookups = {lookup.node for lookup in self._second.tape.lookups}
        others = (guard for guard in self._new_guards() if guard.kwargs["value"] not in lookups)
        if len(keys) != 1 or not self._second.tape.from_sizes.isdisjoint(others):
            return False
        (key,), pending, seen = keys, list(self._reused), set()
        while pending:
            if (node := pending.pop()) not in seen and self._numbers[node] not in key:
                if node.op == "placeholder":
                    return False
                seen.add(node)
                pending += node.all_input_nodes
        return True

    def numbers(self, nodes: Iterable[fx.Node]) -> tuple[int, ...]:
        return tuple(self._numbers[node] for node in nodes)

    def _new_guards(self) -> list[fx.Node]:
        old = {self._numbers[node] for node in self._first.tape.graph.nodes}
        nodes = self._second.tape.graph.find_nodes(op="call_function", target=acc_ops.guard)
        return [node for node in nodes if self._numbers[node] not in old]

    def _behaviour(self, run: Run) -> Any:
        """The outputs and the effects, apart from writes that only build a constant."""
        outside = run.recorder.outside_writes - self._fills
        effects = [
            (self._numbers[node], node in outside)
            for node in run.tape.graph.nodes
            if metadata.traits(node) & Trait.RANDOM
            or node in facts.random
            or node in outside
            or (
                metadata.traits(node) & (Trait.WRITES | Trait.OPAQUE)
                and node in run.tape.from_inputs
            )
        ]
        return effects, [self._numbers[node] for node in run.outputs]


def filled_by(run: Run) -> list[Tensor]:
    """The tensors that a run changes, if it only fills them before it reads them.

    To fill them again on each call is then the same as to fill them once.
    """
    tape, writes = run.tape, run.recorder.outside_writes
    viewed: dict[fx.Node, Tensor] = {}
    filled, read = [], set()
    for node in tape.graph.nodes if writes else ():
        operands, source = node.all_input_nodes, node.kwargs.get("input")
        if node.op == "get_attr" and metadata.is_tensor(node):
            viewed[node] = tape.attributes.used[node.target]
        elif node in facts.aliases and isinstance(source, fx.Node) and source in viewed:
            viewed[node] = viewed[source]
            operands = [operand for operand in operands if operand is not source]
        if node.target not in (acc_ops.size, acc_ops.full_like):
            read |= {id(storage_of(viewed[operand])) for operand in operands if operand in viewed}
        if node in writes:
            is_fill = node.target is acc_ops.copy_ and node in viewed
            if not is_fill or node in tape.from_inputs or id(storage_of(viewed[node])) in read:
                return []
            filled.append(viewed[node])
    return filled


def same_values(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        if a.is_meta or a.is_quantized:
            return a.is_meta or torch.equal(a, b)
        return torch.allclose(a, b, equal_nan=True)
    parts, others = structure.children(a), structure.children(b)
    if parts is None or others is None:
        return a.__class__ is b.__class__ and bool(np.all(a == b))
    return parts.keys() == others.keys() and all(same_values(parts[k], others[k]) for k in parts)
