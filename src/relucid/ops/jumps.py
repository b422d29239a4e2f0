"""Activations that jump: the outcome of a comparison, and a cast to an integer.

They count as `Smooth`, since no engine for piecewise-linear networks expects a jump. Both are constant between jumps,
so a split at one leaves nothing to relax.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from relucid.core.arrays import Array, Floats, Indices
from relucid.core.rounding import EPSILON, TINY, lower_or_unknown
from relucid.core.tensors import elementwise, namespace
from relucid.ops.curve import Smooth

# No float lies between this and zero. A real number that does is within every error term of it.
_LEAST = 5e-324


class Jumping(Smooth):
    is_continuous = False

    @property
    def slope_range(self) -> tuple[float, float]:
        return 0.0, 1.0

    def offset_range(self, slope: Any, low: Array, high: Array) -> tuple[Array, Array]:
        return _plus_line(*self.interval(low, high), -slope, low, high)

    def parallel_slope(self, low: Floats, high: Floats) -> Floats:
        return np.zeros(low.shape)

    def fan_slopes(self, side: int, low: Floats, high: Floats) -> Floats:
        return self.parallel_slope(low, high)[None]

    def row_slopes(self, low: Floats, high: Floats) -> list[Floats]:
        return [np.zeros(low.shape), self.parallel_slope(low, high)]


@np.errstate(all="ignore")
def _plus_line(least: Any, most: Any, slope: Any, low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """The range of a number between `least` and `most`, plus `slope` times one between `low` and `high`."""
    ends = np.array([np.where(slope == 0, 0, slope * end) for end in (low, high)])
    error = (3 * EPSILON * (np.abs(ends).max(axis=0) + np.maximum(-least, most)) + TINY) * (slope != 0)
    return lower_or_unknown(least + ends.min(axis=0) - error), -lower_or_unknown(-(most + ends.max(axis=0) + error))


@dataclass(frozen=True)
class Indicator(Jumping):
    """One value below zero, one at zero and one above. These are its phases."""

    values: tuple[int, int, int]

    @property
    def slope_range(self) -> tuple[float, float]:
        """A negative slope tells the domains that it does not keep the order of its arguments."""
        return (0.0 if sorted(self.values) == list(self.values) else -1.0), 1.0

    @property
    def phase_count(self) -> int:
        return 3

    def phase_within(self, x: Floats, low: Floats, high: Floats) -> Indices:
        return (x >= 0).astype(np.intp) + (x > 0)

    @elementwise
    def evaluate(self, x: Array) -> Array:
        below, at, above = self.values
        return np.where(x > 0, above, np.where(x >= 0, at, below)).astype(x.dtype)

    @elementwise
    def derivative(self, x: Array) -> Array:
        """It leads an attack across the jump."""
        below, at, above = self.values
        return np.where(x < 0, (at - below) or (above - at), (above - at) or (at - below)).astype(x.dtype)

    def phase_range(self, low: Floats, high: Floats) -> tuple[Indices, Indices]:
        first, last = self.phase_within(low, low, high), 2 - self.phase_within(-high, low, high)
        return first, np.maximum(first, last)

    def edge(self, number: Indices, low: Floats, high: Floats) -> Floats:
        return np.array([-np.inf, 0, _LEAST, np.inf])[number]

    def between(self, low: Floats, high: Floats, first: Indices, last: Indices) -> tuple[Floats, Floats]:
        return np.fmax(low, self.edge(first, low, high)), np.fmin(high, -self.edge(2 - last, low, high))

    def interval(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        first, last = self.phase_range(low, high)
        reached = np.array(self.values, dtype=float)[np.array([first, (first + last) // 2, last])]
        return reached.min(axis=0), reached.max(axis=0)


@dataclass(frozen=True)
class Truncation(Jumping):
    """Towards zero. An argument that may lie beyond `least` or `greatest` gets no bounds at all.

    As for a `Staircase`, bounds leave out an interval's ends, and the argument is an affine node that makes up for it.
    """

    least: float
    greatest: float

    @elementwise
    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.frompyfunc(int, 1, 1)(x)) if x.dtype == object else np.trunc(x)

    def derivative(self, x: Array) -> Array:
        return namespace(x).ones_like(x)

    def interval(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        first = np.trunc(np.nextafter(low, np.inf))
        last, fits = np.maximum(first, np.trunc(np.nextafter(high, -np.inf))), self._fits(low, high)
        return np.where(fits, first, -np.inf), np.where(fits, last, np.inf)

    def _fits(self, low: Floats, high: Floats) -> Array:
        return (low > self.least - 1) & (high < self.greatest + 1)

    def offset_range(self, slope: Any, low: Array, high: Array) -> tuple[Array, Array]:
        (least, most), lost = super().offset_range(slope, low, high), np.where(self._fits(low, high), 1, np.inf)
        near = _plus_line(np.where(high > 0, -lost, 1 - lost), np.where(low < 0, lost, lost - 1), 1 - slope, low, high)
        return np.maximum(least, near[0]), np.minimum(most, near[1])

    def parallel_slope(self, low: Floats, high: Floats) -> Floats:
        return (high - low > 2).astype(float)

    def phase_range(self, low: Floats, high: Floats) -> tuple[Indices, Indices]:
        first, last = super().phase_range(low, high)
        return first, np.where(np.equal(*self.interval(low, high)), first, last)

    def edge(self, number: Indices, low: Floats, high: Floats) -> Floats:
        """At integers. The first phase is all of an interval that has no jump."""
        is_after_all = np.equal(*self.interval(low, high)) & (number > 0)
        return np.where(is_after_all, np.inf, np.clip(np.rint(super().edge(number, low, high)), low, high))
