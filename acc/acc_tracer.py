"""`trace`: from an ordinary model to a graph of acc ops."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, fx, nn

from acc.capture import checks, extensions, session, spellings
from acc.capture.recorder import Options
from acc.errors import UsageError
from acc.source import Source
from acc.torch_private import uncompiled
from acc.traced import TracedModule

__all__ = ["trace"]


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
        blocked=frozenset(map(spellings.canonical, acc_normalization_block_list or ())),
        leaves=tuple(leaf_module_list or ()),
        rewritten=tuple(ast_rewriter_allow_list or ()),
        keep_constant_checks=not (remove_assertions and remove_exceptions),
        replay=dont_retrace_gm,
        concrete=dict(concrete_args or {}),
    )
    traced, _ = record(*prepare(mod, sample_inputs, sample_kwargs), options)
    removed = {"assert": remove_assertions, "raise": remove_exceptions}
    if any("check" in node.meta for node in traced.graph.nodes):
        checks.remove_checks(traced, [kind for kind, wanted in removed.items() if wanted])
        traced.recompile()
    return traced


def prepare(
    model: Any, sample_inputs: Any, sample_kwargs: Any
) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
    """Check a model and its sample, and put the model in eval mode."""

    def refuse(what: str, hint: str) -> UsageError:
        return UsageError(what, Source.of_caller(), hint)

    if not callable(model) or isinstance(model, type):
        raise refuse(f"the model is a {type(model).__name__}", "pass a module or a function")
    if not isinstance(sample_inputs, Tensor | list | tuple):
        raise refuse(
            f"sample_inputs is a {type(sample_inputs).__name__}",
            "pass a list of positional arguments; keyword arguments go in sample_kwargs",
        )
    if not isinstance(sample_kwargs, Mapping | None):
        raise refuse(f"sample_kwargs is a {type(sample_kwargs).__name__}", "pass a dict")
    model = uncompiled(model)
    if isinstance(model, nn.Module):
        if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
            raise refuse("the model has lazy layers with no weights yet", "call it once first")
        if model.training:
            warnings.warn("acc compiles inference: putting the model in eval mode", stacklevel=3)
            model.eval()
    args = [sample_inputs] if isinstance(sample_inputs, Tensor) else list(sample_inputs)
    return model, args, dict(sample_kwargs or {})


def record(
    model: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], options: Options
) -> tuple[TracedModule, list[Tensor]]:
    """A trace that still has its checks, and the tensors that a call changes in place."""
    captured = session.capture(model, args, kwargs, options)
    traced = TracedModule(captured.graph, captured.attributes, captured.convention)
    if options.normalize and extensions.apply_node_mappers(traced, options.blocked):
        traced.delete_all_unused_submodules()
        traced.recompile()
    return traced, captured.written
