"""What each step of a proof means. Every rule replaces a case by cases that cover it, or bounds it from below.

A case is a set of inputs: those at which a clause holds and every element is within its interval. The first is the
whole query, and the claim is proved when none is left.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from relucid.checker import codes
from relucid.checker.arithmetic import Cases, Enclosure, gamma_of
from relucid.checker.backwards import narrow_backwards
from relucid.checker.cells import narrow_to_cells
from relucid.checker.claim import Claim, Clause
from relucid.checker.clipping import Clipping
from relucid.checker.exact_centres import ExactCentres
from relucid.checker.forwards import narrow_forwards
from relucid.checker.leaves import Aims, leaf_bounds
from relucid.checker.many_boxes import LightClaim
from relucid.checker.narrowing import Narrowing
from relucid.checker.node_rule import COUNTABLE, Rejected, require
from relucid.checker.nogoods import Assumed, assumed_by, cases_of
from relucid.core.arrays import Floats, Indices
from relucid.core.budget import Budget
from relucid.formats.certificate import Kind, Proof
from relucid.parallel.threads import side_by_side, thread_pools

Outcome = TypeVar("Outcome")

# A thread takes one piece of a batch at a time. The pieces are the same on any number of cores, and so is the result.
_PIECE_CELLS, _PIECES = 2**18, 4
_COVER_CELLS, _PIECES_OF_A_COVER = 2**19, 32  # more, since its leaves need no planes and no cases pile up there
_BYTES_PER_CELL, _BYTES_PER_WAITING_CELL, _BYTES_PER_ENTRY = 64, 32, 32
# Batches are taken in this order, so that the costly steps wait until theirs is full.
_ORDER = (
    Kind.NOGOOD,
    Kind.CASES,
    Kind.BOXES,
    Kind.SPLIT,
    Kind.WHOLE,
    Kind.POOL,
    Kind.TIES,
    Kind.LEMMAS,
    Kind.COVER,
    Kind.EXACT,
    Kind.UNSATURATED,
    Kind.CODES,
    Kind.CELLS,
    Kind.LEAF,
    Kind.CLIP,
    Kind.BOUND,
    Kind.BACKWARDS,
    Kind.FORWARDS,
    Kind.EXACT_CENTRES,
    Kind.TRANSFORMER,
)
_RANKS = np.argsort(_ORDER)
_MOST_WAITING = 256  # cases of a later kind for each that is taken, since those that wait are copied every time
_ENTRIES_PER_SLOT = 4  # a step needs at most three, and only repeats can make it list more


def whole_query(claim: Claim) -> Cases:
    low, high = claim.input_ends
    return assuming(claim, Cases.on_boxes(claim, low[None], high[None], np.zeros(1, np.intp)), claim.goal)


def assuming(claim: Claim, cases: Cases, clause: Clause) -> Cases:
    """A copy of a single case, with what the clause says of the margins and of single inputs."""
    cases = cases.take(np.zeros(1, np.intp))
    cases.narrow((0, claim.margins.start + clause.margins), -np.inf, 0.0)
    claim.limit_inputs(clause, cases.low[0], cases.high[0])
    return cases


class Checker:
    """Follows a proof of a claim, and raises Rejected unless it leaves no case.

    `caution` multiplies the allowance for rounding, so that a writer leaves room for other orders of summing.
    """

    def __init__(self, claim: Claim, proof: Proof, budget: Budget, caution: float = 1.0) -> None:
        self.claim, self.proof, self.budget, self.gamma = claim, proof, budget, caution * gamma_of(claim)
        self._width = claim.slot_count + sum(op.groups.size * op.groups.shape[1] for _, op in claim.pools)
        self._narrowing = Narrowing(claim, self.gamma, budget, int((proof.steps["kind"] == Kind.BOUND).sum()))
        self._caution = caution
        self._piece, self._spare_cores = max(_PIECE_CELLS // self._width, 1), threading.Semaphore(budget.cores - 1)
        self._batch = max(_PIECES * _PIECE_CELLS // self._width, 1)
        self._followed = 0

    def check(self) -> None:
        # Any number of steps may list the same entries, which would take time quadratic in the file's size.
        steps, most = self.proof.steps, _ENTRIES_PER_SLOT * self.claim.slot_count
        listed = steps["count"].sum(dtype=np.int64, where=steps["kind"] != Kind.COVER)
        require(listed <= len(self.proof.slots) + most * len(steps), "its steps list too many entries")
        for _, cases in self.unproved(self.claim.goal, whole_query(self.claim)):
            raise Rejected(f"step {cases.step[0]} does not rule out its case")

    def unproved(self, clause: Clause, cases: Cases) -> Iterator[tuple[Clause, Cases]]:
        for own, leaves, bounds in self._leaves(iter([(clause, cases)]), None):
            if not (bounds > 0).all():
                yield own, leaves.take(~(bounds > 0))

    def _leaves(
        self, starts: Iterator[tuple[Clause, Cases]], aims: Aims | None, clipping: Clipping | None = None
    ) -> Iterator[tuple[Clause, Cases, Floats]]:
        """Follow the proof. A leaf's bound is on its case's aim, a multiple of an element; with no aims, on zero."""
        waiting = [starts]
        while waiting:
            if (start := next(waiting[-1], None)) is None:
                waiting.pop()
                continue
            self.budget.require(_BYTES_PER_WAITING_CELL * self._width * len(waiting))
            clause, stack = start[0], [start[1]]
            for kind, cases in self._batches(clause, stack):
                require(kind != Kind.NOGOOD, "a nogood has no cover")
                if kind == Kind.LEAF:
                    bounds = self._in_pieces(partial(self._leaf, cases, aims), len(cases), self._piece)
                    yield clause, cases, np.concatenate(bounds)
                elif kind == Kind.EXACT:
                    yield clause, cases, np.array([self._exact(clause, one) for one in cases.singly()])
                elif kind == Kind.COVER:
                    waiting += (self._covers(clause, one, one.step, one.aim, aims) for one in cases.singly())
                elif kind == Kind.CODES:
                    yield clause, cases, np.array(self._in_pieces(partial(self._codes, clause, cases), len(cases), 1))
                elif kind == Kind.UNSATURATED:
                    closed = [codes.is_unsaturated(self.claim, one, self.gamma) for one in cases.singly()]
                    yield clause, cases, np.where(closed, np.inf, -np.inf)
                elif kind == Kind.CELLS:
                    stack += self._in_pieces(partial(self._cells, clause, cases), len(cases), 1)
                elif kind == Kind.TIES:
                    stack += (self._ties(clause, one) for one in cases.singly())
                elif kind in (Kind.CASES, Kind.BOXES):
                    waiting += (self._cases(clause, one) for one in cases.singly())
                elif kind == Kind.LEMMAS:
                    require(aims is None, "a lemma has lemmas of its own")
                    stack += (self._lemmas(clause, one) for one in cases.singly())
                elif kind == Kind.CLIP and clipping:
                    stack.append(self._clip(cases, clipping))
                elif kind == Kind.CLIP:
                    for one in cases.singly():
                        whole = Enclosure.of_all_nodes(self.claim, one.take(np.zeros(1, np.intp)), self.gamma)
                        yield from self._leaves(iter([(clause, one)]), aims, Clipping(self.proof, whole, self.budget))
                elif kind == Kind.BOUND:
                    stack.append(self._bound(clause, cases))
                elif kind in (Kind.FORWARDS, Kind.EXACT_CENTRES, Kind.TRANSFORMER, Kind.BACKWARDS):
                    stack.append(self._passed(clause, cases, kind))
                elif kind == Kind.SPLIT:
                    stack.append(self._split(cases))
                elif kind == Kind.WHOLE:
                    stack.append(self._split_integers(cases))
                else:
                    stack.append(self._split_pool(cases))

    def _batches(self, clause: Clause, stack: list[Cases]) -> Iterator[tuple[int, Cases]]:
        """Use up a stack that grows meanwhile. A batch has steps of one kind. Only empty cases are dropped."""
        while stack:
            self.budget.check()
            self.budget.require(_BYTES_PER_CELL * self._width + 2 * sum(each.low.nbytes for each in stack))
            parts, count = list[Cases](), 0
            while stack and count < self._batch:
                parts.append(stack.pop())
                count += len(parts[-1])
            cases = Cases.join(parts)
            kinds, is_left = self.proof.steps["kind"][cases.step], ~cases.is_empty
            if not is_left.any():
                continue
            counts = np.bincount(_RANKS[kinds[is_left]])
            kind = _ORDER[(counts * _MOST_WAITING >= counts.max()).argmax()]
            is_taken = is_left & (kinds == kind)
            is_taken &= np.cumsum(is_taken) <= self._batch
            if (is_left & ~is_taken).any():
                stack.append(cases.take(is_left & ~is_taken))
            self._require_room_for_entries(cases.step[is_taken])
            self._followed = min(self._followed + int(is_taken.sum()), len(self.proof.steps))  # for the progress alone
            self.budget.on_stage(f"checking step {self._followed:,} of {len(self.proof.steps):,}")
            yield kind, cases if is_taken.all() else cases.take(is_taken)

    def _halves(self, cases: Cases) -> tuple[Cases, Indices]:
        """Each case twice, at its two children; and the element that it is split on."""
        elements, halves = self.proof.steps["subject"][cases.step], Cases.join([cases, cases])
        require((elements < self.claim.element_count).all(), "a step names an element that the network lacks")
        is_a_number = cases.are_numbers(self.claim, np.arange(len(cases)), elements)
        require(is_a_number.all(), "a step splits an element that may be undefined")
        halves.step[:] = self.proof.first_child[halves.step] + np.repeat([0, 1], len(cases))
        return halves, elements

    def _split(self, cases: Cases) -> Cases:
        """An element is at most the cut, or at least the cut."""
        (halves, elements), rows = self._halves(cases), np.arange(len(cases))
        halves.narrow((rows, elements), -np.inf, self.proof.steps["cut"][cases.step])
        halves.narrow((rows + len(cases), elements), self.proof.steps["cut"][cases.step], np.inf)
        return halves

    def _split_integers(self, cases: Cases) -> Cases:
        """An element that is always an integer is at most the cut's floor, or at least the next integer."""
        (halves, elements), rows = self._halves(cases), np.arange(len(cases))
        cuts = np.floor(self.proof.steps["cut"][cases.step])
        require(self.claim.is_whole[elements].all(), "a step takes an element for an integer that need not be one")
        require((np.abs(cuts) < COUNTABLE).all(), "a cut between integers is too large")
        halves.narrow((rows, elements), -np.inf, cuts)
        halves.narrow((rows + len(cases), elements), cuts + 1, np.inf)
        return halves

    def _split_pool(self, cases: Cases) -> Cases:
        """A pool's winner is among the listed candidates, or among its others."""
        (halves, elements), (owners, slots, _) = self._halves(cases), self.proof.entries(cases.step)
        unit_of = np.full(self.claim.slot_count + 1, -1)
        for node, op in self.claim.pools:
            first = self.claim.spans[node.id].start
            unit_of[self.claim.arguments[node.id]] = np.repeat(first + np.arange(node.size), op.groups.shape[1])
        require((unit_of.take(slots, mode="clip") == elements[owners]).all(), "a candidate is not its pool's")
        is_listed = np.zeros(cases.may_win.shape, bool)
        is_listed[owners, slots - self.claim.element_count] = True
        halves.may_win[: len(cases)] &= is_listed | (unit_of[self.claim.element_count : -1] != elements[:, None])
        halves.may_win[len(cases) :] &= ~is_listed
        return halves

    def _cases(self, clause: Clause, case: Cases) -> Iterator[tuple[Clause, Cases]]:
        """One option of a disjunction holds."""
        number, children = self.proof.steps[["subject", "children"]][case.step[0]].tolist()
        fits = number < len(clause.disjunctions) and children == len(clause.disjunctions[number])
        require(fits, "its cases are not those of the query")
        options, first = clause.disjunctions[number], self.proof.first_child[case.step[0]]
        is_boxes = self.proof.steps["kind"][case.step[0]] == Kind.BOXES
        listed = np.unique(self.proof.entries(case.step)[1]) if is_boxes else np.zeros(0, np.intp)
        require((listed < children).all(), "its cases are not those of the query")
        for rank in np.delete(np.arange(children), listed).tolist():
            child = assuming(self.claim, case, options[rank])
            child.step[:] = first + rank
            yield clause.choosing(number, options[rank]), child
        if len(listed):
            clauses = [clause.choosing(number, options[rank]) for rank in listed]
            for box in self._light.boxes_left(case, clauses, first + listed, self._split):
                child = assuming(self.claim, case, clauses[box.aim[0]])
                child.narrow((0, self.claim.inputs), box.low[0], box.high[0])
                child.step[:] = box.step
                yield clauses[box.aim[0]], child

    @cached_property
    def _light(self) -> LightClaim:
        return LightClaim(self.claim, self.proof, self._caution, self.budget, self._in_pieces)

    def _passed(self, clause: Clause, cases: Cases, kind: int) -> Cases:
        """Narrow the intervals by a pass, and keep the cases in which the clause may still hold."""
        basis = self.proof, self._caution, self.budget
        if kind == Kind.EXACT_CENTRES:
            for case in cases.singly():
                ExactCentres(self.claim, case, 0, self._caution, self.budget).narrow(set())
        elif kind == Kind.TRANSFORMER:
            from relucid.checker.transformers import WholeRowsPass

            for case in cases.singly():
                WholeRowsPass(self.claim, case, self.gamma, self.budget).narrow()
        elif kind == Kind.FORWARDS:
            self._in_pieces(lambda rows: narrow_forwards(self.claim, cases.take(rows), *basis), len(cases), self._piece)
        else:
            for case in cases.singly():
                narrow_backwards(self.claim, case, *basis, self._spare_cores)
        cases.step[:] = self.proof.first_child[cases.step]
        return cases.take(clause.holds_at(~(cases.low[:, self.claim.margins].T > 0)))

    def _lemmas(self, clause: Clause, case: Cases) -> Cases:
        """Each child but the last bounds an element, or its negation, by the least of its leaves' bounds."""
        (_, elements, places), first = self.proof.entries(case.step), self.proof.first_child[case.step[0]]
        signs, count = np.where(self.proof.values[places] > 0, 1.0, -1.0), len(elements)
        require((elements < self.claim.element_count).all(), "a step names an element that the network lacks")
        aims, least = Aims(elements, signs, []), np.full(count, np.inf)
        for _, leaves, bounds in self._leaves(self._starts_of_lemmas(clause, case, aims), aims):
            np.minimum.at(least, leaves.aim, bounds)
        for own, bounds in aims.bounds:
            np.minimum.at(least, own, bounds)
        np.maximum.at(case.low[0], elements[signs > 0], least[signs > 0])
        np.minimum.at(case.high[0], elements[signs < 0], -least[signs < 0])
        case.step[:] = first + count
        return case

    def _codes(self, clause: Clause, cases: Cases, row: slice) -> float:
        return np.inf if codes.has_no_code(self.claim, clause, cases.take(row), self.gamma, self.budget) else -np.inf

    def _cells(self, clause: Clause, cases: Cases, row: slice) -> Cases:
        case = cases.take(row)
        first_code, most = self.proof.steps[["subject", "cut"]][case.step[0]].tolist()
        narrow_to_cells(self.claim, clause, case, first_code, most, self.gamma, self.budget)
        case.step[:] = self.proof.first_child[case.step]
        return case

    def _ties(self, clause: Clause, case: Cases) -> Cases:
        codes.settle_ties(self.claim, clause, case, np.unique(self.proof.entries(case.step)[1]))
        case.step[:] = self.proof.first_child[case.step]
        return case

    def _starts_of_lemmas(self, clause: Clause, case: Cases, aims: Aims) -> Iterator[tuple[Clause, Cases]]:
        """Those lemmas that begin with a `COVER` share one enclosure."""
        numbers = np.arange(len(aims.elements))
        steps = self.proof.first_child[case.step[0]] + numbers
        is_cover = self.proof.steps["kind"][steps] == Kind.COVER
        others = numbers[~is_cover]
        for at in range(0, len(others), self._batch):
            own = others[at : at + self._batch]
            copies = case.take(np.zeros_like(own))
            copies.step[:], copies.aim[:] = steps[own], own
            yield clause, copies
        if is_cover.any():
            yield from self._covers(clause, case, steps[is_cover], numbers[is_cover], aims)

    def _covers(
        self, clause: Clause, case: Cases, covers: Indices, own_aims: Indices, aims: Aims | None
    ) -> Iterator[tuple[Clause, Cases]]:
        """The cases that some `COVER`s of one case leave, after their leaves have been tried on that case's planes."""
        assumed = assumed_by(self.proof, covers, own_aims, self.budget)
        enclosure = Enclosure.of_all_nodes(self.claim, case, self.gamma)
        if case.is_empty[0]:
            return
        piece = max(_COVER_CELLS // self._width, 1)
        for at in range(0, len(assumed.steps), size := _PIECES_OF_A_COVER * piece):
            some = assumed.take(slice(at, at + size))
            work = partial(self._left_of, some, enclosure, aims)
            if len(left := Cases.join(self._in_pieces(work, len(some.steps), piece))):
                yield clause, left

    def _left_of(self, assumed: Assumed, enclosure: Enclosure, aims: Aims | None, rows: slice) -> Cases:
        """In a lemma, a leaf's bound on the shared planes is final. Elsewhere, one that fails gets its own planes."""
        some = assumed.take(rows)
        self._require_room_for_entries(np.append(some.steps, self.proof.first_child[some.steps]))
        cases = cases_of(self.claim, self.proof, enclosure.cases, some)
        is_closed = self.proof.steps["kind"][cases.step] == Kind.LEAF
        if is_closed.any():
            leaves = cases if is_closed.all() else cases.take(is_closed)
            bounds = leaf_bounds(self.proof, leaves, aims, enclosure)
            if aims:
                aims.bounds.append((leaves.aim, bounds))
            else:
                is_closed[is_closed] = bounds > 0
        return cases.take(~is_closed)

    def _in_pieces(self, work: Callable[[slice], Outcome], count: int, size: int) -> list[Outcome]:
        """What `work` gives for slices of `count` rows, of at most `size` rows each."""

        def in_time(rows: slice) -> Outcome:
            self.budget.check()
            return work(rows)

        if count <= size:
            return [work(slice(None))]
        size = math.ceil(count / math.ceil(count / size))
        pieces = [slice(at, at + size) for at in range(0, count, size)]
        most_threads = self.budget.memory // (_BYTES_PER_CELL * max(_PIECE_CELLS, self._width))
        # BLAS's own threads would compete with these.
        with thread_pools().limit(limits=1, user_api="blas") if self.budget.cores > 1 else nullcontext():
            return side_by_side(in_time, pieces, self._spare_cores, most_threads)

    def _require_room_for_entries(self, steps: Indices) -> None:
        """Any number of steps may list the same entries, so the file's size is no limit."""
        self.budget.require(_BYTES_PER_ENTRY * int(self.proof.steps["count"][steps].sum(dtype=np.int64)))

    def _leaf(self, cases: Cases, aims: Aims | None, rows: slice) -> Floats:
        cases = cases.take(rows)
        return leaf_bounds(self.proof, cases, aims, Enclosure.of_all_nodes(self.claim, cases, self.gamma))

    def _exact(self, clause: Clause, case: Cases) -> float:
        """Infinity if the case is empty. A bound of zero shows that if a strict comparison has a positive weight."""
        relaxation = Enclosure.of_all_nodes(self.claim, case, self.gamma)
        _, slots, places = self.proof.entries(case.step)
        require((slots < self.claim.slot_count).all(), "a step names a slot that the network lacks")
        if case.is_empty[0]:
            return np.inf
        # A runtime's NaN need not respect an interval with one end: MaxPool turns it into the lowest float.
        used = slots[slots < self.claim.margins.start]
        if self.claim.network.arithmetic != "real" and not case.are_numbers(self.claim, 0 * used, used).all():
            return -np.inf
        multipliers = np.zeros(self.claim.slot_count, object)
        multipliers[slots] = [self.proof.rationals[place] for place in places]
        weights, highest = multipliers[self.claim.margins], case.high[0, self.claim.margins]
        is_strict = any(self.claim.comparisons[m].strict and weights[m] > 0 and highest[m] == 0 for m in clause.margins)
        try:
            bound = relaxation.exact_least(multipliers)
        except OverflowError:
            return -np.inf
        return np.inf if bound > 0 or (bound == 0 and is_strict) else -np.inf

    def _clip(self, cases: Cases, clipping: Clipping) -> Cases:
        self._in_pieces(lambda rows: clipping.apply(cases.take(rows)), len(cases), self._piece)
        cases.step[:] = self.proof.first_child[cases.step]
        return cases

    def _bound(self, clause: Clause, cases: Cases) -> Cases:
        rounds = int(self.proof.steps["subject"][cases.step].max())
        cells = len(self._narrowing.margins_of(clause)) * self.claim.inputs.stop
        self.budget.require(_BYTES_PER_CELL * cells)
        size = _PIECE_CELLS // (self._width + cells) + 1
        self._in_pieces(lambda rows: self._narrowing.apply(clause, cases.take(rows), rounds), len(cases), size)
        cases.step[:] = self.proof.first_child[cases.step]
        return cases
