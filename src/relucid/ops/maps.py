"""Linear maps on batches of flat vectors. How one is stored stays private to it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from relucid.core.arrays import Array, Indices, Mask
from relucid.core.tensors import DeviceConstant, is_tensor, namespace
from relucid.ops.windows import Windows

_DENSE_ENOUGH = 2**17  # up to this many cells a plain matrix is as quick, and spares importing SciPy
_PATCH_CELLS, _LEAST_COLUMNS = 2**22, 256  # patches are many times their input, so wide batches go in blocks
_WORTH_SKIPPING = 2**12


def _is_worth_skipping(vectors: Array) -> bool:
    """Whether to look for zeros in a batch. On a device, that would make the host wait."""
    return not is_tensor(vectors) and vectors.size >= _WORTH_SKIPPING


@dataclass(frozen=True, eq=False)
class LinearMap(ABC):
    """`apply` and `apply_transpose` take [element, batch]: a NumPy array, or a PyTorch tensor in float32 or float64.

    For a tensor, just call them. The weights are copied to its device and rounded to its type, once for each map, so
    keep the map and not only its weights. The result is a tensor there, which need not be contiguous, and may share
    memory with the argument. In float64 each output is a plain sum of products. In float32 a GPU may use TF32 or
    Winograd's method, so no proof may rest on that.
    """

    weights: Array

    reads_a_view: ClassVar[bool] = False  # see `views.py`
    slides: ClassVar[bool] = False  # it is a convolution or a pool, whose entries far outnumber its weights

    def with_weights(self, weights: Array) -> Self:
        """The same structure with other numbers: absolute values, errors or Fractions."""
        return replace(self, weights=weights)

    @cached_property
    def _weights(self) -> DeviceConstant:
        return DeviceConstant(self.weights)

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The sizes of the output and of the input."""

    @property
    @abstractmethod
    def fan_in(self) -> int:
        """The largest number of products that one output sums."""

    @property
    def longest_sum(self) -> int:
        """The largest number of products in one sum, in either direction."""
        return max(self.shape)

    @property
    def column_cost(self) -> int:
        """The elements of working memory that each column of a batch takes."""
        return max(self.shape)

    @property
    def is_diagonal(self) -> bool:
        """Then `weights` is the diagonal."""
        return False

    @property
    def as_convolution(self) -> Convolution | None:
        return None

    @property
    def listed_weights(self) -> Array:
        """The weights as certificates of version 1 hash them."""
        return self.weights

    def as_sparse(self) -> Sparse:
        rows, columns, values = self.entries()
        return Sparse(values, rows, columns, *self.shape)

    def places(self, outputs: Indices) -> Indices:
        """Numbers that are close for outputs which depend on much the same inputs."""
        return outputs

    def entries_of(self, outputs: Indices) -> tuple[Indices, Indices, Array]:
        """The `entries` of some different outputs."""
        rows, columns, values = self.entries()
        is_chosen = np.zeros(self.shape[0], bool)
        is_chosen[outputs] = True
        kept = is_chosen[rows]
        return rows[kept], columns[kept], values[kept]

    def block(self, outputs: Indices, inputs: Indices) -> LinearMap | None:
        """The map from some inputs to some outputs, both in rising order. None if it would have to list its entries."""
        return None

    def reads(self, outputs: Mask, with_zeros: bool = False) -> Mask:
        """The inputs on which some of these outputs depend. Weights of zero count only `with_zeros`."""
        links = np.ones(self.weights.shape) if with_zeros else (self.weights != 0).astype(float)
        return self.with_weights(links).apply_transpose(outputs[:, None].astype(float))[:, 0] > 0

    @abstractmethod
    def apply(self, vectors: Array) -> Array: ...

    @abstractmethod
    def apply_transpose(self, vectors: Array) -> Array: ...

    @abstractmethod
    def entries(self) -> tuple[Indices, Indices, Array]:
        """Rows, columns and values. Entries in the same cell add up."""


@dataclass(frozen=True, eq=False)
class Dense(LinearMap):
    @property
    def shape(self) -> tuple[int, int]:
        return self.weights.shape[0], self.weights.shape[1]

    @property
    def fan_in(self) -> int:
        return int(np.count_nonzero(self.weights, axis=1).max())

    def block(self, outputs: Indices, inputs: Indices) -> Dense:
        return Dense(self.weights[np.ix_(outputs, inputs)])

    def apply(self, vectors: Array) -> Array:
        return self._weights.like(vectors) @ vectors

    def apply_transpose(self, vectors: Array) -> Array:
        if _is_worth_skipping(vectors):  # rows of zeros are common: dead units, and units that were not asked for
            used = np.flatnonzero((vectors != 0).any(axis=1))
            if len(used) < 0.8 * len(vectors):
                return self.weights[used].T @ vectors[used]
        return self._weights.like(vectors).T @ vectors

    def entries(self) -> tuple[Indices, Indices, Array]:
        rows, columns = np.nonzero(self.weights)
        return rows, columns, self.weights[rows, columns]


@dataclass(frozen=True, eq=False)
class Sparse(LinearMap):
    rows: Indices
    columns: Indices
    outputs: int
    inputs: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs

    @property
    def fan_in(self) -> int:
        return int(np.bincount(self.rows).max(initial=0))

    @property
    def longest_sum(self) -> int:
        return max(self.shape) + self.fan_in  # repeated entries are summed first

    @cached_property
    def _matrix(self) -> Any:
        cells = self.outputs * self.inputs
        if cells <= max(_DENSE_ENOUGH, 4 * len(self.rows)):
            summed = np.bincount(self.rows * self.inputs + self.columns, self.weights, cells)
            return summed.astype(self.weights.dtype).reshape(self.shape)
        from scipy.sparse import csr_array

        return csr_array((self.weights, (self.rows, self.columns)), shape=self.shape)

    @cached_property
    def _matrices(self) -> tuple[DeviceConstant, DeviceConstant]:
        """The matrix and its transpose."""
        return DeviceConstant(self._matrix), DeviceConstant(self._matrix.T)

    @cached_property
    def is_diagonal(self) -> bool:
        order = np.arange(self.outputs)
        return self.outputs == self.inputs and np.array_equal(self.rows, order) and np.array_equal(self.columns, order)

    def _scatter(self, vectors: Array, sources: Indices, targets: Indices, size: int) -> Array:
        result = np.zeros((size, vectors.shape[1]), dtype=object)
        used = (vectors != 0).any(axis=1)[sources]  # products of Fractions are slow, and most of these are zero
        np.add.at(result, targets[used], self.weights[used, None] * vectors[sources[used]])
        return result

    def apply(self, vectors: Array) -> Array:
        if self.is_diagonal:
            return self._weights.like(vectors)[:, None] * vectors
        if vectors.dtype == object:
            return self._scatter(vectors, self.columns, self.rows, self.outputs)
        return self._matrices[0].like(vectors) @ vectors

    def apply_transpose(self, vectors: Array) -> Array:
        if self.is_diagonal:
            return self._weights.like(vectors)[:, None] * vectors
        if vectors.dtype == object:
            return self._scatter(vectors, self.rows, self.columns, self.inputs)
        return self._matrices[1].like(vectors) @ vectors

    def entries(self) -> tuple[Indices, Indices, Array]:
        return self.rows, self.columns, self.weights


@dataclass(frozen=True, eq=False)
class Convolution(LinearMap):
    """`weights` is [group, output channel, input channel, tap]. With `transposed`, the map runs the other way."""

    windows: Windows
    transposed: bool = False

    slides = True

    @property
    def as_convolution(self) -> Convolution:
        return self

    @cached_property
    def _sizes(self) -> tuple[int, int]:
        groups, outputs, inputs, _ = self.weights.shape
        return groups * outputs * math.prod(self.windows.positions), groups * inputs * math.prod(self.windows.image)

    def _filters(self, vectors: Array) -> Array:
        """[group, output channel, input channel and tap], for use on these vectors."""
        return self._weights.like(vectors).reshape(*self.weights.shape[:2], -1)

    @property
    def shape(self) -> tuple[int, int]:
        return self._sizes[::-1] if self.transposed else self._sizes

    @property
    def fan_in(self) -> int:
        return self.weights.shape[1 if self.transposed else 2] * self.weights.shape[3]

    @property
    def longest_sum(self) -> int:
        return max(self.weights.shape[1:3]) * self.weights.shape[3]

    @property
    def column_cost(self) -> int:
        groups, _, inputs, taps = self.weights.shape
        return max(*self.shape, groups * inputs * taps * math.prod(self.windows.positions))

    def _correlate(self, vectors: Array) -> Array:
        if self._suits_torch(vectors):
            return self._by_torch(vectors, spreads=False)
        filters = self._filters(vectors)
        groups, _, depth = filters.shape
        batch, block = vectors.shape[1], max(_PATCH_CELLS // self.column_cost, _LEAST_COLUMNS)
        if batch > block:
            blocks = [self._correlate(vectors[:, start : start + block]) for start in range(0, batch, block)]
            return namespace(vectors).concat(blocks, axis=1)
        patches = self.windows.unfold(vectors.reshape(-1, *self.windows.image, batch))
        return (filters @ patches.reshape(groups, depth, -1)).reshape(-1, batch)

    def _spread(self, vectors: Array) -> Array:
        if self._suits_torch(vectors):
            return self._by_torch(vectors, spreads=True)
        groups, outputs, inputs, taps = self.weights.shape
        images = vectors.reshape(groups * outputs, *self.windows.positions, -1)
        first = [0] * len(self.windows.positions)
        if _is_worth_skipping(vectors) and not (images[:, 0].any() and images[:, -1].any()):
            # Bounds on neighbouring units involve only a block of positions.
            used = np.nonzero((images != 0).any(axis=0).any(axis=-1))
            first, last = ([int(pick(axis, default=0)) for axis in used] for pick in (min, max))
            images = images[:, *(slice(start, end + 1) for start, end in zip(first, last, strict=True))]
        filters, rows = self._filters(vectors).swapaxes(1, 2), images.reshape(groups, outputs, -1)
        patches = filters * rows if outputs == 1 else filters @ rows  # NumPy is slow at products of one term
        spread = self.windows.fold(patches.reshape(groups * inputs, taps, *images.shape[1:]), tuple(first))
        return spread.reshape(-1, vectors.shape[1])

    def _suits_torch(self, vectors: Array) -> bool:
        """Proofs are in float64, and cuDNN may take a Fourier transform there, whose error our terms do not cover."""
        return is_tensor(vectors) and vectors.itemsize == 4 and len(self.windows.image) <= 3

    def _by_torch(self, vectors: Array, spreads: bool) -> Array:
        from relucid.ops.torch_convolution import correlate, spread

        windows, (groups, _, inputs, _), batch = self.windows, self.weights.shape, vectors.shape[1]
        kernel, shape = (spread, windows.positions) if spreads else (correlate, windows.image)
        filters = self._weights.like(vectors).reshape(-1, inputs, *windows.kernel)
        return kernel(vectors.T.reshape(batch, -1, *shape), filters, windows, groups).reshape(batch, -1).T

    def places(self, outputs: Indices) -> Indices:
        return outputs % math.prod(self.windows.image if self.transposed else self.windows.positions)

    def reads(self, outputs: Mask, with_zeros: bool = False) -> Mask:
        """With zeros, all the channels of a group read alike, so one can stand for them."""
        groups, filters, depth, taps = self.weights.shape
        if not with_zeros or filters * depth == 1:
            return super().reads(outputs, with_zeros)
        read, written = (filters, depth) if self.transposed else (depth, filters)
        thin = Convolution(np.ones((groups, 1, 1, taps)), self.windows, self.transposed)
        sites = thin.reads(outputs.reshape(groups, written, -1).any(axis=1).ravel())
        return np.repeat(sites.reshape(groups, 1, -1), read, axis=1).ravel()

    def apply(self, vectors: Array) -> Array:
        return self._spread(vectors) if self.transposed else self._correlate(vectors)

    def apply_transpose(self, vectors: Array) -> Array:
        return self._correlate(vectors) if self.transposed else self._spread(vectors)

    def entries(self) -> tuple[Indices, Indices, Array]:
        return self.entries_of(np.arange(self.shape[0]))

    def entries_of(self, outputs: Indices) -> tuple[Indices, Indices, Array]:
        _, filters, inputs, taps = self.weights.shape
        windows = self.windows
        if self.transposed:
            channel, pixel = np.divmod(outputs, math.prod(windows.image))
            group, depth = np.divmod(channel, inputs)
            places, values = windows.positions_over[:, pixel].T, self.weights[group, :, depth]
            starts = (group[:, None] * filters + np.arange(filters)) * math.prod(windows.positions)
        else:
            channel, position = np.divmod(outputs, math.prod(windows.positions))
            places, values = windows.pixels_under[:, position].T, self.weights.reshape(-1, inputs, taps)[channel]
            starts = (channel[:, None] // filters * inputs + np.arange(inputs)) * math.prod(windows.image)
        # These are [output, channel that it reads, tap].
        rows, columns = np.broadcast_arrays(outputs[:, None, None], starts[:, :, None] + places[:, None])
        inside = np.broadcast_to(places[:, None] >= 0, values.shape)
        return rows[inside], columns[inside], values[inside]
