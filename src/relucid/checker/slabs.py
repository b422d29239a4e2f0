"""Columns of numbers that are zero on most of a node's elements, and their products with just that part of a matrix.

Each result is a plain sum of some of the products that the whole matrix would give, and the others are zero.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from relucid.checker.matrices import StencilMatrix
from relucid.core.arrays import Floats, Indices, Mask

_FEW_COLUMNS = 8  # so few are quicker to take through a whole stencil


class Slab(NamedTuple):
    """`values` is [listed element, column, case]. No element is listed twice, and further columns count as zero."""

    elements: Indices
    values: Floats

    @staticmethod
    def of(table: Floats) -> Slab:
        """A single column with all the elements, from [case, element]."""
        return Slab(np.arange(table.shape[1]), table.T[:, None])

    def whole(self, size: int) -> Floats:
        """[element, column, case]"""
        values = np.zeros((size, *self.values.shape[1:]))
        values[self.elements] = self.values
        return values

    def places(self, size: int) -> Indices:
        """Where each of the node's elements is listed, or -1."""
        places = np.full(size, -1)
        places[self.elements] = np.arange(len(self.elements))
        return places

    def plus(self, other: Slab) -> Slab:
        if self.values.shape == other.values.shape and np.array_equal(self.elements, other.elements):
            return Slab(self.elements, self.values + other.values)
        elements, places = np.unique(np.append(self.elements, other.elements), return_inverse=True)
        values = np.zeros((len(elements), max(self.values.shape[1], other.values.shape[1]), self.values.shape[2]))
        values[places[: len(self.elements)], : self.values.shape[1]] = self.values
        values[places[len(self.elements) :], : other.values.shape[1]] += other.values
        return Slab(elements, values)


class Links(NamedTuple):
    """A matrix for each case, as a list of entries. `slopes` is [entry, case].

    With `for_negatives`, a negative number is multiplied by that slope instead.
    """

    rows: Indices
    columns: Indices
    shape: tuple[int, int]
    slopes: Floats
    for_negatives: Floats | None = None

    @property
    def T(self) -> Links:
        return self._replace(rows=self.columns, columns=self.rows, shape=self.shape[::-1])


class Tiles(NamedTuple):
    """A matrix for each case, as a sum of dense tiles. The tiles have one or more axes, along which weights may repeat.

    `rows` is [*tile, row of the tile], `columns` [*tile, column], and `weights` [case, *tile, row, column].
    """

    rows: Indices
    columns: Indices
    shape: tuple[int, int]
    weights: Floats

    @property
    def T(self) -> Tiles:
        return Tiles(self.columns, self.rows, self.shape[::-1], self.weights.mT)

    @property
    def sizes(self) -> Tiles:
        return self._replace(weights=np.abs(self.weights))


def product(slab: Slab, matrix: Any, is_wanted: Mask | None = None) -> Slab:
    """Each column times a matrix, which has a row for each element. Elements that are not wanted are left out."""
    is_wanted = np.ones(matrix.shape[1], bool) if is_wanted is None else is_wanted
    if isinstance(matrix, Links):
        return _through_links(slab, matrix, is_wanted)
    if isinstance(matrix, Tiles):
        return _through_tiles(slab, matrix)
    count, columns, cases = slab.values.shape
    flat = slab.values.reshape(count, columns * cases)
    if not isinstance(matrix, StencilMatrix):
        part = matrix[slab.elements]
        elements = np.flatnonzero(is_wanted & (abs(part).sum(axis=0) != 0))
        values = (part if len(elements) == len(is_wanted) else part[:, elements]).T @ flat
    elif matrix.groups == 1 and columns * cases > _FEW_COLUMNS:
        elements, values = matrix.times_listed(slab.places(matrix.shape[0]), flat, is_wanted)
    else:
        values = (slab.whole(matrix.shape[0]).reshape(matrix.shape[0], -1).T @ matrix).T
        elements = np.flatnonzero(is_wanted & values.any(axis=1))
        values = values[elements]
    return Slab(elements, values.reshape(len(elements), columns, cases))


def _through_links(slab: Slab, links: Links, is_wanted: Mask) -> Slab:
    places = slab.places(links.shape[0])[links.rows]
    others = links.slopes if links.for_negatives is None else links.for_negatives
    used = np.flatnonzero((places >= 0) & is_wanted[links.columns])
    used = used[links.slopes[used].any(axis=1) | others[used].any(axis=1)]
    values, slopes, others = slab.values.take(places[used], axis=0), links.slopes[used, None], others[used, None]
    scaled = np.flatnonzero(((slopes != 1) | (others != 1)).any(axis=(1, 2)))
    own = values[scaled]
    own *= slopes[scaled] if links.for_negatives is None else np.where(own < 0, others[scaled], slopes[scaled])
    values[scaled] = own
    return _summed(links.columns[used], values)


def _through_tiles(slab: Slab, tiles: Tiles) -> Slab:
    places = slab.places(tiles.shape[0])[tiles.rows]
    used = np.flatnonzero((places >= 0).reshape(len(places), -1).any(axis=1))
    values = slab.values.take(places[used], axis=0)
    values[places[used] < 0] = 0
    if tiles.rows.shape[-1] == 1:  # as in an elementwise product, where so many tiny matrices would be slow
        results = np.moveaxis(tiles.weights[:, used].mT, 0, -1) * values
    else:
        results = np.moveaxis(tiles.weights[:, used].mT @ np.moveaxis(values, -1, 0), 0, -1)
    return _summed(tiles.columns[used].ravel(), results.reshape(-1, *slab.values.shape[1:]))


def _summed(listed: Indices, values: Floats) -> Slab:
    """From values for elements that may be listed several times."""
    elements, owners = np.unique(listed, return_inverse=True)
    if len(elements) == len(listed):
        return Slab(listed, values)
    from scipy.sparse import csr_array

    sums = csr_array((np.ones(len(listed)), (owners, np.arange(len(listed))))) @ values.reshape(len(listed), -1)
    return Slab(elements, sums.reshape(len(elements), *values.shape[1:]))
