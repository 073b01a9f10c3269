"""The checks that a converter may require of a node."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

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
