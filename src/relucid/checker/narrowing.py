"""The step `BOUND`: back-substitution narrows the intervals of some cases, and then the inputs' box shrinks."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache

import numpy as np

from relucid.checker.activations import VARIANTS
from relucid.checker.arithmetic import Cases, Enclosure
from relucid.checker.claim import Claim, Clause
from relucid.checker.moves import InMoves
from relucid.checker.sums import EnclosedAffine
from relucid.checker.twins import follow_twins, pairings
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.rounding import TINY, lower_or_unknown
from relucid.graph.graph import INPUT

_CHUNK_CELLS, _LEAST_CHUNK = 2**15, 64
_FEW_MARGINS = 16
_WORTH_NUMBA, _WORTH_LOOPS = 2**19, 2**14  # elements in all cases; importing Numba takes longer than loading the loops


def _enclosure_for(elements: int) -> type[Enclosure]:
    if elements < (_WORTH_LOOPS if "numba" in sys.modules else _WORTH_NUMBA):
        return Enclosure
    from relucid.checker.compiled import CompiledEnclosure

    return CompiledEnclosure


class Narrowing:
    def __init__(self, claim: Claim, gamma: float, budget: Budget, count: int) -> None:
        """`count` is the number of cases that it is likely to get."""
        self.claim, self.gamma, self.budget = claim, gamma, budget
        self._enclosure = _enclosure_for(count * claim.element_count if count > 1 else 0)
        self._pairings = list(pairings(claim, claim.twins))

    def margins_of(self, clause: Clause) -> Indices:
        """The clause's margins, but for those that the box has already."""
        return np.setdiff1d(clause.mentioned, clause.margins[self.claim.is_limit[clause.margins]], True)

    def apply(self, clause: Clause, cases: Cases, rounds: int) -> None:
        """Bound every node anew, and shrink the inputs' box, up to so many times, to where the clause can hold."""
        for some in cases.singly() if self.claim.ball else [cases]:
            self._narrow(clause, some, rounds)

    def _narrow(self, clause: Clause, cases: Cases, rounds: int) -> None:
        claim, margins = self.claim, self.margins_of(clause)
        relaxation = self._enclosure(claim, cases, self.gamma, VARIANTS if len(margins) <= _FEW_MARGINS else 1)
        in_moves = claim.ball and InMoves(relaxation, claim.ball)
        tight = set() if claim.ball else {INPUT}  # nodes that intervals bound as well as anything does
        for node in claim.graph.nodes:
            if not tight.issuperset(node.sources):
                for source, is_wanted in claim.rules[node.id].worth_tightening(relaxation.known(node)).items():
                    self._tighten(relaxation, source, is_wanted)
                    if in_moves and in_moves.has_planes:
                        self._tighten(in_moves, source, is_wanted)
            relaxation.add(node)
            if in_moves:
                in_moves.add(node)
            activates_a_tight_node = node.op.as_activation and node.sources[0] in tight
            if (node.sources == (INPUT,) and INPUT in tight and not node.op.as_coupled) or activates_a_tight_node:
                tight.add(node.id)
        if in_moves and in_moves.has_planes:
            self._tighten(in_moves, claim.graph.last, np.isin(np.arange(len(claim.comparisons)), margins)[None])
        if len(margins):
            self._clip_inputs(relaxation, clause, margins, rounds)
        if len(margins) and self._pairings and not cases.is_empty.all():
            for pairing in self._pairings:
                follow_twins(relaxation, pairing, self.budget)
            self._clip_inputs(relaxation, clause, margins, rounds)

    def _chunks(
        self, relaxation: Enclosure, node: int, elements: Indices, signs: Floats, rows: Indices
    ) -> Iterator[tuple[slice, dict[int, Floats], Floats | float]]:
        """A few rows at a time: coefficients and a constant that are below one of the node's elements times a sign."""
        size, enclosed = (
            max(_CHUNK_CELLS // max(self.claim.graph.sizes.values()), _LEAST_CHUNK),
            relaxation.nodes.get(node),
        )
        sources = self.claim.nodes[node].sources if enclosed else ()
        is_listed = type(enclosed) is EnclosedAffine and enclosed.has_listed_rows and len(set(sources)) == len(sources)
        if is_listed:  # the node itself is then no part of the pass, however wide it is
            size = max(
                size, _CHUNK_CELLS // max(each for other, each in self.claim.graph.sizes.items() if other < node)
            )
        for at in range(0, len(elements), size):
            self.budget.check()
            own = slice(at, at + size)
            if is_listed:
                assert isinstance(enclosed, EnclosedAffine)
                parts, constant = enclosed.picked(elements[own], signs[own], rows[own])
                yield own, dict(zip(sources, parts, strict=True)), constant
            else:
                a = np.zeros((len(elements[own]), self.claim.graph.sizes[node]))
                a[np.arange(len(a)), elements[own]] = signs[own]
                yield own, {node: a}, 0.0

    def _tighten(self, relaxation: Enclosure, source: int, is_open: Mask) -> None:
        """Bound some of a node's [case, element] by back-substitution."""
        rows, elements = (np.repeat(each, 2) for each in np.nonzero(is_open))
        least = np.empty(len(rows))
        signs = np.tile([1.0, -1.0], len(rows) // 2)
        for own, pending, constant in self._chunks(relaxation, source, elements, signs, rows):
            least[own] = lower_or_unknown(constant + relaxation.least(pending, rows[own]))
        relaxation.cases.narrow((rows[::2], self.claim.spans[source].start + elements[::2]), least[::2], -least[1::2])

    def _clip_inputs(self, relaxation: Enclosure, clause: Clause, margins: Indices, rounds: int) -> None:
        """Bound the margins by planes in the inputs, and shrink each box to where those planes allow the clause."""
        cases, last = relaxation.cases, self.claim.graph.last
        shape = len(margins), relaxation.variants, len(cases)
        rows, elements = np.tile(np.arange(shape[1] * shape[2]), shape[0]), np.repeat(margins, shape[1] * shape[2])
        parts = []
        for own, pending, constant in self._chunks(relaxation, last, elements, np.ones(len(rows)), rows):
            on_inputs, rest = relaxation.pull(pending, rows[own])
            parts.append((on_inputs, constant + rest))
        slopes, constants = (np.concatenate(each).reshape(*shape, -1) for each in zip(*parts, strict=True))
        low, high = relaxation.ends(INPUT)
        least = lower_or_unknown(constants[..., 0] + relaxation.least_on_inputs(slopes, low, high))
        cases.narrow((slice(None), self.claim.margins.start + margins), least.max(axis=1).T, np.inf)
        planes = _Planes(margins, slopes, constants[..., 0], relaxation.ends(last)[0] > 0, self.gamma)
        for _ in range(rounds):
            box = planes.clipped(clause, low, high)
            if np.array_equal(box, (low, high)):
                break
            low[:], high[:] = box


class _Planes:
    """Lower bounds on some margins, [margin, variant, case], that are linear in the inputs and have room to round."""

    def __init__(self, margins: Indices, slopes: Floats, constants: Floats, is_refuted: Mask, gamma: float) -> None:
        self._margins, self._slopes, self._constants = margins, slopes, constants
        self._is_refuted, self._gamma, self._entries = is_refuted, gamma, cache(self._nonzero)

    def _nonzero(self, clause: Clause) -> tuple[Floats, Floats, tuple[Indices, ...]]:
        own = np.flatnonzero(np.isin(self._margins, clause.margins))
        slopes, constants = (table[own].reshape(-1, *table.shape[2:]) for table in (self._slopes, self._constants))
        cells = np.nonzero(slopes != 0)
        return slopes[cells], constants, cells

    def clipped(self, clause: Clause, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """For each case, a box around the points of this box at which the clause can hold."""
        slope, constants, (planes, rows, inputs) = self._entries(clause)
        sums = planes * len(low) + rows
        corner = np.where(slope > 0, low[rows, inputs], high[rows, inputs])
        least = lower_or_unknown(constants.ravel() + np.bincount(sums, slope * corner, constants.size))
        room = -least[sums] / np.abs(slope)
        room += self._gamma * (np.abs(room) + np.abs(corner)) + TINY
        low, high, places = low.copy(), high.copy(), rows * low.shape[1] + inputs
        np.fmin.at(high.reshape(-1), places, np.where(slope > 0, corner + room, np.inf))
        np.fmax.at(low.reshape(-1), places, np.where(slope < 0, corner - room, -np.inf))
        for options in clause.disjunctions:
            lows, highs = np.full(low.shape, np.inf), np.full(low.shape, -np.inf)
            for box in (self.clipped(option, low, high) for option in options):
                lows, highs = np.minimum(lows, box[0]), np.maximum(highs, box[1])
            low, high = lows, highs
        is_empty = (least.reshape(constants.shape) > 0).any(axis=0) | (low > high).any(axis=1)
        is_empty |= self._is_refuted[:, clause.margins].any(axis=1)
        low[is_empty], high[is_empty] = np.inf, -np.inf
        return low, high
