"""Ops whose number of results depends on data, as a count and then ops of that size.

    x[mask]  ->  x[nonzero_static(mask, size=mask.sum().item())]

The count ends one partition and is a size of the next, so a backend needs only fixed shapes.
"""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import fx

from acc.ir import metadata
from passes.core import analysis, derived
from passes.core.builder import env_of, ops
from passes.core.manager import Pass
from passes.core.rewrite import apply_rules, require, require_sizes, rule
from passes.shapes import sizes
from passes.shapes.inference import set_symbolic, shape_of, symbolic
from passes.shapes.rules.indexing import spelled_out


def is_filter(node: fx.Node) -> bool:
    if analysis.is_call(node, ops.getitem):
        return _only_mask(node.kwargs["idx"]) is not None
    return analysis.is_call(node, ops.nonzero, ops.nms)


def _entries(idx: Any) -> tuple[Any, ...]:
    return idx if isinstance(idx, tuple) else (idx,)


def _only_mask(idx: Any) -> Any:
    """The one tensor in an index, if it is a mask."""
    tensors = [entry for entry in _entries(idx) if metadata.is_tensor(entry)]
    is_mask = [analysis.dtype_of(x) for x in tensors] in ([torch.bool], [torch.uint8])
    return tensors[0] if is_mask else None


def _places(root: fx.Node, mask: Any) -> Any:
    """The indices of the true elements. Their number is the size that `root` left open."""
    known = (size for x in root.all_input_nodes if metadata.is_tensor(x) for size in shape_of(x))
    env, fresh = env_of(root.graph.owning_module), sizes.symbols_in(*shape_of(root))
    fresh = (fresh & env.data_dependent) - sizes.symbols_in(*known)
    require(len(fresh) == 1 and fresh <= set(shape_of(root)), "more than one size is open")
    count = ops.item(input=ops.sum(input=mask))
    set_symbolic(count, size := fresh.pop())
    metadata.set_value(count, env.sample(size))
    return ops.nonzero_static(input=mask, size=count)


def _as_mask(tensor: Any) -> Any:
    return tensor if analysis.dtype_of(tensor) == torch.bool else ops.ne(input=tensor, other=0)


def _columns(places: Any) -> list[Any]:
    return [ops.getitem(input=places, idx=(slice(None), d)) for d in range(shape_of(places)[1])]


@rule(ops.nonzero)
def count_nonzero(root: fx.Node, input: Any) -> Any:
    return _places(root, _as_mask(input))


@rule(ops.getitem)
def count_selected(root: fx.Node, input: Any, idx: Any) -> Any:
    if (mask := _only_mask(idx)) is None:
        return None
    entries = _entries(idx)
    at = entries.index(mask)
    require(shape_of(mask) and not any(isinstance(e, bool) for e in entries), "a mask has no dims")
    typed = spelled_out(fx.map_arg(entries, symbolic), len(shape_of(input)))
    first = sum(entry is not None for entry in typed[: typed.index(symbolic(mask))])
    indexed = shape_of(input)[first : first + len(shape_of(mask))]
    is_open = env_of(root.graph.owning_module).depends_on_data(*indexed, *shape_of(mask))
    if is_open and not all(map(sizes.same, indexed, shape_of(mask))):
        # No guard compares sizes that depend on data, so an op still must.
        require(len(indexed) == 1, "the sizes of the mask depend on data")
        mask = ops.reshape(input=mask, shape=require_sizes(input)[first : first + 1])
    columns = _columns(_places(root, _as_mask(mask)))
    return ops.getitem(input=input, idx=(*entries[:at], *columns, *entries[at + 1 :]))


@rule(ops.nms)
def count_kept_boxes(root: fx.Node, dets: Any, scores: Any, iou_threshold: Any) -> Any:
    order = ops.getitem(input=ops.sort(input=scores, descending=True, stable=True), idx=1)
    kept = ops.nms_mask(dets=dets, order=order, iou_threshold=iou_threshold)
    return ops.index_select(input=order, dim=0, index=_columns(_places(root, kept))[0])


def _count_filters(module: fx.GraphModule) -> bool:
    if not apply_rules(module, [count_nonzero, count_selected, count_kept_boxes]):
        return False
    # A size that was read from a result would now end a partition, and the count is at hand.
    counts: dict[Any, fx.Node] = {}
    for node in module.graph.nodes:
        if isinstance(size := derived.symbolic.get(node), sympy.Symbol):
            if analysis.is_call(node, ops.item):
                counts.setdefault(size, node)
            elif size in counts and analysis.is_element(node):
                node.replace_all_uses_with(counts[size])
    return True


count_filters = Pass("count_filters", _count_filters, needs=("infer_shapes", "functionalize"))
