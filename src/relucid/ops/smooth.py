"""Smooth activations. A new one of bounded slope is a subclass of `Gentle` with three short methods."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from relucid.core.arrays import Array, Floats, Indices
from relucid.core.errors import Undecided
from relucid.core.rounding import EPSILON, TINY, Rounding, lower_or_unknown
from relucid.ops.activation import Activation

FLAT_BEYOND = 32.0
RUNTIME_ERROR = 2.0**-19  # absolute, and relative too; onnxruntime's approximations stay within a fifth of it
LIBRARY_ERROR = 16 * EPSILON  # of NumPy's functions, relative to the larger of the result and 1
FAN = 5
NOT_EXACT = "splitting left a part of the region open, and exact arithmetic cannot pass through a smooth activation"

_CELLS = 64  # the phases of a unit are so many equal parts of its interval
_TANGENT_ROUNDS = 3


class Smooth(Activation):
    """A curve. No phase of it is linear, so splitting only narrows its relaxations."""

    is_piecewise_linear = False
    row_tangents: ClassVar[int] = 4

    @property
    def phase_count(self) -> int:
        return _CELLS

    def runtime_error(self, rounding: Callable[[int], Rounding]) -> Rounding | None:
        if not self.is_continuous:
            return None
        error = max(RUNTIME_ERROR, 4 * rounding(1).relative)
        return rounding(1)._replace(relative=error, absolute=error)

    def phase_range(self, low: Floats, high: Floats) -> tuple[Indices, Indices]:
        return np.zeros(low.shape, np.intp), np.full(low.shape, _CELLS - 1)

    def edge(self, number: Indices, low: Floats, high: Floats) -> Floats:
        inner = np.clip(low + (high - low) * (number / _CELLS), low, high)
        return np.where(number == 0, -np.inf, np.where(number == _CELLS, np.inf, inner))

    def phase_within(self, x: Floats, low: Floats, high: Floats) -> Indices:
        return np.clip(np.nan_to_num((x - low) / (high - low) * _CELLS), 0, _CELLS - 1).astype(np.intp)

    def row_slopes(self, low: Floats, high: Floats) -> list[Floats]:
        tangents = (self.derivative(low + (high - low) * share) for share in np.linspace(0, 1, self.row_tangents))
        return [*(line.slope for line in self.relax(low, high)), *tangents]


class Gentle(Smooth):
    """A rising function with slopes of at most 1, convex up to `inflection` and concave from there.

    Beyond FLAT_BEYOND on either side, it must be within 1e-12 of a straight line.
    """

    inflection: ClassVar[float] = math.inf
    limits: ClassVar[tuple[float, float]] = (-math.inf, math.inf)

    @abstractmethod
    def function(self, x: Array) -> Array: ...

    @abstractmethod
    def where_slope_is(self, slope: Floats) -> tuple[Floats, Floats]:
        """About where the convex part, and the concave part, come closest to a slope. Errors only cost tightness."""

    def evaluate(self, x: Array) -> Array:
        if x.dtype == object:
            raise Undecided(NOT_EXACT)
        return self.function(x)

    @property
    def slope_range(self) -> tuple[float, float]:
        return 0.0, 1.0

    def offset_range(self, slope: Any, low: Array, high: Array) -> tuple[Array, Array]:
        """On each part one extreme is at an end, and a tangent near the turning point bounds the other."""
        bend = np.clip(self.inflection, low, high)
        at_low, at_bend, at_high = (self.function(x) - slope * x for x in (low, bend, high))
        turns = self.where_slope_is(np.asarray(slope, dtype=float))

        def tangent_ends(x: Floats, start: Floats, end: Floats) -> tuple[Floats, Floats]:
            x = np.clip(np.nan_to_num(x), start, end)
            value, tilt = self.function(x) - slope * x, self.derivative(x) - slope
            return value + tilt * (start - x), value + tilt * (end - x)

        least = np.minimum.reduce([*tangent_ends(turns[0], low, bend), at_bend, at_high])
        most = np.maximum.reduce([at_low, at_bend, *tangent_ends(turns[1], bend, high)])
        error = LIBRARY_ERROR * (1 + (1 + np.abs(slope)) * 2 * (np.abs(low) + np.abs(high)))
        return lower_or_unknown(least - error), -lower_or_unknown(-most - error)

    def interval(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        least, most = self.function(low), self.function(high)
        least, most = least - LIBRARY_ERROR * (1 + np.abs(least)), most + LIBRARY_ERROR * (1 + np.abs(most))
        return np.fmax(least, self.limits[0]), np.fmin(most, self.limits[1])

    def parallel_slope(self, low: Floats, high: Floats) -> Floats:
        if self.inflection == math.inf:
            return self.chord(low, high)
        return np.minimum(self.derivative(low), self.derivative(high))

    def fan_slopes(self, side: int, low: Floats, high: Floats) -> Floats:
        """Tangents from the end that curves away from this side, up to the one that passes through the other end."""
        sign, (near, far) = (1, (low, high)) if side == 0 else (-1, (high, low))
        steepest = self.chord(low, high)
        for _ in range(_TANGENT_ROUNDS):
            touch = np.clip(self.where_slope_is(steepest)[side], low, high)
            touch = np.where(sign * (far - touch) > 1e-6 * (high - low), touch, near)
            steepest = self.chord(np.minimum(touch, far), np.maximum(touch, far))
        is_one_curve = sign * (self.inflection - far) >= 0
        shares = np.linspace(0, 1, FAN).reshape(-1, *[1] * low.ndim)
        tangents = self.derivative(near + (np.where(is_one_curve, far, touch) - near) * shares)
        is_free = is_one_curve | ((shares < 1) & (sign * (self.inflection - near) > 0) & (tangents < steepest))
        return np.where(is_free, tangents, steepest)


def _logistic(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _where_tanh_slope_is(slope: Floats) -> Floats:
    return np.arccosh(np.clip(slope, TINY, 1) ** -0.5)


@dataclass(frozen=True)
class Sigmoid(Gentle):
    inflection = 0.0
    limits = (0.0, 1.0)

    def function(self, x: Array) -> Array:
        return _logistic(x)

    def derivative(self, x: Array) -> Array:
        return 0.25 - 0.25 * np.tanh(0.5 * x) ** 2

    def where_slope_is(self, slope: Floats) -> tuple[Floats, Floats]:
        x = 2 * _where_tanh_slope_is(4 * slope)
        return -x, x


@dataclass(frozen=True)
class Tanh(Gentle):
    inflection = 0.0
    limits = (-1.0, 1.0)

    def function(self, x: Array) -> Array:
        return np.tanh(x)

    def derivative(self, x: Array) -> Array:
        return 1 - np.tanh(x) ** 2

    def where_slope_is(self, slope: Floats) -> tuple[Floats, Floats]:
        x = _where_tanh_slope_is(slope)
        return -x, x


@dataclass(frozen=True)
class Softplus(Gentle):
    limits = (0.0, math.inf)

    def function(self, x: Array) -> Array:
        return np.logaddexp(0, x)

    def derivative(self, x: Array) -> Array:
        return _logistic(x)

    def where_slope_is(self, slope: Floats) -> tuple[Floats, Floats]:
        x = np.log(np.maximum(slope, TINY) / np.maximum(1 - slope, EPSILON))
        return x, x


@dataclass(frozen=True)
class Elu(Gentle):
    limits = (-1.0, math.inf)

    def function(self, x: Array) -> Array:
        return np.maximum(x, 0) + np.expm1(np.minimum(x, 0))

    def derivative(self, x: Array) -> Array:
        return np.exp(np.minimum(x, 0))

    def where_slope_is(self, slope: Floats) -> tuple[Floats, Floats]:
        x = np.where(slope > 1, np.inf, np.log(np.maximum(slope, TINY)))
        return x, x


@dataclass(frozen=True)
class NormalCdf(Gentle):
    """The share of a standard normal distribution below x, which spells Erf and Gelu."""

    inflection = 0.0
    limits = (0.0, 1.0)

    def function(self, x: Array) -> Array:
        from scipy.special import ndtr

        return ndtr(x)

    def derivative(self, x: Array) -> Array:
        return np.exp(-(np.clip(x, -FLAT_BEYOND, FLAT_BEYOND) ** 2) / 2) / math.sqrt(math.tau)

    def where_slope_is(self, slope: Floats) -> tuple[Floats, Floats]:
        x = np.sqrt(-2 * np.log(np.clip(slope * math.sqrt(math.tau), TINY, 1)))
        return -x, x
