"""Elementwise operators. Each is a table of linear pieces, which are also its phases."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from relucid.basics.arrays import Array, Floats, Indices, Mask
from relucid.basics.rounding import EPSILON, TINY, lower_or_unknown


class Line(NamedTuple):
    slope: Floats
    offset: Floats

    def where(self, condition: Mask, other: Line) -> Line:
        return Line(np.where(condition, self.slope, other.slope), np.where(condition, self.offset, other.offset))

    def at(self, x: Floats) -> Floats:
        return self.slope * x + self.offset


class Lines(NamedTuple):
    """`lower` and `other_lower` lie below the function, and so does any mix of the two. `upper` lies above."""

    lower: Line
    other_lower: Line
    upper: Line


@dataclass(frozen=True)
class Activation:
    """A continuous function that is `slopes[k] * x + intercepts[k]` between breakpoints k - 1 and k."""

    breakpoints: tuple[float, ...]
    slopes: tuple[float, ...]
    intercepts: tuple[float, ...]

    @staticmethod
    def hinge(left_slope: float) -> Activation:
        """ReLU for 0, Abs for -1, LeakyReLU otherwise."""
        return Activation((0.0,), (left_slope, 1.0), (0.0, 0.0))

    @staticmethod
    def clip(low: float, high: float) -> Activation:
        """At least one limit must be finite, and `low < high`."""
        if high == np.inf:
            return Activation((low,), (0.0, 1.0), (low, 0.0))
        if low == -np.inf:
            return Activation((high,), (1.0, 0.0), (0.0, high))
        return Activation((low, high), (0.0, 1.0, 0.0), (low, 0.0, high))

    def _like(self, numbers: tuple[float, ...], x: Array) -> Array:
        return np.array([Fraction(number) for number in numbers] if x.dtype == object else numbers, dtype=x.dtype)

    def phase_at(self, x: Array) -> Indices:
        first, *others = (x > point for point in self._like(self.breakpoints, x))
        return sum(others, first.astype(np.intp))

    def piece(self, phase: Indices, like: Array) -> tuple[Array, Array]:
        """The slope and the intercept of each given piece."""
        return self._like(self.slopes, like)[phase], self._like(self.intercepts, like)[phase]

    def evaluate(self, x: Array) -> Array:
        if self == RELU:
            return np.maximum(x, 0)
        slope, intercept = self.piece(self.phase_at(x), x)
        return slope * x + intercept

    def derivative(self, x: Array) -> Array:
        return x > 0 if self == RELU else self.piece(self.phase_at(x), x)[0]

    def phases(self, low: Floats, high: Floats) -> Mask:
        """[unit, piece]: the pieces that together cover each unit's interval."""
        points = np.array(self.breakpoints)
        first = (low[:, None] >= points).sum(axis=1)
        last = np.maximum(first, (high[:, None] > points).sum(axis=1))
        pieces = np.arange(len(self.slopes))
        return (first[:, None] <= pieces) & (pieces <= last[:, None])

    def narrow(self, low: Floats, high: Floats, phases: Mask) -> tuple[Floats, Floats]:
        """The part of each interval that a run of pieces covers. The pieces are axis 1 of `phases`."""
        edges = np.array([-np.inf, *self.breakpoints, np.inf])
        first, past_last = phases.argmax(axis=1), len(self.slopes) - phases[:, ::-1].argmax(axis=1)
        return np.maximum(low, edges[first]), np.minimum(high, edges[past_last])

    def offset_range(self, slope: Any, low: Array, high: Array) -> tuple[Array, Array]:
        """An enclosure of `f(x) - slope * x` on [low, high]. Every relaxation comes from this."""
        exact = low.dtype == object
        lows, highs = [], []
        for x in (
            low,
            high,
            *(np.minimum(np.maximum(low, point), high) for point in self._like(self.breakpoints, low)),
        ):
            own_slope, intercept = self.piece(self.phase_at(x), x)
            tilt = own_slope - slope
            if exact:
                lows.append(tilt * x + intercept)
                highs.append(lows[-1])
                continue
            moves = (tilt != 0) & (x != 0)
            product = np.where(moves, tilt * x, 0)
            error = np.where(moves, 3 * EPSILON * (np.abs(product) + np.abs(intercept)) + TINY, 0)
            lows.append(lower_or_unknown(product + intercept - error))
            highs.append(-lower_or_unknown(-product - intercept - error))
        return np.minimum.reduce(lows), np.maximum.reduce(highs)

    def interval(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        if self == RELU:
            return np.maximum(low, 0), np.maximum(high, 0)
        return self.offset_range(0.0, low, high)

    def chord(self, low: Floats, high: Floats) -> Floats:
        slope = (self.evaluate(high) - self.evaluate(low)) / np.maximum(high - low, TINY)
        return np.clip(np.nan_to_num(slope), min(self.slopes), max(self.slopes))

    def relax(self, low: Floats, high: Floats) -> Lines:
        """Among the two end slopes and the chord, the lines that are tightest at the middle of the interval."""
        middle = low / 2 + high / 2
        left = self.piece(self.phase_at(np.nextafter(low, high)), low)[0]
        right = self.piece(self.phase_at(high), low)[0]
        below, above = [], []
        for slope in (left, right, np.where(left == right, left, self.chord(low, high))):
            least, most = self.offset_range(slope, low, high)
            below.append(Line(slope, least))
            above.append(Line(slope, most))
        left_is_better = below[0].at(middle) >= below[1].at(middle)
        lower, other_lower = below[0].where(left_is_better, below[1]), below[1].where(left_is_better, below[0])
        upper = above[0].where(above[0].at(middle) <= above[1].at(middle), above[1])
        return Lines(
            lower.where(lower.at(middle) >= below[2].at(middle), below[2]),
            other_lower,
            upper.where(upper.at(middle) <= above[2].at(middle), above[2]),
        )


RELU = Activation.hinge(0.0)
