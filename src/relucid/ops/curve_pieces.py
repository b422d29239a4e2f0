"""The convex and concave pieces of a curve: cutting intervals at them, and finding a slope on one."""

from __future__ import annotations

import math
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from relucid.core.arrays import Floats

if TYPE_CHECKING:
    from relucid.ops.curve import Curve

CONVEX, CONCAVE = 1, -1
_BISECTION_ROUNDS = 64


class Piece(NamedTuple):
    """A stretch on which a curve is CONVEX or CONCAVE. A straight one may be called either."""

    start: float
    end: float
    bend: int

    @property
    def inside(self) -> tuple[float, float]:
        """The first and the last float at which the derivative is this piece's own, even if it ends in a kink."""
        return math.nextafter(self.start, math.inf), math.nextafter(self.end, -math.inf)


def convex(start: float = -math.inf, end: float = math.inf) -> Piece:
    return Piece(start, end, CONVEX)


def concave(start: float = -math.inf, end: float = math.inf) -> Piece:
    return Piece(start, end, CONCAVE)


class Overlap(NamedTuple):
    """What each unit's interval shares with one piece. Where that is nothing, `start` and `end` are one of its ends."""

    piece: Piece
    start: Floats
    end: Floats
    shift: Floats | None = None  # the whole periods by which the piece is moved


def clipped(x: Any, low: Any, high: Any) -> Floats:
    """Several times quicker than `np.clip` on small arrays. NaN becomes `low`."""
    return np.minimum(np.fmax(x, low), high)


def overlaps_of(curve: Curve, low: Floats, high: Floats) -> list[Overlap]:
    """The intervals, cut at the ends of pieces.

    Of a periodic curve, only the first two and the last two periods are taken. From one period to the next,
    `f(x) - slope * x` changes by a constant, so its extremes lie there.
    """
    if not curve.is_periodic:
        cuts = [low, *(clipped(piece.end, low, high) for piece in curve.pieces[:-1]), high]
        return list(map(Overlap, curve.pieces, cuts, cuts[1:]))
    first, last = (np.floor((end - curve.pieces[0].start) / curve.period) for end in (low, high))
    laps = [first, first + 1] if (last - first <= 1).all() else [first, first + 1, last - 1, last]
    return [
        Overlap(piece, clipped(piece.start + shift, low, high), clipped(piece.end + shift, low, high), shift)
        for shift in (lap * curve.period for lap in laps)
        for piece in curve.pieces
    ]


def touching_point(curve: Curve, slope: Any, overlap: Overlap) -> Floats:
    """About where a line of this slope touches the curve in an overlap."""
    x = curve.where_slope_is(slope, overlap.piece)
    if overlap.shift is not None:
        return clipped(x + overlap.shift, overlap.start, overlap.end)
    first, last = overlap.piece.inside
    return clipped(x, np.maximum(overlap.start, first), np.maximum(np.minimum(overlap.end, last), overlap.start))


@cache
@np.errstate(all="ignore")
def slope_table(curve: Curve, piece: Piece) -> tuple[Floats, Floats]:
    """Points all over a piece, closest around zero and its ends, and `bend` times the derivative there, which rises."""
    sizes = np.append(np.sinh(np.linspace(0, 8, 4097)), np.geomspace(1e-300, 1e300, 601))
    near = np.geomspace(1e-9, 1, 1000)
    x = np.unique(np.clip(np.concatenate([-sizes, sizes, piece.start + near, piece.end - near]), *piece.inside))
    slopes = piece.bend * curve.derivative(x)
    is_finite = np.isfinite(slopes)
    return x[is_finite], np.maximum.accumulate(slopes[is_finite])


@cache
@np.errstate(all="ignore")
def turning_points_of(curve: Curve) -> tuple[float, ...]:
    """Points between which the curve is monotone: the ends of pieces, and the zeros of the derivative."""
    flattest, steepest = curve.slope_range
    if flattest >= 0 or steepest <= 0:
        return ()
    points = [piece.start for piece in curve.pieces[0 if curve.is_periodic else 1 :]]
    for piece in curve.pieces:
        x, slopes = slope_table(curve, piece)
        if not slopes[0] < 0 < slopes[-1]:
            continue
        place = int(np.searchsorted(slopes, 0))
        before, after = x[place - 1 : place], x[place : place + 1]
        for _ in range(_BISECTION_ROUNDS if slopes[place] else 0):
            middle = before / 2 + after / 2
            before, after = (middle, after) if piece.bend * curve.derivative(middle) < 0 else (before, middle)
        points.append(float(after[0]))
    return tuple(points)
