"""What the parts of the tracer may ask of the recorder. None of them writes its fields."""

from __future__ import annotations

import abc
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import fx, nn

from acc.capture.options import Options
from acc.capture.record.generators import Generators
from acc.capture.record.tape import Tape
from acc.capture.record.watch import Watch
from acc.capture.state.snapshot import Snapshot
from acc.ir.registry import Tracing, active


class Recorder(Tracing):
    tape: Tape
    watch: Watch
    generators: Generators
    snapshot: Snapshot
    options: Options
    on_meta: bool  # whether the sample has meta tensors

    @abc.abstractmethod
    def resumed(self) -> AbstractContextManager[Any]:
        """While one torch call is handled, record those that are made in its place."""

    @abc.abstractmethod
    def call_module(
        self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Trace `call`, which runs the module, or record it as a leaf."""

    @abc.abstractmethod
    def placed(self, values: Any) -> Any:
        """With meta inputs, the real weights of a model take part as meta tensors too."""

    @abc.abstractmethod
    def distinct(self, result: Any, operands: list[Any]) -> Any:
        """A call that returned its own argument may not on other inputs: keep the two apart."""

    @abc.abstractmethod
    def may_be_caught(self) -> bool:
        """Whether the model's own code could handle an exception that is raised now."""

    @abc.abstractmethod
    def note_dtype_read(self) -> None: ...

    @abc.abstractmethod
    def note_attribute_write(self, name: str) -> None: ...

    @abc.abstractmethod
    def note_outside_write(self, node: fx.Node) -> None:
        """The node changes memory that outlives the call."""


def current() -> Recorder | None:
    """The recorder of the model that this thread is running, unless it is paused."""
    recording = active.recording
    return recording if isinstance(recording, Recorder) else None
