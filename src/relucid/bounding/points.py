"""A graph on a batch of points, with error bounds as narrow as float64 allows.

Such bounds widen by about a digit at every layer, so each node pays only for the rounding of its own sums, and not for
that of a pass through the graph. Sums of known whole numbers stay exact, so that a comparison of classes can be a tie.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.core.rounding import gamma, lower_or_unknown
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.integer_nodes import keeps_integers
from relucid.ops import Activation, Affine, Coupled, Maximum
from relucid.ops.coupled import centre_and_radius
from relucid.ops.operator import Interval

_LARGEST_EXACT_SUM = 2.0**11  # every float type holds the whole numbers up to here


@dataclass(frozen=True, eq=False)
class _Estimates:
    """Each true value is within `radius` of `centre`. Both are [element, point]."""

    centre: Floats
    radius: Floats

    @staticmethod
    def of_interval(interval: Interval) -> _Estimates:
        (low, high), (centre, radius) = interval, centre_and_radius(interval)
        return _Estimates(np.where(low == high, low, centre), np.where(low == high, 0, radius))

    @property
    def interval(self) -> Interval:
        centre, is_exact = self.centre, self.radius == 0
        low, high = np.nextafter(centre - self.radius, -np.inf), np.nextafter(centre + self.radius, np.inf)
        return np.where(is_exact, centre, low), np.where(is_exact, centre, high)

    @cached_property
    def magnitude(self) -> Floats:
        """[element]: the greatest at any point."""
        return (np.abs(self.centre) + self.radius).max(axis=1)

    def whole_sizes(self) -> Floats:
        """The size of each known whole number, and too large a size for the others."""
        is_whole = (self.radius == 0) & (self.centre == np.rint(self.centre))
        return np.where(is_whole, np.abs(self.centre), 2 * _LARGEST_EXACT_SUM)


class _PointRules:
    """The rule for each kind of operator."""

    def __init__(self, inputs: _Estimates) -> None:
        self.values = {INPUT: inputs}

    def affine(self, node: Node, op: Affine) -> _Estimates:
        sources = [self.values[source] for source in node.sources]
        noise = op.noise([each.magnitude for each in sources], gamma(op.fan_in + len(op.terms)))
        radius = op.spread([each.radius for each in sources]) + noise[:, None]
        if keeps_integers(op) and np.isfinite(noise).all():
            sizes = op.spread([each.whole_sizes() for each in sources]) + np.abs(op.bias.value)[:, None]
            radius[sizes <= _LARGEST_EXACT_SUM] = 0
        return _Estimates(op.evaluate(*(each.centre for each in sources)), radius)

    def activation(self, node: Node, op: Activation) -> _Estimates:
        source = self.values[node.sources[0]]
        if op.is_relu:
            is_dead = source.centre <= -source.radius
            return _Estimates(op.evaluate(source.centre), np.where(is_dead, 0, source.radius))
        return _Estimates.of_interval(op.enclose([source.interval], None))

    def maximum(self, node: Node, op: Maximum) -> _Estimates:
        source = self.values[node.sources[0]]
        return _Estimates(op.evaluate(source.centre), op.evaluate(source.radius))

    def coupled(self, node: Node, op: Coupled) -> _Estimates:
        sources, product = [self.values[source] for source in node.sources], op.as_product
        noise = op.noise(
            [each.magnitude for each in sources], gamma(2 * (product.terms if product else op.longest_sum))
        )
        if not product:
            return _Estimates.of_interval(op.enclose([each.interval for each in sources], noise))
        assert noise is not None
        x, y = sources
        moved = op.evaluate(x.radius, np.abs(y.centre) + y.radius) + op.evaluate(np.abs(x.centre), y.radius)
        return _Estimates(op.evaluate(x.centre, y.centre), moved + 2 * noise[:, None])


def lower_bounds_at(graph: Graph, points: Interval, budget: Budget) -> Floats:
    """[element, point] of the last node. The points are [input, point], each between two neighbouring floats.

    They share each node's error term. So if some node has no finite bounds at one, all get minus infinity.
    """
    low, high = points
    rules = _PointRules(_Estimates(low, high - low))
    for node in graph.nodes:
        budget.check()
        own = rules.values[node.id] = node.by_kind(rules)
        if not np.isfinite(own.radius).all():
            return np.full((graph.sizes[graph.last], low.shape[1]), -np.inf)
        for source in graph.last_read_by(node):
            del rules.values[source]
    return lower_or_unknown(rules.values[graph.last].interval[0])
