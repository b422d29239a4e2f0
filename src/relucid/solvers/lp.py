"""A warm-started linear program on HiGHS, whose answers count only after we have checked them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import highspy
import numpy as np

from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.rounding import TINY, gamma
from relucid.solvers.propagation import LinearLimits

STATUS = highspy.HighsModelStatus
_PRIMAL_WHEN_FEASIBLE = 0  # a new objective suits the primal simplex, new bounds the dual
_OPTIONS = {
    "output_flag": False,
    "presolve": "off",
    "simplex_strategy": _PRIMAL_WHEN_FEASIBLE,
    "small_matrix_value": 1e-12,
    "threads": 1,
}


@dataclass(frozen=True, eq=False)
class Solution:
    """`bound` is proved: inf if there is no feasible point, -inf if nothing could be proved. The rest is advice."""

    bound: float
    point: Floats | None = None
    duals: Floats | None = None  # with no point, a ray
    interrupted: bool = False  # by the time limit; solving again goes on from there


def _power_of_two(sizes: Floats) -> Floats:
    """The greatest that is not above each size."""
    return np.where(np.isfinite(sizes) & (sizes > 0), np.ldexp(0.5, np.clip(np.frexp(sizes)[1], -500, 500)), 1.0)


class LinearProgram:
    """Change `limits` freely between solves.

    HiGHS sees a scaled copy, because it drops small entries and takes large bounds for infinite.
    """

    def __init__(self, low: Floats, high: Floats, unscaled: Indices | None = None) -> None:
        self.limits = LinearLimits(low.copy(), high.copy(), np.zeros(0), np.zeros(0))
        self._rows, self._columns = np.zeros((2, 0), np.intp)
        self._values = np.zeros(0)
        self._scale, self._row_scale = _power_of_two(np.maximum(np.abs(low), np.abs(high))), np.zeros(0)
        if unscaled is not None:
            self._scale[unscaled] = 1
        self._highs = highspy.Highs()
        for name, value in _OPTIONS.items():
            self._highs.setOptionValue(name, value)
        self._highs.addVars(len(low), low / self._scale, high / self._scale)
        self._sent, self._cost = self.limits.copy(), np.zeros(len(low))

    def add_rows(self, rows: Indices, columns: Indices, values: Floats, low: Floats, high: Floats) -> None:
        """`rows` count from 0 within this call. Entries in the same cell add up."""
        count, width = len(low), len(self._scale)
        cells, merged = np.unique(rows * width + columns, return_inverse=True)
        scaled = np.nan_to_num(np.bincount(merged, values * self._scale[columns], len(cells)))
        largest = np.zeros(count)
        np.maximum.at(largest, cells // width, np.abs(scaled))
        scale = _power_of_two(largest)
        starts = np.searchsorted(cells // width, np.arange(count)).astype(np.int32)
        indices = (cells % width).astype(np.int32)
        self._highs.addRows(
            count, low / scale, high / scale, len(cells), starts, indices, scaled / scale[cells // width]
        )
        self._rows = np.append(self._rows, rows + len(self._row_scale))
        self._columns, self._values = np.append(self._columns, columns), np.append(self._values, values)
        self._row_scale = np.append(self._row_scale, scale)
        for limits in (self.limits, self._sent):
            limits.row_low, limits.row_high = np.append(limits.row_low, low), np.append(limits.row_high, high)

    def keep_rows(self, is_kept: Mask) -> None:
        dropped, is_entry_kept = np.flatnonzero(~is_kept).astype(np.int32), is_kept[self._rows]
        self._highs.deleteRows(len(dropped), dropped)
        self._rows, self._row_scale = (is_kept.cumsum() - 1)[self._rows[is_entry_kept]], self._row_scale[is_kept]
        self._columns, self._values = self._columns[is_entry_kept], self._values[is_entry_kept]
        for limits in (self.limits, self._sent):
            limits.row_low, limits.row_high = limits.row_low[is_kept], limits.row_high[is_kept]

    def entries(self) -> tuple[Indices, Indices, Floats]:
        return self._rows, self._columns, self._values

    def basis_weights(self, columns: Indices) -> Floats:
        """[column, row], for those of `columns` that are basic: a sum of rows that has no other basic variable."""
        basic = np.asarray(self._highs.getBasicVariables()[1])
        places = np.flatnonzero(np.isin(basic, columns))
        weights = np.reshape([self._highs.getBasisInverseRow(place)[1] for place in places.tolist()], (-1, len(basic)))
        return weights / self._row_scale * self._scale[basic[places], None]

    def set_limits(self, limits: LinearLimits) -> None:
        """Rows that `limits` does not reach keep theirs."""
        own, height = self.limits, len(limits.row_low)
        own.low, own.high = limits.low, limits.high
        own.row_low[:height], own.row_high[:height] = limits.row_low, limits.row_high

    def minimise(self, cost: Floats, seconds: float) -> Solution:
        if self.limits.is_empty:
            return Solution(math.inf)
        cost_scale = self._send(cost)
        self._highs.setOptionValue("time_limit", self._highs.getRunTime() + max(seconds, 1e-3))
        self._run()
        status = self._highs.getModelStatus()
        if status == STATUS.kInfeasible:
            _, has_ray, ray = self._highs.getDualRay()
            if has_ray and len(ray) == len(self._row_scale):
                duals = np.asarray(ray) / self._row_scale
                return Solution(math.inf if self.proved_bound(0 * cost, duals) > 0 else -math.inf, duals=duals)
        if status != STATUS.kOptimal or self._highs.getNumRow() != len(self._row_scale):
            return Solution(-math.inf, interrupted=status == STATUS.kTimeLimit)
        solution = self._highs.getSolution()
        duals = np.asarray(solution.row_dual) * cost_scale / self._row_scale
        return Solution(self.proved_bound(cost, duals), np.asarray(solution.col_value) * self._scale, duals)

    def absolute_weighted_rows(self, weights: Floats) -> Floats:
        """|A|^T |weights|: how much each variable takes part in the weighted rows."""
        return np.bincount(self._columns, np.abs(self._values * weights[self._rows]), len(self._scale)).astype(float)

    def bound_terms(self, cost: Floats, duals: Floats) -> tuple[Floats, Floats, Floats]:
        """The multipliers that are usable, then what each row and each variable adds to the bound that they give."""
        limits = self.limits
        sides = np.where(duals > 0, limits.row_low, limits.row_high)
        duals, sides = np.where(np.isfinite(sides), duals, 0), np.where(np.isfinite(sides), sides, 0)
        reduced = self.reduced_costs(cost, duals)
        return duals, duals * sides, reduced * np.where(reduced > 0, limits.low, limits.high)

    def proved_bound(self, cost: Floats, duals: Floats) -> float:
        """The lower bound that any multipliers give, rounded outwards (Neumaier and Shcherbina)."""
        duals, of_rows, of_columns = self.bound_terms(cost, duals)
        magnitudes = np.maximum(np.abs(self.limits.low), np.abs(self.limits.high))
        size = np.abs(of_rows).sum() + (np.abs(cost) + self.absolute_weighted_rows(duals)) @ magnitudes
        error = gamma(len(self._values) + len(cost) + len(duals)) * size + TINY * (1 + magnitudes.sum())
        bound = of_rows.sum() + of_columns.sum() - error
        return float(bound) if np.isfinite(bound) else -math.inf

    def limits_within(self, cost: Floats, solution: Solution, most: float) -> LinearLimits:
        """Limits that hold where the cost is at most `most`: leaving a side that the bound rests on uses up room."""
        assert solution.duals is not None
        duals, own, room = self.bound_terms(cost, solution.duals)[0], self.limits, most - solution.bound
        ends: list[Floats] = []
        for prices, low, high in (
            (self.reduced_costs(cost, duals), own.low, own.high),
            (duals, own.row_low, own.row_high),
        ):
            side = np.where(prices > 0, low, high)
            reach = (room / np.abs(prices) + TINY) * (1 + gamma(0)) + gamma(0) * np.abs(side)
            ends += (
                np.fmax(low, np.where(prices < 0, side - reach, low)),
                np.fmin(high, np.where(prices > 0, side + reach, high)),
            )
        return LinearLimits(*ends)

    def reduced_costs(self, cost: Floats, duals: Floats) -> Floats:
        return cost - np.bincount(self._columns, self._values * duals[self._rows], len(cost))

    def _run(self) -> None:
        """HiGHS refuses any thread count but 0 and the first that it ran with, which the caller's code may have set."""
        if self._highs.run() == highspy.HighsStatus.kError and self._highs.getModelStatus() == STATUS.kNotset:
            self._highs.setOptionValue("threads", 0)
            self._highs.run()

    def _send(self, cost: Floats) -> float:
        """Tell HiGHS what has changed, and return the factor by which its objective is smaller than ours."""
        new, old = self.limits, self._sent
        columns = np.flatnonzero((old.low != new.low) | (old.high != new.high)).astype(np.int32)
        rows = np.flatnonzero((old.row_low != new.row_low) | (old.row_high != new.row_high)).astype(np.int32)
        if len(columns):
            scale = self._scale[columns]
            self._highs.changeColsBounds(len(columns), columns, new.low[columns] / scale, new.high[columns] / scale)
        if len(rows):
            scale = self._row_scale[rows]
            self._highs.changeRowsBounds(len(rows), rows, new.row_low[rows] / scale, new.row_high[rows] / scale)
        self._sent = new.copy()
        scaled = cost * self._scale
        factor = float(_power_of_two(np.abs(scaled).max()))
        changed = np.flatnonzero(scaled / factor != self._cost).astype(np.int32)
        self._cost = scaled / factor
        if len(changed):
            self._highs.changeColsCost(len(changed), changed, self._cost[changed])
        return factor
