"""The two domains that keep an interval for every node: `interval` and `backsub`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.bounding.device import Device
from relucid.bounding.folding import FoldedNetwork
from relucid.bounding.tightening import optimised_least
from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.domains.forms import Forms
from relucid.domains.predicate import Predicate
from relucid.domains.walk import Domain, Part
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.intervals import Intervals
from relucid.ops import Affine, Coupled, Nonlinear


class IntervalDomain(Domain[None]):
    """Interval arithmetic."""

    def start(self, inputs: Predicate) -> Part[None]:
        self._intervals = Intervals(self.graph, {INPUT: inputs.low}, {INPUT: inputs.high})
        return Part(inputs, {})

    def affine(self, part: Part[None], node: Node, op: Affine) -> Part[None]:
        self._intervals.extend(node)
        return part

    def activation(self, part: Part[None], node: Node, op: Nonlinear) -> list[Part[None]]:
        self._intervals.extend(node)
        (source,) = node.sources
        return [part.with_value(node, None, op.phases(self._intervals.low[source], self._intervals.high[source]))]

    maximum = activation

    def coupled(self, part: Part[None], node: Node, op: Coupled) -> list[Part[None]]:
        self._intervals.extend(node)
        return [part]

    def least(self, part: Part[None]) -> Floats:
        return self._intervals.low[self.graph.last]


def bounds_over(graph: Graph, inputs: Predicate) -> Bounds:
    """The start of a back-substitution. Constraints count in it only if the corners are known, as it runs no LP."""
    bounds = Bounds.of_inputs(graph, (inputs.low, inputs.high), None)
    if inputs.ball or inputs.corners:
        bounds.input_set = inputs
    return bounds


class BacksubDomain(Domain[None]):
    """DeepPoly and CROWN. With `optimise`, each output's bound gets slopes of its own, by gradient ascent."""

    def __init__(self, graph: Graph, budget: Budget, optimise: bool = False) -> None:
        super().__init__(graph, budget)
        self._optimise = optimise

    def start(self, inputs: Predicate) -> Part[None]:
        self._bounds = bounds_over(self.graph, inputs)
        return Part(inputs, {})

    def affine(self, part: Part[None], node: Node, op: Affine) -> Part[None]:
        self._bounds.advance(node, self.budget)
        return part

    def activation(self, part: Part[None], node: Node, op: Nonlinear) -> list[Part[None]]:
        self._bounds.advance(node, self.budget)
        return [replace(part, phases=self._bounds.phases)]

    maximum = activation

    def coupled(self, part: Part[None], node: Node, op: Coupled) -> list[Part[None]]:
        self._bounds.advance(node, self.budget)
        return [part]

    def least(self, part: Part[None]) -> Floats:
        bounds, last, least = self._bounds, self.graph.last, self._bounds.low[self.graph.last].copy()
        folded = FoldedNetwork.of(bounds, self.budget) if self._optimise else None
        for rows in bounds.chunks(last, np.arange(self.graph.sizes[last])):
            self.budget.check()
            objective = np.equal.outer(np.arange(self.graph.sizes[last]), rows).astype(float)
            slopes, constant = bounds.linear_bound(last, objective)
            linear = Forms(slopes.T, constant, np.zeros(len(rows))).least(part.predicate, by_lp=True)
            least[rows] = np.maximum(least[rows], linear)
            if folded:
                least[rows] = np.maximum(least[rows], optimised_least(folded, rows, np.inf, Device(), self.budget))
        return least
