"""Bisection without the kernel: each box gets its own back-substitution.

A graph with too many open ReLUs is halved until the kernel can take a box. The kernel can never take a graph with
products or Softmax, so that is halved to the end. Sound; complete unless the least margin is within rounding of zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.errors import Undecided
from relucid.core.rounding import TINY
from relucid.ops.operator import Interval
from relucid.search import heuristics
from relucid.search.context import Context, Search
from relucid.search.tree import Division, Expansion, OpenPart, PartQueue, Tally, branch_and_bound, by_bound
from relucid.spec.regions import box_halves


class Halving:
    def __init__(self, context: Context, in_kernel: Callable[[Context], Search | None] | None = None) -> None:
        """`in_kernel` gives the kernel's search of a smaller box, or None if the kernel cannot take that either.

        Without it, the halving goes on to the end, and looks for witnesses itself.
        """
        self._context, self._in_kernel, self._tally = context, in_kernel, Tally()
        self._whole = context.problem.box.outer
        self._least_seen = math.inf  # of the goal's values at the points that were tried

    def search(self) -> Search:
        context = self._context
        queue = PartQueue[OpenPart[Interval]](context.budget, [by_bound], array_bytes=2 * self._whole[0].nbytes)
        return branch_and_bound(OpenPart(self._whole), self._expand, queue, lambda: context.level, self._tally)

    def _expand(self, box: OpenPart[Interval]) -> Expansion[Interval]:
        part = self._context
        if box.item is not self._whole:
            part = part.within(*box.item)
            if part.problem.box.is_empty:
                return None
            if self._in_kernel and (search := self._in_kernel(part)):
                yield from search
                return None
        yield None
        part.count("boxes")
        if part.refutes(part.rough_bounds) or part.refutes(part.bounds):
            return None
        low, high = box.item
        if self._in_kernel is None:
            slopes = part.deciding_slopes(part.bounds)
            self._try_points(part, np.column_stack([part.centre, np.where(slopes > 0, low, high)]))
            scores = self._influence(low, high, slopes)
        elif len(part.problem.free_inputs) > heuristics.MOST_INPUTS_TO_PRESPLIT:
            raise Undecided("the problem is too large for input bisection")
        else:
            scores = high - low
        middle = low / 2 + high / 2
        can_split = (low < middle) & (middle < high)
        if not can_split.any():
            raise Undecided("bounds leave open a box of inputs that is too small to halve")
        halves = box_halves(low, high, int(np.where(can_split, scores, -1).argmax()))
        return Division(halves[::-1], part.least_value(part.bounds))

    def _influence(self, low: Floats, high: Floats, slopes: Floats) -> Floats:
        """How much each input moves the bound in a box. One with no slope may still widen a product's planes."""
        whole_radius = self._whole[1] / 2 - self._whole[0] / 2
        shares = (high / 2 - low / 2) / np.maximum(whole_radius, TINY)
        effects = np.nan_to_num(np.abs(slopes) * whole_radius)
        return shares * (1 + effects / max(effects.mean(), TINY))

    def _try_points(self, part: Context, points: Floats) -> None:
        """Offer the best of these points, [input, point], and note a doubt if no box around it can ever be settled."""
        values = np.nan_to_num(part.problem.goal.value(part.margins_at(points)), nan=np.inf)
        value, point = float(values.min()), points[:, values.argmin()]
        if value <= part.query.aim:
            part.offer(point)
        if value < self._least_seen and not part.query.is_minimising:
            self._least_seen = value
            if not part.refutes_at(point):
                part.offer(point)
                if not part.refutes_at(point):  # the offer may have lowered the level
                    self._tally.doubt.note(Undecided("at some input the margin is within rounding of zero"))
