"""A function of a quantizer's codes that is given as a table, such as an activation between two quantizers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from relucid.core.arrays import Array, Floats, Indices
from relucid.core.rounding import EPSILON, TINY, lower_or_unknown
from relucid.core.tensors import DeviceConstant, namespace
from relucid.ops.activation import Activation, Line
from relucid.ops.operator import Interval

_SMOOTHING = 4  # codes to either side, over which the slope for a gradient is taken


@dataclass(frozen=True, eq=False)
class Lookup(Activation):
    """Code `least + k` gives a value from `lows[k]` to `highs[k]`, which differ where rounding may go either way.

    Its argument is always one of those codes, and they are its phases. So its relaxations need to enclose only a few
    points, and a unit that has two codes left is a line.
    """

    least: int
    lows: Floats
    highs: Floats

    is_piecewise_linear = False
    is_continuous = False

    @property
    def as_lookup(self) -> Lookup:
        return self

    @property
    def phase_count(self) -> int:
        return len(self.lows)

    @cached_property
    def _middles(self) -> Floats:
        return self.lows / 2 + self.highs / 2

    @cached_property
    def _tables(self) -> DeviceConstant:
        """[value or slope, code]."""
        codes = np.arange(self.phase_count)
        slopes = self._secant(np.maximum(codes - _SMOOTHING, 0), np.minimum(codes + _SMOOTHING, codes[-1]))
        return DeviceConstant(np.array([self._middles, slopes]))

    def _read(self, row: int, x: Array) -> Array:
        xp = namespace(x)
        places = xp.round(xp.nan_to_num(x - self.least)).clip(0, self.phase_count - 1)
        return self._tables.like(x)[row][xp.astype(places, xp.int64)]

    def evaluate(self, x: Array) -> Array:
        return self._read(0, x)

    def derivative(self, x: Array) -> Array:
        return self._read(1, x)

    @cached_property
    def slope_range(self) -> tuple[float, float]:
        rises = np.diff(self._middles)
        return float(rises.min(initial=0)), float(rises.max(initial=0))

    def worth_tightening(self, sources: Sequence[Interval]) -> list[Indices]:
        """None: the quantizer before it has had its own arguments tightened."""
        return [np.zeros(0, np.intp)]

    def phase_range(self, low: Floats, high: Floats) -> tuple[Indices, Indices]:
        top = self.phase_count - 1
        first = np.fmin(np.fmax(np.ceil(low) - self.least, 0), top)
        last = np.fmax(np.fmin(np.floor(high) - self.least, top), first)
        return first.astype(np.intp), last.astype(np.intp)

    def edge(self, number: Indices, low: Floats, high: Floats) -> Floats:
        return number.astype(float) + (self.least - 0.5)

    def phase_within(self, x: Floats, low: Floats, high: Floats) -> Indices:
        return self.phase_range(np.rint(x), np.rint(x))[0]

    def offset_range(self, slope: Any, low: Array, high: Array) -> tuple[Array, Array]:
        first, last = self.phase_range(low, high)
        least, most = np.inf, -np.inf
        for step in range(int((last - first).max(initial=0)) + 1):
            places = np.minimum(first + step, last)
            product = slope * (places + self.least)
            least, most = np.minimum(least, self.lows[places] - product), np.maximum(most, self.highs[places] - product)
        sizes = np.abs(slope) * (abs(self.least) + self.phase_count) + np.abs([self.lows, self.highs]).max()
        error = np.where(slope == 0, 0, 3 * EPSILON * sizes + TINY)
        return lower_or_unknown(least - error), -lower_or_unknown(-most - error)

    def _secant(self, first: Indices, last: Indices) -> Floats:
        return (self._middles[last] - self._middles[first]) / np.maximum(last - first, 1)

    def parallel_slope(self, low: Floats, high: Floats) -> Floats:
        return self._secant(*self.phase_range(low, high))

    def row_slopes(self, low: Floats, high: Floats) -> list[Floats]:
        """The secants of the whole interval and of its two halves."""
        first, last = self.phase_range(low, high)
        halves = self._secant(first, (first + last + 1) // 2), self._secant((first + last) // 2, last)
        return [halves[0], self._secant(first, last), halves[1]]

    def fan_slopes(self, side: int, low: Floats, high: Floats) -> Floats:
        return np.array(self.row_slopes(low, high))

    def relax(self, low: Floats, high: Floats) -> tuple[Line, Line]:
        """The secant's two parallels, since trying each slope on every code would take longer than it gains."""
        return self.enclosing(self.parallel_slope(low, high), low, high)
