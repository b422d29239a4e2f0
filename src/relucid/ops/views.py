"""Linear maps that read their source through a view, and multiply without listing their entries."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from relucid.core.arrays import Array, Indices, distinct_rows
from relucid.core.tensors import DeviceConstant, is_tensor, namespace
from relucid.ops.maps import LinearMap, Sparse
from relucid.ops.windows import Windows

_MANY_WEIGHTS = 2**20  # they outgrow the cache, and a row's product costs far more than looking the row up


@dataclass(frozen=True, eq=False)
class View:
    """A tensor made of some elements of a source of `source_size`. `index` holds each element's position there."""

    index: Indices
    source_size: int

    @cached_property
    def is_whole(self) -> bool:
        return np.array_equal(self.index.ravel(), np.arange(self.source_size))

    @cached_property
    def most_reads(self) -> int:
        """Of any one element of the source."""
        return int(np.bincount(self.index.ravel()).max())

    @cached_property
    def _selection(self) -> Sparse:
        count = self.index.size
        return Sparse(np.ones(count, np.int8), np.arange(count), self.index.ravel(), count, self.source_size)

    @cached_property
    def _index(self) -> DeviceConstant:
        return DeviceConstant(self.index)

    def read(self, source: Array) -> Array:
        """[element, *batch] to [*index.shape, *batch]."""
        if self.is_whole:
            return source.reshape(*self.index.shape, *source.shape[1:])
        return source[self._index.beside(source)]

    def add_up(self, values: Array) -> Array:
        """The transpose of `read`, for [*index.shape, batch]."""
        values = values.reshape(self.index.size, -1)
        if self.is_whole:
            return values
        if self.most_reads > 1:
            return self._selection.apply_transpose(values)
        total = namespace(values).zeros((self.source_size, values.shape[1]), dtype=values.dtype, device=values.device)
        total[self._index.beside(values).ravel()] = values
        return total


@dataclass(frozen=True, eq=False)
class ViewMap(LinearMap):
    view: View

    reads_a_view = True

    @property
    @abstractmethod
    def output_size(self) -> int: ...

    @property
    def shape(self) -> tuple[int, int]:
        return self.output_size, self.view.source_size

    @property
    def longest_sum(self) -> int:
        return max(self.shape) * self.view.most_reads + self.fan_in

    @property
    def column_cost(self) -> int:
        return max(*self.shape, self.view.index.size)

    def entries(self) -> tuple[Indices, Indices, Array]:
        return self.entries_of(np.arange(self.output_size))

    @property
    def listed_weights(self) -> Array:
        return self.entries()[2]


def _by_distinct_rows(operand: Array, weights: Array) -> Array:
    """[stack, row, term, batch] times [term, column], as one product. Padded sets have many rows that are equal."""
    stack, count, terms, batch = operand.shape
    rows = np.ascontiguousarray(operand.swapaxes(2, 3)).reshape(-1, terms)
    firsts, alike = distinct_rows(rows)
    return (rows[firsts] @ weights)[alike].reshape(stack, count, batch, -1).swapaxes(2, 3)


@dataclass(frozen=True, eq=False)
class MatrixProduct(ViewMap):
    """A stack of matrix products: the view times the weights, or with `weights_first` the weights times the view.

    The first factor is [stack, row, term] and the second [stack, term, column]. The weights' stack may be 1.
    """

    weights_first: bool = False

    @cached_property
    def _output_shape(self) -> tuple[int, int, int]:
        first, second = (self.weights, self.view.index) if self.weights_first else (self.view.index, self.weights)
        return len(self.view.index), first.shape[1], second.shape[2]

    @property
    def output_size(self) -> int:
        return math.prod(self._output_shape)

    @property
    def fan_in(self) -> int:
        return self.weights.shape[2 if self.weights_first else 1]

    def block(self, outputs: Indices, inputs: Indices) -> MatrixProduct | None:
        """Whole rows of the view, times weights that all the rows share."""
        width = self._output_shape[2]
        rows = np.unique(outputs // width)
        if self.weights_first or len(self.weights) > 1 or len(outputs) != len(rows) * width:
            return None
        index = self.view.index.reshape(1, -1, self.fan_in)[:, rows]
        if not np.isin(index, inputs).all():
            return None
        return replace(self, view=View(np.searchsorted(inputs, index), len(inputs)))

    def _times(self, weights: Array, operand: Array) -> Array:
        """`weights` as a factor of `operand`, which has a batch for its last axis."""
        if weights.shape[1:] == (1, 1):
            return weights[..., None] * operand
        if self.weights_first:
            return weights @ operand.reshape(*operand.shape[:2], -1)
        if operand.shape[-1] == 1:
            return operand[..., 0] @ weights
        if is_tensor(operand):  # PyTorch would copy the weights for each row
            stack, rows, terms, batch = operand.shape
            product = operand.swapaxes(2, 3).reshape(stack, -1, terms) @ weights
            return product.reshape(stack, rows, batch, -1).swapaxes(2, 3)
        if len(weights) == 1 and weights.size >= _MANY_WEIGHTS and operand.dtype != object:
            return _by_distinct_rows(operand, weights[0])
        return weights.swapaxes(1, 2)[:, None] @ operand

    def apply(self, vectors: Array) -> Array:
        return self._times(self._weights.like(vectors), self.view.read(vectors)).reshape(self.output_size, -1)

    def apply_transpose(self, vectors: Array) -> Array:
        weights = self._weights.like(vectors).swapaxes(1, 2)
        return self.view.add_up(self._times(weights, vectors.reshape(*self._output_shape, -1)))

    def entries_of(self, outputs: Indices) -> tuple[Indices, Indices, Array]:
        stack, row, column = np.unravel_index(outputs, self._output_shape)
        own = stack % len(self.weights)
        if self.weights_first:
            inputs, values = self.view.index[stack, :, column], self.weights[own, row]
        else:
            inputs, values = self.view.index[stack, row], self.weights[own, :, column]
        return np.repeat(outputs, self.fan_in), inputs.ravel(), values.ravel()


@dataclass(frozen=True, eq=False)
class AveragePool(ViewMap):
    """The view is [channel, *image]. Each window's sum is multiplied by the weight of its position."""

    windows: Windows

    slides = True

    @property
    def output_size(self) -> int:
        return len(self.view.index) * self.weights.size

    @cached_property
    def fan_in(self) -> int:
        return int((self.windows.pixels_under >= 0).sum(axis=0).max())

    @property
    def column_cost(self) -> int:
        return max(super().column_cost, self.output_size * math.prod(self.windows.kernel))

    def places(self, outputs: Indices) -> Indices:
        return outputs % self.weights.size

    def apply(self, vectors: Array) -> Array:
        # The sum is of weighted elements, so that it overflows no sooner than the result.
        weights = self._weights.like(vectors).reshape(*self.windows.positions, 1)
        terms = self.windows.unfold(self.view.read(vectors)) * weights
        return terms.sum(axis=1).reshape(self.output_size, -1)

    def apply_transpose(self, vectors: Array) -> Array:
        positions, channels = self.windows.positions, len(self.view.index)
        shares = vectors.reshape(channels, 1, *positions, -1) * self._weights.like(vectors).reshape(*positions, 1)
        patches = namespace(shares).broadcast_to(shares, (channels, math.prod(self.windows.kernel), *shares.shape[2:]))
        return self.view.add_up(self.windows.fold(patches, (0,) * len(positions)))

    def entries_of(self, outputs: Indices) -> tuple[Indices, Indices, Array]:
        channel, position = np.divmod(outputs, self.weights.size)
        pixels = self.windows.pixels_under.T[position]
        own, tap = np.nonzero(pixels >= 0)
        inputs = self.view.index.reshape(len(self.view.index), -1)[channel[own], pixels[own, tap]]
        return outputs[own], inputs, self.weights[position[own]]


@dataclass(frozen=True, eq=False)
class DiagonalPlusRankOne(ViewMap):
    """On each row x of the view, `d * x + u * (v @ x)`. `weights` is [3, row, element], for d, u and v."""

    @property
    def output_size(self) -> int:
        return self.view.index.size

    @property
    def fan_in(self) -> int:
        return self.view.index.shape[1] + 2

    def _times(self, x: Array, transposed: bool) -> Array:
        diagonal, u, v = self._weights.like(x)
        outer, inner = (v, u) if transposed else (u, v)
        return diagonal[..., None] * x + outer[..., None] * (inner[:, None] @ x)

    def apply(self, vectors: Array) -> Array:
        return self._times(self.view.read(vectors), transposed=False).reshape(self.output_size, -1)

    def apply_transpose(self, vectors: Array) -> Array:
        return self.view.add_up(self._times(vectors.reshape(*self.view.index.shape, -1), transposed=True))

    def entries_of(self, outputs: Indices) -> tuple[Indices, Indices, Array]:
        (diagonal, outer, inner), index = self.weights, self.view.index
        row, element = np.divmod(outputs, index.shape[1])
        inputs = np.column_stack([index[row, element], index[row]])
        values = np.column_stack([diagonal[row, element], outer[row, element, None] * inner[row]])
        return np.repeat(outputs, inputs.shape[1]), inputs.ravel(), values.ravel()
