"""`trace`: from an ordinary model to a graph of acc ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, fx, nn

from acc import arguments
from acc.capture import session
from acc.capture.options import Options
from acc.capture.python import checks, reach
from acc.capture.record import extensions, spellings
from acc.capture.unsampled import symbolic
from acc.errors import AccError, TraceError
from acc.ir import facts, structure
from acc.torch_private import SUBCLASS_UNDER_A_MODE
from acc.traced import TracedModule

__all__ = ["rewriter_base_trace", "trace"]


def trace(
    mod: Callable[..., Any],
    sample_inputs: Any,
    remove_assertions: bool = True,
    remove_exceptions: bool = True,
    use_acc_normalization: bool = True,
    ast_rewriter_allow_list: Iterable[Any] | None = None,
    leaf_module_list: Iterable[type] | None = None,
    acc_normalization_block_list: Iterable[tuple[str, Any]] | None = None,
    dont_retrace_gm: bool = False,
    concrete_args: Mapping[str, Any] | None = None,
    *,
    sample_kwargs: Mapping[str, Any] | None = None,
) -> fx.GraphModule:
    """Run `mod` on a sample and return a graph that is called as `mod` is.

    The graph gives eager's result, or raises `GuardError` on a call for which the model's Python
    code would have done something else.

    Args:
        mod: A module, which is put in eval mode, or a function.
        sample_inputs: The positional arguments, as a list or tuple. A tensor means `[tensor]`.
        remove_assertions: Drop `assert`s on tensor values; those on sizes become guards.
        remove_exceptions: The same for `if ...: raise`.
        use_acc_normalization: If false, torch calls stay as they were written.
        ast_rewriter_allow_list: The classes, or the function, whose checks are removable and
            whose annotated assignments become node types. Batch and instance norms always are.
        leaf_module_list: Classes that stay `call_module` nodes.
        acc_normalization_block_list: Calls that stay as written, such as
            `("call_function", torch.add)` or `("call_method", "add")`.
        dont_retrace_gm: If `mod` is a `GraphModule`, normalize its nodes, keeping their metadata,
            rather than run its `forward`.
        concrete_args: Arguments to fix by name. Later calls may leave them out.
        sample_kwargs: The keyword arguments.
    """
    options = Options(
        normalize=use_acc_normalization,
        blocked=spellings.block_list(acc_normalization_block_list),
        leaves=arguments.classes("leaf_module_list", leaf_module_list),
        rewritten=arguments.listed(
            "ast_rewriter_allow_list",
            ast_rewriter_allow_list,
            "classes or functions",
            lambda item: callable(item) and not isinstance(item, nn.Module),
        ),
        keep_constant_checks=not (remove_assertions and remove_exceptions),
        replay=dont_retrace_gm,
        concrete=dict(concrete_args or {}),
    )
    traced, _ = record(*arguments.prepare(mod, sample_inputs, sample_kwargs), options)
    removed = {"assert": remove_assertions, "raise": remove_exceptions}
    if any(node in facts.check for node in traced.graph.nodes):
        checks.remove_checks(traced, [kind for kind, wanted in removed.items() if wanted])
        traced.recompile()
    return traced


def rewriter_base_trace(
    mod: nn.Module,
    ast_rewriter_allow_list: Iterable[type] | None = None,
    leaf_module_list: Iterable[type] | None = None,
    concrete_args: Mapping[str, Any] | None = None,
) -> fx.GraphModule:
    """fx2trt's first step: a symbolic trace down to torch's functions, which needs no sample.

    The checks of the listed classes become assertions. It has fx's limits, and no guards.
    """
    model, *_ = arguments.prepare(mod, [], None)
    if not isinstance(model, nn.Module):
        raise arguments.usage_error("the model is not a module", "for a function, use trace")
    return symbolic.trace(
        model,
        arguments.classes("ast_rewriter_allow_list", ast_rewriter_allow_list),
        arguments.classes("leaf_module_list", leaf_module_list),
        concrete_args,
    )


def record(
    model: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], options: Options
) -> tuple[TracedModule, list[Tensor]]:
    """A trace that still has its checks, and the tensors that a call changes in place."""
    try:
        captured = session.capture(model, args, kwargs, options)
    except (TypeError, AttributeError) as error:
        if isinstance(error, AccError) or structure.tensors_in((args, kwargs)):
            raise
        raise arguments.usage_error(
            f"the sample has no tensor, and the model fails on it: {error}",
            "pass tensors, not their shapes; torch.from_numpy converts an array",
        ) from error
    except RuntimeError as error:
        if SUBCLASS_UNDER_A_MODE not in str(error):
            raise
        raise TraceError(
            "the model calls the constructor of a tensor subclass, which torch does not allow "
            "while it is traced",
            reach.last_users_line(error),
            "make that tensor outside forward",
        ) from error
    traced = TracedModule(captured.graph, captured.attributes, captured.convention)
    if options.normalize and extensions.apply_node_mappers(traced, options.blocked):
        traced.delete_all_unused_submodules()
        traced.recompile()
    return traced, captured.written
