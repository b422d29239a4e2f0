"""What the network says about a partial assignment of phases.

An assignment is the set of phases that are *excluded*. Every lesson is a clause: some of these phases is needed.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from relucid.core.arrays import Floats, Mask
from relucid.core.errors import Undecided
from relucid.encoding.units import ActivationRows
from relucid.search import heuristics
from relucid.search.branch.lp_tree import LpTree, patiently
from relucid.search.conjunctions import Conjunction
from relucid.search.planet.literals import Literals
from relucid.search.tree import Tally
from relucid.solvers.lp import Solution


@dataclass(frozen=True)
class Parts:
    """Which parts of the algorithm run. Only the ablation in benchmarks/ changes them."""

    refinement: bool = True
    implied_phases: bool = True
    conflicts: Literal["ray", "elastic", "whole"] = "ray"
    cache: bool = True
    inferred_clauses: bool = True


def _needed(variables: Mask) -> list[int]:
    return np.flatnonzero(variables).tolist()


class Theory:
    def __init__(self, conjunction: Conjunction, tree: LpTree, parts: Parts) -> None:
        self._conjunction, self._context, self._tree, self._parts = conjunction, conjunction.context, tree, parts
        self._relaxation, self._lp = tree.relaxation, tree.relaxation.lp
        self._nodes = tree.relaxation.encoding.nonlinear
        self.literals = Literals(tree.relaxation.encoding)
        self._propagation = tree.relaxation.propagation
        self._feasible: deque[tuple[Mask, int]] = deque(
            maxlen=heuristics.CACHED_ASSIGNMENTS
        )  # with the suggestion made there
        self._no_cost = np.zeros(len(self._lp.limits.low))
        self.suggestion = 0  # a literal worth deciding next
        self.tally = Tally()

    def lessons(self, excluded: Mask) -> list[list[int]]:
        """Clauses that are false or unit under this assignment, or that its LP has shown. Empty if it is consistent."""
        self.suggestion = 0
        if self._parts.implied_phases and (clauses := self._implied(excluded)):
            return clauses
        for relied_on, suggestion in self._feasible:
            if not (relied_on & excluded).any():
                self._context.count("cache hits")
                self.suggestion = suggestion
                return []
        cost, escapes = self._pull_to_truth(excluded)
        solution = self._solve(excluded, cost)
        if solution.bound == math.inf:
            return [_needed(self._conflict(excluded, solution))]
        if solution.point is None or solution.duals is None:
            return []
        self._conjunction.offer(self._relaxation.inputs(solution.point)[:, None])
        self._remember(excluded, solution)
        if self._parts.inferred_clauses and escapes.any() and solution.bound > 0:
            self._context.count("inferred clauses")
            return [_needed(self._explain(excluded, cost, solution.duals) | escapes)]
        return []

    def settle(self, excluded: Mask) -> list[int]:
        """Deal with a complete assignment for good, and give the clause that blocks it."""
        solution = self._solve(excluded, self._no_cost)
        if solution.bound == math.inf:
            return _needed(self._conflict(excluded, solution))
        try:
            deque(self._tree.decide(self._conjunction, self.literals.phases(excluded)), maxlen=0)
        except Undecided as error:
            self.tally.doubt.note(error)
        return _needed(excluded)

    def _restrict(self, excluded: Mask) -> None:
        self._relaxation.restrict(self.literals.phases(excluded), self._conjunction.required, self._context.level)

    def _solve(self, excluded: Mask, cost: Floats) -> Solution:
        self._restrict(excluded)
        turns = patiently(self._context, partial(self._relaxation.minimise, cost=cost))
        while True:
            try:
                next(turns)
            except StopIteration as end:
                return end.value

    def _implied(self, excluded: Mask) -> list[list[int]]:
        """Push intervals forwards and backwards. Each phase that they rule out comes with the reason why."""
        phases = self.literals.phases(excluded)
        limits = self._relaxation.limits(phases, self._conjunction.required, self._context.level)
        history = self._propagation.run(limits, heuristics.PROPAGATION_ROUNDS)

        def reason(columns: Mask) -> Mask:
            rows, columns = self._propagation.explain(history, columns, len(limits.row_low))
            used = {node: each.weight_in(rows, columns)[:, None] > 0 for node, each in self._nodes.items()}
            return excluded & self.literals.marked(used)

        everywhere = np.arange(len(limits.low))
        if (crossed := np.flatnonzero(limits.low > limits.high)).size:
            self._context.count("conflicts")
            return [_needed(reason(everywhere == crossed[0]))]
        clauses = []
        for node, rows in self._nodes.items():
            table = self.literals.tables[node]
            ruled_out = rows.ruled_out(limits) & (table > 0) & ~excluded[table]
            for unit in np.flatnonzero(ruled_out.any(axis=1)).tolist():
                causes = _needed(reason(np.isin(everywhere, rows.columns_of(unit))))
                clauses += [[-variable, *causes] for variable in table[unit, ruled_out[unit]].tolist()]
        self._context.count("implied phases", len(clauses))
        return clauses

    def _pull_to_truth(self, excluded: Mask) -> tuple[Floats, Mask]:
        """A weighted total of the open ReLUs, and their active phases: where it is positive, one of those holds."""
        cost, escapes = self._no_cost.copy(), {}
        for node, rows in self._nodes.items():
            if isinstance(rows, ActivationRows) and rows.is_relu:
                table = self.literals.tables[node]
                is_open = ((table > 0) & ~excluded[table]).sum(axis=1) == 2
                cost[rows.outputs[is_open]] = 1 / rows.high[is_open]
                escapes[node] = is_open[:, None] & [False, True]
        return cost, self.literals.marked(escapes)

    def _remember(self, excluded: Mask, solution: Solution) -> None:
        """An assignment that excludes none of the phases which this solution relies on is feasible too."""
        assert solution.point is not None
        phases, relied_on = self.literals.phases(excluded), {}
        at_solution = self._relaxation.phases_of(solution.point, phases)
        for node, gaps in self._relaxation.wrong_units(phases, solution.point).items():
            possible, own = (table[node][self._nodes[node].units] for table in (phases, at_solution))
            relied_on[node] = possible & (own | (gaps > 0)[:, None] | ~(own & possible).any(axis=1, keepdims=True))
        if split := self._relaxation.widest_gap(phases, solution):
            self.suggestion = self.literals.choosing(*split)
        if self._parts.cache:
            self._feasible.appendleft((self.literals.marked(relied_on), self.suggestion))

    def _conflict(self, excluded: Mask, solution: Solution) -> Mask:
        """A small part of an infeasible assignment that is infeasible too."""
        core = excluded
        if self._parts.conflicts == "elastic":
            core = self._elastic_filter(excluded)
        elif self._parts.conflicts == "ray" and solution.duals is not None:
            core = self._explain(excluded, self._no_cost, solution.duals)
        self._context.count("conflicts")
        if self._conjunction.notes:
            self._restrict(core)
            self._conjunction.notes.closed(self._relaxation, self.literals.phases(core), solution.duals)
        self._context.count("LP conflicts")
        self._context.count("conflict literals", int(core.sum()))
        return core

    def _explain(self, excluded: Mask, cost: Floats, duals: Floats) -> Mask:
        """Free the units that matter least to the bound which `duals` give, while it stays positive."""
        self._restrict(excluded)
        room = self._lp.proved_bound(cost, duals)
        _, rows, columns = self._lp.bound_terms(cost, duals)
        self._restrict(np.zeros_like(excluded))
        _, free_rows, free_columns = self._lp.bound_terms(cost, duals)
        stakes = {node: each.weight_in(rows - free_rows, columns - free_columns) for node, each in self._nodes.items()}
        ranked = np.sort(np.concatenate([np.zeros(1), *stakes.values()]))
        cutoff = ranked[min(int(np.searchsorted(np.cumsum(ranked), 0.99 * room)), len(ranked) - 1)]
        core = excluded & self.literals.marked({node: stake[:, None] >= cutoff for node, stake in stakes.items()})
        self._restrict(core)
        return core if self._lp.proved_bound(cost, duals) > 0 else excluded

    def _elastic_filter(self, excluded: Mask) -> Mask:
        """Minimise the slack in the fixed phases, harden the largest, and repeat until the LP is infeasible."""
        hard, phases = np.zeros_like(excluded), self.literals.phases(excluded)
        while (excluded & ~hard).any():
            cost = self._no_cost.copy()
            for node, rows in self._nodes.items():
                rows.add_slack_cost(phases[node], cost)
            solution = self._solve(hard, cost)
            if solution.bound == math.inf:
                return hard
            if solution.point is None:
                break
            soft, slacks = excluded & ~hard, {}
            for node, rows in self._nodes.items():
                is_soft = soft[self.literals.tables[node]].any(axis=1)
                slacks[node] = np.where(is_soft, rows.slacks(solution.point, phases[node]), -np.inf)
            largest = max(slack.max() for slack in slacks.values())
            has_largest = {node: ~(slack[:, None] < largest) for node, slack in slacks.items()}
            hard |= excluded & self.literals.marked(has_largest)
        return excluded
