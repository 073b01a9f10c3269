"""The checks that a converter may require of a node."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from acc.acc_ops._arguments import is_basic_index
from lowering.kit.backend import Check
from passes.core import analysis
from passes.shapes.inference import symbolic


def dtype_in(*dtypes: torch.dtype) -> Check:
    """Every tensor that the op takes or returns has one of these dtypes."""

    def check(node: fx.Node) -> str | None:
        tensors = (
            t for n in (node, *node.all_input_nodes) for t in analysis.tensors_of(symbolic(n))
        )
        return next((f"it has a {t.dtype} tensor" for t in tensors if t.dtype not in dtypes), None)

    return check


def is_weight(*names: str) -> Check:
    """These arguments are None, or follow from the weights alone."""

    def check(node: fx.Node) -> str | None:
        changing = (name for name in names if not analysis.is_constant(node.kwargs.get(name)))
        return next((f"its {name} is computed at run time" for name in changing), None)

    return check


def rank_in(name: str, *ranks: int) -> Check:
    def check(node: fx.Node) -> str | None:
        rank = symbolic(analysis.argument(node, name)).rank
        return None if rank in ranks else f"its {name} has rank {rank}"

    return check


def argument_in(name: str, *values: Any) -> Check:
    def check(node: fx.Node) -> str | None:
        value = node.kwargs.get(name, values[0])
        return None if value in values else f"its {name} is {value!r}"

    return check


def is_number(*names: str) -> Check:
    """These arguments are written in the graph: no node computes them, or a part of them."""

    def check(node: fx.Node) -> str | None:
        for name in names:
            computed: list[fx.Node] = []
            fx.map_arg(node.kwargs.get(name), computed.append)
            if computed:
                return f"its {name} is computed at run time"
        return None

    return check


def has_dims(node: fx.Node) -> str | None:
    return None if symbolic(analysis.argument(node, "input")).rank else "its input has no dims"


def has_equal_ranks(node: fx.Node) -> str | None:
    ranks = {symbolic(n).rank for n in node.all_input_nodes if analysis.dtype_of(n)}
    return None if len(ranks) == 1 and 0 not in ranks else "a tensor has no dims"


def has_fixed_parts(node: fx.Node) -> str | None:
    return None if isinstance(symbolic(node), tuple) else "the number of its parts is dynamic"


def repeats_evenly(node: fx.Node) -> str | None:
    return "its repeats are a tensor" if analysis.dtype_of(node.kwargs["repeats"]) else None


def indexes_by_position(node: fx.Node) -> str | None:
    for entry in index_entries(node):
        is_mask = analysis.dtype_of(entry) in (torch.bool, torch.uint8)
        if is_mask or not (isinstance(entry, fx.Node) or is_basic_index(entry)):
            return "its index has a mask"
    return None


def index_entries(node: fx.Node) -> tuple[Any, ...]:
    idx = node.kwargs["idx"]
    return idx if isinstance(idx, tuple) else (idx,)
