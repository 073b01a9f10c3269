"""Lowering acc graphs to backends, and the kit that backends are made with."""

from lowering.api import lower
from lowering.kit import Backend, Builder, Partition, argument_in, dtype_in, is_weight, rank_in
from lowering.runtime import LoweredModule
from lowering.weights import Weight, Weights

__all__ = [
    "Backend",
    "Builder",
    "LoweredModule",
    "Partition",
    "Weight",
    "Weights",
    "argument_in",
    "dtype_in",
    "is_weight",
    "lower",
    "rank_in",
]
