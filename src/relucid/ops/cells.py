"""Activations that have no linear pieces to split into, and are split into equal cells of their interval."""

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.ops.activation import Activation

_CELLS = 64  # the phases of a unit are so many equal parts of its interval
_CUT_SHARES = np.array([4, 3, 5, 2, 6, 1, 7]) / 8  # of a run of cells, where it may be split
_FAVOUR_FOR_THE_MIDDLE = 0.95


class Smooth(Activation):
    """An activation that is not linear in pieces. Its phases are equal cells of its interval.

    Splitting only narrows its relaxations, and `branch` cannot split a cell, so it is not complete on these units.
    """

    is_piecewise_linear = False

    @property
    def phase_count(self) -> int:
        return _CELLS

    def phase_range(self, low: Floats, high: Floats) -> tuple[Indices, Indices]:
        return np.zeros(low.shape, np.intp), np.full(low.shape, _CELLS - 1)

    def edge(self, number: Indices, low: Floats, high: Floats) -> Floats:
        inner = np.clip(low + (high - low) * (number / _CELLS), low, high)
        return np.where(number == 0, -np.inf, np.where(number == _CELLS, np.inf, inner))

    def phase_within(self, x: Floats, low: Floats, high: Floats) -> Indices:
        return np.clip(np.nan_to_num((x - low) / (high - low) * _CELLS), 0, _CELLS - 1).astype(np.intp)

    def cut(self, low: Floats, high: Floats, first: Indices, last: Indices, x: Floats) -> Indices:
        """Of a few places, the one that leaves the thinnest relaxations (as in GenBaB). A tie goes to the middle."""
        places = first + np.multiply.outer(_CUT_SHARES, last - first).astype(np.intp)  # [place, unit]
        starts, ends = np.broadcast_arrays(first, places + 1), np.broadcast_arrays(places, last)
        halves = self.between(low, high, np.array(starts), np.array(ends))
        thickness = self.thickness(*(end.ravel() for end in halves)).reshape(2, *places.shape)
        costs = np.nan_to_num(thickness.sum(axis=0), nan=np.inf)
        costs[0] *= _FAVOUR_FOR_THE_MIDDLE
        return places[costs.argmin(axis=0), np.arange(len(first))]
