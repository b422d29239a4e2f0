"""Curves as the tables that the kernel reads. `kernels/curves.py` describes the columns."""

import math
from functools import cache

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.core.rounding import TINY, lower_or_unknown
from relucid.kernels.curves import (
    ABOVE,
    BELOW,
    GREATEST_EXPONENT,
    LEAST_EXPONENT,
    MANTISSA_BITS,
    SAMPLES_A_SIGN,
    SAMPLES_A_UNIT,
    SLOPE,
    ZONES_A_SIGN,
    Curves,
)
from relucid.ops.curve import Curve
from relucid.ops.curve_pieces import CONVEX, Piece

_WANTED_GAP = 1e-7  # between a segment's two lines, relative to the curve's value plus its error floor
_SAMPLED_BEND = 2e-5  # likewise, for a second difference of the samples
_TRIAL_BITS, _MOST_BITS = 3, 13  # a zone has 2 ** bits segments

# Each zone runs from `_NEAR` to `_FAR`, away from zero.
_POWERS = 2.0 ** np.arange(LEAST_EXPONENT + 1, GREATEST_EXPONENT + 1)
_NEAR, _FAR = (np.outer([1, -1], ends).ravel() for ends in ([0, *_POWERS], [*_POWERS, np.finfo(float).max]))
_IS_OUTER = np.isin(np.arange(len(_NEAR)) % ZONES_A_SIGN, (0, ZONES_A_SIGN - 1))  # these have one segment


def _segments(curve: Curve, piece: Piece, bits: Indices) -> tuple[Floats, Floats]:
    """The rows for the segments of every zone, and the point at which each one's tangent touches."""
    counts = 1 << bits
    zones = np.repeat(np.arange(len(bits)), counts)
    steps = np.arange(len(zones)) - (np.cumsum(counts) - counts)[zones]
    ends = _NEAR[zones] + ((_FAR - _NEAR) / counts)[zones] * np.array([steps, steps + 1])
    ends = ends.clip(piece.start, piece.end)
    touch = (ends[0] / 2 + ends[1] / 2).clip(*piece.inside)
    slope, x = curve.derivative(touch), np.array([touch, *ends])
    values = curve.function(x)
    sizes = np.abs(values) + curve.error_floor + (np.abs(slope) + curve.error_floor) * np.abs(x)
    offsets, errors = values - slope * x, 2 * curve.library_error * sizes + TINY
    # The tangent is on one side of the curve, which is furthest from it at an end of the segment.
    inner, outer = (slice(0, 1), slice(1, 3)) if piece.bend == CONVEX else (slice(1, 3), slice(0, 1))
    below, above = (offsets - errors)[inner].min(axis=0), (offsets + errors)[outer].max(axis=0)
    slopes = curve.derivative(np.concatenate([ends, ends.clip(*piece.inside)]))
    errors = 2 * curve.library_error * (np.abs(slopes) + curve.error_floor) + TINY
    flattest, steepest = (slopes - errors).min(axis=0), (slopes + errors).max(axis=0)
    below, above, flattest, steepest = map(lower_or_unknown, (below, -above, flattest, -steepest))
    return np.column_stack([slope, below, -above, flattest, -steepest]), touch


def _bits(curve: Curve, piece: Piece) -> Indices:
    """How finely to cut each zone. Halving a segment quarters its gap."""
    rows, touch = _segments(curve, piece, np.full(len(_NEAR), _TRIAL_BITS))
    size = np.abs(curve.function(touch)) + curve.error_floor
    size += 1e-3 * np.abs(touch) * (np.abs(rows[:, SLOPE]) + curve.error_floor)  # so that rounding alone cuts no zone
    gaps = np.nan_to_num((rows[:, ABOVE] - rows[:, BELOW]) / (size + 1e-30), posinf=0)
    wanted = _TRIAL_BITS + np.log2(gaps.reshape(len(_NEAR), -1).max(axis=1) / _WANTED_GAP) / 2
    return np.where(_IS_OUTER, 0, np.ceil(np.nan_to_num(wanted)).clip(0, _MOST_BITS)).astype(np.intp)


def _samples(curve: Curve) -> Floats:
    """NaN wherever the curve bends too sharply for a line between two samples to follow it, and for a power."""
    if curve.monomial:
        return np.full(2 * SAMPLES_A_SIGN + 1, np.nan)
    x = np.arange(-SAMPLES_A_SIGN - 1, SAMPLES_A_SIGN + 2) / SAMPLES_A_UNIT
    values = curve.function(x)
    is_gentle = np.abs(np.diff(values, 2)) <= _SAMPLED_BEND * (np.abs(values[1:-1]) + curve.error_floor)
    return np.where(is_gentle, values[1:-1], np.nan)


@cache
@np.errstate(all="ignore")
def tabulated(kinds: tuple[Curve, ...]) -> Curves:
    empty = Curves.none()
    facts, pieces, zones, segments = [empty.facts], [empty.pieces], [empty.zones], [empty.segments]
    for curve in kinds:
        period = curve.period if curve.is_periodic else 0
        errors = 2 * curve.library_error, curve.error_floor
        facts.append(np.array([[period, curve.monomial or 0, *errors, *curve.limits, not curve.is_defined_everywhere]]))
        rows = [*curve.pieces, Piece(curve.pieces[-1].end, math.inf, 0)]
        pieces.append(np.array([(*row, row.start in curve.poles) for row in rows]))
        zones.append(np.zeros((len(rows), len(_NEAR), 2), np.intp))
        if curve.monomial:
            continue
        for number, piece in enumerate(curve.pieces):
            bits = _bits(curve, piece)
            firsts = sum(map(len, segments)) + np.cumsum(1 << bits) - (1 << bits)
            zones[-1][number] = np.column_stack([firsts, MANTISSA_BITS - bits])
            segments.append(_segments(curve, piece, bits)[0])
    first_piece = np.cumsum([len(rows) for rows in pieces], dtype=np.intp)
    samples = np.vstack([empty.samples, *map(_samples, kinds)])
    return Curves(np.vstack(facts), first_piece, np.vstack(pieces), np.vstack(zones), np.vstack(segments), samples)
