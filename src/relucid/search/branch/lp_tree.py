"""Phase splitting with a warm-started LP at every node, and exact arithmetic where that cannot tell.

Sound. On a piecewise-linear network over the reals it is complete, except on the surface of a ball.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import TypeAlias

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.errors import OutOfTime, Undecided
from relucid.encoding.relaxation import Relaxation, Split
from relucid.graph.intervals import why_unbounded
from relucid.ops.operator import open_units
from relucid.search import heuristics
from relucid.search.attack.polish import phases_at, polish_once
from relucid.search.branch.exact import Refuted, Unsettled, decide_exactly
from relucid.search.branch.rational_backsub import RationalBacksub
from relucid.search.conjunctions import Conjunction
from relucid.search.context import Context, Search
from relucid.search.enumeration import is_small, run_every_code
from relucid.search.tree import Division, Expansion, OpenPart, PartQueue, branch_and_bound, by_bound
from relucid.solvers.lp import Solution

Phases: TypeAlias = dict[int, Mask]


def patiently(context: Context, solve: Callable[[float], Solution]) -> Generator[None, None, Solution]:
    """Solve an LP in turns, so that a long one neither holds up the others nor outlasts the deadline."""
    context.count("LPs")
    seconds = heuristics.LP_TURN_SECONDS
    while (solution := solve(context.query.turn(seconds))).interrupted:
        yield None
        context.budget.check()
        seconds = min(2 * seconds, heuristics.LP_LONGEST_TURN)
    return solution


class _Ration:
    """When a costly step is next due. Each time that it gains little, the number of nodes to wait doubles."""

    def __init__(self, share_that_pays: float, first_wait: int = 0) -> None:
        self._share_that_pays, self._pause, self._wait = share_that_pays, 1, first_wait

    def is_due(self) -> bool:
        self._wait -= 1
        return self._wait < 0

    def has_paid(self, share_of_gap: float) -> bool:
        if share_of_gap > self._share_that_pays:
            self._pause = 1
            return True
        self._pause = self._wait = 2 * self._pause
        return False


class LpTree:
    def __init__(self, context: Context, bounds: Bounds) -> None:
        self._context, self._bounds = context, bounds
        self.relaxation = Relaxation(bounds, context.problem.on_inputs, context.bounds)
        is_real_decision = context.judge.network.arithmetic == "real" and not context.query.is_minimising
        self._is_exact = (
            is_real_decision and not context.problem.graph.has_coupled
        )  # whether rationals can settle a leaf
        self._exact_pause, self._exact_wait, self._exact_is_due = 1, 0, -math.inf
        self._rational_backsub = RationalBacksub(context.problem, bounds, context.budget)
        self._true_phases: Phases = {}  # once they are known
        self._ties = 0  # linear regions so far whose least margin is about zero
        rows = self.relaxation.encoding.nonlinear.values()
        self._has_codes = not bounds.ball and any(each.op.as_quantizer for each in rows)
        # What integrality rules out comes with no multipliers for a certificate.
        self._has_integers = not (bounds.ball or context.notes) and any(len(each.integers) for each in rows)
        self._cuts = _Ration(heuristics.CUTS_PAY, heuristics.NODES_BEFORE_CUTS)
        self._trials = _Ration(heuristics.TRIAL_SPLITS_PAY)  # from the root on, where a poor split doubles all the work

    def decide(self, conjunction: Conjunction, phases: Phases, bound: float = -math.inf) -> Search:
        """A proof goes depth first, which keeps the LP's basis warm. Minimising goes best first, to raise the bound."""
        context = self._context
        orders = [by_bound] if context.query.is_minimising else []
        table_bytes = max((table.nbytes for table in phases.values()), default=0)  # a split copies one table
        queue = PartQueue[OpenPart[Phases]](context.budget, orders, table_bytes)
        root = OpenPart(phases, bound=bound)
        return branch_and_bound(root, partial(self._expand, conjunction), queue, lambda: context.level)

    def _expand(self, conjunction: Conjunction, part: OpenPart[Phases]) -> Expansion[Phases]:
        context, phases = self._context, self._without_slivers(part.item)
        solution = yield from self.solve(phases, conjunction)
        if self._has_codes and self._has_integers and self._cuts.is_due():
            solution = yield from self._with_cuts(solution)
        bound = max(part.bound, solution.bound)
        if bound > context.level:
            return None
        if self._has_integers and math.isfinite(solution.bound) and math.isfinite(context.level):
            left = self.relaxation.implied(phases, solution, context.level)
            if left is None:
                return None
            if self.relaxation.widest_gap(left, solution):  # or else a leaf would be judged by a stale LP
                phases = left
        split = self.examine(conjunction, phases, solution, bound)
        if split is None:
            return None
        if self._has_codes and self._trials.is_due():
            split = (yield from self._best_on_trial(conjunction, phases, solution)) or split
        node, unit, halves = split
        return Division([_restricted(phases, node, unit, half) for half in halves], bound)

    def _gap(self, solution: Solution) -> float | None:
        """How far a solved LP's bound is below the level, if that is a positive number."""
        gap = self._context.level - solution.bound
        return gap if solution.point is not None and 0 < gap < math.inf else None

    def _with_cuts(self, solution: Solution) -> Generator[None, None, Solution]:
        """Rounds of cuts, for as long as they raise the bound."""
        while gap := self._gap(solution):
            before = solution.bound
            if self.relaxation.cut_off(solution):
                self._context.count("rounds of cuts")
                solution = yield from patiently(self._context, self.relaxation.minimise)
            if not self._cuts.has_paid((solution.bound - before) / gap):
                break
        return solution

    def _best_on_trial(
        self, conjunction: Conjunction, phases: Phases, solution: Solution
    ) -> Generator[None, None, Split | None]:
        """Strong branching. Most fractional codes can be made whole at no cost, and only a trial tells which cannot."""
        if not (gap := self._gap(solution)):
            return None
        best, best_gain = None, 0.0
        for node, unit, halves in self.relaxation.wide_gaps(phases, solution, heuristics.TRIAL_SPLITS_PER_NODE):
            shares = []
            for half in halves:
                child = yield from self.solve(_restricted(phases, node, unit, half), conjunction)
                shares.append(min(max((child.bound - solution.bound) / gap, heuristics.LEAST_TRIAL_GAIN), 1))
            if (gain := math.sqrt(math.prod(shares))) > best_gain:
                best, best_gain = (node, unit, halves), gain
            if gain > heuristics.AMPLE_TRIAL_GAIN:
                break
        self._trials.has_paid(best_gain)
        return best

    def solve(self, phases: Phases, conjunction: Conjunction) -> Generator[None, None, Solution]:
        self.relaxation.restrict(phases, conjunction.required)
        solution = yield from patiently(self._context, self.relaxation.minimise)
        if conjunction.notes and solution.bound > self._context.level:
            conjunction.notes.closed(self.relaxation, phases, solution.duals)
        return solution

    def examine(self, conjunction: Conjunction, phases: Phases, solution: Solution, bound: float) -> Split | None:
        """How to split a node that the LP did not refute, or None if it needs no more work.

        It raises Undecided if the node can be neither split nor settled. Offering a point can lower `context.level`,
        so the bound is compared again after each offer.
        """
        context, relaxation = self._context, self.relaxation
        if context.problem.decoding:
            return self._examine_on_codes(conjunction, phases, solution)
        split, is_marginal, start = None, True, context.centre
        if solution.point is not None:
            start = relaxation.inputs(solution.point)
            conjunction.offer(start[:, None])
            split = relaxation.widest_gap(phases, solution)
            is_marginal = relaxation.excess(solution.point) > context.level - relaxation.zero
            if not split and not bound > context.level:
                context.offer(start)  # a runtime's rounding may do what the real network does not
            if is_marginal and self._is_refuted_by_duals(conjunction, phases, solution):
                return None
            may_be_a_leaf = is_marginal or not split
            if may_be_a_leaf and not bound > context.level and self._meets_in_region_of(start, conjunction):
                return None
        if bound > context.level:
            return None
        if split and not is_marginal:
            return split
        fallback = _last_open_unit(phases)
        is_stuck = not (split or context.query.is_minimising or self._bounds.graph.is_piecewise_linear)
        if is_stuck and (cause := why_unbounded(self._bounds, "float64")):
            raise Undecided(cause)
        if self._is_exact:
            return self._with_exact_arithmetic(conjunction, phases, start, split or fallback)
        if not split and not context.query.is_minimising:
            self._offer_inner_point(phases, conjunction)
        elif not split and solution.point is not None and self._bounds.graph.has_steps:
            self._offer_off_the_ties(solution.point, phases, conjunction)
        if not split and solution.point is None:
            split = fallback
        if not split:
            self._give_up_on_leaf(bound)
        return split

    def _is_refuted_by_duals(self, conjunction: Conjunction, phases: Phases, solution: Solution) -> bool:
        """The first failure also rules out slivers of phases, unless a certificate would have to show why."""
        backsub, notes = self._rational_backsub, conjunction.notes
        if not (self._is_exact and backsub.is_possible) or solution.duals is None:
            return False
        with suppress(Undecided, OverflowError):
            if backsub.refutes(self.relaxation, phases, conjunction.required, solution.duals):
                self._context.count("rounded duals")
                if notes:
                    notes.closed(self.relaxation, phases, None)
                return True
            if not (notes or self._true_phases):
                self._true_phases = backsub.phases_without_slivers()
        return False

    def _without_slivers(self, phases: Phases) -> Phases:
        """A unit that is left with only a sliver is on the edge of its true phase."""
        common = {node: phases[node] & table for node, table in self._true_phases.items()}
        return phases | {
            node: np.where(table.any(axis=1, keepdims=True), table, self._true_phases[node])
            for node, table in common.items()
        }

    def _examine_on_codes(self, conjunction: Conjunction, phases: Phases, solution: Solution) -> Split | None:
        """An LP cannot tell what happens at a tie, but the inputs can always be split until few enough are left."""
        context, codes = self._context, self._bounds.graph.nodes[0]
        quantizer = codes.op.as_quantizer
        assert quantizer
        low, high = quantizer.narrow(self._bounds.low[codes.id], self._bounds.high[codes.id], phases[codes.id])
        if is_small(context, low, high):
            run_every_code(context, low, high)
            return None
        split = None
        if solution.point is not None:
            conjunction.offer(self.relaxation.inputs(solution.point)[:, None])
            split = self.relaxation.widest_gap(phases, solution)
        return split or _halved(phases, codes.id, int((high - low).argmax()))

    def _meets_in_region_of(self, point: Floats, conjunction: Conjunction) -> bool:
        """Look for a witness in one linear region. That is cheap even in rationals, which an equality needs."""
        context = self._context
        polished = polish_once(context, self.relaxation, point, conjunction.required)
        if polished is None or not self._is_exact:
            return False
        if context.margins_at(polished[:, None])[conjunction.required].max() > self.relaxation.zero:
            return False
        self._ties += 1
        if self._ties.bit_count() > 1:  # where a margin of zero is not enough, ties are everywhere, so few are tried
            return False
        phases = phases_at(self._bounds, point)
        try:
            answer = decide_exactly(context, self._bounds, phases, conjunction.required, polished)
        except Undecided:
            self._offer_inner_point(phases, conjunction)
            self._offer_inner_point(self._bounds.phases, conjunction)
            return False
        if isinstance(answer, list):
            conjunction.accept(answer)
        return isinstance(answer, list)

    def _inner_point(self, phases: Phases, conjunction: Conjunction, most_excess: float, pairs: int) -> Floats | None:
        """The inputs at the mean of so many pairs of opposite corners of the LP.

        A corner lies on kinks. Away from them, a saturated unit gives a tie exactly, whatever the rounding.
        """
        relaxation = self.relaxation
        relaxation.restrict(phases, conjunction.required, most_excess)
        costs = np.random.default_rng(0).normal(size=(pairs, relaxation.encoding.rows.width))
        seconds = self._context.query.turn(heuristics.LP_TURN_SECONDS)
        found = (relaxation.minimise(seconds, sign * cost).point for cost in costs for sign in (1, -1))
        corners = [corner for corner in found if corner is not None]
        return relaxation.inputs(np.mean(corners, axis=0)) if corners else None

    def _offer_inner_point(self, phases: Phases, conjunction: Conjunction) -> None:
        if (point := self._inner_point(phases, conjunction, self.relaxation.zero, pairs=1)) is not None:
            self._context.offer(point)

    def _offer_off_the_ties(self, solved: Floats, phases: Phases, conjunction: Conjunction) -> None:
        """A leaf's best corner lies on jumps, and a runtime may take their other side. So try points further in."""
        corner, own = self.relaxation.inputs(solved), self.relaxation.phases_of(solved, phases)
        inner = self._inner_point(own, conjunction, self._context.level, heuristics.CORNERS_OF_A_CELL // 2)
        if inner is not None:
            for share in heuristics.SHARES_OFF_A_TIE:
                self._context.offer(corner + share * (inner - corner))

    def _give_up_on_leaf(self, bound: float) -> None:
        """A decision ends in doubt. A bracket stays as wide as this leaf needs, unless a smaller box would help."""
        query, network = self._context.query, self._context.judge.network
        if self._context.problem.graph.has_coupled:
            cause = "no phase is left to split, and the linear bounds on its products or Softmax are too loose"
            raise Undecided(cause if self._bounds.ball else f"{cause}; --engine bisect splits the inputs instead")
        if query.is_minimising:
            query.level = min(query.level, math.nextafter(bound, -math.inf))
            return
        rounding = "quantization" if network.is_quantized else f"{network.precision} rounding"
        if not self._bounds.graph.is_piecewise_linear:
            raise Undecided(f"the margin is within the slack of its smooth activations and of {rounding}")
        raise Undecided(f"the margin is within what {rounding} can change")

    def _with_exact_arithmetic(
        self, conjunction: Conjunction, phases: Phases, start: Floats, split: Split | None
    ) -> Split | None:
        """Rationals are slow. So above the leaves they get a short time, and each failure doubles it and the wait."""
        self._exact_wait -= 1
        started = time.monotonic()
        if split and (self._exact_wait > 0 or started < self._exact_is_due or self._context.query.is_counted):
            return split
        self._context.count("exact LPs")
        context = self._context
        answer: Refuted | Unsettled | list[Fraction] = Unsettled()
        if split:
            budget = context.budget.part(heuristics.EXACT_SECONDS * self._exact_pause)
            hurried = replace(context, query=replace(context.query, budget=budget))
            with suppress(OutOfTime, Undecided):
                answer = decide_exactly(hurried, self._bounds, phases, conjunction.required, start)
        else:
            answer = decide_exactly(context, self._bounds, phases, conjunction.required, start)
        if isinstance(answer, Unsettled):
            self._exact_pause = self._exact_wait = 2 * self._exact_pause
            self._exact_is_due = started + (time.monotonic() - started) / heuristics.EXACT_TIME_SHARE
            if not split:
                raise Undecided("the margin is within rounding of zero on the surface of the ball")
            return split
        self._exact_pause = 1
        if not isinstance(answer, Refuted):
            conjunction.accept(answer)
        elif conjunction.notes:
            conjunction.notes.closed(self.relaxation, phases, None)
        return None


def _restricted(phases: Phases, node: int, unit: int, kept: Indices) -> Phases:
    table = phases[node].copy()
    table[unit] = np.isin(np.arange(table.shape[1]), kept)
    return phases | {node: table}


def _halved(phases: Phases, node: int, unit: int) -> Split:
    options = np.flatnonzero(phases[node][unit])
    return node, unit, np.split(options, [len(options) // 2])


def _last_open_unit(phases: Phases) -> Split | None:
    for node in sorted(phases, reverse=True):
        if len(units := open_units(phases[node])):
            return _halved(phases, node, int(units[0]))
    return None
