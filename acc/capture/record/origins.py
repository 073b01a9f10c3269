"""Where in the graph a value that the model holds came from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import fx

from acc.ir import facts


@dataclass(eq=False)
class Element:
    """A part of a node's result. It gets a node of its own only if the model uses it."""

    whole: Origin
    key: Any
    described: facts.Described
    value: Any  # if it has no tensors
    graph: fx.Graph  # that was being recorded
    node: fx.Node | None = None


Origin = fx.Node | Element
