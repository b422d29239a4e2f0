"""Vectors that are affine in some variables, up to a known error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.errors import Undecided
from relucid.core.rounding import TINY, gamma, lower_or_unknown
from relucid.domains.predicate import Predicate
from relucid.ops import Affine
from relucid.ops.activation import Line

MOST_CELLS = 2**27
_BLOCK_CELLS = 2**17  # a block of rows and its temporary arrays stay in the processor's cache
_PRODUCT_CELLS = 2**21  # of a block of columns, which must be wide for a quick matrix product


def check_cells(rows: int, columns: int) -> None:
    if rows * columns > MOST_CELLS:
        raise Undecided(f"this domain would need a matrix of {rows} by {columns}; backsub needs none")


def _blocks(count: int, cells_of_each: int, most_cells: int) -> list[slice]:
    step = max(most_cells // max(cells_of_each, 1), 1)
    return [slice(start, start + step) for start in range(0, max(count, 1), step)]


@dataclass(frozen=True, eq=False)
class Forms:
    """Element i is within `error[i]` of `matrix[i] @ v + offset[i]`. Later variables, which `matrix` lacks, count 0."""

    matrix: Floats
    offset: Floats
    error: Floats

    @staticmethod
    def of_variables(count: int, first: int = 0) -> Forms:
        check_cells(count, first + count)
        return Forms(np.eye(count, first + count, first), np.zeros(count), np.zeros(count))

    def __len__(self) -> int:
        return len(self.offset)

    def __neg__(self) -> Forms:
        return Forms(-self.matrix, -self.offset, self.error)

    def slopes(self, width: int) -> Floats:
        """The matrix, padded with zeros to so many variables."""
        check_cells(len(self), width)
        if width == self.matrix.shape[1]:
            return self.matrix
        padded = np.zeros((len(self), width))
        padded[:, : self.matrix.shape[1]] = self.matrix
        return padded

    def _copy(self, width: int) -> Forms:
        """A copy that may be written to, with so many variables."""
        matrix = self.slopes(width)
        return Forms(matrix.copy() if matrix is self.matrix else matrix, self.offset.copy(), self.error.copy())

    def take(self, rows: Indices | Mask | slice) -> Forms:
        return Forms(self.matrix[rows], self.offset[rows], self.error[rows])

    def _for_each_row(self, function: Callable[[Forms], Floats]) -> Floats:
        """A number for each element, found in blocks so that no temporary array is as large as the matrix."""
        if self.matrix.size <= _BLOCK_CELLS:
            return function(self)
        blocks = _blocks(len(self), self.matrix.shape[1], _BLOCK_CELLS)
        return np.concatenate([function(self.take(rows)) for rows in blocks])

    @staticmethod
    def row_by_row(function: Callable[[slice], Forms], count: int, width: int) -> Forms:
        """The `count` forms that a function gives for blocks of rows, in which its temporary arrays are small."""
        check_cells(count, width)
        result = Forms(np.empty((count, width)), np.empty(count), np.empty(count))
        for rows in _blocks(count, width, _BLOCK_CELLS):
            result._write(rows, function(rows))
        return result

    def _write(self, rows: Indices | slice, other: Forms) -> None:
        self.matrix[rows] = other.slopes(self.matrix.shape[1])
        self.offset[rows], self.error[rows] = other.offset, other.error

    def replacing(self, rows: Indices, other: Forms) -> Forms:
        result = self._copy(max(self.matrix.shape[1], other.matrix.shape[1]))
        result._write(rows, other)
        return result

    def sizes(self, predicate: Predicate) -> Floats:
        """A bound on the sum of the absolute terms of each form, which is what rounding errors scale with."""
        magnitudes = predicate.magnitudes[: self.matrix.shape[1]]
        return self._for_each_row(lambda own: np.abs(own.matrix) @ magnitudes) + np.abs(self.offset) + self.error

    def _rounded(self, sizes: Floats, predicate: Predicate) -> Forms:
        underflow = TINY * (1 + predicate.magnitudes.sum())
        return Forms(self.matrix, self.offset, self.error * (1 + gamma(0)) + gamma(0) * sizes + underflow)

    def along(self, line: Line, predicate: Predicate) -> Forms:
        """Each element times its slope, plus its offset."""
        gain = np.abs(line.slope)
        result = Forms(line.slope[:, None] * self.matrix, line.at(self.offset), gain * self.error)
        return result._rounded(gain * self.sizes(predicate) + np.abs(line.offset), predicate)

    def scaled(self, factors: Floats | float, predicate: Predicate) -> Forms:
        return self.along(Line(np.full(len(self), factors), np.zeros(len(self))), predicate)

    def plus(self, other: Forms, predicate: Predicate) -> Forms:
        width = max(self.matrix.shape[1], other.matrix.shape[1])
        result = Forms(self.slopes(width) + other.slopes(width), self.offset + other.offset, self.error + other.error)
        return result._rounded(self.sizes(predicate) + other.sizes(predicate), predicate)

    @staticmethod
    def through(op: Affine, sources: Sequence[Forms], predicate: Predicate, own_rounding: float) -> Forms:
        """The image of some forms under an affine operator."""
        width = max(source.matrix.shape[1] for source in sources)
        check_cells(max(term.map.column_cost for term in op.terms), width)
        noise = op.noise([source.sizes(predicate) for source in sources], own_rounding)
        error = op.spread([source.error[:, None] for source in sources])[:, 0] * (1 + own_rounding) + noise
        offset = op.evaluate(*(source.offset[:, None] for source in sources))[:, 0]
        matrices, matrix = [source.slopes(width) for source in sources], np.empty((op.size, width))
        for columns in _blocks(width, op.size, _PRODUCT_CELLS):
            matrix[:, columns] = op.linear(*(each[:, columns] for each in matrices))
        return Forms(matrix, offset, error)._rounded(np.zeros(op.size), predicate)

    def least(self, predicate: Predicate, by_lp: bool = False) -> Floats:
        """A lower bound on each element, which is inf if the predicate is found to be empty."""
        least = predicate.least if by_lp else predicate.quick_least
        linear = self._for_each_row(lambda own: least(own.slopes(len(predicate))))
        rounding = gamma(0) * (np.abs(linear) + np.abs(self.offset) + self.error)
        return np.where(linear == np.inf, np.inf, lower_or_unknown(linear + self.offset - self.error - rounding))

    def most(self, predicate: Predicate, by_lp: bool = False) -> Floats:
        return self._for_each_row(lambda own: -(-own).least(predicate, by_lp))

    def range(self, predicate: Predicate, by_lp: bool = False) -> tuple[Floats, Floats]:
        return self.least(predicate, by_lp), self.most(predicate, by_lp)

    def at_most(self, limits: Floats | float, width: int) -> tuple[Floats, Floats]:
        """Rows and limits on the variables, which hold wherever each element is at most its limit."""
        rounding = gamma(0) * (np.abs(limits) + np.abs(self.offset) + self.error)
        return self.slopes(width), -lower_or_unknown(self.offset - limits - self.error - rounding)

    def join(self, predicate: Predicate, other: Forms, other_predicate: Predicate) -> tuple[Forms, Floats, Floats]:
        """The coefficients of least magnitude between those of two forms, and the range of what is left of either."""
        width = max(self.matrix.shape[1], other.matrix.shape[1])
        ours, theirs = self.slopes(width), other.slopes(width)
        shared = Forms(np.clip(0, np.minimum(ours, theirs), np.maximum(ours, theirs)), *np.zeros((2, len(self))))
        rests = [forms.plus(-shared, own).range(own) for forms, own in ((self, predicate), (other, other_predicate))]
        return shared, np.minimum(rests[0][0], rests[1][0]), np.maximum(rests[0][1], rests[1][1])

    def rounding_level(self, predicate: Predicate) -> Floats:
        """A difference that is smaller than this is lost in each element's error."""
        return 1e-12 * self.sizes(predicate) + 8 * self.error + 1e-200

    def with_slack(
        self, low: Floats, high: Floats, predicate: Predicate, as_error: bool = False
    ) -> tuple[Forms, Predicate]:
        """Add to each element a number between `low` and `high`: a new variable, or with `as_error` more error.

        A slack that is mere rounding always goes into the error.
        """
        middle, radius = low / 2 + high / 2, (high / 2 - low / 2) * (1 + gamma(0)) + gamma(0) * np.abs(low + high)
        sizes = self.sizes(predicate) + np.abs(middle)
        is_rounding = radius <= self.rounding_level(predicate) + gamma(0) * sizes
        wide = np.zeros(0, np.intp) if as_error else np.flatnonzero(~is_rounding)
        matrix = self.slopes(len(predicate) + len(wide))  # a new array, if there is any generator to write
        matrix[wide, len(predicate) + np.arange(len(wide))], radius[wide] = radius[wide], 0
        result = Forms(matrix, self.offset + middle, self.error + radius)
        wider = predicate.with_variables(-np.ones(len(wide)), np.ones(len(wide)))
        return result._rounded(sizes, wider), wider
