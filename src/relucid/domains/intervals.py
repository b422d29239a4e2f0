"""The two domains that keep an interval for every node: `interval` and `backsub`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.bounding.device import Device
from relucid.bounding.folding import FoldedNetwork
from relucid.bounding.ladder import Ladder, finished
from relucid.bounding.means import Means
from relucid.bounding.tightening import optimised_least
from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.domains.forms import Forms
from relucid.domains.predicate import Predicate
from relucid.domains.walk import Domain, ForwardDomain, Part
from relucid.graph.graph import INPUT, Graph, Node
from relucid.ops import Affine, Coupled, Nonlinear
from relucid.ops.operator import Interval, magnitude

_BYTES_PER_ELEMENT = 64  # of a back-substitution: an interval, an error term, phases and two lines


class IntervalDomain(ForwardDomain[Interval]):
    """Interval arithmetic."""

    def start(self, inputs: Predicate) -> Part[Interval]:
        return Part(inputs, {INPUT: (inputs.low, inputs.high)})

    def _enclosure(self, part: Part[Interval], node: Node) -> Interval:
        sources = [part.values[source] for source in node.sources]
        noise = node.op.noise([magnitude(source) for source in sources], self.graph.gamma)
        return node.op.enclose(sources, noise)

    def affine(self, part: Part[Interval], node: Node, op: Affine) -> Part[Interval]:
        return part.with_value(node, self._enclosure(part, node))

    def activation(self, part: Part[Interval], node: Node, op: Nonlinear) -> list[Part[Interval]]:
        (source,) = node.sources
        return [part.with_value(node, self._enclosure(part, node), op.phases(*part.values[source]))]

    maximum = activation

    def coupled(self, part: Part[Interval], node: Node, op: Coupled) -> list[Part[Interval]]:
        return [part.with_value(node, self._enclosure(part, node))]

    def least(self, part: Part[Interval]) -> Floats:
        return part.values[self.graph.last][0]


def bounds_over(graph: Graph, inputs: Predicate) -> Bounds:
    """The start of a back-substitution. Constraints count in it only if the corners are known, as it runs no LP."""
    bounds = Bounds.of_inputs(graph, (inputs.low, inputs.high), None)
    if inputs.ball or inputs.corners:
        bounds.input_set = inputs
    return bounds


class BacksubDomain(Domain[None]):
    """DeepPoly and CROWN.

    Args:
        optimise: Each output's bound gets slopes of its own, by gradient ascent.
        inner: Without it, only the outputs are substituted back, and the units' relaxations come from intervals.
        is_mirrored: The second half of the last node is the negation of the first, which saves half of the work.
    """

    def __init__(
        self,
        graph: Graph,
        budget: Budget,
        *,
        optimise: bool = False,
        inner: bool = True,
        is_mirrored: bool = False,
        cores: int = 1,
    ) -> None:
        super().__init__(graph, budget)
        self._optimise, self._inner, self._is_mirrored = optimise, inner, is_mirrored
        self._outputs = np.arange(graph.sizes[graph.last] // 2 if is_mirrored else graph.sizes[graph.last])
        self._ladder = Ladder(graph, Means.on_the_cpu(budget, cores), self._outputs)
        self._bounds: Bounds | None = None

    def walk(self, inputs: Predicate) -> Iterator[Part[None]]:
        graph, budget, inputs = self.graph, self.budget, inputs.under(self.budget)
        budget.require(_BYTES_PER_ELEMENT * sum(graph.sizes.values()))
        self._bounds = None
        if self._inner and not inputs.corners:
            self._bounds = bounds = finished(
                self._ladder.whole((inputs.low, inputs.high), inputs.ball), budget.on_stage
            )
        else:
            bounds = bounds_over(graph, inputs)
            for node in graph.nodes:
                bounds.advance(node, budget, self._inner)
            self._bounds = bounds
            bounds.tighten(graph.last, self._outputs, budget)
        yield Part(inputs, {}, bounds.phases)

    def least_so_far(self) -> Floats:
        ends = self._bounds.of(self.graph.last) if self._bounds else self._ladder.last_node
        if ends is None:
            return super().least_so_far()
        low, high = ends
        if not self._is_mirrored:
            return low.copy()
        count = len(low) // 2
        return np.append(low[:count], -high[:count])

    def least(self, part: Part[None]) -> Floats:
        """An LP raises the bounds if the inputs have constraints, and so do tuned slopes."""
        assert self._bounds
        bounds, last, least = self._bounds, self.graph.last, self.least_so_far()
        has_constraints, elements = len(part.predicate.rows) > 0, np.arange(len(least))
        if not (has_constraints or self._optimise):
            return least
        folded = FoldedNetwork.of(bounds, self.budget) if self._optimise else None
        for rows in bounds.chunks(last, elements):
            self.budget.check()
            if has_constraints:
                slopes, constant = bounds.linear_bound(last, np.equal.outer(elements, rows).astype(float))
                by_lp = Forms(slopes.T, constant, np.zeros(len(rows))).least(part.predicate, by_lp=True)
                least[rows] = np.maximum(least[rows], by_lp)
            if folded:
                least[rows] = np.maximum(least[rows], optimised_least(folded, rows, np.inf, Device(), self.budget))
        return least
