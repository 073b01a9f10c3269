"""Lowering acc graphs to backends, and the kit that backends are made with.

Each name is imported on first use, so that `acc --help` does not wait for torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowering.api import load, lower, optimize, restore, stats
    from lowering.artifact.records import Record
    from lowering.debug.comparison import assert_agrees, compare
    from lowering.debug.minimizer import minimize
    from lowering.debug.page import write_report
    from lowering.debug.profiler import profile
    from lowering.kit.backend import Backend, Binding, Builder, KernelTime, Partition
    from lowering.kit.checks import argument_in, dtype_in, is_weight, rank_in
    from lowering.kit.engines import cached_build
    from lowering.kit.weights import Weight, Weights
    from lowering.runtime.module import LoweredModule

__all__ = [
    "Backend",
    "Binding",
    "Builder",
    "KernelTime",
    "LoweredModule",
    "Partition",
    "Record",
    "Weight",
    "Weights",
    "argument_in",
    "assert_agrees",
    "cached_build",
    "compare",
    "dtype_in",
    "is_weight",
    "load",
    "lower",
    "minimize",
    "optimize",
    "profile",
    "rank_in",
    "restore",
    "stats",
    "write_report",
]

_HOMES = {
    "api": "load lower optimize restore stats",
    "artifact.records": "Record",
    "debug.comparison": "assert_agrees compare",
    "debug.minimizer": "minimize",
    "debug.page": "write_report",
    "debug.profiler": "profile",
    "kit.backend": "Backend Binding Builder KernelTime Partition",
    "kit.checks": "argument_in dtype_in is_weight rank_in",
    "kit.engines": "cached_build",
    "kit.weights": "Weight Weights",
    "runtime.module": "LoweredModule",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
