"""Elementwise operators, and the piecewise-linear ones among them."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Mask, Shape
from relucid.core.errors import InputError
from relucid.core.rounding import EPSILON, TINY, Rounding, lower_or_unknown
from relucid.core.tensors import DeviceConstant, is_tensor
from relucid.ops.operator import Interval, LinearBounds, Operator, Outcome, Place, RulesByKind, magnitude, open_units

if TYPE_CHECKING:
    from relucid.ops.curve import Curve


class Emit(Protocol):
    """Adds an ONNX node to a model, and names its output. A number becomes a constant, and "" leaves an input out."""

    def __call__(self, kind: str, /, *inputs: str | float, **attributes: float | str) -> str: ...


class Line(NamedTuple):
    slope: Floats
    offset: Floats

    def where(self, condition: Mask, other: Line) -> Line:
        return Line(np.where(condition, self.slope, other.slope), np.where(condition, self.offset, other.offset))

    def at(self, x: Floats) -> Floats:
        return self.slope * x + self.offset


class Fan(NamedTuple):
    """Lines on one side of the function, along axis 0 of `lines`. Any mix of two neighbours is on that side too."""

    lines: Line
    best: Indices  # the one that is tightest at the middle of the interval

    @staticmethod
    def of(lines: Line, side: int, low: Floats, high: Floats) -> Fan:
        at_middle = lines.at(low / 2 + high / 2)
        return Fan(lines, at_middle.argmax(axis=0) if side == 0 else at_middle.argmin(axis=0))

    def line(self, number: Indices) -> Line:
        return Line(*(np.take_along_axis(part, number[None], axis=0)[0] for part in self.lines))


class ActivationStep:
    """`a * lower` for a > 0 and `a * upper` otherwise is `a * middle - abs(a) * half_gap`, which needs no branch."""

    def __init__(self, lower: Line, upper: Line, noise: Floats) -> None:
        self.middle = Line((upper.slope + lower.slope)[:, None] / 2, (upper.offset + lower.offset) / 2)
        self._half_gap = Line((upper.slope - lower.slope)[:, None] / 2, (upper.offset - lower.offset) / 2 + noise)

    def pull(self, coefficients: Floats) -> tuple[list[Floats], Floats]:
        sizes = abs(coefficients)
        constant = self.middle.offset @ coefficients - self._half_gap.offset @ sizes
        pulled = coefficients * self.middle.slope
        pulled -= sizes * self._half_gap.slope
        return [pulled], constant


class Activation(Operator):
    """A function of one number. A unit's *phases* are adjacent parts of its argument's interval.

    If it is not continuous, `slope_range` limits only the slopes of its relaxations.
    """

    is_neuron: ClassVar[bool] = True  # or else it spells arithmetic, and a reduction leaves its units alone
    onnx_opset: ClassVar[int] = 0  # the oldest that `write_onnx` can do with

    @property
    def as_activation(self) -> Activation:
        return self

    @property
    def as_curve(self) -> Curve | None:
        return None

    @property
    def is_relu(self) -> bool:
        """ReLU is so common that some code has a quicker way for it."""
        return self == RELU

    @property
    def is_convex_in_pieces(self) -> bool:
        """Whether it is the largest of some lines, as ReLU, LeakyReLU and Abs are."""
        pieces = self.as_pieces
        return pieces is not None and self.is_continuous and list(pieces.slopes) == sorted(pieces.slopes)

    def write_onnx(self, emit: Emit, x: str) -> str:
        """Apply this activation to the tensor named `x`, and return the name of the result."""
        raise InputError("a quantizer, a comparison or a cast cannot be written as an activation")

    def by_kind(self, rules: RulesByKind[Place, Outcome], place: Place) -> Outcome:
        return rules.activation(place, self)

    def output_shape(self, *sources: Shape) -> Shape:
        return sources[0]

    def gradient(self, sources: Sequence[Array], on_output: Array, warmth: float) -> list[Array]:
        return [on_output * self.derivative(sources[0])]

    def enclose(self, sources: Sequence[Interval], noise: Floats | None) -> Interval:
        return self.interval(*sources[0])

    def linear_bounds(
        self, sources: Sequence[Interval], output: Interval, noise: Floats | None, own_rounding: float
    ) -> LinearBounds:
        low, high = sources[0]
        phases, steepest = self.phases(low, high), self.steepest(low, high)
        noise = 2 * own_rounding * (2 * steepest * magnitude(sources[0]) + magnitude(output)) + TINY
        return LinearBounds(ActivationStep(*self.enclosing_lines(low, high, phases), noise), noise, phases)

    def enclosing_lines(self, low: Floats, high: Floats, phases: Mask) -> tuple[Line, Line]:
        """`relax`, for units whose `phases` are known."""
        return self.relax(low, high)

    def worth_tightening(self, sources: Sequence[Interval]) -> list[Indices]:
        return [open_units(self.phases(*sources[0]))]

    @abstractmethod
    def evaluate(self, x: Array) -> Array: ...

    @abstractmethod
    def derivative(self, x: Array) -> Array: ...

    @abstractmethod
    def offset_range(self, slope: Any, low: Array, high: Array) -> tuple[Array, Array]:
        """An enclosure of `f(x) - slope * x` on [low, high]. Every relaxation comes from this."""

    @abstractmethod
    def fan_slopes(self, side: int, low: Floats, high: Floats) -> Floats:
        """Along a new first axis, in order, the slopes worth trying below (`side` 0) or above (1) the function."""

    @property
    @abstractmethod
    def phase_count(self) -> int: ...

    @abstractmethod
    def phase_range(self, low: Floats, high: Floats) -> tuple[Indices, Indices]:
        """The first and the last of the phases that cover each unit's interval.

        With only one, the unit is linear. Unless it is `Piecewise`, only `offset_range` gives that line.
        """

    @abstractmethod
    def edge(self, number: Indices, low: Floats, high: Floats) -> Floats:
        """Where phase `number` begins, for a unit with this interval."""

    @abstractmethod
    def phase_within(self, x: Floats, low: Floats, high: Floats) -> Indices: ...

    @abstractmethod
    def row_slopes(self, low: Floats, high: Floats) -> list[Floats]:
        """Slopes whose offset ranges together make a good relaxation, on the interval and on its parts."""

    @abstractmethod
    def parallel_slope(self, low: Floats, high: Floats) -> Floats:
        """The slope to use where both lines must have the same, as in a zonotope."""

    @property
    @abstractmethod
    def slope_range(self) -> tuple[float, float]:
        """Over all arguments, so it can be infinite."""

    def is_defined(self, low: Floats, high: Floats) -> Mask:
        """Whether the function has a real value all over each interval."""
        return np.ones(low.shape, bool)

    def lipschitz(self, low: Floats, high: Floats) -> Floats | float:
        """A bound on the size of the function's slope on each interval, if it is continuous."""
        return max(map(abs, self.slope_range))

    def slope_interval(self, low: Floats, high: Floats) -> Interval:
        """The least and the greatest slope inside each interval, if the function is continuous."""
        least, most = self.slope_range
        return np.full(low.shape, least), np.full(low.shape, most)

    def steepest(self, low: Floats, high: Floats) -> Floats | float:
        """No relaxation on these intervals, or on parts of them, has a larger slope in either direction."""
        return self.lipschitz(low, high)

    def turning_points(self, low: Floats) -> list[Floats | float]:
        """Points at which, or else at its ends, an interval from `low` on has its least and its greatest value."""
        return []

    def interval(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        return self.offset_range(0.0, low, high)

    def phases(self, low: Floats, high: Floats) -> Mask:
        """`phase_range` as a [unit, phase] table."""
        first, last = (end.astype(np.int16)[:, None] for end in self.phase_range(low, high))
        numbers = np.arange(self.phase_count, dtype=np.int16)
        return (first <= numbers) & (numbers <= last)

    def between(self, low: Floats, high: Floats, first: Indices, last: Indices) -> tuple[Floats, Floats]:
        """The part of each interval that a run of phases covers."""
        return np.fmax(low, self.edge(first, low, high)), np.fmin(high, self.edge(last + 1, low, high))

    def cut(self, low: Floats, high: Floats, first: Indices, last: Indices, x: Floats) -> Indices:
        """The last phase of the lower half, in a split of a run of phases. The argument is likely to be near `x`."""
        return (first + last) // 2

    def narrow(self, low: Floats, high: Floats, phases: Mask) -> tuple[Floats, Floats]:
        """`between`, for a table whose axis 1 is the phases."""
        return self.between(low, high, *phase_run(phases))

    def chord(self, low: Floats, high: Floats) -> Floats:
        slope = (self.evaluate(high) - self.evaluate(low)) / np.maximum(high - low, TINY)
        return np.clip(np.nan_to_num(slope), *self.slope_range)

    def thickness(self, low: Floats, high: Floats) -> Floats:
        """The distance between two lines around each unit that are parallel to its chord."""
        least, most = self.offset_range(self.chord(low, high), low, high)
        return most - least

    def enclosing(self, slope: Floats, low: Floats, high: Floats) -> tuple[Line, Line]:
        least, most = self.offset_range(slope, low, high)
        return Line(slope, least), Line(slope, most)

    def fan(self, side: int, low: Floats, high: Floats) -> Fan:
        return Fan.of(self.enclosing(self.fan_slopes(side, low, high), low, high)[side], side, low, high)

    def gaps(self, low: Floats, high: Floats, below: Line, above: Line) -> tuple[Floats, Floats]:
        """About how far the function gets from the best line of each fan: what splitting can win on that side."""
        x = self._probes(low, high)[:, None]
        values = self.evaluate(x)
        distances = (values - below.at(x)).min(axis=1), (above.at(x) - values).min(axis=1)
        return np.maximum(distances[0].max(axis=0), 0), np.maximum(distances[1].max(axis=0), 0)

    def _probes(self, low: Floats, high: Floats) -> Floats:
        return low + np.multiply.outer([0.125, 0.375, 0.625, 0.875], high - low)

    def relax(self, low: Floats, high: Floats) -> tuple[Line, Line]:
        """The lines below and above that are tightest at the middle of the interval."""
        lower, upper = (self.fan(side, low, high) for side in (0, 1))
        return lower.line(lower.best), upper.line(upper.best)


def phase_run(phases: Mask) -> tuple[Indices, Indices]:
    """The first and the last true entry along axis 1."""
    return phases.argmax(axis=1), phases.shape[1] - 1 - phases[:, ::-1].argmax(axis=1)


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
