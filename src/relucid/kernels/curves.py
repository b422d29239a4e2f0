"""Smooth activations inside a kernel, which knows them as tables of line segments, or as powers."""

import math
from typing import NamedTuple

from relucid.core.arrays import Floats
from relucid.core.rounding import TINY
from relucid.kernels.cache import routine

SEGMENTS_PER_UNIT = 256
_SLOPE_ROUNDING = 1e-9  # far above the rounding in a segment's slope
_POWER_ROUNDING = 2.0**-40  # relative; far above that of `pow`, even with an exponent that is itself rounded


class Curves(NamedTuple):
    """Curve 2k is an activation f, and curve 2k + 1 is -f(-x), whose lower lines give f's upper ones.

    The segments are equally long and centred on 0; the first and the last go on for ever.
    """

    lines: Floats  # [curve, segment, slope or intercept]
    inflection: Floats  # convex up to here, concave from here
    error: Floats  # how far the function can be from its table; infinite for a power, which has none
    powers: Floats  # [curve, 3]: p, a and b, for a x^p right of 0 and b |x|^p left of it; p is 0 for a table


@routine
def _segment(curves: Curves, x: float) -> int:
    count = curves.lines.shape[1]
    place = x * SEGMENTS_PER_UNIT + count // 2
    return int(min(place, count - 1)) if place > 0 else 0


@routine
def _on_segment(curves: Curves, curve: int, segment: int, x: float) -> float:
    return curves.lines[curve, segment, 0] * x + curves.lines[curve, segment, 1]


@routine
def _power_at(curves: Curves, curve: int, x: float) -> float:
    exponent, right, left = curves.powers[curve, 0], curves.powers[curve, 1], curves.powers[curve, 2]
    factor = right if x > 0 or (x == 0 and not math.isnan(right)) else left
    return factor * (x * x if exponent == 2 else abs(x) ** exponent)


@routine
def _power_slope(curves: Curves, curve: int, x: float) -> float:
    exponent, factor = curves.powers[curve, 0], curves.powers[curve, 1] if x > 0 else -curves.powers[curve, 2]
    return factor * exponent * (abs(x) if exponent == 2 else abs(x) ** (exponent - 1))


@routine
def _line_below_power(curves: Curves, curve: int, low: float, high: float, gamma: float) -> tuple[float, float]:
    """Only an odd power changes its bend within an interval: it is concave, and then convex."""
    exponent, at_low, at_high = curves.powers[curve, 0], _power_at(curves, curve, low), _power_at(curves, curve, high)
    slope = (at_high - at_low) / (high - low) if high > low else 0.0
    offset, touch = min(at_low - slope * low, at_high - slope * high), low / 2 + high / 2
    is_convex = high > low and curves.powers[curve, 1 if high > 0 else 2] * exponent * (exponent - 1) > 0
    if is_convex and low < 0 < high and curves.powers[curve, 2] < 0:
        is_convex = slope < _power_slope(curves, curve, high)
        touch = min(max(touch, -low * (exponent - 1) / (exponent + 1)), high)
    if is_convex:
        slope = _power_slope(curves, curve, touch)
        offset = min(_power_at(curves, curve, touch) - slope * touch, at_low - slope * low)
    reach = abs(low) + abs(high)
    size = abs(at_low) + abs(at_high) + abs(slope) * reach + abs(offset)
    if not size < math.inf or (exponent < 0 and low <= 0 <= high):
        return 0.0, -math.inf
    return slope, offset - (gamma + _POWER_ROUNDING) * size - TINY * (1 + reach)


@routine
def curve_at(curves: Curves, curve: int, x: float) -> float:
    if curves.powers[curve, 0]:
        return _power_at(curves, curve, x)
    return _on_segment(curves, curve, _segment(curves, x), x)


@routine
def slopes_between(curves: Curves, curve: int, low: float, high: float) -> tuple[float, float]:
    """The least and the greatest slope of the table. Its slopes rise up to the inflection, and then fall."""
    first, last, bend = _segment(curves, low), _segment(curves, high), _segment(curves, curves.inflection[curve])
    slopes = curves.lines[curve, :, 0]
    steepest = max(slopes[min(max(bend - 1, first), last)], slopes[min(max(bend, first), last)])
    return min(slopes[first], slopes[last]) - _SLOPE_ROUNDING, steepest + _SLOPE_ROUNDING


@routine
def line_below(curves: Curves, curve: int, low: float, high: float, gamma: float) -> tuple[float, float]:
    """The slope and the offset of a line below the curve: a tangent to its convex part, or else the chord."""
    if curves.powers[curve, 0]:
        return _line_below_power(curves, curve, low, high, gamma)
    bend, at_low, at_high = curves.inflection[curve], curve_at(curves, curve, low), curve_at(curves, curve, high)
    slope = min(max((at_high - at_low) / (high - low), 0.0), 1.0) if high > low else 0.0
    offset = min(at_low - slope * low, at_high - slope * high)
    if low < bend:
        first = _segment(curves, low)
        last = max(first, _segment(curves, min(low / 2 + high / 2, bend - 0.5 / SEGMENTS_PER_UNIT)))
        # A tangent to the convex part stays below the concave part too, if it does so at the far end.
        if high <= bend or _on_segment(curves, curve, first, high) <= at_high:
            while high > bend and _on_segment(curves, curve, last, high) > at_high:
                middle = (first + last) // 2
                if middle > first and _on_segment(curves, curve, middle, high) <= at_high:
                    first = middle
                else:
                    last = middle
            slope, offset = curves.lines[curve, last, 0], curves.lines[curve, last, 1]
    return slope, offset - curves.error[curve] - gamma * (abs(low) + abs(high) + abs(offset))
