"""Many sparse columns over one node's elements, and the linear maps that carry them to another node.

A unit of a convolutional network depends on a small *patch* of each earlier layer, and not on its dead units.
Neighbouring units have much the same patch, so their columns form a *tile*, which has a row for each element of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from relucid.bounding.columns import ColumnMap, Loss
from relucid.bounding.device import Device
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.stencil import Stencil
from relucid.kernels import convolution, lanes, patches
from relucid.kernels.cache import announcing
from relucid.kernels.convolution import aligned
from relucid.ops.maps import Convolution, LinearMap, Sparse
from relucid.ops.stencil import stencil_of
from relucid.ops.windows import Windows


@dataclass(frozen=True, eq=False)
class Patches:
    """Tile k is the rows from `starts[k]` up to `starts[k + 1]`. Elements with no row in a tile are zero there."""

    starts: Indices
    elements: Array  # [row], as int32
    values: Array  # [row, lane]
    size: int  # of the node

    def room(self, rows: int) -> tuple[Indices, Array, Array]:
        """Empty `starts`, `elements` and `values` for as many tiles, with so many rows."""
        values = aligned(rows, self.values.shape[1], self.values.dtype)
        return np.zeros_like(self.starts), np.empty(rows, np.int32), values

    @staticmethod
    def filled(starts: Indices, elements: Array, values: Array, size: int) -> Patches:
        return Patches(starts, elements[: starts[-1]], values[: starts[-1]], size)

    def __add__(self, other: Patches) -> Patches:
        new, slots = self.room(len(self.elements) + len(other.elements)), np.full(self.size, -1, np.int32)
        patches.add_tiles(
            self.starts, self.elements, self.values, other.starts, other.elements, other.values, slots, *new
        )
        return Patches.filled(*new, self.size)

    def add_sizes(self, sizes: Floats) -> None:
        """Add to each element's size its absolute values in all columns."""
        patches.add_sizes(self.elements, self.values, sizes)

    def over_rows(self, reduction: np.ufunc, values: Array) -> Floats:
        """A number for each column, from a [row, lane] table of numbers that are not negative."""
        results, has_rows = np.zeros((len(self.starts) - 1, values.shape[1])), np.diff(self.starts) > 0
        results[has_rows] = reduction.reduceat(values, self.starts[:-1][has_rows], axis=0)
        return results.ravel()


def _scaled(factors: Array, columns: Patches) -> Patches:
    new = columns.room(len(columns.elements))
    patches.scale(columns.starts, columns.elements, columns.values, factors, *new)
    return Patches.filled(*new, columns.size)


def _convolved(stencil: Stencil, wanted: tuple[Indices, Array], size: int, columns: Patches) -> Patches:
    starts, elements = convolution.reached(stencil, columns.starts, columns.elements, wanted)
    values = convolution.convolve(stencil, columns.starts, columns.elements, columns.values, starts, elements)
    return Patches(starts, elements, values, size)


def _losses(gaps: Array, columns: Patches) -> Floats:
    lane_count = columns.values.shape[1]
    losses, scratch = np.zeros((len(columns.starts) - 1, lane_count)), np.empty((1, lane_count), gaps.dtype)
    patches.add_losses(columns.starts, columns.elements, columns.values, gaps, scratch, losses)
    return losses.ravel()


def _scattering(targets: Indices, sources: Indices, factors: Array, shape: tuple[int, int]) -> ColumnMap:
    """A map by its entries, whose `factors` are [entry, sign]. `shape` has the sizes of its target and its source."""
    order, counts = np.argsort(sources, kind="stable"), np.bincount(sources, minlength=shape[1])
    entry_starts, entry_targets, factors = np.append(0, np.cumsum(counts)), targets[order], factors[order]

    def apply(columns: Patches) -> Patches:
        starts, slots = np.zeros_like(columns.starts), np.full(shape[0], -1, np.int32)
        elements, places = np.empty((2, counts[columns.elements].sum()), np.int32)
        patches.number_targets(
            columns.starts, columns.elements, entry_starts, entry_targets, slots, starts, elements, places
        )
        values = aligned(starts[-1], columns.values.shape[1], columns.values.dtype)
        patches.scatter(columns.elements, columns.values, entry_starts, factors, places, values)
        return Patches.filled(starts, elements, values, shape[0])

    return ColumnMap(apply, int(np.bincount(targets).max(initial=0)) + 2)


class PatchColumns:
    """Columns as `Patches` of one number type: see `ColumnForm`. It keeps the stencils, which serve every box."""

    device, longest_short_sum = Device(), patches.LONGEST_SUM

    def __init__(self, dtype: str) -> None:
        self.dtype, self.least_columns = dtype, lanes.BYTES // np.dtype(dtype).itemsize
        self._weight_type = "float32" if dtype == "float32" else "float64"
        self._stencils: dict[tuple[LinearMap, bool], Stencil | None] = {}

    def of_elements(self, elements: Indices, weights: Floats, size: int) -> Patches:
        count, each = weights.shape
        per_tile = self.least_columns // each
        values, rows = np.zeros((count, per_tile, each), self.dtype), np.arange(count)
        values[rows, rows % per_tile] = weights
        return Patches(np.append(rows[::per_tile], count), elements.astype(np.int32), values.reshape(count, -1), size)

    def of_generators(self, elements: Indices, radii: Floats, columns: Indices, tiles: int, size: int) -> Patches:
        """So many tiles, in which each of these rising `columns` holds one element. It is for forward forms."""
        values, (numbers, lane) = np.zeros((len(elements), lanes.WIDTH)), np.divmod(columns, self.least_columns)
        values[np.arange(len(elements)), lane] = radii
        starts = np.searchsorted(numbers, np.arange(tiles + 1))
        return Patches(starts, elements.astype(np.int32), values.view(self.dtype), size)

    def transpose(self, linear: LinearMap, wanted: Mask) -> ColumnMap:
        return self._map(linear, wanted, transposed=True)

    def image(self, linear: LinearMap, wanted: Mask) -> ColumnMap:
        """The map itself, which takes columns forwards."""
        return self._map(linear, wanted, transposed=False)

    def _map(self, linear: LinearMap, wanted: Mask, transposed: bool) -> ColumnMap:
        if linear.is_diagonal:
            factors = np.where(wanted, linear.weights, 0)
            return self.scaling(factors, factors)
        if stencil := self._stencils.get((linear, transposed)) or stencil_of(linear, transposed, self._weight_type):
            self._stencils[linear, transposed] = stencil
            by_site = convolution.by_site(stencil, np.flatnonzero(wanted))
            return ColumnMap(partial(_convolved, stencil, by_site, len(wanted)), convolution.roundings(stencil))
        rows, columns, weights = linear.entries()
        targets, sources = (columns, rows) if transposed else (rows, columns)
        kept, shape = wanted[targets] & (weights != 0), linear.shape[::-1] if transposed else linear.shape
        return _scattering(targets[kept], sources[kept], self._by_sign(weights[kept], weights[kept]), shape)

    def scaling(self, if_positive: Floats, otherwise: Floats) -> ColumnMap:
        return ColumnMap(partial(_scaled, self._by_sign(if_positive, otherwise)), 2)

    def choosing(self, if_positive: Sparse, otherwise: Sparse) -> ColumnMap:
        first, second = if_positive.weights, otherwise.weights
        factors = self._by_sign(np.append(first, np.zeros(len(second))), np.append(np.zeros(len(first)), second))
        targets = np.append(if_positive.columns, otherwise.columns)
        sources = np.append(if_positive.rows, otherwise.rows)
        return _scattering(targets, sources, factors, if_positive.shape[::-1])

    def loss(self, below: Floats, above: Floats) -> Loss:
        return partial(_losses, self._by_sign(below, -above))

    def largest(self, columns: Patches) -> Floats:
        return columns.over_rows(np.maximum, np.abs(columns.values))

    def lengths(self, columns: Patches) -> Floats:
        return np.sqrt(columns.over_rows(np.add, np.square(columns.values, dtype=float)))

    def _by_sign(self, if_positive: Floats, otherwise: Floats) -> Array:
        table = np.empty((len(if_positive), 2), self._weight_type)
        table[:, 0], table[:, 1] = if_positive, otherwise
        return table


def load_kernels(
    on_compile: Callable[[], None], dtypes: Sequence[str] = ("float32", "float64", lanes.DOUBLE_DOUBLE)
) -> None:
    """Make the loops on patches ready to run. `on_compile` is called first if they are not in the cache."""
    one, first = np.ones(1), np.zeros(1, np.intp)
    moving, windows = Sparse(one, first, first, 1, 1), Windows((1,), (1,), (1,), (1,), (0,), (1,))
    with announcing(on_compile):
        for form in map(PatchColumns, dtypes):
            columns = form.of_elements(first, one[:, None], 1)
            both = form.scaling(one, one).apply(columns) + form.choosing(moving, moving).apply(columns)
            if form.dtype == "float32":
                form.loss(one, one)(both)
            else:
                both.add_sizes(np.zeros(1))
            for groups in (1, 2):  # the second is depthwise
                form.image(Convolution(np.ones((groups, 1, 1, 1)), windows), np.ones(groups, bool)).apply(columns)
