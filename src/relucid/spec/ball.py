"""An L1 or L2 ball of inputs. It is always used together with a box that contains its centre."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.rounding import TINY, as_fractions, gamma, round_up

CLOSE_ENOUGH = 1e-7  # a point whose squared distance is too large by less than this share is not worth a cut
_THRESHOLD_ROUNDS = 4


def _soft_threshold(sizes: Array, room: Array | float, total: float) -> Array:
    """For each column, the size at which the entries that are larger have used up `total` of their room, or 0."""
    order = np.argsort(-sizes, axis=0)
    filled = np.cumsum(np.take_along_axis(np.broadcast_to(room, sizes.shape), order, axis=0), axis=0) >= total
    threshold = np.take_along_axis(sizes, order, axis=0)[filled.argmax(axis=0), np.arange(sizes.shape[1])]
    return np.where(filled[-1], threshold, 0)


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
        if self.order == 1:
            return np.abs(slopes).max(axis=0)
        return np.sqrt((slopes * slopes).sum(axis=0) + TINY) * (1 + gamma(len(slopes)))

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

    def descent(self, slopes: Floats, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """A bound on how far linear functions can fall below their values at the centre, and moves that come close.

        `slopes` and the moves are [input, function]. The moves stay in the box, which must hold the centre. However a
        slope is split into a part for the box and a part for the ball, the two falls add up to a sound bound. The
        best split is at a threshold on the slopes' sizes, which is exact for L1 and found by iteration for L2.
        """
        radius, sizes = round_up(self.radius), np.abs(slopes)
        room = np.where(slopes > 0, (self.centre - low)[:, None], (high - self.centre)[:, None])
        if self.order == 1:
            threshold = _soft_threshold(sizes, room, radius)
            for_ball, moves = np.minimum(sizes, threshold), np.where(sizes > threshold, room, 0)
            moves += np.where(sizes == threshold, np.minimum(room, np.maximum(radius - moves.sum(axis=0), 0)), 0)
        else:
            is_full = room == 0
            for _ in range(_THRESHOLD_ROUNDS):
                left = np.maximum(radius**2 - (room * room * is_full).sum(axis=0), TINY)
                threshold = np.sqrt((sizes * sizes * ~is_full).sum(axis=0) / left)
                is_full = sizes >= threshold * room
            for_ball = np.minimum(sizes, threshold * room)
            moves = np.where(is_full, room, sizes / np.maximum(threshold, TINY))
        fall = ((sizes - for_ball) * room).sum(axis=0) + radius * self.dual_norm(for_ball)
        return fall * (1 + gamma(len(slopes))), -np.sign(slopes) * moves

    def pulled_in(self, points: Array, dtype: str) -> Array:
        """The nearest points of a ball that is smaller by what rounding to `dtype` can add. They stay in the box."""
        centre = self.centre[:, None].astype(points.dtype)
        offsets, resolution = points - centre, float(np.finfo(dtype).eps)
        moved = np.abs(points) * (offsets != 0)
        rounding = resolution * np.linalg.norm(moved, self.order, axis=0)
        radius = np.maximum(float(self.radius) * (1 - resolution * (4 + math.log2(len(points)))) - rounding, 0)
        if self.order == 2:
            return centre + offsets * np.minimum(radius / np.maximum(np.linalg.norm(offsets, axis=0), 1e-30), 1)
        ranked = -np.sort(-np.abs(offsets), axis=0).astype(np.float64)
        cuts = (np.cumsum(ranked, axis=0) - radius) / np.arange(1, len(points) + 1)[:, None]
        shrunk = np.maximum(np.abs(offsets) - np.maximum(cuts.max(axis=0), 0), 0)
        return centre + (np.sign(offsets) * shrunk).astype(points.dtype)
