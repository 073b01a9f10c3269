"""Which tensors of a graph share memory, and whether their writes can be made pure."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor, fx, nn

from acc import acc_ops
from acc.ir import facts, metadata
from acc.ir.registry import Trait
from acc.torch_private import storage_of
from passes.core import analysis
from passes.prepare.scatter import is_invertible

# Whether these return a view or a copy depends on strides. For the other ops that may do either,
# it is settled by their arguments.
BY_STRIDES = (acc_ops.reshape, acc_ops.flatten, acc_ops.contiguous, acc_ops.view_as_complex)


@dataclass(eq=False)
class Family:
    """A piece of memory: the nodes that refer to it, in graph order, and the writes to it."""

    members: list[fx.Node]
    writes: list[fx.Node] = field(default_factory=list)
    obstacle: str | None = None  # why it must stay as it is, if it must

    @property
    def root(self) -> fx.Node:
        return self.members[0]

    @property
    def is_external(self) -> bool:
        return self.root.op == "get_attr" or self.root in facts.input_index


def families(module: fx.GraphModule) -> dict[fx.Node, Family]:
    family_of: dict[fx.Node, Family] = {}
    by_storage: dict[int, fx.Node] = {}
    nodes = [node for node in module.graph.nodes if node.op != "output"]
    for node in nodes:
        sources = analysis.memory_sources(node)
        if analysis.is_element(node) and sources and sources[0] not in facts.aliases:
            sources = []  # one of several fresh results is memory of its own
        if node.op == "get_attr":
            value = metadata.fetch_attribute(module, node.target)
            if isinstance(value, Tensor) and (storage := storage_of(value)) is not None:
                sources = (
                    [twin] if (twin := by_storage.setdefault(id(storage), node)) is not node else []
                )
        if node in facts.tensor_meta:
            _join(node, [family_of[source] for source in sources], family_of)
        _note_effects(node, family_of)
    if any(node.op == "call_module" and node not in facts.check for node in nodes):
        _protect_from_leaves(module, nodes, family_of)
    return family_of


def _join(node: fx.Node, joined: list[Family], family_of: dict[fx.Node, Family]) -> None:
    family, *others = dict.fromkeys(joined or [Family([])])
    for other in others:
        family.members += other.members
        family.writes += other.writes
        family_of.update(dict.fromkeys(other.members, family))
    family.members.append(node)
    family_of[node] = family
    if others or (joined and not (is_invertible(node) or node.target is acc_ops.expand)):
        family.obstacle = _cannot_be_undone(node)


def _cannot_be_undone(view: fx.Node) -> str:
    return f"{metadata.target_name(view)} shares the memory in a way that cannot be undone"


def _expansion_behind(write: fx.Node) -> fx.Node | None:
    """An expanded view can be taken again after a write, but no write can go back through it."""
    view: fx.Node = analysis.argument(write, "input")
    while view.target is not acc_ops.expand:
        if view.target is acc_ops.copy_ or not (sources := analysis.memory_sources(view)):
            return None
        view = sources[0]
    return view


def _note_effects(node: fx.Node, family_of: dict[fx.Node, Family]) -> None:
    if node.target is acc_ops.copy_:
        family_of[node].writes.append(node)
        if expansion := _expansion_behind(node):
            family_of[node].obstacle = _cannot_be_undone(expansion)
    elif node in facts.writes:
        for operand in node.all_input_nodes:
            if family := family_of.get(operand):
                family.writes.append(node)
                family.obstacle = f"{metadata.target_name(node)} may write to it"


def _protect_from_leaves(
    module: fx.GraphModule, nodes: list[fx.Node], family_of: dict[fx.Node, Family]
) -> None:
    """A leaf module reads and writes its own tensors without being handed them."""
    leaves = [node for node in nodes if node.op == "call_module" and node not in facts.check]
    writers = [leaf for leaf in leaves if leaf in facts.writes]
    for node in nodes:
        if node.op == "get_attr" and (family := family_of.get(node)):
            family.obstacle = "a leaf module may use it too"
            if not isinstance(metadata.fetch_attribute(module, node.target), nn.Parameter):
                family.writes += writers


def reads_layout(node: fx.Node) -> bool:
    return bool(metadata.traits(node) & Trait.READS_STRIDES)


def layout_dependent(module: fx.GraphModule) -> list[fx.Node]:
    """The nodes that would do something else if their input had other strides."""
    nodes = module.graph.nodes
    writes = any(node.target is acc_ops.copy_ or node in facts.writes for node in nodes)
    crossings = decided_by_strides(module.graph, families(module)) if writes else []
    return [*filter(reads_layout, nodes), *crossings]


def decided_by_strides(graph: fx.Graph, family_of: dict[fx.Node, Family]) -> list[fx.Node]:
    """The reshapes for which it matters whether they copy: a write on one side is followed by a
    read on the other."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    parent: dict[fx.Node, fx.Node] = {}
    root: dict[fx.Node, fx.Node] = {}
    kin: dict[fx.Node, list[fx.Node]] = {}  # all that could share a root's memory
    for node in family_of:
        may_copy = node.target in BY_STRIDES
        sources = [analysis.argument(node, "input")] if may_copy else analysis.memory_sources(node)
        if sources:
            parent[node] = sources[0]
        root[node] = root[parent[node]] if sources else node
        kin.setdefault(root[node], []).append(node)

    def last_read(side: list[fx.Node], crossing: fx.Node) -> float:
        if any(node.op == "get_attr" or node in facts.input_index for node in side):
            return float("inf")
        return max((position[u] for n in side for u in n.users if u is not crossing), default=-1)

    def first_write(side: list[fx.Node], after: fx.Node) -> float:
        writes = (u for n in side for u in n.users if _writes_to(u, n))
        return min(
            (position[u] for u in writes if position[u] > position[after]), default=float("inf")
        )

    found = []
    for members in kin.values():
        if any(family_of[node].writes for node in members):
            for crossing in (node for node in members if node.target in BY_STRIDES):
                below = {crossing}
                for node in members:
                    if parent.get(node) in below:
                        below.add(node)
                sides = [n for n in members if n in below], [n for n in members if n not in below]
                if any(
                    first_write(a, crossing) < last_read(b, crossing)
                    for a, b in (sides, sides[::-1])
                ):
                    found.append(crossing)
    return found


def _writes_to(node: fx.Node, target: fx.Node) -> bool:
    return node.kwargs["input"] is target if node.target is acc_ops.copy_ else node in facts.writes
