"""Running the shape rules over an acc graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.passes.shape_prop import TensorMetadata

from acc import acc_ops
from acc.errors import ShapeError
from acc.ir import facts, metadata, structure
from passes.core import derived
from passes.shapes import sizes
from passes.shapes.env import MisfitError, Shaped, ShapeEnv, UnknownError
from passes.shapes.rules import RULES, apply_rule
from passes.shapes.sizes import Shape


class _Unknown:
    """A Python value, such as a float, that is neither a constant nor a size."""

    def __repr__(self) -> str:
        return "unknown"

    def __reduce__(self) -> str:
        return "UNKNOWN"


UNKNOWN = _Unknown()


def symbolic(node: fx.Node) -> Any:
    """What inference found: a `Shaped`, a size, a `Condition`, a constant, or a tuple of them."""
    return derived.symbolic[node]


def shape_of(node: Any) -> Shape:
    return tuple(symbolic(node).shape)


def misfit(node: fx.Node, problem: Exception, operands: Any) -> ShapeError:
    shapes = [str(list(x.shape)) for x in _shaped_in(operands)]
    name = facts.called.get(node) or metadata.target_name(node)
    if node.op == "call_module" and (root := node.graph.owning_module) is not None:
        name = f"{type(root.get_submodule(name)).__name__} {name}"
    return ShapeError(
        f"{name} cannot take {' and '.join(shapes)}: {problem}" if shapes else f"{name}: {problem}",
        facts.source.get(node) or _last_frame(facts.stack_trace.get(node)),
        "check the sizes of the inputs, and of the layers before this one",
    )


def _last_frame(stack_trace: str | None) -> str | None:
    return (
        " ".join(" ".join(stack_trace.strip().splitlines()[-2:]).split()) if stack_trace else None
    )


def _shaped_in(value: Any) -> list[Shaped]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [found for item in value for found in _shaped_in(item)]
    return [value] if isinstance(value, Shaped) else []


def infer_graph(graph: fx.Graph, env: ShapeEnv, inputs: Mapping[fx.Node, Shape]) -> None:
    """Give every node its symbolic result. Inputs not in `inputs` have their sample's shape."""
    for node in graph.nodes:
        if node in inputs:
            derived.symbolic[node] = Shaped(inputs[node], metadata.of_tensor(node).dtype)
        else:
            infer_node(node, env)


def infer_node(node: fx.Node, env: ShapeEnv) -> None:
    set_symbolic(node, result_of(node, env))


def set_symbolic(node: fx.Node, result: Any) -> None:
    derived.symbolic[node] = result


def result_of(node: fx.Node, env: ShapeEnv) -> Any:
    if node.op in ("placeholder", "get_attr"):
        return _as_sampled(metadata.sampled(node))
    operands: Any = fx.map_arg((node.args, node.kwargs), symbolic)
    env.source = facts.source.get(node)
    try:
        if node.op == "output":
            result = operands[0][0]
        elif node.target is acc_ops.attribute and isinstance(operands[1]["input"], dict):
            result = operands[1]["input"][operands[1]["name"]]
        elif callable(node.target) and node.target in RULES and not _has_unknown_size(node):
            result = _typed(apply_rule(env, node.target, dict(operands[1])), node, env)
        else:
            result = _probe(node, env)
    except MisfitError as problem:
        raise misfit(node, problem, operands) from None
    except UnknownError:
        result = _unknown(metadata.sampled(node), env)
    return result


def _has_unknown_size(node: fx.Node) -> bool:
    """Whether a tensor, or a value that we cannot follow, stands where a rule needs a size."""
    if node.target is acc_ops.getitem:
        return any(symbolic(operand) is UNKNOWN for operand in node.all_input_nodes)
    found: list[fx.Node] = []
    for name in _SIZE_ARGUMENTS & node.kwargs.keys():
        fx.map_arg(node.kwargs[name], found.append)
    return any(not isinstance(symbolic(n), int | float | tuple | sympy.Expr) for n in found)


_SIZE_ARGUMENTS = frozenset(
    "dim dims shape size sizes pad k chunks split_size start stop steps output_size kernel_size "
    "stride padding normalized_shape num_classes bins offset row col step".split()
)


def _as_sampled(sample: Any) -> Any:
    if isinstance(sample, TensorMetadata):
        return Shaped(tuple(sample.shape), sample.dtype)
    if isinstance(sample, dict):
        return {key: _as_sampled(part) for key, part in sample.items()}
    return tuple(map(_as_sampled, sample)) if isinstance(sample, tuple | list) else sample


def _unknown(sample: Any, env: ShapeEnv) -> Any:
    """Like the sample's result, with a fresh symbol for every size."""
    if isinstance(sample, TensorMetadata):
        shape = tuple(env.fresh() for _ in sample.shape)
        env.samples |= zip(shape, sample.shape, strict=True)
        return Shaped(shape, sample.dtype)
    if type(sample) is int:
        env.samples[symbol := env.fresh(signed=True)] = sample
        return symbol
    if isinstance(sample, dict):
        return {key: _unknown(part, env) for key, part in sample.items()}
    if isinstance(sample, tuple | list):
        return tuple(_unknown(part, env) for part in sample)
    return None if sample is None else UNKNOWN


def _typed(result: Any, node: fx.Node, env: ShapeEnv) -> Any:
    """Rules leave dtypes to the sample, since the guards on a call fix them."""

    def typed(value: Any, sample: Any) -> Any:
        if isinstance(value, Shaped) and isinstance(sample, TensorMetadata):
            for size, sampled in zip(value.shape, sample.shape, strict=False):
                if size in env.data_dependent:
                    env.samples.setdefault(size, sampled)
            return dataclasses.replace(value, dtype=sample.dtype)
        if (
            isinstance(value, tuple)
            and isinstance(sample, tuple | list)
            and len(value) == len(sample)
        ):
            return tuple(map(typed, value, sample))
        return value

    return typed(result, facts.tensor_meta.get(node))


def _probe(node: fx.Node, env: ShapeEnv) -> Any:
    """The shapes of a call with no rule, from its meta kernel.

    With symbolic operands, it is run at three values of the symbols. A size is taken to be a
    constant, or one of the operands' sizes, only if it was that every time.
    """
    operands = [symbolic(operand) for operand in node.all_input_nodes]
    known = [s for x in operands for s in (x.shape if isinstance(x, Shaped) else [x])]
    followed = all(isinstance(x, int | float | sympy.Expr) for x in known)
    if not followed or env.depends_on_data(*known) or not _is_safe_to_probe(node):
        raise UnknownError
    steps = [0] if sizes.is_static(*known) else [0, 1, 64]
    points = [
        {s: v + step * (i + 1) for i, (s, v) in enumerate(env.samples.items())} for step in steps
    ]
    results = [_run_on_meta(node, point) for point in points]

    def size_like(values: tuple[int, ...]) -> Any:
        for size in (values[0], *(size for size in known if isinstance(size, sympy.Expr))):
            if values == tuple(sizes.evaluate(size, point) for point in points):
                return size
        return _unknown(values[0], env)

    def merged(*runs: Any) -> Any:
        if all(isinstance(run, Tensor) and run.dim() == runs[0].dim() for run in runs):
            return Shaped(tuple(map(size_like, zip(*(run.shape for run in runs), strict=True))))
        if all(isinstance(run, tuple | list) and len(run) == len(runs[0]) for run in runs):
            return tuple(map(merged, *runs))
        raise UnknownError

    return _typed(merged(*results), node, env)


def _is_safe_to_probe(node: fx.Node) -> bool:
    """torch's own functions, which do nothing on meta tensors. A user's code might."""
    owner = getattr(node.target, "__module__", None) or "torch"
    is_torch = node.op == "call_method" or (callable(node.target) and owner.startswith("torch"))
    return is_torch and bool(structure.children(facts.tensor_meta.get(node)))


def _run_on_meta(node: fx.Node, point: dict[Any, int]) -> Any:
    def stand_in(operand: fx.Node) -> Any:
        value = symbolic(operand)
        if isinstance(value, Shaped):
            shape = [sizes.evaluate(size, point) for size in value.shape]
            return torch.empty(shape, dtype=value.dtype, device="meta")
        return sizes.evaluate(value, point) if isinstance(value, sympy.Expr) else value

    try:
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), stand_in)
        with torch.device("meta"), torch.no_grad(), torch.random.fork_rng(devices=[]):
            return metadata.call_target(node, args, kwargs, None)
    except Exception as error:  # no meta kernel, or the shape depends on data
        raise UnknownError from error
