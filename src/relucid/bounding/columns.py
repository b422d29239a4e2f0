"""What back-substitution needs of its columns of coefficients, and those columns as plain arrays on any device.

`patches.py` has the other form, which is far quicker for convolutions on the CPU.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from relucid.bounding.device import Batch, Device
from relucid.core.arrays import Floats, Indices, Mask
from relucid.ops.maps import LinearMap, Sparse

Columns: TypeAlias = Any  # over the elements of one node; two of them can be added
Loss: TypeAlias = Callable[[Columns], Batch]  # a number for each column, in float64


class ColumnMap(NamedTuple):
    apply: Callable[[Columns], Columns]
    roundings: int  # the most that any one term of a result goes through, with that of its weight


class ColumnForm(Protocol):
    """A way to hold columns. Its maps take coefficients on a node's elements to coefficients on a source's."""

    @property
    def dtype(self) -> str: ...

    @property
    def device(self) -> Device: ...

    @property
    def least_columns(self) -> int:
        """Fewer take no less memory."""

    @property
    def longest_short_sum(self) -> int:
        """The most terms of a loss that are added up in `dtype`, where that is not float64."""

    def of_elements(self, elements: Indices, weights: Floats, size: int) -> Columns:
        """Columns that each hold one element. Element k gets neighbouring columns with the weights `weights[k]`.

        Columns of zeros may follow.
        """

    def transpose(self, linear: LinearMap, wanted: Mask) -> ColumnMap:
        """Coefficients on the elements of the source that are not `wanted` may be left out."""

    def scaling(self, if_positive: Floats, otherwise: Floats) -> ColumnMap:
        """A diagonal map, in which each coefficient picks its factor by its own sign."""

    def choosing(self, if_positive: Sparse, otherwise: Sparse) -> ColumnMap:
        """The transpose of one map for the positive coefficients, and of another for the rest."""

    def loss(self, below: Floats, above: Floats) -> Loss:
        """The positive coefficients times `below`, plus the sizes of the others times `above`. Neither is negative."""

    def largest(self, columns: Columns) -> Batch:
        """The largest size of a coefficient in each column."""

    def lengths(self, columns: Columns) -> Batch:
        """Each column's Euclidean norm, computed in float64."""


class DenseColumns:
    """[element, column] in float64, since a GPU's float32 may be TF32, and a library's sums may be long."""

    dtype, least_columns, longest_short_sum = "float64", 2, 0

    def __init__(self, device: Device) -> None:
        self.device, self._xp = device, device.xp

    def of_elements(self, elements: Indices, weights: Floats, size: int) -> Batch:
        rows = self.device.put(np.repeat(elements, weights.shape[1]), "int64")
        values = self.device.put(weights.ravel(), self.dtype)
        columns = self._xp.zeros((size, len(rows)), dtype=values.dtype, device=values.device)
        columns[rows, self._xp.arange(len(rows), device=values.device)] = values
        return columns

    def transpose(self, linear: LinearMap, wanted: Mask) -> ColumnMap:
        return ColumnMap(linear.apply_transpose, linear.longest_sum + 2)

    def scaling(self, if_positive: Floats, otherwise: Floats) -> ColumnMap:
        factors = [self.device.put(each[:, None], self.dtype) for each in (if_positive, otherwise)]
        return ColumnMap(lambda columns: columns * self._xp.where(columns > 0, *factors), 2)

    def choosing(self, if_positive: Sparse, otherwise: Sparse) -> ColumnMap:
        def apply(columns: Batch) -> Batch:
            positive, negative = self._by_sign(columns)
            return if_positive.apply_transpose(positive) + otherwise.apply_transpose(negative)

        return ColumnMap(apply, if_positive.longest_sum + otherwise.longest_sum + 2)

    def loss(self, below: Floats, above: Floats) -> Loss:
        if below is above:
            gaps = self.device.put(below, self.dtype)
            return lambda columns: gaps @ abs(columns)
        on_positive, on_negative = (self.device.put(each, self.dtype) for each in (below, above))

        def loss(columns: Batch) -> Batch:
            positive, negative = self._by_sign(columns)
            return on_positive @ positive - on_negative @ negative

        return loss

    def largest(self, columns: Batch) -> Batch:
        return self._xp.max(abs(columns), axis=0)

    def lengths(self, columns: Batch) -> Batch:
        return self._xp.sqrt(self._xp.sum(columns * columns, axis=0))

    def _by_sign(self, columns: Batch) -> tuple[Batch, Batch]:
        positive = self._xp.clip(columns, 0.0, None)
        return positive, columns - positive
