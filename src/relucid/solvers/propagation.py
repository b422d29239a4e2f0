"""Interval propagation through sparse linear constraints, rounded outwards."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.rounding import TINY, gamma, lower_or_unknown

_WORTHWHILE = 0.02  # the share of an interval that a new bound must cut off


@dataclass(eq=False)
class LinearLimits:
    """`row_low <= A x <= row_high` and `low <= x <= high`."""

    low: Floats
    high: Floats
    row_low: Floats
    row_high: Floats

    def copy(self) -> LinearLimits:
        return LinearLimits(self.low.copy(), self.high.copy(), self.row_low.copy(), self.row_high.copy())

    @property
    def is_empty(self) -> bool:
        return bool((self.low > self.high).any() or (self.row_low > self.row_high).any())


@dataclass(frozen=True, eq=False)
class Propagation:
    """The entries of A. None is zero."""

    rows: Indices
    columns: Indices
    values: Floats

    def run(self, limits: LinearLimits, most_rounds: int) -> list[Indices]:
        """Tighten the variables' bounds in place. Return, for each round, the entries that tightened something."""
        history: list[Indices] = []
        while len(history) < most_rounds and not limits.is_empty and len(causes := self._round(limits)):
            history.append(causes)
        return history

    def explain(self, history: list[Indices], columns: Mask, height: int) -> tuple[Mask, Mask]:
        """The rows, and the variables' first bounds, from which the bounds on `columns` follow."""
        rows, columns = np.zeros(height, bool), columns.copy()
        for causes in reversed(history):
            rows[self.rows[causes[columns[self.columns[causes]]]]] = True
            columns[self.columns[rows[self.rows]]] = True
        return rows, columns

    def _round(self, limits: LinearLimits) -> Indices:
        rows, columns, values, height = self.rows, self.columns, self.values, len(limits.row_low)
        low, high, rises = limits.low[columns], limits.high[columns], values > 0
        least, most = values * np.where(rises, low, high), values * np.where(rises, high, low)
        slack = gamma(len(rows)) * np.bincount(rows, np.maximum(np.abs(least), np.abs(most)), height) + TINY
        # What each term can be, given the row's limits and the other terms.
        floor = (limits.row_low - np.bincount(rows, most, height) - slack)[rows] + most
        ceiling = (limits.row_high - np.bincount(rows, least, height) + slack)[rows] + least
        new_low, new_high = np.where(rises, floor, ceiling) / values, np.where(rises, ceiling, floor) / values
        new_low = lower_or_unknown(new_low - gamma(0) * np.abs(new_low) - TINY)
        new_high = -lower_or_unknown(-new_high - gamma(0) * np.abs(new_high) - TINY)
        step = _WORTHWHILE * (high - low)
        raises, lowers = np.flatnonzero(new_low > low + step), np.flatnonzero(new_high < high - step)
        np.maximum.at(limits.low, columns[raises], new_low[raises])
        np.minimum.at(limits.high, columns[lowers], new_high[lowers])
        raises = raises[new_low[raises] == limits.low[columns[raises]]]
        return np.append(raises, lowers[new_high[lowers] == limits.high[columns[lowers]]])
