"""What the caller of a trace may choose."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

Target = tuple[str, Any]  # fx's (op, target), such as ("call_method", "relu")


@dataclass(frozen=True)
class Options:
    normalize: bool = True
    blocked: frozenset[Target] = frozenset()
    leaves: tuple[type, ...] = ()
    rewritten: tuple[Any, ...] = ()  # classes whose checks and annotations become nodes
    rewrite_all: bool = False
    keep_constant_checks: bool = False  # give a node even to a check that cannot fail
    replay: bool = False  # go through a GraphModule's nodes rather than its code
    flat_outputs: bool = False  # one output per tensor, however the result is nested
    keys_differ: bool = False  # run as if what an earlier run cached were for other sizes
    # Entered around each run of the model's code, by a caller that has more to learn from it.
    observer: Callable[[], AbstractContextManager[Any]] = nullcontext
    # Entered inside that, while the tracer does its own work.
    unobserved: Callable[[], AbstractContextManager[Any]] = nullcontext
    concrete: dict[str, Any] = field(default_factory=dict)
