"""Holding a loaded graph to what a trace could have recorded.

The passes and native code take a node's arguments, shape and dtype on trust, since eager ran it.
Nothing ran a file's. So each call must pass its shape rule, and then torch, given stand-ins for the
operands, must take it and give what the file says.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from typing import Any

import torch
from torch import fx
from torch.fx.passes.shape_prop import TensorMetadata

from acc import acc_ops
from acc.calls.convention import Convention
from acc.calls.patterns import ContainerPattern, tensor_patterns
from acc.ir import facts, metadata, structure
from acc.ir.faults import can_fault
from acc.ir.registry import OPS, Trait
from acc.ir.rounding import HALVES
from passes.core import analysis, derived
from passes.shapes.env import ShapeEnv
from passes.shapes.inference import as_sampled, infer_node, set_symbolic, sizes_in, symbolic
from passes.shapes.rules import RULES

_SMALL = 1 << 14  # elements in a call that is run for real: a meta kernel checks less


def check_inputs(graph: fx.Graph, convention: Convention) -> None:
    """Native code trusts the guards on a call, so they must say what the graph assumes."""
    state = (
        found for each in convention.state if each.before for found in tensor_patterns(each.before)
    )
    given = [*(convention.patterns[name] for name in convention.inputs), *state]
    guarded: dict[Any, Any] = dict(zip(graph.find_nodes(op="placeholder"), given, strict=True))
    for node in graph.nodes:
        if analysis.is_call(node, acc_ops.getitem, acc_ops.attribute):
            whole = guarded.get(node.kwargs["input"])
            if isinstance(whole, ContainerPattern):
                is_item = node.target is acc_ops.getitem
                key = node.kwargs["idx"] if is_item else structure.Field(str(node.kwargs["name"]))
                guarded[node] = whole.parts[key]
    patterns = convention.tensor_patterns()
    inputs = [node for node in graph.nodes if node in facts.input_index]
    if sorted(facts.input_index[node] for node in inputs) != list(range(len(patterns))):
        raise ValueError("its inputs are not those of its call")
    for node in inputs:
        pattern, meta = patterns[facts.input_index[node]], metadata.of_tensor(node)
        is_dense = pattern.layout is torch.strided
        described = (pattern.dtype, pattern.sample_shape) == (meta.dtype, meta.shape)
        if guarded.get(node) is not pattern or not described or is_dense != analysis.is_dense(node):
            raise ValueError(f"the input {node.name} is not the one of its call")


def check_calls(graph: fx.Graph) -> None:
    """This leaves facts on the nodes, so give it a copy. A registered op is never run."""
    env, passed = ShapeEnv(), set()
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        for node in graph.nodes:
            if node.target in RULES and node not in facts.input_index:
                call = fx.map_arg(node.kwargs, metadata.sampled)
                key = repr((node.target, call, metadata.sampled(node), node in facts.aliases))
                if key not in passed:  # layers repeat
                    _check_call(node, env)
                    passed.add(key)
            set_symbolic(node, as_sampled(node))


def _check_call(node: fx.Node, env: ShapeEnv) -> None:
    infer_node(node, env)
    if node in derived.unruled:  # PyTorch will run it, and what it hands on is checked then
        return
    result = symbolic(node)
    if not analysis.tensors_of(result):
        is_right = node not in facts.tensor_meta and _agrees_on_numbers(node, result)
    elif analysis.is_element(node) or not _has_stand_ins(node):
        is_right = _types(result) == _types(as_sampled(node)) and _picks_its_dtype(node)
    else:
        is_right = sizes_in(result) == sizes_in(as_sampled(node)) and _torch_agrees(node)
    if not is_right or (metadata.traits(node) & Trait.VIEW and node not in facts.aliases):
        raise ValueError(f"{metadata.target_name(node)} does not give what is recorded for it")


def _agrees_on_numbers(node: fx.Node, result: Any) -> bool:
    if node.target in (acc_ops.guard, acc_ops.guard_size):
        analysis.op_of(node)(**fx.map_arg(node.kwargs, metadata.sampled))
    return repr(result) == repr(as_sampled(node))


def _types(value: Any) -> list[Any]:
    return [(tensor.shape, tensor.dtype) for tensor in analysis.tensors_of(value)]


def _picks_its_dtype(node: fx.Node) -> bool:
    if not analysis.is_element(node) or node.target is not acc_ops.getitem:
        return True
    whole = as_sampled(analysis.argument(node, "input"))
    index: Any = fx.map_arg(node.kwargs["idx"], metadata.sampled)
    return _types(whole[index]) == _types(as_sampled(node))


def _tensors(node: fx.Node) -> list[TensorMetadata]:
    """Those that a call takes and gives."""
    pending, found = [metadata.sampled(each) for each in (node, *node.all_input_nodes)], []
    while pending:
        if isinstance(value := pending.pop(), TensorMetadata):
            found.append(value)
        elif isinstance(value, tuple | list):
            pending += value
    return found


def _has_stand_ins(node: fx.Node) -> bool:
    plain = all(len(t.stride) == len(t.shape) and not t.is_quantized for t in _tensors(node))
    return plain and not metadata.traits(node) & Trait.READS_STRIDES


def _torch_agrees(node: fx.Node) -> bool:
    is_small = sum(math.prod(tensor.shape) for tensor in _tensors(node)) <= _SMALL
    is_cheap = is_small or bool(metadata.traits(node) & Trait.POINTWISE)
    if not is_cheap or can_fault(node):  # as it may, on the values of stand-ins
        with contextlib.suppress(
            RuntimeError, IndexError
        ):  # a meta kernel may be missing, or wrong
            if _has_recorded_dtypes(node, _run(node, "meta")):
                return True
    try:
        return _has_recorded_dtypes(node, _run(node, "cpu"))
    except NotImplementedError:  # for half precision on the cpu, which an accelerator may have
        if not any(tensor.dtype in HALVES for tensor in _tensors(node)):
            raise
        return True


def _run(node: fx.Node, device: str) -> Any:
    def stand_in(meta: Any) -> Any:
        if not isinstance(meta, TensorMetadata):
            return type(meta)(map(stand_in, meta)) if isinstance(meta, tuple | list) else meta
        is_pointwise = metadata.traits(node) & Trait.POINTWISE
        shape = [1] * len(meta.shape) if is_pointwise else meta.shape
        return torch.full(shape, int(bool(is_pointwise)), dtype=meta.dtype, device=device)

    kwargs: Any = fx.map_arg(node.kwargs, lambda operand: stand_in(metadata.sampled(operand)))
    if kwargs.get("device") is not None or ("device" in kwargs and "input" not in kwargs):
        torch.device(kwargs["device"] or device)
        kwargs = {**kwargs, "device": device}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return OPS[analysis.op_of(node)].run(**kwargs)


def _has_recorded_dtypes(node: fx.Node, result: Any) -> bool:
    """A float that comes from integers has the default dtype, which may be another by now."""
    found = [tensor.dtype for tensor in structure.tensors_in(result)]
    recorded: list[Any] = [tensor.dtype for tensor in analysis.tensors_of(as_sampled(node))]
    operands = analysis.tensors_of([as_sampled(operand) for operand in node.all_input_nodes])
    dtypes = (node.kwargs.get("dtype"), *(tensor.dtype for tensor in operands))
    by_default = not any(getattr(dtype, "is_floating_point", False) for dtype in dtypes)
    if by_default and found == [torch.get_default_dtype()]:
        return len(recorded) == 1 and recorded[0].is_floating_point
    return found == recorded
