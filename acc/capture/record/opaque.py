"""Recording a call that is not an acc op: it stays in the graph as it was written."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, fx

from acc.calls import autocast
from acc.capture.record import tracked
from acc.capture.record.interface import Recorder
from acc.capture.record.watch import OpaqueCall
from acc.capture.state.backups import PythonRng
from acc.ir import facts, metadata, structure
from acc.ir.registry import OPS, Trait, activated
from acc.ir.subclasses import with_inner
from acc.shape_impls import shape_impl
from acc.torch_private import no_torch_function, unbatched


class Call:
    """A target for a callable that fx cannot import by name, such as a scripted function."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.__name__ = function, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def record_opaque(
    recorder: Recorder,
    kind: str,
    target: Any,
    run: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    tape, watch = recorder.tape, recorder.watch
    is_module = kind == "call_module"
    receiver: tuple[Any, ...] = ()
    if settings := autocast.settings():
        if is_module:
            receiver, target = (tape.attributes.used[target],), "__call__"
        kind, target = "call_function", autocast.Autocast(target, settings)
    leaves = list(structure.leaves((args, kwargs)))
    generators = [leaf for leaf in leaves if isinstance(leaf, torch.Generator)]
    with recorder.paused():
        recorder.generators.before_draw(generators)
    node = tape.add(kind, target, (*receiver, *args), kwargs)
    if not is_module and any(map(_is_function, leaves)):
        raise tape.refuse(
            f"{metadata.target_name(node)} takes a function, whose effects cannot be recorded",
            "put the module that makes this call in leaf_module_list",
        )
    operands = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    with recorder.paused():
        values, named = recorder.placed(_real((args, kwargs)))
        claims_purity = bool(metadata.traits(node) & Trait.FOREIGN)
        state = torch.get_rng_state() if claims_purity else None
    if recorder.on_meta:
        run = shape_impl(target if kind == "call_function" and target in OPS else run)
    before = list(structure.leaves((values, named)))

    call = OpaqueCall(with_inner(list(map(unbatched, operands))))
    # The call draws afresh on every run, so its draws freeze nothing.
    python_rng = PythonRng(recorder.snapshot.generators)
    try:
        with activated(None), watch.during(call):
            result = run(*values, **named)
    except BaseException:
        tape.graph.erase_node(node)
        raise
    finally:
        if call.random:
            recorder.generators.note_draw()
        call.random |= python_rng.restore()
    after = structure.leaves((values, named))
    if not structure.same_children(dict(enumerate(before)), dict(enumerate(after))):
        raise tape.refuse(
            f"{metadata.target_name(node)} is not traced, and changes a container that it is given",
            "return the new container instead, or let the tracer see inside the call",
        )

    call.writes |= target is setattr
    with recorder.paused():
        if state is not None and not torch.equal(state, torch.get_rng_state()):
            call.random = True  # inside a torch.library op, where the watch cannot see
            recorder.generators.note_draw()
        recorder.generators.after_draw(generators)
        if not call.writes and structure.tensors_in(result):
            result = structure.map_leaves(result, lambda leaf: recorder.distinct(leaf, operands))
        metadata.set_result(node, result)
        aliases = metadata.shares_memory(
            with_inner(structure.tensors_in(result)), with_inner(operands)
        )
    if claims_purity and (call.writes or call.random):
        _distrust(node, "writes to an argument" if call.writes else "draws random numbers")
    metadata.note_behaviour(node, aliases=aliases, writes=call.writes, random=call.random)
    if call.writes_outside:
        recorder.note_outside_write(node)
    with no_torch_function():
        return _bind(recorder, node, result)


def _distrust(node: fx.Node, behaviour: str) -> None:
    name = metadata.target_name(node)
    warnings.warn(
        f"{name} is registered as pure, and {behaviour}, so PyTorch will run the call at "
        f"{facts.source[node]}",
        stacklevel=1,
    )
    node.target = Call(cast(Any, node.target), name.strip("<>"))


def _is_function(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial)


def _real(arguments: Any) -> Any:
    """Like `tracked.plain`, and also inside dataclasses and other objects."""
    arguments = tracked.plain(arguments)
    if any(isinstance(leaf, tracked.Number) for leaf in structure.leaves(arguments)):
        return structure.map_leaves(arguments, tracked.plain)
    return arguments


def _bind(recorder: Recorder, node: fx.Node, result: Any) -> Any:
    tape = recorder.tape
    for tensor in structure.tensors_in(result):
        tape.storages.of(tensor, made_here=False)  # the watch has noted all that the call allocated
    if isinstance(result, torch.Generator):
        return result
    if isinstance(result, tuple | list):
        tape.guard_length(node, len(result), "a number of results")
    return tape.bind(result, node)
