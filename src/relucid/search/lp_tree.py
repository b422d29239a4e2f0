"""Depth-first phase splitting with a warm-started LP at every node, and exact arithmetic where that cannot tell."""

from __future__ import annotations

import math
from collections.abc import Generator
from typing import TypeAlias

import numpy as np

from relucid.basics.arrays import Indices, Mask
from relucid.basics.errors import Undecided
from relucid.basics.result import Progress
from relucid.domains.backsub import open_units
from relucid.encoding.relaxation import Relaxation
from relucid.model.graph import INPUT
from relucid.search.conjunctions import Conjunction
from relucid.search.context import Context, Search
from relucid.search.exact import Refuted, Unsettled, decide_exactly
from relucid.search.polish import polish_once
from relucid.solvers.lp import Solution

Phases: TypeAlias = dict[int, Mask]
_Split: TypeAlias = tuple[int, int, Indices]  # a node, a unit, and its phases in the order in which to halve them

_SECONDS_PER_TURN = 0.25
_NEGLIGIBLE_GAP = 1e-9  # relative to the unit's range


class LpTree:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._relaxation = Relaxation(context.bounds, context.problem.on_inputs)
        self._exact_pause, self._exact_wait = 1, 0

    def decide(self, conjunction: Conjunction, phases: Phases) -> Search:
        stack, settled, doubt = [(phases, 1.0, -math.inf)], 0.0, None
        while stack:
            phases, share, _ = stack.pop()
            solution = yield from self._solve(phases, conjunction.required)
            try:
                split = None if solution.bound > 0 else self._examine(conjunction, phases, solution)
            except Undecided as error:
                split, doubt = None, error
            if split:
                node, unit, options = split
                for half in np.split(options, [len(options) // 2]):
                    own = phases[node].copy()
                    own[unit] = np.isin(np.arange(own.shape[1]), half)
                    stack.append((phases | {node: own}, share / 2, solution.bound))
            else:
                settled += share
            yield Progress(settled, min((bound for _, _, bound in stack), default=0.0))
        if doubt:
            raise doubt

    def _solve(self, phases: Phases, required: Indices) -> Generator[None, None, Solution]:
        self._context.count("LPs")
        seconds = _SECONDS_PER_TURN
        while (
            solution := self._relaxation.solve(phases, required, min(seconds, self._context.budget.remaining))
        ).interrupted:
            yield None
            seconds = min(2 * seconds, 8 * _SECONDS_PER_TURN)
        return solution

    def _examine(self, conjunction: Conjunction, phases: Phases, solution: Solution) -> _Split | None:
        """How to split a node that the LP did not refute, or None if it is settled in another way."""
        context, relaxation = self._context, self._relaxation
        split, is_marginal = None, True
        start = np.mean([context.bounds.low[INPUT], context.bounds.high[INPUT]], axis=0)
        if solution.point is not None:
            start = relaxation.inputs(solution.point)
            conjunction.offer(start[:, None])
            split, is_marginal = (
                self._widest_gap(phases, solution),
                relaxation.excess(solution.point) > -relaxation.zero,
            )
            if not split and not is_marginal:
                polish_once(context, relaxation, start, conjunction.required)
        fallback = _last_open_unit(phases)
        if split and not is_marginal:
            return split
        # Exact arithmetic is slow, so away from the leaves each failure doubles the wait for the next try.
        self._exact_wait -= 1
        if fallback and self._exact_wait > 0:
            return split or fallback
        context.count("exact LPs")
        try:
            answer = decide_exactly(context, phases, conjunction.required, start)
        except Undecided:
            if not fallback:
                raise
            answer = Unsettled()
        if isinstance(answer, Unsettled):
            self._exact_pause = self._exact_wait = 2 * self._exact_pause
            if not fallback:
                raise Undecided("exact arithmetic left a leaf unsettled")
            return split or fallback
        self._exact_pause = 1
        if not isinstance(answer, Refuted):
            conjunction.accept(answer)
        return None

    def _widest_gap(self, phases: Phases, solution: Solution) -> _Split | None:
        """The open unit whose error at the LP's point moves the objective most."""
        assert solution.point is not None and solution.duals is not None
        lp, best, choice = self._relaxation.lp, 0.0, None
        influence = lp.absolute_weighted_rows(solution.duals)
        for node, rows in self._relaxation.encoding.nonlinear.items():
            gaps, ranges = rows.gaps(solution.point, phases[node]), (lp.high - lp.low)[rows.outputs]
            is_wrong = (phases[node][rows.units].sum(axis=1) > 1) & (gaps > _NEGLIGIBLE_GAP * ranges)
            scores = np.where(is_wrong, gaps * (influence[rows.outputs] + 1e-9), 0)
            if scores.max() > best:
                index = int(scores.argmax())
                unit = int(rows.units[index])
                best, choice = (
                    scores[index],
                    (node, unit, rows.order(index, solution.point, np.flatnonzero(phases[node][unit]))),
                )
        return choice


def _last_open_unit(phases: Phases) -> _Split | None:
    for node in sorted(phases, reverse=True):
        for unit in open_units(phases[node])[:1].tolist():
            return node, unit, np.flatnonzero(phases[node][unit])
    return None
