"""Finding the concatenations that append to a cache of keys or values.

A cache is an input that grows along a dim other than its last, is read by a product, and is handed
back to the caller. A backend may keep spare room behind it, so that appending copies nothing.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from acc.ir import facts, metadata
from passes.core import analysis, derived
from passes.core.builder import ops
from passes.core.manager import Pass

_PRODUCTS = (ops.scaled_dot_product_attention, ops.matmul)
_COPIES = (ops.to_dtype, ops.contiguous, ops.reshape, ops.repeat_interleave, ops.clone)


def appends(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Each cache, and the node that appends to it. The graph may be as it was traced."""
    found: dict[fx.Node, fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=ops.cat):
        cache, *added = analysis.argument(node, "tensors")
        if added and cache in facts.input_index and _can_grow(cache, node):
            if graph.output_node() in _readers(node, ()) and _feeds_a_product(node):
                found.setdefault(cache, node)
    return found


def growing_dims(graph: fx.Graph) -> set[tuple[int, int]]:
    """Each (which of the call's tensors, dim) that the next call will have longer: the caches',
    and those that are as long as a cache becomes, as a mask's is."""
    pairs = appends(graph).items()
    lengths = {metadata.of_tensor(append).shape[dim_of(append)] for _, append in pairs}
    inputs = (node for node in graph.nodes if node in facts.input_index) if pairs else ()
    return {(facts.input_index[cache], dim_of(append)) for cache, append in pairs} | {
        (facts.input_index[node], len(shape) - 1)
        for node in inputs
        if (shape := metadata.of_tensor(node).shape) and shape[-1] in lengths
    }


def dim_of(append: fx.Node) -> int:
    return int(analysis.argument(append, "dim") % len(metadata.of_tensor(append).shape))


def _can_grow(cache: fx.Node, append: fx.Node) -> bool:
    before, after = metadata.of_tensor(cache), metadata.of_tensor(append)
    is_alike = before.dtype == after.dtype and len(before.shape) == len(after.shape) > 1
    is_known = isinstance(analysis.argument(append, "dim"), int)
    return is_alike and is_known and 0 not in before.shape and dim_of(append) < len(after.shape) - 1


def _readers(node: fx.Node, seen_through: tuple[object, ...]) -> Iterator[fx.Node]:
    """Of a node and its views, which are among them."""
    for user in node.users:
        yield user
        if node in analysis.memory_sources(user) or analysis.is_call(user, *seen_through):
            yield from _readers(user, seen_through)


def _feeds_a_product(node: fx.Node) -> bool:
    return any(analysis.is_call(user, *_PRODUCTS) for user in _readers(node, _COPIES))


def _mark_appends(module: fx.GraphModule) -> bool:
    """A window of a cache is left for the runtime to take, so that it stays a view."""
    output = module.graph.output_node()
    for cache, append in appends(module.graph).items():
        if cache not in derived.mutated and not analysis.is_ordered(append):
            derived.appends.add(append)
            for user in append.users:
                is_view = analysis.memory_sources(user) == [append] and metadata.is_tensor(user)
                if is_view and output in user.users:
                    analysis.reserve_for_caller(_only_for(output, user))
    return True


def _only_for(user: fx.Node, node: fx.Node) -> fx.Node:
    if len(node.users) == 1:
        return node
    with node.graph.inserting_before(user):
        twin = node.graph.node_copy(node)
    user.replace_input_with(node, twin)
    return twin


mark_appends = Pass("mark_appends", _mark_appends, needs=("functionalize",))
