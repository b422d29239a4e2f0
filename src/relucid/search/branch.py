"""The `branch` engine: split the phases of activations and maxima. Sound and complete.

Large problems are bounded in batches by dual ascent. Small ones, and the leaves of large ones, go to the LP.
"""

from __future__ import annotations

import math
import time
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from relucid.basics.errors import Undecided
from relucid.basics.result import Progress
from relucid.domains.backsub import open_units
from relucid.domains.dual import INNER_STEPS, WITHIN_ROUNDING, DualAscent, Subproblems, optimised_bounds
from relucid.encoding.network import estimated_entries
from relucid.search.conjunctions import Conjunction, by_conjunctions
from relucid.search.context import Context, Doubt, Search

if TYPE_CHECKING:
    from relucid.search.lp_tree import LpTree

_SMALL_LP_ENTRIES = 40_000
_ROOT_STEPS, _CHILD_STEPS = 60, 12
_TRIAL_COLUMNS = 16
_TUNED_STEP_COST = 2  # in plain passes over the whole graph
_BEST_FIRST_BYTES = 2**26


class _Brancher:
    def __init__(self, context: Context) -> None:
        self._context = context

    @cached_property
    def _dual(self) -> DualAscent:
        return DualAscent(self._context.bounds)

    @cached_property
    def _lp_tree(self) -> LpTree:
        from relucid.search.lp_tree import LpTree  # HiGHS takes a while to load, and most queries end before this

        return LpTree(self._context, self._context.bounds)

    def decide(self, conjunction: Conjunction) -> Search:
        context, dual = self._context, self._dual
        is_small = estimated_entries(context.bounds) <= _SMALL_LP_ENTRIES
        stack, settled, steps, doubt = [dual.root(conjunction.required)], 0.0, _ROOT_STEPS, Doubt()
        while stack:
            if context.query.is_minimising and sum(part.parameters.nbytes for part in stack) < _BEST_FIRST_BYTES:
                stack = [Subproblems.concatenate(stack)]  # so that the lowest bounds of all come next
            batch = _pop_batch(stack, dual.batch_size)
            outcome = dual.improve(batch, conjunction.required, steps, context.level, context.budget)
            context.count("subproblems", len(batch))
            bounds, steps = outcome.bounded.bound, _CHILD_STEPS
            is_open = ~(bounds > context.level)
            settled += batch.share[~is_open].sum()
            if is_open.any():
                conjunction.offer(outcome.points[:, is_open])
            is_leaf = is_open & (is_small | (outcome.split_unit < 0) | outcome.is_marginal)
            if (is_split := is_open & ~is_leaf).any():
                stack.append(dual.split(outcome.bounded.take(is_split), outcome.split_unit[is_split]))
            floor = min((float(part.bound.min()) for part in stack), default=math.inf)
            for column in np.flatnonzero(is_leaf).tolist():
                is_leaf[column], share = False, batch.share[column]
                others = min(floor, bounds[is_leaf].min(initial=math.inf))
                try:
                    for step in self._lp_tree.decide(conjunction, dual.phases(batch, column), bounds[column]):
                        yield step and doubt.report(settled + share * step.settled, min(others, step.bound))
                    settled += share
                except Undecided as error:
                    doubt.note(error)
            yield doubt.report(settled, floor)
        doubt.conclude()


def _pop_batch(stack: list[Subproblems], size: int) -> Subproblems:
    """The newest subproblems. Depth first keeps the stack small, and a proof must visit them all anyway."""
    parts: list[Subproblems] = []
    while stack and size:
        parts.append(stack.pop())
        if len(parts[-1]) > size:
            order = np.argsort(parts[-1].bound)
            stack.append(parts[-1].take(order[size:]))
            parts[-1] = parts[-1].take(order[:size])
        size -= len(parts[-1])
    return Subproblems.concatenate(parts)


def unless_bounds_refute(context: Context, search: Search) -> Search:
    """Try intervals, then back-substitution, and only then `search`."""
    if context.refutes(context.rough_bounds):
        return
    yield Progress(0.0, context.least_value(context.rough_bounds))
    if not context.refutes(context.bounds):
        yield Progress(0.0, context.least_value(context.bounds))
        yield from search


def unless_marginal(context: Context, search: Search) -> Search:
    """A bound within rounding of the level may never rise, and only `branch` goes to exact arithmetic early."""
    bounds, last = context.bounds, context.problem.graph.last
    is_marginal = context.problem.goal.value(bounds.low[last] + WITHIN_ROUNDING * bounds.noise[last]) > context.level
    yield from branch(context) if is_marginal else search


def _in_two_stages(context: Context) -> Search:
    """If a quick search does not do, tune the inner bounds too, and start again from those."""
    started = time.perf_counter()
    context.bounds.least(context.problem.graph.last, np.ones((len(context.problem.comparisons), _TRIAL_COLUMNS)))
    columns = 2 * sum(len(open_units(phases)) for phases in list(context.bounds.phases.values())[1:])
    tuning_seconds = (time.perf_counter() - started) / _TRIAL_COLUMNS * columns * INNER_STEPS * _TUNED_STEP_COST
    is_worth_tuning = columns > 0 and estimated_entries(context.bounds) > _SMALL_LP_ENTRIES
    spent, started = 0.0, time.perf_counter()
    with closing(by_conjunctions(context, _Brancher(context).decide)) as search:
        for step in search:
            spent += time.perf_counter() - started
            yield step
            if is_worth_tuning and step and spent * (1 - step.settled) > tuning_seconds * (0.3 + step.settled):
                break
            started = time.perf_counter()
        else:
            return
    context = context.with_bounds((yield from optimised_bounds(context.bounds, context.budget)))
    yield from by_conjunctions(context, _Brancher(context).decide)


def branch(context: Context) -> Search:
    return unless_bounds_refute(context, _in_two_stages(context))
