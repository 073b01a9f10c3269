"""A graph drawn as a version history is: one row a node, and a lane for each live value.

Unlike a free layout, it stays narrow and readable at thousands of nodes.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence

from torch import fx

ROW = 22  # pixels, as in page.css
_LANE, _MARGIN, _MAX_LANES = 11, 10, 12


def lanes_svg(rows: Sequence[fx.Node]) -> str:
    """The edges among `rows`, to stand at their left."""
    row_of = {node: row for row, node in enumerate(rows)}
    last_use = {
        n: max((row_of.get(u, row_of[n]) for u in n.users), default=row_of[n]) for n in rows
    }
    lane_of: dict[fx.Node, int] = {}
    free: list[int] = []
    fresh = itertools.count()
    paths, dots = [], []

    def point(node: fx.Node) -> tuple[int, int]:
        return _MARGIN + _LANE * min(lane_of[node], _MAX_LANES - 1), ROW * row_of[node] + ROW // 2

    for row, node in enumerate(rows):
        operands = [operand for operand in node.all_input_nodes if operand in row_of]
        for operand in operands:
            if last_use[operand] == row:
                heapq.heappush(free, lane_of[operand])
        lane_of[node] = heapq.heappop(free) if free else next(fresh)
        if last_use[node] == row:
            heapq.heappush(free, lane_of[node])
        x, y = point(node)
        for operand in operands:
            from_x, from_y = point(operand)
            bend = f"V{y - ROW // 2}Q{from_x} {y} {x} {y}"
            paths.append(f'<path class="l{lane_of[operand] % 4}" d="M{from_x} {from_y}{bend}"/>')
        dots.append(f'<circle class="l{lane_of[node] % 4}" cx="{x}" cy="{y}" r="3"/>')
    width = 2 * _MARGIN + _LANE * (min(next(fresh), _MAX_LANES) - 1)
    return f'<svg width="{width}" height="{ROW * len(rows)}">{"".join(paths + dots)}</svg>'
