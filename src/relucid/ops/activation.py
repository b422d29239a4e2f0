"""What every elementwise operator can do."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Mask, Shape
from relucid.core.errors import InputError
from relucid.core.rounding import TINY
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
        return False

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
