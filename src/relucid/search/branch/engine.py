"""The `branch` engine: split the phases of activations and maxima.

It is sound. Over the reals it is complete on continuous piecewise-linear networks, except on the surface of a ball. In
a runtime's arithmetic, a margin within rounding of zero may give `unknown`.

Large problems are bounded in batches, by ascent on the relaxations' slopes and on multipliers for the splits (the alpha
and beta of beta-CROWN). Small ones, and the leaves of large ones, go to the LP. A search that makes too little headway
starts again from tighter bounds on the units.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from relucid.bounding.conflicts import Conflicts
from relucid.bounding.dual import POLISH, THOROUGH, Dual, Subproblems
from relucid.bounding.folding import FoldedNetwork
from relucid.bounding.tightening import tuned_roots
from relucid.core.arrays import Array
from relucid.core.budget import Budget
from relucid.encoding.network import estimated_entries
from relucid.ops.operator import open_units
from relucid.parallel.helpers import DelegatedWork
from relucid.search import heuristics
from relucid.search.branch.frontier import Findings, Frontier
from relucid.search.branch.tighter_bounds import tightened
from relucid.search.conjunctions import Conjunction, by_conjunctions
from relucid.search.context import Context, Search, unless_bounds_refute
from relucid.search.schedule import Runner
from relucid.search.tree import Tally

if TYPE_CHECKING:
    from relucid.search.branch.lp_tree import LpTree


class _Brancher:
    """A search on one set of bounds. `refuted` has the conjunctions that need none, and gains those that it settles."""

    def __init__(self, context: Context, folded: FoldedNetwork, refuted: set[bytes]) -> None:
        self._context, self._folded, self._refuted = context.with_bounds(folded.bounds), folded, refuted
        bounds = folded.bounds
        kinds = [op for node, op in bounds.graph.nonlinear() if len(open_units(bounds.phases[node.id]))]
        self.unit_counts = [len(layer.units.positions) for layer in folded.layers if layer.units]
        # The LP bounds maxima and quantizers better than the ascent does.
        has_only_activations = not any(op.as_maximum or op.as_quantizer for op in kinds)
        # It also finds the best weights for a conjunction of several margins, which the ascent only approaches.
        conjunctions = [gate for gate in context.problem.goal.post_order() if gate.needs_all]
        has_single_margins = all(len(gate.margins) + len(gate.gates) <= 1 for gate in conjunctions)
        suits_batches = has_only_activations and has_single_margins and sum(self.unit_counts) > heuristics.FEW_UNITS
        self.suits_lp = not suits_batches and estimated_entries(bounds) <= heuristics.SMALL_LP_ENTRIES
        self.seconds_per_subproblem = math.inf
        self._tuned: dict[int, Array] = {}  # the parameters that were found for some open margins

    @cached_property
    def _lp_tree(self) -> LpTree:
        # HiGHS takes a while to load, and most queries end before this.
        from relucid.search.branch.lp_tree import LpTree

        return LpTree(self._context, self._context.bounds)

    def search(self) -> Search:
        yield from self._tune_margins()
        yield from by_conjunctions(self._context, self._decide)

    def _tune_margins(self) -> Search:
        """Raise the open margins' bounds by tuned slopes, all at once, so that fewer need a search of their own."""
        context, lower = self._context, self._folded.bounds.low[self._context.problem.graph.last]
        margins = np.flatnonzero(~(lower > context.level))
        if context.notes:  # these bounds come with no multipliers for a certificate
            return
        if not 1 < len(margins) <= heuristics.MOST_MARGINS_TO_TUNE:
            return
        for start in range(0, len(margins), heuristics.MARGINS_PER_TURN):
            rows = margins[start : start + heuristics.MARGINS_PER_TURN]
            tuned = tuned_roots(self._folded, rows, context.level, context.query.device, context.budget)
            lower[rows] = tuned.bound
            if not start:  # those of all turns could take much memory
                self._tuned = dict(zip(rows.tolist(), tuned.parameters, strict=True))
            yield None

    def tightening_seconds(self, splits: int) -> float:
        """About what a round of tightening would take, with so many splits for each bound."""
        processes = min(1 + self._context.query.helpers.size, heuristics.MOST_TIGHTENING_PROCESSES)
        subproblems = heuristics.SUBPROBLEMS_PER_TIGHTENED_UNIT * sum(self.unit_counts[1:]) * (1 + splits)
        return self.seconds_per_subproblem * subproblems / processes

    @property
    def gap(self) -> float:
        """How far the bound at the root is from a proof."""
        return self._context.level - self._context.least_value(self._folded.bounds)

    def _frontier(self, conjunction: Conjunction) -> Frontier:
        context, required = self._context, np.unique(conjunction.required)
        bounds, last = context.bounds, context.problem.graph.last
        make_dual = conjunction.notes.dual if conjunction.notes else Dual
        dual = make_dual(
            self._folded, self._folded.reading(last, required), context.query.device, optimises_weights=True
        )
        frontier = Frontier(
            dual,
            heuristics.WITHIN_ROUNDING * bounds.noise[last][required],
            context.query.is_minimising,
            Conflicts(dual),
        )
        lower = bounds.low[last][required]
        root = dual.roots(np.eye(1, len(lower), int(lower.argmax())), lower.max(keepdims=True))
        effort = THOROUGH
        if len(required) == 1 and int(required[0]) in self._tuned:
            root.parameters[0], effort = self._tuned[int(required[0])], POLISH
        improved = dual.improve(root, effort, context.level, context.budget)
        if len(required) == 1:
            bounds.low[last][required] = improved.subproblems.bound
        frontier.file(improved, context.level)
        if self.suits_lp:
            frontier.found.for_lp, frontier.found.stack = frontier.found.for_lp + frontier.found.stack, []
        return frontier

    def _decide(self, conjunction: Conjunction) -> Search:
        if conjunction.required.tobytes() in self._refuted:
            return
        context, frontier, tally = self._context, self._frontier(conjunction), Tally()
        found, delegated = frontier.found, DelegatedWork[Findings](context.query.helpers)

        def least_bound() -> float:
            return min(each.least_bound for each in (found, *delegated))

        while True:
            self._collect(found, conjunction, tally)
            for leaf in _one_by_one(found.for_lp):
                phases, bound = frontier.dual.phases(leaf.states[0], context.bounds.phases), float(leaf.bound[0])
                by_lps = self._lp_tree.decide(conjunction, phases, bound)
                yield from tally.follow(by_lps, float(leaf.share[0]), -math.inf, least_bound())
                if found.for_lp:
                    yield tally.report(least_bound())
            yield tally.report(least_bound())
            if not (found.stack or delegated):
                break
            budget = context.budget.part(sharers=context.query.helpers.sharers)
            self._share_out(frontier, delegated, budget)
            if found.stack:
                self._step(frontier, budget)
            for given, result in delegated.returned(is_idle=not found.stack):
                found.add(result or given)  # a helper with no result has settled nothing, so its work comes back
        tally.conclude()
        self._refuted.add(conjunction.required.tobytes())

    def _collect(self, found: Findings, conjunction: Conjunction, tally: Tally) -> None:
        """Take the points, counts and settled share out of `found`."""
        if found.points:
            points = np.column_stack(found.points[-heuristics.POINTS_OFFERED :])
            conjunction.offer(points)
            self._context.seeds.extend(points.T)
            found.points.clear()
        for name in list(found.counts):
            self._context.count(name, found.counts.pop(name))
        tally.settled += found.settled
        found.settled = 0.0

    def _share_out(self, frontier: Frontier, delegated: DelegatedWork[Findings], budget: Budget) -> None:
        helpers, level = self._context.query.helpers, self._context.level
        while frontier.found.stack and helpers.has_room and (spare := frontier.spare(budget.memory)):
            delegated.send(Findings(spare.found.stack.copy()), spare.turn, level, budget.part(delegated.seconds))

    def _step(self, frontier: Frontier, budget: Budget) -> None:
        started, counts = time.perf_counter(), frontier.found.counts
        before = counts["subproblems"]
        frontier.step(self._context.level, budget)
        seconds_each = (time.perf_counter() - started) / (counts["subproblems"] - before)
        self.seconds_per_subproblem = min(self.seconds_per_subproblem, seconds_each)


def _one_by_one(pile: list[Subproblems]) -> Iterator[Subproblems]:
    """Single subproblems. Each leaves the pile only when its turn comes, so the pile's bounds cover all the rest."""
    while pile:
        batch = pile.pop()
        if len(batch) > 1:
            pile.append(batch.take(slice(1, None)))
        yield batch.take(slice(1))


def in_rounds(context: Context) -> Search:
    """Search, and start again on tighter bounds whenever the search is on course to take longer than those would."""
    refuted: set[bytes] = set()
    brancher = _Brancher(context, FoldedNetwork.of(context.bounds, context.budget), refuted)
    runner, reluctance = Runner(brancher.search()), 1.0
    try:
        for splits in (*heuristics.TIGHTENING_SPLITS, None):  # at None, the search runs to its end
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
            if runner.step():  # it tunes the new bounds, so it comes before the gaps are compared
                return
            gained_little = splits and brancher.gap > (1 - heuristics.LITTLE_GAIN) * old_gap
            reluctance = heuristics.RELUCTANCE if gained_little else 1.0
    finally:
        runner.search.close()


def _is_worth_tightening(brancher: _Brancher, runner: Runner, splits: int, reluctance: float) -> bool:
    """Whether the seconds spent searching, `runner.delay`, exceed a multiple of what tightening would take.

    The multiple grows with the share that is settled already.
    """
    if brancher.suits_lp or not runner.progress or len(brancher.unit_counts) < 2:
        return False
    odds = runner.progress.settled / max(1 - runner.progress.settled, 1e-9)
    patience = min(heuristics.LEAST_PATIENCE + odds, heuristics.MOST_PATIENCE)
    return runner.delay > reluctance * patience * brancher.tightening_seconds(splits)


def unless_marginal(context: Context, search: Search) -> Search:
    """Run `branch` in place of another engine's `search` if the bound is within rounding of the level.

    Only `branch` turns to exact arithmetic early.
    """
    bounds, last = context.bounds, context.problem.graph.last
    hopeful = bounds.low[last] + heuristics.WITHIN_ROUNDING * bounds.noise[last]
    if context.problem.goal.value(hopeful) > context.level:
        yield from branch(context)
    else:
        yield from search


def branch(context: Context) -> Search:
    return unless_bounds_refute(context, in_rounds(context))
