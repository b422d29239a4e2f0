"""DynamicQuantizeLinear with its scale multiplied back in: rounding to a grid that spans the tensor in 255 steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from relucid.core.arrays import Array, Floats, Indices, Shape
from relucid.core.rounding import TINY, Reals, gamma, lower_or_unknown
from relucid.core.tensors import namespace
from relucid.ops.affine import Affine
from relucid.ops.coupled import Coupled, centre_and_radius
from relucid.ops.operator import Interval, magnitude

STEPS = 255
REACH = 0.5 + 2.0**-10  # in steps, from a value to its code; float32's division and the clip at the top add to the half
STEP_ERROR = 2.0**-20  # relative: float32 rounds the span, and then its quotient
LEAST_KNOWN_STEP = 2.0**-90  # a smaller one may have underflowed
_PASSED_ON = 0.3  # about the share of an argument's width that a slope of 1 adds to later bounds; the rest cancels


@dataclass(frozen=True, eq=False)
class DynamicQuantizer(Coupled):
    """The nearest multiple of `(max(x, 0) - min(x, 0)) / 255` to each element of x, which `copy` picks from one source.

    Its planes have slope 1, or 0 for an element with few codes left. In a small region the step is nearly known, and so
    is the code of an element that varies by less than a step. The planes then close in on that code.
    """

    copy: Affine  # its error is what a runtime adds to the result

    is_continuous = False

    def output_shape(self, *sources: Shape) -> Shape:
        return (self.copy.size,)

    def evaluate(self, source: Array) -> Array:
        xp, x = namespace(source), self.copy.linear(source)
        step = (xp.max(x, axis=0).clip(0) - xp.min(x, axis=0).clip(None, 0)) / STEPS + LEAST_KNOWN_STEP
        return xp.round(x / step) * step

    def gradient(self, sources: Sequence[Array], on_output: Array, warmth: float) -> list[Array]:
        return self.copy.transpose(on_output)

    def _picked(self, sources: Sequence[Interval]) -> Interval:
        low, high = sources[0]
        return low[self._picks], high[self._picks]

    @cached_property
    def _picks(self) -> Indices:
        return self.copy.terms[0].map.entries()[1]

    def worth_tightening(self, sources: Sequence[Interval]) -> list[Indices]:
        """The elements that may be the largest or the least, and so set the step."""
        low, high = self._picked(sources)
        return [np.unique(self._picks[(high > low.max(initial=0)) | (low < high.min(initial=0))])]

    def _results_and_errors(self, low: Floats, high: Floats) -> tuple[Interval, Interval]:
        """The ranges of each result, and of the result minus its argument."""
        shortest = (low.max(axis=0, initial=0) - high.min(axis=0, initial=0)) / STEPS * (1 - STEP_ERROR)
        longest = (high.max(axis=0, initial=0) - low.min(axis=0, initial=0)) / STEPS * (1 + STEP_ERROR)
        is_known, error = shortest > LEAST_KNOWN_STEP, REACH * longest

        def greatest_result(x: Floats) -> Floats:
            codes = np.floor(np.maximum(x / shortest, x / longest) + REACH)
            on_grid = np.where(is_known, np.maximum(codes * shortest, codes * longest), np.inf)
            nearby = np.where(x <= 0, np.fmin(x + error, 0), x + error)
            return -lower_or_unknown(-np.fmin(on_grid, nearby))

        with np.errstate(all="ignore"):
            least, most = -greatest_result(-low), greatest_result(high)
            return (least, most), (np.maximum(least - high, -error), np.minimum(most - low, error))

    def enclose(self, sources: Sequence[Interval], noise: Floats | None) -> Interval:
        (least, most), _ = self._results_and_errors(*self._picked(sources))
        sizes = magnitude(sources[0]).reshape(len(sources[0][0]), -1).max(axis=1)
        error = self.copy.noise([2 * sizes], gamma(0))  # a result is at most twice its argument
        return (least.T - error).T, (most.T + error).T

    def linearised(self, sources: Sequence[Interval]) -> Affine:
        low, high = self._picked(sources)
        results, errors = self._results_and_errors(low, high)
        is_flat = results[1] - results[0] <= errors[1] - errors[0] + _PASSED_ON * (high - low)
        offsets, radii = centre_and_radius(
            (np.where(is_flat, results[0], errors[0]), np.where(is_flat, results[1], errors[1]))
        )
        terms = (self.copy.terms[0].with_weights(Reals.of(np.where(is_flat, 0.0, 1.0))),)
        return replace(
            self.copy,
            terms=terms,
            bias=Reals.within(offsets, radii + gamma(0) * (magnitude((low, high)) + magnitude(results)) + TINY),
        )
