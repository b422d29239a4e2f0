"""From the engines' notes to a proof that checks.

The notes give a draft, and the checker's own rules go through it. Their bounds are not quite the engines', so a leaf
may fail. `mending` then replaces it. Only the new steps are checked again.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

import numpy as np

from relucid.checker.arithmetic import Cases
from relucid.checker.claim import Claim, Clause
from relucid.checker.many_boxes import boxes_of
from relucid.checker.rules import Checker, assuming, whole_query
from relucid.formats.certificate import MOST_ROUNDS, Kind, Proof
from relucid.search import heuristics
from relucid.search.context import Query
from relucid.search.proofs.codes import with_ties_settled
from relucid.search.proofs.drafts import after, are_on_inputs, formula_of, of_conjunctions
from relucid.search.proofs.halvings import SettledBoxes, name_of_box, trees_of
from relucid.search.proofs.integer_steps import of_integer_parts
from relucid.search.proofs.journal import ProofJournal, RegionNotes
from relucid.search.proofs.mending import Mender
from relucid.search.proofs.rungs import Rungs, leaf_after
from relucid.search.proofs.steps import (
    ProofStep,
    bounded,
    flattened,
    of_bisection,
)
from relucid.spec.regions import MOST_CASES, Box, Region, in_box, joined, on_integers, regions

_FENCE = 1e-9  # how far beyond its implied bound an input is cut off


class Prover:
    def __init__(self, journal: ProofJournal, query: Query, searched: list[Region]) -> None:
        self._claim: Claim = journal.claim
        self._journal, self._query, self._budget, self._searched = journal, query, query.budget, searched
        self._rungs = Rungs(self._claim, self._budget)
        self._on_inputs = np.array([each.on_inputs for each in self._claim.comparisons], bool)

    def prove(self) -> Proof:
        """Raises Undecided if some case cannot be closed."""
        self._budget.on_stage("writing the steps")
        claim, case = self._claim, whole_query(self._claim)
        roots = [root := self._by_regions(claim.goal, case, MOST_CASES)]
        starts, mender = {claim.goal: [case]}, Mender(claim, self._query, self._rungs)
        while roots:
            proof, steps = flattened(roots)
            checker = Checker(claim, proof, self._budget, heuristics.CHECKER_CAUTION)
            failed = [each for clause, cases in starts.items() for each in checker.unproved(clause, Cases.join(cases))]
            if not failed and roots[0] is root:
                return proof
            roots, starts = [], defaultdict(list)
            for clause, cases in failed:
                self._query.statistics["mended leaves"] += len(cases)
                for case in cases.singly():
                    roots.append(leaf := steps[case.step[0]])
                    leaf.become(mender.mended(leaf, clause, case))
                    case.step[0] = len(roots) - 1
                starts[clause].append(cases)
        proof, steps = flattened([root])
        # Rationals leave no room for the caution, and a step that two cases share may have been mended for just one.
        if proof.rationals or len(set(steps)) < len(steps):
            Checker(claim, proof, self._budget).check()
        return proof

    def _by_regions(self, clause: Clause, case: Cases, most: int) -> ProofStep:
        """Open the disjunctions that gave the engines their regions, as `regions` does."""
        claim, is_first = self._claim, clause is self._claim.goal
        if case.is_empty[0]:
            return ProofStep()
        for number, options in enumerate(clause.disjunctions):
            if (is_first or len(options) <= most) and are_on_inputs(self._claim, options):
                share = most // max(len(options), 1)
                trees = self._of_batches(clause, number, case)
                children = [
                    trees.get(rank)
                    or self._by_regions(clause.choosing(number, each), assuming(claim, case, each), share)
                    for rank, each in enumerate(options)
                ]
                if trees:
                    listed = np.array([*trees])
                    return ProofStep(Kind.BOXES, number, children, slots=listed, values=np.zeros(len(listed)))
                return ProofStep(Kind.CASES, number, children)
        size = claim.graph.input_size
        found = self._searched if is_first else self._regions_of(clause)
        if not found:
            return bounded(ProofStep(), MOST_ROUNDS)
        box = joined(found, size).box
        notes = next((each for each in self._notes[name_of_box(*box.outer)] if self._are_about(each, clause)), None)
        step = self._of_region(clause, None) if notes is None else self._of_parts(clause, notes.problem.box)
        step = with_ties_settled(claim, case, step)
        limits = clause.margins[claim.is_limit[clause.margins]]
        if self._on_inputs[clause.mentioned].sum() > len(np.unique(limits)):  # the engines' box was narrowed by these
            step = bounded(step, MOST_ROUNDS)
        for side, (ends, implied) in enumerate(zip((case.low, case.high), box.outer, strict=True)):
            for index in np.flatnonzero(np.isinf(ends[0, claim.inputs])).tolist():
                outwards = 1 if side else -1
                cut = implied[index] + outwards * _FENCE * (1 + abs(implied[index]))
                step = ProofStep(Kind.SPLIT, index, (step, ProofStep()) if side else (ProofStep(), step), cut)
        return step

    def _regions_of(self, clause: Clause) -> list[Region]:
        claim = self._claim
        formula, integers = formula_of(claim, clause, clause.margins), np.flatnonzero(claim.is_whole[claim.inputs])
        found = regions(in_box(formula, claim.box), claim.graph.input_size, self._budget)
        return on_integers(found, tuple(integers.tolist()))

    def _of_parts(self, clause: Clause, box: Box) -> ProofStep:
        parts, notes = self._journal.integer_parts, self._journal.regions
        return of_integer_parts(box, parts, lambda part: self._of_region(clause, notes.get(part)))

    def _of_batches(self, clause: Clause, number: int, case: Cases) -> dict[int, ProofStep]:
        """Proofs for those options of a disjunction whose boxes were settled in batches, by their ranks."""
        batched, options = self._journal.batched, list(clause.disjunctions[number])
        if not batched or len(options) < heuristics.MANY_BOXES:
            return {}
        boxes = boxes_of(self._claim, case, options, np.zeros(len(options), np.intp))
        names = map(name_of_box, boxes.low, boxes.high)
        notes = {rank: batched[name] for rank, name in enumerate(names) if name in batched}
        trees = trees_of([*notes.values()], lambda _: self._rungs.by_forms(), self._budget) if notes else []
        return dict(zip(notes, trees, strict=True))

    @cached_property
    def _notes(self) -> dict[bytes, list[RegionNotes]]:
        notes = defaultdict(list)
        for region in self._searched:
            if own := self._journal.regions.get(region.box):
                notes[name_of_box(*region.box.outer)].append(own)
        return notes

    def _are_about(self, notes: RegionNotes, clause: Clause) -> bool:
        return bool(np.isin(notes.margins, clause.mentioned).all())

    def _of_region(self, clause: Clause, notes: RegionNotes | None) -> ProofStep:
        rungs, free_inputs = self._rungs, len(notes.problem.free_inputs) if notes else self._claim.inputs.stop
        if notes is None:
            return rungs.climbed(1, free_inputs, None)
        if notes.draft:
            return notes.draft
        if notes.halves and notes.halves.low.shape[1] > 1:
            return after(rungs.first(free_inputs), self._of_halves(clause, notes.halves))
        if notes.turns and (tree := of_bisection(notes.turns, notes.problem.free_inputs.tolist(), self._budget)):
            return tree
        if notes.halves or not (notes.turns or notes.refuted or notes.opened or notes.lemmas):  # bounds were enough
            bisections = 0 if free_inputs <= heuristics.MOST_INPUTS_TO_BISECT else None
            return rungs.climbed(notes.rung, free_inputs, bisections)
        return after([*rungs.best(free_inputs), *notes.lemmas], of_conjunctions(clause, notes))

    def _of_halves(self, clause: Clause, halves: SettledBoxes) -> ProofStep:
        def of_part(part: int) -> ProofStep:
            if notes := halves.handed_over.get(part):
                return self._of_region(clause, notes)
            return self._rungs.by_forms() if halves.by_forms else leaf_after([self._rungs.of_a_part], bisections=0)

        return trees_of([halves], of_part, self._budget)[0]
