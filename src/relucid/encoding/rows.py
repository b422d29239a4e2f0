"""A growing list of variables and sparse linear constraints."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from relucid.core.arrays import Floats, Indices
from relucid.solvers.propagation import LinearLimits


class Rows:
    """`row_low <= A x <= row_high` and `low <= x <= high`."""

    def __init__(self) -> None:
        self.width = self.height = 0
        self._columns: list[Floats] = [np.zeros((2, 0))]
        self._sides: list[Floats] = [np.zeros((2, 0))]
        self._entries: list[tuple[Indices, Indices, Floats]] = []

    def add_columns(self, low: ArrayLike, high: ArrayLike) -> Indices:
        self._columns.append(np.array(np.broadcast_arrays(low, high), dtype=float))
        count = self._columns[-1].shape[1]
        self.width += count
        return np.arange(self.width - count, self.width)

    def add_rows(self, count: int, low: ArrayLike, high: ArrayLike, *terms: tuple[Indices, ArrayLike]) -> Indices:
        """Each term gives every new row one entry: its column and its value."""
        self._sides.append(np.array([np.broadcast_to(low, count), np.broadcast_to(high, count)], dtype=float))
        rows = np.arange(self.height, self.height + count)
        self.height += count
        for columns, values in terms:
            self.add_entries(rows, columns, values)
        return rows

    def add_entries(self, rows: Indices, columns: Indices, values: ArrayLike) -> None:
        self._entries.append((rows, np.broadcast_to(columns, rows.shape), np.broadcast_to(values, rows.shape)))

    def column_bounds(self) -> Floats:
        return np.concatenate(self._columns, axis=1)

    def row_bounds(self) -> Floats:
        return np.concatenate(self._sides, axis=1)

    def limits(self) -> LinearLimits:
        return LinearLimits(*self.column_bounds(), *self.row_bounds())

    def all_entries(self) -> tuple[Indices, Indices, Floats]:
        rows, columns, values = (np.concatenate(parts) for parts in zip(*self._entries, strict=True))
        return rows, columns, values.astype(float)

    def entries(self) -> tuple[Indices, Indices, Floats]:
        """Without those that are zero, or that multiply a variable which is."""
        rows, columns, values = self.all_entries()
        kept = (values != 0) & self.column_bounds()[:, columns].any(axis=0)
        return rows[kept], columns[kept], values[kept]
