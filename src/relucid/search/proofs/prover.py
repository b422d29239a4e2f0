"""From the engines' notes to a proof that checks.

The notes give a draft, and the checker's own rules go through it. Their bounds are not quite the engines', so a leaf
may fail. It is then replaced, from the very case that the checker had there: by more bisection, by a tree of LPs, or
by rational multipliers. Only the new steps are checked again.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.checker.arithmetic import Cases
from relucid.checker.claim import Claim, Clause
from relucid.checker.rules import Checker, assuming, whole_query
from relucid.checker.sums import AffineRule
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.errors import Undecided
from relucid.formats.certificate import MOST_ROUNDS, Kind, Proof
from relucid.graph.graph import INPUT, Graph
from relucid.graph.intervals import Intervals
from relucid.ops.operator import open_units
from relucid.search import heuristics
from relucid.search.branch.exact import Refuted, decide_exactly
from relucid.search.conjunctions import by_conjunctions
from relucid.search.context import Context, Query
from relucid.search.proofs import rationals
from relucid.search.proofs.journal import ProofJournal, RegionNotes
from relucid.search.proofs.steps import (
    CLIPS,
    ProofStep,
    Unit,
    as_bits,
    bounded,
    flattened,
    of_bisection,
    of_nogoods,
    phase_split,
)
from relucid.search.witness import Found, Judge
from relucid.spec.formula import Property, all_of, any_of
from relucid.spec.problem import Gate, Problem
from relucid.spec.regions import MOST_CASES, Box, Region, joined, regions

_FENCE = 1e-9  # how far beyond its implied bound an input is cut off


class Prover:
    def __init__(self, journal: ProofJournal, query: Query, searched: list[Region]) -> None:
        self._claim: Claim = journal.claim
        self._journal, self._query, self._budget, self._searched = journal, query, query.budget, searched
        self._on_inputs = np.array([each.on_inputs for each in self._claim.comparisons], bool)

    def prove(self) -> Proof:
        """Raises Undecided if some case cannot be closed."""
        claim, case = self._claim, whole_query(self._claim)
        roots = [root := self._by_regions(claim.goal, case, MOST_CASES)]
        starts = {claim.goal: [case]}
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
                    leaf.become(self._mended(leaf, clause, case))
                    case.step[0] = len(roots) - 1
                starts[clause].append(cases)
        proof = flattened([root])[0]
        if proof.rationals:  # they leave no room for rounding, so the caution is no guarantee
            Checker(claim, proof, self._budget).check()
        return proof

    def _by_regions(self, clause: Clause, case: Cases, most: int) -> ProofStep:
        """Open the disjunctions that gave the engines their regions, as `regions` does."""
        claim, is_first = self._claim, clause is self._claim.goal
        if case.is_empty[0]:
            return ProofStep()
        for number, options in enumerate(clause.disjunctions):
            if (is_first or len(options) <= most) and self._is_on_inputs(options):
                share = most // max(len(options), 1)
                cases = ((clause.choosing(number, each), assuming(claim, case, each)) for each in options)
                return ProofStep(Kind.CASES, number, [self._by_regions(*each, share) for each in cases])
        size = claim.graph.input_size
        found = self._searched if is_first else regions(self._formula(clause, clause.margins), size, self._budget)
        if not found:
            return bounded(ProofStep(), MOST_ROUNDS)
        box = joined(found, size).box
        notes = next((each for each in self._notes[box.lower, box.upper] if self._are_about(each, clause)), None)
        step = self._of_region(clause, notes)
        limits = clause.margins[claim.is_limit[clause.margins]]
        if self._on_inputs[clause.mentioned].sum() > len(np.unique(limits)):  # the engines' box was narrowed by these
            step = bounded(step, MOST_ROUNDS)
        for side, (ends, implied) in enumerate(zip((case.low, case.high), box.outer, strict=True)):
            for index in np.flatnonzero(np.isinf(ends[0, claim.inputs])).tolist():
                outwards = 1 if side else -1
                cut = implied[index] + outwards * _FENCE * (1 + abs(implied[index]))
                step = ProofStep(Kind.SPLIT, index, (step, ProofStep()) if side else (ProofStep(), step), cut)
        return step

    def _is_on_inputs(self, options: tuple[Clause, ...]) -> bool:
        return not options or any(self._on_inputs[each.mentioned].any() for each in options)

    @cached_property
    def _notes(self) -> dict[tuple[tuple[Fraction, ...], tuple[Fraction, ...]], list[RegionNotes]]:
        notes = defaultdict(list)
        for region in self._searched:
            if own := self._journal.regions.get(region.box):
                notes[region.box.lower, region.box.upper].append(own)
        return notes

    def _are_about(self, notes: RegionNotes, clause: Clause) -> bool:
        return bool(np.isin(notes.margins, clause.mentioned).all())

    def _formula(self, clause: Clause, margins: Indices) -> Property:
        options = (any_of(self._formula(each, each.margins) for each in options) for options in clause.disjunctions)
        return all_of([*(self._claim.comparisons[margin] for margin in margins), *options])

    def _of_region(self, clause: Clause, notes: RegionNotes | None) -> ProofStep:
        if notes is None:
            return bounded(ProofStep())
        if notes.turns and (tree := of_bisection(notes.turns, notes.problem.free_inputs.tolist(), self._budget)):
            return tree
        if (
            not (notes.turns or notes.refuted or notes.opened)
            and len(notes.problem.free_inputs) <= heuristics.MOST_INPUTS_TO_BISECT
        ):
            return bounded(ProofStep(bisections=0))  # it was too large for the kernel, or plain bounds were enough
        return bounded(_after(notes.lemmas, self._of_conjunctions(clause, notes)))

    def _of_conjunctions(self, clause: Clause, notes: RegionNotes) -> ProofStep:
        """The tree of cases that the notes record. A gap in them becomes a bare leaf."""
        root, known = ProofStep(), set(notes.margins.tolist())
        stack = [(root, clause)]
        while stack:
            step, clause = stack.pop()
            name = frozenset(known.intersection(clause.margins.tolist()))
            inner = notes.opened.get(name) if name not in notes.refuted else None
            mentions = ({m for each in options for m in each.mentioned.tolist()} for options in clause.disjunctions)
            fitting = [(len(own), number) for number, own in enumerate(mentions) if inner <= own] if inner else []
            if fitting:
                step.become(_opening(clause, min(fitting)[1]))
                choices = (clause.choosing(step.subject, each) for each in clause.disjunctions[step.subject])
                stack += zip(step.children, choices, strict=True)
                continue
            own = notes.refuted.get(name)
            if not (own and (own.nogoods or own.lemmas)):  # a part of it may have been refuted in an earlier round
                own = next((each for part, each in notes.refuted.items() if part < name and each.nogoods), own)
            if own:
                lemmas = [each for lemma in own.lemmas for each in (lemma, ProofStep(Kind.BOUND, CLIPS))]
                step.become(_after(lemmas, of_nogoods(self._claim, own.nogoods, self._budget)))
        return root

    def _mended(self, leaf: ProofStep, clause: Clause, case: Cases) -> ProofStep:
        """What to put in place of a leaf that failed."""
        claim = self._claim
        self._budget.check()
        if leaf.kind == Kind.EXACT:
            raise Undecided("a margin of zero could not be certified")
        if not np.isfinite(case.high[0, claim.inputs] - case.low[0, claim.inputs]).all():
            return self._without_box(clause, case)
        if leaf.bisections is not None and (step := self._by_bisection(leaf.bisections, case)):
            return step
        if step := rationals.by_range(claim, clause, case):
            return step
        if not (np.isfinite(case.low).all() and np.isfinite(case.high).all()):
            raise Undecided("the checker's bounds overflow")
        return self._by_rationals(clause, case) if leaf.needs_rationals else self._by_lps(clause, case)

    def _without_box(self, clause: Clause, case: Cases) -> ProofStep:
        if leaf := rationals.among_inputs(self._claim, clause, case, self._budget):
            return leaf
        for number, options in enumerate(clause.disjunctions):
            if self._is_on_inputs(options):
                return _opening(clause, number)
        raise Undecided("the inputs could not be shown to be bounded")

    @cached_property
    def _influence(self) -> Floats:
        """Roughly how much each input moves the first layer."""
        rules = [rule for rule in self._claim.rules.values() if isinstance(rule, AffineRule)][:-1]
        blocks = (each for rule in rules for each in zip(rule.node.sources, rule.blocks, strict=True))
        return sum((block.sizes.sum(axis=0) for source, block in blocks if source == INPUT), np.full(1, 1e-9))

    def _by_bisection(self, done: int, case: Cases) -> ProofStep | None:
        """Mend a leaf of a bisection that has been mended `done` times, or give None if that no longer pays.

        Most such leaves are near misses, which bounding once more on the clipped box closes.
        """
        if not done:
            return bounded(ProofStep(bisections=1))
        count = sum(len(open_units(each)) for each in self._phases(case).values())
        low, high = case.low[0, self._claim.inputs], case.high[0, self._claim.inputs]
        axis = int(((high - low) * self._influence).argmax())
        middle = low[axis] / 2 + high[axis] / 2
        allowed = heuristics.LEAST_BISECTIONS + count // heuristics.UNITS_PER_BISECTION
        if done > allowed or count == 0 or not low[axis] < middle < high[axis]:
            return None
        halves = bounded(ProofStep(bisections=done + 1)), bounded(ProofStep(bisections=done + 1))
        return ProofStep(Kind.SPLIT, axis, halves, middle)

    def _intervals(self, graph: Graph, case: Cases) -> Intervals:
        spans = self._claim.spans
        return Intervals(graph, *({node: ends[0, spans[node]] for node in spans} for ends in (case.low, case.high)))

    def _phases(self, case: Cases) -> dict[int, Mask]:
        claim, phases = self._claim, {}
        for node, op in claim.graph.nonlinear():
            source = claim.spans[node.sources[0]]
            if activation := op.as_activation:
                phases[node.id] = activation.phases(case.low[0, source], case.high[0, source])
            else:
                phases[node.id] = case.winners(claim, node)[0]
        return phases

    def _beyond_box(self, clause: Clause, case: Cases) -> tuple[Box, Indices]:
        """The case's box, and the margins that it does not imply."""
        claim = self._claim
        lower, upper = (tuple(map(Fraction, ends[0, claim.inputs].tolist())) for ends in (case.low, case.high))

        def is_implied(margin: int) -> bool:
            (index, is_upper, _), comparison = claim.limits[margin], claim.comparisons[margin]
            return comparison.accepts(comparison.terms[0][1] * (upper if is_upper else lower)[index])

        margins = [m for m in clause.margins.tolist() if not (m in claim.limits and is_implied(m))]
        return Box(lower, upper), np.array(margins, np.intp)

    def _context(self, problem: Problem, journal: ProofJournal | None) -> Context:
        query = replace(self._query.apart(), journal=journal)
        return Context(problem, Judge(self._claim.network, problem), query)

    def _by_lps(self, clause: Clause, case: Cases) -> ProofStep:
        """Search the case anew, on the checker's intervals."""
        from relucid.search.branch.lp_tree import LpTree

        (box, margins), journal = self._beyond_box(clause, case), ProofJournal(self._claim, self._budget)
        problem = Problem.of(self._claim.network, Region(box, self._formula(clause, margins)))
        context, notes, last = self._context(problem, journal), journal.on(problem), problem.graph.last
        known, bounds = self._intervals(problem.graph, case), Bounds.of_inputs(problem.graph, box.outer, None)
        known.low[last], known.high[last] = known.low[last][notes.margins], np.full(len(notes.margins), np.inf)
        for node in problem.graph.nodes:
            bounds.advance(node, self._budget, inner=False, known=known)
        context = context.with_bounds(context.rough_bounds)
        context.bounds.low[last], context.bounds.high[last] = bounds.low[last], bounds.high[last]
        phases = {node: own & bounds.phases[node] for node, own in self._phases(case).items() if node in bounds.phases}
        tree = LpTree(context, bounds)
        with suppress(Undecided, Found):
            for _ in by_conjunctions(context, lambda conjunction: tree.decide(conjunction, phases)):
                context.budget.check()
        steps = [self._of_conjunctions(clause, notes)]
        for step in steps:
            step.needs_rationals = True
            steps += step.children
        return steps[0]

    def _by_rationals(self, clause: Clause, case: Cases) -> ProofStep:
        """A leaf with rational multipliers, or else a split, so that in the end every unit is linear."""
        claim, phases, (box, margins) = self._claim, self._phases(case), self._beyond_box(clause, case)
        if claim.network.arithmetic == "real":
            known = self._intervals(claim.graph, case)
            problem = Problem(claim.graph, box, Gate(True, margins, ()), tuple(claim.comparisons), None, claim.graph)
            bounds, start = Bounds(claim.graph, known.low, known.high), known.low[INPUT] / 2 + known.high[INPUT] / 2
            answer = decide_exactly(self._context(problem, None), bounds, phases, margins, start)
            if isinstance(answer, Refuted):
                return rationals.exact_leaf(claim, phases, answer.conflict)
            phases = {} if isinstance(answer, list) else phases
        elif leaf := rationals.among_inputs(claim, clause, case, self._budget):
            return leaf
        if clause.disjunctions:
            return _opening(clause, min(range(len(clause.disjunctions)), key=lambda k: len(clause.disjunctions[k])))
        for node, table in phases.items():
            if len(units := open_units(table)):
                unit = int(units[0])
                first = table[unit] & (np.cumsum(table[unit]) <= table[unit].sum() // 2)
                source = claim.spans[claim.nodes[node].sources[0]].start + unit
                ends = () if claim.nodes[node].op.as_maximum else (case.low[0, source], case.high[0, source])
                name = Unit(node, unit, as_bits(table[unit]), *ends)
                return phase_split(claim, name, as_bits(first), (ProofStep(), ProofStep()))
        raise Undecided("a margin is within the checker's allowance for rounding")


def _opening(clause: Clause, number: int) -> ProofStep:
    return ProofStep(Kind.CASES, number, [ProofStep() for _ in clause.disjunctions[number]])


def _after(steps: list[ProofStep], last: ProofStep) -> ProofStep:
    """Chain steps that each await their last child."""
    for step in reversed(steps):
        last = replace(step, children=(*step.children, last))
    return last
