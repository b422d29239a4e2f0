"""A zonotope around a Softmax, from two facts: a shift of all scores changes nothing, and the shares add up to 1.

Let a row's shares s be `E / Z`, where Z is the sum of the E. For any numbers m, `s = E + m (1 - Z) + (s - m) (1 - Z)`.
The first two terms are linear in E, and the last is small if Z is near 1. Where the scores vary little, E are their
exponentials after a shift that keeps Z there. Elsewhere E are the shares themselves, known only by their intervals.
"""

from __future__ import annotations

import numpy as np

from relucid.bounding.dense_zonotope import DenseZonotope
from relucid.core.arrays import Floats, Indices
from relucid.core.rounding import Reals, gamma
from relucid.graph.row_operators import SoftmaxRows
from relucid.ops.affine import Affine, Term
from relucid.ops.coupled import centre_and_radius
from relucid.ops.maps import Sparse
from relucid.ops.operator import Interval
from relucid.ops.smooth import Exp
from relucid.ops.softmax import LogSumExp, Softmax
from relucid.ops.views import MatrixProduct, View

_CONTENDING = 0.25  # a share with a wider interval may take over its row
_MOST_PAIRED_CLASSES = 64  # the differences of a longer row take more time than the rest of a pass
_PASSED_ON = 0.5  # about the part of the generators' reach that widens later bounds; the rest cancels


def _rows_of(count: int, classes: int) -> View:
    return View(np.arange(count * classes).reshape(count, classes), count * classes)


def _by_differences(scores: DenseZonotope, row: Indices) -> Interval:
    """The shares of one row, each from the other scores minus its own. That shows who can never beat whom."""
    count, size = len(row), len(scores.centre)
    own, other = np.triu_indices(count, 1)
    pairs, signs = np.tile(np.arange(len(own)), 2), Reals.of(np.repeat([-1.0, 1.0], len(own)))
    subtraction = Term(Sparse(signs.value, pairs, row[np.append(own, other)], len(own), size), signs)
    least, most = DenseZonotope.image(Affine((subtraction,), Reals.of(np.zeros(len(own)))), [scores], 0.0).ends
    low, high = np.zeros((2, count, count))
    low[own, other], high[own, other], low[other, own], high[other, own] = least, most, -most, -least
    least, most = Softmax(_rows_of(count, count)).enclose([(low.ravel(), high.ravel())], None)
    return least[:: count + 1], most[:: count + 1]


class BoundedSoftmax:
    """A node whose values are `known` to lie in some intervals. Tables are [row, class].

    Attributes:
        ends: The node's intervals.
        terms: E, with the gaps of its relaxation in the remainders.
    """

    def __init__(self, rows: SoftmaxRows, scores: DenseZonotope, known: Interval) -> None:
        self._shape = shape = rows.scores.index.shape
        self._rows = _rows_of(*shape)
        logarithms = self._logarithms(rows.scores, scores)
        low, high = (end.reshape(shape) for end in Softmax(self._rows).enclose([logarithms.ends], None))
        has_rivals = ((high - low > _CONTENDING).sum(axis=1) > 2) & (shape[1] <= _MOST_PAIRED_CLASSES)
        for row in np.flatnonzero(has_rivals).tolist():
            least, most = _by_differences(scores, rows.scores.index[row])
            low[row], high[row] = np.fmax(low[row], least), np.fmin(high[row], most)
        # From here on, `low` and `high` are of the true shares, and the node is within `_error` of those.
        self._error = (rows.error.relative + gamma(0)) * high + 2 * (rows.error.absolute + rows.error.underflow)
        least, most = (end.reshape(shape) for end in known)
        low, high = self._adding_up(np.fmax(low, least - self._error), np.fmin(high, most + self._error))
        self.ends = (low - self._error).ravel(), (high + self._error).ravel()
        self._choose_terms(logarithms, *centre_and_radius((low, high)))

    def _logarithms(self, view: View, scores: DenseZonotope) -> DenseZonotope:
        """The scores minus the tangent of their LogSumExp. Most of their width is often common to the row."""
        centres = scores.centre[:, None]
        shares = Softmax(view).evaluate(centres).reshape(self._shape)
        bias = np.vecdot(shares, scores.centre[view.index]) - LogSumExp(view).evaluate(centres)[:, 0]
        return scores.minus_rank_one(view, np.ones(self._shape), shares, bias.repeat(self._shape[1]), 0.0)

    def _adding_up(self, low: Floats, high: Floats) -> Interval:
        """Each share is at least what the others leave at their highest, and at most what they do at their lowest."""
        rounding = gamma(self._shape[1]) * (1 + high.sum(axis=1, keepdims=True))
        least = 1 - (high.sum(axis=1, keepdims=True) - high) - rounding
        most = 1 - (low.sum(axis=1, keepdims=True) - low) + rounding
        return np.fmax(low, least), np.fmin(high, most)

    def _exponentials(self, logarithms: DenseZonotope) -> tuple[DenseZonotope, Floats]:
        """Those times a factor for each row that centres Z on 1; and how far Z can be from 1, as [row, 1]."""
        (count, classes), ends = self._shape, logarithms.ends
        slopes = Exp().chord(*ends)
        offsets, gaps = centre_and_radius(Exp().offset_range(slopes, *ends))
        factors = 1 / (slopes * logarithms.centre + offsets).reshape(self._shape).sum(axis=1).repeat(classes)
        line = Affine((Term.diagonal(Reals.of(factors * slopes)),), Reals.of(factors * offsets))
        powers = DenseZonotope.image(line, [logarithms], np.abs(factors) * gaps * (1 + gamma(0)))
        ones = Reals.of(np.ones((1, classes, 1)))
        summing = Term(MatrixProduct(ones.value, View(self._rows.index[None], count * classes)), ones)
        low, high = DenseZonotope.image(Affine((summing,), Reals.of(-np.ones(count))), [powers], 0.0).ends
        return powers, np.maximum(-low, high)[:, None]

    def _choose_terms(self, logarithms: DenseZonotope, middles: Floats, radii: Floats) -> None:
        powers, slips = self._exponentials(logarithms)
        likely = middles / middles.sum(axis=1, keepdims=True)
        last_terms = (radii + np.abs(likely - middles)) * slips
        reach = (powers.remainder + _PASSED_ON * (powers.radius - powers.remainder)).reshape(self._shape)
        takes_powers = ((reach + last_terms).sum(axis=1) < radii.sum(axis=1))[:, None]
        # With the shares themselves, any m is exact. This one makes the gaps of two rivals one gap.
        self._parts = np.where(takes_powers, likely, radii / (radii.sum(axis=1, keepdims=True) + gamma(0)))
        # The last terms add up to 0 if the m add up to 1, so they may count as a part of E. The m do so only nearly.
        self._error = self._error + np.where(takes_powers, gamma(2 * self._shape[1]) * slips, 0.0)
        remainders = (powers.remainder + last_terms.ravel()) * (1 + gamma(0))
        is_power = takes_powers.repeat(self._shape[1])
        self.terms = DenseZonotope(
            np.where(is_power, powers.centre, middles.ravel()),
            np.where(is_power[:, None], powers.generators, 0.0),
            np.where(is_power[:, None, None], powers.balls, 0.0),
            np.where(is_power, remainders, radii.ravel()),
            np.where(is_power, powers.size, 0.0),
        )

    def shares(self, terms: DenseZonotope) -> DenseZonotope:
        """The node's zonotope, given `terms` with their gaps as generators."""
        return terms.minus_rank_one(self._rows, self._parts, np.ones(self._shape), self._parts, self._error.ravel())
