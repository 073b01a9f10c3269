"""Recording the checks and the annotations that rewritten code reports."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from acc import acc_ops
from acc.capture.python.checks import ConditionalExceptionWrapper, wrapper_for, wrapper_name
from acc.capture.python.rewriter import Check, Site, Unobserved
from acc.capture.record import tracked
from acc.capture.record.interface import Recorder
from acc.ir import metadata, structure
from acc.ir.registry import active
from acc.ir.source import user_frame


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
        self.tape = recorder.tape

    @contextlib.contextmanager
    def check(self, site: Site) -> Iterator[Check]:
        if active.recording is not self.recorder or self.recorder.may_be_caught():
            yield Unobserved()  # its conditions become ordinary guards
            return
        check = _OpenCheck(self, site, user_frame())
        with self.tape.within(check=check):
            yield check

    def truth_of(self, condition: Any) -> Any:
        """A bool, tracked if the graph computes it."""
        if isinstance(condition, Tensor):
            return acc_ops.truth(input=condition)
        if isinstance(condition, tracked.Number):
            return condition if isinstance(condition, tracked.Bool) else condition != 0
        return bool(condition)

    def add(self, wrapper: ConditionalExceptionWrapper, truth: Any, variables: Any) -> None:
        attributes = self.tape.attributes
        attributes.name(wrapper, wrapper_name(wrapper), under=self.tape.place.module_path)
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
