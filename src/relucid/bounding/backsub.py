"""Back-substitution (CROWN, DeepPoly): replace each node by linear bounds in its sources, all the way to the inputs.

It is sound, rounding included, and not complete.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.rounding import TINY, lower_or_unknown
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.intervals import Intervals
from relucid.ops import Activation, Affine, Nonlinear
from relucid.ops.affine import AffineStep
from relucid.ops.operator import BackwardStep, open_units
from relucid.spec.ball import Ball
from relucid.spec.convex import ConvexSet

_CHUNK_CELLS = 2**19  # of one batch at the widest node: large enough for BLAS, small enough for the cache
_LEAST_CHUNK = 8
_FEW_MARGINS = 32  # so many are all tightened, even those that intervals settle
_SPARSE_FROM_CELLS = 2**26  # of all batches together; below that, loading SciPy takes longer than it saves
_SPARSE_SHARE = 0.03  # of the inputs that an element depends on


@dataclass(eq=False)
class Bounds(Intervals):
    """Intervals, the phases that each nonlinear unit can have, and the linear bounds that follow from them."""

    phases: dict[int, Mask] = field(default_factory=dict)
    steps: dict[int, BackwardStep] = field(default_factory=dict)
    underflow: float = TINY  # a coefficient that underflows is off by less than TINY, times a node's magnitude
    input_set: ConvexSet | None = None  # if the inputs are confined to less than their box
    allows_sparse: bool = True  # whether every step can pull sparse coefficients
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
        if inner and not self.exact_by_intervals.issuperset(node.sources):
            for source, elements in zip(node.sources, node.op.worth_tightening(self.of_sources(node)), strict=True):
                if len(elements) and source not in self.exact_by_intervals:
                    self.tighten(source, elements, budget)
        self.extend(node)
        if known:
            self.low[node.id] = np.maximum(self.low[node.id], known.low[node.id])
            self.high[node.id] = np.minimum(self.high[node.id], known.high[node.id])
        self._add_step(node)
        self._note_exactness(node)

    def _note_exactness(self, node: Node) -> None:
        """Intervals are exact for one operator on a box, and for an activation of anything that they are exact for."""
        if self.input_set is not None or len(node.sources) > 1 or node.op.as_coupled:
            return
        (source,), affine, activation = node.sources, node.op.as_affine, node.op.as_activation
        if source in self.boxes or (activation and source in self.exact_by_intervals):
            self.exact_by_intervals.add(node.id)
        if source in self.boxes and (activation or (affine and affine.fan_in == 1)):
            self.boxes.add(node.id)

    def as_affine(self, node: int) -> Affine | None:
        """The affine operator that a node is within these bounds, give or take its `noise`, if it has no phases."""
        step = self.steps.get(node)
        return step.op if isinstance(step, AffineStep) else None

    def linear_bound(self, node: int, coefficients: Floats) -> tuple[Floats, Floats]:
        """Linear lower bounds on weighted sums of a node's elements.

        `coefficients` is [element, sum]. The result is slopes as [input, sum], and a constant for each sum.
        """
        pending, total = {node: coefficients}, np.full(coefficients.shape[1], -self.underflow)
        for current in reversed(self.graph.nodes):
            if current.id in pending:
                pulled, constant = self.steps[current.id].pull(pending.pop(current.id))
                total += constant
                for source, part in zip(current.sources, pulled, strict=True):
                    pending[source] = pending[source] + part if source in pending else part
        return pending[INPUT], total

    def least(self, node: int, coefficients: Floats) -> tuple[Floats, Floats]:
        """The least values of `linear_bound`'s functions over the inputs, and their slopes."""
        slopes, constant = self.linear_bound(node, coefficients)
        return lower_or_unknown(constant + self.inputs.quick_least(slopes.T, 4 * self.graph.gamma)), slopes

    def chunks(self, node: int, elements: Indices, density: float = 1.0) -> list[Indices]:
        """Elements of a node in batches, with neighbours together."""
        if affine := self.as_affine(node):
            elements = elements[np.argsort(affine.terms[0].map.places(elements), kind="stable")]
        size = max(_LEAST_CHUNK, int(_CHUNK_CELLS / density) // self.graph.column_cost // 2)
        return [elements[start : start + size] for start in range(0, len(elements), size)]

    def tighten(self, node: int, elements: Indices, budget: Budget) -> None:
        """Narrow the intervals of some elements of a node, in place."""
        density = self._density(node, elements)
        for some in self.chunks(node, elements, density):
            budget.check()
            signs = _both_signs(self.graph.sizes[node], some, is_sparse=density < 1)
            lower, negated_upper = self.least(node, signs)[0].reshape(2, -1)
            self.low[node][some] = np.maximum(self.low[node][some], lower)
            self.high[node][some] = np.minimum(self.high[node][some], -negated_upper)

    def _density(self, node: int, elements: Indices) -> float:
        """The share of the inputs that these elements see, if it pays to keep their coefficients sparse; else 1.

        On a large image each sees a small patch, so full columns would make the time grow with the area squared.
        """
        is_large = 2 * len(elements) * self.graph.column_cost >= _SPARSE_FROM_CELLS
        if not (is_large and self.allows_sparse and self.input_set is None):
            return 1.0
        trial = _both_signs(self.graph.sizes[node], elements[:: len(elements) // 4 + 1], is_sparse=False)
        share = max(np.mean(self.linear_bound(node, trial)[0] != 0), 1e-3)
        return float(share) if share < _SPARSE_SHARE else 1.0

    def _add_step(self, node: Node) -> None:
        self.underflow += TINY * float(self.magnitude(node.id).sum())
        relaxed = node.op.linear_bounds(
            self.of_sources(node), self.of(node.id), self.noise.get(node.id), self.graph.gamma
        )
        self.steps[node.id], self.noise[node.id] = relaxed.step, relaxed.noise
        if relaxed.phases is not None:
            self.phases[node.id] = relaxed.phases


def _both_signs(size: int, elements: Indices, is_sparse: bool) -> Any:
    """A column for each element, and then one for each one's negation."""
    values, rows, columns = np.repeat([1.0, -1.0], len(elements)), np.tile(elements, 2), np.arange(2 * len(elements))
    if is_sparse:
        from scipy.sparse import csc_array

        return csc_array((values, (rows, columns)), shape=(size, len(columns)))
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


def is_convex_in_pieces(op: Activation) -> bool:
    """Whether an activation is the largest of some lines, as ReLU, LeakyReLU and Abs are."""
    pieces = op.as_pieces
    return pieces is not None and op.is_continuous and list(pieces.slopes) == sorted(pieces.slopes)


def back_substitute(
    graph: Graph,
    box: tuple[Floats, Floats],
    ball: Ball | None,
    budget: Budget,
    *,
    inner: bool = True,
    known: Intervals | None = None,
) -> Bounds:
    """Bounds on every node of a graph that ends in margins, within those that are `known` already.

    Without `inner`, only the margins get more than interval arithmetic.
    """
    bounds = Bounds.of_inputs(graph, box, ball)
    for node in graph.nodes:
        bounds.advance(node, budget, inner, known)
    # A margin that intervals settle needs no more, and there may be thousands.
    is_undecided = (bounds.low[graph.last] <= 0) & (bounds.high[graph.last] >= 0)
    margins = np.arange(len(is_undecided)) if len(is_undecided) <= _FEW_MARGINS else np.flatnonzero(is_undecided)
    bounds.tighten(graph.last, margins, budget)
    return bounds
