"""The forms of a whole Softmax and of a whole normalisation, for the step `TRANSFORMER`. Tables are [row, place]."""

from __future__ import annotations

import numpy as np

from relucid.checker.dense_forms import DenseForm, Generators, offsets_of
from relucid.checker.ellipsoids import Ellipsoid
from relucid.checker.node_rule import Ends, NodeRule, centre_and_radius
from relucid.checker.node_rules import rule_for
from relucid.core.arrays import Floats
from relucid.core.rounding import TINY
from relucid.graph.graph import INPUT, Node
from relucid.graph.row_operators import NormalisedRows, SoftmaxRows
from relucid.ops import Operator
from relucid.ops.smooth import Exp
from relucid.ops.softmax import Softmax
from relucid.ops.views import View

_CONTENDING = 0.25  # a row in which three shares have wider intervals is worth the differences of all its scores
_MOST_PAIRED_CLASSES = 64  # unless it is longer than this
_PASSED_ON = 0.5  # about the part of the generators' reach that widens later bounds
_SQUARINGS = 5  # of an ellipsoid's matrix, for its largest eigenvalue


def _rule(op: Operator, size: int) -> NodeRule:
    return rule_for(Node(INPUT + 1, op, (INPUT,), (size,)))


def _sums(table: Floats) -> Floats:
    return table.sum(axis=1, keepdims=True)


class WholeSoftmax:
    """The shares s of a row are the same after any shift of its scores, and they add up to 1.

    Write them as `E / Z`, where Z is the sum of the E. Then `s = E + m (1 - Z) + (s - m) (1 - Z)` for any m. The E are
    the exponentials of the shifted scores, or else the shares themselves.
    """

    def __init__(self, generators: Generators, rows: SoftmaxRows, scores: DenseForm, known: Ends) -> None:
        self._generators, gamma, (count, classes) = generators, generators.gamma, rows.scores.index.shape
        self._places = np.arange(count * classes).reshape(count, classes)
        generators.budget.require(32 * count * classes**2)
        centres = scores.centre[rows.scores.index]
        log_sums = np.logaddexp.reduce(centres, axis=1, keepdims=True)
        weights = np.exp(centres - log_sums)
        shift = np.eye(classes) - weights[:, None], _sums(weights * centres) - log_sums
        self._shifted = generators.by_rows(scores, rows.scores.index, *shift)
        low, high = self._shares_within(generators.ends(self._shifted), count)
        has_rivals = ((high - low > _CONTENDING).sum(axis=1) > 2) & (classes <= _MOST_PAIRED_CLASSES)
        for row in np.flatnonzero(has_rivals).tolist():
            differences = (np.eye(classes) - np.eye(classes)[:, None]).reshape(1, -1, classes)  # [own, other, score]
            ends = generators.ends(generators.by_rows(scores, rows.scores.index[row, None], differences))
            least, most = (np.diagonal(end) for end in self._shares_within(ends, classes))
            low[row], high[row] = np.fmax(low[row], least), np.fmin(high[row], most)
        error = rows.error
        self._error = (error.relative + gamma) * high + 2 * (error.absolute + error.underflow)  # of the node
        low = np.fmax(low, known[0].reshape(count, classes) - self._error)
        high = np.fmin(high, known[1].reshape(count, classes) + self._error)
        room = gamma * (1 + _sums(high))
        self._ends = np.fmax(low, 1 - (_sums(high) - high) - room), np.fmin(high, 1 - (_sums(low) - low) + room)

    def _shares_within(self, scores: Ends, rows: int) -> Ends:
        size = len(scores[0])
        rule = _rule(Softmax(View(np.arange(size).reshape(rows, -1), size)), size)
        low, high = rule.ends_for([(scores[0][None], scores[1][None])], self._generators.gamma)
        return low.reshape(rows, -1), high.reshape(rows, -1)

    @property
    def ends(self) -> Ends:
        return (self._ends[0] - self._error).ravel(), (self._ends[1] + self._error).ravel()

    def _exponentials(self) -> tuple[DenseForm, Floats]:
        """Those, scaled so that Z is near 1; and how far Z can be from 1."""
        generators, (count, classes) = self._generators, self._places.shape
        low, high = generators.ends(self._shifted)
        slopes = np.nan_to_num((np.exp(high) - np.exp(low)) / (high - low), posinf=0)
        below, above = offsets_of(_rule(Exp(), len(low)), (low[None], high[None]), slopes, generators.gamma)
        powers = generators.scaled(self._shifted, slopes, (below[0], above[0]))
        factors = 1 / _sums(powers.centre[self._places]).repeat(classes)
        powers = generators.scaled(powers, factors, (np.zeros(len(low)),) * 2)
        low, high = generators.ends(generators.by_rows(powers, self._places, np.ones((count, 1, classes)), -1.0))
        return powers, np.maximum(-low, high)[:, None]

    def form(self) -> DenseForm:
        generators, classes = self._generators, self._places.shape[1]
        (powers, slips), (middles, radii) = self._exponentials(), centre_and_radius(self._ends)
        likely = middles / _sums(middles)
        last_terms = (radii + np.abs(likely - middles)) * slips * (1 + generators.gamma)
        reach = powers.remainder + _PASSED_ON * (generators.radius(powers) - powers.remainder)
        takes_powers = _sums(reach[self._places] + last_terms) < _sums(radii)
        is_power = takes_powers.repeat(classes)
        # The last terms add up to `(1 - sum of m) (1 - Z)`. So as a part of E, they change s by just m times that.
        terms = DenseForm(
            np.where(is_power, powers.centre, middles.ravel()),
            np.where(is_power[:, None], powers.generators, 0.0),
            np.where(is_power, powers.remainder + last_terms.ravel(), radii.ravel()),
        )
        parts = np.where(takes_powers, likely, radii / (_sums(radii) + generators.gamma))
        shares = generators.by_rows(
            generators.with_gaps(terms), self._places, np.eye(classes) - parts[..., None], parts
        )
        error = self._error + np.where(takes_powers, generators.gamma * slips, 0.0)
        return shares._replace(remainder=(shares.remainder + error.ravel()) * (1 + generators.gamma))


def _spectral_norms(matrices: Floats, gamma: float, squarings: int) -> Floats:
    """An upper bound for each: the square of that of A is that of A A', which is at most its Frobenius norm."""
    norms = np.linalg.norm(matrices, axis=(1, 2)) * (1 + gamma) + np.sqrt(TINY)
    if not squarings:
        return norms
    scaled = matrices / norms[:, None, None]
    return norms * np.sqrt(_spectral_norms(scaled @ scaled.mT, gamma, squarings - 1) + 2 * gamma)


class WholeNormalisation:
    """A row x is `a e + w`, where e is a unit vector and w is across it. So `x t = (t a) e + t w`.

    The variance is `weight (a^2 + |w|^2)` plus some `others`, and `t^2` times it is near 1. That bounds t a. With t in
    an interval, t w is w times its middle, plus at most its radius times some point of an ellipsoid around w.
    """

    def __init__(self, generators: Generators, rows: NormalisedRows, source: DenseForm, others: Ends) -> None:
        self._generators, self._rows, self._others, length = generators, rows, others, rows.elements.shape[1]
        self._gamma = generators.gamma * length  # a norm sums the square of that many terms
        generators.budget.require(48 * rows.elements.size * length)
        centres = source.centre[rows.elements]
        norms = np.linalg.norm(centres, axis=1, keepdims=True)
        self._e = e = np.where(norms > np.sqrt(TINY), centres / norms, np.eye(1, length))
        self._a = generators.ends(generators.by_rows(source, rows.elements, e[:, None]))
        w = generators.by_rows(source, rows.elements, np.eye(length) - e[:, None] * e[..., None])
        self._w = DenseForm(0 * w.centre, w.generators, (w.remainder + np.abs(w.centre)) * (1 + self._gamma))
        places = np.arange(rows.elements.size).reshape(1, *rows.elements.shape)
        around = Ellipsoid(places, generators.spread(self._w), generators.gamma, generators.budget)
        self._matrices, self._reach = around.matrix[0, 0], around.weight[0, 0]
        self._most_w = _spectral_norms(self._matrices, self._gamma, _SQUARINGS) * self._reach**2  # of |w|^2

    @property
    def variances(self) -> Ends:
        (low, high), (least, most), weights, gamma = self._a, self._others, self._rows.weights, self._gamma
        lower = weights * np.maximum(low, 0) ** 2 * (1 - gamma) + least - gamma * np.abs(least)
        upper = weights * (np.maximum(-low, high) ** 2 + self._most_w) * (1 + gamma) + most + gamma * np.abs(most)
        return lower - TINY, upper + TINY

    def _along(self, scales: Ends, error: Floats) -> Ends:
        """The range of t a. `error` is the sum of the relative errors on the way from the variance to t."""
        weights, gamma = self._rows.weights, self._gamma
        squared, shrunk = scales[1] ** 2 * (1 + gamma), np.maximum(1 - 2 * error - gamma, 0)
        others = np.array([scale * end for scale in (np.maximum(scales[0], 0) ** 2, squared) for end in self._others])
        slack = gamma * (1 + np.abs(others).max(axis=0))
        shortest = np.maximum(shrunk - others.max(axis=0) - slack, 0) / weights * (1 - gamma)  # of |x t|^2
        longest = np.sqrt(np.maximum(1 / shrunk - others.min(axis=0) + slack, 0) / weights) * (1 + gamma)
        lowest = np.fmax(shortest - squared * self._most_w, shortest / (1 + self._most_w / self._a[0] ** 2))
        return np.where(self._a[0] > 0, np.sqrt(np.fmax(lowest, 0)) * (1 - gamma), -longest), longest

    def form(self, scales: Ends, error: Floats, noise: Floats) -> DenseForm:
        """`scales` are the ends of t, and `noise` is the product's own error."""
        generators, (count, length), gamma = self._generators, self._e.shape, self._gamma
        (scale, scale_radius), (along, along_radius) = map(centre_and_radius, (scales, self._along(scales, error)))
        generators.budget.require(32 * self._e.size**2)
        # Cholesky's factor is exact for a matrix that is off by less than `gamma`, since the trace is at most about 1.
        axes = np.full(self._matrices.shape, np.inf)
        if np.isfinite(self._matrices).all():
            axes = np.linalg.cholesky(self._matrices + gamma * np.eye(length))
        axes *= (scale_radius * self._reach)[:, None, None]
        rounding = (gamma * ((np.abs(along) + along_radius)[:, None] + np.abs(axes).sum(axis=2))).ravel()
        centre, own = (along[:, None] * self._e).ravel(), np.eye(count)[:, None]
        form = generators.scaled(self._w, scale.repeat(length), (centre - rounding, centre + rounding))
        form = generators.with_more(form, (own * (along_radius[:, None] * self._e)[..., None]).reshape(-1, count))
        form = generators.with_more(form, (own[..., None] * axes[:, :, None]).reshape(len(centre), -1), length)
        order = self._rows.outputs.argsort(axis=None)
        return DenseForm(form.centre[order], form.generators[order], (form.remainder[order] + noise) * (1 + gamma))
