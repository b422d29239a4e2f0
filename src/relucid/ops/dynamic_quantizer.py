"""DynamicQuantizeLinear with its scale multiplied back in: rounding to a grid that spans the tensor in 255 steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Shape
from relucid.core.rounding import EPSILON, TINY, Reals, gamma, lower_or_unknown
from relucid.core.tensors import namespace
from relucid.ops.activation import Activation, Line
from relucid.ops.affine import Affine
from relucid.ops.coupled import Coupled, centre_and_radius
from relucid.ops.operator import Interval, magnitude

STEPS = 255
REACH = 0.5 + 2.0**-10  # in steps, from a value to its code; float32's division and the clip at the top add to the half
STEP_ERROR = 2.0**-20  # relative: float32 rounds the span, and then its quotient
LEAST_KNOWN_STEP = 2.0**-90  # a smaller one may have underflowed
_PASSED_ON = 0.3  # about the share of an argument's width that a slope of 1 adds to later bounds; the rest cancels


@dataclass(frozen=True, eq=False)
class GridRounding(Activation):
    """The nearest multiple of a step that is only known to lie from `shortest` to `longest`.

    A unit lies between two flat lines, which are its first and last code, and between two of slope 1, which are the
    errors of rounding. Its relaxations mix those. It has a single phase, since the jumps move with the step.
    """

    shortest: Floats | float  # or one for each box, if intervals are [unit, box]
    longest: Floats | float
    # The tensor surely reaches so far below zero and above it. With an element's own value, that bounds the span.
    least_depth: Floats | float
    least_height: Floats | float

    is_piecewise_linear = False
    is_continuous = False

    def evaluate(self, x: Array) -> Array:
        step = self.shortest / 2 + self.longest / 2 + LEAST_KNOWN_STEP
        return np.rint(x / step) * step

    def derivative(self, x: Array) -> Array:
        return np.ones_like(x)

    def _greatest_result(self, x: Floats, beyond_zero: Floats | float) -> Floats:
        """For arguments up to x, in a tensor that reaches `beyond_zero` the other way.

        Zero is on the grid, so no result has the other sign.
        """
        shortest, longest = self.shortest, self.longest
        with np.errstate(all="ignore"):
            own_step = np.maximum(shortest, (x + beyond_zero) / STEPS * (1 - STEP_ERROR))
            codes = np.floor(np.maximum(x / own_step, x / longest) + REACH)
            on_grid = np.where(shortest > LEAST_KNOWN_STEP, np.maximum(codes * shortest, codes * longest), np.inf)
            nearby = np.where(x <= 0, np.fmin(x + REACH * longest, 0), x + REACH * longest)
        return -lower_or_unknown(-np.fmin(on_grid, nearby))

    def interval(self, low: Floats, high: Floats) -> Interval:
        return -self._greatest_result(-low, self.least_height), self._greatest_result(high, self.least_depth)

    def errors(self, low: Floats, high: Floats) -> Interval:
        """The range of each result minus its argument."""
        (least, most), error = self.interval(low, high), REACH * self.longest
        with np.errstate(all="ignore"):
            return np.maximum(least - high, -error), np.minimum(most - low, error)

    def offset_range(self, slope: Any, low: Array, high: Array) -> tuple[Array, Array]:
        """For a slope from 0 to 1, `y - slope x` is that mix of the result y and its error y - x."""
        (least, most), (below, above) = self.interval(low, high), self.errors(low, high)
        rounding = 8 * EPSILON * (magnitude((low, high)) + magnitude((least, most))) + TINY
        lower, upper = (1 - slope) * least + slope * below, (1 - slope) * most + slope * above
        return lower_or_unknown(lower - rounding), -lower_or_unknown(-upper - rounding)

    @property
    def slope_range(self) -> tuple[float, float]:
        return 0.0, 1.0

    def fan_slopes(self, side: int, low: Floats, high: Floats) -> Floats:
        return np.array([np.zeros(low.shape), np.ones(low.shape)])

    def row_slopes(self, low: Floats, high: Floats) -> list[Floats]:
        return [np.ones(low.shape)]

    def parallel_slope(self, low: Floats, high: Floats) -> Floats:
        """0 for a unit with few codes left, and otherwise 1."""
        (least, most), (below, above) = self.interval(low, high), self.errors(low, high)
        return np.where(most - least <= above - below + _PASSED_ON * (high - low), 0.0, 1.0)

    @property
    def phase_count(self) -> int:
        return 1

    def phase_range(self, low: Floats, high: Floats) -> tuple[Indices, Indices]:
        return np.zeros(low.shape, np.intp), np.zeros(low.shape, np.intp)

    def edge(self, number: Indices, low: Floats, high: Floats) -> Floats:
        return np.where(number == 0, low, high)

    def phase_within(self, x: Floats, low: Floats, high: Floats) -> Indices:
        return np.zeros(x.shape, np.intp)

    def gaps(self, low: Floats, high: Floats, below: Line, above: Line) -> tuple[Floats, Floats]:
        """-1 marks a unit that cannot be split."""
        return np.full(low.shape, -1.0), np.full(low.shape, -1.0)


@dataclass(frozen=True, eq=False)
class DynamicQuantizer(Coupled):
    """The nearest multiple of `(max(x, 0) - min(x, 0)) / 255` to each element of x, which `copy` picks from one source.

    Its planes have slope 1, or 0 for an element with few codes left. In a small region the step is nearly known, and so
    is the code of an element that varies by less than a step. The planes then close in on that code.
    """

    copy: Affine  # its error is what a runtime adds to the result

    is_continuous = False

    @property
    def as_dynamic_quantizer(self) -> DynamicQuantizer:
        return self

    def output_shape(self, *sources: Shape) -> Shape:
        return (self.copy.size,)

    def evaluate(self, source: Array) -> Array:
        xp, x = namespace(source), self.copy.linear(source)
        step = (xp.max(x, axis=0).clip(0) - xp.min(x, axis=0).clip(None, 0)) / STEPS + LEAST_KNOWN_STEP
        return xp.round(x / step) * step

    def gradient(self, sources: Sequence[Array], on_output: Array, warmth: float) -> list[Array]:
        return self.copy.transpose(on_output)

    @cached_property
    def picks(self) -> Indices:
        """The element of the source that each result comes from."""
        return self.copy.terms[0].map.entries()[1]

    def picked(self, source: Interval) -> Interval:
        return source[0][self.picks], source[1][self.picks]

    def worth_tightening(self, sources: Sequence[Interval]) -> list[Indices]:
        """The elements that may be the largest or the least, and so set the step."""
        low, high = self.picked(sources[0])
        return [np.unique(self.picks[(high > low.max(initial=0)) | (low < high.min(initial=0))])]

    def on_grid(self, source: Interval) -> GridRounding:
        """What it does to each element that it picks, while the source is within these ends."""
        low, high = self.picked(source)
        depth, height = -high.min(axis=0, initial=0), low.max(axis=0, initial=0)
        longest = (high.max(axis=0, initial=0) - low.min(axis=0, initial=0)) / STEPS * (1 + STEP_ERROR)
        return GridRounding((depth + height) / STEPS * (1 - STEP_ERROR), longest, depth, height)

    def runtime_noise(self, source: Interval) -> Floats:
        """[element]: how far a runtime's result can be from the multiple of the step."""
        sizes = magnitude(source).reshape(len(source[0]), -1).max(axis=1)
        return self.copy.noise([2 * sizes], gamma(0))  # a result is at most twice its argument

    def enclose(self, sources: Sequence[Interval], noise: Floats | None) -> Interval:
        least, most = self.on_grid(sources[0]).interval(*self.picked(sources[0]))
        error = self.runtime_noise(sources[0])
        return (least.T - error).T, (most.T + error).T

    def linearised(self, sources: Sequence[Interval]) -> Affine:
        grid, (low, high) = self.on_grid(sources[0]), self.picked(sources[0])
        slopes = grid.parallel_slope(low, high)
        offsets, radii = centre_and_radius(grid.offset_range(slopes, low, high))
        terms = (self.copy.terms[0].with_weights(Reals.of(slopes)),)
        sizes = magnitude((low, high)) + magnitude(grid.interval(low, high))
        return replace(self.copy, terms=terms, bias=Reals.within(offsets, radii + gamma(0) * sizes + TINY))
