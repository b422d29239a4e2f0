"""Rounding to the nearest integer, with saturation: what a quantizer does."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.rounding import EPSILON, TINY, lower_or_unknown
from relucid.core.tensors import elementwise
from relucid.ops.activation import Line
from relucid.ops.piecewise import Piecewise


@dataclass(frozen=True)
class Staircase(Piecewise):
    """The nearest integer between `least` and `greatest`, with ties to even. Its phases are those *codes*.

    Bounds take each step without its two ends, so that the steps are disjoint. That loses no tie, because the argument
    is always an affine node, whose error term has room to move a tie into either step.
    """

    least: int
    greatest: int
    reach: float = 0.5  # of a step, to either side of its code; 0 if the argument is known to be an integer

    is_continuous = False

    @property
    def as_quantizer(self) -> Staircase:
        return self

    @cached_property
    def breakpoints(self) -> tuple[float, ...]:  # type: ignore[override]
        return tuple(code + 0.5 for code in range(self.least, self.greatest))

    @cached_property
    def intercepts(self) -> tuple[float, ...]:  # type: ignore[override]
        return tuple(map(float, range(self.least, self.greatest + 1)))

    @cached_property
    def slopes(self) -> tuple[float, ...]:  # type: ignore[override]
        return (0.0,) * len(self.intercepts)

    @property
    def slope_range(self) -> tuple[float, float]:
        return 0.0, 1.0

    @elementwise
    def evaluate(self, x: Array) -> Array:
        nearest = np.frompyfunc(round, 1, 1)(x) if x.dtype == object else np.rint(x)
        return np.minimum(np.maximum(nearest, self.least), self.greatest)

    def derivative(self, x: Array) -> Array:
        """That of the ramp which the steps climb."""
        return (x > self.least - 0.5) & (x < self.greatest + 0.5)

    @elementwise
    def nearness_to_a_jump(self, x: Array, width: float) -> Array:
        """1 at a tie, and fading within about `width` of it."""
        return np.exp((np.abs(x - np.rint(x)) - 0.5) / width) + 0.01

    def phase_at(self, x: Array) -> Indices:
        return np.nan_to_num(self.evaluate(x) - self.least).astype(np.intp)

    def interval(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        first = np.fmin(np.fmax(np.rint(np.nextafter(low, np.inf)), self.least), self.greatest)
        return first, np.fmax(np.fmin(np.rint(np.nextafter(high, -np.inf)), self.greatest), first)

    def phase_range(self, low: Floats, high: Floats) -> tuple[Indices, Indices]:
        first, last = self.interval(low, high)
        return (first - self.least).astype(np.intp), (last - self.least).astype(np.intp)

    def between(self, low: Floats, high: Floats, first: Indices, last: Indices) -> tuple[Floats, Floats]:
        start, end = first + (self.least - self.reach), last + (self.least + self.reach)
        is_lowest, is_highest = first == 0, last == self.greatest - self.least
        return np.where(is_lowest, low, np.fmax(low, start)), np.where(is_highest, high, np.fmin(high, end))

    def cut(self, low: Floats, high: Floats, first: Indices, last: Indices, x: Floats) -> Indices:
        """Saturation goes first, since it makes the widest gap."""
        below, above = self.saturates(*self.between(low, high, first, last))
        nearest = np.clip(np.nan_to_num(np.floor(x)) - self.least, first, last - 1).astype(np.intp)
        return np.where(below, first, np.where(above, last - 1, nearest))

    def offset_range(self, slope: Any, low: Array, high: Array) -> tuple[Array, Array]:
        """The jumps lie on two parallel lines, so only the first and the last can be extreme."""
        first, last = self.interval(low, high)
        codes = np.array([first, last, first, first + 1, last - 1, last])
        x = np.array([low, high, *(codes[2:] + np.multiply.outer([1, -1, 1, -1], np.full(low.shape, self.reach)))])
        codes[2:], x[2:] = np.where(first < last, codes[2:], first), np.where(first < last, x[2:], low)
        if np.ndim(slope) > low.ndim:  # several slopes for each interval
            codes, x = codes[:, None], x[:, None]
        moves = (slope != 0) & (x != 0)
        product = np.where(moves, slope * x, 0)
        value, error = codes - product, (3 * EPSILON * (np.abs(product) + np.abs(codes)) + TINY) * moves
        return lower_or_unknown((value - error).min(axis=0)), -lower_or_unknown(-(value + error).max(axis=0))

    def gaps(self, low: Floats, high: Floats, below: Line, above: Line) -> tuple[Floats, Floats]:
        """Between its ends, a unit is within a step of either line, and wins that only when few steps are left."""
        first, last = self.interval(low, high)
        rounding = self.reach / np.maximum(last - first, 1) * (first < last)
        ends = np.clip(self.greatest, low, high), np.clip(self.least, low, high)
        under, over = last - below.at(ends[0]).max(axis=0), above.at(ends[1]).min(axis=0) - first
        saturates_below, saturates_above = self.saturates(low, high)
        return np.maximum(under * saturates_above, rounding), np.maximum(over * saturates_below, rounding)

    def _ramps(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """The slopes of the convex hull's rising sides, below and above. They are 1 unless the unit saturates."""
        first, last = self.interval(low, high)
        runs = high - (first + self.reach), (last - self.reach) - low
        below, above = (np.nan_to_num((last - first) / np.maximum(run, np.maximum(last - first, 1))) for run in runs)
        return below, above

    def fan_slopes(self, side: int, low: Floats, high: Floats) -> Floats:
        return np.array([np.zeros(low.shape), self._ramps(low, high)[side]])

    def parallel_slope(self, low: Floats, high: Floats) -> Floats:
        ramp = np.minimum(*self._ramps(low, high))
        (least, most), (first, last) = self.offset_range(ramp, low, high), self.interval(low, high)
        return np.where(most - least < last - first, ramp, 0)

    def row_slopes(self, low: Floats, high: Floats) -> list[Floats]:
        """A slope of 0 needs no row, since the output's own bounds say as much."""
        if not np.any(self.saturates(low, high)):
            return [np.ones(low.shape)]
        return [np.ones(low.shape), np.minimum(*self._ramps(low, high))]

    def saturates(self, low: Floats, high: Floats) -> tuple[Mask, Mask]:
        """Whether each argument can be beyond the lowest step, and beyond the highest."""
        return low < self.least - self.reach, high > self.greatest + self.reach
