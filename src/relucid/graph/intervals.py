"""Enclosures of every node's value, with the error term that goes with each node."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from relucid.core.arrays import Floats
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops.operator import Interval, magnitude

Boxes = dict[int, Interval]  # of some nodes


@dataclass(eq=False)
class Intervals:
    """`noise` bounds, for each affine node, how far its value can be from what its float64 weights give.

    It includes the rounding of any one float64 pass through the node, forwards or backwards.
    """

    graph: Graph
    low: dict[int, Floats]
    high: dict[int, Floats]
    noise: dict[int, Floats] = field(default_factory=dict)

    @property
    def has_finite_noise(self) -> bool:
        return all(np.isfinite(noise).all() for noise in self.noise.values())

    def magnitude(self, node: int) -> Floats:
        return magnitude(self.of(node))

    def of(self, node: int) -> Interval:
        return self.low[node], self.high[node]

    def of_sources(self, node: Node) -> list[Interval]:
        return [self.of(source) for source in node.sources]

    def extend(self, node: Node) -> None:
        """Bound `node` from the intervals of its sources."""
        noise = node.op.noise([self.magnitude(source) for source in node.sources], self.graph.gamma)
        if noise is not None:
            self.noise[node.id] = noise
        self.low[node.id], self.high[node.id] = node.op.enclose(self.of_sources(node), noise)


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
        if (affine := node.op.as_affine) and affine.execution.relative == np.inf:
            return f"a sum of {affine.fan_in} terms has no error bound in {precision}"
        if affine and affine.may_wrap:
            return "bounds cannot rule out that an integer wraps around in this region"
        if (activation := node.op.as_activation) and not activation.is_defined(*intervals.of(node.sources[0])).all():
            return "bounds cannot rule out an undefined value in this region, such as the root of a negative number"
        return f"{precision} may overflow in this region"
    return None


def enclosures(nodes: Iterable[Node], boxes: Boxes, noise: Mapping[int, Floats]) -> Boxes:
    """Add these nodes to a batch of boxes, given error terms that hold in them all."""
    for node in nodes:
        boxes[node.id] = node.op.enclose([boxes[source] for source in node.sources], noise.get(node.id))
    return boxes


def enclose(graph: Graph, points: Floats, noise: Mapping[int, Floats]) -> Floats:
    """Lower bounds on the last node at each of a batch of points."""
    return enclosures(graph.nodes, {INPUT: (points, points)}, noise)[graph.last][0]
