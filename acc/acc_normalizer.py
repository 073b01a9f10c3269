"""Adding ops, and mappings from torch calls to them. The decorators are called as in fx2trt.

    @register_acc_op_mapping(op_and_target=("call_function", torch.lerp))
    @register_acc_op
    def lerp(*, input, end, weight):
        return torch.lerp(input, end, weight)

A registered mapping takes precedence over a built-in one.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from acc import acc_ops as _built_in_ops  # noqa: F401  (fills the table)
from acc.capture.options import Target
from acc.capture.record import spellings
from acc.capture.record.extensions import MAPPINGS, Mapping
from acc.errors import UsageError
from acc.ir.registry import OPS, Function, Trait, acc_op
from acc.ir.source import Source

__all__ = ["register_acc_op", "register_acc_op_mapping", "register_custom_acc_mapper_fn"]

_acc_ops = OPS  # fx2trt's name for the table


def register_acc_op(fn: Function) -> Function:
    """Make a keyword-only function an op: a trace records a call of it as one node.

    Passes assume nothing about it, so it may write to its arguments or draw random numbers.
    """
    if fn in OPS:
        return fn
    for parameter in inspect.signature(fn).parameters.values():
        if parameter.kind is not parameter.KEYWORD_ONLY:
            raise UsageError(
                f"argument {parameter.name!r} of the acc op {fn.__name__} is not keyword-only",
                Source.of_function(fn),
                f"declare it as `def {fn.__name__}(*, ...)`, naming every argument",
            )
    return acc_op(traits=Trait.OPAQUE)(fn)


def register_acc_op_mapping(
    op_and_target: tuple[str, Any],
    arg_replacement_tuples: Sequence[tuple[Any, ...]] | None = None,
) -> Callable[[Function], Function]:
    """Trace a torch call as the decorated op.

    Each tuple is (torch's name or names, the op's name), in torch's order; "*" collects the
    remaining positional arguments. By default the op's own arguments are torch's.
    """
    target = spellings.checked(op_and_target, "op_and_target is")

    def register(fn: Function) -> Function:
        op = register_acc_op(fn)
        own = [(name, name) for name in OPS[op].parameters]
        tuples = own if arg_replacement_tuples is None else arg_replacement_tuples
        MAPPINGS[target] = Mapping(_function(target), _arguments(tuples), op=op)
        return op

    return register


def register_custom_acc_mapper_fn(
    op_and_target: tuple[str, Any], arg_replacement_tuples: Sequence[tuple[Any, ...]]
) -> Callable[[Function], Function]:
    """Have the decorated `mapper(node, module)` return the node that replaces a torch call.

    The node's arguments are all in `node.kwargs`, by the names that the tuples give them.
    """
    target = spellings.checked(op_and_target, "op_and_target is")

    def register(mapper: Function) -> Function:
        MAPPINGS[target] = Mapping(
            _function(target), _arguments(arg_replacement_tuples), node_mapper=mapper
        )
        return mapper

    return register


def _function(target: Target) -> Any:
    return getattr(Tensor, target[1], None) if target[0] == "call_method" else target[1]


def _arguments(tuples: Sequence[tuple[Any, ...]]) -> list[tuple[Sequence[str], str]]:
    """fx2trt's third entry, which marks an argument as optional, is not needed here."""
    return [((names,) if isinstance(names, str) else names, ours) for names, ours, *_ in tuples]
