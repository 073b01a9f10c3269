"""Adding ops, and mappings from torch calls to them. The decorators are called as in fx2trt.

    @register_acc_op_mapping(op_and_target=("call_function", torch.lerp))
    @register_acc_op
    def lerp(*, input, end, weight):
        return torch.lerp(input, end, weight)

A registered mapping takes precedence over a built-in one.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

from torch import Tensor, fx

from acc import acc_ops as _built_in_ops  # noqa: F401  (fills the table)
from acc.capture.options import Target
from acc.capture.record import extensions, spellings
from acc.capture.record.extensions import MAPPINGS, Mapping
from acc.capture.unsampled import normalizing
from acc.errors import UsageError
from acc.ir import foreign
from acc.ir.registry import OPS, Function, Trait, acc_op
from acc.ir.source import Source
from acc.shape_impls import register_shape_impl
from acc.torch_private import library_ops

__all__ = [
    "get_normalized_kwargs",
    "normalize",
    "register_acc_op",
    "register_acc_op_mapping",
    "register_custom_acc_mapper_fn",
]

_acc_ops = OPS  # fx2trt's name for the table


@overload
def register_acc_op(
    fn: Function, *, pure: bool = False, shapes: Callable[..., Any] | None = None
) -> Function: ...


@overload
def register_acc_op(
    *, pure: bool = False, shapes: Callable[..., Any] | None = None
) -> Callable[[Function], Function]: ...


def register_acc_op(
    fn: Any = None, *, pure: bool = False, shapes: Callable[..., Any] | None = None
) -> Any:
    """Make a keyword-only function an op: a trace records a call of it as one node.

    Args:
        pure: Its tensors follow from its arguments alone, and it changes nothing. Passes may then
            create, move, merge and fold it. Otherwise they assume nothing about it.
        shapes: Stands in for an op that cannot run without values, as a fake kernel does: it
            takes the same keywords, and returns empty tensors of the result's sizes and dtypes.
    """
    if fn is None:
        return functools.partial(register_acc_op, pure=pure, shapes=shapes)
    if not callable(fn) or not (shapes is None or (pure and callable(shapes))):
        raise UsageError(
            f"{fn!r} is not a function" if shapes is None else "shapes= is for a pure op",
            Source.of_caller(),
            "write @register_acc_op, or @register_acc_op(pure=True, shapes=function)",
        )
    if fn not in OPS:
        _require_keywords(fn)
        fn = acc_op(traits=Trait.OPAQUE)(fn)
    if pure:
        foreign.declare_pure(fn)
    if shapes is not None:
        register_shape_impl(fn)(shapes)
    return fn


def _require_keywords(fn: Callable[..., Any]) -> None:
    for parameter in inspect.signature(fn).parameters.values():
        if parameter.kind is not parameter.KEYWORD_ONLY:
            raise UsageError(
                f"argument {parameter.name!r} of the acc op {fn.__name__} is not keyword-only",
                Source.of_function(fn),
                f"declare it as `def {fn.__name__}(*, ...)`, naming every argument",
            )


def register_acc_op_mapping(
    op_and_target: tuple[str, Any],
    arg_replacement_tuples: Sequence[tuple[Any, ...]] | None = None,
    kwargs_to_move_to_acc_out_ty: Sequence[tuple[Any, ...]] | None = None,
    allow_normalize_from_torch_package: bool = False,
    skip_normalization_if_none: bool = False,
) -> Callable[[Function], Function]:
    """Trace a torch call as the decorated op.

    An op that stands for a functional `torch.library` op with a fake kernel is pure.

    Args:
        arg_replacement_tuples: Each is (torch's name or names, the op's name), in torch's order;
            "*" collects the remaining positional arguments. By default the op's own are torch's.
        kwargs_to_move_to_acc_out_ty: Each is (an argument, the field of the op's `acc_out_ty` that
            takes it), and then True if that is a key of its `qparams`.
        allow_normalize_from_torch_package: Also map the target's copies in a `torch.package`.
        skip_normalization_if_none: For node mappers. A None from one always keeps the call.
    """
    target = spellings.checked(op_and_target, "op_and_target is")

    def register(fn: Function) -> Function:
        op = register_acc_op(fn, pure=library_ops.is_pure(target[1]))
        own = [(name, name) for name in OPS[op].parameters]
        arguments = _arguments(own if arg_replacement_tuples is None else arg_replacement_tuples)
        moved = tuple(kwargs_to_move_to_acc_out_ty or ())
        if moved and "acc_out_ty" not in OPS[op].parameters:
            what = f"the acc op {OPS[op].name} has no argument acc_out_ty to move others to"
            raise UsageError(what, Source.of_function(fn), "add it")
        mapping = Mapping(_function(target), arguments, op=op, moved=moved)
        _add(target, mapping, allow_normalize_from_torch_package)
        return op

    return register


def register_custom_acc_mapper_fn(
    op_and_target: tuple[str, Any],
    arg_replacement_tuples: Sequence[tuple[Any, ...]],
    needs_shapes_for_normalization: bool = False,
    allow_normalize_from_torch_package: bool = False,
    skip_normalization_if_none: bool = False,
) -> Callable[[Function], Function]:
    """Have the decorated `mapper(node, module)` return the node that replaces a torch call.

    The node's arguments are all in `node.kwargs`, by the names that the tuples give them.

    Args:
        needs_shapes_for_normalization: `normalize` leaves the call until its operands have
            `tensor_meta`. In a trace, they always do.
        allow_normalize_from_torch_package: Also map the target's copies in a `torch.package`.
        skip_normalization_if_none: Has no effect: a None from the mapper always keeps the call.
    """
    target = spellings.checked(op_and_target, "op_and_target is")

    def register(mapper: Function) -> Function:
        mapping = Mapping(
            _function(target),
            _arguments(arg_replacement_tuples),
            node_mapper=mapper,
            needs_shapes=needs_shapes_for_normalization,
        )
        _add(target, mapping, allow_normalize_from_torch_package)
        return mapper

    return register


def _add(target: Target, mapping: Mapping, packaged_too: bool) -> None:
    kind, called = target
    MAPPINGS.update({(kind, spelling): mapping for spelling in library_ops.spellings_of(called)})
    if packaged_too:
        MAPPINGS[extensions.packaged(target)] = mapping


def normalize(
    mod: fx.GraphModule,
    expect_nodes_have_shapes: bool = False,
    acc_normalization_block_list: Iterable[tuple[str, Any]] | None = None,
) -> None:
    """Turn the calls of an fx graph into acc ops, in place, without running it.

    A call stays as it is if its op depends on what the graph does not say, such as a rank. So
    there are fewer of those after `AccShapeProp`, whatever `expect_nodes_have_shapes` is.
    """
    if not isinstance(mod, fx.GraphModule):
        what = f"normalize takes a GraphModule, not a {type(mod).__name__}"
        raise UsageError(what, Source.of_caller(), "for a model, use acc_tracer.trace")
    normalizing.normalize(mod, spellings.block_list(acc_normalization_block_list))


def get_normalized_kwargs(
    node: fx.Node, arg_replacement_tuples: Sequence[tuple[Any, ...]]
) -> dict[str, Any]:
    """A call's arguments, by the names that the tuples give them.

    One that the call lacks must be optional: its tuple's third entry is true.
    """
    found, _, _ = extensions.matched(_arguments(arg_replacement_tuples), node.args, node.kwargs)
    for theirs, ours, *is_optional in arg_replacement_tuples:
        if "*" in theirs:
            found[ours] = list(found.get(ours, ()))
        elif ours not in found and not any(is_optional):
            what = f"{node.name} has no argument {theirs!r}"
            raise UsageError(what, Source.of_caller(), "mark its tuple as optional")
    return found


def _function(target: Target) -> Any:
    return getattr(Tensor, target[1], None) if target[0] == "call_method" else target[1]


def _arguments(tuples: Sequence[tuple[Any, ...]]) -> list[tuple[Sequence[str], str]]:
    """fx2trt's third entry, which marks an argument as optional, is not needed here."""
    return [((names,) if isinstance(names, str) else names, ours) for names, ours, *_ in tuples]
