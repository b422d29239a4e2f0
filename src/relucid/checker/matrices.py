"""The weights of an affine node as matrices. A large convolution or average pool is one with no listed entries."""

from __future__ import annotations

import sys
from itertools import pairwise
from typing import Any

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.stencil import Stencil
from relucid.ops.affine import Term
from relucid.ops.maps import LinearMap
from relucid.ops.stencil import stencil_of

_DENSE_CELLS = 2**19  # of a matrix with few entries; a smaller one is not worth importing SciPy for
_DENSE_CELLS_BESIDE_SCIPY = 2**16
_FEW_ENTRIES = 2**19  # of a convolution or pool; so few are quicker to multiply by if they are listed
_FEW_ENTRIES_PER_ELEMENT = 8  # and so few take less room than the intervals and planes around them
_GATHERED_CELLS = 2**17  # at a time, so that they stay in the cache


def entries(term: Term, weights: Array, rows: Indices | None = None) -> tuple[Indices, Indices, Array]:
    """Rows, columns and values of the term's matrix, or of some of its rows, with these numbers for its weights."""
    own = term.map.with_weights(weights)
    return own.entries() if rows is None else own.entries_of(rows)


class StencilMatrix:
    """A stencil as a matrix [target, source], for `array @ matrix`. Each result is a plain sum of its products."""

    __array_ufunc__ = None  # so that NumPy leaves `array @ matrix` to this class

    def __init__(self, stencil: Stencil, transpose: StencilMatrix | None = None) -> None:
        groups, targets, _, sources = stencil.weights.shape
        self._feeds, self._target_shape = stencil.feeds, (groups, targets, len(stencil.reads))
        self._filters = stencil.weights.reshape(groups, -1, sources).mT  # [group, source, target and tap]
        reverse = Stencil(stencil.weights.transpose(0, 3, 2, 1), reads=stencil.feeds, feeds=stencil.reads)
        self.T = transpose or StencilMatrix(reverse, self)
        self.groups, self.shape = groups, (groups * targets * len(stencil.reads), groups * sources * len(stencil.feeds))
        self.most_in_a_column = targets * int((stencil.feeds >= 0).sum(axis=1).max())

    def __rmatmul__(self, rows: Floats) -> Floats:
        """From [row, target] to [row, source]."""
        (groups, sources, depth), (_, targets, positions), count = self._filters.shape, self._target_shape, len(rows)
        padded = np.zeros((groups, targets, positions + 1, count))  # a tap that feeds nothing names the last, -1
        padded[:, :, :-1] = rows.T.reshape(groups, targets, positions, count)
        result = np.empty((groups, sources, len(self._feeds), count))
        step = max(_GATHERED_CELLS // (groups * depth * max(count, 1)), 1)
        for start in range(0, len(self._feeds), step):
            feeds = self._feeds[start : start + step]
            gathered = padded.take(feeds.T, axis=2).reshape(groups, depth, len(feeds) * count)
            result[:, :, start : start + step] = (self._filters @ gathered).reshape(groups, sources, len(feeds), count)
        return result.reshape(groups * sources * len(self._feeds), count).T

    def times_listed(self, places: Indices, values: Floats, is_wanted: Mask) -> tuple[Indices, Floats]:
        """For a single group: the wanted sources that some targets reach, and their results as [source, column].

        `places` gives each target its row of `values`, or -1 if it is zero. Each position takes one small product.
        """
        table = np.pad(places.reshape(self._target_shape[1:]), ((0, 0), (0, 1)), constant_values=-1)
        is_reached = (table.max(axis=0)[self._feeds] >= 0).any(axis=1, keepdims=True)
        positions, channels = np.nonzero(is_reached & is_wanted.reshape(-1, len(self._feeds)).T)
        starts = np.flatnonzero(np.diff(positions, prepend=-1, append=-1))  # of each position's results
        rows = table[:, self._feeds[positions[starts[:-1]]]].transpose(1, 0, 2).reshape(-1, self._filters.shape[2])
        owners, taps = np.nonzero(rows >= 0)
        rows, firsts = rows[owners, taps], np.searchsorted(owners, np.arange(len(starts)))  # of each position's terms
        result, filters = np.empty((len(positions), values.shape[1])), self._filters[0].T
        for (start, stop), (first, last) in zip(pairwise(starts.tolist()), pairwise(firsts.tolist()), strict=True):
            weights = filters.take(taps[first:last], axis=0)
            if stop - start < weights.shape[1]:
                weights = weights.take(channels[start:stop], axis=1)
            np.dot(weights.T, values.take(rows[first:last], axis=0), out=result[start:stop])
        return channels * len(self._feeds) + positions, result

    def sum(self, axis: int) -> Floats:
        if axis == 1:
            return self.T.sum(axis=0)
        return (np.ones((1, np.prod(self._target_shape))) @ self)[0]


def as_matrix(linear: LinearMap) -> tuple[Any, int]:
    """The map as a matrix, and the most entries in any of its rows or columns."""
    height, width = linear.shape
    is_large = height * linear.fan_in > max(_FEW_ENTRIES, _FEW_ENTRIES_PER_ELEMENT * (height + width))
    stencil = stencil_of(linear, False, "float64") if is_large else None
    if stencil and len(stencil.reads) * len(stencil.feeds) > 1:  # with one position, it is a plain matrix
        matrix = StencilMatrix(stencil)
        return matrix, max(matrix.most_in_a_column, matrix.T.most_in_a_column)
    rows, columns, values = linear.entries()
    longest = max(np.bincount(each).max(initial=0) for each in (rows, columns))
    most_cells = min(_DENSE_CELLS, _DENSE_CELLS_BESIDE_SCIPY) if "scipy.sparse" in sys.modules else _DENSE_CELLS
    if height * width <= max(most_cells, 16 * len(values)):
        return np.bincount(rows * width + columns, values, height * width).reshape(height, width).astype(float), longest
    from scipy.sparse import csr_array

    return csr_array((values, (rows, columns)), shape=linear.shape), longest


class Block:
    """The weights from one source of an affine node: rounded, their sizes, and how far each may be from the truth."""

    def __init__(self, term: Term) -> None:
        value, error = term.weights.value, term.weights.error
        self.weights, self.longest_sum = as_matrix(term.map.with_weights(value))
        self.sizes, _ = as_matrix(term.map.with_weights(np.abs(value)))
        self.errors = None if error is None else as_matrix(term.map.with_weights(error))[0]
