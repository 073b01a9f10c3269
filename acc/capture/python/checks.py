"""The model's own `assert` and `if ...: raise` statements, as nodes that can be removed."""

from __future__ import annotations

import ast
import builtins
import functools
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, NoReturn

from torch import fx, nn

from acc import acc_ops
from acc.capture.python.rewriter import Site
from acc.ir import facts, metadata
from acc.ir.source import Source


class ConditionalExceptionWrapper(nn.Module):
    """Raises the user's own exception when `condition` is `when`.

    `fail` is the user's `raise` statement, and takes the tensors and sizes that its message
    mentions. Code cannot be pickled, so an unpickled check raises a fixed message.
    """

    def __init__(
        self, kind: str, when: bool, error: type[BaseException], fail: Callable[..., Any], text: str
    ) -> None:
        super().__init__()
        self.kind, self.when, self.error, self.fail, self.text = kind, when, error, fail, text
        self.eval()

    def forward(self, condition: Any, variables: dict[str, Any]) -> None:
        if bool(condition) is self.when:
            self.fail(**variables)

    def __reduce__(self) -> Any:
        arguments: tuple[Any, ...] = (self.text,)
        try:
            self.fail()
        except _NeedsVariablesError:
            pass
        except Exception as error:
            arguments = error.args
        fail = functools.partial(_raise, self.error, arguments)
        return type(self), (self.kind, self.when, self.error, fail, self.text)

    def __deepcopy__(self, memo: Any) -> ConditionalExceptionWrapper:
        return type(self)(self.kind, self.when, self.error, self.fail, self.text)


class _NeedsVariablesError(Exception):
    """A check's message mentions tensors or sizes, so there is no fixed one to pickle."""


def _raise(error: type[BaseException], arguments: Any, /, **variables: Any) -> NoReturn:
    raise error(*arguments)


def wrapper_for(
    site: Site, when: bool, frame: FrameType, varies: Callable[[Any], bool]
) -> tuple[ConditionalExceptionWrapper, dict[str, Any]]:
    """The module for a check, and the local variables that its node must be given."""
    scope = frame.f_locals
    local = {name: scope[name] for name in site.names if name in scope}
    variables = {name: value for name, value in local.items() if varies(value)}
    constants = {name: value for name, value in local.items() if name not in variables}
    names, code, global_scope = list(local), frame.f_code, frame.f_globals

    def fail(**given: Any) -> None:
        if len(constants) + len(given) < len(names):
            raise _NeedsVariablesError
        site.failure_function(names, code, global_scope)(**constants, **given)

    first, *rest = ast.unparse(site.exception).split(".")
    error = (vars(builtins) | global_scope | local).get(first)
    error = functools.reduce(lambda owner, name: getattr(owner, name, None), rest, error)
    if not (isinstance(error, type) and issubclass(error, BaseException)):
        error = Exception
    text = ast.unparse(site.failure[-1])
    return ConditionalExceptionWrapper(site.kind, when, error, fail, text), variables


def wrapper_name(wrapper: ConditionalExceptionWrapper) -> str:
    return f"_conditional_exception_wrapper_{wrapper.error.__name__}"


def remove_checks(module: fx.GraphModule, kinds: Collection[str]) -> list[Source]:
    """Drop the checks on tensor values and return their lines. Those on sizes become guards."""
    graph, dropped = module.graph, []
    for node in [node for node in graph.nodes if facts.check.get(node) in kinds]:
        is_guard = node.target is acc_ops.guard
        condition: Any = node.kwargs["value"] if is_guard else node.args[0]
        source = facts.source[node]
        if isinstance(condition, fx.Node) and condition in facts.from_values:
            dropped.append(source)
        elif is_guard:
            metadata.set_check(node, None)
            continue
        elif isinstance(condition, fx.Node):
            kwargs = {"value": condition, "expected": facts.value[condition], "at": str(source)}
            with graph.inserting_before(node):
                guard = graph.call_function(acc_ops.guard, (), {**kwargs, "what": "a size check"})
            metadata.set_source(guard, source)
        graph.erase_node(node)
        if not is_guard:
            module.delete_submodule(str(node.target))
    metadata.remove_dead_nodes(graph)
    return list(dict.fromkeys(dropped))
