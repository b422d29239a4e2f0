"""Softmax and LogSumExp, along the rows of a tensor. All their bounds take time in proportion to its size.

Their planes touch them at the centre c of a box. With p the Softmax there and d = z - c,
`logsumexp(z) = logsumexp(c) + p.d + t`, where the *curvature* t is at least 0, and `softmax(z) = p exp(d - p.d - t)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Shape
from relucid.core.errors import Undecided
from relucid.core.rounding import TINY, Reals, Rounding, gamma, lower_or_unknown
from relucid.core.tensors import namespace
from relucid.ops.affine import Affine, Term
from relucid.ops.coupled import Coupled, centre_and_radius
from relucid.ops.operator import Interval, magnitude
from relucid.ops.views import DiagonalPlusRankOne, MatrixProduct, View

if TYPE_CHECKING:
    from relucid.ops.jacobians import LocalJacobian

_RUNTIME_ERROR = 2.0**-19  # relative, of a runtime's exponential; onnxruntime's stays within a fifth of it


@dataclass(frozen=True, eq=False)
class _AlongRows(Coupled):
    """`scores` is [row, class]. So are the arrays below, with perhaps a batch for a third axis."""

    scores: View

    @property
    def classes(self) -> int:
        return self.scores.index.shape[1]

    @property
    def longest_sum(self) -> int:
        return self.classes * self.scores.most_reads + 2

    @property
    def column_cost(self) -> int:
        return self.scores.index.size

    def _powers(self, source: Array) -> tuple[Array, Array]:
        """Each row's largest score, and the exponentials of the scores less that."""
        if source.dtype == object:
            raise Undecided("exact arithmetic cannot pass through an exponential")
        xp, scores = namespace(source), self.scores.read(source)
        largest = xp.max(scores, axis=1, keepdims=True)
        return largest, xp.exp(scores - largest)

    def _shares(self, source: Array) -> Array:
        _, powers = self._powers(source)
        return powers / powers.sum(axis=1, keepdims=True)

    def share_intervals(self, source: Interval) -> Interval:
        """The Softmax of the scores as [row, class, box], for a source as [element, box]."""
        low, high = Softmax(self.scores).enclose([source], None)
        return low.reshape(*self.scores.index.shape, -1), high.reshape(*self.scores.index.shape, -1)

    def _own_error(self, source: Interval) -> Floats:
        """For each row, how far our float64 logarithms of sums can be off, and so the relative error of our shares."""
        largest = self.scores.read(magnitude(source)).max(axis=1, keepdims=True)
        return gamma(4 * self.classes) * (largest + math.log(self.classes) + 1)

    def _curvature(self, shares: Floats, radius: Floats) -> Floats:
        """An upper bound on it for each row: by `log(y) <= y - 1`, by Hoeffding's lemma, or by the slopes."""
        growth = np.expm1(radius)
        by_terms = (shares * (growth * (1 + gamma(0)) - radius)).sum(axis=1, keepdims=True)
        widest = radius.max(axis=1, keepdims=True)
        return np.fmin(by_terms, np.minimum(widest * widest / 2, 2 * widest)) * (1 + gamma(self.classes))

    def _runtime_rounding(self, rounding: Callable[[int], Rounding]) -> float:
        """The relative error of a runtime's sum of exponentials, or of a quotient with it."""
        return 2 * max(_RUNTIME_ERROR, rounding(4).relative) + rounding(self.classes + 6).relative


@dataclass(frozen=True, eq=False)
class Softmax(_AlongRows):
    def output_shape(self, *sources: Shape) -> Shape:
        return self.scores.index.shape

    @property
    def scores_in_order(self) -> Indices:
        return self.scores.index

    def is_never_negative(self, has_no_negative_source: bool) -> bool:
        return True

    def runtime_error(self, rounding: Callable[[int], Rounding]) -> Rounding:
        """Subtracting the largest score errs by a share of the difference, but only small results feel that."""
        return rounding(1)._replace(relative=self._runtime_rounding(rounding), absolute=rounding(4).relative)

    def evaluate(self, source: Array) -> Array:
        return self._shares(source).reshape(-1, *source.shape[1:])

    def gradient(self, sources: Sequence[Array], on_output: Array, warmth: float) -> list[Array]:
        shares = self._shares(sources[0])
        weighted = shares * on_output.reshape(shares.shape)
        return [self.scores.add_up(weighted - shares * weighted.sum(axis=1, keepdims=True))]

    def jacobian(self, sources: Sequence[Interval]) -> LocalJacobian:
        from relucid.ops.jacobians import SoftmaxJacobian

        return SoftmaxJacobian(self.scores, self.share_intervals(sources[0]))

    def enclose(self, sources: Sequence[Interval], noise: Floats | None) -> Interval:
        """A share is least where its own score is lowest and all the others are highest."""
        (low, high), error = (self.scores.read(end) for end in sources[0]), 4 * self._own_error(sources[0])
        least = np.exp(-np.logaddexp(0, _log_sum_of_others(high) - low) - error) - TINY
        most = np.exp(-np.logaddexp(0, _log_sum_of_others(low) - high) + error) + TINY
        shape = (-1, *low.shape[2:])
        return np.fmax(least, 0).reshape(shape), np.fmin(most, 1).reshape(shape)

    def linearised(self, sources: Sequence[Interval]) -> Affine:
        """The tangent is `p (1 + u)`, for u = d - p.d, and the rest is `p (exp(u - t) - 1 - u)`.

        Where that rest is wider than the share's own interval, the planes are that interval instead.
        """
        (centre, radius), error = centre_and_radius(sources[0]), 4 * self._own_error(sources[0])
        shares, radius = self._shares(centre), self.scores.read(radius)
        most_shares = shares * (1 + error) + TINY
        mean_radius = (most_shares * radius).sum(axis=1, keepdims=True)
        reach = radius + mean_radius - 2 * shares * radius + error * (radius + mean_radius)  # of u
        below = most_shares * self._curvature(most_shares, radius)
        above = most_shares * (np.expm1(reach) * (1 + gamma(0)) - reach)
        rounding = (error * most_shares + TINY) * (1 + radius + mean_radius)
        least, most = (end.reshape(shares.shape) for end in self.enclose(sources, None))
        is_tangent = below + above + 2 * rounding < most - least
        slopes = np.where(is_tangent, shares, 0)
        weights = Reals.of(np.array([slopes, -slopes, np.nan_to_num(shares)]))
        tangent = Term(DiagonalPlusRankOne(weights.value, self.scores), weights)
        middle = np.where(is_tangent, shares + (above - below) / 2, (least + most) / 2).ravel()
        room = np.where(is_tangent, (above + below) / 2 + rounding, (most - least) / 2).ravel()
        return _through_centre(tangent, centre, middle, room)


@dataclass(frozen=True, eq=False)
class SpeltShares(Affine):
    """The copy that ends the spelling of a `softmax`. A runtime's result is also within `whole_error` of that."""

    softmax: Softmax = field(kw_only=True)
    whole_error: Rounding = field(default_factory=Rounding, kw_only=True)

    def executed(self, rounding: Callable[[int], Rounding]) -> SpeltShares:
        return replace(self, whole_error=self.whole_error.and_then(self.softmax.runtime_error(rounding)))


@dataclass(frozen=True, eq=False)
class LogSumExp(_AlongRows):
    def output_shape(self, *sources: Shape) -> Shape:
        return self.scores.index.shape[:1]

    def runtime_error(self, rounding: Callable[[int], Rounding]) -> Rounding:
        """The logarithm is of a sum between 1 and the number of classes."""
        absolute = 2 * self._runtime_rounding(rounding) * (1 + math.log(self.classes))
        return rounding(1)._replace(absolute=absolute)

    def evaluate(self, source: Array) -> Array:
        largest, powers = self._powers(source)
        return largest[:, 0] + namespace(source).log(powers.sum(axis=1))

    def gradient(self, sources: Sequence[Array], on_output: Array, warmth: float) -> list[Array]:
        return [self.scores.add_up(self._shares(sources[0]) * on_output[:, None])]

    def jacobian(self, sources: Sequence[Interval]) -> LocalJacobian:
        from relucid.ops.jacobians import LogSumExpJacobian

        return LogSumExpJacobian(self.scores, self.share_intervals(sources[0]))

    def enclose(self, sources: Sequence[Interval], noise: Floats | None) -> Interval:
        (low, high), error = sources[0], self._own_error(sources[0])[:, 0]
        return lower_or_unknown(self.evaluate(low) - error), -lower_or_unknown(-self.evaluate(high) - error)

    def linearised(self, sources: Sequence[Interval]) -> Affine:
        (centre, radius), error = centre_and_radius(sources[0]), 4 * self._own_error(sources[0])
        shares, radius = self._shares(centre), self.scores.read(radius)
        most_shares = shares * (1 + error) + TINY
        half_curvature = self._curvature(most_shares, radius)[:, 0] / 2
        rounding = error[:, 0] + ((error * most_shares + TINY) * radius).sum(axis=1)
        weights, rows = Reals.of(shares[..., None]), View(self.scores.index[:, None], self.scores.source_size)
        tangent = Term(MatrixProduct(weights.value, rows), weights)
        return _through_centre(tangent, centre, self.evaluate(centre) + half_curvature, half_curvature + rounding)


def _log_sum_of_others(scores: Floats) -> Floats:
    """For each score, the LogSumExp of the others in its row. Subtracting its own term instead would cancel."""
    nothing = np.full_like(scores[:, :1], -np.inf)
    before = np.logaddexp.accumulate(np.hstack([nothing, scores[:, :-1]]), axis=1)
    after = np.logaddexp.accumulate(np.hstack([nothing, scores[:, :0:-1]]), axis=1)[:, ::-1]
    return np.logaddexp(before, after)


def _through_centre(slopes: Term, centre: Floats, values: Floats, room: Floats) -> Affine:
    """The planes with these slopes that pass `room` to either side of `values` at the centre."""
    rise, size = slopes.map.apply(centre[:, None])[:, 0], slopes.absolute.apply(np.abs(centre)[:, None])[:, 0]
    room = room + gamma(slopes.map.fan_in) * (size + np.abs(values) + room) + TINY
    is_bounded = np.isfinite(room)
    return Affine((slopes,), Reals.within(np.where(is_bounded, values - rise, 0), np.where(is_bounded, room, np.inf)))
