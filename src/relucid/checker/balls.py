"""The least value of a linear function on the part of a box that lies in an L1 or L2 ball.

Split the slopes a into any b and the rest. At an offset d from the centre, b.d is at least minus the radius times the
dual norm of b, and the rest is least at a corner of the box. So the split decides only how tight the bound is.
"""

from __future__ import annotations

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.rounding import TINY, round_up
from relucid.spec.ball import Ball

_ROUNDS = 4  # in the search for the best split in L2


def least_in_ball(a: Floats, low: Floats, high: Floats, ball: Ball, gamma: float) -> Floats:
    """A lower bound on `a` times the inputs, rounding included. The arrays have the inputs along their last axis."""
    radius, sizes = round_up(ball.radius), np.abs(a)
    room = np.where(a > 0, ball.centre - low, high - ball.centre)  # how far each input can move against its slope
    for_ball = np.clip((_l1_part if ball.order == 1 else _l2_part)(sizes, np.maximum(room, 0), radius), 0, sizes)
    dual_norm = for_ball.max(axis=-1) if ball.order == 1 else np.sqrt(np.vecdot(for_ball, for_ball) + TINY)
    fall = np.vecdot(sizes - for_ball, room) + radius * dual_norm
    charge = gamma * (np.vecdot(sizes, np.abs(ball.centre) + np.abs(room)) + radius * dual_norm) + TINY
    return np.asarray(a @ ball.centre - fall - charge)


def _l1_part(sizes: Floats, room: Floats, radius: float) -> Floats:
    """The steepest inputs move until the radius is used up. The ball takes every slope up to that of the last."""
    order = np.argsort(-sizes, axis=-1)
    is_used_up = np.take_along_axis(room, order, axis=-1).cumsum(axis=-1) >= radius
    return np.minimum(sizes, (np.take_along_axis(sizes, order, axis=-1) * is_used_up).max(axis=-1, keepdims=True))


def _l2_part(sizes: Floats, room: Floats, radius: float) -> Floats:
    """Each input moves in proportion to its slope, unless the box stops it. The ball's part is in that proportion."""
    is_stopped = room == 0
    for _ in range(_ROUNDS):
        left = np.maximum(radius * radius - np.vecdot(room * is_stopped, room), TINY)
        ratio = np.sqrt(np.vecdot(sizes * ~is_stopped, sizes) / left)[..., None]
        is_stopped = sizes >= ratio * room
    return np.minimum(sizes, ratio * room)
