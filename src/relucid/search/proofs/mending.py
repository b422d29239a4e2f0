"""Replacing a leaf that failed, from the very case that the checker had there.

The new steps come from more bisection, from a new search, or from rational multipliers.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.checker.arithmetic import Cases
from relucid.checker.claim import Claim, Clause
from relucid.checker.node_rule import Ends
from relucid.checker.sums import AffineRule
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.errors import Undecided
from relucid.formats.certificate import Kind
from relucid.graph.graph import INPUT, Graph
from relucid.graph.intervals import Intervals
from relucid.ops import Activation
from relucid.ops.curve import NOT_EXACT
from relucid.ops.operator import open_units
from relucid.search import heuristics
from relucid.search.branch.exact import Refuted, Unsettled, decide_exactly
from relucid.search.conjunctions import by_conjunctions
from relucid.search.context import Context, Query
from relucid.search.proofs import codes, rationals
from relucid.search.proofs.drafts import after, are_on_inputs, formula_of, of_conjunctions, opening
from relucid.search.proofs.journal import ProofJournal
from relucid.search.proofs.rungs import Rungs, leaf_after
from relucid.search.proofs.steps import (
    ProofStep,
    Unit,
    as_bits,
    bounded,
    phase_split,
)
from relucid.search.witness import Found, Judge
from relucid.spec.problem import Gate, Problem
from relucid.spec.regions import Box, Region


class Mender:
    def __init__(self, claim: Claim, query: Query, rungs: Rungs) -> None:
        self._claim, self._query, self._budget, self._rungs = claim, query, query.budget, rungs

    def mended(self, leaf: ProofStep, clause: Clause, case: Cases) -> ProofStep:
        """What to put in place of a leaf that failed."""
        claim = self._claim
        self._budget.check()
        if leaf.kind == Kind.EXACT:
            raise Undecided("a margin of zero could not be certified")
        if not np.isfinite(case.high[0, claim.inputs] - case.low[0, claim.inputs]).all():
            return self._without_box(clause, case)
        if leaf.spare:
            return leaf.spare
        if leaf.dearer:
            return leaf_after([leaf.dearer[0]], *leaf.dearer[1:], bisections=leaf.bisections)
        if step := codes.by_codes(claim, leaf, case):
            return step
        if leaf.bisections is not None and (step := self._by_bisection(leaf.bisections, case)):
            return step
        if step := rationals.by_range(claim, clause, case):
            return step
        if not (np.isfinite(case.low).all() and np.isfinite(case.high).all()):
            raise Undecided("the checker's bounds overflow")
        return self._beyond_lps(leaf, clause, case) if leaf.needs_rationals else self._by_searching(leaf, clause, case)

    def _without_box(self, clause: Clause, case: Cases) -> ProofStep:
        if leaf := rationals.among_inputs(self._claim, clause, case, self._budget):
            return leaf
        for number, options in enumerate(clause.disjunctions):
            if are_on_inputs(self._claim, options):
                return opening(clause, number)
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
        if not done and self._rungs.is_small:
            return bounded(ProofStep(bisections=1))
        count = sum(len(open_units(each)) for each in self._phases(case).values())
        low, high = case.low[0, self._claim.inputs], case.high[0, self._claim.inputs]
        axis = int(((high - low) * self._influence).argmax())
        middle = low[axis] / 2 + high[axis] / 2
        allowed = heuristics.LEAST_BISECTIONS + count // heuristics.UNITS_PER_BISECTION
        if done > allowed or count == 0 or not low[axis] < middle < high[axis]:
            return None
        halves = [leaf_after([self._rungs.of_a_part], bisections=done + 1) for _ in range(2)]
        return ProofStep(Kind.SPLIT, axis, halves, middle)

    def _intervals(self, graph: Graph, case: Cases) -> Intervals:
        spans = self._claim.spans
        return Intervals(graph, *({node: ends[0, spans[node]] for node in spans} for ends in (case.low, case.high)))

    def _phases(self, case: Cases) -> dict[int, Mask]:
        claim, phases = self._claim, {}
        for node, op in claim.graph.nonlinear():
            if activation := op.as_activation:
                phases[node.id] = _phases_of(activation, case.ends(claim, node.sources[0]), case.ends(claim, node.id))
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

    def _by_searching(self, leaf: ProofStep, clause: Clause, case: Cases) -> ProofStep:
        """Search the case anew, on the checker's intervals: by LPs, or first by the ascent if those are large."""
        from relucid.encoding.network import estimated_entries
        from relucid.search.branch.engine import in_rounds
        from relucid.search.branch.lp_tree import LpTree

        box, margins = self._beyond_box(clause, case)
        journal = ProofJournal(self._claim, self._budget, is_for_a_leaf=True)
        if np.count_nonzero(is_limit := self._claim.is_limit[margins]) > heuristics.MOST_LIMITS_TO_KEEP:
            margins = margins[~is_limit]
        region = Region(
            box, formula_of(self._claim, clause, margins), self._claim.ball, self._claim.asks_for_the_winner
        )
        problem = Problem.of(self._claim.network, region)
        context, notes = self._context(problem, journal), journal.on(problem)
        if problem.graph.has_steps or problem.graph.has_dynamic_steps:
            context = replace(context, problem=(problem := codes.in_form_of(self._claim, problem, case)))
        known, bounds = (
            self._intervals(problem.graph, case),
            Bounds.of_inputs(problem.graph, problem.box.outer, problem.ball),
        )
        last, least = problem.graph.last, known.low[self._claim.graph.last][notes.margins]
        known.low[last], known.high[last] = least, np.full(len(least), np.inf)
        for node in problem.graph.nodes:
            bounds.advance(node, self._budget, inner=False, known=known)
        context = context.with_bounds(context.rough_bounds)
        context.bounds.low[last], context.bounds.high[last] = bounds.low[last], bounds.high[last]
        phases = {node: own & bounds.phases[node] for node, own in self._phases(case).items() if node in bounds.phases}
        # The ascent starts from intervals alone, which do not hold what has been said of pools and jumps.
        has_only_intervals = not self._claim.pools and all(node.op.is_continuous for node in problem.graph.nodes)
        by_ascent = (
            has_only_intervals and not leaf.needs_lps and estimated_entries(bounds) > heuristics.SMALL_LP_ENTRIES
        )
        if by_ascent:
            search = in_rounds(context.with_bounds(bounds))
        else:
            search = by_conjunctions(context, partial(LpTree(context, bounds).decide, phases=phases))
        with suppress(Undecided, Found):
            for _ in search:
                context.budget.check()
        steps = [after(notes.lemmas, of_conjunctions(clause, notes))]
        for step in steps:
            step.needs_lps, step.needs_rationals, step.refinements = True, not by_ascent, leaf.refinements
            steps += step.children
        return steps[0]

    def _beyond_lps(self, leaf: ProofStep, clause: Clause, case: Cases) -> ProofStep:
        """A leaf with rational multipliers, or else a split that brings the case nearer to one, or to a finer LP."""
        claim, phases = self._claim, self._phases(case)
        if claim.network.arithmetic == "real":
            answer = self._decided_exactly(clause, case, phases)
            if isinstance(answer, Refuted):
                return rationals.exact_leaf(claim, phases, answer.conflict)
            phases = {} if isinstance(answer, list) else phases
        elif step := rationals.among_inputs(claim, clause, case, self._budget):
            return step
        if clause.disjunctions:
            step = opening(clause, min(range(len(clause.disjunctions)), key=lambda k: len(clause.disjunctions[k])))
        elif claim.graph.is_piecewise_linear:
            step = self._by_phases(case, phases)
        else:
            step = self._by_refining(case, leaf.refinements + 1)
        if step is None:
            raise Undecided("a margin is within the checker's allowance for rounding")
        return step

    def _decided_exactly(
        self, clause: Clause, case: Cases, phases: dict[int, Mask]
    ) -> Refuted | Unsettled | list[Fraction]:
        claim, (box, margins), known = (
            self._claim,
            self._beyond_box(clause, case),
            self._intervals(self._claim.graph, case),
        )
        problem = Problem(claim.graph, box, Gate(True, margins, ()), tuple(claim.comparisons), None, claim.graph)
        bounds, start = Bounds(claim.graph, known.low, known.high), known.low[INPUT] / 2 + known.high[INPUT] / 2
        try:
            return decide_exactly(self._context(problem, None), bounds, phases, margins, start)
        except Undecided as error:
            if str(error) != NOT_EXACT:
                raise
            return Unsettled()  # the intervals of its curves and jumps were not enough

    def _by_phases(self, case: Cases, phases: dict[int, Mask]) -> ProofStep | None:
        """Split the first open unit, so that in the end every unit is linear."""
        claim = self._claim
        for node, table in phases.items():
            if claim.rules[node].gives_integers:  # several of its phases may have one value
                least, most = (end[0] for end in case.ends(claim, node))
                if len(units := np.flatnonzero(np.ceil(least) < np.floor(most))):
                    cut = (np.ceil(least) + np.floor(most))[units[0]] // 2
                    return ProofStep(
                        Kind.WHOLE, claim.spans[node].start + int(units[0]), (ProofStep(), ProofStep()), cut
                    )
            elif len(units := open_units(table)):
                unit = int(units[0])
                first = table[unit] & (np.cumsum(table[unit]) <= table[unit].sum() // 2)
                source = claim.spans[claim.nodes[node].sources[0]].start + unit
                ends = () if claim.nodes[node].op.as_maximum else (case.low[0, source], case.high[0, source])
                name = Unit(node, unit, as_bits(table[unit]), *ends)
                return phase_split(claim, name, as_bits(first), (ProofStep(), ProofStep()))
        return None

    def _by_refining(self, case: Cases, refinements: int) -> ProofStep | None:
        """Halve an input, or with many inputs the argument of the loosest unit, and bound the halves anew."""
        claim, (low, high) = self._claim, (case.low[0], case.high[0])
        gains = np.zeros(claim.element_count)
        if np.count_nonzero((high > low)[claim.inputs]) > heuristics.MOST_INPUTS_TO_BISECT:
            for node, op in claim.graph.nonlinear():
                if activation := op.as_activation:
                    source = claim.spans[node.sources[0]]
                    gains[source] = activation.thickness(low[source], high[source])
        if not (gains > 0).any():
            gains[claim.inputs] = (high - low)[claim.inputs] * self._influence
        element = int(np.nan_to_num(gains).argmax())
        middle = low[element] / 2 + high[element] / 2
        if refinements > heuristics.MOST_REFINEMENTS or not low[element] < middle < high[element]:
            return None
        return ProofStep(Kind.SPLIT, element, [bounded(ProofStep(refinements=refinements)) for _ in range(2)], middle)


def _phases_of(op: Activation, arguments: Ends, outputs: Ends) -> Mask:
    """[unit, phase], for a single case. A jump's intervals are closed, so only its output shows on which side it is."""
    low, high = arguments[0][0], arguments[1][0]
    table = op.phases(low, high)
    if op.is_continuous:
        return table
    units, phases = np.nonzero(table)
    least, most = op.interval(*op.between(low[units], high[units], phases, phases))
    left = table.copy()
    left[units, phases] = ~((most < outputs[0][0, units]) | (least > outputs[1][0, units]))
    return np.where(left.any(axis=1, keepdims=True), left, table)
