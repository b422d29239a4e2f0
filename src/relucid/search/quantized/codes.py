"""Bisection on a quantized input's codes: split until bounds refute a box, or it is small enough to run whole.

Sound and complete.
"""

from __future__ import annotations

import heapq
import itertools
import math
from typing import NamedTuple

import numpy as np

from relucid.bounding.backsub import back_substitute
from relucid.core.arrays import Floats
from relucid.core.budget import Budget
from relucid.core.errors import Undecided
from relucid.graph.intervals import enclose
from relucid.search import heuristics
from relucid.search.context import Context, Doubt, Search

_BOX_BYTES = 500


class _Box(NamedTuple):
    priority: float  # at most the bound
    number: int
    bound: float
    share: float
    low: Floats
    high: Floats


class CodeQueue:
    """Open boxes of codes, each with a bound and its share of the region."""

    def __init__(self, low: Floats, high: Floats, budget: Budget) -> None:
        self._budget = budget
        self._boxes, self._numbers = list[_Box](), itertools.count(step=-1)
        self.put(-math.inf, 1.0, low, high)

    def __len__(self) -> int:
        return len(self._boxes)

    def put(self, bound: float, share: float, low: Floats, high: Floats) -> None:
        has_room = len(self) < heuristics.MOST_QUEUED and self._budget.fits(len(self) * (_BOX_BYTES + 2 * low.nbytes))
        priority = bound if has_room else -math.inf
        heapq.heappush(self._boxes, _Box(priority, next(self._numbers), bound, share, low, high))

    def take(self) -> tuple[float, float, Floats, Floats]:
        return heapq.heappop(self._boxes)[2:]

    @property
    def least(self) -> float:
        return self._boxes[0].priority if self._boxes else math.inf


def code_halves(low: Floats, high: Floats, scores: Floats) -> list[tuple[Floats, Floats]]:
    """A box of codes, split along the axis with the highest score."""
    axis = int(scores.argmax())
    is_axis, middle = np.arange(len(low)) == axis, (low[axis] + high[axis]) // 2
    return [(low, np.where(is_axis, middle, high)), (np.where(is_axis, middle + 1, low), high)]


def every_code(low: Floats, high: Floats) -> Floats:
    free = np.flatnonzero(high > low)
    counts = (high - low + 1)[free].astype(int)
    points = np.repeat(low[:, None], math.prod(counts.tolist()), axis=1)
    points[free] += np.indices(counts.tolist()).reshape(len(free), len(points.T))
    return points


def is_small(context: Context, low: Floats, high: Floats) -> bool:
    """Whether running every code in a box takes about as long as bounding it once."""
    affordable = np.clip(heuristics.CODE_BATCH_CELLS // sum(context.problem.graph.sizes.values()), 16, 8192)
    return bool(np.log(high - low + 1).sum() <= math.log(affordable))


def run_every_code(context: Context, low: Floats, high: Floats) -> None:
    """Settle a small box. Only inputs at which some choice at the ties is unwanted go to the runtime."""
    problem, points = context.problem, every_code(low, high)
    context.count("codes run", len(points.T))
    values = problem.goal.value(enclose(problem.graph, points, context.rough_bounds.noise))
    order = np.argsort(np.nan_to_num(values, nan=-np.inf))
    for chunk in np.split(order, 4 ** np.arange(7)):
        if len(chunk := chunk[~(values[chunk] > context.level)]):
            context.settle(points[:, chunk])


def grid_search(context: Context) -> Search:
    graph, goal = context.problem.graph, context.problem.goal
    queue, settled, doubt = CodeQueue(*context.problem.box.outer, context.budget), 0.0, Doubt()
    while queue:
        bound, share, low, high = queue.take()
        context.count("boxes")
        if is_small(context, low, high) and not bound > context.level:
            try:
                run_every_code(context, low, high)
            except Undecided as error:
                doubt.note(error)
            bound = math.inf
        if not bound > context.level:
            bounds = back_substitute(graph, (low, high), None, context.budget)
            bound = max(bound, context.least_value(bounds))
        if bound > context.level:
            settled += share
        else:
            lower = bounds.low[graph.last]
            deciding = np.eye(len(lower), 1, -int(np.abs(lower - goal.value(lower)).argmin()))
            slopes = np.nan_to_num(np.abs(bounds.linear_bound(graph.last, deciding)[0][:, 0]))
            for half in code_halves(low, high, (high - low) * (slopes + slopes.mean() + 1e-30)):
                queue.put(bound, share / 2, *half)
        yield doubt.report(settled, queue.least)
    doubt.conclude()
