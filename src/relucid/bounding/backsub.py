"""Back-substitution (CROWN, DeepPoly): replace each node by linear bounds in its sources, all the way to the inputs.

It is sound, rounding included, and not complete.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.rounding import TINY, lower_or_unknown
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.intervals import Intervals
from relucid.graph.network import Elements
from relucid.ops import Affine, Nonlinear
from relucid.ops.affine import AffineStep
from relucid.ops.coupled import between_planes
from relucid.ops.operator import BackwardStep, Interval, open_units
from relucid.spec.ball import Ball
from relucid.spec.convex import ConvexSet

if TYPE_CHECKING:
    from relucid.ops.product import Product

_CHUNK_CELLS = 2**19  # of one batch at the widest node: large enough for BLAS, small enough for the cache
_LEAST_CHUNK = 8
_QUICK_ELLIPSOIDS = 2**30  # multiplications to pair each row's ellipsoid with each column's; more may take
_ELLIPSOIDS_SHARE = 0.1  # this share of what tightening the factors does
_LEAST_TERMS_FOR_ELLIPSOIDS = 4  # in fewer dimensions, an ellipsoid is hardly smaller than its box


class Relations(NamedTuple):
    """Inequalities in a graph: in row r, the `weights` times the `elements` add up to at least `least[r]`."""

    rows: Indices  # [term]
    elements: Elements  # [term]
    weights: Floats  # [term]
    least: Floats  # [row]


@dataclass(eq=False)
class Bounds(Intervals):
    """Intervals, the phases that each nonlinear unit can have, and the linear bounds that follow from them."""

    phases: dict[int, Mask] = field(default_factory=dict)
    steps: dict[int, BackwardStep] = field(default_factory=dict)
    planes: dict[int, Affine] = field(default_factory=dict)  # around products, from more than their intervals
    open_products: frozenset[int] = frozenset()  # whose planes `branch` tunes, and whose factors it splits
    relations: tuple[Relations, ...] = ()  # that hold all over the region, and that the LP cannot derive
    underflow: float = TINY  # a coefficient that underflows is off by less than TINY, times a node's magnitude
    input_set: ConvexSet | None = None  # if the inputs are confined to less than their box
    is_read: dict[int, Mask] = field(default_factory=dict)  # by the last node, where that is not all elements
    exact_by_intervals: set[int] = field(default_factory=lambda: {INPUT})  # nodes that no tightening improves
    boxes: set[int] = field(default_factory=lambda: {INPUT})  # nodes whose elements vary independently

    @staticmethod
    def of_inputs(graph: Graph, box: tuple[Floats, Floats], ball: Ball | None) -> Bounds:
        """Bounds that have yet to `advance` through the graph's nodes."""
        input_set = None if ball is None else ConvexSet(*box, ball=ball)
        bounds = Bounds(graph, {INPUT: box[0]}, {INPUT: box[1]}, input_set=input_set)
        bounds.underflow += TINY * float(bounds.magnitude(INPUT).sum())
        return bounds

    @property
    def inputs(self) -> ConvexSet:
        return ConvexSet(*self.of(INPUT)) if self.input_set is None else self.input_set

    @property
    def ball(self) -> Ball | None:
        return self.inputs.ball

    def continued_on(self, graph: Graph) -> Bounds:
        """A copy that can advance through another ending of the same graph. It shares the arrays."""
        return replace(
            self,
            graph=graph,
            low=dict(self.low),
            high=dict(self.high),
            noise=dict(self.noise),
            phases=dict(self.phases),
            steps=dict(self.steps),
            planes=dict(self.planes),
            exact_by_intervals=set(self.exact_by_intervals),
            boxes=set(self.boxes),
        )

    @property
    def is_empty(self) -> bool:
        """Whether some interval is crossed, which refutes the condition under which the `known` bounds hold."""
        return any((self.low[node] > self.high[node]).any() for node in self.low)

    def advance(self, node: Node, budget: Budget, inner: bool = True, known: Intervals | None = None) -> None:
        """Bound the next node, within what is `known`. With `inner`, first tighten what decides its phases."""
        budget.check()
        if inner:
            for source, elements in self.worth_tightening(node):
                self.tighten(source, elements, budget)
        self.extend(node)
        if known and node.id in known.low:
            self.low[node.id] = np.maximum(self.low[node.id], known.low[node.id])
            self.high[node.id] = np.minimum(self.high[node.id], known.high[node.id])
        if isinstance(known, Bounds) and node.id in known.planes:
            self.planes.setdefault(node.id, known.planes[node.id])
        self._add_step(node)
        self._note_exactness(node)

    def worth_tightening(self, node: Node) -> list[tuple[int, Indices]]:
        """Some sources of the next node, each with the elements whose intervals decide how tight its planes are."""
        is_plain_sum = (affine := node.op.as_affine) and not affine.spelt_product
        if is_plain_sum or self.exact_by_intervals.issuperset(node.sources):
            return []
        chosen = []
        for source, elements in zip(node.sources, node.op.worth_tightening(self.of_sources(node)), strict=True):
            if source in self.is_read:
                elements = elements[self.is_read[source][elements]]
            if len(elements) and source not in self.exact_by_intervals:
                chosen.append((source, elements))
        return chosen

    def product_worth_ellipsoids(self, node: Node) -> Product | None:
        """The operator of the next node, if ellipsoids around its factors may give it thinner planes."""
        if (op := product_that_suits_ellipsoids(self.graph, node)) is None:
            return None
        do_both_vary = all(len(elements) for elements in op.worth_tightening(self.of_sources(node)))
        return op if do_both_vary else None

    def narrow(self, node: int, elements: Indices | slice, ends: Interval) -> None:
        """Take in other bounds on some elements of a node, in place."""
        self.low[node][elements] = np.maximum(self.low[node][elements], ends[0])
        self.high[node][elements] = np.minimum(self.high[node][elements], ends[1])

    def _note_exactness(self, node: Node) -> None:
        """Intervals are exact for one operator on a box, and for an activation of anything that they are exact for."""
        if self.input_set is not None or len(node.sources) > 1 or node.op.as_coupled:
            return
        (source,), affine, activation = node.sources, node.op.as_affine, node.op.as_activation
        if source in self.boxes or (activation and source in self.exact_by_intervals):
            self.exact_by_intervals.add(node.id)
        if source in self.boxes and (activation or (affine and _only_rearranges(affine))):
            self.boxes.add(node.id)

    def as_affine(self, node: int) -> Affine | None:
        """The affine operator that a node is within these bounds, give or take its `noise`, if it has no phases."""
        step = self.steps.get(node)
        return step.op if isinstance(step, AffineStep) else None

    def plain_step(self, node: int) -> AffineStep:
        """The tightest operator and error term for a node that has no phases."""
        step = self.steps[node]
        assert isinstance(step, AffineStep)
        return step.plain

    def linear_bound(self, node: int, coefficients: Floats) -> tuple[Floats, Floats]:
        """Linear lower bounds on weighted sums of a node's elements.

        `coefficients` is [element, sum]. The result is slopes as [input, sum], and a constant for each sum.
        """
        total = np.full(coefficients.shape[1], -self.underflow)
        for _, arrived, constant in self.substituting(node, coefficients):
            total, slopes = total + constant, arrived
        return slopes, total

    def substituting(self, node: int, coefficients: Floats) -> Iterator[tuple[int, Floats, Floats | float]]:
        """Each node on the way to the inputs, with the coefficients that arrive there and the constant that it adds."""
        pending = {node: coefficients}
        for current in reversed(self.graph.nodes):
            if current.id in pending:
                arrived = pending.pop(current.id)
                pulled, constant = self.steps[current.id].pull(arrived)
                yield current.id, arrived, constant
                for source, part in zip(current.sources, pulled, strict=True):
                    pending[source] = pending[source] + part if source in pending else part
        yield INPUT, pending[INPUT], 0.0

    def least(self, node: int, coefficients: Floats) -> tuple[Floats, Floats]:
        """The least values of `linear_bound`'s functions over the inputs, and their slopes."""
        slopes, constant = self.linear_bound(node, coefficients)
        return lower_or_unknown(constant + self.inputs.quick_least(slopes.T, 4 * self.graph.gamma)), slopes

    def chunks(self, node: int, elements: Indices) -> list[Indices]:
        """Elements of a node in batches, with neighbours together."""
        if affine := self.as_affine(node):
            elements = elements[np.argsort(affine.terms[0].map.places(elements), kind="stable")]
        size = max(_LEAST_CHUNK, _CHUNK_CELLS // self.graph.column_cost // 2)
        return [elements[start : start + size] for start in range(0, len(elements), size)]

    def tighten(self, node: int, elements: Indices, budget: Budget) -> None:
        """Narrow the intervals of some elements of a node, in place."""
        for some in self.chunks(node, elements):
            budget.check()
            lower, negated_upper = self.least(node, both_signs(self.graph.sizes[node], some))[0].reshape(2, -1)
            self.narrow(node, some, (lower, -negated_upper))

    def _add_step(self, node: Node) -> None:
        self.underflow += TINY * float(self.magnitude(node.id).sum())
        relaxed = node.op.linear_bounds(
            self.of_sources(node), self.of(node.id), self.noise.get(node.id), self.graph.gamma
        )
        if node.id in self.planes:
            offered = between_planes(self.planes[node.id], self.of_sources(node), self.graph.gamma)
            if offered.noise.sum() < relaxed.noise.sum():
                relaxed = offered
        self.steps[node.id], self.noise[node.id] = relaxed.step, relaxed.noise
        if relaxed.phases is not None:
            self.phases[node.id] = relaxed.phases


def product_that_suits_ellipsoids(graph: Graph, node: Node) -> Product | None:
    """A node's operator, if it is a matrix product whose sums are long enough for ellipsoids, and not too long."""
    op = node.op.as_product
    if op is None or op.terms < _LEAST_TERMS_FOR_ELLIPSOIDS:
        return None
    of_factors = (op.left.index.size + op.right.index.size) * graph.products  # a column for each element
    return None if op.count * op.terms**2 > max(_QUICK_ELLIPSOIDS, _ELLIPSOIDS_SHARE * of_factors) else op


def _only_rearranges(op: Affine) -> bool:
    """Whether each output depends on one element of the source, and no two on the same."""
    linear = op.terms[0].map
    if linear.is_diagonal or op.fan_in != 1:
        return linear.is_diagonal
    links = linear.with_weights((linear.weights != 0).astype(float))
    return bool(links.apply_transpose(np.ones((op.size, 1))).max() <= 1)


def both_signs(size: int, elements: Indices) -> Floats:
    """A column for each element, and then one for each one's negation."""
    values, rows, columns = np.repeat([1.0, -1.0], len(elements)), np.tile(elements, 2), np.arange(2 * len(elements))
    signs = np.zeros((size, len(columns)))
    signs[rows, columns] = values
    return signs


def unsettled_arguments(op: Nonlinear, low: Floats, high: Floats, allowed: Mask | None = None) -> Indices:
    """The elements of a nonlinear node's source whose bounds decide the phases that are still open."""
    phases = op.phases(low, high)
    if allowed is not None:
        phases = phases & allowed
    maximum = op.as_maximum
    return maximum.contenders(phases) if maximum else open_units(phases)
