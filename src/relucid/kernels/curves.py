"""Lines below a curve, inside a kernel. It knows a curve by its convex and concave pieces, and by its tangents.

A tangent comes from a table, or for a power from its formula. Curve 2k is the function f in row k of `Curves`, and
curve 2k + 1 is -f, whose lower lines give f's upper ones.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.core.rounding import TINY
from relucid.kernels.cache import Function, routine

# The columns of `Curves.facts`. PERIOD and EXPONENT are 0 for a curve that has none. A line's rounding error at x is
# at most ROUNDING * (abs(slope) + FLOOR) * abs(x). HAS_GAPS is 1 if the curve is undefined anywhere.
PERIOD, EXPONENT, ROUNDING, FLOOR, LEAST, GREATEST, HAS_GAPS = range(7)
START, END, BEND, POLE = range(
    4
)  # of `Curves.pieces`. BEND is 1 if convex and -1 if concave; POLE is 1 if START is one
FIRST, SHIFT = range(2)  # of `Curves.zones`
SLOPE, BELOW, ABOVE, FLATTEST, STEEPEST = range(5)  # of `Curves.segments`

# A zone is the floats of one sign and one binary exponent. The first zone reaches to zero and the last to infinity.
LEAST_EXPONENT, GREATEST_EXPONENT = -64, 64
ZONES_A_SIGN = GREATEST_EXPONENT - LEAST_EXPONENT + 1
MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023

SAMPLES_A_UNIT, SAMPLES_A_SIGN = 256, 8192

_MOST_LAPS = 3  # over more periods than these, a curve's limits are about as good as any line
_CLEARING_ROUNDS, _TURNING_ROUNDS = 7, 24  # of bisection, for the place of a tangent


def inlined(function: Function) -> Function:
    """A call would copy the description of every table, which costs more than the work of these routines."""
    compiled: Any = routine(function)
    compiled.targetoptions["forceinline"] = True
    return compiled


class Curves(NamedTuple):
    """A zone is cut into equal segments, which the leading bits of a mantissa count.

    On a segment, f is between the lines `SLOPE * x + BELOW` and `SLOPE * x + ABOVE`, and its derivative is between
    FLATTEST and STEEPEST. The line on the outer side of the bend is a tangent, and so holds on the whole piece.
    """

    facts: Floats  # [function, column]
    first_piece: Indices  # [function + 1]
    pieces: Floats  # [piece, column]; each function's are followed by a row with the last END as its START
    zones: Indices  # [piece, zone, column]: its first segment, and the bits of a mantissa that do not count
    segments: Floats  # [segment, column]
    samples: Floats  # [function, sample]: values at equal steps around zero, or NaN where those would mislead

    @staticmethod
    def none() -> "Curves":
        zones = np.zeros((0, 2 * ZONES_A_SIGN, 2), np.intp)
        return Curves(
            np.zeros((0, 7)),
            np.zeros(1, np.intp),
            np.zeros((0, 4)),
            zones,
            np.zeros((0, 5)),
            np.zeros((0, 2 * SAMPLES_A_SIGN + 1)),
        )


class _Stretch(NamedTuple):
    """One curve on one interval."""

    function: int
    sign: float
    low: float
    high: float
    first_shift: float  # the whole periods before `low`
    parts: int  # the number of pieces, counting each period that the interval meets


@inlined
def _piece_at(curves: Curves, function: int, x: float) -> int:
    piece = int(curves.first_piece[function])
    for later in range(piece + 1, curves.first_piece[function + 1] - 1):
        piece += x > curves.pieces[later, START]  # with no branch, which would be mispredicted
    return piece


@inlined
def _segment(curves: Curves, piece: int, x: float) -> np.uintp:
    """The segment of a piece that is nearest to x."""
    x = min(max(x, curves.pieces[piece, START]), curves.pieces[piece, END])
    bits = int(np.float64(abs(x)).view(np.int64))
    zone = min(max((bits >> MANTISSA_BITS) - _EXPONENT_BIAS - LEAST_EXPONENT, 0), ZONES_A_SIGN - 1)
    if x < 0:
        zone += ZONES_A_SIGN
    mantissa = bits & ((1 << MANTISSA_BITS) - 1)
    row = curves.zones[np.uintp(piece), np.uintp(zone)]  # unsigned, to spare the tests for negative indices
    return np.uintp(row[FIRST] + (mantissa >> row[SHIFT]))


@inlined
def _power(x: float, exponent: float) -> float:
    if exponent == 1:
        return x
    return x * x if exponent == 2 else float(x**exponent)


@inlined
def _query(curves: Curves, curve: int, low: float, high: float) -> _Stretch:
    """An interval that meets too many periods gets no parts."""
    function, sign = curve // 2, 1.0 - 2 * (curve % 2)
    first, period = curves.first_piece[function], curves.facts[function, PERIOD]
    count = curves.first_piece[function + 1] - first - 1
    if period == 0:
        return _Stretch(function, sign, low, high, 0.0, count)
    origin, doubt = curves.pieces[first, START], curves.facts[function, ROUNDING] * (abs(low) + abs(high) + period)
    first_lap = np.floor((low - doubt - origin) / period)
    laps = np.floor((high + doubt - origin) / period) - first_lap + 1
    return _Stretch(function, sign, low, high, first_lap * period, count * int(laps) if laps <= _MOST_LAPS else 0)


@inlined
def _part(curves: Curves, stretch: _Stretch, number: int) -> tuple[int, float, float, float]:
    """A piece, its shift by whole periods, and where the interval starts and ends in it, if start <= end."""
    piece, shift = curves.first_piece[stretch.function] + number, stretch.first_shift
    while piece >= curves.first_piece[stretch.function + 1] - 1:
        piece -= curves.first_piece[stretch.function + 1] - 1 - curves.first_piece[stretch.function]
        shift += curves.facts[stretch.function, PERIOD]
    start, end = curves.pieces[piece, START] + shift, curves.pieces[piece, END] + shift
    return piece, shift, max(stretch.low, start), min(stretch.high, end)


@inlined
def _is_defined(curves: Curves, stretch: _Stretch) -> bool:
    if not curves.facts[stretch.function, HAS_GAPS]:
        return True
    first, last = curves.first_piece[stretch.function], curves.first_piece[stretch.function + 1] - 1
    low, high, period = stretch.low, stretch.high, curves.facts[stretch.function, PERIOD]
    if period > 0:  # the places of its poles are rounded
        doubt = curves.facts[stretch.function, ROUNDING] * (abs(low) + abs(high) + period)
        low, high = low - doubt, high + doubt
    elif not curves.pieces[first, START] <= low <= high <= curves.pieces[last, START]:
        return False
    for piece in range(first, last + 1):
        if curves.pieces[piece, POLE]:
            pole = curves.pieces[piece, START]
            if period > 0:
                pole += period * np.ceil((low - pole) / period)
            if not (pole < low or pole > high):
                return False
    return True


@inlined
def _tangent(curves: Curves, stretch: _Stretch, piece: int, shift: float, x: float) -> tuple[float, float]:
    """The slope and offset of a line that is just below the curve at x, and on the whole piece if that is convex."""
    exponent, rounding = curves.facts[stretch.function, EXPONENT], curves.facts[stretch.function, ROUNDING]
    if exponent:
        value, slope = stretch.sign * _power(x, exponent), stretch.sign * exponent * _power(x, exponent - 1)
        only_value_counts = stretch.sign * curves.pieces[piece, BEND] < 0 or stretch.low == stretch.high
        if only_value_counts and x == 0:  # where a root is vertical
            slope = 0.0
        return slope, value - slope * x - rounding * (abs(value) + abs(slope * x))
    segment = _segment(curves, piece, x - shift)
    slope = stretch.sign * curves.segments[segment, SLOPE]
    offset = curves.segments[segment, BELOW] if stretch.sign > 0 else -curves.segments[segment, ABOVE]
    if shift:
        offset -= slope * shift + rounding * (abs(slope) + curves.facts[stretch.function, FLOOR]) * abs(shift)
    return slope, offset


@inlined
def _offset_at(curves: Curves, stretch: _Stretch, line: tuple[float, float], slope: float, x: float) -> float:
    """A lower bound on `line - slope * x` at x."""
    size = abs(line[1]) + (abs(line[0]) + abs(slope) + curves.facts[stretch.function, FLOOR]) * abs(x)
    offset = (line[0] - slope) * x + line[1] - curves.facts[stretch.function, ROUNDING] * size
    return offset if abs(offset) < math.inf else -math.inf


@inlined
def _least_offset(curves: Curves, stretch: _Stretch, number: int, slope: float) -> float:
    """A lower bound on `curve - slope * x` over one part: by its ends if it is concave, and else by a tangent."""
    piece, shift, start, end = _part(curves, stretch, number)
    if start > end:
        return math.inf
    left, right = _tangent(curves, stretch, piece, shift, start), _tangent(curves, stretch, piece, shift, end)
    if stretch.sign * curves.pieces[piece, BEND] > 0:
        if left[0] >= slope:
            right = left
        elif right[0] > slope:  # it turns in between
            before, after = start, end
            for _ in range(_TURNING_ROUNDS):
                middle = before / 2 + after / 2
                right = _tangent(curves, stretch, piece, shift, middle)
                before, after = (middle, after) if right[0] < slope else (before, middle)
        left = right
    return min(_offset_at(curves, stretch, left, slope, start), _offset_at(curves, stretch, right, slope, end))


@inlined
def _rough_tangent(curves: Curves, stretch: _Stretch, piece: int, shift: float, x: float) -> tuple[float, float]:
    slope, offset = _sampled_line(curves, stretch.function, x)
    if math.isnan(slope):
        return _tangent(curves, stretch, piece, shift, x)
    return stretch.sign * slope, stretch.sign * offset


@inlined
def _tangent_clearing(
    curves: Curves, stretch: _Stretch, piece: int, shift: float, touch: float, retreat: float, x: float, value: float
) -> float:
    """The nearest place to `touch`, on the way to `retreat`, whose tangent is below `value` at x. NaN if none is."""
    slope, offset = _rough_tangent(curves, stretch, piece, shift, touch)
    if slope * x + offset <= value:
        return touch
    slope, offset = _rough_tangent(curves, stretch, piece, shift, retreat)
    if not slope * x + offset <= value:
        return math.nan
    for _ in range(_CLEARING_ROUNDS):
        middle = touch / 2 + retreat / 2
        slope, offset = _rough_tangent(curves, stretch, piece, shift, middle)
        touch, retreat = (touch, middle) if slope * x + offset <= value else (middle, retreat)
    return retreat


@inlined
def _sampled_line(curves: Curves, function: int, x: float) -> tuple[float, float]:
    """The line through the two samples of f around x, or NaN. It is the quickest lookup, but proves nothing."""
    place = x * SAMPLES_A_UNIT + SAMPLES_A_SIGN
    if not 0 <= place < 2 * SAMPLES_A_SIGN:
        return math.nan, math.nan
    row, step = np.uintp(function), int(place)
    before, after = curves.samples[row, np.uintp(step)], curves.samples[row, np.uintp(step + 1)]
    return (after - before) * SAMPLES_A_UNIT, before - (after - before) * (step - SAMPLES_A_SIGN)


@inlined
def _value(curves: Curves, function: int, x: float) -> float:
    """About f(x). Nothing is proved with it."""
    if curves.facts[function, EXPONENT]:
        return _power(x, curves.facts[function, EXPONENT])
    slope, offset = _sampled_line(curves, function, x)
    if not math.isnan(slope):
        return slope * x + offset
    period = curves.facts[function, PERIOD]
    if period > 0:
        x -= period * np.floor((x - curves.pieces[curves.first_piece[function], START]) / period)
    segment = _segment(curves, _piece_at(curves, function, x), x)
    return curves.segments[segment, SLOPE] * x + (curves.segments[segment, BELOW] + curves.segments[segment, ABOVE]) / 2


@inlined
def apply_curve(curves: Curves, curve: int, values: Floats, row: int) -> None:
    """Replace each number in a row by about its f."""
    for column in range(values.shape[1]):
        values[row, column] = _value(curves, curve // 2, values[row, column])


@routine
def slopes_between(curves: Curves, curve: int, low: float, high: float) -> tuple[float, float]:
    """The least and the greatest slope of f on an interval, which are at the ends of parts. A power gets no limits."""
    stretch = _query(curves, curve, low, high)
    flattest, steepest = math.inf, -math.inf
    if not curves.facts[stretch.function, EXPONENT] and _is_defined(curves, stretch):
        for number in range(stretch.parts):
            piece, shift, start, end = _part(curves, stretch, number)
            if start <= end:
                for x in (start, end):
                    segment = _segment(curves, piece, x - shift)
                    doubt = curves.facts[stretch.function, ROUNDING] * abs(shift)
                    flattest = min(flattest, curves.segments[segment, FLATTEST] - doubt)
                    steepest = max(steepest, curves.segments[segment, STEEPEST] + doubt)
    return (flattest, steepest) if flattest <= steepest else (-math.inf, math.inf)


@inlined
def _line_in_piece(curves: Curves, stretch: _Stretch, piece: int) -> tuple[float, float]:
    """For an interval that lies in one piece, as most do: the tangent at its middle, or the chord."""
    low, high = stretch.low, stretch.high
    if stretch.sign * curves.pieces[piece, BEND] > 0:
        left = right = _tangent(curves, stretch, piece, 0.0, low / 2 + high / 2)
        slope = left[0]
    else:
        left, right = _tangent(curves, stretch, piece, 0.0, low), _tangent(curves, stretch, piece, 0.0, high)
        slope = (right[0] * high + right[1] - left[0] * low - left[1]) / (high - low)
        if not abs(slope) < math.inf:
            slope = 0.0
        if not curves.facts[stretch.function, EXPONENT]:  # on a short interval, a table's errors could tilt it far
            slope = min(max(slope, right[0]), left[0])
    return slope, min(_offset_at(curves, stretch, left, slope, low), _offset_at(curves, stretch, right, slope, high))


@inlined
def _best_line(curves: Curves, stretch: _Stretch) -> tuple[float, float]:
    """A tangent to a convex part, as near to the middle as clears both ends of the interval, or else the chord."""
    low, high = stretch.low, stretch.high
    at_low = stretch.sign * _value(curves, stretch.function, low)
    at_high = stretch.sign * _value(curves, stretch.function, high)
    middle, nearest, distance = low / 2 + high / 2, -1, math.inf
    for number in range(stretch.parts):
        piece, _, start, end = _part(curves, stretch, number)
        is_convex = stretch.sign * curves.pieces[piece, BEND] > 0
        if is_convex and start < end and max(start - middle, middle - end) < distance:
            nearest, distance = number, max(start - middle, middle - end)
    slope, offset, touched = (at_high - at_low) / (high - low) if high > low else 0.0, math.inf, -1
    if nearest >= 0:
        piece, shift, start, end = _part(curves, stretch, nearest)
        touch = min(max(middle, start), end)
        if end < high:
            touch = _tangent_clearing(curves, stretch, piece, shift, touch, start, high, at_high)
        if start > low and not math.isnan(touch):
            touch = _tangent_clearing(curves, stretch, piece, shift, touch, end, low, at_low)
        if not math.isnan(touch):
            line = _tangent(curves, stretch, piece, shift, touch)
            slope, touched = line[0], nearest
            offset = min(_offset_at(curves, stretch, line, slope, start), _offset_at(curves, stretch, line, slope, end))
    # Whatever the slope, this makes the line sound.
    for number in range(stretch.parts):
        if number != touched:
            offset = min(offset, _least_offset(curves, stretch, number, slope))
    return slope, offset


@inlined
def line_below(curves: Curves, curve: int, low: float, high: float, gamma: float) -> tuple[float, float]:
    """The slope and the offset of a line below the curve, with room for a relative error of `gamma` in using it."""
    stretch = _query(curves, curve, low, high)
    if not _is_defined(curves, stretch):
        return 0.0, -math.inf
    piece = _piece_at(curves, stretch.function, low)
    if curves.facts[stretch.function, PERIOD] == 0 and high <= curves.pieces[piece, END]:
        slope, offset = _line_in_piece(curves, stretch, piece)
    else:
        slope, offset = _best_line(curves, stretch)
    reach = abs(low) + abs(high)
    size = abs(slope) * reach + abs(offset)
    if size < math.inf:
        return slope, offset - gamma * size - TINY * (1 + reach)
    limit = curves.facts[stretch.function, LEAST] if stretch.sign > 0 else -curves.facts[stretch.function, GREATEST]
    return 0.0, limit - gamma * abs(limit)
