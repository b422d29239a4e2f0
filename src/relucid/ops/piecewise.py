"""Activations that are linear in pieces, such as ReLU and Clip."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.rounding import EPSILON, TINY, Rounding, lower_or_unknown
from relucid.core.tensors import DeviceConstant, is_tensor
from relucid.ops.activation import Activation, Emit, Line
from relucid.ops.operator import Interval, open_units


class Piecewise(Activation):
    """`slopes[k] * x + intercepts[k]` between breakpoints k - 1 and k. The pieces are its phases."""

    breakpoints: tuple[float, ...]
    slopes: tuple[float, ...]
    intercepts: tuple[float, ...]

    @abstractmethod
    def phase_at(self, x: Array) -> Indices: ...

    @property
    def as_pieces(self) -> Piecewise:
        return self

    @property
    def phase_count(self) -> int:
        return len(self.slopes)

    @cached_property
    def _tables(self) -> dict[tuple[float, ...], DeviceConstant]:
        return {each: DeviceConstant(np.array(each)) for each in (self.breakpoints, self.slopes, self.intercepts)}

    def _like(self, numbers: tuple[float, ...], x: Array) -> Array:
        """The breakpoints, the slopes or the intercepts, in the type of `x`."""
        if is_tensor(x):
            return self._tables[numbers].like(x)
        return np.array([Fraction(number) for number in numbers] if x.dtype == object else numbers, dtype=x.dtype)

    def phase_within(self, x: Floats, low: Floats, high: Floats) -> Indices:
        return self.phase_at(x)

    def enclosing_lines(self, low: Floats, high: Floats, phases: Mask) -> tuple[Line, Line]:
        lower, upper = (Line(*self.piece(phases.argmax(axis=1), low)) for _ in range(2))
        unstable = open_units(phases)
        if len(unstable):
            for line, own in zip((lower, upper), self.relax(low[unstable], high[unstable]), strict=True):
                line.slope[unstable], line.offset[unstable] = own
        return lower, upper

    def piece(self, phase: Indices, like: Array) -> tuple[Array, Array]:
        """The slope and the intercept of each given piece."""
        return self._like(self.slopes, like)[phase], self._like(self.intercepts, like)[phase]

    def edge(self, number: Indices, low: Floats, high: Floats) -> Floats:
        return np.array([-np.inf, *self.breakpoints, np.inf])[number]


@dataclass(frozen=True)
class PiecewiseLinear(Piecewise):
    """A continuous one."""

    breakpoints: tuple[float, ...]
    slopes: tuple[float, ...]
    intercepts: tuple[float, ...]

    @staticmethod
    def hinge(left_slope: float) -> PiecewiseLinear:
        """ReLU for 0, Abs for -1, LeakyReLU otherwise."""
        return PiecewiseLinear((0.0,), (left_slope, 1.0), (0.0, 0.0))

    @staticmethod
    def clip(low: float, high: float) -> PiecewiseLinear:
        """At least one limit must be finite, and `low < high`."""
        if high == np.inf:
            return PiecewiseLinear((low,), (0.0, 1.0), (low, 0.0))
        if low == -np.inf:
            return PiecewiseLinear((high,), (1.0, 0.0), (0.0, high))
        return PiecewiseLinear((low, high), (0.0, 1.0, 0.0), (low, 0.0, high))

    @cached_property
    def _limits(self) -> tuple[float, float] | None:
        """The least and the greatest value, if it is a clip."""
        low = float(self.breakpoints[0]) if self.slopes[0] == 0 else -math.inf
        high = float(self.breakpoints[-1]) if self.slopes[-1] == 0 else math.inf
        return (low, high) if self == PiecewiseLinear.clip(low, high) else None

    @property
    def is_relu(self) -> bool:
        return self == RELU

    @property
    def slope_range(self) -> tuple[float, float]:
        return min(self.slopes), max(self.slopes)

    def slope_interval(self, low: Floats, high: Floats) -> Interval:
        first, last = self.phase_range(low, high)
        met = [np.array(self.slopes)[np.clip(phase, first, last)] for phase in range(self.phase_count)]
        return np.min(met, axis=0), np.max(met, axis=0)

    def is_never_negative(self, has_no_negative_source: bool) -> bool:
        corners = self.evaluate(np.array(self.breakpoints))
        return bool(self.slopes[0] <= 0 <= self.slopes[-1] and (corners >= 0).all())

    def runtime_error(self, rounding: Callable[[int], Rounding]) -> Rounding | None:
        return None if set(self.slopes) <= {-1.0, 0.0, 1.0} else rounding(2)

    def write_onnx(self, emit: Emit, x: str) -> str:
        if self.is_relu:
            return emit("Relu", x)
        if self == PiecewiseLinear.hinge(-1.0):
            return emit("Abs", x)
        if self == PiecewiseLinear.hinge(self.slopes[0]):
            return emit("LeakyRelu", x, alpha=self.slopes[0])
        if self._limits:
            return emit("Clip", x, *(limit if math.isfinite(limit) else "" for limit in self._limits))
        # Any other is its first piece, plus a ReLU for each change of slope.
        total = emit("Add", emit("Mul", x, self.slopes[0]), self.intercepts[0])
        for point, change in zip(self.breakpoints, np.diff(self.slopes).tolist(), strict=True):
            total = emit("Add", total, emit("Mul", emit("Relu", emit("Sub", x, point)), change))
        return total

    def turning_points(self, low: Floats) -> list[Floats | float]:
        return list(self.breakpoints) if min(self.slopes) < 0 < max(self.slopes) else []

    def phase_at(self, x: Array) -> Indices:
        first, *others = (x > point for point in self._like(self.breakpoints, x))
        return sum(others, first.long() if is_tensor(first) else first.astype(np.intp))

    def evaluate(self, x: Array) -> Array:
        if self.is_relu:
            return x.clip(0) if is_tensor(x) else np.maximum(x, 0)
        if self._limits and x.dtype != object:
            return x.clip(*self._limits)
        slope, intercept = self.piece(self.phase_at(x), x)
        return slope * x + intercept

    def derivative(self, x: Array) -> Array:
        if self.is_relu:
            return x > 0
        return self._like(self.slopes, x)[self.phase_at(x)]

    def gradient(self, sources: Sequence[Array], on_output: Array, warmth: float) -> list[Array]:
        if self._limits and not self.is_relu:  # a mask is quicker than a table of slopes
            (x,), (low, high) = sources, self._limits
            return [on_output * ((x > low) & (x <= high))]
        return super().gradient(sources, on_output, warmth)

    def phase_range(self, low: Floats, high: Floats) -> tuple[Indices, Indices]:
        first = np.sum([low >= point for point in self.breakpoints], axis=0)
        return first, np.maximum(first, np.sum([~(high <= point) for point in self.breakpoints], axis=0))

    def offset_range(self, slope: Any, low: Array, high: Array) -> tuple[Array, Array]:
        kinks = (np.minimum(np.maximum(low, point), high) for point in self._like(self.breakpoints, low))
        x = np.array([low, high, *kinks])
        x = x[:, None] if np.ndim(slope) > low.ndim else x  # several slopes for each interval
        own_slope, intercept = self.piece(self.phase_at(x), x)
        tilt = own_slope - slope
        if low.dtype == object:
            return (tilt * x + intercept).min(axis=0), (tilt * x + intercept).max(axis=0)
        moves = (tilt != 0) & (x != 0)
        product = np.where(moves, tilt * x, 0)
        value, error = product + intercept, (3 * EPSILON * (np.abs(product) + np.abs(intercept)) + TINY) * moves
        return lower_or_unknown((value - error).min(axis=0)), -lower_or_unknown(-(value + error).max(axis=0))

    def interval(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        return (np.maximum(low, 0), np.maximum(high, 0)) if self.is_relu else super().interval(low, high)

    def _probes(self, low: Floats, high: Floats) -> Floats:
        return np.array([np.minimum(np.maximum(low, point), high) for point in self.breakpoints])

    def _end_slopes(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        return self.piece(self.phase_at(np.nextafter(low, high)), low)[0], self.piece(self.phase_at(high), low)[0]

    def parallel_slope(self, low: Floats, high: Floats) -> Floats:
        last = self.phase_at(high)
        is_one_piece = self.phase_at(np.nextafter(low, high)) == last
        return np.where(is_one_piece, self.piece(last, low)[0], self.chord(low, high))

    def row_slopes(self, low: Floats, high: Floats) -> list[Floats]:
        return [self.chord(low, high), *(np.full(low.shape, slope) for slope in sorted(set(self.slopes)))]

    def fan_slopes(self, side: int, low: Floats, high: Floats) -> Floats:
        if len(self.slopes) == 2:
            chord_side = 1 if self.slopes[0] < self.slopes[1] else 0
            if side == chord_side:
                return self.parallel_slope(low, high)[None]
            return np.array(self._end_slopes(low, high))
        # The first and the last side of the convex hull, which for a clip are all that it has.
        sign, kinks = 1 - 2 * side, self._probes(low, high)
        whole = sign * self.parallel_slope(low, high)
        first = np.where(kinks > low, sign * self.chord(np.broadcast_to(low, kinks.shape), kinks), whole).min(axis=0)
        last = np.where(kinks < high, sign * self.chord(kinks, np.broadcast_to(high, kinks.shape)), whole).max(axis=0)
        return sign * np.array([np.minimum(first, whole), np.maximum(last, whole)])


RELU = PiecewiseLinear.hinge(0.0)
