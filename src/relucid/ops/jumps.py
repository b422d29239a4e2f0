"""Activations that jump: signs and comparisons, and the ways to round to an integer.

They count as `Smooth`, since no engine for piecewise-linear networks expects a jump. All are constant between jumps,
so a split at one leaves nothing to relax.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.rounding import EPSILON, TINY, lower_or_unknown
from relucid.core.tensors import elementwise, namespace
from relucid.ops.cells import Smooth

# No float lies between this and zero. A real number that does is within every error term of it.
_LEAST = 5e-324
_STEEPEST = 2.0**10  # a hull is vertical where an interval ends at a jump, and error terms grow with the slope
_COUNTABLE = 2.0**50  # below this, float64 holds every integer and every half
_RAMP_WIDTH = 0.1  # at no warmth, as a share of the mean size of a layer's arguments


class Jumping(Smooth):
    is_continuous = False
    gives_integers = True

    @property
    def slope_range(self) -> tuple[float, float]:
        return 0.0, 1.0

    @abstractmethod
    def corners(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """Arguments and values, as [corner, unit], whose convex hull holds the function on each interval.

        The first two are at `low` and at `high`.
        """

    @np.errstate(all="ignore")
    def offset_range(self, slope: Any, low: Array, high: Array) -> tuple[Array, Array]:
        x, values = self.corners(low, high)
        if np.ndim(slope) > low.ndim:  # several slopes for each interval
            x, values = x[:, None], values[:, None]
        product = np.where(slope == 0, 0, slope * x)
        offsets, error = values - product, (4 * EPSILON * (np.abs(product) + np.abs(values)) + TINY) * (slope != 0)
        return lower_or_unknown((offsets - error).min(axis=0)), -lower_or_unknown(-(offsets + error).max(axis=0))

    def interval(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        _, values = self.corners(low, high)
        return lower_or_unknown(values.min(axis=0)), -lower_or_unknown(-values.max(axis=0))


@dataclass(frozen=True)
class Indicator(Jumping):
    """One value below zero, one at zero and one above. These are its phases, but equal neighbours are one phase."""

    values: tuple[int, int, int]
    on_integers: bool = False  # its argument is an integer in every arithmetic, so no error term can blur a tie

    @property
    def as_indicator(self) -> Indicator:
        return self

    @cached_property
    def _steps(self) -> tuple[Floats, Floats, Floats]:
        """For each phase, its first argument, its last, and its value."""
        gap, (below, at, above) = 1.0 if self.on_integers else _LEAST, self.values
        is_first, is_last = np.array([True, below != at, at != above]), np.array([below != at, at != above, True])
        starts, ends = np.array([-np.inf, 0, gap]), np.array([-gap, 0, np.inf])
        return starts[is_first], ends[is_last], np.array(self.values, float)[is_first]

    @property
    def slope_range(self) -> tuple[float, float]:
        """A negative slope tells the domains that it does not keep the order of its arguments."""
        steepest = float(np.ptp(self.values)) if self.on_integers else _STEEPEST
        return (0.0 if sorted(self.values) == list(self.values) else -steepest), steepest

    @property
    def phase_count(self) -> int:
        return len(self._steps[0])

    @property
    def _doubt(self) -> float:
        """An argument this near to zero stands for zero."""
        return 0.5 if self.on_integers else 0.0

    def phase_within(self, x: Floats, low: Floats, high: Floats) -> Indices:
        return self.phase_range(*[np.rint(x) if self.on_integers else x] * 2)[0]

    @elementwise
    def evaluate(self, x: Array) -> Array:
        below, at, above = self.values
        return np.where(x > self._doubt, above, np.where(x >= -self._doubt, at, below)).astype(x.dtype)

    @elementwise
    def derivative(self, x: Array) -> Array:
        """The height of the nearest jump. It leads an attack across."""
        below, at, above = self.values
        return np.where(x < 0, (at - below) or (above - at), (above - at) or (at - below)).astype(x.dtype)

    def gradient(self, sources: Sequence[Array], on_output: Array, warmth: float) -> list[Array]:
        """That of an arctangent in place of the jump: units near it count most, and no unit counts for nothing."""
        (x,) = sources
        size = namespace(x).mean(abs(x), axis=0)
        width = (_RAMP_WIDTH + warmth) * size + (size == 0) + self._doubt
        return [on_output * self.derivative(x) / (math.pi * (width + x * x / width))]

    def phase_range(self, low: Floats, high: Floats) -> tuple[Indices, Indices]:
        starts, ends, _ = self._steps
        first = sum((low > end for end in ends[:-1]), np.zeros(low.shape, np.intp))
        last = sum((~(high < start) for start in starts[1:]), np.zeros(low.shape, np.intp))
        return first, np.maximum(first, last)

    def edge(self, number: Indices, low: Floats, high: Floats) -> Floats:
        return np.append(self._steps[0], np.inf)[number]

    def between(self, low: Floats, high: Floats, first: Indices, last: Indices) -> tuple[Floats, Floats]:
        starts, ends, _ = self._steps
        return np.fmax(low, starts[first]), np.fmin(high, ends[last])

    def corners(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        (first, last), (starts, ends, values) = self.phase_range(low, high), self._steps
        corners = [(low, values[first]), (high, values[last])]
        for phase in range(1, self.phase_count):
            is_crossed = (first < phase) & (phase <= last)
            for x, value in ((ends[phase - 1], values[phase - 1]), (starts[phase], values[phase])):
                corners.append((np.where(is_crossed, x, low), np.where(is_crossed, value, values[first])))
        return np.array([x for x, _ in corners]), np.array([value for _, value in corners])

    @np.errstate(all="ignore")
    def fan_slopes(self, side: int, low: Floats, high: Floats) -> Floats:
        """The first and the last edge of the convex hull."""
        (x, values), sign = self.corners(low, high), 1 - 2 * side
        first = np.fmin.reduce(sign * (values - values[0]) / (x - low), axis=0)
        last = np.fmax.reduce(sign * (values[1] - values) / (high - x), axis=0)
        slopes, (flattest, steepest) = sign * np.array([first, last]), self.slope_range
        return np.where(np.isfinite(slopes) & np.isfinite(high - low), slopes, 0).clip(flattest, steepest)

    def parallel_slope(self, low: Floats, high: Floats) -> Floats:
        return np.zeros(low.shape)

    def row_slopes(self, low: Floats, high: Floats) -> list[Floats]:
        below, above = (self.fan_slopes(side, low, high) for side in (0, 1))
        return [
            np.zeros(low.shape),
            *(np.where(abs(first) > abs(last), first, last) for first, last in (below, above)),
        ]


class ToInteger(Jumping):
    """A rounding to a neighbouring integer. Each value is a phase, or each run of values if there are too many.

    A phase ends at the last float before the next begins. A real number between those two is lost to no bound, because
    the argument is always an affine node, whose error term has room to move it into its own phase.
    """

    exactly: ClassVar[Callable[[Any], int]]  # the same function, on a Fraction

    @abstractmethod
    def function(self, x: Array) -> Array: ...

    @abstractmethod
    def jump_to(self, value: Floats) -> Floats:
        """Where the function jumps from `value - 1` to `value`."""

    @elementwise
    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.frompyfunc(type(self).exactly, 1, 1)(x)) if x.dtype == object else self.function(x)

    def derivative(self, x: Array) -> Array:
        """That of the ramp which the steps climb."""
        return namespace(x).ones_like(x)

    def corners(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """The jumps on either side of zero lie on one line, so only the outermost of each side count."""
        first, last = self.function(low), self.function(high)
        upper = np.array([np.minimum(np.maximum(value, first + 1), last) for value in (first, 0, 1, last)])
        places, lower = np.where(first < last, self.jump_to(upper), low), np.maximum(upper - 1, first)
        values = np.array([first, last, *upper, *lower])
        return np.array([low, high, *places, *places]), np.where(self.is_defined(low, high), values, np.nan)

    @np.errstate(all="ignore")
    def _runs(self, low: Floats, high: Floats) -> tuple[Floats, Floats, Floats, Mask]:
        """The first and the last value, the values in each phase, and whether those are small enough to count."""
        first, last = self.function(low), self.function(high)
        is_countable = np.maximum(-first, last) < _COUNTABLE
        return first, last, np.maximum(np.ceil((last - first + 1) / self.phase_count), 1), is_countable

    @np.errstate(all="ignore")
    def phase_range(self, low: Floats, high: Floats) -> tuple[Indices, Indices]:
        first, last, stride, is_countable = self._runs(low, high)
        last_phase = np.where(is_countable, np.maximum(last - first, 0) // stride, self.phase_count - 1)
        return np.zeros(low.shape, np.intp), last_phase.astype(np.intp)

    @np.errstate(all="ignore")
    def phase_within(self, x: Floats, low: Floats, high: Floats) -> Indices:
        first, _, stride, is_countable = self._runs(low, high)
        phase = np.where(is_countable, (self.function(x) - first) // stride, super().phase_within(x, low, high))
        return np.clip(np.nan_to_num(phase), *self.phase_range(low, high)).astype(np.intp)

    @np.errstate(all="ignore")
    def edge(self, number: Indices, low: Floats, high: Floats) -> Floats:
        first, last, stride, is_countable = self._runs(low, high)
        value = first + number * stride
        jump = self.jump_to(value)
        start = np.where(self.function(jump) >= value, jump, np.nextafter(jump, np.inf))
        start = np.where(number == 0, -np.inf, np.where(value > last, np.inf, start))
        return np.where(is_countable, start, super().edge(number, low, high))

    def between(self, low: Floats, high: Floats, first: Indices, last: Indices) -> tuple[Floats, Floats]:
        following = self.edge(last + 1, low, high)
        is_after_a_jump = self._runs(low, high)[3] & np.isfinite(following)
        end = np.where(is_after_a_jump, np.nextafter(following, -np.inf), following)
        return np.fmax(low, self.edge(first, low, high)), np.fmin(high, end)

    def _slope_if(self, least_jumps: int, low: Floats, high: Floats) -> Floats:
        return (self.function(high) >= self.function(low) + least_jumps).astype(float)

    def fan_slopes(self, side: int, low: Floats, high: Floats) -> Floats:
        return np.array(self.row_slopes(low, high))

    def parallel_slope(self, low: Floats, high: Floats) -> Floats:
        return self._slope_if(2, low, high)

    def row_slopes(self, low: Floats, high: Floats) -> list[Floats]:
        return [np.zeros(low.shape), self._slope_if(1, low, high)]


@dataclass(frozen=True)
class Floor(ToInteger):
    exactly = math.floor

    def function(self, x: Array) -> Array:
        return np.floor(x)

    def jump_to(self, value: Floats) -> Floats:
        return value


@dataclass(frozen=True)
class Ceil(ToInteger):
    exactly = math.ceil

    def function(self, x: Array) -> Array:
        return np.ceil(x)

    def jump_to(self, value: Floats) -> Floats:
        return value - 1


@dataclass(frozen=True)
class Round(ToInteger):
    """Ties go to the even integer."""

    exactly = round

    def function(self, x: Array) -> Array:
        return np.rint(x)

    def jump_to(self, value: Floats) -> Floats:
        return value - 0.5


@dataclass(frozen=True)
class Truncation(ToInteger):
    """Towards zero, as a cast does. An argument that may lie beyond `least` or `greatest` gets no bounds at all."""

    least: float
    greatest: float

    exactly = math.trunc

    @property
    def slope_range(self) -> tuple[float, float]:
        """Beyond its limits, it does not keep the order of its arguments."""
        return -1.0, 1.0

    def function(self, x: Array) -> Array:
        return np.trunc(x)

    def jump_to(self, value: Floats) -> Floats:
        return value - (value <= 0)

    def is_defined(self, low: Floats, high: Floats) -> Mask:
        return (low > self.least - 1) & (high < self.greatest + 1)
