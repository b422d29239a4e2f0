"""Back-substitution in rationals, which refutes a margin of zero with the LP's multipliers, rounded to simple ratios.

Any multipliers give a lower bound, and one backward pass in rationals works it out with no rounding. Where a margin is
zero by the network's structure, the best multipliers are mostly simple multiples of the coefficients that meet them.
That costs one pass, where the rational simplex takes one for each row that it needs.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.rounding import LP_ZERO, as_fractions
from relucid.encoding.relaxation import Relaxation
from relucid.graph.graph import INPUT
from relucid.ops import Piecewise
from relucid.ops.activation import phase_run
from relucid.ops.operator import Interval
from relucid.search import heuristics
from relucid.spec.problem import Problem


def _simple(ratio: float) -> Fraction:
    return Fraction(ratio).limit_denominator(heuristics.LARGEST_ROUNDED_DENOMINATOR)


def _through_units(
    op: Piecewise, ends: Interval, phases: Mask, on_outputs: Array, advice: Floats
) -> tuple[Array, Fraction]:
    """Coefficients on the arguments and a constant, whose sum is nowhere above `on_outputs` times the outputs.

    `advice` has the LP's coefficients on the arguments, or NaN for a unit with no rows.
    """
    slopes, intercepts = op.piece(phases.argmax(axis=1), on_outputs)
    on_arguments, offsets = on_outputs * slopes, on_outputs * intercepts
    is_open, floats = phases.sum(axis=1) > 1, on_arguments.astype(float)
    departs = np.abs(advice - floats) > LP_ZERO * np.abs(floats).max(initial=0)
    bent = np.flatnonzero(departs | (is_open & (on_outputs != 0)))
    for each in bent[departs[bent]].tolist():
        base = on_outputs[each] if float(on_outputs[each]) else 1
        on_arguments[each] = base * _simple(advice[each] / float(base))
    if len(bent):
        low, high = (end[bent] for end in op.narrow(*ends, phases))
        corners = as_fractions(np.array([low, high, *(np.clip(point, low, high) for point in op.breakpoints)]))
        offsets[bent] = (on_outputs[bent] * op.evaluate(corners) - on_arguments[bent] * corners).min(axis=0)
    return on_arguments, sum(offsets[offsets != 0], Fraction(0))


@dataclass(frozen=True, eq=False)
class RationalBacksub:
    """It raises Undecided if a weight is irrational, and OverflowError if a coefficient is beyond float64."""

    problem: Problem
    bounds: Bounds
    budget: Budget

    @cached_property
    def is_possible(self) -> bool:
        units = [node for node in self.problem.graph.nodes if not node.op.as_affine]
        are_bounded = all(np.isfinite(self.bounds.magnitude(node.sources[0])).all() for node in units)
        return are_bounded and all(node.op.as_pieces and node.op.is_continuous for node in units)

    def refutes(self, relaxation: Relaxation, phases: Mapping[int, Mask], required: Indices, duals: Floats) -> bool:
        """Whether no input of the box has these phases and meets the required margins. False proves nothing."""
        weights, advice = relaxation.multipliers(duals)
        if not (np.isfinite(duals).all() and (largest := weights[required].max()) > 0):
            return False
        on_margins = np.zeros(len(weights), object)
        on_margins[required] = [_simple(max(weight, 0) / largest) for weight in weights[required].tolist()]
        advice = {node: own / largest for node, own in advice.items()}
        least = self._lower_bound(self.problem.graph.last, on_margins, phases, advice)
        return least > 0 or (least == 0 and bool(((on_margins > 0) & self.problem.strict).any()))

    def phases_without_slivers(self) -> dict[int, Mask]:
        """The bounds' phases, less those that only their rounding adds, as it does to `relu(x)` on [0, 1].

        Each such phase would double the tree, since a margin of zero leaves no room for it.
        """
        bounds, phases = self.bounds, dict(self.bounds.phases)
        for node, op in self.problem.graph.nonlinear():
            assert op.as_pieces
            (source,), table = node.sources, phases[node.id].copy()
            (first, last), (low, high) = phase_run(table), bounds.of(source)
            edges, sliver = np.array([-np.inf, *op.as_pieces.breakpoints, np.inf]), LP_ZERO * (high - low)
            for sign, phase, edge, end in ((1, first, edges[first + 1], low), (-1, last, edges[last], high)):
                for unit in np.flatnonzero((table.sum(axis=1) > 1) & (sign * (edge - end) < sliver)).tolist():
                    weights = np.zeros(len(low), object)
                    weights[unit] = Fraction(sign)
                    if self._lower_bound(source, weights, phases, {}) >= sign * Fraction(edge[unit]):
                        table[unit, phase[unit]] = False
            phases[node.id] = table
        return phases

    def _lower_bound(
        self, start: int, weights: Array, phases: Mapping[int, Mask], advice: dict[int, Floats]
    ) -> Fraction:
        """Of `weights` times the node `start`. `advice` has, for some activations, coefficients for their arguments."""
        graph, box, least = self.problem.graph, self.problem.box, Fraction(0)
        pending = {start: weights}
        for node in reversed(graph.nodes):
            if (own := pending.pop(node.id, None)) is None:
                continue
            self.budget.check()
            if affine := node.op.as_affine:
                used = np.flatnonzero(own)
                least += affine.bias.exact[used] @ own[used]
                parts = [part[:, 0] for part in affine.transpose(own[:, None])]
            else:
                assert node.op.as_pieces
                ends, hints = self.bounds.of(node.sources[0]), advice.get(node.id, np.full(node.size, np.nan))
                part, offset = _through_units(node.op.as_pieces, ends, phases[node.id], own, hints)
                parts, least = [part], least + offset
            for source, part in zip(node.sources, parts, strict=True):
                pending[source] = pending[source] + part if source in pending else part
        for index in np.flatnonzero(pending[INPUT]).tolist():
            weight = pending[INPUT][index]
            least += weight * (box.low if weight > 0 else box.high)[index]
        return least
