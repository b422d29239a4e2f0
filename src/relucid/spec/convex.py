"""A convex set of inputs, and the least value of a linear function on it. Every bound ends in that minimum."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.rounding import TINY, gamma, lower_or_unknown
from relucid.core.tensors import DeviceConstant
from relucid.spec.ball import Ball


@dataclass(frozen=True, eq=False)
class ConvexSet:
    """The points with `low <= v <= high` whose first variables lie in `ball`, if there is one.

    A subclass may add constraints. In all methods, `slopes` is [function, variable].
    """

    low: Floats
    high: Floats
    ball: Ball | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.low)

    @cached_property
    def magnitudes(self) -> Floats:
        return np.maximum(np.abs(self.low), np.abs(self.high))

    def quick_least(self, slopes: Floats, rounding: float = 0.0) -> Floats:
        """A lower bound on each function, with no LP.

        It allows for a relative error of `rounding` in each product, and for its own rounding if that is more.
        """
        rounding = max(rounding, gamma(len(self)))
        least = self._least_on_box(slopes, slice(None), rounding)
        if self.ball:
            count, (low, high) = len(self.ball.centre), self._box_around(self.ball)
            own = slopes[:, :count]
            on_ball = own @ self.ball.centre - self.fall_in_ball(own)[0]
            on_ball -= np.abs(own) @ (rounding * np.maximum(-low, high) + TINY)
            least = np.fmax(least, on_ball + self._least_on_box(slopes[:, count:], slice(count, None), rounding))
        return lower_or_unknown(least - TINY * len(self))

    def _least_on_box(self, slopes: Floats, variables: slice, rounding: float) -> Floats:
        low, high = self.low[variables], self.high[variables]
        radius = high / 2 - low / 2 + (rounding * self.magnitudes[variables] + TINY)
        return slopes @ (low / 2 + high / 2) - abs(slopes) @ radius

    def minimisers(self, slopes: Floats) -> Floats:
        """[variable, function]: for each function, a point at which it is about least."""
        if self.ball:
            return self.ball.centre[:, None] + self.fall_in_ball(slopes)[1]
        return np.where(slopes.T > 0, self.low[:, None], self.high[:, None])

    def fall_in_ball(self, slopes: Floats) -> tuple[Floats, Floats]:
        """`Ball.descent`, for slopes on the ball's variables. They may be a tensor."""
        assert self.ball
        return self.ball.descent(slopes.T, *(side.like(slopes) for side in self._room))

    @cached_property
    def _room(self) -> tuple[DeviceConstant, DeviceConstant]:
        """How far the box reaches below and above the ball's centre, as columns."""
        assert self.ball
        centre, (low, high) = self.ball.centre, self._box_around(self.ball)
        return DeviceConstant((centre - low)[:, None]), DeviceConstant((high - centre)[:, None])

    def _box_around(self, ball: Ball) -> tuple[Floats, Floats]:
        """The box of the ball's variables, widened to take in the centre, which a split may have cut off."""
        count = len(ball.centre)
        return np.minimum(self.low[:count], ball.centre), np.maximum(self.high[:count], ball.centre)
