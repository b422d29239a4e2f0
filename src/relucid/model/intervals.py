"""Enclosures of every node's value, with the error term that goes with each node."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from relucid.basics.arrays import Floats
from relucid.model.graph import INPUT, Graph, Node
from relucid.ops import Affine, Power

Boxes = dict[int, tuple[Floats, Floats]]  # of some nodes


@dataclass(eq=False)
class Intervals:
    """`noise` bounds, for each affine node, how far its value can be from what its float64 weights give.

    It includes the rounding of any one float64 pass through the node, forwards or backwards.
    """

    graph: Graph
    low: dict[int, Floats]
    high: dict[int, Floats]
    noise: dict[int, Floats] = field(default_factory=dict)

    def magnitude(self, node: int) -> Floats:
        return np.maximum(np.abs(self.low[node]), np.abs(self.high[node]))

    def extend(self, node: Node) -> None:
        """Bound `node` from the intervals of its sources."""
        boxes = [(self.low[source], self.high[source]) for source in node.sources]
        if isinstance(node.op, Affine):
            self.noise[node.id] = node.op.noise([self.magnitude(source) for source in node.sources], self.graph.gamma)
            self.low[node.id], self.high[node.id] = node.op.interval(boxes, self.noise[node.id])
        else:
            self.low[node.id], self.high[node.id] = node.op.interval(*boxes[0])


def propagate(graph: Graph, low: Floats, high: Floats) -> Intervals:
    """Plain interval arithmetic."""
    intervals = Intervals(graph, {INPUT: low}, {INPUT: high})
    for node in graph.nodes:
        intervals.extend(node)
    return intervals


def why_unbounded(intervals: Intervals, precision: str) -> str | None:
    """What stops the first node that has no finite bounds from having them, if there is one."""
    for node in intervals.graph.nodes:
        if np.isfinite(intervals.magnitude(node.id)).all():
            continue
        if isinstance(node.op, Affine) and node.op.execution.relative == np.inf:
            return f"a sum of {node.op.fan_in} terms has no error bound in {precision}"
        (source, *_) = node.sources
        if isinstance(node.op, Power) and not node.op.is_defined(intervals.low[source], intervals.high[source]).all():
            return "bounds cannot rule out a division by zero, or the root of a negative number, in this region"
        return f"{precision} may overflow in this region"
    return None


def enclosures(nodes: Iterable[Node], boxes: Boxes, noise: Mapping[int, Floats]) -> Boxes:
    """Add these nodes to a batch of boxes, given error terms that hold in them all."""
    for node in nodes:
        sources = [boxes[source] for source in node.sources]
        if isinstance(node.op, Affine):
            boxes[node.id] = node.op.interval(sources, noise[node.id])
        else:
            boxes[node.id] = node.op.interval(*sources[0])
    return boxes


def enclose(graph: Graph, points: Floats, noise: Mapping[int, Floats]) -> Floats:
    """Lower bounds on the last node at each of a batch of points."""
    return enclosures(graph.nodes, {INPUT: (points, points)}, noise)[graph.last][0]
