"""Giving the caller memory that is theirs, and views where eager gives views."""

from __future__ import annotations

from typing import Any

from acc.ir import facts, metadata
from passes import Pass
from passes.core import analysis
from passes.core.builder import building, ops


def _prepare_outputs(module: Any) -> bool:
    output = module.graph.output_node()
    for result in output.all_input_nodes:
        chain = [result]
        while len(sources := analysis.memory_sources(chain[-1])) == 1:
            chain.append(sources[0])
        *views, root = chain
        if root.op == "get_attr" or root in facts.input_index:  # a view of the caller's own tensor
            for view in views:
                if not analysis.is_ordered(view):
                    analysis.reserve_for_caller(view)
        elif analysis.is_constant(result) and metadata.is_tensor(result):
            with building(module, before=output, like=result):
                copy = ops.clone(input=result)  # or every call would return the same tensor
            analysis.reserve_for_caller(copy)
            analysis.mark_varying(copy)
            output.replace_input_with(result, copy)
        elif analysis.is_call(result, ops.view_as_complex) and not analysis.is_ordered(result):
            analysis.reserve_for_caller(result)  # a backend computes the pairs
    return True


prepare_outputs = Pass("prepare_outputs", _prepare_outputs, needs=("functionalize",))
