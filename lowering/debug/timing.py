"""Timing several callables on one call, fairly."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lowering.runtime.verify import Call

_ROUNDS = 5


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@torch.no_grad()
def median_seconds(
    functions: Sequence[Callable[..., Any]], call: Call, seconds: float
) -> list[float]:
    """They take turns, so that a drift in the machine's speed meets all alike."""
    args, kwargs = call
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(_ROUNDS):
        for function, own in zip(functions, times, strict=True):
            function(*args, **kwargs)  # it has the caches back after this
            start = now()
            end_of_turn = start + seconds / _ROUNDS / len(functions)
            while start <= end_of_turn:
                function(*args, **kwargs)
                own.append(now() - start)
                start = now()
    return list(map(statistics.median, times))
