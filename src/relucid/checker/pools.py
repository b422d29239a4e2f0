"""The checker's rule for a maximum of several candidates. Its arrays are [case, unit, candidate]."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from relucid.checker.node_rule import OFF_CENTRE, BetweenPlanes, Known, NodeRule, Plane, added_up
from relucid.core.arrays import Array, Floats, Mask
from relucid.core.rounding import TINY, as_fractions
from relucid.graph.graph import Node
from relucid.ops import Maximum


def least_of_pool(a: Array, p: Array, low: Array, high: Array, may_win: Mask) -> Array:
    """The least of a max(z) - p.z for z in [low, high]. `a` is [..., unit], and the rest [..., unit, candidate].

    With a given winner at the value t, the others lie below t and are independent. The least is piecewise linear in
    t, and bends only at their upper ends.
    """
    floor = low.max(axis=-1, keepdims=True)
    t = np.maximum(np.concatenate([floor, high], axis=-1), floor)[..., None]  # [..., t, candidate]
    p, low, high = p[..., None, :], low[..., None, :], high[..., None, :]
    losing = np.minimum(-p * low, -p * np.minimum(high, t))
    values = losing.sum(axis=-1, keepdims=True) - losing + (a[..., None, None] - p) * t
    is_possible = may_win[..., None, :] & (t <= high)
    least = np.where(is_possible, values, np.inf).min(axis=(-2, -1))
    return np.where(is_possible.any(axis=(-2, -1)), least, 0)  # an impossible case allows any bound


def _candidates(op: Maximum, known: Known) -> tuple[Floats, Floats, Mask]:
    """The ends of each candidate, and a view of which may win."""
    ((low, high),) = known.sources
    return low[:, op.groups], high[:, op.groups], known.may_win.reshape(len(low), *op.groups.shape)


class PoolRule(NodeRule):
    def __init__(self, node: Node, op: Maximum) -> None:
        super().__init__(node)
        self.op, self.argument_count = op, op.groups.size

    def enclosed(self, known: Known) -> EnclosedPool:
        return EnclosedPool(self.op, known)

    def worth_tightening(self, known: Known) -> dict[int, Mask]:
        low, high, may_win = _candidates(self.op, known)
        rivals = may_win & (high > low.max(axis=2, keepdims=True))
        rows, units, places = np.nonzero(rivals & (rivals.sum(axis=2, keepdims=True) > 1))
        is_open = np.zeros(known.sources[0][0].shape, bool)
        is_open[rows, self.op.groups[units, places]] = True
        return {self.node.sources[0]: is_open}

    def exactly(self, sources: list[Array]) -> Array:
        return sources[0][self.op.groups].max(axis=1)


class EnclosedPool(BetweenPlanes):
    """Below lies the likeliest winner. Above, max(z) <= t + sum relu(z - t), and each ReLU is below its chord."""

    def __init__(self, op: Maximum, known: Known) -> None:
        self._op, self._known = op, known
        low, high, may_win = _candidates(op, known)
        self._noise = noise = known.gamma * np.maximum(np.abs(low), np.abs(high)).sum(axis=2) + TINY
        places, floor = np.arange(low.shape[2]), low.max(axis=2, keepdims=True)
        # A candidate that cannot pass the floor wins only in a tie with the one that sets the floor.
        is_floor = places == low.argmax(axis=2, keepdims=True)
        may_win &= (high > floor) | is_floor | ((high == floor) & ~(may_win & is_floor).any(axis=2, keepdims=True))
        ranked = np.sort(np.where(may_win, high, -np.inf), axis=2)
        t = np.maximum(floor, ranked[..., -2:-1]) if len(places) > 1 else floor
        upper = np.where(may_win, np.fmin(np.fmax((high - t) / (high - low), 0), 1), 0)
        heights = np.maximum(np.maximum(low - t, 0) - upper * low, np.maximum(high - t, 0) - upper * high)
        promise = low + (OFF_CENTRE - 1e-9 * places) * (high - low)
        lower = places == np.where(may_win, promise, -np.inf).argmax(axis=2, keepdims=True)
        shape, copies = (len(low), -1), (known.variants, 1)
        self.lower = Plane(np.tile(lower.reshape(shape).astype(float), copies), np.tile(-noise, copies))
        self.upper = Plane(upper.reshape(shape), t[..., 0] + np.where(may_win, heights, 0).sum(axis=2) + noise)
        self.ends = floor[..., 0], np.maximum(ranked[..., -1], np.nextafter(floor[..., 0], -np.inf))

    def remainder(self, a: Floats, p: Floats) -> tuple[Floats, Floats]:
        p = p.reshape(len(p), *self._op.groups.shape)
        least = least_of_pool(a, p, *_candidates(self._op, self._known))
        return least, (np.abs(a) + np.abs(p).sum(axis=2)) * self._noise

    def parallel_slopes(self) -> Floats:
        return self.lower.slopes[: len(self.upper.slopes)]

    def onto_source(self, p: Floats) -> Floats:
        return added_up(p, self._op.groups, self._op.source_size)

    def exact_pull(self, a: Array, stated: Array, on_sources: list[Array]) -> Fraction:
        p = stated.reshape(self._op.groups.shape)
        used = np.flatnonzero((a != 0) | (p != 0).any(axis=1))
        low, high, may_win = (part[0, used] for part in _candidates(self._op, self._known))
        np.add.at(on_sources[0], self._op.groups[used], p[used])
        return least_of_pool(a[used], p[used], as_fractions(low), as_fractions(high), may_win).sum()
