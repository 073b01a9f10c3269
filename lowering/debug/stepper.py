"""Running a graph one node at a time, with every value at hand."""

from __future__ import annotations

from typing import Any

from torch import fx

from acc.ir import metadata
from acc.traced import TracedModule
from lowering.runtime.verify import Call


class Stepper:
    """Use it inside `candidates.undone`: it writes what a call writes."""

    def __init__(self, module: TracedModule, call: Call) -> None:
        inputs, _ = module.convention.enter(*call)
        self._module = module
        self.values: dict[fx.Node, Any] = dict(
            zip((n for n in module.graph.nodes if n.op == "placeholder"), inputs, strict=True)
        )

    def run(self, node: fx.Node) -> Any:
        """Compute a node in PyTorch. Its operands must have values."""
        if node.op == "get_attr":
            self.values[node] = metadata.fetch_attribute(self._module, node.target)
        elif node.op.startswith("call_"):
            args: Any
            args, kwargs = fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
            self.values[node] = metadata.call_target(node, args, kwargs, self._module)
        return self.values.get(node)
