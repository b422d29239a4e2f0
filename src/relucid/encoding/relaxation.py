"""The LP that asks how far below zero a set of margins can all be at once."""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import cached_property
from typing import TypeAlias

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.rounding import INPUT_CLEARANCE, LP_ZERO, TINY
from relucid.encoding.network import Encoding
from relucid.encoding.rows import Rows
from relucid.encoding.units import ActivationRows
from relucid.graph.graph import INPUT
from relucid.solvers.lp import LinearProgram, Solution
from relucid.solvers.propagation import LinearLimits, Propagation

Split: TypeAlias = tuple[int, int, list[Indices]]  # a node, a unit, and its phases in two groups
_Scored: TypeAlias = tuple[float, Split]

_NEGLIGIBLE_GAP = 1e-9  # relative to the unit's range
_TANGENT_ROUNDS = 12
_ROUNDINGS = 4


class Relaxation:
    """Each required margin is at most t, the *excess*. A margin `on_inputs` is at most 0 instead."""

    def __init__(self, bounds: Bounds, on_inputs: Mask, unconditional: Bounds | None = None) -> None:
        self.encoding = encoding = Encoding(bounds, unconditional)
        self._on_inputs, self._sizes = on_inputs, (unconditional or bounds).magnitude(bounds.graph.last)
        reach = 2 * self._sizes[~on_inputs].max(initial=0) + TINY
        (self._excess,) = encoding.rows.add_columns([-reach], [reach])
        encoding.rows.add_entries(encoding.margin_rows[~on_inputs], self._excess, -1.0)
        self._root = encoding.rows.limits()
        self._root.row_low[encoding.margin_rows] = -np.inf
        self.lp = LinearProgram(self._root.low, self._root.high)
        self.lp.add_rows(*encoding.rows.entries(), self._root.row_low, self._root.row_high)
        self._least_excess = np.zeros(encoding.rows.width)
        self._least_excess[self._excess] = 1.0
        self.zero = LP_ZERO * reach  # a value of t that HiGHS cannot tell from 0

    def limits(self, phases: Mapping[int, Mask], required: Indices, most_excess: float = np.inf) -> LinearLimits:
        limits, rows = self._root.copy(), self.encoding.margin_rows
        limits.row_high[rows] = np.inf
        limits.row_high[rows[required]] = self._root.row_high[rows[required]]
        limits.high[self._excess] = min(limits.high[self._excess], most_excess)
        self.encoding.restrict(phases, limits)
        return limits

    def restrict(self, phases: Mapping[int, Mask], required: Indices, most_excess: float = np.inf) -> None:
        self.lp.set_limits(self.limits(phases, required, most_excess))

    def leave_clearance(self) -> None:
        """Keep away from the constraints on inputs, until the next `restrict`. Bounds prove nothing meanwhile."""
        self.lp.limits.row_high[self.encoding.margin_rows] -= INPUT_CLEARANCE * self._sizes * self._on_inputs

    def minimise(self, seconds: float, cost: Floats | None = None) -> Solution:
        """By default, the excess. An L2 ball is closed in by tangents as solutions leave it."""
        deadline, ball = time.monotonic() + seconds, self.encoding.ball
        solution = self.lp.minimise(self._least_excess if cost is None else cost, seconds)
        for _ in range(_TANGENT_ROUNDS):
            if ball is None or solution.point is None or not ball.cut_off(solution.point, cuts := Rows()):
                break
            self.lp.add_rows(*cuts.all_entries(), *cuts.row_bounds())
            solution = self.lp.minimise(self._least_excess if cost is None else cost, deadline - time.monotonic())
        return solution

    def cut_off(self, solution: Solution) -> bool:
        """Add rows that the last solution breaks, and that hold for any phases and margins. False if none is found."""
        from relucid.encoding.cuts import add_cuts  # SciPy is slow to import

        is_integer = np.zeros(self.encoding.rows.width, bool)
        for rows in self.encoding.nonlinear.values():
            is_integer[rows.integers] = True
        return add_cuts(self.lp, self.limits(self.encoding.bounds.phases, np.zeros(0, np.intp)), is_integer, solution)

    @cached_property
    def propagation(self) -> Propagation:
        return Propagation(*self.encoding.rows.entries())

    def implied(self, phases: Mapping[int, Mask], solution: Solution, level: float) -> dict[int, Mask] | None:
        """The phases that are left where the excess is at most `level`, or None if there is no such point.

        The solution's prices narrow the limits, and rounding those of integers narrows others in turn.
        """
        limits, nodes = self.lp.limits_within(self._least_excess, solution, level), self.encoding.nonlinear
        integers = np.concatenate([rows.integers for rows in nodes.values()])
        for rounds in (0, *[1] * _ROUNDINGS):
            self.propagation.run(limits, rounds)
            limits.low[integers], limits.high[integers] = np.ceil(limits.low[integers]), np.floor(limits.high[integers])
            if limits.is_empty:
                return None
        left = dict(phases)
        for node, rows in nodes.items():
            left[node] = phases[node].copy()
            left[node][rows.units] &= ~rows.ruled_out(limits)
            if not left[node][rows.units].any(axis=1).all():
                return None
        return left

    def multipliers(self, duals: Floats) -> tuple[Floats, dict[int, Floats]]:
        """The duals of the least excess, as back-substitution has them.

        They are a weight for each margin, and for each activation the coefficient on each unit's argument, or NaN.
        """
        reduced, on_arguments = self.lp.reduced_costs(self._least_excess, duals), {}
        for node, rows in self.encoding.nonlinear.items():
            if isinstance(rows, ActivationRows):
                own = on_arguments[node] = np.full(self.encoding.bounds.graph.sizes[node], np.nan)
                own[rows.units] = (duals[rows.rows] * rows.slopes).sum(axis=0) - reduced[rows.arguments]
        return -duals[self.encoding.margin_rows], on_arguments

    def inputs(self, point: Floats) -> Floats:
        return point[self.encoding.columns[INPUT]]

    def excess(self, point: Floats) -> float:
        return float(point[self._excess])

    def phases_of(self, point: Floats, phases: Mapping[int, Mask]) -> dict[int, Mask]:
        """These phases, with each unit that has rows fixed to the one that it has in a solution."""
        fixed = dict(phases)
        for node, rows in self.encoding.nonlinear.items():
            table = fixed[node] = phases[node].copy()
            table[rows.units] = np.arange(table.shape[1]) == rows.phase_at(point, table[rows.units])[:, None]
        return fixed

    def wrong_units(self, phases: Mapping[int, Mask], point: Floats) -> dict[int, Floats]:
        """For each node's rows, how far each unit's output is from the truth; 0 where that is negligible."""
        ranges, wrong = self._root.high - self._root.low, {}
        for node, rows in self.encoding.nonlinear.items():
            gaps = rows.gaps(point, phases[node])
            wrong[node] = np.where(gaps > _NEGLIGIBLE_GAP * ranges[rows.outputs], gaps, 0)
        return wrong

    def widest_gap(self, phases: Mapping[int, Mask], solution: Solution) -> Split | None:
        """The open unit whose error at the solution moves the objective most."""
        return next(iter(self.wide_gaps(phases, solution, 1)), None)

    def wide_gaps(self, phases: Mapping[int, Mask], solution: Solution, count: int) -> list[Split]:
        """Up to so many such units of each node, the widest of all first. Some codes come only if no other unit does.

        Splitting an input's code proves little. Splitting an output's pins the margin at a whole step, and the bound
        then no longer shows what cuts or later splits gain.
        """
        assert solution.point is not None and solution.duals is not None
        influence = self.lp.absolute_weighted_rows(solution.duals)
        read_by_margins = self.encoding.bounds.graph.nodes[-1].sources
        inner, outputs, inputs = list[_Scored](), list[_Scored](), list[_Scored]()
        for node, gaps in self.wrong_units(phases, solution.point).items():
            rows = self.encoding.nonlinear[node]
            scores = np.where(phases[node][rows.units].sum(axis=1) > 1, gaps * (influence[rows.outputs] + 1e-9), 0)
            for index in np.argsort(-scores, kind="stable")[:count].tolist():
                if scores[index] > 0:
                    unit, quantizer = int(rows.units[index]), rows.op.as_quantizer
                    halves = rows.halves(index, solution.point, np.flatnonzero(phases[node][unit]))
                    if quantizer and not quantizer.reach:
                        kind = inputs
                    elif quantizer and node in read_by_margins and gaps[index] <= 1:  # a wider gap is a saturation's
                        kind = outputs
                    else:
                        kind = inner
                    kind.append((scores[index], (node, unit, halves)))
        return [split for _, split in sorted(inner or outputs or inputs, key=lambda scored: -scored[0])]
