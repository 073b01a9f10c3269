"""Recording torch's higher-order ops, which take functions.

The functions of `cond` and `while_loop` are recorded like any other code, each into a graph of
its own. What they use from outside, be it a weight or an activation that they close over, becomes
an operand of the one node that is left.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from acc import acc_ops
from acc.calls.control_flow import Cond, Subgraph, WhileLoop
from acc.calls.results import Output, Template
from acc.capture.record import tracked
from acc.capture.record.interface import Recorder
from acc.capture.record.opaque import Call, record_opaque
from acc.capture.record.place import Deferred
from acc.capture.record.templates import template_of
from acc.ir import codec, facts, metadata, structure
from acc.ir.registry import Trait
from acc.torch_private.higher_order import PURE, call_inside

_Function = Callable[..., Any]


def record(recorder: Recorder, op: Any, args: Any, kwargs: Any) -> Any:
    if op.name() == "cond":
        return _cond(recorder, *args, **kwargs)
    if op.name() == "while_loop":
        return _while_loop(recorder, *args[:4])
    if (call := call_inside(op, args)) is not None:
        with recorder.resumed():
            return call()
    if op.name() not in PURE:
        raise recorder.tape.refuse(
            f"{op.name()} is a higher-order op whose effects cannot be recorded",
            "put the module that makes this call in leaf_module_list",
        )

    def unwatched(*args: Any, **kwargs: Any) -> Any:
        with recorder.watch.lifted():  # it takes no mode that it does not know
            return op(*args, **kwargs)

    return record_opaque(recorder, "call_function", Call(op, op.name()), unwatched, args, kwargs)


@dataclass
class _Block:
    """What one function recorded."""

    graph: Subgraph  # of its own arguments, then of `outer`
    outer: list[fx.Node]
    result: Template  # of the graph's outputs
    sample: list[Any]  # those outputs
    draws: bool


def _cond(
    recorder: Recorder, pred: Any, true_fn: _Function, false_fn: _Function, operands: Any
) -> Any:
    branches = [functools.partial(function, *operands) for function in (true_fn, false_fn)]
    with recorder.paused():
        taken = 0 if recorder.on_meta or pred else 1
    blocks = []
    if isinstance(pred, Tensor):
        with contextlib.suppress(Exception):  # this sample may be one that a branch cannot take
            blocks = [_block(recorder, branch) for branch in branches]
    forms = [(block.result, _kinds(recorder, block.sample)) for block in blocks]
    if forms and forms[0] == forms[1]:
        return _call(recorder, Cond, pred, blocks, blocks[taken].sample)
    with recorder.resumed():
        return branches[0]() if pred else branches[1]()  # with a guard


def _while_loop(
    recorder: Recorder, cond_fn: _Function, body_fn: _Function, initial: Any, additional: Any
) -> Any:
    def condition(*values: Any) -> Any:
        with recorder.tape.within(check=Deferred()):
            return cond_fn(*values, *additional)

    def body(*values: Any) -> Any:
        return body_fn(*values, *additional)

    blocks = [_block(recorder, function, initial) for function in (condition, body)]
    if _kinds(recorder, blocks[1].sample) != _kinds(recorder, initial):
        raise recorder.tape.refuse(
            "the body of a while_loop returns other values than it takes",
            "return as many, with the same dtypes and ranks",
        )
    with recorder.paused(), recorder.generators.excused():
        carried = tracked.plain(list(initial))
        while not recorder.on_meta and cond_fn(*carried, *additional):
            carried = tracked.plain(list(structure.leaves(body(*carried))))
    return _call(recorder, WhileLoop, tuple(initial), blocks, carried)


def _call(recorder: Recorder, kind: Any, first: Any, blocks: list[_Block], sample: Any) -> Any:
    target = kind(*(block.graph for block in blocks))
    node = recorder.tape.add("call_function", target, (first, *(block.outer for block in blocks)))
    with recorder.paused():
        sample = tuple(map(_copy, sample))
        metadata.set_result(node, sample)
    metadata.note_behaviour(node, random=any(block.draws for block in blocks))
    return blocks[-1].result.fill(recorder.tape.bind(sample, node))


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else tracked.plain(value)


def _kinds(recorder: Recorder, values: Sequence[Any]) -> list[Any]:
    with recorder.paused():
        return [(x.dtype, x.dim()) if isinstance(x, Tensor) else x.__class__ for x in values]


def _block(recorder: Recorder, function: _Function, given: Sequence[Any] = ()) -> _Block:
    """`given` are samples of the arguments that the graph is to take."""
    tape = recorder.tape
    with recorder.paused():
        samples = list(map(_copy, given))
    with tape.aside() as recorded:
        try:
            arguments = list(map(tape.parameter, samples))
            with recorder.resumed():
                result = function(*arguments)
        finally:
            _refuse_outside_writes(recorder, list(recorded.nodes))
        leaves: list[Any] = []

        def output(leaf: Any) -> Template | None:
            if not isinstance(leaf, Tensor | int | float):
                return None
            leaves.append(leaf)
            return Output(len(leaves) - 1)

        template = template_of(result, tape, [], output)
        recorded.output(tape.argument(tuple(leaves)))
        metadata.remove_dead_nodes(recorded)
        graph, outer = _closed(recorded)
    modules = {n.target: tape.attributes.used[n.target] for n in graph.find_nodes(op="call_module")}
    draws = any(metadata.traits(n) & Trait.RANDOM or n in facts.random for n in graph.nodes)
    subgraph = Subgraph(codec.encode(graph), modules)
    return _Block(subgraph, outer, template, tracked.plain(leaves), draws)


def _closed(recorded: fx.Graph) -> tuple[fx.Graph, list[fx.Node]]:
    """A copy that has a placeholder for each node of another graph, and those nodes."""
    operands = (operand for node in recorded.nodes for operand in node.all_input_nodes)
    outer = list(dict.fromkeys(node for node in operands if node.graph is not recorded))
    graph = fx.Graph()
    inputs = enumerate((*recorded.find_nodes(op="placeholder"), *outer))
    copies = {node: graph.placeholder(f"_{index}") for index, node in inputs}
    graph.output(graph.graph_copy(recorded, copies))
    return graph, outer


def _refuse_outside_writes(recorder: Recorder, nodes: list[fx.Node]) -> None:
    own: set[fx.Node] = set()  # those whose memory the function allocated

    def are_own(operands: Sequence[Any]) -> bool:
        return all(operand in own for operand in operands if operand in facts.tensor_meta)

    for node in nodes:
        is_opaque = metadata.traits(node) & Trait.OPAQUE or "input" not in node.kwargs
        touched = node.all_input_nodes if is_opaque else [node.kwargs["input"]]
        if (node.target is acc_ops.copy_ or node in facts.writes) and not are_own(touched):
            raise recorder.tape.refuse(
                "a function of cond or while_loop changes a tensor that it did not make",
                "return the new value instead",
            )
        if node.op != "placeholder" and (node not in facts.aliases or are_own(touched)):
            own.add(node)
