"""The rows of a node's nonlinear units, and what each engine needs to know about them.

A *unit* here is a position in `units`. `phases` is always the whole node's table.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from relucid.basics.arrays import Array, Floats, Indices, Mask
from relucid.encoding.rows import Rows
from relucid.ops import Activation, Maximum, PiecewiseLinear
from relucid.ops.activation import RELU
from relucid.solvers.propagation import Limits

UNUSED = -1


@dataclass(frozen=True, eq=False)
class ActivationRows:
    """For each of several slopes, a row holds `output - slope * argument` within its range on the unit's interval."""

    op: Activation
    units: Indices
    arguments: Indices
    outputs: Indices
    low: Floats
    high: Floats
    slopes: Floats  # [slope, unit]
    rows: Indices  # [slope, unit]

    @property
    def _pieces(self) -> PiecewiseLinear:
        assert isinstance(self.op, PiecewiseLinear)  # the engines that ask take no other networks
        return self.op

    @property
    def is_relu(self) -> bool:
        return self.op == RELU

    def restrict(self, phases: Mask, limits: Limits) -> None:
        low, high = self.op.narrow(self.low, self.high, phases[self.units])
        changed = np.flatnonzero((low != self.low) | (high != self.high))
        if len(changed):
            low, high, rows = low[changed], high[changed], self.rows[:, changed]
            np.maximum.at(limits.low, self.arguments[changed], low)
            np.minimum.at(limits.high, self.arguments[changed], high)
            limits.row_low[rows], limits.row_high[rows] = self.op.offset_range(self.slopes[:, changed], low, high)

    def weight_in(self, rows: Array, columns: Array) -> Floats:
        """For each unit, the total over the rows and the variables that `restrict` changes."""
        return rows[self.rows].sum(axis=0, dtype=float) + columns[self.arguments]

    def columns_of(self, unit: int) -> Indices:
        """The variables that `ruled_out` looks at."""
        return self.arguments[unit : unit + 1]

    def ruled_out(self, limits: Limits) -> Mask:
        """[unit, phase]: no point within the limits has this phase, not even on its edge."""
        edges = np.array([-np.inf, *self._pieces.breakpoints, np.inf])
        return (limits.low[self.arguments, None] > edges[1:]) | (limits.high[self.arguments, None] < edges[:-1])

    def phase_at(self, point: Floats, possible: Mask) -> Indices:
        return self.op.phase_within(point[self.arguments], self.low, self.high)

    def gaps(self, point: Floats, phases: Mask) -> Floats:
        """How far each unit's output is from what its argument gives."""
        return np.abs(point[self.outputs] - self.op.evaluate(point[self.arguments]))

    def slacks(self, point: Floats, phases: Mask) -> Floats:
        """How far each unit is from its first possible piece."""
        slope, intercept = self._pieces.piece(phases[self.units].argmax(axis=1), point)
        return np.abs(point[self.outputs] - slope * point[self.arguments] - intercept)

    def add_slack_cost(self, phases: Mask, cost: Floats) -> None:
        """The fixed units' slacks, as far as they are linear: a convex function lies above each of its pieces."""
        fixed = phases[self.units].sum(axis=1) == 1
        cost[self.outputs[fixed]] += 1
        np.subtract.at(
            cost, self.arguments[fixed], self._pieces.piece(phases[self.units[fixed]].argmax(axis=1), cost)[0]
        )

    def order(self, unit: int, point: Floats, phases: Indices) -> Indices:
        """The unit's phases, arranged so that the first half and the second make a good split."""
        return phases

    def add_choices(self, phases: Mask, rows: Rows) -> Indices:
        """Add a binary for each piece. The argument and each slope's offset lie in the chosen piece's range."""
        owner, piece = np.nonzero(phases[self.units])
        picks, count = rows.add_columns(np.zeros(len(owner)), 1.0), len(self.units)
        rows.add_entries(rows.add_rows(count, 1.0, 1.0)[owner], picks, 1.0)
        low, high = self.op.narrow(self.low[owner], self.high[owner], np.arange(phases.shape[1]) == piece[:, None])
        quantities = [(0.0, 1.0, (low, high))]
        quantities += [(1.0, -slope, self.op.offset_range(slope, low, high)) for slope in set(self._pieces.slopes)]
        for output_weight, argument_weight, ends in quantities:
            for end, sides in zip(ends, ((0.0, np.inf), (-np.inf, 0.0)), strict=True):
                added = rows.add_rows(count, *sides, (self.outputs, output_weight), (self.arguments, argument_weight))
                rows.add_entries(added[owner], picks, -end)
        return picks


@dataclass(frozen=True, eq=False)
class MaximumRows:
    """The convex hull of a maximum over its candidates' intervals, with a weight in [0, 1] for each winner.

    Its methods mean what those of `ActivationRows` do.
    """

    op: Maximum
    units: Indices
    candidates: Indices  # [unit, candidate] columns; UNUSED where it cannot win
    weights: Indices  # likewise
    outputs: Indices

    def restrict(self, phases: Mask, limits: Limits) -> None:
        limits.high[self.weights[(self.weights != UNUSED) & ~phases[self.units]]] = 0

    def weight_in(self, rows: Array, columns: Array) -> Floats:
        return np.where(self.weights != UNUSED, columns[self.weights], 0.0).sum(axis=1)

    def columns_of(self, unit: int) -> Indices:
        return np.append(self.candidates[unit][self.candidates[unit] != UNUSED], self.outputs[unit])

    def ruled_out(self, limits: Limits) -> Mask:
        return limits.high[self.candidates] < limits.low[self.outputs, None]

    def phase_at(self, point: Floats, possible: Mask) -> Indices:
        return np.where(possible, point[self.candidates], -np.inf).argmax(axis=1)

    def gaps(self, point: Floats, phases: Mask) -> Floats:
        return point[self.outputs] - np.where(phases[self.units], point[self.candidates], -np.inf).max(axis=1)

    def slacks(self, point: Floats, phases: Mask) -> Floats:
        return self.gaps(point, phases)

    def add_slack_cost(self, phases: Mask, cost: Floats) -> None:
        cost[self.weights[(self.weights != UNUSED) & ~phases[self.units]]] += 1

    def order(self, unit: int, point: Floats, phases: Indices) -> Indices:
        ranked = phases[np.argsort(-point[self.weights[unit, phases]], kind="stable")]
        return np.concatenate([ranked[1::2], ranked[::2]])  # so that neither half keeps this point

    def add_choices(self, phases: Mask, rows: Rows) -> Indices:
        return self.weights[self.weights != UNUSED]
