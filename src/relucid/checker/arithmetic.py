"""Lower bounds on linear sums of a network's elements, for a batch of cases. A batch has one case a *row*.

All rests on one identity. Give each node's outputs y any coefficients a, and its arguments z any coefficients p. Then
a.y = p.z + (a.y - p.z): the first term passes to the node before, and the second has a least value on z's intervals.

Rounding. No sum has more than n terms, so in any order it errs by less than n 2^-53 times the sum of their sizes.
Each term is charged `gamma`, which is eight times that, times a bound on its size. TINY covers underflow. A bound that
is not finite counts as minus infinity, and NaN tightens nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields
from fractions import Fraction
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from relucid.checker.claim import Claim, pieces_of
from relucid.checker.matrices import entries
from relucid.checker.pieces import activated, corners, least_of_activation, least_of_pool, onto_source, piece_at
from relucid.core.arrays import Array, Floats, Indices, Mask
from relucid.core.rounding import EPSILON, TINY, Rounding, as_fractions, lower_or_unknown
from relucid.graph.graph import INPUT, Node
from relucid.ops import Affine, Maximum, Piecewise

VARIANTS = 4  # of the lines below activations: the best at the middle, and the first, the overall and the last chord
_LARGEST_CHARGE = 1e280  # below this, no term that it pays for has overflowed
_OFF_CENTRE = 0.4999999  # so that no choice on a symmetric interval hangs on rounding


@dataclass(frozen=True, eq=False)
class Cases:
    """Every element lies within its interval, and in each pool some candidate that `may_win` is the largest."""

    low: Floats
    high: Floats
    may_win: Mask  # for each slot after the elements
    step: Indices  # of the proof, which is to deal with this case
    aim: Indices  # the lemma that it serves, if any

    def __len__(self) -> int:
        return len(self.step)

    def take(self, rows: Indices | Mask | slice) -> Cases:
        return Cases(*(getattr(self, each.name)[rows] for each in fields(self)))

    @staticmethod
    def join(parts: list[Cases]) -> Cases:
        if len(parts) == 1:
            return parts[0]
        tables = ([getattr(part, each.name) for part in parts] for each in fields(Cases))
        return Cases(*map(np.concatenate, tables))

    def singly(self) -> Iterator[Cases]:
        return (self.take(slice(row, row + 1)) for row in range(len(self)))

    def winners(self, claim: Claim, pool: Node) -> Mask:
        """[case, unit, candidate]: a view of `may_win`."""
        slots, first = claim.arguments[pool.id], claim.element_count
        return self.may_win[:, slots.start - first : slots.stop - first].reshape(len(self), pool.size, -1)

    @property
    def is_empty(self) -> Mask:
        return np.asarray((self.low > self.high).any(axis=1))

    def narrow(self, where: Any, low: Array | float, high: Array | float) -> None:
        self.low[where], self.high[where] = np.fmax(self.low[where], low), np.fmin(self.high[where], high)


class Plane(NamedTuple):
    slopes: Floats  # [case, argument]
    offsets: Floats  # [case, unit]

    def reshaped(self, shape: tuple[int, int]) -> Plane:
        return Plane(self.slopes.reshape(shape), self.offsets.reshape(shape))

    def times(self, a: Floats, rows: Indices) -> tuple[Floats, Floats]:
        """The planes of these rows times `a`, [row, unit], as coefficients on the arguments and a constant."""
        p, group = self.slopes.take(rows, axis=0), self.slopes.shape[1] // a.shape[1]
        p *= a if group == 1 else np.repeat(a, group, axis=1)
        return p, np.vecdot(a, self.offsets.take(rows, axis=0))


class Enclosure:
    """The error term of each affine node and two planes around each nonlinear one, on the intervals of some cases."""

    def __init__(self, claim: Claim, cases: Cases, gamma: float, variants: int = 1) -> None:
        self.claim, self.cases, self.gamma, self.variants = claim, cases, gamma, variants
        self.noise: dict[int, Floats] = {}  # what rounding may cost, for each unit of coefficient on an element
        self.planes: dict[int, tuple[Plane, Plane]] = {}  # below, with rows for each variant in turn; and above
        self.underflow = TINY * (1 + self.size(INPUT).sum(axis=1))

    def ends(self, node: int) -> tuple[Floats, Floats]:
        return self.cases.low[:, self.claim.spans[node]], self.cases.high[:, self.claim.spans[node]]

    def size(self, node: int) -> Floats:
        low, high = self.ends(node)
        return np.maximum(np.abs(low), np.abs(high)) + TINY

    def candidates(self, node: Node, op: Maximum) -> tuple[Floats, Floats, Mask]:
        """[case, unit, candidate]: the ends, and a view of which may win."""
        low, high = self.ends(node.sources[0])
        return low[:, op.groups], high[:, op.groups], self.cases.winners(self.claim, node)

    def add(self, node: Node) -> None:
        """Relax the next node, and narrow its intervals to what those of its sources give."""
        if affine := node.op.as_affine:
            low, high = self._affine(node, affine)
        elif pool := node.op.as_maximum:
            low, high = self._pool(node, pool)
        else:
            low, high = self._activation(node, pieces_of(node))
        self.cases.narrow((slice(None), self.claim.spans[node.id]), lower_or_unknown(low), -lower_or_unknown(-high))
        self.underflow += TINY * self.size(node.id).sum(axis=1)

    def _affine(self, node: Node, op: Affine) -> tuple[Floats, Floats]:
        centre: Any = op.bias.value
        radius: Any = 0.0
        summed = np.abs(op.bias.value)  # the sizes of all terms
        inexact = op.bias.radius  # what the rounding of the constants can add
        largest, run = np.zeros(1), op.execution
        for block, source in zip(self.claim.blocks[node.id], node.sources, strict=True):
            (low, high), size = self.ends(source), self.size(source)
            centre = centre + (low / 2 + high / 2) @ block.weights.T
            radius = radius + (high / 2 - low / 2) @ block.sizes.T
            summed, largest = summed + size @ block.sizes.T, np.maximum(largest, size.max(axis=1, keepdims=True))
            if block.errors is not None:
                inexact = inexact + size @ block.errors.T
        runtime = run.relative * (summed + inexact) + run.absolute + run.underflow * largest
        noise = (inexact + runtime + self.gamma * summed) * (1 + self.gamma) + TINY
        self.noise[node.id] = noise = np.where(summed + noise < run.largest, noise, np.inf)
        return centre - (radius + noise), centre + (radius + noise)

    def _activation(self, node: Node, op: Piecewise) -> tuple[Floats, Floats]:
        low, high = map(np.ravel, self.ends(node.sources[0]))
        steepest, tallest = max(map(abs, op.slopes)), max(map(abs, op.intercepts))
        noise = self.gamma * (steepest * (np.maximum(np.abs(low), np.abs(high)) + TINY) + tallest) + TINY

        # Within one piece, both lines are that piece.
        piece = piece_at(op, low)
        slope, intercept = np.take(op.slopes, piece), np.take(op.intercepts, piece)
        least = np.minimum(slope * low, slope * high) + intercept
        most = np.maximum(slope * low, slope * high) + intercept
        lower = Plane(np.tile(slope, (self.variants, 1)), np.tile(intercept - noise, (self.variants, 1)))
        upper = Plane(slope, intercept + noise)

        # Where the interval has a bend, each line has the slope of some chord, and is moved out until it is valid.
        bent = np.flatnonzero(high > np.take([*op.breakpoints, np.inf], piece))
        x = corners(op, low[bent], high[bent])  # [corner, bent unit]
        y = activated(op, x)
        least[bent], most[bent] = y.min(axis=0), y.max(axis=0)
        left, right = map(list, zip(*combinations(range(len(x)), 2), strict=True))
        chords = np.fmin(np.fmax((y[right] - y[left]) / (x[right] - x[left]), min(op.slopes)), max(op.slopes))
        gaps = y - chords[:, None] * x  # [chord, corner, bent unit]
        below, above = gaps.min(axis=1) - noise[bent], gaps.max(axis=1) + noise[bent]
        middle, units = chords * (x[0] + _OFF_CENTRE * (x[-1] - x[0])), np.arange(len(bent))
        top = (above + middle).argmin(axis=0)
        upper.slopes[bent], upper.offsets[bent] = chords[top, units], above[top, units]
        best, first, overall, last = (below + middle).argmax(axis=0), 0, len(x) - 2, -1
        for variant, chord in enumerate([best, first, overall, last][: self.variants]):
            lower.slopes[variant, bent], lower.offsets[variant, bent] = chords[chord, units], below[chord, units]

        shape = (-1, node.size)
        self.planes[node.id] = lower.reshaped(shape), upper.reshaped(shape)
        self.noise[node.id] = noise.reshape(shape)
        is_exact = all(s == 0 or (abs(s) == 1 and c == 0) for s, c in zip(op.slopes, op.intercepts, strict=True))
        if not is_exact:
            least, most = least - noise, most + noise
        return least.reshape(shape), most.reshape(shape)

    def _pool(self, node: Node, op: Maximum) -> tuple[Floats, Floats]:
        """Below lies the likeliest winner. Above, max(z) <= t + sum relu(z - t), and each ReLU is below its chord."""
        low, high, may_win = self.candidates(node, op)
        self.noise[node.id] = self.gamma * np.maximum(np.abs(low), np.abs(high)).sum(axis=2) + TINY
        places, floor = np.arange(low.shape[2]), low.max(axis=2, keepdims=True)
        # A candidate that cannot pass the floor wins only in a tie with the one that sets the floor.
        is_floor = places == low.argmax(axis=2, keepdims=True)
        may_win &= (high > floor) | is_floor | ((high == floor) & ~(may_win & is_floor).any(axis=2, keepdims=True))
        ranked = np.sort(np.where(may_win, high, -np.inf), axis=2)
        t = np.maximum(floor, ranked[..., -2:-1]) if len(places) > 1 else floor
        upper = np.where(may_win, np.fmin(np.fmax((high - t) / (high - low), 0), 1), 0)
        heights = np.maximum(np.maximum(low - t, 0) - upper * low, np.maximum(high - t, 0) - upper * high)
        promise = low + (_OFF_CENTRE - 1e-9 * places) * (high - low)
        lower = places == np.where(may_win, promise, -np.inf).argmax(axis=2, keepdims=True)
        noise, shape, copies = self.noise[node.id], (len(low), -1), (self.variants, 1)
        self.planes[node.id] = (
            Plane(np.tile(lower.reshape(shape).astype(float), copies), np.tile(-noise, copies)),
            Plane(upper.reshape(shape), t[..., 0] + np.where(may_win, heights, 0).sum(axis=2) + noise),
        )
        return floor[..., 0], np.maximum(ranked[..., -1], np.nextafter(floor[..., 0], -np.inf))

    def pull(self, pending: dict[int, Floats], rows: Indices, stated: Floats | None = None) -> tuple[Floats, Floats]:
        """Slopes on the inputs and a constant, whose sum is below the `pending` coefficients times their nodes.

        Each row belongs to the case and the variant that `rows` names. Arguments get the coefficients that are
        `stated`, and elsewhere those of the plane below for a positive coefficient, and of that above otherwise.
        """
        claim, owners = self.claim, rows % len(self.cases)
        total = -self.underflow[owners]
        for node in reversed(claim.graph.nodes):
            a = pending.pop(node.id, None)
            feeds_the_margins = node.id in claim.graph.nodes[-1].sources  # often with no coefficient at all
            if a is None or (feeds_the_margins and not a.any()):
                continue
            if affine := node.op.as_affine:
                total += a @ affine.bias.value - np.vecdot(np.abs(a), self.noise[node.id].take(owners, axis=0))
                parts = [a @ block.weights for block in claim.blocks[node.id]]
            else:
                lower, upper = self.planes[node.id]
                positive = np.maximum(a, 0)
                p, below = lower.times(positive, rows)
                others, above = upper.times(a - positive, owners)
                p += others
                if stated is None:
                    total += below + above
                else:
                    own = stated[:, claim.arguments[node.id]]
                    p = np.where(np.isnan(own), p, own)
                    total += self._remainder(node, a, p)
                pool = node.op.as_maximum
                parts = [onto_source(pool, p) if pool else p]
            for source, part in zip(node.sources, parts, strict=True):
                pending[source] = pending[source] + part if source in pending else part
        a = pending[INPUT] if INPUT in pending else np.zeros((len(rows), claim.graph.input_size))
        return a, total - self.gamma * np.vecdot(np.abs(a), self.size(INPUT).take(owners, axis=0))

    def _remainder(self, node: Node, a: Floats, p: Floats) -> Floats:
        """The least of a.y - p.z over a nonlinear node."""
        if pool := node.op.as_maximum:
            p = p.reshape(len(p), *pool.groups.shape)
            least = least_of_pool(a, p, *self.candidates(node, pool))
            charge = (np.abs(a) + np.abs(p).sum(axis=2)) * self.noise[node.id]
        else:
            least = least_of_activation(pieces_of(node), a, p, *self.ends(node.sources[0]))
            charge = np.abs(a) * self.noise[node.id] + self.gamma * np.abs(p) * self.size(node.sources[0])
        return np.where(charge < _LARGEST_CHARGE, least - charge, -np.inf).sum(axis=1)

    def least(self, pending: dict[int, Floats], owners: Indices, stated: Floats | None = None) -> Floats:
        """The least value on the inputs' box of what `pull` gives, for each row."""
        a, total = self.pull(pending, owners, stated)
        low, high = self.ends(INPUT)
        return total + np.minimum(a * low[owners], a * high[owners]).sum(axis=1)

    def exact_least(self, multipliers: Array) -> Fraction:
        """A leaf's bound for a single case, in rationals. Raises OverflowError if it needs an infinite end."""
        claim, a = self.claim, multipliers[: self.claim.element_count].copy()
        total = _exact_least_of_sum(-a, self.cases.low[0], self.cases.high[0])
        for node in reversed(claim.graph.nodes):
            own, source = a[claim.spans[node.id]], a[claim.spans[node.sources[0]]]
            if affine := node.op.as_affine:
                if own.any():
                    total += self._exact_affine(node, affine, own, a)
                continue
            p = multipliers[claim.arguments[node.id]].reshape(node.size, -1)
            used = np.flatnonzero((own != 0) | (p != 0).any(axis=1))
            if pool := node.op.as_maximum:
                low, high, may_win = (part[0, used] for part in self.candidates(node, pool))
                total += least_of_pool(own[used], p[used], as_fractions(low), as_fractions(high), may_win).sum()
                np.add.at(source, pool.groups[used], p[used])
            else:
                low, high = (as_fractions(end[0, used]) for end in self.ends(node.sources[0]))
                total += least_of_activation(pieces_of(node), own[used], p[used, 0], low, high).sum()
                source[used] += p[used, 0]
        return total + _exact_least_of_sum(a[claim.inputs], *(end[0] for end in self.ends(INPUT)))

    def _exact_affine(self, node: Node, op: Affine, own: Array, a: Array) -> Fraction:
        """Pass the node's `own` coefficients on to its sources' places in `a`, and return the constant."""
        used = np.flatnonzero(own)
        for term, source in zip(op.terms, node.sources, strict=True):
            rows, columns, weights = entries(term, term.weights.exact, used)
            np.add.at(a[self.claim.spans[source]], columns, own[rows] * weights)
        runtime = 0 if op.execution == Rounding() else np.abs(own[used]) @ as_fractions(self.noise[node.id][0, used])
        return own[used] @ op.bias.exact[used] - runtime


def _exact_least_of_sum(a: Array, low: Floats, high: Floats) -> Fraction:
    return sum((a[i] * Fraction((low if a[i] > 0 else high)[i]) for i in np.flatnonzero(a)), Fraction(0))


def gamma_of(claim: Claim) -> float:
    """The relative allowance for rounding, as the top of this file explains it."""
    longest = sum(int(block.longest_sum) for blocks in claim.blocks.values() for block in blocks)
    return 4 * (claim.slot_count + longest + 16) * EPSILON
