"""The checker's rules for Softmax and LogSumExp. Scores are [case, row, class].

Let p be the Softmax at the centre c of a box, and d = z - c. Then `logsumexp(z) = logsumexp(c) + p.d + t`, where the
*curvature* t is at least 0, and `softmax(z) = p exp(u - t)` for u = d - p.d. A runtime's error is a node of its own.
"""

from __future__ import annotations

import numpy as np

from relucid.checker.formulas import ERROR
from relucid.checker.node_rule import (
    Known,
    NearlyAffine,
    NodeRule,
    added_up,
    centre_and_radius,
    of_rows,
    size_of,
    varies,
)
from relucid.checker.slabs import Tiles
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.rounding import TINY
from relucid.graph.graph import Node
from relucid.ops.softmax import LogSumExp, Softmax
from relucid.ops.views import View

_BYTES_PER_WEIGHT = 32
_MOST_ERROR = 0.01  # up to here, products of errors are small beside the errors themselves


def _sum(table: Floats) -> Floats:
    return table.sum(axis=2, keepdims=True)


def _log_sum(scores: Floats) -> Floats:
    largest = scores.max(axis=2, keepdims=True)
    return largest + np.log(_sum(np.exp(scores - largest)))


def _log_sum_of_others(scores: Floats) -> Floats:
    """For each score, the LogSumExp of the others in its row. Subtracting its own term instead would cancel."""
    nothing = np.full_like(scores[..., :1], -np.inf)
    before = np.logaddexp.accumulate(np.dstack([nothing, scores[..., :-1]]), axis=2)
    after = np.logaddexp.accumulate(np.dstack([nothing, scores[..., :0:-1]]), axis=2)
    return np.logaddexp(before, after[..., ::-1])


def _above_tangent(reach: Floats) -> Floats:
    """A bound on `exp(u) - 1 - u` where u is at most this large in size."""
    return np.expm1(reach) * (1 + 2 * ERROR) - reach + TINY


class SoftmaxRule(NodeRule):
    def __init__(self, node: Node, op: Softmax | LogSumExp) -> None:
        super().__init__(node)
        self.op, self.longest_sum = op, op.scores.index.shape[1] + op.scores.most_reads

    def enclosed(self, known: Known) -> NearlyAffine:
        return (EnclosedSoftmax if isinstance(self.op, Softmax) else EnclosedLogSumExp)(self.op.scores, known)

    def worth_tightening(self, known: Known) -> dict[int, Mask]:
        return {self.node.sources[0]: varies(known.sources[0])}


class _AroundCentre(NearlyAffine):
    """What both operators know of their scores' box.

    `error` bounds that of any logarithm of a sum here, and so a share's relative error, with room for the rounding of
    a pass. A row that may be undefined has none.
    """

    def __init__(self, scores: View, known: Known) -> None:
        self._scores = scores
        self._low, self._high = (end[:, scores.index] for end in known.sources[0])
        self._centre, self._radius = centre_and_radius((self._low, self._high))
        size, classes = size_of((self._low, self._high)).max(axis=2, keepdims=True), scores.index.shape[1]
        self._error = np.where(
            size < np.inf, 4 * ERROR * classes + 4 * known.gamma * (size + np.log(classes) + 1), np.nan
        )
        self._shares = np.exp(self._centre - _log_sum(self._centre))
        self._most = np.where(self._error < _MOST_ERROR, self._shares * (1 + self._error) + TINY, np.nan)
        self._mean_radius, widest = _sum(self._most * self._radius), self._radius.max(axis=2, keepdims=True)
        # By log(y) <= y - 1, by Hoeffding's lemma, and by the slopes.
        by_terms = _sum(self._most * _above_tangent(self._radius))
        self._curvature = np.fmin(by_terms, np.minimum(widest * widest / 2, 2 * widest)) * (1 + known.gamma)

    def _as_tiles(self, weights: Floats) -> list[Tiles]:
        """From [case, row, output of that row, class]."""
        scores, size = self._scores, self.offset.shape[1]
        return [Tiles(np.arange(size).reshape(weights.shape[1:3]), scores.index, (size, scores.source_size), weights)]

    def _onto_source(self, p: Floats) -> list[Floats]:
        return [added_up(p, self._scores.index, self._scores.source_size)]


class EnclosedLogSumExp(_AroundCentre):
    def __init__(self, scores: View, known: Known) -> None:
        super().__init__(scores, known)
        self.ends = (_log_sum(self._low) - self._error)[..., 0], (_log_sum(self._high) + self._error)[..., 0]
        self.offset = (_log_sum(self._centre) - _sum(self._shares * self._centre) + self._curvature / 2)[..., 0]
        self.noise = (self._curvature / 2 + 2 * self._error * (1 + self._mean_radius))[..., 0]

    def transposed(self, a: Floats, cases: Indices) -> list[Floats]:
        return self._onto_source(a[..., None] * of_rows(self._shares, cases))

    def tiles(self, budget: Budget) -> list[Tiles]:
        return self._as_tiles(self._shares[:, :, None])


class EnclosedSoftmax(_AroundCentre):
    """A share lies between `p (1 + u - t)` and `p exp(u)`. Where its interval is thinner, that takes their place.

    It is least where its own score is lowest and all the others are highest.
    """

    def __init__(self, scores: View, known: Known) -> None:
        super().__init__(scores, known)
        low, high, radius, error, shares = self._low, self._high, self._radius, self._error, self._shares
        least = np.maximum(np.exp(-np.logaddexp(0, _log_sum_of_others(high) - low) - error) - TINY, 0)
        most = np.minimum(np.exp(-np.logaddexp(0, _log_sum_of_others(low) - high) + error) + TINY, 1)
        reach = (radius + self._mean_radius) * (1 + 3 * error) - 2 * shares * radius  # of u
        below, above = self._most * self._curvature, self._most * _above_tangent(reach)
        rounding = 4 * (error * self._most + TINY) * (1 + radius + self._mean_radius)
        is_tangent = below + above + 2 * rounding < most - least
        self._slopes = np.where(is_tangent, shares, 0)
        on_tangent = shares * (1 - self._centre + _sum(shares * self._centre)) + (above - below) / 2
        offset = np.where(is_tangent, on_tangent, (least + most) / 2)
        noise = np.where(is_tangent, (above + below) / 2 + rounding, (most - least) / 2 + known.gamma * most + TINY)
        least, most, self.offset, self.noise = (each.reshape(len(low), -1) for each in (least, most, offset, noise))
        self.ends = least, most

    def transposed(self, a: Floats, cases: Indices) -> list[Floats]:
        weighted = a.reshape(len(a), *self._scores.index.shape) * of_rows(self._slopes, cases)
        return self._onto_source(weighted - _sum(weighted) * of_rows(self._shares, cases))

    def tiles(self, budget: Budget) -> list[Tiles]:
        classes = self._shares.shape[2]
        budget.require(_BYTES_PER_WEIGHT * self._shares.size * classes)
        return self._as_tiles(self._slopes[..., None] * (np.eye(classes) - self._shares[:, :, None]))
