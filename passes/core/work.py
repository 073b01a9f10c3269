"""How much arithmetic a graph does on its sample, read from its shapes."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from torch import fx

from acc import acc_ops
from acc.ir import metadata
from passes.core import analysis, derived

_LOOKUPS = (acc_ops.embedding, acc_ops.narrow_embedding)
# The dims of an operand that each element of a product sums over.
_DEPTHS = {"weight": slice(1, None), "other": slice(-2, -1), "key": slice(-2, -1)}


def work_of(node: fx.Node) -> int:
    """About how many multiply-adds. Nothing is run to count them: a call may have effects."""
    if not metadata.is_tensor(node):
        return 1
    elements = max(math.prod(metadata.of_tensor(node).shape), 1)
    for name, depth in _DEPTHS.items():
        operand = analysis.argument(node, name)
        if metadata.is_tensor(operand) and node.target not in _LOOKUPS:
            if name != "other" or node.target is acc_ops.matmul:
                return elements * max(math.prod(metadata.of_tensor(operand).shape[depth]), 1)
    return elements


def work_by_op(graph: fx.Graph) -> Counter[Any]:
    """As the graph was when this was first asked, so a rule may ask for each node that it meets."""
    module: Any = graph.owning_module
    if module not in derived.work:
        derived.work[module] = totals = Counter[Any]()
        for node in graph.nodes:
            totals[node.target] += work_of(node)
    return derived.work[module]
