"""From nogoods that rule out every choice of phases, to the step `COVER` that shows it.

The search splits units until some nogood applies, and resolves on the way back (DPLL with backjumping). A nogood is
checked once, however often it applies, and one that the refutation does not need is not checked at all. For the leaves
of an engine's tree, the search finds that tree again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from itertools import count
from typing import NamedTuple, TypeAlias

import numpy as np

from relucid.checker.claim import Claim
from relucid.checker.node_rule import COUNTABLE
from relucid.core.arrays import Array
from relucid.core.budget import Budget
from relucid.formats.certificate import Kind
from relucid.search.proofs.steps import ProofStep, Unit, cut_between


class Nogood(NamedTuple):
    """Multipliers that close every case in which some phases are excluded. Those are bits, as `Refuter` gives them."""

    excluded: int
    slots: Array | None = None
    values: Array | None = None
    needs_rationals: bool = False


class _Split(NamedTuple):
    """Side 0 has the phases in `halves[0]`. `slot` and `cut` are as a `COVER` lists them."""

    slot: int
    cut: float
    halves: tuple[int, int]


class _Derived(NamedTuple):
    """A nogood of the proof. It is resolved from two premises, or else it is assumed, and `leaf` closes its case."""

    number: int  # greater than those of its premises
    literals: frozenset[int]  # the proof lists them only if it is assumed
    premises: tuple[_Derived, ...] = ()
    leaf: Nogood | None = None


# The phases that an engine had excluded where it used a nogood, and that nogood.
Use: TypeAlias = tuple[int, Nogood]
_Path: TypeAlias = tuple[tuple[int, int], ...]  # for each split so far, its unit's bits and the literal
_Call: TypeAlias = tuple[list[Use], int, _Path]


class Refuter:
    """Gives each phase of each unit a bit, so that a set of phases is an integer. It can make several proofs."""

    def __init__(self, claim: Claim, budget: Budget) -> None:
        self.claim, self._budget = claim, budget
        self._starts: dict[Unit, int] = {}
        self._owners: list[tuple[Unit, int]] = []  # for each bit, its unit and all of that unit's bits
        self._splits: dict[tuple[int, int], _Split] = {}
        self._numbers = count()
        self._listed: dict[_Split, int] = {}  # the splits of the proof in hand
        self._assumed: dict[tuple[int, frozenset[int]], _Derived] = {}

    def excluded(self, kept: Mapping[Unit, int]) -> int:
        """The phases that are excluded where these units are kept to these phases."""
        bits = 0
        for unit, phases in kept.items():
            if unit not in self._starts:
                self._starts[unit] = len(self._owners)
                self._owners += [(unit, unit.phases << len(self._owners))] * unit.phases.bit_length()
            bits |= (unit.phases & ~phases) << self._starts[unit]
        return bits

    def proof(self, uses: list[Use]) -> ProofStep:
        """A gap in the nogoods becomes a bare leaf."""
        self._listed, self._assumed = {}, {}
        calls, result = [self._refuted(uses, 0, ())], None
        while calls:  # in place of recursion, which can go too deep
            try:
                calls.append(self._refuted(*calls[-1].send(result)))  # type: ignore[arg-type]
                result = None
            except StopIteration as end:
                calls.pop()
                result = end.value
        assert result
        return self._cover(result)

    def proof_by_learning(self, nogoods: list[Nogood]) -> ProofStep | None:
        """For nogoods that are no tree's leaves, on units with two phases."""
        from relucid.search.proofs.clauses import Learner

        self._listed, given = {}, dict[frozenset[int], _Derived]()
        for nogood in nogoods:
            splits = [self._split(unit, bits, []) for unit, bits in self._units_in(nogood.excluded)]
            literals = frozenset(self._first_literal(each) + bool(each.halves[0] & nogood.excluded) for each in splits)
            given[literals] = _Derived(next(self._numbers), literals, leaf=nogood)
        last = Learner(self._resolvent, self._budget).refutation(given)
        return self._cover(last) if last else None

    def _resolvent(self, first: _Derived, second: _Derived) -> _Derived:
        return _Derived(next(self._numbers), frozenset(), (first, second))

    def _first_literal(self, split: _Split) -> int:
        return 2 * self._listed.setdefault(split, len(self._listed))

    def _refuted(self, uses: list[Use], gone: int, path: _Path) -> Generator[_Call, _Derived, _Derived]:
        """A nogood within `path`, along which the phases `gone` are excluded. The uses have lost those bits."""
        self._budget.check()
        if not uses:
            return _Derived(next(self._numbers), frozenset(literal for _, literal in path), leaf=Nogood(gone))
        left = ~gone
        for _, nogood in uses:
            if not nogood.excluded & left:
                return self._assuming(nogood, path)
        unit, bits = self._unit_to_split(uses)
        split = self._split(unit, bits & left, uses)
        first_literal, premises = self._first_literal(split), []
        for literal, half in enumerate(split.halves, first_literal):
            others = bits & left & ~half
            own = [(excluded & ~others, nogood) for excluded, nogood in uses if half & ~excluded]
            premises.append((yield own, gone | others, (*path, (bits, literal))))
            if literal not in premises[-1].literals:
                return premises[-1]
        literals = (premises[0].literals - {first_literal}) | (premises[1].literals - {first_literal + 1})
        return _Derived(next(self._numbers), literals, tuple(premises))

    def _assuming(self, nogood: Nogood, path: _Path) -> _Derived:
        literals = frozenset(literal for bits, literal in path if bits & nogood.excluded)
        if (key := (id(nogood), literals)) not in self._assumed:
            self._assumed[key] = _Derived(next(self._numbers), literals, leaf=nogood)
        return self._assumed[key]

    def _units_in(self, bits: int) -> Iterator[tuple[Unit, int]]:
        while bits:
            yield (owner := self._owners[bits.bit_length() - 1])
            bits &= ~owner[1]

    def _unit_to_split(self, uses: list[Use]) -> tuple[Unit, int]:
        """Of the units in a shortest use, the one that most uses name. In a tree, all of them name the top split's."""
        named = [excluded for excluded, _ in uses]
        candidates = list(self._units_in(min(named, key=int.bit_count)))
        for owner in candidates:
            if len(candidates) == 1 or all(map(owner[1].__and__, named)):
                return owner
        return max(candidates, key=lambda owner: len(list(filter(owner[1].__and__, named))))

    def _split(self, unit: Unit, whole: int, uses: list[Use]) -> _Split:
        """A split of the phases `whole` that cuts through as few of the uses as it can."""
        first = whole & -whole
        if whole.bit_count() > 2:
            kept = Counter(whole & ~excluded for excluded, _ in uses if excluded & whole)
            halves = _sets_of_candidates(whole, list(kept)) if unit.is_pool(self.claim) else _lower_runs(whole)
            first = min(halves, key=lambda half: sum(n for each, n in kept.items() if each & half and each & ~half))
        if (whole, first) not in self._splits:
            self._splits[whole, first] = self._split_off(unit, whole, first)
        return self._splits[whole, first]

    def _split_off(self, unit: Unit, whole: int, first: int) -> _Split:
        start, rest = self._starts[unit], whole ^ first
        if unit.is_pool(self.claim):
            return _Split(int(unit.candidates(self.claim, first >> start)[0]), float(_shifted(first)), (rest, first))
        _, element, cut, is_reversed = cut_between(self.claim, unit._replace(phases=whole >> start), first >> start)
        return _Split(element, cut, (rest, first) if is_reversed else (first, rest))

    def _cover(self, last: _Derived) -> ProofStep:
        """The nogoods that the last one rests on, in order."""
        needed, waiting = {last.number: last}, [last]
        while waiting:
            waiting += (fresh := [each for each in waiting.pop().premises if each.number not in needed])
            needed |= {each.number: each for each in fresh}
        places = {number: place for place, number in enumerate(sorted(needed))}
        nogoods = [_step_of(needed[number], places) for number in places]
        slots = np.array([each.slot for each in self._listed], np.int32)
        return ProofStep(Kind.COVER, 0, nogoods, slots=slots, values=np.array([each.cut for each in self._listed]))


def _shifted(bits: int) -> int:
    """Down to the lowest that is set."""
    return bits // (bits & -bits)


def _lower_runs(whole: int) -> list[int]:
    """The phases up to each one but the last."""
    places = range((whole & -whole).bit_length(), whole.bit_length())
    return [whole & ((1 << place) - 1) for place in places if whole >> (place - 1) & 1]


def _sets_of_candidates(whole: int, kept: list[int]) -> list[int]:
    """The sets that some use keeps, or the rest; those that overlap the first, joined; and one that fits any cut."""
    joined = kept[0]
    while more := next((each for each in kept if each & joined and each & ~joined), 0):
        joined |= more
    sets = [*kept, *(whole ^ each for each in kept), joined, whole & -whole]
    return [each for each in sets if each != whole and _shifted(each) < COUNTABLE]


def _step_of(derived: _Derived, places: Mapping[int, int]) -> ProofStep:
    if derived.leaf is None:
        return ProofStep(Kind.NOGOOD, slots=np.array([places[each.number] for each in derived.premises], np.int32))
    _, slots, values, needs_rationals = derived.leaf
    leaf = ProofStep(slots=slots, values=values, needs_rationals=needs_rationals)
    return ProofStep(Kind.NOGOOD, 0, (leaf,), slots=np.array(sorted(derived.literals), np.int32))


def as_lemma(slots: Array | None = None, values: Array | None = None) -> ProofStep:
    """A single leaf, in a cover of its own, so that it shares the planes of the other lemmas."""
    return ProofStep(Kind.COVER, 0, (ProofStep(Kind.NOGOOD, 0, (ProofStep(slots=slots, values=values),)),))
