"""What Dynamo tells a backend about the graph that it hands over."""

from __future__ import annotations

from typing import Any

from torch import fx

_EXAMPLE = "example_value"


def symbolic_inputs(graph: fx.Graph) -> list[Any]:
    """For each placeholder, a fake tensor or a number, with the sizes that may vary as symbols."""
    return [node.meta.get(_EXAMPLE) for node in graph.find_nodes(op="placeholder")]
