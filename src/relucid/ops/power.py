"""Powers with a constant exponent. The square also spells products: see `graph/products.py`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from relucid.core.arrays import Array, Floats, Mask
from relucid.core.errors import Undecided
from relucid.core.rounding import TINY, Rounding, lower_or_unknown
from relucid.ops.smooth import FAN, LIBRARY_ERROR, NOT_EXACT, Smooth

_FRACTIONAL_ERROR = 2.0**-40  # relative; the derivative's exponent is rounded, and a logarithm magnifies that
_STEEPEST_ROOT = 2.0**20  # a root is vertical at 0, and no line needs to be


@dataclass(frozen=True)
class Power(Smooth):
    """`x ** exponent`, for any exponent but 0 and 1. It is convex or concave on each side of zero.

    An interval that holds a pole, or a negative base for a fractional exponent, gets no bounds at all.
    """

    exponent: float

    row_tangents = 16  # it bends all along, and in a product the errors of two large squares add up

    @property
    def is_whole(self) -> bool:
        return self.exponent % 1 == 0

    @property
    def at_minus_one(self) -> float:
        return (-1.0) ** self.exponent if self.is_whole else math.nan

    @property
    def slope_range(self) -> tuple[float, float]:
        return -math.inf, math.inf

    @np.errstate(all="ignore")
    def evaluate(self, x: Array) -> Array:
        if x.dtype != object:
            return x**self.exponent
        if not self.is_whole or (self.exponent < 0 and not x.all()):
            raise Undecided(NOT_EXACT)
        return (x * Fraction(1)) ** int(self.exponent)

    @np.errstate(all="ignore")
    def _true_slope(self, x: Array) -> Array:
        return self.exponent * x ** (self.exponent - 1)

    def derivative(self, x: Array) -> Array:
        slope = self._true_slope(x)
        return np.minimum(slope, _STEEPEST_ROOT) if 0 < self.exponent < 1 else slope

    def is_never_negative(self, has_no_negative_source: bool) -> bool:
        return has_no_negative_source or self.at_minus_one == 1

    def runtime_error(self, rounding: Callable[[int], Rounding]) -> Rounding | None:
        return rounding(6 + math.ceil(abs(self.exponent)))  # it may be so many products

    def is_defined(self, low: Floats, high: Floats) -> Mask:
        has_real_values = (low >= 0) | self.is_whole
        return has_real_values & ((low > 0) | (high < 0) | (self.exponent > 0))

    def _padded(self, values: Floats, sizes: Floats, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """The range along axis 0 of values whose terms have these sizes."""
        error = (LIBRARY_ERROR if self.is_whole else _FRACTIONAL_ERROR) * sizes + TINY * (1 + high - low)
        error = np.where(self.is_defined(low, high), error, np.inf)
        return lower_or_unknown((values - error).min(axis=0)), -lower_or_unknown(-(values + error).max(axis=0))

    @np.errstate(all="ignore")
    def interval(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        values = self.evaluate(np.array([low, np.clip(0, low, high), high]))
        least, most = self._padded(values, np.abs(values), low, high)
        is_never_negative = self.is_defined(low, high) & ((low >= 0) | (self.at_minus_one == 1))
        return np.where(is_never_negative, np.maximum(least, 0), least), most

    @np.errstate(all="ignore")
    def offset_range(self, slope: Any, low: Array, high: Array) -> tuple[Array, Array]:
        """On each side of zero, one extreme is at an end, and a tangent near the turning point bounds the other."""
        slope, low, high = np.broadcast_arrays(slope, low, high)
        bend = np.clip(0, low, high)
        left, right = (
            np.fmax(sign * slope / self.exponent, 0) ** (1 / (self.exponent - 1)) for sign in (-self.at_minus_one, 1)
        )
        left, right = np.clip(-left, low, bend), np.clip(right, bend, high)
        x = np.array([low, bend, high, left, left, right, right])
        run = np.array([low, bend, high, low, bend, bend, high]) - x
        at, rise = self.evaluate(x), np.where(run == 0, 0, self._true_slope(x) * run)
        sizes = np.abs(at) + np.abs(rise) + np.abs(slope) * (np.abs(x) + np.abs(run))
        return self._padded(at + rise - slope * (x + run), sizes, low, high)

    def steepest(self, low: Floats, high: Floats) -> Floats:
        return np.maximum(np.abs(self.derivative(low)), np.abs(self.derivative(high)))

    @np.errstate(all="ignore")
    def chord(self, low: Floats, high: Floats) -> Floats:
        slope = np.where(high > low, (self.evaluate(high) - self.evaluate(low)) / (high - low), self.derivative(low))
        limit = self.steepest(low, high)
        return self._usable(np.clip(slope, -limit, limit), low, high)

    def _usable(self, slope: Floats, low: Floats, high: Floats) -> Floats:
        return np.where(np.isfinite(slope) & self.is_defined(low, high), slope, 0)

    def parallel_slope(self, low: Floats, high: Floats) -> Floats:
        return self.chord(low, high)

    @np.errstate(all="ignore")
    def fan_slopes(self, side: int, low: Floats, high: Floats) -> Floats:
        """Tangents along the part that curves away from this side, if one can clear the rest, or else the chord."""
        sign, power = 1 - 2 * side, self.exponent
        start, end = low, high
        if self.at_minus_one == -1:
            # From the end of the other part, a line touches this one at about so much of that end's distance from 0.
            near, far = (low, high) if side == 0 else (-high, -low)
            near = np.maximum(near, -near * (power - 1) / (power + 1)) if power > 0 else near
            start, end, is_free = sign * near, sign * far, (near >= 0) & (near < far)
        else:
            is_free = np.full(low.shape, sign * power * (power - 1) > 0)
        shares = np.linspace(0, 1, FAN).reshape(-1, *[1] * low.ndim)
        tangents = self.derivative(np.clip(start + (end - start) * shares, low, high))
        return np.where(is_free, self._usable(tangents, low, high), self.chord(low, high))


SQUARE = Power(2.0)
