"""What the reductions do with each kind of linear map. `rules_of` is the only place where they tell the kinds apart."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import ClassVar

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.formats.writers.layout import ListedPool, by_map, convolution_shapes, pool_shapes, row_table
from relucid.ops.affine import Term
from relucid.ops.maps import Convolution, Dense, LinearMap, Sparse
from relucid.ops.windows import Windows

OUTPUT, SOURCE = 0, 1  # the sides of a map


def whole_channels(mask: Mask, channels: int) -> Mask:
    """Every element of each channel that has one in `mask`."""
    return np.repeat(mask.reshape(channels, -1).any(axis=1), len(mask) // channels)


def channels_under(kept: Mask, windows: Windows, source_size: int) -> Mask | None:
    """If some outputs of a pool are whole channels, those channels of its source."""
    channels = pool_shapes(windows, source_size)[OUTPUT][0]
    if not np.array_equal(kept, whole_channels(kept, channels)):
        return None
    return np.repeat(kept.reshape(channels, -1)[:, 0], source_size // channels)


def places_among(kept: Mask) -> Indices:
    """The position of each element once the others are gone."""
    return np.cumsum(kept) - 1


def rearranged(term: Term, rearrange: Callable[[Array], Array], like: LinearMap | None = None) -> Term:
    """A term whose weights are picked from this one's, and so stay exact."""
    weights = term.weights.rearranged(rearrange)
    return Term((like or term.map).with_weights(weights.value), weights)


@dataclass(frozen=True)
class MatrixForm:
    """A map that applies one matrix, to its source or to each patch of it."""

    matrix: Floats  # [output channel, term]
    patches: Callable[[Array], Array]  # from the source's [element, batch] to [term, patch and batch]
    factors: Callable[[Floats, Floats], tuple[LinearMap, LinearMap]]  # two maps that apply one matrix after another


class MapRules(ABC):
    """Masks say which elements of the output or of the source are meant."""

    linear: LinearMap
    is_dense: ClassVar[bool] = False
    is_listed: ClassVar[bool] = False  # entry by entry, so that it can read any part of its source

    @property
    def is_learnt(self) -> bool:
        """It holds a layer's weights, and does more than move, scale, add up or average elements."""
        return True

    @property
    def as_matrix(self) -> MatrixForm | None:
        return None

    @property
    def output_channels(self) -> int:
        return self.linear.shape[OUTPUT]

    @property
    def filtered_channels(self) -> int | None:
        """The channels of its source, if it is a convolution."""
        return None

    def removable_parts(self, side: int) -> int:
        """The number of equal runs of elements, on one side, that stay or go together."""
        return self.linear.shape[side]

    def reads(self, term: Term, needed: Mask) -> Mask:
        """The elements of the source that it takes for the needed outputs."""
        used = self.linear.with_weights(((self.linear.weights != 0) | (term.weights.radius != 0)).astype(float))
        reads = used.apply_transpose(needed[:, None].astype(float))[:, 0] > 0
        return whole_channels(reads, self.removable_parts(SOURCE))

    @abstractmethod
    def spread_over_weights(self, values: Array, side: int) -> Array:
        """A value for each channel of one side, in a shape that broadcasts against the weights."""

    def weights_on(self, elements: Mask) -> Mask:
        """The weights that read nothing but these elements of the source."""
        return self.spread_over_weights(elements, SOURCE)

    @abstractmethod
    def restricted(self, term: Term, rows: Mask, columns: Mask) -> Term:
        """The term between these elements of its output and of its source alone."""


@dataclass(frozen=True)
class _DenseRules(MapRules):
    linear: Dense

    is_dense = True

    @property
    def as_matrix(self) -> MatrixForm:
        return MatrixForm(self.linear.weights, lambda x: x, lambda first, second: (Dense(first), Dense(second)))

    def spread_over_weights(self, values: Array, side: int) -> Array:
        return values.reshape(-1, 1) if side == OUTPUT else values.reshape(1, -1)

    def restricted(self, term: Term, rows: Mask, columns: Mask) -> Term:
        return rearranged(term, itemgetter(np.ix_(rows, columns)))


@dataclass(frozen=True)
class _ConvolutionRules(MapRules):
    linear: Convolution

    @property
    def _groups(self) -> int:
        return len(self.linear.weights)

    @property
    def as_matrix(self) -> MatrixForm | None:
        if self._groups > 1 or self.linear.transposed:
            return None
        return MatrixForm(self.linear.weights.reshape(self.output_channels, -1), self._patches, self._factors)

    def _patches(self, x: Array) -> Array:
        windows = self.linear.windows
        return windows.unfold(x.reshape(-1, *windows.image, x.shape[1])).reshape(self.linear.weights[0, 0].size, -1)

    def _factors(self, first: Floats, second: Floats) -> tuple[LinearMap, LinearMap]:
        positions = self.linear.windows.positions
        ones = (1,) * len(positions)
        pointwise = Windows(positions, ones, ones, ones, (0,) * len(positions), positions)
        filters = first.reshape(1, len(first), *self.linear.weights.shape[2:])
        return self.linear.with_weights(filters), Convolution(second[None, :, :, None], pointwise)

    @property
    def output_channels(self) -> int:
        return convolution_shapes(self.linear)[OUTPUT][0]

    @property
    def filtered_channels(self) -> int:
        return convolution_shapes(self.linear)[SOURCE][0]

    def removable_parts(self, side: int) -> int:
        """Groups must all keep one size, so they go whole."""
        return self._groups if self._groups > 1 else convolution_shapes(self.linear)[side][0]

    def reads(self, term: Term, needed: Mask) -> Mask:
        if self._groups == 1:
            return super().reads(term, needed)
        return np.repeat(needed.reshape(self._groups, -1).any(axis=1), self.linear.shape[SOURCE] // self._groups)

    def spread_over_weights(self, values: Array, side: int) -> Array:
        side_of_filters = SOURCE if self.linear.transposed else OUTPUT
        return values.reshape((self._groups, -1, 1, 1) if side == side_of_filters else (self._groups, 1, -1, 1))

    def weights_on(self, elements: Mask) -> Mask:
        return self.spread_over_weights(elements.reshape(self.filtered_channels, -1).min(axis=1), SOURCE)

    def restricted(self, term: Term, rows: Mask, columns: Mask) -> Term:
        kept = [mask.reshape(self.removable_parts(side), -1)[:, 0] for side, mask in enumerate((rows, columns))]
        if self._groups > 1:
            return rearranged(term, itemgetter(kept[OUTPUT]))
        outer, inner = kept[::-1] if self.linear.transposed else kept
        return rearranged(term, lambda array: array[:, outer][:, :, inner])


@dataclass(frozen=True)
class _SparseRules(MapRules):
    linear: Sparse

    is_listed = True

    @property
    def is_learnt(self) -> bool:
        sizes = np.abs(row_table(self.linear)[1])
        return bool(((sizes != 0) & (sizes != sizes.max(axis=1, keepdims=True))).any())

    def spread_over_weights(self, values: Array, side: int) -> Array:
        return values.ravel()[self.linear.rows if side == OUTPUT else self.linear.columns]

    def restricted(self, term: Term, rows: Mask, columns: Mask) -> Term:
        linear = self.linear
        own = rows[linear.rows] & columns[linear.columns]
        places = places_among(rows)[linear.rows[own]], places_among(columns)[linear.columns[own]]
        return rearranged(
            term, itemgetter(own), Sparse(linear.weights[own], *places, int(rows.sum()), int(columns.sum()))
        )


@dataclass(frozen=True)
class _PoolRules(_SparseRules):
    """It stays a pool as long as it loses only whole channels."""

    linear: ListedPool

    def reads(self, term: Term, needed: Mask) -> Mask:
        channels = channels_under(needed, self.linear.windows, self.linear.inputs)
        has_all_weights = self.spread_over_weights(needed, OUTPUT) <= (self.linear.weights != 0)
        return channels if channels is not None and has_all_weights.all() else super().reads(term, needed)

    def restricted(self, term: Term, rows: Mask, columns: Mask) -> Term:
        term = super().restricted(term, rows, columns)
        channels = channels_under(rows, self.linear.windows, len(columns))
        if channels is None or not np.array_equal(channels, columns):
            return term
        part = term.map.as_sparse()
        return replace(term, map=ListedPool(part.weights, part.rows, part.columns, *part.shape, self.linear.windows))


def rules_of(linear: LinearMap) -> MapRules:
    rules: MapRules = by_map(linear, _DenseRules, _ConvolutionRules, _SparseRules, _PoolRules)
    return rules
