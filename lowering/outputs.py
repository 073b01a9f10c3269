"""Giving the caller memory that is theirs, and views where eager gives views."""

from __future__ import annotations

from typing import Any

from acc import metadata
from passes import Pass, analysis
from passes.builder import building, ops


def _prepare_outputs(module: Any) -> bool:
    """`meta["for_caller"]` marks the nodes that the runtime runs for this, not a backend."""
    output = module.graph.output_node()
    for result in output.all_input_nodes:
        chain = [result]
        while len(sources := analysis.memory_sources(chain[-1])) == 1:
            chain.append(sources[0])
        *views, root = chain
        if root.op == "get_attr" or "input_index" in root.meta:  # a view of the caller's own tensor
            for view in views:
                if not analysis.is_ordered(view):
                    view.meta["for_caller"] = True
        elif analysis.is_constant(result) and metadata.is_tensor(result):
            with building(module, before=output, like=result):
                copy = ops.clone(input=result)  # or every call would return the same tensor
            copy.meta |= {"for_caller": True, "constant": False}
            output.replace_input_with(result, copy)
    return True


prepare_outputs = Pass("prepare_outputs", _prepare_outputs, needs=("functionalize",))
