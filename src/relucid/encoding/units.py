"""The rows of a node's nonlinear units, and what each engine needs to know about them.

A *unit* here is a position in `units`. `phases` is always the whole node's table.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.rounding import LP_ZERO
from relucid.encoding.rows import Rows
from relucid.ops import Activation, Maximum, Piecewise, Staircase
from relucid.ops.activation import phase_run
from relucid.ops.piecewise import RELU
from relucid.solvers.propagation import LinearLimits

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
    def _pieces(self) -> Piecewise:
        pieces = self.op.as_pieces
        assert pieces  # the engines that ask take no other networks
        return pieces

    @property
    def integers(self) -> Indices:
        """The variables that are whole numbers at every real point."""
        return self.outputs[:0]

    @property
    def is_relu(self) -> bool:
        return self.op == RELU

    def restrict(self, phases: Mask, limits: LinearLimits) -> None:
        """Narrow the limits of the arguments and the rows to these phases."""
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

    def ruled_out(self, limits: LinearLimits) -> Mask:
        """[unit, phase]: no point within the limits has this phase, not even on its edge."""
        if not (pieces := self.op.as_pieces):
            return np.zeros((len(self.units), self.op.phase_count), bool)
        edges = np.array([-np.inf, *pieces.breakpoints, np.inf])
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
        slopes, _ = self._pieces.piece(phases[self.units[fixed]].argmax(axis=1), cost)
        np.subtract.at(cost, self.arguments[fixed], slopes)

    def halves(self, unit: int, point: Floats, phases: Indices) -> list[Indices]:
        """The unit's phases in two groups that make a good split. The second is the likelier to hold a witness."""
        return np.split(phases, [len(phases) // 2])

    def add_choices(self, phases: Mask, rows: Rows) -> Indices:
        """Add and return a binary for each piece. The argument and each slope's offset lie in that piece's range."""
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
class StaircaseRows(ActivationRows):
    """The output is the code itself, so an integer program needs no variable for each step."""

    op: Staircase

    def restrict(self, phases: Mask, limits: LinearLimits) -> None:
        super().restrict(phases, limits)
        first, last = (self.op.least + end for end in phase_run(phases[self.units]))
        limits.low[self.outputs] = np.maximum(limits.low[self.outputs], first)
        limits.high[self.outputs] = np.minimum(limits.high[self.outputs], last)

    def weight_in(self, rows: Array, columns: Array) -> Floats:
        return super().weight_in(rows, columns) + np.where(self.outputs != self.arguments, columns[self.outputs], 0)

    @property
    def integers(self) -> Indices:
        return self.outputs

    def columns_of(self, unit: int) -> Indices:
        return self.outputs[unit : unit + 1]

    def ruled_out(self, limits: LinearLimits) -> Mask:
        codes = np.array(self.op.intercepts)
        return (limits.low[self.outputs, None] > codes) | (limits.high[self.outputs, None] < codes)

    def _beyond_steps(self, point: Floats) -> tuple[Floats, Floats]:
        """How far each output is above what its argument allows, and how far below."""
        outputs, arguments = point[self.outputs], point[self.arguments]
        ramp = np.clip(arguments, self.op.least - self.op.reach, self.op.greatest + self.op.reach)
        return outputs - ramp - self.op.reach, ramp - outputs - self.op.reach

    def phase_at(self, point: Floats, possible: Mask) -> Indices:
        return self.op.phase_at(point[self.outputs])

    def gaps(self, point: Floats, phases: Mask) -> Floats:
        outputs = point[self.outputs]
        return np.maximum.reduce([np.abs(outputs - np.rint(outputs)), *self._beyond_steps(point)])

    def halves(self, unit: int, point: Floats, phases: Indices) -> list[Indices]:
        """Saturation goes first. Otherwise the cut is at the output, so that neither half keeps this point."""
        above, below = (beyond[unit] for beyond in self._beyond_steps(point))
        place = point[self.outputs[unit]] - self.op.least
        if above > LP_ZERO:
            cut = phases[0]
        elif below > LP_ZERO:
            cut = phases[-1] - 1
        else:
            cut = place
        halves = np.split(phases, [np.clip(np.searchsorted(phases, cut, side="right"), 1, len(phases) - 1)])
        return halves if 2 * place > halves[0][-1] + halves[1][0] else halves[::-1]

    def add_choices(self, phases: Mask, rows: Rows) -> Indices:
        """The codes, and a binary for each end at which a unit may saturate."""
        op, integers = self.op, [self.outputs]
        first, last = op.interval(self.low, self.high)
        ends = (1.0, op.least, self.low, last), (-1.0, op.greatest, self.high, first)
        for can_saturate, (sign, code, farthest, other) in zip(op.saturates(self.low, self.high), ends, strict=True):
            outputs, arguments, count = self.outputs[can_saturate], self.arguments[can_saturate], can_saturate.sum()
            integers.append(picks := rows.add_columns(np.zeros(count), 1.0))
            excess, span = sign * (code - farthest[can_saturate]), sign * (other[can_saturate] - code)
            rows.add_rows(count, -np.inf, op.reach, (outputs, sign), (arguments, -sign), (picks, -excess))
            rows.add_rows(count, -np.inf, sign * code + span, (outputs, sign), (picks, span))
        return np.concatenate(integers)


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
    rows: Indices  # [2, unit, candidate]: the two that have the candidate, with the coefficient -1

    @property
    def integers(self) -> Indices:
        return self.weights[self.weights != UNUSED]

    def restrict(self, phases: Mask, limits: LinearLimits) -> None:
        limits.high[self.weights[(self.weights != UNUSED) & ~phases[self.units]]] = 0

    def weight_in(self, rows: Array, columns: Array) -> Floats:
        return np.where(self.weights != UNUSED, columns[self.weights], 0.0).sum(axis=1)

    def columns_of(self, unit: int) -> Indices:
        own = np.concatenate([self.candidates[unit], self.weights[unit], self.outputs[unit : unit + 1]])
        return own[own != UNUSED]

    def ruled_out(self, limits: LinearLimits) -> Mask:
        return (limits.high[self.candidates] < limits.low[self.outputs, None]) | (limits.high[self.weights] < 1)

    def phase_at(self, point: Floats, possible: Mask) -> Indices:
        return np.where(possible, point[self.candidates], -np.inf).argmax(axis=1)

    def gaps(self, point: Floats, phases: Mask) -> Floats:
        return point[self.outputs] - np.where(phases[self.units], point[self.candidates], -np.inf).max(axis=1)

    def slacks(self, point: Floats, phases: Mask) -> Floats:
        return self.gaps(point, phases)

    def add_slack_cost(self, phases: Mask, cost: Floats) -> None:
        cost[self.weights[(self.weights != UNUSED) & ~phases[self.units]]] += 1

    def halves(self, unit: int, point: Floats, phases: Indices) -> list[Indices]:
        ranked = phases[np.argsort(-point[self.weights[unit, phases]], kind="stable")]
        return [ranked[1::2], ranked[::2]]  # so that neither half keeps this point

    def add_choices(self, phases: Mask, rows: Rows) -> Indices:
        return self.integers
