"""A warm-started linear program on HiGHS, whose answers count only after we have checked them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import highspy
import numpy as np

from relucid.basics.arrays import Floats, Indices
from relucid.basics.rounding import TINY, gamma

_STATUS = highspy.HighsModelStatus
_OPTIONS = {"output_flag": False, "presolve": "off", "solver": "simplex", "threads": 1, "small_matrix_value": 1e-12}


@dataclass(frozen=True, eq=False)
class Solution:
    """`bound` is proved: inf if there is no feasible point, -inf if nothing could be proved. The rest is advice."""

    bound: float
    point: Floats | None = None
    duals: Floats | None = None
    interrupted: bool = False  # by the time limit; solving again goes on from there


def _power_of_two(sizes: Floats) -> Floats:
    return np.where(np.isfinite(sizes) & (sizes > 0), np.ldexp(1.0, np.clip(np.frexp(sizes)[1], -500, 500)), 1.0)


class LinearProgram:
    """`row_low <= A x <= row_high` and `low <= x <= high`. Change the four arrays freely between solves.

    HiGHS sees a scaled copy, because it drops small entries and takes large bounds for infinite.
    """

    def __init__(self, low: Floats, high: Floats) -> None:
        self.low, self.high = low.copy(), high.copy()
        self.row_low, self.row_high = np.zeros((2, 0))
        self._rows, self._columns = np.zeros((2, 0), np.intp)
        self._values = np.zeros(0)
        self._scale, self._row_scale = _power_of_two(np.maximum(np.abs(low), np.abs(high))), np.zeros(0)
        self._highs = highspy.Highs()
        for name, value in _OPTIONS.items():
            self._highs.setOptionValue(name, value)
        self._highs.addVars(len(low), low / self._scale, high / self._scale)
        self._sent = [self.low.copy(), self.high.copy(), self.row_low.copy(), self.row_high.copy()]
        self._cost = np.zeros(len(low))

    def add_rows(self, rows: Indices, columns: Indices, values: Floats, low: Floats, high: Floats) -> None:
        """`rows` count from 0 within this call. Entries in the same cell add up."""
        count, width = len(low), len(self.low)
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
        self._rows = np.append(self._rows, rows + len(self.row_low))
        self._columns, self._values = np.append(self._columns, columns), np.append(self._values, values)
        self._row_scale = np.append(self._row_scale, scale)
        self.row_low, self.row_high = np.append(self.row_low, low), np.append(self.row_high, high)
        self._sent[2:] = np.append(self._sent[2], low), np.append(self._sent[3], high)

    def minimise(self, cost: Floats, seconds: float) -> Solution:
        if (self.low > self.high).any() or (self.row_low > self.row_high).any():
            return Solution(math.inf)
        cost_scale = self._send(cost)
        self._highs.setOptionValue("time_limit", self._highs.getRunTime() + max(seconds, 1e-3))
        self._highs.run()
        status = self._highs.getModelStatus()
        if status == _STATUS.kInfeasible:
            _, has_ray, ray = self._highs.getDualRay()
            if has_ray and len(ray) == len(self.row_low):
                duals = np.asarray(ray) / self._row_scale
                return Solution(math.inf if self.proved_bound(0 * cost, duals) > 0 else -math.inf, duals=duals)
        if status != _STATUS.kOptimal or self._highs.getNumRow() != len(self.row_low):
            return Solution(-math.inf, interrupted=status == _STATUS.kTimeLimit)
        solution = self._highs.getSolution()
        duals = np.asarray(solution.row_dual) * cost_scale / self._row_scale
        return Solution(self.proved_bound(cost, duals), np.asarray(solution.col_value) * self._scale, duals)

    def absolute_weighted_rows(self, weights: Floats) -> Floats:
        """|A|^T |weights|: how much each variable takes part in the weighted rows."""
        return np.bincount(self._columns, np.abs(self._values * weights[self._rows]), len(self.low)).astype(float)

    def proved_bound(self, cost: Floats, duals: Floats) -> float:
        """The lower bound that any multipliers give, rounded outwards (Neumaier and Shcherbina)."""
        sides = np.where(duals > 0, self.row_low, self.row_high)
        duals, sides = np.where(np.isfinite(sides), duals, 0), np.where(np.isfinite(sides), sides, 0)
        reduced = cost - np.bincount(self._columns, self._values * duals[self._rows], len(cost))
        sizes = np.abs(cost) + self.absolute_weighted_rows(duals)
        magnitudes = np.maximum(np.abs(self.low), np.abs(self.high))
        error = gamma(len(self._values) + len(cost) + len(duals)) * (np.abs(duals) @ np.abs(sides) + sizes @ magnitudes)
        bound = (
            duals @ sides + reduced @ np.where(reduced > 0, self.low, self.high) - error - TINY * (1 + magnitudes.sum())
        )
        return float(bound) if np.isfinite(bound) else -math.inf

    def _send(self, cost: Floats) -> float:
        """Tell HiGHS what has changed, and return the factor by which its objective is smaller than ours."""
        low, high, row_low, row_high = self._sent
        columns = np.flatnonzero((low != self.low) | (high != self.high)).astype(np.int32)
        rows = np.flatnonzero((row_low != self.row_low) | (row_high != self.row_high)).astype(np.int32)
        if len(columns):
            scale = self._scale[columns]
            self._highs.changeColsBounds(len(columns), columns, self.low[columns] / scale, self.high[columns] / scale)
        if len(rows):
            scale = self._row_scale[rows]
            self._highs.changeRowsBounds(len(rows), rows, self.row_low[rows] / scale, self.row_high[rows] / scale)
        self._sent = [self.low.copy(), self.high.copy(), self.row_low.copy(), self.row_high.copy()]
        scaled = cost * self._scale
        factor = float(_power_of_two(np.abs(scaled).max()))
        changed = np.flatnonzero(scaled / factor != self._cost).astype(np.int32)
        self._cost = scaled / factor
        if len(changed):
            self._highs.changeColsCost(len(changed), changed, self._cost[changed])
        return factor
