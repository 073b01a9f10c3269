"""Running the shape rules over an acc graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, cast

import sympy
import torch
from torch import fx
from torch.fx.passes.shape_prop import TensorMetadata

from acc import acc_ops
from acc.errors import ShapeError
from acc.ir import facts, metadata, structure
from acc.ir.registry import Trait
from passes.core import derived
from passes.shapes import foreign
from passes.shapes.env import MisfitError, Shaped, ShapeEnv, UnknownError
from passes.shapes.rules import RULES, apply_rule
from passes.shapes.rules.views import Pieces
from passes.shapes.sizes import Shape, Size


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


def infer_nodes(nodes: Iterable[fx.Node], env: ShapeEnv, inputs: Mapping[fx.Node, Shape]) -> None:
    """Give each node its symbolic result. Inputs not in `inputs` have their sample's shape."""
    for node in nodes:
        if node in inputs:
            derived.symbolic[node] = Shaped(inputs[node], metadata.of_tensor(node).dtype)
            continue
        infer_node(node, env)
        if not _is_as_sampled(node, env):
            leave_open(node, env)


def infer_node(node: fx.Node, env: ShapeEnv) -> None:
    known = len(env.data_dependent)
    try:
        set_symbolic(node, result := _followed(node, env))
    except UnknownError:
        leave_open(node, env)
        return
    if len(env.data_dependent) > known and env.depends_on_data(*sizes_in(result)):
        derived.unruled.add(node)
    else:
        derived.unruled.discard(node)


def leave_open(node: fx.Node, env: ShapeEnv) -> None:
    """Claim nothing about a node's sizes, or about the calls that it takes."""
    sample = metadata.sampled(node)
    set_symbolic(node, UNKNOWN if _may_turn_float(node) else _unknown(sample, env))
    derived.unruled.add(node)


def _may_turn_float(node: fx.Node) -> bool:
    """As `2 ** n` and `max(n, 0.5)` do, though they were ints on the sample."""
    if node.target is not acc_ops.scalar or node.kwargs["op"] in ("floor", "ceil", "trunc", "len"):
        return False
    op = node.kwargs["op"]
    operands: Any = fx.map_arg(node.kwargs["operands"], symbolic)
    if op == "round" and len(operands) == 1:
        return False
    return str(op) == "pow" or not all(isinstance(x, int | sympy.Expr) for x in operands)


def set_symbolic(node: fx.Node, result: Any) -> None:
    derived.symbolic[node] = result


def sizes_in(value: Any) -> list[Size]:
    """All the sizes and numbers in a symbolic result."""
    if isinstance(value, dict):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    if isinstance(value, tuple | list):
        return [size for part in value for size in sizes_in(part)]
    return [value] if isinstance(value, int | sympy.Expr) else []


def result_of(node: fx.Node, env: ShapeEnv) -> Any:
    try:
        return _followed(node, env)
    except UnknownError:
        return _unknown(metadata.sampled(node), env)


def _followed(node: fx.Node, env: ShapeEnv) -> Any:
    if node.op in ("placeholder", "get_attr"):
        return as_sampled(node)
    operands: Any = fx.map_arg((node.args, node.kwargs), symbolic)
    env.source = facts.source.get(node)
    if node.op == "output":
        return operands[0][0]
    if node.target is acc_ops.attribute and isinstance(operands[1]["input"], dict):
        return operands[1]["input"][operands[1]["name"]]
    if _counts_an_open_result(node):
        raise UnknownError
    if metadata.traits(node) & Trait.FOREIGN:
        return _of_a_foreign_op(node, env, operands[1])
    if not callable(node.target) or node.target not in RULES or _has_unknown_size(node):
        return _by_meta_kernel(node)
    try:
        return _typed(apply_rule(env, node.target, dict(operands[1])), node, env)
    except MisfitError as problem:
        if is_empty_on_sample(node):
            raise UnknownError from None
        raise misfit(node, problem, operands) from None


def _of_a_foreign_op(node: fx.Node, env: ShapeEnv, kwargs: dict[str, Any]) -> Any:
    if not all(isinstance(symbolic(n), _FOLLOWED | Shaped) for n in node.all_input_nodes):
        raise UnknownError
    result = foreign.result_of(env, cast(Any, node.target), kwargs)

    def kinds(value: Any) -> list[Any]:
        return [(tuple(map(env.sample, t.shape)), t.dtype) for t in _shaped_in(value)]

    if node in facts.tensor_meta and kinds(result) != kinds(as_sampled(node)):
        raise UnknownError  # its fake kernel is wrong
    return result


def _counts_an_open_result(node: fx.Node) -> bool:
    """An open result is given the sample's number of parts or dims, which is only a guess."""
    if node.target is not acc_ops.scalar or node.kwargs["op"] != "len":
        return False
    (counted,) = cast(tuple[Any], node.kwargs["operands"])
    if isinstance(counted, fx.Node) and counted.target is acc_ops.size:
        counted = counted.kwargs["input"]
    return isinstance(counted, fx.Node) and counted in derived.unruled


def is_empty_on_sample(node: fx.Node) -> bool:
    """Whether a call had or gave an empty tensor, for which torch skips many of its checks."""
    sampled = [as_sampled(each) for each in (node, *node.all_input_nodes)]
    return node in facts.tensor_meta and any(0 in tensor.shape for tensor in _shaped_in(sampled))


def _is_as_sampled(node: fx.Node, env: ShapeEnv) -> bool:
    """Whether a rule gave what torch did. In a corner where they differ, torch is right."""
    if not metadata.is_tensor(node) or not isinstance(result := symbolic(node), Shaped):
        return True
    sampled: Shape = metadata.of_tensor(node).shape
    pairs = zip(map(env.sample, result.shape), sampled, strict=False)
    return result.rank == len(sampled) and all(found in (None, size) for found, size in pairs)


def _has_unknown_size(node: fx.Node) -> bool:
    """Whether a tensor, or a value that we cannot follow, stands where a rule needs a size."""
    found: list[fx.Node] = []
    if node.target in (acc_ops.getitem, acc_ops.setitem, acc_ops.index_accumulate):
        fx.map_arg((node.kwargs["input"], node.kwargs["idx"]), found.append)
        return not all(isinstance(symbolic(n), _FOLLOWED | Shaped | Pieces | dict) for n in found)
    for name in _SIZE_ARGUMENTS & node.kwargs.keys():
        fx.map_arg(node.kwargs[name], found.append)
    return any(not isinstance(symbolic(n), _FOLLOWED) for n in found)


_FOLLOWED = int | float | str | tuple | sympy.Expr
_SIZE_ARGUMENTS = frozenset(
    "dim dims shape size sizes pad k chunks split_size start stop steps output_size kernel_size "
    "stride padding normalized_shape num_classes bins offset row col step dilation groups "
    "output_padding num_groups extent dimension s padding_idx".split()
)


def as_sampled(node: fx.Node) -> Any:
    """The symbolic result that a node would have if every size were the sample's."""
    return _as_sampled(metadata.sampled(node))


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


def _by_meta_kernel(node: fx.Node) -> Any:
    """The result of a call with no rule, if it has fixed operands and runs without their values.

    Then its sizes follow from theirs, and so are the sample's on every call.
    """
    operands = [symbolic(operand) for operand in node.all_input_nodes]
    known = [s for x in operands for s in (x.shape if isinstance(x, Shaped) else [x])]
    if not all(isinstance(x, int | float) for x in known) or not _is_torchs_own(node):
        raise UnknownError
    try:
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), metadata.stand_in)
        with torch.device("meta"), torch.no_grad(), torch.random.fork_rng(devices=[]):
            result = metadata.call_target(node, args, kwargs, None)
    except Exception as error:  # no meta kernel, or the shape depends on data
        raise UnknownError from error
    sampled = as_sampled(node)
    if sizes_in(_as_sampled(metadata.describe(result))) != sizes_in(sampled):
        raise UnknownError
    return sampled


def _is_torchs_own(node: fx.Node) -> bool:
    """torch's own functions, which do nothing on meta tensors. A user's code might."""
    owner = getattr(node.target, "__module__", None) or "torch"
    is_torch = node.op == "call_method" or (callable(node.target) and owner.startswith("torch"))
    return is_torch and bool(structure.children(facts.tensor_meta.get(node)))
