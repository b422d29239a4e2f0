"""An L1 or L2 ball of inputs. It is always used together with a box that contains its centre."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.rounding import TINY, as_fractions, gamma, round_up
from relucid.core.tensors import namespace

CLOSE_ENOUGH = 1e-7  # a point whose squared distance is too large by less than this share is not worth a cut
_THRESHOLD_ROUNDS = 4


def _soft_threshold(sizes: Array, room: Array, total: float) -> Array:
    """For each column, the size at which the entries that are larger have used up `total` of their room, or 0."""
    xp = namespace(sizes)
    order = xp.argsort(-sizes, axis=0, stable=False)
    is_filled = xp.cumsum(xp.take_along_axis(room, order, axis=0), axis=0) >= total
    return xp.max(xp.where(is_filled, xp.take_along_axis(sizes, order, axis=0), 0.0), axis=0)


@dataclass(frozen=True, eq=False)
class Ball:
    """The points within `radius` of `centre`, in the norm of this `order`."""

    centre: Floats
    radius: Fraction
    order: Literal[1, 2]

    def power(self, point: Sequence[Fraction]) -> Fraction:
        """The distance to the centre, raised to the ball's order."""
        offsets = (value - Fraction(middle) for value, middle in zip(point, self.centre.tolist(), strict=True))
        return sum((abs(offset) ** self.order for offset in offsets), Fraction(0))

    def contains(self, point: Sequence[Fraction]) -> bool:
        return self.power(point) <= self.radius**self.order

    def dual_norm(self, slopes: Floats) -> Floats:
        """For each column, the most that it can gain over a unit ball, rounded up."""
        xp = namespace(slopes)
        if self.order == 1:
            return xp.max(xp.abs(slopes), axis=0)
        return xp.sqrt(xp.sum(slopes * slopes, axis=0) + TINY) * (1 + gamma(len(slopes)))

    def tangent(self, offsets: Array) -> tuple[Floats, Fraction]:
        """A plane that faces the point `centre + offsets`: all over the ball, `normal @ (x - centre) <= reach`."""
        normal = (np.sign(offsets) if self.order == 1 else offsets).astype(float)
        return normal, self.radius * Fraction(float(self.dual_norm(normal)))

    def exact_plane(self, point: Array) -> tuple[Array, Fraction]:
        """The tangent that faces a point of Fractions, as `normal @ x <= limit` in Fractions."""
        centre = as_fractions(self.centre)
        normal, reach = self.tangent(point - centre)
        weights = as_fractions(normal)
        return weights, reach + weights @ centre

    def separating_plane(self, point: Floats) -> tuple[Floats, float] | None:
        """The same in float64, with the limit rounded up. There is none for a point that is about inside the ball."""
        offsets = point - self.centre
        power = (np.abs(offsets) ** self.order).sum()
        if not float(self.radius) ** self.order * (1 + CLOSE_ENOUGH) < power < np.inf:
            return None
        normal, reach = self.tangent(offsets)
        limit = round_up(reach) + normal @ self.centre
        return normal, float(limit + gamma(len(normal)) * (abs(limit) + 2 * np.abs(normal) @ np.abs(self.centre)))

    def descent(self, slopes: Floats, below: Floats, above: Floats) -> tuple[Floats, Floats]:
        """A bound on how far linear functions can fall below their values at the centre, and moves that come close.

        `slopes` and the moves are [input, function], as NumPy arrays or as tensors. The moves stay in a box that
        reaches `below` and `above` the centre, which are [input, 1]. However a slope is split into a part for the box
        and a part for the ball, the two falls add up to a sound bound. The best split is at a threshold on the slopes'
        sizes, which is exact for L1 and found by iteration for L2.
        """
        xp = namespace(slopes)
        radius, sizes, room = round_up(self.radius), xp.abs(slopes), xp.where(slopes > 0, below, above)
        if self.order == 1:
            threshold = _soft_threshold(sizes, room, radius)
            for_ball, moves = xp.minimum(sizes, threshold), xp.where(sizes > threshold, room, 0.0)
            left = xp.clip(radius - xp.sum(moves, axis=0), 0.0, None)
            moves += xp.where(sizes == threshold, xp.minimum(room, left), 0.0)
        else:
            is_full = room == 0
            for _ in range(_THRESHOLD_ROUNDS):
                left = xp.clip(radius**2 - xp.sum(room * room * is_full, axis=0), TINY, None)
                threshold = xp.sqrt(xp.sum(sizes * sizes * ~is_full, axis=0) / left)
                is_full = sizes >= threshold * room
            for_ball = xp.minimum(sizes, threshold * room)
            moves = xp.where(is_full, room, sizes / xp.clip(threshold, TINY, None))
        fall = xp.sum((sizes - for_ball) * room, axis=0) + radius * self.dual_norm(for_ball)
        return fall * (1 + gamma(len(slopes))), -xp.sign(slopes) * moves
