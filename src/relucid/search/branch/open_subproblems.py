"""The open parts of one conjunction for `tree.drive`: a frontier, its leaves for the LP, and work that is given out."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from relucid.core.arrays import Mask
from relucid.core.budget import Budget
from relucid.parallel.helpers import DelegatedWork
from relucid.search import heuristics
from relucid.search.branch.frontier import Findings, Frontier
from relucid.search.conjunctions import Conjunction
from relucid.search.context import Context, Search
from relucid.search.tree import Tally


@dataclass(eq=False)
class Pace:
    seconds_per_subproblem: float = math.inf  # in the quickest batch so far


class OpenSubproblems:
    """`by_lps` searches a leaf, given its phases and its bound."""

    def __init__(
        self,
        context: Context,
        conjunction: Conjunction,
        frontier: Frontier,
        by_lps: Callable[[Conjunction, dict[int, Mask], float], Search],
        pace: Pace,
    ) -> None:
        self._context, self._conjunction, self._by_lps, self._pace = context, conjunction, by_lps, pace
        self._frontier, self._found = frontier, frontier.found
        self._delegated, self.tally = DelegatedWork[Findings](context.query.helpers), Tally()
        self._collect()

    @property
    def is_empty(self) -> bool:
        return not (self._found.stack or self._found.for_lp or self._delegated)

    @property
    def least_bound(self) -> float:
        return min(each.least_bound for each in (self._found, *self._delegated))

    def advance(self) -> Search:
        if self._found.for_lp:
            yield from self._solve_leaf()
            return
        budget = self._context.budget.part(sharers=self._context.query.helpers.sharers)
        self._share_out(budget)
        if self._found.stack:
            self._split_batch(budget)
        for given, result in self._delegated.returned(is_idle=not self._found.stack):
            self._found.add(result or given)  # a helper with no result has settled nothing, so its work comes back
        self._collect()

    def _solve_leaf(self) -> Search:
        """The other leaves stay on the pile, so that `least_bound` covers them."""
        batch = self._found.for_lp.pop()
        if len(batch) > 1:
            self._found.for_lp.append(batch.take(slice(1, None)))
        phases = self._frontier.dual.phases(batch.states[0], self._context.bounds.phases)
        search = self._by_lps(self._conjunction, phases, float(batch.bound[0]))
        yield from self.tally.follow(search, float(batch.share[0]), -math.inf, self.least_bound)

    def _share_out(self, budget: Budget) -> None:
        helpers, level, delegated = self._context.query.helpers, self._context.level, self._delegated
        while self._found.stack and helpers.has_room and (spare := self._frontier.spare(budget.memory)):
            delegated.send(Findings(spare.found.stack.copy()), spare.turn, level, budget.part(delegated.seconds))

    def _split_batch(self, budget: Budget) -> None:
        started, before = time.perf_counter(), self._found.counts["subproblems"]
        self._frontier.step(self._context.level, budget)
        seconds_each = (time.perf_counter() - started) / (self._found.counts["subproblems"] - before)
        self._pace.seconds_per_subproblem = min(self._pace.seconds_per_subproblem, seconds_each)

    def _collect(self) -> None:
        """Take the points, the evidence, the counts and the settled share out of the findings."""
        found = self._found
        if found.points:
            points = np.column_stack(found.points[-heuristics.POINTS_OFFERED :])
            self._conjunction.offer(points)
            self._context.seeds.extend(points.T)
            found.points.clear()
        if self._conjunction.notes and found.evidence:
            self._conjunction.notes.ascended(self._frontier.dual, self._context.bounds, found.evidence)
            found.evidence = []
        for name in list(found.counts):
            self._context.count(name, found.counts.pop(name))
        self.tally.settled += found.settled
        found.settled = 0.0
