"""Phase splitting with a warm-started LP at every node, and exact arithmetic where that cannot tell."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Generator
from contextlib import nullcontext, suppress
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.errors import OutOfTime, Undecided
from relucid.encoding.relaxation import Relaxation
from relucid.graph.intervals import why_unbounded
from relucid.ops import Staircase
from relucid.ops.operator import open_units
from relucid.search import heuristics
from relucid.search.attack.polish import phases_at, polish_once
from relucid.search.branch.exact import Refuted, Unsettled, decide_exactly
from relucid.search.conjunctions import Conjunction
from relucid.search.context import Context, Doubt, Search
from relucid.search.quantized.codes import is_small, run_every_code
from relucid.solvers.lp import Solution

Phases: TypeAlias = dict[int, Mask]
Split: TypeAlias = tuple[int, int, list[Indices]]  # a node, a unit, and its phases in two groups


class _Node(NamedTuple):
    priority: float
    number: int
    phases: Phases
    share: float
    bound: float


def patiently(context: Context, solve: Callable[[float], Solution]) -> Generator[None, None, Solution]:
    """Solve an LP in turns, so that a long one neither holds up the others nor outlasts the deadline."""
    context.count("LPs")
    seconds = heuristics.LP_TURN_SECONDS
    while (solution := solve(min(seconds, context.budget.remaining))).interrupted:
        yield None
        context.budget.check()
        seconds = min(2 * seconds, 8 * heuristics.LP_TURN_SECONDS)
    return solution


class LpTree:
    def __init__(self, context: Context, bounds: Bounds) -> None:
        self._context, self._bounds = context, bounds
        self.relaxation = Relaxation(bounds, context.problem.on_inputs, context.bounds)
        self._is_exact = context.judge.network.arithmetic == "real" and not context.query.is_minimising
        self._exact_pause, self._exact_wait = 1, 0
        rows = self.relaxation.encoding.nonlinear.values()
        # What integrality rules out comes with no multipliers for a certificate.
        self._has_integers = not (bounds.ball or context.notes) and any(len(each.integers) for each in rows)

    def decide(self, conjunction: Conjunction, phases: Phases, bound: float = -math.inf) -> Search:
        """A proof goes depth first, which keeps the LP's basis warm. Minimising goes best first, to raise the bound."""
        context, numbers = self._context, itertools.count(step=-1)
        queue, settled, doubt = [_Node(0.0, next(numbers), phases, 1.0, bound)], 0.0, Doubt()
        while queue:
            _, _, phases, share, bound = heapq.heappop(queue)
            split = None
            if not bound > context.level:
                solution = yield from self.solve(phases, conjunction)
                bound = max(bound, solution.bound)
                if self._has_integers and -math.inf < solution.bound <= bound <= context.level < math.inf:
                    left = self.relaxation.implied(phases, solution, context.level)
                    if left is None:
                        bound = math.inf
                    elif self.relaxation.widest_gap(left, solution):  # or else a leaf would be judged by a stale LP
                        phases = left
                try:
                    split = None if bound > context.level else self.examine(conjunction, phases, solution, bound)
                except Undecided as error:
                    doubt.note(error)
            if split:
                node, unit, halves = split
                has_room = len(queue) < heuristics.MOST_QUEUED and context.budget.fits(
                    len(queue) * (1000 + phases[node].nbytes)
                )
                is_best_first = context.query.is_minimising and has_room
                for half in halves:
                    own = phases[node].copy()
                    own[unit] = np.isin(np.arange(own.shape[1]), half)
                    priority = bound if is_best_first else -math.inf
                    heapq.heappush(queue, _Node(priority, next(numbers), phases | {node: own}, share / 2, bound))
            else:
                settled += share
            is_sorted = queue and queue[0].priority == queue[0].bound > -math.inf
            floor = queue[0].bound if is_sorted else min((each.bound for each in queue), default=math.inf)
            yield doubt.report(settled, floor)
        doubt.conclude()

    def solve(self, phases: Phases, conjunction: Conjunction) -> Generator[None, None, Solution]:
        self.relaxation.restrict(phases, conjunction.required)
        solution = yield from patiently(self._context, self.relaxation.minimise)
        if conjunction.notes and solution.bound > self._context.level:
            conjunction.notes.closed(self.relaxation, phases, solution.duals)
        return solution

    def examine(self, conjunction: Conjunction, phases: Phases, solution: Solution, bound: float) -> Split | None:
        """How to split a node that the LP did not refute, or None if it is settled in another way."""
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
            if (
                (is_marginal or not split)
                and not bound > context.level
                and self._meets_in_region_of(start, conjunction)
            ):
                return None
        if bound > context.level:
            return None
        if split and not is_marginal:
            return split
        fallback = _last_open_unit(phases)
        is_stuck = not (split or context.query.is_minimising or self._bounds.graph.is_piecewise_linear)
        if is_stuck and (cause := why_unbounded(self._bounds, "float64")):
            raise Undecided(cause)
        if not self._is_exact:
            if not split and not context.query.is_minimising:
                self._offer_inner_point(phases, conjunction)
            return self._without_exact_arithmetic(split or (fallback if solution.point is None else None), bound)
        return self._with_exact_arithmetic(conjunction, phases, start, split or fallback)

    def _examine_on_codes(self, conjunction: Conjunction, phases: Phases, solution: Solution) -> Split | None:
        """An LP cannot tell what happens at a tie, but the inputs can always be split until few enough are left."""
        context, codes = self._context, self._bounds.graph.nodes[0]
        assert isinstance(codes.op, Staircase)
        low, high = codes.op.narrow(self._bounds.low[codes.id], self._bounds.high[codes.id], phases[codes.id])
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

    def _offer_inner_point(self, phases: Phases, conjunction: Conjunction) -> None:
        """Off the kinks, a saturated unit gives a tie exactly, whatever the weights. An LP's own point lies on them."""
        relaxation, context = self.relaxation, self._context
        relaxation.restrict(phases, conjunction.required, relaxation.zero)
        cost = np.random.default_rng(0).normal(size=relaxation.encoding.rows.width)
        corners = [relaxation.minimise(heuristics.LP_TURN_SECONDS, sign * cost).point for sign in (1, -1)]
        if corners[0] is not None and corners[1] is not None:
            context.offer(relaxation.inputs(corners[0] / 2 + corners[1] / 2))

    def _without_exact_arithmetic(self, split: Split | None, bound: float) -> Split | None:
        query = self._context.query
        if not split:
            if not query.is_minimising:
                network = self._context.judge.network
                rounding = "quantization" if network.is_quantized else f"{network.precision} rounding"
                if not self._bounds.graph.is_piecewise_linear:
                    raise Undecided(f"the margin is within the slack of its smooth activations and of {rounding}")
                raise Undecided(f"the margin is within what {rounding} can change")
            query.level = min(query.level, math.nextafter(bound, -math.inf))  # the bracket can be no narrower
        return split

    def _with_exact_arithmetic(
        self, conjunction: Conjunction, phases: Phases, start: Floats, split: Split | None
    ) -> Split | None:
        # It is slow, so away from the leaves it gets a short time, and each failure doubles that and the wait.
        self._exact_wait -= 1
        if split and self._exact_wait > 0:
            return split
        self._context.count("exact LPs")
        context = self._context
        answer: Refuted | Unsettled | list[Fraction] = Unsettled()
        if split:
            budget = context.budget.part(heuristics.EXACT_SECONDS * self._exact_pause)
            context = replace(context, query=replace(context.query, budget=budget))
        with suppress(OutOfTime, Undecided) if split else nullcontext():
            answer = decide_exactly(context, self._bounds, phases, conjunction.required, start)
        if isinstance(answer, Unsettled):
            self._exact_pause = self._exact_wait = 2 * self._exact_pause
            if not split:
                raise Undecided("the margin is within rounding of zero on the surface of the ball")
            return split
        self._exact_pause = 1
        if not isinstance(answer, Refuted):
            conjunction.accept(answer)
        elif conjunction.notes:
            conjunction.notes.closed(self.relaxation, phases, None)
        return None


def _halved(phases: Phases, node: int, unit: int) -> Split:
    options = np.flatnonzero(phases[node][unit])
    return node, unit, np.split(options, [len(options) // 2])


def _last_open_unit(phases: Phases) -> Split | None:
    for node in sorted(phases, reverse=True):
        for unit in open_units(phases[node])[:1].tolist():
            return _halved(phases, node, unit)
    return None
