"""Decide a node of the phase tree in rational arithmetic.

The variables are the inputs and the outputs of open units; everything else is substituted away. Constraints are
added only when the current solution breaks them, so a zero margin that few units explain costs little.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.errors import Undecided
from relucid.graph.graph import INPUT, Node
from relucid.graph.rational import Element, substituted
from relucid.ops import Maximum, Piecewise
from relucid.ops.curve import NOT_EXACT
from relucid.search import heuristics
from relucid.search.context import Context
from relucid.solvers.simplex import Simplex
from relucid.spec.ball import Ball

_ONE = Fraction(1)


class Refuted(NamedTuple):
    """No input has these phases and meets the margins: these multiples of cuts add up to a contradiction."""

    conflict: list[tuple[Cut, Fraction]]


class Unsettled:
    """The relaxation of the open units has a solution that the network does not."""


class Cut(NamedTuple):
    """The sum of `terms` is at most `limit`."""

    terms: list[tuple[Element, Fraction]]
    limit: Fraction
    strict: bool = False


def between(terms: list[tuple[Element, Fraction]], low: float | Fraction, high: float | Fraction) -> Iterator[Cut]:
    if low != -math.inf:
        yield Cut([(element, -weight) for element, weight in terms], -Fraction(low))
    if high != math.inf:
        yield Cut(terms, Fraction(high))


def _tangent(ball: Ball, outside: Array) -> Cut:
    """A plane that the ball lies behind, facing a point outside it."""
    weights, limit = ball.exact_plane(outside)
    return Cut([((INPUT, i), weight) for i, weight in enumerate(weights)], limit)


class _ExactNode:
    def __init__(self, context: Context, bounds: Bounds, phases: Mapping[int, Mask], start: Floats) -> None:
        self.problem, self.bounds, self.budget, self.phases = context.problem, bounds, context.budget, phases
        self.simplex: Simplex[Element] = Simplex(context.budget)
        self.start = [
            self.problem.box.nearest(i, Fraction(value)) for i, value in enumerate(np.nan_to_num(start).tolist())
        ]

    def require(self, cut: Cut) -> None:
        self.budget.check()
        terms, constant = substituted(self.problem.graph, self.phases, cut.terms)
        for element in terms:
            if element not in self.simplex:
                self._declare(element)
        self.simplex.require(terms, cut.limit - constant, cut.strict, cut)

    def _declare(self, element: Element) -> None:
        (node, index), box = element, self.problem.box
        if node == INPUT:
            self.simplex.declare(element, self.start[index])
            cuts = [
                Cut([(element, _ONE)], box.upper[index], index in box.open_upper),
                Cut([(element, -_ONE)], -box.lower[index], index in box.open_lower),
            ]
        else:
            cuts = list(between([(element, _ONE)], self.bounds.low[node][index], self.bounds.high[node][index]))
        for cut in cuts:
            self.simplex.require(dict(cut.terms), cut.limit, cut.strict, cut)

    def broken_cuts(self, inputs: Array, solution: Mapping[Element, Fraction]) -> Iterator[Cut]:
        """Walk the graph as the solution sees it, and give the constraints that it breaks."""
        values = {INPUT: inputs}
        for node in self.problem.graph.nodes:
            self.budget.check()
            values[node.id] = node.op.evaluate(*(values[source][:, None] for source in node.sources))[:, 0]
            if node.op.as_affine:
                continue
            relaxed = [unit for owner, unit in solution if owner == node.id]
            values[node.id][relaxed] = [solution[node.id, unit] for unit in relaxed]
            if (pieces := node.op.as_pieces) and pieces.is_continuous:
                cuts = self._activation_cuts(node, pieces, values, relaxed)
            elif maximum := node.op.as_maximum:
                cuts = self._maximum_cuts(node, maximum, values, relaxed)
            else:
                raise Undecided(NOT_EXACT)
            yield from (cut for cut in cuts if sum(w * values[owner][i] for (owner, i), w in cut.terms) > cut.limit)

    def _activation_cuts(
        self, node: Node, op: Piecewise, values: dict[int, Array], relaxed: list[int]
    ) -> Iterator[Cut]:
        (source,), phases = node.sources, self.phases[node.id]
        low, high = op.narrow(self.bounds.low[source], self.bounds.high[source], phases)
        fixed = np.flatnonzero(phases.sum(axis=1) == 1)
        slopes, intercepts = op.piece(phases[fixed].argmax(axis=1), values[source])
        values[node.id][fixed] = slopes * values[source][fixed] + intercepts
        is_outside = (values[source] < low.astype(object)) | (values[source] > high.astype(object))
        for unit in np.flatnonzero(is_outside).tolist():
            yield from between([((source, unit), _ONE)], low[unit], high[unit])
        for unit in relaxed:
            if math.isfinite(low[unit]) and math.isfinite(high[unit]) and low[unit] < high[unit]:
                ends = np.array([Fraction(low[unit]), Fraction(high[unit])], dtype=object)
                chord = np.diff(op.evaluate(ends))[0] / (ends[1] - ends[0])
                for slope in (*map(Fraction, op.slopes), chord):
                    (least,), (most,) = op.offset_range(slope, ends[:1], ends[1:])
                    yield from between([((node.id, unit), _ONE), ((source, unit), -slope)], least, most)

    def _maximum_cuts(self, node: Node, op: Maximum, values: dict[int, Array], relaxed: list[int]) -> Iterator[Cut]:
        (source,), phases = node.sources, self.phases[node.id]
        fixed = np.flatnonzero(phases.sum(axis=1) == 1)
        values[node.id][fixed] = values[source][op.groups[fixed, phases[fixed].argmax(axis=1)]]
        for unit, place in np.argwhere(values[source][op.groups] > values[node.id][:, None]).tolist():
            yield Cut([((source, int(op.groups[unit, place])), _ONE), ((node.id, unit), -_ONE)], Fraction(0))


def decide_exactly(
    context: Context, bounds: Bounds, phases: Mapping[int, Mask], required: Indices, start: Floats
) -> Refuted | Unsettled | list[Fraction]:
    """Decide whether the required margins can be met with these phases. A list is an input that meets them.

    With no open unit, only a ball can leave the answer Unsettled.
    """
    problem, node = context.problem, _ExactNode(context, bounds, phases, start)
    cuts = [Cut([((problem.graph.last, m), _ONE)], Fraction(0), bool(problem.strict[m])) for m in required.tolist()]
    tangents, count = itertools.count(), 0
    while cuts:
        count += len(cuts)
        for cut in cuts:
            node.require(cut)
        solution = node.simplex.solve()
        if solution is None:
            return Refuted(node.simplex.conflict)
        point = [solution.get((INPUT, index), value) for index, value in enumerate(node.start)]
        inputs = np.array(point, dtype=object)
        if problem.ball and not problem.ball.contains(point):
            cuts = [_tangent(problem.ball, inputs)] if next(tangents) < heuristics.EXACT_MOST_TANGENTS else []
            continue
        if problem.met(problem.graph.evaluate(inputs[:, None])[problem.graph.last][:, 0])[required].all():
            return point
        cuts = list(itertools.islice(node.broken_cuts(inputs, solution), max(count, heuristics.EXACT_CUTS_PER_ROUND)))
    return Unsettled()
