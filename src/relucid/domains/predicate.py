"""The convex set that a star's or a zonotope's variables range over."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.core.rounding import TINY, gamma, lower_or_unknown
from relucid.domains.corners import MOST_DIMENSIONS, Corners
from relucid.solvers.propagation import LinearLimits, Propagation
from relucid.spec.ball import Ball
from relucid.spec.convex import ConvexSet

if TYPE_CHECKING:
    from relucid.solvers.lp import LinearProgram, Solution

_SECONDS_PER_LP = 10.0
_MOST_TANGENTS = 30
_MEET_ROUNDS = 3


@dataclass(frozen=True, eq=False)
class Predicate(ConvexSet):
    """The part of a box, and perhaps of a ball, in which `rows @ v <= limits`."""

    rows: Floats
    limits: Floats
    corners: Corners | None = None  # of a polytope around the set, if it has few dimensions
    budget: Budget = field(default_factory=Budget)

    @staticmethod
    def box(low: Floats, high: Floats, ball: Ball | None = None) -> Predicate:
        return Predicate(low, high, np.zeros((0, len(low))), np.zeros(0), ball=ball)

    def under(self, budget: Budget) -> Predicate:
        """A copy with an LP of its own. A job that is cut off may still be inside its LP when the next one starts."""
        return replace(self, budget=budget)

    def with_variables(self, low: Floats, high: Floats) -> Predicate:
        rows = np.hstack([self.rows, np.zeros((len(self.rows), len(low)))])
        return replace(self, low=np.append(self.low, low), high=np.append(self.high, high), rows=rows, corners=None)

    def random_points(self, count: int, random: np.random.Generator) -> Floats:
        """[variable, point]: points of the box, which need not meet the constraints."""
        shares = random.random((len(self), count))
        return self.low[:, None] * (1 - shares) + self.high[:, None] * shares

    @property
    def is_empty(self) -> bool:
        """Whether the set is proved to be empty."""
        if not len(self):
            return bool((self.limits < 0).any())
        return self._misses_ball() or self.minimise(np.zeros(len(self))).bound == np.inf

    def _misses_ball(self) -> bool:
        """Whether a sum of the rows fails all over an L2 ball, which tangents show only slowly in many dimensions.

        The sum is that of the polytope's nearest point to the centre (Lawson and Hanson's least distance programming).
        """
        ball, rows = self.ball, self.rows
        if ball is None or ball.order != 2 or not ball.radius or not len(rows) or len(ball.centre) < len(self):
            return False
        from scipy.optimize import nnls

        columns = np.column_stack([rows, (self.limits - rows @ ball.centre) / float(ball.radius)]).T
        lengths = np.linalg.norm(columns, axis=0) + TINY
        try:
            weights = nnls(columns / lengths, -np.eye(len(columns))[-1])[0] / lengths
        except (RuntimeError, ValueError):  # it did not converge, or a number overflowed
            return False
        rounding = gamma(len(rows)) * (weights @ (np.abs(rows) @ self.magnitudes + np.abs(self.limits)))
        underflow = TINY * (1 + self.magnitudes.sum())
        return bool(self.quick_least((weights @ rows)[None])[0] > weights @ self.limits + rounding + underflow)

    def with_rows(self, rows: Floats, limits: Floats) -> Predicate:
        usable = np.isfinite(limits) & np.isfinite(rows).all(axis=1)
        rows, limits, corners = rows[usable], limits[usable], self.corners
        if not len(self.rows) and 0 < len(self) <= MOST_DIMENSIONS:
            corners = Corners.of_box(self.low, self.high)
        for row, limit in zip(rows, limits.tolist(), strict=True):
            corners = corners and corners.cut(row, limit)
        return replace(self, rows=np.vstack([self.rows, rows]), limits=np.append(self.limits, limits), corners=corners)

    def shrunk_to(self, rows: Floats, limits: Floats) -> Predicate | None:
        """A smaller box that holds the points which meet more constraints, or None if there are none."""
        bounds = LinearLimits(self.low.copy(), self.high.copy(), np.full(len(limits), -np.inf), limits)
        entries = np.nonzero(rows)
        Propagation(entries[0], entries[1], rows[entries]).run(bounds, _MEET_ROUNDS)
        return None if bounds.is_empty else self.within(bounds.low, bounds.high)

    def within(self, low: Floats, high: Floats) -> Predicate:
        return replace(self, low=low, high=high)

    def quick_least(self, slopes: Floats, rounding: float = 0.0) -> Floats:
        """The corners, if they are known, give Lagrange multipliers with which the constraints count too."""
        least = super().quick_least(slopes, rounding)
        if self.corners is None:
            return least
        normals, limits, weights = self.corners.normals, self.corners.limits, self.corners.multipliers(slopes)
        sizes = np.abs(slopes) @ self.magnitudes + weights @ (np.abs(normals) @ self.magnitudes + np.abs(limits))
        error = (rounding + 2 * gamma(len(limits) + len(self))) * sizes
        lagrangian = super().quick_least(slopes + weights @ normals) - weights @ limits - error
        return np.maximum(least, lower_or_unknown(lagrangian))

    def least(self, slopes: Floats) -> Floats:
        """A lower bound on each function, by LP if there are constraints. It is inf if the set is empty."""
        quick = self.quick_least(slopes)
        return np.maximum(quick, [self.minimise(row).bound for row in slopes]) if len(self.rows) else quick

    def minimisers(self, slopes: Floats) -> Floats:
        """A column is NaN if the LP found no point."""
        if len(self.rows):
            found = (self.minimise(row).point for row in slopes)
            return np.column_stack([np.full(len(self), np.nan) if point is None else point for point in found])
        return super().minimisers(slopes)

    def minimise(self, cost: Floats) -> Solution:
        """Solve the LP, and cut off its solution with tangents for as long as that lies outside the ball."""
        lp, ball = self._program, self.ball
        solution = self._solve(cost)
        for _ in range(_MOST_TANGENTS):
            if ball is None or solution.point is None:
                break
            if not (plane := ball.separating_plane(solution.point[: len(ball.centre)])):
                break
            normal, limit = plane
            lp.add_rows(
                np.zeros(len(normal), np.intp), np.arange(len(normal)), normal, np.array([-math.inf]), np.array([limit])
            )
            solution = self._solve(cost)
        return solution

    def _solve(self, cost: Floats) -> Solution:
        self.budget.check()
        return self._program.minimise(cost, min(_SECONDS_PER_LP, self.budget.remaining))

    @cached_property
    def _program(self) -> LinearProgram:
        from relucid.solvers.lp import LinearProgram

        lp, entries = LinearProgram(self.low, self.high), np.nonzero(self.rows)
        lp.add_rows(entries[0], entries[1], self.rows[entries], np.full(len(self.limits), -np.inf), self.limits)
        return lp
