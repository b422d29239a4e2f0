"""The checker's rule for an activation that is constant between jumps: a comparison, a rounding or a quantizer.

Its graph is a set of flat *treads*. A case keeps those that meet the argument's interval and whose value lies in the
output's, so a split of the output's integers needs no open interval. A linear function is least at an end of a tread.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from relucid.checker.node_rule import OFF_CENTRE, BetweenPlanes, Ends, Known, NodeRule, Plane, Rejected, size_of
from relucid.core.arrays import Array, Floats, Mask
from relucid.core.rounding import TINY, as_fractions
from relucid.graph.graph import Node
from relucid.ops import jumps
from relucid.ops.staircase import Staircase

_COUNTABLE = 2.0**50  # below this, float64 holds every integer and every half
_STEEPEST = 2.0**10  # a hull can be vertical, and the charge for rounding grows with the slope


class Treads(NamedTuple):
    """Each is [tread, case, unit]. Their convex hull holds all the others."""

    values: Floats
    starts: Floats
    ends: Floats
    is_possible: Mask


class JumpRule(NodeRule):
    gives_integers = True

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.argument_count = node.size

    @abstractmethod
    def treads(self, arguments: Ends, outputs: Ends) -> Treads:
        """Their values are NaN where the function may be undefined."""

    def enclosed(self, known: Known) -> EnclosedJumps:
        return EnclosedJumps(self.treads(known.sources[0], known.own), known)

    def worth_tightening(self, known: Known) -> dict[int, Mask]:
        least, most = _range_of(self.treads(known.sources[0], known.own))
        return {self.node.sources[0]: ~(least >= most)}


def _range_of(treads: Treads) -> Ends:
    values, _, _, is_possible = treads
    return np.where(is_possible, values, np.inf).min(axis=0), np.where(is_possible, values, -np.inf).max(axis=0)


class IndicatorRule(JumpRule):
    """One value below zero, one at zero and one above."""

    def __init__(self, node: Node, op: jumps.Indicator) -> None:
        super().__init__(node)
        self._values, self._gap = op.values, 1.0 if op.on_integers else 0.0

    def treads(self, arguments: Ends, outputs: Ends) -> Treads:
        (low, high), gap = arguments, self._gap
        values, starts, ends = np.array([self._values, (-np.inf, 0, gap), (-gap, 0, np.inf)])[..., None, None]
        meets = np.array([(low < 0) & (low <= -gap), (low <= 0) & (high >= 0), (high > 0) & (high >= gap)])
        is_defined = np.isfinite(high - low)
        is_possible = (meets & (outputs[0] <= values) & (values <= outputs[1])) | ~is_defined
        return Treads(np.where(is_defined, values, np.nan), starts, ends, is_possible)

    def exactly(self, sources: list[Array]) -> Array:
        return np.array([Fraction(self._values[(x >= 0) + (x > 0)]) for x in sources[0]], object)


class _Stairs(NamedTuple):
    """The tread of the value k runs from k - `before` to k + `after`; below zero, those two may change places."""

    function: Callable[[Floats], Floats]
    exact: Callable[[Any], int]
    before: float
    after: float
    is_mirrored: bool = False


_NEAREST = _Stairs(np.rint, round, 0.5, 0.5)
_STAIRS: dict[type, _Stairs] = {
    jumps.Floor: _Stairs(np.floor, math.floor, 0.0, 1.0),
    jumps.Ceil: _Stairs(np.ceil, math.ceil, 1.0, 0.0),
    jumps.Round: _NEAREST,
    jumps.Truncation: _Stairs(np.trunc, math.trunc, 0.0, 1.0, is_mirrored=True),
}


class RoundingRule(JumpRule):
    """A rounding to an integer. It saturates at the ends of `codes`, and is undefined outside of `domain`."""

    def __init__(self, node: Node, op: jumps.ToInteger | Staircase) -> None:
        super().__init__(node)
        self._codes, self._domain = (-math.inf, math.inf), (-_COUNTABLE, _COUNTABLE)
        if isinstance(op, Staircase):
            self._stairs = _NEAREST._replace(before=op.reach, after=op.reach)
            self._codes, self._domain = (op.least, op.greatest), (-math.inf, math.inf)
        else:
            self._stairs = _STAIRS[type(op)]
        if isinstance(op, jumps.Truncation):
            self._domain = max(op.least - 1, -_COUNTABLE), min(op.greatest + 1, _COUNTABLE)

    def treads(self, arguments: Ends, outputs: Ends) -> Treads:
        """The ends of the treads lie on straight lines, but for the first, the last and those around zero."""
        function, _, before, after, is_mirrored = self._stairs
        first = np.maximum(function(arguments[0]).clip(*self._codes), np.ceil(outputs[0]))
        last = np.minimum(function(arguments[1]).clip(*self._codes), np.floor(outputs[1]))
        chosen = [first, first + 1, last - 1, last, *((-1, 0, 1) if is_mirrored else ())]
        values = np.array([np.minimum(np.maximum(value, first), last) for value in chosen])
        starts, ends = values - before, values + after
        if is_mirrored:
            starts, ends = np.where(values <= 0, values - after, starts), np.where(values < 0, values + before, ends)
        starts[values == self._codes[0]], ends[values == self._codes[1]] = -np.inf, np.inf
        is_defined = (self._domain[0] < arguments[0]) & (arguments[1] < self._domain[1])
        is_possible = np.broadcast_to((first <= last) | ~is_defined, values.shape)
        return Treads(np.where(is_defined, values, np.nan), starts, ends, is_possible)

    def exactly(self, sources: list[Array]) -> Array:
        if not all(self._domain[0] < x < self._domain[1] for x in sources[0]):
            raise Rejected("an integer overflows on the witness")
        least, most = self._codes
        return np.array([Fraction(min(max(self._stairs.exact(x), least), most)) for x in sources[0]], object)


class EnclosedJumps(BetweenPlanes):
    def __init__(self, treads: Treads, known: Known) -> None:
        ((low, high),), self._gamma = known.sources, known.gamma
        least, most = _range_of(treads)
        # The argument lies on a tread that is left. Where none is, the output's interval is empty already.
        is_left = np.isfinite(least) & np.isfinite(most)
        np.fmax(low, np.where(treads.is_possible, treads.starts, np.inf).min(axis=0), out=low, where=is_left)
        np.fmin(high, np.where(treads.is_possible, treads.ends, -np.inf).max(axis=0), out=high, where=is_left)
        self.ends = np.where(least > most, 1.0, least), np.where(least > most, 0.0, most)

        # [corner, case, unit]. A tread that is not possible repeats one that is.
        fallback = treads.is_possible.argmax(axis=0)[None]
        values, starts, ends = (
            np.where(treads.is_possible, part, np.take_along_axis(part, fallback, axis=0))
            for part in np.broadcast_arrays(*treads[:3])
        )
        self._x, self._y = np.minimum(np.maximum([*starts, *ends], low), high), np.array([*values, *values])
        self._size = size_of((low, high))
        lower, self.upper = (self._best_line(sign, low + OFF_CENTRE * (high - low)) for sign in (1, -1))
        self.lower = Plane(*(np.tile(part, (known.variants, 1)) for part in lower))

    def _best_line(self, sign: int, middle: Floats) -> Plane:
        """A line below the corners if `sign` is 1, or above them if it is -1: the hull's edge at the middle."""
        x, y = self._x, sign * self._y
        slope = np.zeros(middle.shape)
        for _ in range(3):  # each round joins the lowest corners on either side, as seen along the last line
            heights = y - slope * x
            left, right = (np.where(side, heights, np.inf).argmin(axis=0)[None] for side in (x <= middle, x > middle))
            rise, run = (
                np.take_along_axis(each, right, 0)[0] - np.take_along_axis(each, left, 0)[0] for each in (y, x)
            )
            slope = np.where(run > 0, rise / run, 0).clip(-_STEEPEST, _STEEPEST)
        charge = 2 * self._gamma * (np.abs(y).max(axis=0) + np.abs(slope) * self._size) + TINY
        return Plane(sign * slope, sign * ((y - slope * x).min(axis=0) - charge))

    def remainder(self, a: Floats, p: Floats) -> tuple[Floats, Floats]:
        sizes = np.abs(a) * np.abs(self._y).max(axis=0) + np.abs(p) * self._size
        return (a * self._y - p * self._x).min(axis=0), self._gamma * sizes + TINY

    def exact_pull(self, a: Array, stated: Array, on_sources: list[Array]) -> Fraction:
        used = np.flatnonzero((a != 0) | (stated != 0))
        x, y = self._x[:, 0, used], self._y[:, 0, used]
        if np.isnan(y).any():
            raise OverflowError
        on_sources[0][used] += stated[used]
        return (a[used] * as_fractions(y) - stated[used] * as_fractions(x)).min(axis=0).sum()
