"""The checker's rule for a continuous activation that is linear in pieces, such as ReLU or Clip."""

from __future__ import annotations

from fractions import Fraction
from itertools import combinations

import numpy as np

from relucid.checker.node_rule import OFF_CENTRE, BetweenPlanes, Ends, Known, Plane, UniformRule, size_of
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.rounding import TINY, as_fractions
from relucid.graph.graph import Node
from relucid.ops import Piecewise

VARIANTS = 4  # of the lines below: the best at the middle, and the first, the overall and the last chord


def _in_type_of(x: Array, numbers: tuple[float, ...]) -> Array:
    return as_fractions(np.array(numbers)) if x.dtype == object else np.array(numbers)


def _piece_at(op: Piecewise, x: Array) -> Indices:
    """The number of the linear piece that holds each x. A breakpoint belongs to the piece that begins there."""
    return sum((x >= point for point in _in_type_of(x, op.breakpoints)), np.zeros(x.shape, np.intp))


def _activated(op: Piecewise, x: Array) -> Array:
    if op.is_relu and x.dtype != object:  # the same, several times as fast
        return np.maximum(x, 0)
    piece = _piece_at(op, x)
    return _in_type_of(x, op.slopes).take(piece) * x + _in_type_of(x, op.intercepts).take(piece)


def _corners(op: Piecewise, low: Array, high: Array) -> Array:
    """Along a new first axis, the points of each interval between which the activation is linear."""
    inner = [np.minimum(np.maximum(low, point), high) for point in _in_type_of(low, op.breakpoints)]
    return np.array([low, *inner, high])


def _least(op: Piecewise, a: Array, p: Array, low: Array, high: Array) -> Array:
    """The least of a f(z) - p z for z in [low, high], in floats or Fractions. All arrays have one shape."""
    x = _corners(op, low, high)
    return (a * _activated(op, x) - p * x).min(axis=0)


def _noise(op: Piecewise, arguments: Ends, gamma: float) -> Floats:
    """What rounding may cost in a value of the activation, or of a line with one of its slopes."""
    steepest, tallest = max(map(abs, op.slopes)), max(map(abs, op.intercepts))
    return gamma * (steepest * size_of(arguments) + tallest) + TINY


def _remainder(op: Piecewise, known: Known, a: Floats, p: Floats) -> tuple[Floats, Floats]:
    (arguments,) = known.sources
    charge = np.abs(a) * _noise(op, arguments, known.gamma) + known.gamma * np.abs(p) * size_of(arguments)
    return _least(op, a, p, *arguments), charge


class PiecesRule(UniformRule):
    def __init__(self, node: Node, op: Piecewise) -> None:
        super().__init__(node)
        self.op, self.argument_count = op, node.size

    def enclosed(self, known: Known) -> EnclosedPieces:
        return EnclosedPieces(self.op, known)

    def remainder(self, known: Known, a: Floats, p: Floats) -> tuple[Floats, Floats]:
        return _remainder(self.op, known, a, p)

    def worth_tightening(self, known: Known) -> dict[int, Mask]:
        ((low, high),) = known.sources
        is_open = np.zeros(low.shape, bool)
        for point in self.op.breakpoints:
            is_open |= (low < point) & (point < high)
        return {self.node.sources[0]: is_open}

    def exactly(self, sources: list[Array]) -> Array:
        return _activated(self.op, sources[0])


class EnclosedPieces(BetweenPlanes):
    def __init__(self, op: Piecewise, known: Known) -> None:
        self._op, self._arguments, self._known = op, known.sources[0], known
        low, high = map(np.ravel, self._arguments)
        noise = _noise(op, (low, high), known.gamma)

        # Within one piece, both lines are that piece.
        piece = _piece_at(op, low)
        slope, intercept = np.take(op.slopes, piece), np.take(op.intercepts, piece)
        least = np.minimum(slope * low, slope * high) + intercept
        most = np.maximum(slope * low, slope * high) + intercept
        lower = Plane(np.tile(slope, (known.variants, 1)), np.tile(intercept - noise, (known.variants, 1)))
        upper = Plane(slope, intercept + noise)

        # Where the interval has a bend, each line has the slope of some chord, and is moved out until it is valid.
        bent = np.flatnonzero(high > np.take([*op.breakpoints, np.inf], piece))
        x = _corners(op, low[bent], high[bent])  # [corner, bent unit]
        y = _activated(op, x)
        least[bent], most[bent] = y.min(axis=0), y.max(axis=0)
        left, right = map(list, zip(*combinations(range(len(x)), 2), strict=True))
        chords = np.fmin(np.fmax((y[right] - y[left]) / (x[right] - x[left]), min(op.slopes)), max(op.slopes))
        gaps = y - chords[:, None] * x  # [chord, corner, bent unit]
        below, above = gaps.min(axis=1) - noise[bent], gaps.max(axis=1) + noise[bent]
        middle, units = chords * (x[0] + OFF_CENTRE * (x[-1] - x[0])), np.arange(len(bent))
        top = (above + middle).argmin(axis=0)
        upper.slopes[bent], upper.offsets[bent] = chords[top, units], above[top, units]
        best, first, overall, last = (below + middle).argmax(axis=0), 0, len(x) - 2, -1
        for variant, chord in enumerate([best, first, overall, last][: known.variants]):
            lower.slopes[variant, bent], lower.offsets[variant, bent] = chords[chord, units], below[chord, units]

        self._bent, self._overall_chords = bent, chords[overall]

        shape = (-1, self._arguments[0].shape[1])
        self.lower, self.upper = lower.reshaped(shape), upper.reshaped(shape)
        is_exact = all(s == 0 or (abs(s) == 1 and c == 0) for s, c in zip(op.slopes, op.intercepts, strict=True))
        if not is_exact:
            least, most = least - noise, most + noise
        self.ends = least.reshape(shape), most.reshape(shape)

    def parallel_slopes(self) -> Floats:
        slopes = self.upper.slopes.copy()
        slopes.ravel()[self._bent] = self._overall_chords
        return slopes

    def remainder(self, a: Floats, p: Floats) -> tuple[Floats, Floats]:
        return _remainder(self._op, self._known, a, p)

    def exact_pull(self, a: Array, stated: Array, on_sources: list[Array]) -> Fraction:
        used = np.flatnonzero((a != 0) | (stated != 0))
        low, high = (as_fractions(end[0, used]) for end in self._arguments)
        on_sources[0][used] += stated[used]
        return _least(self._op, a[used], stated[used], low, high).sum()
