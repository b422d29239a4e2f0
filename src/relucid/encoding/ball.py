"""An L1 or L2 ball as rows: a variable above each input's `abs(offset) ** order`, and a limit on their sum."""

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.core.rounding import TINY, gamma, round_up
from relucid.encoding.rows import Rows
from relucid.spec.ball import CLOSE_ENOUGH, Ball


class BallRows:
    def __init__(self, ball: Ball, inputs: Indices, rows: Rows) -> None:
        self._ball, self._inputs, self._limit = ball, inputs, round_up(ball.radius**ball.order)
        self._powers = rows.add_columns(np.zeros(len(inputs)), self._limit)
        rows.add_entries(np.repeat(rows.add_rows(1, -np.inf, self._limit), len(inputs)), self._powers, 1.0)
        everywhere, typical = np.arange(len(inputs)), float(ball.radius) / len(inputs) ** 0.5
        for sign in (-1.0, 1.0):
            if ball.order == 1:
                rows.add_rows(len(inputs), -sign * ball.centre, np.inf, (self._powers, 1.0), (inputs, -sign))
            else:
                for scale in (0.5, 2.0):
                    self._add_tangents(rows, everywhere, np.full(len(inputs), sign * scale * typical))

    def _add_tangents(self, rows: Rows, chosen: Indices, offsets: Floats) -> None:
        """(x - c)^2 >= 2 p (x - c) - p^2."""
        shift, square = 2 * offsets * self._ball.centre[chosen], offsets * offsets
        floor = -shift - square - gamma(0) * (np.abs(shift) + square) - TINY
        rows.add_rows(len(chosen), floor, np.inf, (self._powers[chosen], 1.0), (self._inputs[chosen], -2 * offsets))

    def cut_off(self, point: Floats, rows: Rows) -> bool:
        """Add tangents that exclude a point outside the ball, and say whether there were any."""
        offsets = point[self._inputs] - self._ball.centre
        if self._ball.order == 1 or offsets @ offsets <= self._limit * (1 + CLOSE_ENOUGH):
            return False
        shortfall = offsets * offsets - point[self._powers]
        chosen = np.flatnonzero(shortfall > max(shortfall.mean() / 2, 0))
        self._add_tangents(rows, chosen, offsets[chosen])
        return len(chosen) > 0
