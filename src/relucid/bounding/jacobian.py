"""Bounds on a graph's Jacobian over a batch of regions. They are sound, rounding included, and not complete.

At a kink they cover every slope from one side to the other, so they hold almost everywhere along any line. Intervals go
forwards as *tangents* and backwards as *adjoints*, and keep signs exactly. A linear pass over the adjoints is tighter
(Shi et al., "Efficiently computing local Lipschitz constants of neural networks via bound propagation").

Every array is [element, region], or [element, column] where many columns share the only region.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from relucid.bounding.backsub import both_signs
from relucid.core.arrays import Floats, Mask
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.core.rounding import lower_or_unknown
from relucid.graph.graph import INPUT, Graph, Node
from relucid.graph.intervals import Boxes, Intervals
from relucid.ops import Activation, Affine, Coupled, Maximum
from relucid.ops.jacobians import (
    AffineJacobian,
    DiagonalJacobian,
    LinearStep,
    LocalJacobian,
    MaximumJacobian,
    TermJacobian,
    intersection,
    least_sum,
    times,
    total,
)
from relucid.ops.operator import Interval, magnitude

JUMPS = "the model jumps in this region, so it has no derivative there"

_CHUNK_CELLS = 2**17  # of one batch of columns at the widest node, so that it stays in the cache
_LEAST_CHUNK = 32


@dataclass(frozen=True, eq=False)
class Differentiated:
    """A graph, to be differentiated by the inputs that `move`. With `has_errors`, by an error in any node too."""

    graph: Graph
    move: Mask
    has_errors: bool = False

    @cached_property
    def moves(self) -> dict[int, Mask]:
        """For each node, the elements that may depend on those inputs."""
        if self.has_errors:
            return {node: np.ones(size, bool) for node, size in self.graph.sizes.items()}
        moves = {INPUT: self.move}
        for node in self.graph.nodes:
            if node.op.as_activation:
                moves[node.id] = moves[node.sources[0]]
                continue
            # Zeros are exact, so a tangent that is zero for any values of the sources comes out as zero.
            sizes = [moves[source][:, None].astype(float) for source in node.sources]
            values = {source: (0 * size - 1, 0 * size + 1) for source, size in zip(node.sources, sizes, strict=True)}
            tangent = node.by_kind(_Rules(self, values, {})).push([(-size, size) for size in sizes])
            moves[node.id] = magnitude(tangent)[:, 0] != 0
        return moves

    @cached_property
    def affine(self) -> dict[int, AffineJacobian]:
        return {node.id: AffineJacobian(tuple(map(TermJacobian, op.terms))) for node, op in self.graph.affine()}

    def check_continuous(self, intervals: Intervals) -> None:
        """Raise Undecided unless each jump is constant within these intervals, or is not moved by the inputs."""
        if self.graph.has_dynamic_steps or (self.graph.may_wrap and not intervals.has_finite_noise):
            raise Undecided(JUMPS)
        for node in self.graph.nodes:
            low, high = intervals.of(node.id)
            if not node.op.is_continuous and (self.moves[node.id] & ~(low == high)).any():
                raise Undecided(JUMPS)

    def on(self, values: Boxes, winners: Mapping[int, Mask], budget: Budget) -> JacobianBounds:
        """For regions within intervals that `check_continuous` has passed.

        Args:
            values: Bounds on the sources of each node that is not affine.
            winners: For some maxima, [unit, candidate, region]: one of these candidates wins.
        """
        rules = _Rules(self, values, winners)
        return JacobianBounds(self.graph, {node.id: node.by_kind(rules) for node in self.graph.nodes}, budget)


@dataclass(frozen=True, eq=False)
class _Rules:
    function: Differentiated
    values: Boxes
    winners: Mapping[int, Mask]

    def affine(self, node: Node, op: Affine) -> LocalJacobian:
        return self.function.affine[node.id]

    def activation(self, node: Node, op: Activation) -> LocalJacobian:
        low, high = self.values[node.sources[0]]
        least, most = op.slope_interval(low, high) if op.is_continuous else np.zeros((2, *low.shape))
        moves = self.function.moves[node.id][:, None]
        return DiagonalJacobian((np.where(moves, least, 0), np.where(moves, most, 0)))

    def maximum(self, node: Node, op: Maximum) -> LocalJacobian:
        winners = self.winners.get(node.id)
        return MaximumJacobian(op, op.may_win(*self.values[node.sources[0]]) if winners is None else winners)

    def coupled(self, node: Node, op: Coupled) -> LocalJacobian:
        return op.jacobian([self.values[source] for source in node.sources])


class Adjoints(Boxes):
    """Each node's adjoints, and the steps of the linear pass that have been made from them."""

    def __init__(self) -> None:
        self.steps: dict[int, LinearStep] = {}


@dataclass(frozen=True, eq=False)
class JacobianBounds:
    graph: Graph
    local: dict[int, LocalJacobian]
    budget: Budget

    def of_region(self, column: int) -> JacobianBounds | None:
        """Those of one region, which also take Fractions. None if some node's have no exact form."""
        local = {number: each.exactly_in(column) for number, each in self.local.items()}
        exact = {number: each for number, each in local.items() if each}
        return JacobianBounds(self.graph, exact, self.budget) if len(exact) == len(local) else None

    def tangents(self, direction: Interval) -> Boxes:
        """How fast each node changes as the inputs move in some direction within these intervals."""
        tangents = {INPUT: direction}
        for node in self.graph.nodes:
            self.budget.check()
            tangents[node.id] = self.local[node.id].push([tangents[source] for source in node.sources])
        return tangents

    def adjoints(self, weights: Floats, known: Boxes | None = None, work: float = 0) -> Adjoints:
        """The gradient of `weights` times the last node, on each node, within what is `known`.

        With some `work` to spend on each node, there must be one region. A relaxation is exact unless both its slope
        and its adjoint's sign are open, so those adjoints are then tightened.
        """
        arriving, adjoints = {self.graph.last: [(weights, weights)]}, Adjoints()

        def gather(number: int) -> None:
            own = total(arriving.pop(number))
            adjoints[number] = intersection(own, known[number]) if known else own

        for node in reversed(self.graph.nodes):
            self.budget.check()
            gather(node.id)
            if work:
                low, high = adjoints[node.id]
                self.tighten(
                    node.id, self.local[node.id].is_uncertain() & ((low < 0) & (high > 0))[:, 0], adjoints, work
                )
            for source, part in zip(node.sources, self.local[node.id].pull(adjoints[node.id]), strict=True):
                arriving.setdefault(source, []).append(part)
        gather(INPUT)
        return adjoints

    def tighten(self, node: int, is_chosen: Mask, adjoints: Adjoints, work: float) -> None:
        """Give some elements' adjoints a linear pass each, if that takes at most `work` multiplications."""
        if not 0 < 2 * is_chosen.sum() * self.graph.products <= work:
            return
        low, high = (end.copy() for end in adjoints[node])
        elements, size = np.flatnonzero(is_chosen), max(_LEAST_CHUNK, _CHUNK_CELLS // self.graph.column_cost // 2)
        for start in range(0, len(elements), size):
            some = elements[start : start + size]
            least, negated_most = self.least(node, both_signs(len(low), some), adjoints).reshape(2, -1, 1)
            low[some], high[some] = intersection((low[some], high[some]), (least, -negated_most))
        adjoints[node] = low, high

    def least(self, node: int, coefficients: Floats, adjoints: Adjoints) -> Floats:
        """For each column, a lower bound on `coefficients` times a node's adjoint, by the linear pass."""
        slopes, constants = {node: coefficients}, []
        for later in self.graph.nodes:
            if slopes.keys().isdisjoint(later.sources):
                continue
            self.budget.check()
            tangents = [
                slopes[source] if source in slopes else np.zeros((self.graph.sizes[source], coefficients.shape[1]))
                for source in later.sources
            ]
            if later.id not in adjoints.steps:
                adjoints.steps[later.id] = self.local[later.id].relaxation(adjoints[later.id])
            slopes[later.id], constant = adjoints.steps[later.id](tangents)
            constants.append(constant)
        at_the_end = slopes[self.graph.last]
        terms = np.vstack([*constants, times(adjoints[self.graph.last], (at_the_end, at_the_end))[0]])
        return lower_or_unknown(least_sum(terms))

    def doubts(self, tangents: Boxes, adjoints: Sequence[Boxes]) -> dict[int, Floats]:
        """For each nonlinear node, about how much each unit's own uncertainty widens the intervals of some slopes."""
        doubts = {}
        for node in self.graph.nodes:
            if node.op.as_affine:
                continue
            if node.op.as_maximum:
                widths = magnitude(tangents[node.id])
            else:
                sizes = [magnitude(tangents[source]) for source in node.sources]
                low, high = self.local[node.id].push([(each, each) for each in sizes])
                widths = high - low
            doubts[node.id] = np.nan_to_num(widths * sum(magnitude(each[node.id]) for each in adjoints))
        return doubts
