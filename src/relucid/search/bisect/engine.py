"""The `bisect` engine: split the input box until bounds refute every part.

It is sound, and complete on piecewise-linear networks. Threads take boxes best first from one queue, and the compiled
kernel works through each depth first for a while. A box that splitting does not help is *stuck*, and goes to `branch`.
"""

from __future__ import annotations

import math
from collections.abc import Generator
from contextlib import closing
from functools import partial

from relucid.bounding.triangular_form import NoFiniteForm, TooLarge, TriangularForm, triangular_form_of
from relucid.core.arrays import Floats
from relucid.core.errors import Undecided
from relucid.kernels.explorer import OpenBox, load_kernel
from relucid.search import heuristics
from relucid.search.bisect.frontier import BoxFrontier
from relucid.search.bisect.halving import Halving
from relucid.search.bisect.task import task_of
from relucid.search.context import Context, Search
from relucid.search.schedule import Runner, first_of
from relucid.search.tree import by_bound, drive


def _branch(context: Context) -> Search:
    """Few boxes get stuck, so `branch` is imported only when one does."""
    from relucid.search.branch.engine import branch

    return branch(context)


class _Bisection:
    """The open parts of the kernel's search of one box. `depth` counts the fresh starts that it lies within."""

    def __init__(self, context: Context, form: TriangularForm, depth: int) -> None:
        self._context, self._free, self._depth = context, form.free_inputs, depth
        low, high = (tuple(end[self._free].tolist()) for end in context.problem.box.outer)
        root, turns = OpenBox(0.0, 1.0, -math.inf, low, high), context.notes.turns if context.notes else None
        self._frontier = BoxFrontier(task_of(form, context), root, context.query, turns)
        self.tally = self._frontier.tally
        self._is_held_up = False  # by a stuck box that a fresh start did not settle

    def search(self) -> Search:
        try:
            with closing(drive(self)) as boxes:
                for progress in boxes:
                    if self._is_held_up:
                        # A zero margin along a whole kink leaves endless stuck boxes, but few phases to branch on.
                        yield from first_of([Runner(boxes), Runner(_branch(self._context))])
                        return
                    yield progress
        finally:
            self._frontier.close()
            self._context.count("boxes", self._frontier.visited)

    @property
    def is_empty(self) -> bool:
        return not self._frontier.has_boxes

    @property
    def least_bound(self) -> float:
        return self._frontier.least_bound

    def advance(self) -> Search:
        """Stuck boxes go first. Once a fresh start has failed on one, all that are stuck go to `branch`."""
        frontier = self._frontier
        if not frontier.stuck:
            self._is_held_up = False
            frontier.advance()
            self._judge_candidates()
        elif self._is_held_up:
            yield from self._by_branching(frontier.stuck.pop())
        elif (yield from self._settles_afresh(frontier.stuck[0])):
            self.tally.settled += frontier.stuck.pop(0).share
        else:
            self._is_held_up = True

    def _by_branching(self, box: OpenBox) -> Search:
        part = self._within(box)
        if not part.problem.box.is_empty:
            yield from self.tally.follow(_branch(part), box.share, by_bound(box), self.least_bound)

    def _settles_afresh(self, box: OpenBox) -> Generator[None, None, bool]:
        """Try to settle a box that the error term holds up, by a new triangular form for each of its halves.

        In that form, a runtime's rounding grows with each layer that has open units, and a smaller box has fewer.
        """
        is_executed = self._context.judge.network.arithmetic != "real"
        if not (is_executed and box in self._frontier.stuck_at_once and self._depth < heuristics.MOST_FRESH_STARTS):
            return False
        self._frontier.stuck_at_once.remove(box)
        if (part := self._within(box)).problem.box.is_empty:
            return False
        part.offer(part.centre)
        if not part.refutes_at(part.centre):
            return False  # the margin is within the true error term too
        try:
            with closing(_by_halves(part, self._depth + 1)) as search:
                for _ in search:
                    yield None
        except Undecided:
            return False
        return True

    def _judge_candidates(self) -> None:
        """Offer the kernel's points. After one that does not replay, the kernel must find a clearer one."""
        frontier, context = self._frontier, self._context
        while frontier.candidates:
            point = self._embedded(frontier.candidates.pop(), 0)
            aim = context.query.aim
            context.offer(point)
            if context.query.aim == aim:
                value = context.problem.goal.value(context.margins_at(point[:, None]))[0]
                if not context.query.is_minimising or value < aim:
                    frontier.shortfall = max(2 * frontier.shortfall, 2 * abs(aim - value), 1e-12)

    def _embedded(self, values: Floats | tuple[float, ...], side: int) -> Floats:
        """A point with these values of the free inputs, and the others at the box's low end (0) or high end (1)."""
        point = self._context.problem.box.outer[side].copy()
        point[self._free] = values
        return point

    def _within(self, box: OpenBox) -> Context:
        return self._context.within(self._embedded(box.low, 0), self._embedded(box.high, 1))


def _in_kernel(context: Context, depth: int) -> Search | None:
    """The kernel's search of a box, or None if the kernel cannot take it."""
    problem = context.problem
    if not len(problem.free_inputs):
        return _branch(context)
    try:
        form = triangular_form_of(problem.graph, *problem.box.outer, problem.free_inputs, context.budget)
    except (TooLarge, NoFiniteForm):
        return None
    load_kernel(context.query.on_compile)
    return _Bisection(context, form, depth).search()


def _by_halves(context: Context, depth: int) -> Search:
    return Halving(context, partial(_in_kernel, depth=depth)).search()


def bisect(context: Context) -> Search:
    yield from _in_kernel(context, depth=0) or _by_halves(context, depth=0)
