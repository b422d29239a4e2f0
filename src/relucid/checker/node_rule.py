"""What the checker needs to know of one node. A batch has one case a *row*.

All rests on one identity. Give a node's outputs y any coefficients a, and its arguments z any coefficients p. Then
a.y = p.z + (a.y - p.z): the first term passes to the node before, and the second has a least value on z's intervals.

Rounding. No sum has more than n terms, so in any order it errs by less than n 2^-53 times the sum of their sizes.
Each term is charged `gamma`, which is eight times that, times a bound on its size. TINY covers underflow. A bound that
is not finite counts as minus infinity, and NaN tightens nothing. An element that may be undefined, or that may
overflow in the runtime, never gets two finite ends.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np

from relucid.checker.slabs import Tiles
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.rounding import EPSILON, TINY, lower_or_unknown
from relucid.graph.graph import Node

Ends: TypeAlias = tuple[Floats, Floats]  # the least and the greatest value of each [case, element]

LARGEST_CHARGE = 1e280  # below this, no term that it pays for has overflowed
COUNTABLE = 2.0**52  # below this, float64 holds every integer
OFF_CENTRE = 0.4999999  # so that no choice on a symmetric interval hangs on rounding
_MOST_BITS = 2**17


class Rejected(Exception):
    """The certificate does not prove its claim; the message says why."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Rejected(fault)


def paid(least: Floats, charge: Floats) -> Floats:
    """Lower bounds, less their charges for rounding."""
    return np.where(charge < LARGEST_CHARGE, least - charge, -np.inf)


def size_of(ends: Ends) -> Floats:
    return np.maximum(np.abs(ends[0]), np.abs(ends[1])) + TINY


def centre_and_radius(ends: Ends) -> tuple[Floats, Floats]:
    """The radius reaches both ends from the centre."""
    centre = ends[0] / 2 + ends[1] / 2
    return centre, np.maximum(ends[1] - centre, centre - ends[0]) * (1 + EPSILON)


def varies(ends: Ends) -> Mask:
    """Where an interval is wider than mere rounding."""
    low, high = ends
    return ~(high - low <= 1e-9 * size_of(ends)) | np.isinf(high - low)


def of_rows(table: Array, rows: Indices) -> Array:
    """From [case, ...] to [row, ...], or to what broadcasts to that."""
    return table if len(table) == 1 else table.take(rows % len(table), axis=0)


def added_up(p: Floats, places: Indices, size: int) -> Floats:
    """Coefficients [row, *places.shape] on copies of a source's elements, as coefficients on that source."""
    cells = np.arange(len(p))[:, None] * size + places.ravel()
    return np.bincount(cells.ravel(), p.ravel(), len(p) * size).reshape(len(p), -1).astype(float, copy=False)


def short(numbers: Array, power: int = 1) -> Array:
    """Fractions that are to be multiplied. Each product can double their length, so that needs a limit."""
    if power * max(max(abs(each.numerator), each.denominator).bit_length() for each in numbers) > _MOST_BITS:
        raise Rejected("intervals do not show the behaviour, and the network's exact values are too long")
    return numbers


class Known(NamedTuple):
    """What some cases say of one node. The arrays are views, so narrowing one narrows the cases."""

    sources: list[Ends]
    own: Ends
    may_win: Mask  # [case, argument]; only a pool reads it
    gamma: float
    variants: int  # how many lower planes are wanted for each case
    kept: Floats = np.zeros((0, 0))  # [case, number]: what an earlier step found out about the node, or else NaN

    def of_units(self, units: Indices) -> Known:
        """A copy for some units of an activation."""
        source, own = ((low[:, units], high[:, units]) for low, high in (self.sources[0], self.own))
        return self._replace(sources=[source], own=own)


class Plane(NamedTuple):
    slopes: Floats  # [case, argument]
    offsets: Floats  # [case, unit]

    def reshaped(self, shape: tuple[int, int]) -> Plane:
        return Plane(self.slopes.reshape(shape), self.offsets.reshape(shape))

    def times(self, a: Floats, rows: Indices) -> tuple[Floats, Floats]:
        """The planes of these rows times `a`, [row, unit], as coefficients on the arguments and a constant."""
        group = self.slopes.shape[1] // a.shape[1]
        p = of_rows(self.slopes, rows) * (a if group == 1 else np.repeat(a, group, axis=1))
        return p, np.vecdot(a, of_rows(self.offsets, rows))


class NodeRule(ABC):
    """One node of a claim."""

    argument_count = 0  # of the slots for which a leaf may state coefficients
    kept_count = 0  # of the numbers that a case keeps for it, beyond its intervals
    longest_sum = 0  # the most terms that a pass through it adds up
    gives_integers = False

    def __init__(self, node: Node) -> None:
        self.node = node

    @abstractmethod
    def enclosed(self, known: Known) -> Enclosed: ...

    def ends_for(self, sources: list[Ends], gamma: float) -> Ends:
        """The ends of its outputs, where nothing is known but those of its sources."""
        count, copies = len(sources[0][0]), [(low.copy(), high.copy()) for low, high in sources]
        endless, may_win = np.full((count, self.node.size), np.inf), np.ones((count, self.argument_count), bool)
        low, high = self.enclosed(Known(copies, (-endless, endless), may_win, gamma, 1)).ends
        return lower_or_unknown(low), -lower_or_unknown(-high)

    def worth_tightening(self, known: Known) -> dict[int, Mask]:
        """For some sources, the [case, element] whose intervals decide how tight the planes are."""
        return {}

    def exactly(self, sources: list[Array]) -> Array:
        """The node's values for those of its sources, all Fractions."""
        raise Rejected("intervals do not show the behaviour, and the network's values are not rational")


class UniformRule(NodeRule):
    """An activation whose units are all alike, so that any of them can be bounded without the others."""

    @abstractmethod
    def remainder(self, known: Known, a: Floats, p: Floats) -> tuple[Floats, Floats]:
        """As in `BetweenPlanes`, but without the work of finding planes."""


class Enclosed(ABC):
    """One node, between planes that hold on the intervals of some cases."""

    ends: Ends  # of its outputs, as the intervals of its sources give them

    @abstractmethod
    def pull(self, a: Floats, rows: Indices, stated: Floats | None) -> tuple[list[Floats], Floats]:
        """Coefficients on each source and a constant, whose sum is below `a` times the outputs.

        Args:
            a: [row, output].
            rows: For each row, its case plus its variant times the number of cases.
            stated: In a leaf, which has a row for each case: [row, argument], with NaN where it states nothing.
        """

    def exact_pull(self, a: Array, stated: Array, on_sources: list[Array]) -> Fraction:
        """`pull` for a single case in Fractions. It adds to the coefficients `on_sources`, and returns the constant."""
        if a.any() or stated.any():
            raise Rejected("a leaf in rationals passes through a node whose values are not rational")
        return Fraction(0)


class NearlyAffine(Enclosed):
    """A linear map of the sources plus `offset`, give or take `noise`, which also pays for the rounding of a pass."""

    offset: Floats  # [case, output]
    noise: Floats

    @abstractmethod
    def transposed(self, a: Floats, cases: Indices) -> list[Floats]:
        """Coefficients on the map's results as coefficients on each source, with a case for each row."""

    def tiles(self, budget: Budget) -> list[Tiles] | None:
        """The same map as a matrix [output, element] for each source, if that has dense parts."""
        return None

    def pull(self, a: Floats, rows: Indices, stated: Floats | None) -> tuple[list[Floats], Floats]:
        constant = np.vecdot(a, of_rows(self.offset, rows)) - np.vecdot(np.abs(a), of_rows(self.noise, rows))
        return self.transposed(a, rows), constant


class BetweenPlanes(Enclosed):
    """Units that each lie between two planes in their own arguments."""

    lower: Plane  # with rows for each variant in turn
    upper: Plane

    def pull(self, a: Floats, rows: Indices, stated: Floats | None) -> tuple[list[Floats], Floats]:
        positive = np.maximum(a, 0)
        p, below = self.lower.times(positive, rows)
        others, above = self.upper.times(a - positive, rows)
        p += others
        if stated is None:
            return [self.onto_source(p)], below + above
        p = np.where(np.isnan(stated), p, stated)
        return [self.onto_source(p)], paid(*self.remainder(a, p)).sum(axis=1)

    def parallel_slopes(self) -> Floats:
        """[case, argument]: slopes with which two parallel planes lie close together. Any would be sound."""
        return self.lower.slopes[: len(self.upper.slopes)] / 2 + self.upper.slopes / 2

    @abstractmethod
    def remainder(self, a: Floats, p: Floats) -> tuple[Floats, Floats]:
        """For each [case, unit], the least of a y - p.z, and how much rounding may have added to that."""

    def onto_source(self, p: Floats) -> Floats:
        """Coefficients on the arguments, as coefficients on the source."""
        return p
