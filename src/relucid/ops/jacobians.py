"""An operator's Jacobian over a batch of boxes, as interval arithmetic on tangents and on adjoints.

Every array is [element, box]. Results are rounded outwards, but never across zero: where the signs of all terms agree,
the result has that sign exactly. Intervals of Fractions are not rounded at all.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from relucid.core.arrays import Array, Floats, Mask
from relucid.core.errors import Undecided
from relucid.core.rounding import EPSILON, TINY, Reals, as_fractions, gamma
from relucid.ops.affine import Term
from relucid.ops.operator import Interval, magnitude
from relucid.ops.views import View

if TYPE_CHECKING:
    from relucid.ops.maximum import Maximum
    from relucid.ops.product import Product


def negated(x: Interval) -> Interval:
    return -x[1], -x[0]


def intersection(x: Interval, y: Interval) -> Interval:
    return np.fmax(x[0], y[0]), np.fmin(x[1], y[1])


def _signs(x: Interval) -> tuple[Mask, Mask]:
    """Whether each element may be negative, and whether it may be positive."""
    return ~(x[0] >= 0), ~(x[1] <= 0)


def _with_signs(x: Interval, may_be_negative: Mask, may_be_positive: Mask) -> Interval:
    """An end that is NaN becomes infinite, or zero if that side is ruled out."""
    floor, ceiling = np.where(may_be_negative, -np.inf, 0), np.where(may_be_positive, np.inf, 0)
    return intersection(x, (floor, ceiling))


def _widened(x: Interval, error: Floats) -> Interval:
    return x[0] - error, x[1] + error


def times(x: Interval, y: Interval) -> Interval:
    """The elementwise product. `y` may hold Fractions, and then so does the result."""
    if y[0].dtype == object:
        x = as_fractions(x[0]), as_fractions(x[1])
    a, b, c, d = x[0] * y[0], x[0] * y[1], x[1] * y[0], x[1] * y[1]
    least, most = np.minimum(np.minimum(a, b), np.minimum(c, d)), np.maximum(np.maximum(a, b), np.maximum(c, d))
    if y[0].dtype == object:
        return least, most
    (x_negative, x_positive), (y_negative, y_positive) = _signs(x), _signs(y)
    product = least - EPSILON * np.abs(least) - TINY, most + EPSILON * np.abs(most) + TINY
    negative = (x_negative & y_positive) | (x_positive & y_negative)
    return _with_signs(product, negative, (x_negative & y_negative) | (x_positive & y_positive))


def summed(add_up: Callable[[Array], Array], x: Interval, terms: int) -> Interval:
    """`add_up` gives plain sums of at most so many terms. Sums do not underflow, so their error is only relative."""
    low, high = x
    if low.dtype == object:
        return add_up(low), add_up(high)
    least = add_up(low - gamma(terms) * np.abs(low))
    most = add_up(high + gamma(terms) * np.abs(high))
    return intersection((least, most), (np.array(-np.inf), np.array(np.inf)))


def total(terms: Sequence[Interval]) -> Interval:
    if len(terms) == 1:
        return terms[0]
    lows, highs = zip(*terms, strict=True)
    return summed(lambda ends: ends.sum(axis=0), (np.array(lows), np.array(highs)), len(terms))


def lower_line(factor: Interval, x: Interval) -> tuple[Floats, Floats]:
    """A slope and an offset for which `factor * x >= slope * x + offset`. It is the chord of the least product."""
    low, high = x
    share = np.where(low >= 0, 0, np.where(high <= 0, 1, low / (low - high)))
    slope = factor[0] + share * (factor[1] - factor[0])
    below, above = factor[0] - slope, factor[1] - slope  # a difference is rounded only relatively
    return slope, times((below - EPSILON * np.abs(below), above + EPSILON * np.abs(above)), x)[0]


# From tangents on a node's sources to slopes, and a constant for each column, such that
# `adjoint . J tangents >= adjoint . slopes + constant`. Either each column has its own box, or one serves them all.
LinearStep: TypeAlias = Callable[[Sequence[Floats]], tuple[Floats, Floats]]


class LocalJacobian(ABC):
    """Bounds on the derivative J of one node by its sources."""

    @abstractmethod
    def push(self, tangents: Sequence[Interval]) -> Interval:
        """J times the tangents of the sources."""

    @abstractmethod
    def pull(self, adjoint: Interval) -> list[Interval]:
        """The node's adjoint times J, for each source."""

    def relaxation(self, adjoint: Interval) -> LinearStep:
        """For a node whose adjoint is within these intervals."""

        def step(tangents: Sequence[Floats]) -> tuple[Floats, Floats]:
            slopes, offsets = lower_line(self.push([(each, each) for each in tangents]), adjoint)
            return slopes, least_sum(offsets)

        return step

    def is_uncertain(self) -> Mask | bool:
        """For each of the node's elements, whether its derivative may have several values in some box."""
        return True

    def exactly_in(self, box: int) -> LocalJacobian | None:
        """The bounds of one box, if they take Fractions."""
        return None


def least_sum(terms: Floats) -> Floats:
    """A lower bound on the sum of each column."""
    return summed(lambda ends: ends.sum(axis=0), (terms, terms), len(terms))[0]


def _column_products(x: Floats, y: Floats) -> Floats:
    """The dot product of each column of `y` with its own column of `x`, or with the only one."""
    return x[:, 0] @ y if x.shape[1] == 1 else np.einsum("eb,eb->b", x, y)


class TermJacobian:
    """One term of an affine operator, which is the same in every box."""

    def __init__(self, term: Term) -> None:
        self.term, self._rounding = term, gamma(term.map.longest_sum + max(term.map.shape))

    @cached_property
    def _by_sign(self) -> list[Term]:
        """Terms with a 1 wherever a weight may be negative, and wherever it may be positive."""
        weights = self.term.weights
        signs = _signs((weights.value - weights.radius, weights.value + weights.radius))
        if weights.recipe and (signs[0] & signs[1]).any():  # even a decimal zero comes with an error
            with suppress(Undecided):
                signs = _signs((weights.exact, weights.exact))
        return [self.term.with_weights(Reals.of(each)) for each in signs]

    @cached_property
    def _exact_sizes(self) -> Term:
        weights = self.term.weights
        if weights.error is not None and weights.recipe is None:
            raise Undecided("a weight is known only within an error")
        return self.term.with_weights(replace(weights, recipe=lambda: np.abs(weights.exact)))

    def spread(self, radius: Floats | float, sizes: Floats, is_transposed: bool) -> Floats:
        """How far the result can be off for vectors within `radius` and of these sizes, with all rounding."""
        apply = "apply_transpose" if is_transposed else "apply"
        spread: Floats = getattr(self.term.absolute, apply)(radius + self._rounding * sizes + TINY)
        if self.term.uncertainty is not None:
            spread = spread + getattr(self.term.uncertainty, apply)(sizes)
        return spread * (1 + self._rounding) + TINY

    def apply(self, x: Interval, is_transposed: bool) -> Interval:
        def through(term: Term, vectors: Array) -> Array:
            linear = term.suited_to(vectors)
            return linear.apply_transpose(vectors) if is_transposed else linear.apply(vectors)

        centre, radius = x[0] / 2 + x[1] / 2, x[1] / 2 - x[0] / 2
        middle = through(self.term, centre)
        if centre.dtype == object:
            return _widened((middle, middle), through(self._exact_sizes, radius))
        signs, boxes = np.hstack(_signs(x), dtype=np.float32), centre.shape[1]
        flipped, kept = (through(term, signs) > 0 for term in self._by_sign)
        spread = self.spread(radius, magnitude(x), is_transposed)
        image = _widened((middle, middle), np.where(np.isfinite(middle), spread, np.nan))
        return _with_signs(image, kept[:, :boxes] | flipped[:, boxes:], kept[:, boxes:] | flipped[:, :boxes])


@dataclass(frozen=True, eq=False)
class AffineJacobian(LocalJacobian):
    terms: tuple[TermJacobian, ...]

    def exactly_in(self, box: int) -> LocalJacobian:
        return self

    def push(self, tangents: Sequence[Interval]) -> Interval:
        return total([term.apply(x, is_transposed=False) for term, x in zip(self.terms, tangents, strict=True)])

    def pull(self, adjoint: Interval) -> list[Interval]:
        return [term.apply(adjoint, is_transposed=True) for term in self.terms]

    def relaxation(self, adjoint: Interval) -> LinearStep:
        """It is exact, but for rounding."""
        sizes = magnitude(adjoint)
        errors = [len(self.terms) * term.spread(0.0, sizes, is_transposed=True) for term in self.terms]
        underflow = TINY * (1 + sizes.sum(axis=0))

        def step(tangents: Sequence[Floats]) -> tuple[Floats, Floats]:
            first, *others = (each.term.map.apply(x) for each, x in zip(self.terms, tangents, strict=True))
            losses = (_column_products(error, np.abs(x)) for error, x in zip(errors, tangents, strict=True))
            return sum(others, first), -sum(losses, underflow)

        return step

    def is_uncertain(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class DiagonalJacobian(LocalJacobian):
    """Of an activation."""

    slopes: Interval

    def is_uncertain(self) -> Mask:
        return (self.slopes[1] - self.slopes[0]).max(axis=1) != 0

    def exactly_in(self, box: int) -> LocalJacobian | None:
        slopes = self.slopes[0][:, [box]], self.slopes[1][:, [box]]
        return DiagonalJacobian(slopes) if np.isfinite(slopes).all() else None

    def push(self, tangents: Sequence[Interval]) -> Interval:
        return times(self.slopes, tangents[0])

    def pull(self, adjoint: Interval) -> list[Interval]:
        return [times(self.slopes, adjoint)]

    def relaxation(self, adjoint: Interval) -> LinearStep:
        """The lines depend only on a tangent's sign, so they are found once for all the columns of a box."""
        rising, below = lower_line(self.slopes, adjoint)
        falling, above = lower_line(negated(self.slopes), adjoint)
        sizes = magnitude(adjoint)
        rounding = gamma(len(sizes)) * (2 * magnitude(self.slopes) * sizes + np.abs(below) + np.abs(above))
        below, above, underflow = below - rounding, above - rounding, TINY * (1 + sizes.sum(axis=0))

        def step(tangents: Sequence[Floats]) -> tuple[Floats, Floats]:
            positive = np.maximum(tangents[0], 0)
            negative = positive - tangents[0]
            constant = _column_products(below, positive) + _column_products(above, negative) - underflow
            positive *= rising
            negative *= falling
            positive += negative
            return positive, constant

        return step


@dataclass(frozen=True, eq=False)
class MaximumJacobian(LocalJacobian):
    op: Maximum
    may_win: Mask  # [unit, candidate, box]

    def exactly_in(self, box: int) -> LocalJacobian:
        return MaximumJacobian(self.op, self.may_win[..., [box]])

    def push(self, tangents: Sequence[Interval]) -> Interval:
        low, high = (end[self.op.groups] for end in tangents[0])
        return np.where(self.may_win, low, np.inf).min(axis=1), np.where(self.may_win, high, -np.inf).max(axis=1)

    def pull(self, adjoint: Interval) -> list[Interval]:
        must_win = self.may_win & (self.may_win.sum(axis=1, keepdims=True) == 1)
        shares = times((must_win.astype(float), self.may_win.astype(float)), (adjoint[0][:, None], adjoint[1][:, None]))
        return [summed(self.op.scatter, shares, self.op.longest_sum)]


def _product_of(op: Product, x: Interval, y: Interval) -> Interval:
    ends = np.broadcast_to(0.0, (1, max(x[0].shape[1], y[0].shape[1])))
    x, y = (x[0] + ends, x[1] + ends), (y[0] + ends, y[1] + ends)  # one box may serve many columns
    noise = op.noise([magnitude(x).max(axis=1), magnitude(y).max(axis=1)], gamma(op.terms))
    (x_negative, x_positive), (y_negative, y_positive) = (np.array(_signs(each), np.float32) for each in (x, y))
    negative = op.evaluate(x_negative, y_positive) + op.evaluate(x_positive, y_negative)
    positive = op.evaluate(x_negative, y_negative) + op.evaluate(x_positive, y_positive)
    return _with_signs(op.enclose([x, y], noise), negative > 0, positive > 0)


@dataclass(frozen=True, eq=False)
class ProductJacobian(LocalJacobian):
    op: Product  # over the reals
    factors: Sequence[Interval]

    def push(self, tangents: Sequence[Interval]) -> Interval:
        x, y = self.factors
        return total([_product_of(self.op, tangents[0], y), _product_of(self.op, x, tangents[1])])

    def pull(self, adjoint: Interval) -> list[Interval]:
        op, (x, y), size = self.op, self.factors, len(adjoint[0])
        output = View(np.arange(size).reshape(op.output_shape()), size)
        left, right = (View(view.index.swapaxes(1, 2), view.source_size) for view in (op.left, op.right))
        on_left = _product_of(replace(op, left=output, right=right), adjoint, y)
        on_right = _product_of(replace(op, left=left, right=output), x, adjoint)
        return [
            summed(op.left.add_up, on_left, op.left.most_reads),
            summed(op.right.add_up, on_right, op.right.most_reads),
        ]


@dataclass(frozen=True, eq=False)
class _RowJacobian(LocalJacobian):
    scores: View
    shares: Interval  # [row, class, box]: the Softmax of the scores

    def _read(self, source: Interval) -> Interval:
        return self.scores.read(source[0]), self.scores.read(source[1])

    def _onto_source(self, rows: Interval) -> list[Interval]:
        return [summed(self.scores.add_up, rows, self.scores.most_reads)]


class LogSumExpJacobian(_RowJacobian):
    def push(self, tangents: Sequence[Interval]) -> Interval:
        return weighted_mean(self.shares, self._read(tangents[0]))

    def pull(self, adjoint: Interval) -> list[Interval]:
        return self._onto_source(times(self.shares, (adjoint[0][:, None], adjoint[1][:, None])))


def weighted_mean(shares: Interval, x: Interval) -> Interval:
    """Along axis 1, on which the true shares add up to 1."""
    by_terms = summed(lambda ends: ends.sum(axis=1), times(shares, x), x[0].shape[1])
    return intersection(by_terms, (x[0].min(axis=1), x[1].max(axis=1)))


def _sum_of_others(x: Floats) -> Floats:
    """Along axis 1. Subtracting an element from the whole sum would cancel."""
    zero = np.zeros_like(x[:, :1])
    before, after = np.hstack([zero, x[:, :-1]]).cumsum(axis=1), np.hstack([zero, x[:, :0:-1]]).cumsum(axis=1)
    return before + after[:, ::-1]


class SoftmaxJacobian(_RowJacobian):
    """It is symmetric. With shares p, it takes v to `p[k] (1 - p[k]) v[k] - p[k] * sum(p[j] v[j] for j != k)`."""

    def _applied(self, v: Interval) -> Interval:
        shares, classes = self.shares, v[0].shape[1]
        rest = summed(_sum_of_others, shares, classes)
        variance = intersection(times(shares, rest), (np.array(0.0), np.array(0.25)))
        others = times(shares, summed(_sum_of_others, times(shares, v), classes))
        hull = (np.broadcast_to(end, v[0].shape) for end in (v[1].max(1, keepdims=True), v[0].min(1, keepdims=True)))
        lead = total([v, (-next(hull), -next(hull))])
        return intersection(total([times(variance, v), negated(others)]), times(variance, lead))

    def push(self, tangents: Sequence[Interval]) -> Interval:
        low, high = self._applied(self._read(tangents[0]))
        return low.reshape(-1, low.shape[-1]), high.reshape(-1, low.shape[-1])

    def pull(self, adjoint: Interval) -> list[Interval]:
        shape = (*self.scores.index.shape, -1)
        return self._onto_source(self._applied((adjoint[0].reshape(shape), adjoint[1].reshape(shape))))
