"""Curves: activations that are described by a function, its derivative, and where it is convex or concave.

Intervals, relaxations and limits on slopes all follow from that description here, and the bisection kernel's tables do
in `search/bisect/curve_tables.py`. `curve_pieces.py` cuts intervals at the pieces, and the curves themselves are in
`smooth.py` and `power.py`.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any, ClassVar

import numpy as np

from relucid.core.arrays import Array, Floats, Mask
from relucid.core.errors import Undecided
from relucid.core.rounding import EPSILON, TINY, Rounding, lower_or_unknown
from relucid.core.tensors import elementwise
from relucid.ops.activation import Emit, Fan, Line
from relucid.ops.cells import Smooth
from relucid.ops.curve_pieces import (
    Overlap,
    Piece,
    clipped,
    overlaps_of,
    slope_table,
    touching_point,
    turning_points_of,
)

RUNTIME_ERROR = 2.0**-19  # absolute, and relative too; onnxruntime's approximations stay within a fifth of it
LIBRARY_ERROR = 16 * EPSILON  # of a short formula of NumPy's functions
NOT_EXACT = "splitting left a part of the region open, and exact arithmetic cannot pass through a smooth activation"

_FAN_SHARES = np.linspace(0, 1, 5)  # where the lines of a fan touch the curve, between the first and the last
_TANGENT_ROUNDS = 3


class Curve(Smooth):
    """A continuous function of one number. A subclass gives `function`, `derivative` and `pieces`.

    Attributes:
        pieces: In rising order, each starting where the last ended. Together they are the domain. An end is the float
            nearest to the true one, and must be exact where the curve has a kink. A periodic one has no kink.
        is_periodic: The pieces are one period, and repeat for ever.
        poles: The ends of pieces at which the function has no value. An interval that holds one, or that leaves the
            domain, gets no bounds.
        limits: No true value lies outside these. They get no error term, so round an irrational one outwards.
        library_error, error_floor: In float64, `function` and `derivative` are each within
            `library_error * (abs(result) + error_floor)` of the truth.
        slope_cap: No line is steeper than this. It is for a curve that becomes vertical.
        row_tangents: How many tangents a linear program gets for each unit.
    """

    pieces: tuple[Piece, ...]
    is_periodic: ClassVar[bool] = False
    poles: tuple[float, ...] = ()
    limits: tuple[float, float] = (-math.inf, math.inf)
    library_error: float = LIBRARY_ERROR
    error_floor: ClassVar[float] = 1.0
    slope_cap: float = math.inf
    row_tangents: ClassVar[int] = 4

    @abstractmethod
    def function(self, x: Array) -> Array:
        """For float32 or float64. At an infinite argument it gives the limit, or NaN, and so does `derivative`.

        Both run on a GPU too, if they call only ufuncs, `np.where` and `np.clip`.
        """

    def where_slope_is(self, slope: Floats, piece: Piece) -> Floats:
        """About where the derivative on a piece comes closest to each slope. An error costs only tightness.

        This looks it up in a table. A subclass may give a formula, which is quicker.
        """
        x, slopes = slope_table(self, piece)
        return np.interp(piece.bend * slope, slopes, x)

    def runtime_error(self, rounding: Callable[[int], Rounding]) -> Rounding:
        """By default, at least RUNTIME_ERROR. The tests check it against onnxruntime for each curve."""
        error = max(RUNTIME_ERROR, 4 * rounding(1).relative)
        return rounding(1)._replace(relative=error, absolute=error, underflow=0.0)

    def write_onnx(self, emit: Emit, x: str) -> str:
        """By default, the ONNX operator has the name of the class."""
        return emit(type(self).__name__, x)

    @property
    def monomial(self) -> float | None:
        """The p for which the curve is x^p, if there is one. The bisection kernel computes those without a table."""
        return None

    # Everything below follows from the description above.

    @property
    def as_curve(self) -> Curve:
        return self

    @np.errstate(all="ignore")
    @elementwise
    def evaluate(self, x: Array) -> Array:
        if x.dtype == object:
            raise Undecided(NOT_EXACT)
        return self.function(x)

    @np.errstate(all="ignore")
    def gradient(self, sources: Sequence[Array], on_output: Array, warmth: float) -> list[Array]:
        return [on_output * self._capped_slope(sources[0])]

    @elementwise
    def _capped_slope(self, x: Array) -> Array:
        slope = self.derivative(x)
        return np.clip(slope, -self.slope_cap, self.slope_cap) if self.slope_cap < math.inf else slope

    @property
    def period(self) -> float:
        return self.pieces[-1].end - self.pieces[0].start

    @cached_property
    def is_defined_everywhere(self) -> bool:
        has_no_end = (self.pieces[0].start, self.pieces[-1].end) == (-math.inf, math.inf)
        return not self.poles and (self.is_periodic or has_no_end)

    def _next_from(self, point: float, low: Floats) -> Floats | float:
        """The first repeat of a point that is not below `low`. Without a period, that is the point itself."""
        return point + self.period * np.ceil((low - point) / self.period) if self.is_periodic else point

    def is_defined(self, low: Floats, high: Floats) -> Mask:
        is_defined = np.ones(low.shape, bool)
        if self.is_periodic:  # the places of its poles are rounded
            doubt = self.library_error * (np.abs(low) + np.abs(high) + self.period)
            low, high = low - doubt, high + doubt
        else:
            is_defined &= (low >= self.pieces[0].start) & (high <= self.pieces[-1].end)
        for pole in self.poles:
            place = self._next_from(pole, low)
            is_defined &= (place < low) | (place > high)
        return is_defined

    @cached_property
    @np.errstate(all="ignore")
    def slope_range(self) -> tuple[float, float]:
        """On each piece the derivative is monotone, so its extremes are at the ends of pieces."""
        slopes = self.derivative(np.array([(piece.start, *piece.inside, piece.end) for piece in self.pieces]))
        if not self.is_defined_everywhere or np.isnan(slopes).any():
            return -math.inf, math.inf
        widened = np.multiply.outer([1 - 4 * self.library_error, 1 + 4 * self.library_error], slopes)
        return float(widened.min()), float(widened.max())

    @cached_property
    def has_bounded_slope(self) -> bool:
        return all(map(math.isfinite, self.slope_range))

    @np.errstate(all="ignore")
    def lipschitz(self, low: Floats, high: Floats) -> Floats | float:
        if self.has_bounded_slope:
            return super().lipschitz(low, high)
        sizes = np.abs(self._extreme_slopes(low, high))
        largest = (sizes.max(axis=0) + self.error_floor * EPSILON) * (1 + 4 * self.library_error)
        return largest if self.is_defined_everywhere else np.where(self.is_defined(low, high), largest, np.inf)

    def _extreme_slopes(self, low: Floats, high: Floats) -> Floats:
        """Along a new first axis, the derivative at each interval's ends and at the ends of the pieces within it."""
        joints = [x for piece in self.pieces for x in piece.inside if abs(x) < np.finfo(float).max]
        x = np.array([low, high, *(clipped(self._next_from(joint, low), low, high) for joint in joints)])
        return self.derivative(x)

    @np.errstate(all="ignore")
    def slope_interval(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        slopes = self._extreme_slopes(low, high)
        floor = self.error_floor * (1 + np.abs(low) + np.abs(high) if self.is_periodic else 1)
        error = 2 * self.library_error * (np.abs(slopes) + floor) + TINY
        least = np.fmax((slopes - error).min(axis=0), self.slope_range[0])
        most = np.fmin((slopes + error).max(axis=0), self.slope_range[1])
        if (exponent := self.monomial) is not None and exponent > 0:  # its slope keeps its sign where it underflows
            least = np.where(low >= 0, np.maximum(least, 0), least)
            most = np.where((high <= 0) & (exponent % 2 == 0), np.minimum(most, 0), most)
        is_defined = self.is_defined(low, high)
        return np.where(is_defined, least, -np.inf), np.where(is_defined, most, np.inf)

    def steepest(self, low: Floats, high: Floats) -> Floats | float:
        return np.minimum(self.lipschitz(low, high), self.slope_cap)

    def turning_points(self, low: Floats) -> list[Floats | float]:
        return [self._next_from(point, low) for point in turning_points_of(self)]

    def _or_unknown(self, bound: Floats, low: Floats, high: Floats) -> Floats:
        """A lower bound, or minus infinity where it overflowed or the curve is undefined."""
        if not self.is_defined_everywhere:
            bound = np.where(self.is_defined(low, high), bound, -np.inf)
        return lower_or_unknown(bound)

    @np.errstate(all="ignore")
    def interval(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        values = self.function(np.array([low, high, *(clipped(x, low, high) for x in self.turning_points(low))]))
        floor: Floats | float = self.error_floor
        if self.is_periodic:  # far from zero, the places of its turns are rounded
            floor = floor * (1 + np.abs(low) + np.abs(high))
        least, most = values.min(axis=0), values.max(axis=0)
        least = np.fmax(least - self.library_error * (np.abs(least) + floor) - TINY, self.limits[0])
        most = np.fmin(most + self.library_error * (np.abs(most) + floor) + TINY, self.limits[1])
        return self._or_unknown(least, low, high), -self._or_unknown(-most, low, high)

    def _extreme_offsets(self, slope: Any, low: Floats, high: Floats, signs: tuple[int, ...]) -> list[Floats]:
        """For each sign, a bound on `f(x) - slope * x` from below (1) or from above (-1).

        From below: on a concave piece the least value is at an end, and on a convex piece every tangent is below the
        curve. The tangent is taken near the turning point, where it is about level.
        """
        overlaps, reach = overlaps_of(self, low, high), np.abs(low) + np.abs(high)
        corners = {id(x): x for overlap in overlaps for x in (overlap.start, overlap.end)}  # neighbours share theirs
        at_corners = [self.function(x) - slope * x for x in corners.values()]
        shared_error = 4 * self.library_error * reach * np.abs(slope)
        shared_error = shared_error + (2 * self.library_error * self.error_floor + TINY) * (1 + reach)
        bounds = []
        for sign in signs:
            least = reduce(np.minimum, at_corners) if sign == 1 else -reduce(np.maximum, at_corners)
            for overlap in overlaps:
                if overlap.piece.bend == sign:
                    x = touching_point(self, slope, overlap)
                    value, tilt = sign * (self.function(x) - slope * x), sign * (self.derivative(x) - slope)
                    drop = np.minimum(tilt * (overlap.start - x), tilt * (overlap.end - x))
                    lowest = value + drop - 3 * self.library_error * np.abs(value)
                    least = np.minimum(least, np.where(overlap.start < overlap.end, lowest, np.inf))
            bounds.append(
                sign * self._or_unknown(least - 2 * self.library_error * np.abs(least) - shared_error, low, high)
            )
        return bounds

    @np.errstate(all="ignore")
    def offset_range(self, slope: Any, low: Array, high: Array) -> tuple[Array, Array]:
        least, most = self._extreme_offsets(slope, low, high, (1, -1))
        return least, most

    @np.errstate(all="ignore")
    def fan(self, side: int, low: Floats, high: Floats) -> Fan:
        slopes = self.fan_slopes(side, low, high)
        (offsets,) = self._extreme_offsets(slopes, low, high, (1 - 2 * side,))
        return Fan.of(Line(slopes, offsets), side, low, high)

    def _usable(self, slope: Floats, low: Floats, high: Floats) -> Floats:
        """Slopes that are finite, and within `steepest`."""
        if self.has_bounded_slope:
            return clipped(slope, *self.slope_range)
        limit = self.steepest(low, high)
        slope = clipped(slope, -limit, limit)
        return np.where(np.isfinite(slope) & self.is_defined(low, high), slope, 0)

    def _secant(self, start: Floats, end: Floats) -> Floats:
        slope = (self.function(end) - self.function(start)) / (end - start)
        return slope if (start != end).all() else np.where(start != end, slope, self.derivative(start))

    @np.errstate(all="ignore")
    def chord(self, low: Floats, high: Floats) -> Floats:
        return self._usable(self._secant(low, high), low, high)

    @np.errstate(all="ignore")
    def parallel_slope(self, low: Floats, high: Floats) -> Floats:
        """A curve that rises between two limits gets DeepZ's slope, which keeps the zonotope within its range."""
        if self.slope_range[0] >= 0 and all(map(math.isfinite, self.limits)):
            return np.minimum(self.derivative(low), self.derivative(high))
        return self.chord(low, high)

    @np.errstate(all="ignore")
    def row_slopes(self, low: Floats, high: Floats) -> list[Floats]:
        tangents = self.derivative(low + np.multiply.outer(np.linspace(0, 1, self.row_tangents), high - low))
        return [*(line.slope for line in self.relax(low, high)), *self._usable(tangents, low, high)]

    def _hull_edge(
        self, anchor: Floats, other: Floats, chord: Floats, overlaps: list[Overlap], direction: int
    ) -> tuple[Floats, Floats]:
        """The edge of the convex hull that leaves the end `anchor` of each interval: its slope, and where it ends.

        Of all secants from the anchor, it has the greatest slope if `direction` is 1, and the least if it is -1. Each
        round moves to where the last slope touches the curve (Dinkelbach's method).
        """
        tangent = self.derivative(anchor)
        follows_curve = direction * (tangent - chord) >= 0
        slope, end = np.where(follows_curve, tangent, chord), np.where(follows_curve, anchor, other)
        apart = [
            each for each in overlaps if ((each.start > anchor) | (each.end < anchor))[each.start < each.end].any()
        ]
        if not apart:
            return slope, end
        at_anchor, shortest = self.function(anchor), 1e-6 * np.abs(other - anchor)
        for overlap in apart * _TANGENT_ROUNDS:
            x = touching_point(self, slope, overlap)
            secant = (self.function(x) - at_anchor) / (x - anchor)
            is_better = (direction * (secant - slope) >= 0) & (np.abs(x - anchor) > shortest)
            slope, end = np.where(is_better, secant, slope), np.where(is_better, x, end)
        return slope, end

    @np.errstate(all="ignore")
    def fan_slopes(self, side: int, low: Floats, high: Floats) -> Floats:
        """Slopes of the convex hull on this side: its first edge, tangents where it follows the curve, its last."""
        sign, chord = 1 - 2 * side, self._secant(low, high)
        overlaps = [overlap for overlap in overlaps_of(self, low, high) if overlap.piece.bend == sign]
        if not overlaps:
            return self._usable(chord, low, high)[None]
        first, start = self._hull_edge(low, high, chord, overlaps, -sign)
        last, end = self._hull_edge(high, low, chord, overlaps, sign)
        inner = self.derivative(start + np.multiply.outer(_FAN_SHARES[1:-1], end - start))
        if len(overlaps) > 1:  # the hull may bridge from one piece to another
            is_one_piece = np.any([(each.start <= start) & (end <= each.end) for each in overlaps], axis=0)
            bridge = self._secant(start, end)
            inner = np.where(is_one_piece, inner, [(first + bridge) / 2, bridge, (bridge + last) / 2])
        inner = clipped(inner, np.minimum(first, last), np.maximum(first, last))
        return self._usable(np.concatenate([first[None], inner, last[None]]), low, high)
