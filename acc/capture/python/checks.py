"""The model's own `assert` and `if ...: raise` statements, as nodes that can be removed."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor, fx, nn

from acc import acc_ops
from acc.capture.python import syntax
from acc.capture.python.rewriter import Check, Site, Unobserved
from acc.capture.record import tracked
from acc.ir import facts, metadata, structure
from acc.ir.registry import active
from acc.ir.source import Source, user_frame

if TYPE_CHECKING:
    from acc.capture.record.recorder import Recorder
    from acc.capture.record.tape import Tape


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
        if active.recording is not None:
            active.recording.checks.replay(self, condition, variables)
        elif bool(condition) is self.when:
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


@dataclass
class _OpenCheck:
    checks: Checks
    site: Site
    frame: FrameType

    @property
    def kind(self) -> str:
        return self.site.kind

    def defers(self) -> bool:
        """Whether a comparison made now is the condition's own, and not a helper function's."""
        return user_frame() is self.frame

    def fails(self, condition: Any, when: bool) -> bool:
        truth = self.checks.truth_of(condition)
        if bool(tracked.plain(truth)) is when:
            return bool(truth) is when
        if self.checks.recorder.options.keep_constant_checks or isinstance(truth, tracked.Bool):
            wrapper, variables = wrapper_for(self.site, when, sys._getframe(1), _varies)
            self.checks.add(wrapper, truth, variables)
        return False


def _varies(value: Any) -> bool:
    if not isinstance(value, Tensor | tracked.Number | tuple | list | dict):
        return False
    return any(isinstance(leaf, Tensor | tracked.Number) for leaf in structure.leaves(value))


class Checks:
    """Listens to rewritten code on behalf of a recorder."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.tape: Tape = recorder.tape

    @contextlib.contextmanager
    def check(self, site: Site) -> Iterator[Check]:
        if active.recording is not self.recorder or self._may_be_caught():
            yield Unobserved()  # its conditions become ordinary guards
            return
        outer, self.tape.check = self.tape.check, _OpenCheck(self, site, user_frame())
        try:
            yield self.tape.check
        finally:
            self.tape.check = outer

    def _may_be_caught(self) -> bool:
        frame: FrameType | None = sys._getframe(1)
        while frame and (name := frame.f_globals.get("__name__", "")) != "acc.capture.run":
            ours = name.startswith(("acc.", "torch.", "contextlib"))
            if not ours and syntax.may_catch(frame):
                return True
            frame = frame.f_back
        return False

    def truth_of(self, condition: Any) -> Any:
        """A bool, tracked if the graph computes it."""
        if isinstance(condition, Tensor):
            return acc_ops.truth(input=condition)
        if isinstance(condition, tracked.Number):
            return condition if isinstance(condition, tracked.Bool) else condition != 0
        return bool(condition)

    def add(self, wrapper: ConditionalExceptionWrapper, truth: Any, variables: Any) -> None:
        attributes = self.tape.attributes
        attributes.name(wrapper, wrapper_name(wrapper), under=self.tape.module_path)
        node = self.tape.add("call_module", attributes.use(wrapper), (truth, variables))
        metadata.set_check(node, wrapper.kind)

    def replay(self, wrapper: ConditionalExceptionWrapper, condition: Any, variables: Any) -> None:
        """A graph that has a kept check is being traced again."""
        if bool(tracked.plain(condition)) is wrapper.when:
            wrapper.fail(**variables)
        self.add(wrapper.__deepcopy__({}), condition, variables)

    def annotate(self, value: Any, annotation: Any) -> None:
        if active.recording is self.recorder and isinstance(value, Tensor):
            self.tape.argument(value, used=False).type = annotation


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
