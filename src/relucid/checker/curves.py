"""The checker's rule for a smooth activation. `lowest` is the only function here that soundness rests on."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from relucid.checker.formulas import ERROR, STRAIGHT, Formula
from relucid.checker.node_rule import OFF_CENTRE, BetweenPlanes, Ends, Known, Plane, UniformRule, short, size_of, varies
from relucid.core.arrays import Array, Floats, Mask
from relucid.core.rounding import TINY, lower_or_unknown
from relucid.graph.graph import Node

_FARTHEST_LAP = 2.0**20  # beyond it, the places of a periodic curve's joints are too uncertain
_ROUNDS = 3  # of the search for a tangent through an interval's end


class _Section(NamedTuple):
    """What each interval shares with one piece of a curve, moved by some whole periods."""

    piece: int
    start: Floats
    end: Floats
    shift: Floats | float


def _clip(x: Floats | float, low: Floats, high: Floats) -> Floats:
    """NaN becomes `low`."""
    return np.minimum(np.fmax(x, low), high)


def _sections(curve: Formula, low: Floats, high: Floats) -> Iterator[_Section]:
    """They cover each interval of the domain, unless it is over two periods long."""
    shifts: list[Floats | float] = [0.0]
    if curve.is_periodic:
        period = curve.joints[-1] - curve.joints[0]
        first = np.floor((low - curve.joints[0]) / period)
        laps = np.nan_to_num(np.floor((high - curve.joints[0]) / period) - first).clip(0, 2).max(initial=0)
        shifts = [(first + lap) * period for lap in range(int(laps) + 1)]
    pieces, start = [(shift, piece) for shift in shifts for piece in range(len(curve.bends))], low
    for number, (shift, piece) in enumerate(pieces, 1):
        end = high if number == len(pieces) else _clip(curve.joints[piece + 1] + shift, start, high)
        yield _Section(piece, start, end, shift)
        start = end


def _is_defined(curve: Formula, low: Floats, high: Floats) -> Mask:
    if not curve.is_periodic:
        is_defined = np.isfinite(high - low) & (low >= curve.joints[0])
        return is_defined if curve.pole is None else is_defined & ((low > curve.pole) | (high < curve.pole))
    size, period = size_of((low, high)), curve.joints[-1] - curve.joints[0]
    if curve.pole is None:
        return size < _FARTHEST_LAP
    doubt = ERROR * (1 + size)
    laps = [np.floor((end - curve.pole) / period) for end in (low - doubt, high + doubt)]
    return (size < _FARTHEST_LAP) & (laps[0] == laps[1])


@lru_cache(64)
def _slope_table(curve: Formula, piece: int) -> tuple[Floats, Floats]:
    """The piece's bend times its slope, which rises, and the points at which it has those."""
    start, end = curve.joints[piece : piece + 2]
    x = np.unique(np.append(np.sinh(np.linspace(-5, 5, 2**14 + 1)), [start, end]).clip(start, end))
    x = x[np.isfinite(x)]
    return np.maximum.accumulate(curve.bends[piece] * curve.slope(x)), x


def _touching(curve: Formula, section: _Section, slope: Floats) -> Floats:
    """A point of each section, about where the curve has this slope."""
    if curve.where_slope_is:
        x = curve.where_slope_is(slope, curve.joints[section.piece + 1])
    else:
        x = np.interp(curve.bends[section.piece] * slope, *_slope_table(curve, section.piece))
    return _clip(x + section.shift, section.start, section.end)


def lowest(curve: Formula, sign: int, slope: Floats, low: Floats, high: Floats, gamma: float) -> Floats:
    """A lower bound on `sign * (f(x) - slope * x)` for x in [low, high]. All arrays have one shape.

    Where that function is concave, it is least at an end. Where it is convex, it lies above each of its tangents.
    """
    error, is_defined = ERROR + gamma, _is_defined(curve, low, high)

    def below(x: Floats) -> Floats:
        value = curve.value(x)
        return sign * (value - slope * x) - error * (np.abs(value) + np.abs(slope * x) + curve.floor) - TINY

    if curve.is_periodic:  # each period adds a constant, so the least is in the first or in the last
        lap, is_rising = 1.01 * (curve.joints[-1] - curve.joints[0]), sign * slope <= 0
        low, high = (
            np.where(is_rising, low, np.maximum(low, high - lap)),
            np.where(is_rising, np.minimum(high, low + lap), high),
        )
    least = below(low)
    for section in _sections(curve, low, high):
        least = np.minimum(least, below(section.end))
        if curve.bends[section.piece] == sign:
            x = _touching(curve, section, slope)
            own, width = curve.slope(x), section.end - section.start
            tilt = sign * (own - slope)
            drop = np.minimum(tilt * (section.start - x), tilt * (section.end - x))
            drop -= (error * (np.abs(own) + np.abs(slope) + curve.floor) + TINY) * width
            least = np.where(width > 0, np.minimum(least, below(x) + drop), least)
    return np.where(is_defined, lower_or_unknown(least), -np.inf)


def _hull_edge(curve: Formula, sign: int, anchor: Floats, slope: Floats, sections: list[_Section]) -> Floats:
    """From the slope of a chord: about that of the edge of the convex hull which leaves one end of each interval."""
    at_anchor = curve.value(anchor)
    for section in sections * _ROUNDS:
        x = _touching(curve, section, slope) if curve.bends[section.piece] == sign else section.end
        secant = (curve.value(x) - at_anchor) / (x - anchor)
        slope = np.where(sign * (secant - slope) * (x - anchor) < 0, secant, slope)
    return slope


def _best_line(curve: Formula, sign: int, low: Floats, high: Floats, gamma: float) -> Plane:
    """For flat arrays: a line below the curve if `sign` is 1, or above if it is -1, that is tight at the middle."""
    middle, sections = low + OFF_CENTRE * (high - low), list(_sections(curve, low, high))
    chord, tangent = (curve.value(high) - curve.value(low)) / (high - low), curve.slope(middle)
    is_in_one_piece, is_tangent = np.zeros(len(low), bool), np.zeros(len(low), bool)
    for section in sections:
        is_whole = (section.start == low) & (section.end == high)
        is_in_one_piece |= is_whole
        if curve.bends[section.piece] in (sign, STRAIGHT):
            is_tangent |= is_whole
    slope = _finite(np.where(is_tangent | (high - low <= ERROR * size_of((low, high))), tangent, chord))
    offset = lowest(curve, sign, slope, low, high, gamma)

    bent = np.flatnonzero(~is_in_one_piece)
    if len(bent):
        low, high, middle = low[bent], high[bent], middle[bent]
        has_kinks = STRAIGHT in curve.bends
        facing = [each for each in _sections(curve, low, high) if has_kinks or curve.bends[each.piece] == sign]
        edges = (_hull_edge(curve, sign, anchor, slope[bent], facing) for anchor in (low, high))
        for other in map(_finite, (tangent[bent], *edges)):
            own = lowest(curve, sign, other, low, high, gamma)
            is_better = own + sign * other * middle > offset[bent] + sign * slope[bent] * middle
            slope[bent[is_better]], offset[bent[is_better]] = other[is_better], own[is_better]
    return Plane(slope, sign * offset)


def _finite(slope: Floats) -> Floats:
    return np.where(np.isfinite(slope), slope, 0)


def _remainder(
    curve: Formula, arguments: Ends, ends: Ends, gamma: float, a: Floats, p: Floats
) -> tuple[Floats, Floats]:
    """a f - p z is a (f - s z) for s = p / a, or else each of its two terms is bounded by itself."""
    (low, high), (least, most) = arguments, ends
    apart = np.minimum(a * least, a * most) + np.minimum(-p * low, -p * high)
    together = np.full(a.shape, -np.inf)
    for sign in (1, -1):
        own = np.nonzero(sign * a > 0)
        bound = lowest(curve, sign, p[own] / a[own], low[own], high[own], gamma)
        together[own] = lower_or_unknown(np.abs(a[own]) * bound)
    sizes = np.abs(a) * (size_of(ends) + TINY * size_of(arguments)) + np.abs(p) * size_of((low, high))
    return np.maximum(apart, together), 2 * gamma * sizes + TINY


class CurveRule(UniformRule):
    def __init__(self, node: Node, curve: Formula) -> None:
        super().__init__(node)
        self.curve, self.argument_count = curve, node.size

    def enclosed(self, known: Known) -> EnclosedCurve:
        return EnclosedCurve(self.curve, known)

    def remainder(self, known: Known, a: Floats, p: Floats) -> tuple[Floats, Floats]:
        return _remainder(self.curve, known.sources[0], known.own, known.gamma, a, p)

    def worth_tightening(self, known: Known) -> dict[int, Mask]:
        return {self.node.sources[0]: varies(known.sources[0])}

    def exactly(self, sources: list[Array]) -> Array:
        exponent = getattr(self.node.op, "exponent", 0.5)
        if exponent % 1 or (exponent < 0 and not sources[0].all()):
            return super().exactly(sources)
        return short(sources[0], abs(int(exponent))) ** int(exponent)


class EnclosedCurve(BetweenPlanes):
    def __init__(self, curve: Formula, known: Known) -> None:
        self._curve, self._arguments, self._gamma = curve, known.sources[0], known.gamma
        (low, high), shape = map(np.ravel, self._arguments), (-1, self._arguments[0].shape[1])
        least, most = (sign * lowest(curve, sign, np.zeros(len(low)), low, high, known.gamma) for sign in (1, -1))
        is_bounded = np.isfinite(most - least)
        least, most = (np.where(is_bounded, end.clip(*curve.limits), np.nan) for end in (least, most))
        self.ends = least.reshape(shape), most.reshape(shape)

        # A pass multiplies a line by a coefficient, and adds it to others. Its offset pays for that rounding.
        lines = [_best_line(curve, sign, low, high, known.gamma) for sign in (1, -1)]
        for sign, (slope, offset) in zip((1, -1), lines, strict=True):
            offset -= sign * known.gamma * (np.abs(offset) + np.abs(slope) * size_of((low, high)))
        self.lower = Plane(*(np.tile(part, known.variants) for part in lines[0])).reshaped(shape)
        self.upper = lines[1].reshaped(shape)

    def remainder(self, a: Floats, p: Floats) -> tuple[Floats, Floats]:
        return _remainder(self._curve, self._arguments, self.ends, self._gamma, a, p)
