"""The `branch` engine: split the phases of activations and maxima. Sound and complete.

Large problems are bounded in batches by dual ascent. Small ones, and the leaves of large ones, go to the LP. A search
that makes too little headway starts again from tighter bounds on the units.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from relucid.bounding.conflicts import Conflicts
from relucid.bounding.dual import THOROUGH, Dual, Subproblems
from relucid.bounding.folding import FoldedNetwork
from relucid.bounding.tightening import optimised_least
from relucid.core.errors import Undecided
from relucid.encoding.network import estimated_entries
from relucid.ops import PiecewiseLinear, Smooth
from relucid.ops.operator import open_units
from relucid.parallel.helpers import DelegatedWork
from relucid.search import heuristics
from relucid.search.branch.frontier import Findings, Frontier
from relucid.search.branch.tighter_bounds import tightened
from relucid.search.conjunctions import Conjunction, by_conjunctions
from relucid.search.context import Context, Doubt, Search, unless_bounds_refute
from relucid.search.schedule import Runner

if TYPE_CHECKING:
    from relucid.search.branch.lp_tree import LpTree


class _Brancher:
    """A search on one set of bounds. `refuted` has the conjunctions that need none, and gains those that it settles."""

    def __init__(self, context: Context, folded: FoldedNetwork, refuted: set[bytes]) -> None:
        self._context, self._folded, self._refuted = context.with_bounds(folded.bounds), folded, refuted
        bounds = folded.bounds
        kinds = [op for node, op in bounds.graph.nonlinear() if len(open_units(bounds.phases[node.id]))]
        self.unit_counts = [len(layer.units.positions) for layer in folded.layers if layer.units]
        # Only the LP has the hull of a maximum, the point at which to cut a staircase, and exact weights for margins.
        is_plain = all(isinstance(op, PiecewiseLinear | Smooth) for op in kinds)
        has_one_margin = all(
            len(gate.margins) + len(gate.gates) <= 1 for gate in context.problem.goal.post_order() if gate.needs_all
        )
        suits_batches = is_plain and has_one_margin and sum(self.unit_counts) > heuristics.FEW_UNITS
        self.suits_lp = not suits_batches and estimated_entries(bounds) <= heuristics.SMALL_LP_ENTRIES
        self.seconds_per_subproblem = math.inf

    @cached_property
    def _lp_tree(self) -> LpTree:
        from relucid.search.branch.lp_tree import (
            LpTree,  # HiGHS takes a while to load, and most queries end before this
        )

        return LpTree(self._context, self._context.bounds)

    def search(self) -> Search:
        context, lower = self._context, self._folded.bounds.low[self._context.problem.graph.last]
        margins = np.flatnonzero(~(lower > context.level))
        for start in range(
            0, len(margins) * (1 < len(margins) <= heuristics.MOST_MARGINS_TO_TUNE and not context.notes), 64
        ):
            rows = margins[start : start + 64]
            lower[rows] = optimised_least(self._folded, rows, context.level, context.query.device, context.budget)
            yield None
        yield from by_conjunctions(context, self._decide)

    @property
    def hands(self) -> int:
        return min(1 + self._context.query.helpers.size, heuristics.MOST_TIGHTENING_PROCESSES)

    @property
    def gap(self) -> float:
        return self._context.level - self._context.least_value(self._folded.bounds)

    def _frontier(self, conjunction: Conjunction) -> Frontier:
        context, required = self._context, np.unique(conjunction.required)
        bounds, last = context.bounds, context.problem.graph.last
        make_dual = conjunction.notes.dual if conjunction.notes else Dual
        dual = make_dual(self._folded, self._folded.reading(last, required), context.query.device, mixes=True)
        frontier = Frontier(
            dual,
            heuristics.WITHIN_ROUNDING * bounds.noise[last][required],
            context.query.is_minimising,
            Conflicts(dual),
        )
        lower = bounds.low[last][required]
        root = dual.roots(np.eye(1, len(lower), int(lower.argmax())), lower.max(keepdims=True))
        improved = dual.improve(root, THOROUGH, context.level, context.budget)
        if len(required) == 1:
            bounds.low[last][required] = improved.subproblems.bound
        frontier.file(improved, context.level)
        if self.suits_lp:
            frontier.found.leaves, frontier.found.stack = frontier.found.leaves + frontier.found.stack, []
        return frontier

    def _decide(self, conjunction: Conjunction) -> Search:
        if conjunction.required.tobytes() in self._refuted:
            return
        context, frontier, doubt = self._context, self._frontier(conjunction), Doubt()
        found, helpers = frontier.found, context.query.helpers
        delegated = DelegatedWork[Findings](helpers)

        def least_bound() -> float:
            return min(each.least_bound for each in (found, *delegated))

        while True:
            if found.points:
                conjunction.offer(points := np.column_stack(found.points[-8:]))
                context.seeds.extend(points.T)
                found.points.clear()
            for name in list(found.counts):
                context.count(name, found.counts.pop(name))
            for leaf in _one_by_one(found.leaves):
                phases, share, floor = (
                    frontier.dual.phases(leaf.states[0], context.bounds.phases),
                    leaf.share[0],
                    least_bound(),
                )
                try:
                    for step in self._lp_tree.decide(conjunction, phases, leaf.bound[0]):
                        yield step and doubt.report(found.settled + share * step.settled, min(floor, step.bound))
                    found.settled += share
                except Undecided as error:
                    doubt.note(error)
            yield doubt.report(found.settled, least_bound())
            if not (found.stack or delegated):
                break
            budget = context.budget.part(sharers=helpers.sharers)
            while found.stack and helpers.has_room and (spare := frontier.spare(budget.memory)):
                delegated.send(
                    Findings(spare.found.stack.copy()), spare.turn, context.level, budget.part(delegated.seconds)
                )
            if found.stack:
                before, count = time.perf_counter(), found.counts["subproblems"]
                frontier.step(context.level, budget)
                each = (time.perf_counter() - before) / (found.counts["subproblems"] - count)
                self.seconds_per_subproblem = min(self.seconds_per_subproblem, each)
            for given, result in delegated.returned(is_idle=not found.stack):
                found.add(result or given)
        doubt.conclude()
        self._refuted.add(conjunction.required.tobytes())


def _one_by_one(pile: list[Subproblems]) -> Iterator[Subproblems]:
    """Each leaves the pile only when its turn comes."""
    while pile:
        first, rest = pile[-1].take(slice(1)), pile.pop().take(slice(1, None))
        pile += [rest] * bool(len(rest))
        yield first


def in_rounds(context: Context) -> Search:
    """Tightening goes on while the search would take longer than it, and while it pays."""
    refuted: set[bytes] = set()
    brancher = _Brancher(context, FoldedNetwork.of(context.bounds, context.budget), refuted)
    runner, reluctance = Runner(brancher.search()), 1.0
    try:
        for splits in (*heuristics.TIGHTENING_SPLITS, None):
            while splits is None or not _is_worth_tightening(brancher, runner, splits, reluctance):
                if runner.step():
                    return
                yield runner.progress
            folded = yield from tightened(context, splits)
            context.count("rounds of tightening")
            context, old_gap = context.with_bounds(folded.bounds), brancher.gap
            fresh = _Brancher(context, folded, refuted)
            fresh.seconds_per_subproblem = brancher.seconds_per_subproblem
            runner.search.close()
            brancher, runner = fresh, Runner(fresh.search())
            if runner.step():
                return
            reluctance = 3.0 if splits and brancher.gap > (1 - heuristics.LITTLE_GAIN) * old_gap else 1.0
    finally:
        runner.search.close()


def _is_worth_tightening(brancher: _Brancher, runner: Runner, splits: int, reluctance: float) -> bool:
    if brancher.suits_lp or not runner.progress or len(brancher.unit_counts) < 2:
        return False
    # On average, a unit's bounds pass through half of the layers.
    cost = brancher.seconds_per_subproblem * sum(brancher.unit_counts[1:]) * (1.5 + 1.5 * splits) / brancher.hands
    odds = runner.progress.settled / max(1 - runner.progress.settled, 1e-9)
    return runner.delay > reluctance * cost * min(heuristics.LEAST_PATIENCE + odds, heuristics.MOST_PATIENCE)


def unless_marginal(context: Context, search: Search) -> Search:
    """A bound within rounding of the level may never rise, and only `branch` goes to exact arithmetic early."""
    bounds, last = context.bounds, context.problem.graph.last
    is_marginal = (
        context.problem.goal.value(bounds.low[last] + heuristics.WITHIN_ROUNDING * bounds.noise[last]) > context.level
    )
    yield from branch(context) if is_marginal else search


def branch(context: Context) -> Search:
    return unless_bounds_refute(context, in_rounds(context))
