"""Making in-place ops pure.

A write to a view becomes a new value of the whole tensor, and each view that is read afterwards
is taken again from that value. Inputs and buffers are written back at the very end, after every
guard. Where that cannot be done, the tensors are marked `in_place`, and PyTorch runs the ops on
them in their original order.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from acc.ir import facts, metadata
from passes.core import analysis, derived
from passes.core.analysis import argument
from passes.core.builder import building, can_read, env_of, ops, read_size
from passes.core.guards import after_inputs, guard_conditions
from passes.core.manager import Pass
from passes.prepare import aliases, scatter
from passes.prepare.aliases import Family
from passes.prepare.specialize import replace_by_literal
from passes.shapes import sizes
from passes.shapes.inference import set_symbolic, shape_of, symbolic
from passes.shapes.strides import hold_strides


def _functionalize(module: Any) -> bool:
    graph = module.graph
    _fold_layout_queries(module)
    family_of = aliases.families(module)
    readers = [node for node in graph.nodes if aliases.reads_layout(node)]
    sensitive = aliases.decided_by_strides(graph, family_of)
    _pin_layout(module, [*readers, *sensitive])

    laid_out = {family_of[node.kwargs["input"]] for node in readers}
    for family in laid_out:
        family.obstacle = "the model reads its strides"
    everything = list(dict.fromkeys(family_of.values()))
    stuck = dict.fromkeys(f for f in everything if f in laid_out or (f.writes and f.obstacle))
    for crossing in sensitive:  # both sides of such a reshape must see eager's strides
        sides = {family_of[crossing], family_of[argument(crossing, "input")]}
        if any(side in stuck for side in sides):
            laid_out |= sides
            stuck |= dict.fromkeys(sides)
    for family in stuck:
        _leave_in_place(module, family, restore_strides=family in laid_out)

    _Rewriter(module, [f for f in everything if f.writes and f.root not in derived.in_place]).run()
    metadata.remove_dead_nodes(graph)
    analysis.mark_constants(graph)
    return True


functionalize = Pass("functionalize", _functionalize, needs=("infer_shapes",))


def _fold_layout_queries(module: Any) -> None:
    """With the inputs' layout pinned, these have the answers that they had on the sample."""
    queries = module.graph.find_nodes(op="call_function", target=ops.is_contiguous)
    _pin_layout(module, queries)
    for node in queries:
        users = list(node.users)
        replace_by_literal(node, facts.value[node])
        for erased in (node, *(user for user in users if user.target is ops.guard)):
            module.graph.erase_node(erased)


def _pin_layout(module: Any, nodes: list[fx.Node]) -> None:
    """Hold later calls to the layout that decided what these nodes did on the sample."""
    if not nodes:
        return
    env, patterns = env_of(module), module.convention.tensor_patterns()
    for given in [n for n in module.graph.nodes if n in facts.input_index]:
        pattern = patterns[facts.input_index[given]]
        if sizes.is_static(*shape_of(given)):
            pattern.strides = metadata.of_tensor(given).stride
        else:
            pattern.dense_order = analysis.memory_order(given)
    for node in nodes:
        hold_strides(env, node)
    guard_conditions(module, refuse_pins=True)


def _leave_in_place(module: Any, family: Family, *, restore_strides: bool) -> None:
    root, members = family.root, list(family.members)
    if restore_strides and not family.is_external and metadata.is_tensor(root):
        users = list(root.users)  # other passes, and backends, are free to change the root's layout
        with building(module, before=root.next, like=root):
            members[0] = ops.laid_out(input=root, order=analysis.memory_order(root))
        for user in users:
            user.replace_input_with(root, members[0])
        family.members = members
    for member in members:
        reason = family.obstacle or "it shares memory with a tensor that changes"
        analysis.keep_in_place(member, reason)


class _Rewriter:
    def __init__(self, module: Any, families: list[Family]) -> None:
        self.module, self.families = module, families
        self.family_of = {member: family for family in families for member in family.members}
        # For each family, the nodes that hold its members' values as of now.
        self.current: dict[Family, dict[fx.Node, fx.Node]] = {family: {} for family in families}
        # What each view is a view of, and its own arguments, before any of them is rewired.
        self.views: dict[fx.Node, dict[str, Any]] = {
            member: dict(member.kwargs) for family in families for member in family.members[1:]
        }

    def run(self) -> None:
        graph = self.module.graph
        external = [family for family in self.families if family.is_external]
        for node in list(graph.nodes) if self.families else ():
            family = self.family_of.get(node)
            if node.op == "output":
                self._write_back(external, node)
            if family and node is family.root:
                self._rewire(node)
                self.current[family][node] = node
            elif family and node.target is ops.copy_:
                self._write(family, node)
            elif not family:  # views are left as they are, to be taken again when they are read
                self._rewire(node)
        for member in reversed([node for node in graph.nodes if node in self.views]):
            graph.erase_node(member)
        if external:
            self._guard_overlap(external)

    def _rewire(self, node: fx.Node) -> None:
        stale = [operand for operand in node.all_input_nodes if operand in self.family_of]
        if stale:
            with building(self.module, before=node):
                fresh = {operand: self._value(operand) for operand in stale}
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda n: fresh.get(n, n))

    def _value(self, node: fx.Node) -> fx.Node:
        if node not in self.family_of:
            return node
        current = self.current[self.family_of[node]]
        chain = []
        while node not in current:
            chain.append(node)
            node = self.views[node]["input"]
        value = current[node]
        for view in reversed(chain):
            if view.target is not ops.copy_:
                handed_back = value in derived.for_caller
                value = analysis.op_of(view)(**self.views[view] | {"input": value})
                if value in derived.unruled:  # no rule describes it, but it is what `view` was
                    metadata.set_described(value, facts.tensor_meta[view])
                    set_symbolic(value, symbolic(view))
                if handed_back:
                    analysis.reserve_for_caller(value)
                metadata.set_source(value, facts.source[view])
            current[view] = value
        return value

    def _write(self, family: Family, write: fx.Node) -> None:
        target: Any = write.kwargs["input"]
        with building(self.module, before=write):
            value = self._stored(write)
            updated = {target: value}
            while target is not family.root:
                whole = scatter.viewed(target)
                value = updated[whole] = scatter.scatter(
                    target, self._value(whole), value, self._size
                )
                target = whole
        self.current[family] = updated

    def _stored(self, write: fx.Node) -> fx.Node:
        """The source of a write as it lands: cast, broadcast, and in memory of its own."""
        source: Any = write.kwargs["src"]
        target: Any = write.kwargs["input"]
        fresh = (
            len(source.users) == 1
            and source.op == "call_function"
            and not (
                source in facts.aliases or source in derived.in_place or source in self.family_of
            )
        )
        value = self._value(source)
        shape = shape_of(target)
        if len(shape) != symbolic(value).rank or not all(map(sizes.same, shape, shape_of(value))):
            like = self._value(target)
            value = ops.expand(input=value, sizes=[self._size(like, d) for d in range(len(shape))])
            fresh = False
        if analysis.dtype_of(value) != analysis.dtype_of(target):
            value, fresh = ops.to_dtype(input=value, dtype=analysis.dtype_of(target)), True
        return value if fresh else ops.clone(input=value)

    def _size(self, tensor: fx.Node, dim: int) -> Any:
        size = shape_of(tensor)[dim]
        return size if can_read(tensor, size) else read_size(tensor, dim)

    def _write_back(self, external: list[Family], output: fx.Node) -> None:
        for family in external:
            root = family.root
            with building(self.module, before=output, like=family.writes[-1]):
                written = ops.copy_(input=root, src=self.current[family][root])
            derived.mutated.add(root)
            analysis.reserve_for_caller(written)
            self.current[family] = {
                root: written
            }  # so that a returned view is one of the real thing

    def _guard_overlap(self, external: list[Family]) -> None:
        written = [family.root for family in external]
        graph = self.module.graph
        inputs = [n for n in graph.nodes if n in facts.input_index and n not in written]
        if len(written) + len(inputs) < 2:
            return
        first = after_inputs(graph)
        for root in written:
            if root.op == "get_attr" and root is not first:
                first.prepend(root)
        while first in written:
            first = first.next
        at = external[0].writes[0]
        with building(self.module, before=first, like=at):
            ops.guard_disjoint(written=written, others=inputs, at=str(facts.source[at]))
