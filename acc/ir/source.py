"""Where in the user's program something happened."""

from __future__ import annotations

import inspect
import linecache
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

OUR_PACKAGES = ("acc", "passes", "lowering")
_NOT_THE_USER = frozenset({*OUR_PACKAGES, "torch", "contextlib"})


@dataclass(frozen=True)
class Source:
    """A line of code, and the path of the module that was running it ("" for the root)."""

    file: str
    line: int
    function: str
    module: str = ""

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def stack_trace(self) -> str:
        """The line as torch.fx's tools expect it."""
        return f'  File "{self.file}", line {self.line}, in {self.function}\n    {self.text}\n'

    def __str__(self) -> str:
        module = f" (module {self.module})" if self.module else ""
        text = f": {self.text}" if self.text else ""
        return f"{self.file}:{self.line} in {self.function}{module}{text}"

    @classmethod
    def of_frame(cls, frame: FrameType, module: str = "") -> Source:
        return cls(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, module)

    @classmethod
    def of_caller(cls, module: str = "") -> Source:
        return cls.of_frame(user_frame(), module)

    @classmethod
    def of_function(cls, function: Callable[..., Any]) -> Source:
        """Where `function` is defined, or the caller's line if that is inside torch."""
        function = inspect.unwrap(function)
        code = getattr(function, "__code__", None)
        if code is None or is_library(getattr(function, "__module__", None)):
            return cls.of_caller()
        return cls(code.co_filename, code.co_firstlineno, code.co_name)


def user_frame() -> FrameType:
    """The innermost frame that is neither torch's nor ours."""
    frame = sys._getframe(1)
    while frame.f_back and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame


def is_library(module_name: str | None) -> bool:
    return module_name is not None and module_name.partition(".")[0] in _NOT_THE_USER
