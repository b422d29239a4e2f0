"""What each step of a proof means. Every rule replaces a case by cases that cover it, or bounds it from below.

A case is a set of inputs: those at which a clause holds and every element is within its interval. The first is the
whole query, and the claim is proved when none is left.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import numpy as np

from relucid.checker.arithmetic import VARIANTS, Cases, Enclosure, gamma_of
from relucid.checker.claim import Claim, Clause, Rejected, pieces_of
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.budget import Budget
from relucid.core.rounding import TINY, lower_or_unknown
from relucid.formats.certificate import Kind, Proof
from relucid.graph.graph import INPUT, Node

_BATCH_CELLS, _CHUNK_CELLS = 2**18, 2**14
_BYTES_PER_CELL = 64
_LEAST_CHUNK = 64
_FEW_MARGINS = 16


def whole_query(claim: Claim) -> Cases:
    ends = np.full((1, claim.element_count), np.inf)
    may_win = np.ones((1, claim.slot_count - claim.element_count), bool)
    case = Cases(-ends, ends, may_win, np.zeros(1, np.intp), np.zeros(1, np.intp))
    for node, op in claim.pools:
        case.winners(claim, node)[:] = op.distinct
    return assuming(claim, case, claim.goal)


def assuming(claim: Claim, cases: Cases, clause: Clause) -> Cases:
    """A copy of a single case, with what the clause says of the margins and of single inputs."""
    cases = cases.take(np.zeros(1, np.intp))
    cases.narrow((0, claim.margins.start + clause.margins), -np.inf, 0.0)
    for index, is_upper, limit in filter(None, map(claim.limits.get, clause.margins.tolist())):
        if is_upper:
            cases.high[0, index] = min(cases.high[0, index], limit)
        else:
            cases.low[0, index] = max(cases.low[0, index], limit)
    return cases


class Checker:
    """Follows a proof of a claim, and raises Rejected unless it leaves no case.

    `caution` multiplies the allowance for rounding, so that a writer leaves room for other orders of summing.
    """

    def __init__(self, claim: Claim, proof: Proof, budget: Budget, caution: float = 1.0) -> None:
        self.claim, self.proof, self.budget, self.gamma = claim, proof, budget, caution * gamma_of(claim)
        self._width = claim.slot_count + sum(op.groups.size * op.groups.shape[1] for _, op in claim.pools)
        self._batch = max(_BATCH_CELLS // self._width, 1)

    def check(self) -> None:
        for _, cases in self.unproved(self.claim.goal, whole_query(self.claim)):
            raise Rejected(f"step {cases.step[0]} does not rule out its case")

    def unproved(self, clause: Clause, cases: Cases) -> Iterator[tuple[Clause, Cases]]:
        for own, leaves, bounds in self._leaves(clause, cases, None):
            if not (bounds > 0).all():
                yield own, leaves.take(~(bounds > 0))

    def _leaves(
        self, clause: Clause, cases: Cases, aims: tuple[Indices, Floats] | None
    ) -> Iterator[tuple[Clause, Cases, Floats]]:
        """Follow the proof. A leaf's bound is on its case's aim, a multiple of an element; with no aims, on zero."""
        waiting = [iter([(clause, cases)])]
        while waiting:
            if (start := next(waiting[-1], None)) is None:
                waiting.pop()
                continue
            clause, stack = start[0], [start[1]]
            for kind, cases in self._batches(clause, stack):
                if kind == Kind.LEAF:
                    yield clause, cases, self._leaf(cases, aims)
                elif kind == Kind.EXACT:
                    yield clause, cases, np.array([self._exact(clause, one) for one in cases.singly()])
                elif kind == Kind.CASES:
                    waiting += (self._cases(clause, one) for one in cases.singly())
                elif kind == Kind.LEMMAS:
                    _require(aims is None, "a lemma has lemmas of its own")
                    stack += (self._lemmas(clause, one) for one in cases.singly())
                elif kind == Kind.BOUND:
                    stack.append(self._bound(clause, cases))
                elif kind == Kind.SPLIT:
                    stack.append(self._split(cases))
                else:
                    stack.append(self._split_pool(cases))

    def _batches(self, clause: Clause, stack: list[Cases]) -> Iterator[tuple[int, Cases]]:
        """Use up a stack that grows meanwhile. A batch has steps of one kind. Only empty cases are dropped."""
        while stack:
            self.budget.check()
            self.budget.require(_BYTES_PER_CELL * self._width + 2 * sum(each.low.nbytes for each in stack))
            parts = [stack.pop()]
            while stack and sum(map(len, parts)) < self._batch:
                parts.append(stack.pop())
            cases = Cases.join(parts)
            kinds, is_left = self.proof.steps["kind"][cases.step], ~cases.is_empty
            if not is_left.any():
                continue
            kind, most = int(kinds[is_left].min()), 2 * self._batch
            if kind == Kind.BOUND:
                cells = len(self._to_bound(clause)) * self.claim.inputs.stop
                self.budget.require(_BYTES_PER_CELL * cells)
                most = 2 * _BATCH_CELLS // (self._width + cells) + 1
            is_taken = is_left & (kinds == kind)
            is_taken &= np.cumsum(is_taken) <= most
            if (is_left & ~is_taken).any():
                stack.append(cases.take(is_left & ~is_taken))
            yield kind, cases if is_taken.all() else cases.take(is_taken)

    def _halves(self, cases: Cases) -> tuple[Cases, Indices]:
        """Each case twice, at its two children; and the element that it is split on."""
        elements, halves = self.proof.steps["subject"][cases.step], Cases.join([cases, cases])
        _require((elements < self.claim.element_count).all(), "a step names an element that the network lacks")
        halves.step[:] = self.proof.first_child[halves.step] + np.repeat([0, 1], len(cases))
        return halves, elements

    def _split(self, cases: Cases) -> Cases:
        """An element is at most the cut, or at least the cut."""
        (halves, elements), rows = self._halves(cases), np.arange(len(cases))
        halves.narrow((rows, elements), -np.inf, self.proof.steps["cut"][cases.step])
        halves.narrow((rows + len(cases), elements), self.proof.steps["cut"][cases.step], np.inf)
        return halves

    def _split_pool(self, cases: Cases) -> Cases:
        """A pool's winner is among the listed candidates, or among its others."""
        (halves, elements), (owners, slots, _) = self._halves(cases), self.proof.entries(cases.step)
        unit_of = np.full(self.claim.slot_count + 1, -1)
        for node, op in self.claim.pools:
            first = self.claim.spans[node.id].start
            unit_of[self.claim.arguments[node.id]] = np.repeat(first + np.arange(node.size), op.groups.shape[1])
        _require((unit_of.take(slots, mode="clip") == elements[owners]).all(), "a candidate is not its pool's")
        is_listed = np.zeros(cases.may_win.shape, bool)
        is_listed[owners, slots - self.claim.element_count] = True
        halves.may_win[: len(cases)] &= is_listed | (unit_of[self.claim.element_count : -1] != elements[:, None])
        halves.may_win[len(cases) :] &= ~is_listed
        return halves

    def _cases(self, clause: Clause, case: Cases) -> Iterator[tuple[Clause, Cases]]:
        """One option of a disjunction holds."""
        number, children = self.proof.steps[["subject", "children"]][case.step[0]].tolist()
        fits = number < len(clause.disjunctions) and children == len(clause.disjunctions[number])
        _require(fits, "its cases are not those of the query")
        for rank, option in enumerate(clause.disjunctions[number]):
            child = assuming(self.claim, case, option)
            child.step[:] = self.proof.first_child[case.step] + rank
            yield clause.choosing(number, option), child

    def _lemmas(self, clause: Clause, case: Cases) -> Cases:
        """Each child but the last bounds an element, or its negation, by the least of its leaves' bounds."""
        (_, elements, places), first = self.proof.entries(case.step), self.proof.first_child[case.step[0]]
        signs, count = np.where(self.proof.values[places] > 0, 1.0, -1.0), len(elements)
        _require((elements < self.claim.element_count).all(), "a step names an element that the network lacks")
        least = np.full(count, np.inf)
        for at in range(0, count, self._batch):
            own = np.arange(at, min(at + self._batch, count))
            copies = case.take(np.zeros_like(own))
            copies.step[:], copies.aim[:] = first + own, own
            for _, leaves, bounds in self._leaves(clause, copies, (elements, signs)):
                np.minimum.at(least, leaves.aim, bounds)
        np.maximum.at(case.low[0], elements[signs > 0], least[signs > 0])
        np.minimum.at(case.high[0], elements[signs < 0], -least[signs < 0])
        case.step[:] = first + count
        return case

    def _relaxed(self, cases: Cases) -> Enclosure:
        relaxation = Enclosure(self.claim, cases, self.gamma)
        for node in self.claim.graph.nodes:
            relaxation.add(node)
        return relaxation

    def _multipliers(self, cases: Cases) -> tuple[Indices, Indices, Indices]:
        owners, slots, places = self.proof.entries(cases.step)
        _require((slots < self.claim.slot_count).all(), "a step names a slot that the network lacks")
        return owners, slots, places

    def _leaf(self, cases: Cases, aims: tuple[Indices, Floats] | None) -> Floats:
        """The aim is (aim + m.e) - m.e, for multipliers m on the elements e. The intervals bound the second term."""
        claim, relaxation, rows = self.claim, self._relaxed(cases), np.arange(len(cases))
        owners, slots, places = self._multipliers(cases)
        stated = np.full((len(cases), claim.slot_count), np.nan)
        stated[:, : claim.element_count] = 0
        stated[owners, slots] = self.proof.values[places]
        a = stated[:, : claim.element_count]
        used = np.nonzero(a)
        terms = -a[used] * np.where(a[used] > 0, cases.high[used], cases.low[used])
        total = np.bincount(used[0], terms - self.gamma * np.abs(terms), len(cases))
        if aims:
            a[rows, aims[0][cases.aim]] += aims[1][cases.aim]
        pending = {node: a[:, span] for node, span in claim.spans.items()}
        bounds = lower_or_unknown(total + relaxation.least(pending, rows, stated))
        return np.where(cases.is_empty, np.inf, bounds)

    def _exact(self, clause: Clause, case: Cases) -> float:
        """Infinity if the case is empty. A bound of zero shows that if a strict comparison has a positive weight."""
        relaxation, (_, slots, places) = self._relaxed(case), self._multipliers(case)
        if case.is_empty[0]:
            return np.inf
        multipliers = np.zeros(self.claim.slot_count, object)
        multipliers[slots] = [self.proof.rationals[place] for place in places]
        weights, highest = multipliers[self.claim.margins], case.high[0, self.claim.margins]
        is_strict = any(self.claim.comparisons[m].strict and weights[m] > 0 and highest[m] == 0 for m in clause.margins)
        try:
            bound = relaxation.exact_least(multipliers)
        except OverflowError:
            return -np.inf
        return np.inf if bound > 0 or (bound == 0 and is_strict) else -np.inf

    def _to_bound(self, clause: Clause) -> Indices:
        """The clause's margins, but for those that the box has already."""
        return np.setdiff1d(clause.mentioned, clause.margins[self.claim.is_limit[clause.margins]], True)

    def _bound(self, clause: Clause, cases: Cases) -> Cases:
        """Bound every node anew, and shrink the inputs' box to where the clause can hold."""
        claim, rounds = self.claim, int(self.proof.steps["subject"][cases.step].max())
        margins = self._to_bound(clause)
        relaxation = Enclosure(claim, cases, self.gamma, VARIANTS if len(margins) <= _FEW_MARGINS else 1)
        tight = {INPUT}  # nodes that intervals bound as well as anything does
        for node in claim.graph.nodes:
            if node.id in claim.arguments and node.sources[0] not in tight:
                self._tighten(relaxation, node)
            relaxation.add(node)
            activates_a_tight_node = node.op.as_pieces and node.sources[0] in tight
            if node.sources == (INPUT,) or activates_a_tight_node:
                tight.add(node.id)
        if len(margins):
            self._clip_inputs(relaxation, clause, margins, rounds)
        cases.step[:] = self.proof.first_child[cases.step]
        return cases

    def _chunks(self, node: int, elements: Indices, signs: Floats) -> Iterator[tuple[slice, dict[int, Floats]]]:
        """Rows of coefficients that each pick one of the node's elements with a sign, a few at a time."""
        size = max(_CHUNK_CELLS // max(self.claim.graph.sizes.values()), _LEAST_CHUNK)
        for at in range(0, len(elements), size):
            self.budget.check()
            own = slice(at, at + size)
            a = np.zeros((len(elements[own]), self.claim.graph.sizes[node]))
            a[np.arange(len(a)), elements[own]] = signs[own]
            yield own, {node: a}

    def _tighten(self, relaxation: Enclosure, node: Node) -> None:
        """Bound the arguments whose phases are open by back-substitution."""
        (source,) = node.sources
        low, high = relaxation.ends(source)
        is_open = np.zeros(low.shape, bool)
        if pool := node.op.as_maximum:
            lows, highs, may_win = relaxation.candidates(node, pool)
            rivals = may_win & (highs > lows.max(axis=2, keepdims=True))
            rows, units, places = np.nonzero(rivals & (rivals.sum(axis=2, keepdims=True) > 1))
            is_open[rows, pool.groups[units, places]] = True
        else:
            for point in pieces_of(node).breakpoints:
                is_open |= (low < point) & (point < high)
        rows, elements = (np.repeat(each, 2) for each in np.nonzero(is_open))
        least = np.empty(len(rows))
        for own, pending in self._chunks(source, elements, np.tile([1.0, -1.0], len(rows) // 2)):
            least[own] = lower_or_unknown(relaxation.least(pending, rows[own]))
        relaxation.cases.narrow((rows[::2], self.claim.spans[source].start + elements[::2]), least[::2], -least[1::2])

    def _clip_inputs(self, relaxation: Enclosure, clause: Clause, margins: Indices, rounds: int) -> None:
        """Bound the margins by planes in the inputs, and shrink each box to where those planes allow the clause."""
        cases, last = relaxation.cases, self.claim.graph.last
        shape = len(margins), relaxation.variants, len(cases)
        rows, elements = np.tile(np.arange(shape[1] * shape[2]), shape[0]), np.repeat(margins, shape[1] * shape[2])
        parts = [relaxation.pull(a, rows[own]) for own, a in self._chunks(last, elements, np.ones(len(rows)))]
        slopes, constants = (np.concatenate(each).reshape(*shape, -1) for each in zip(*parts, strict=True))
        low, high = relaxation.ends(INPUT)
        least = lower_or_unknown(constants[..., 0] + np.minimum(slopes * low, slopes * high).sum(axis=3))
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


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise Rejected(fault)
