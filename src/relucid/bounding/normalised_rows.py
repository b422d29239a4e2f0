"""A zonotope around a normalisation x t, whose result hardly depends on the length of x.

Let e be the direction of a row's centre, and write the row as `a e + w`, with w across e. The result is
`(t a) e + t w`. Its length is nearly fixed, so t a varies only in the second order. And t w is w times the middle of
t's interval, plus a small multiple of w, which lies in an ellipsoid. Bounding each element of that by itself would let
all be at their largest at once.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from relucid.bounding.dense_zonotope import DenseZonotope
from relucid.core.arrays import Floats
from relucid.core.rounding import TINY, Reals, gamma
from relucid.graph.intervals import Intervals
from relucid.graph.row_operators import NormalisedRows
from relucid.ops.affine import Affine, Term
from relucid.ops.coupled import centre_and_radius
from relucid.ops.maps import Sparse
from relucid.ops.operator import Interval
from relucid.ops.views import MatrixProduct, View

_SQUARINGS = 5  # of a form, whose largest eigenvalue is then known to within a few per cent


def largest_eigenvalues(forms: Floats, squarings: int = _SQUARINGS) -> Floats:
    """A bound on the spectral norm of each form. Its square is that of A A', which is at most its Frobenius norm."""
    rounding = gamma(forms.shape[1] ** 2)
    norms = np.linalg.norm(forms, axis=(1, 2)) * (1 + rounding) + np.sqrt(TINY)
    if not squarings:
        return norms
    scaled = forms / norms[:, None, None]
    return norms * np.sqrt(largest_eigenvalues(scaled @ scaled.mT, squarings - 1) + 2 * rounding)


class Normalised(NamedTuple):
    """A node's zonotope, but for a new generator and a new ball for each row."""

    linear: DenseZonotope
    generators: Floats  # [element, row]
    balls: Floats  # [element, row, axis]


class DecomposedRows:
    """The rows of a normalisation's source, each as a and w."""

    def __init__(self, rows: NormalisedRows, source: DenseZonotope) -> None:
        self._rows, shape = rows, rows.elements.shape
        self._rounding, view = gamma(4 * shape[1]), View(rows.elements, len(source.centre))
        centres = source.centre[rows.elements]
        lengths = np.linalg.norm(centres, axis=1, keepdims=True)
        self._directions = np.where(lengths > np.sqrt(TINY), centres / lengths, np.eye(1, shape[1]))
        # The directions' own lengths are 1 only to within rounding.
        slack = self._rounding * source.magnitude[rows.elements].sum(axis=1)
        along = Reals.of(self._directions[..., None])
        on_rows = Term(MatrixProduct(along.value, View(rows.elements[:, None], view.source_size)), along)
        self._along = DenseZonotope.image(Affine((on_rows,), Reals.of(np.zeros(shape[0]))), [source], slack).ends
        w = source.minus_rank_one(view, self._directions, self._directions, np.zeros(shape), slack.repeat(shape[1]))
        self._across = w.around(np.zeros(view.index.size))
        self._forms = self._across.forms(np.arange(view.index.size).reshape(shape))
        self._most_across = largest_eigenvalues(self._forms)  # of |w|^2

    def _other_terms(self, known: Intervals) -> Interval:
        """The range of each variance minus its weight times |x|^2."""
        variance, squares = self._rows.variance, self._rows.squares
        assert variance.op.as_affine
        error = sum((known.noise[copy.id] for copy in squares[1:]), np.zeros(squares[0].size)) * (1 + self._rounding)
        boxes = [(-error, error) if each == squares[-1].id else known.of(each) for each in variance.sources]
        return variance.op.as_affine.interval(boxes, 2 * known.noise[variance.id])

    def variances(self, known: Intervals) -> Interval:
        """`known` must have reached the variance."""
        (low, high), (least, most), rounding = self._along, self._other_terms(known), self._rounding
        shortest, longest = np.maximum(low, 0) ** 2, np.maximum(-low, high) ** 2 + self._most_across
        lower = self._rows.weights * shortest * (1 - rounding) + least - rounding * np.abs(least)
        return lower - TINY, self._rows.weights * longest * (1 + rounding) + most + rounding * np.abs(most) + TINY

    def _scaled_lengths(self, known: Intervals) -> Interval:
        """The range of t a. Its square is `|x t|^2 - t^2 |w|^2`, and `|x t|^2` is `t^2 (v - other terms) / weight`."""
        rows, rounding, (least, most) = self._rows, self._rounding, self._other_terms(known)
        # Each copy on the way to t changes it by a factor that is near 1, and so `t^2 v` is near 1 too.
        copies = [node.id for node in rows.roots if node.op.as_affine]
        error = sum(known.noise[each] / np.maximum(known.low[each] - known.noise[each], 0) for each in copies)
        shrunk = np.where(known.low[rows.variance.id] > 0, np.maximum(1 - 2 * error - rounding, 0), 0)
        lowest, highest = np.maximum(known.low[rows.scale], 0) ** 2, known.high[rows.scale] ** 2 * (1 + rounding)
        others = np.array([lowest, highest])[:, None] * [least, most]
        slack = rounding * (1 + np.abs(others).max(axis=(0, 1)))
        shortest = np.maximum(shrunk - others.max(axis=(0, 1)) - slack, 0) / rows.weights * (1 - rounding)
        longest = np.sqrt(np.maximum(1 / shrunk - others.min(axis=(0, 1)) + slack, 0) / rows.weights) * (1 + rounding)
        by_scale = shortest - highest * self._most_across
        by_angle = shortest / (1 + self._most_across / self._along[0] ** 2)
        if_positive = np.sqrt(np.fmax(np.fmax(by_scale, by_angle), 0)) * (1 - rounding)
        return np.where(self._along[0] > 0, if_positive, -longest), longest

    def normalised(self, known: Intervals, noise: Floats) -> Normalised:
        """`known` must have reached t, and `noise` is the product's own error."""
        outputs, rows = self._rows.outputs, np.arange(len(self._directions))[:, None]
        scale, scale_radius = centre_and_radius(known.of(self._rows.scale))
        length, length_radius = centre_and_radius(self._scaled_lengths(known))
        size, weights = outputs.size, Reals.of(scale.repeat(outputs.shape[1]))
        scaling = Term(Sparse(weights.value, outputs.ravel(), np.arange(size), size, size), weights)
        bias, rounding, generators = np.zeros(size), np.zeros(size), np.zeros((size, len(rows)))
        bias[outputs] = length[:, None] * self._directions
        generators[outputs, rows] = length_radius[:, None] * self._directions
        axes = scale_radius[:, None, None] * _square_roots(self._forms)
        balls = np.zeros((size, *outputs.shape))
        balls[outputs, rows] = axes
        rounding[outputs] = self._rounding * ((np.abs(length) + length_radius)[:, None] + np.abs(axes).sum(axis=2))
        linear = DenseZonotope.image(Affine((scaling,), Reals.of(bias)), [self._across], noise + rounding)
        return Normalised(linear, generators, balls)


def _square_roots(forms: Floats) -> Floats:
    """For each form, a matrix that maps the unit ball onto an ellipsoid around the form's own."""
    if not np.isfinite(forms).all():
        return np.full(forms.shape, np.inf)
    # Cholesky's factor is exact for a matrix that is off by less than this.
    rounding = gamma(4 * forms.shape[1] ** 2) * np.trace(forms, axis1=1, axis2=2) + np.sqrt(TINY)
    return np.linalg.cholesky(forms + np.multiply.outer(rounding, np.eye(forms.shape[1])))
