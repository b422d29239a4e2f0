"""The engine for unrolled loops: halve the input box, and carry zonotopes through the loop for many boxes at once.

It is sound, and complete unless the least margin is within rounding of zero.
"""

from __future__ import annotations

import math
import time
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from relucid.bounding.carried_zonotopes import CarriedZonotopes
from relucid.core.arrays import Floats, Indices
from relucid.core.errors import Undecided
from relucid.core.rounding import TINY
from relucid.graph.loops import ForwardOrder
from relucid.search import heuristics
from relucid.search.context import Context, Search
from relucid.search.tree import Tally, drive


class _Cells(NamedTuple):
    """Boxes of inputs. The last axis of each array counts them."""

    low: Floats
    high: Floats
    bound: Floats
    share: Floats
    urges: Floats  # [input, box]: how much halving each input would help

    def take(self, chosen: Indices) -> _Cells:
        return _Cells(*(array[..., chosen] for array in self))

    def followed_by(self, other: _Cells) -> _Cells:
        return _Cells(*(np.concatenate(pair, axis=-1) for pair in zip(self, other, strict=True)))

    def halves(self) -> _Cells:
        """Each box's two halves, which share the cut. A box that is too small to halve stays as it is."""
        middle = self.low / 2 + self.high / 2
        can_split = (self.low < middle) & (middle < self.high)
        is_axis = can_split & (np.arange(len(middle))[:, None] == np.where(can_split, self.urges, -1).argmax(axis=0))
        is_halved = is_axis.any(axis=0)
        both = self._replace(share=np.where(is_halved, self.share / 2, self.share), urges=self.urges / (1 + is_axis))
        upper = both._replace(low=np.where(is_axis, middle, self.low)).take(np.flatnonzero(is_halved))
        return both._replace(high=np.where(is_axis, middle, self.high)).followed_by(upper)


class _LoopSearch:
    """The open boxes. Each turn halves those with the least bounds until they fill a batch, and bounds that."""

    def __init__(self, context: Context, order: ForwardOrder) -> None:
        self._context, self._order, self.tally = context, order, Tally()
        low, high = (end[:, None] for end in context.problem.box.outer)
        self._whole_radius = high / 2 - low / 2
        self._open = _Cells(low, high, np.array([-math.inf]), np.ones(1), (high > low).astype(float))
        self._batch = heuristics.FIRST_LOOP_BATCH
        self._least_seen = math.inf  # of the goal's values at the points that were tried

    @property
    def is_empty(self) -> bool:
        return not len(self._open.bound)

    @property
    def least_bound(self) -> float:
        return float(self._open.bound.min(initial=math.inf))

    def advance(self) -> Search:
        context, ranked = self._context, np.lexsort((-self._open.share, self._open.bound))
        context.budget.require(sum(array.nbytes for array in self._open))
        cells = self._open.take(ranked[: self._batch // 2]).halves()
        while len(cells.bound) <= self._batch // 2 and len((halves := cells.halves()).bound) > len(cells.bound):
            cells = halves
        cells, corners = yield from self._bounded(cells)
        context.count("boxes", len(cells.bound))
        yield from self._try_points(np.hstack([cells.low / 2 + cells.high / 2, corners]))
        cells = self._open.take(ranked[self._batch // 2 :]).followed_by(cells)
        is_settled = cells.bound > context.level
        self.tally.settled += float(cells.share[is_settled].sum())
        self._open = cells.take(np.flatnonzero(~is_settled))
        if (self._open.share < heuristics.LEAST_LOOP_SHARE ** np.count_nonzero(self._whole_radius)).any() or (
            self._open.low == self._open.high
        ).all(axis=0).any():
            raise Undecided("bounds leave open a box of inputs that is too small to halve")
        self._batch = self._next_batch

    def _bounded(self, cells: _Cells) -> Generator[None, None, tuple[_Cells, Floats]]:
        """The boxes with their new bounds, and in each the corner at which the goal's value seems least."""
        problem, order, count = self._context.problem, self._order, len(cells.bound)
        forms = CarriedZonotopes(order, cells.low, cells.high)
        free, margins = forms.free_inputs, np.zeros((len(problem.comparisons), count))
        slopes = np.zeros((len(margins), len(free), count))
        turn_ends = time.perf_counter() + heuristics.LOOP_TURN_SECONDS
        for node in forms.nodes():
            if (rows := order.ends.get(node.id)) is not None:
                margins[rows], generators = forms.ends_of(node)[0], forms.zonotopes[node.id].generators[:, : len(free)]
                slopes[rows, : generators.shape[1]] = generators
            if time.perf_counter() > turn_ends:
                yield None
                turn_ends = time.perf_counter() + heuristics.LOOP_TURN_SECONDS
        margins[:, forms.is_lost] = -math.inf
        bound = problem.goal.value(margins)
        deciding = np.nan_to_num(slopes[(margins == bound).argmax(axis=0), :, np.arange(count)].T)
        urges = _shares((cells.high / 2 - cells.low / 2) / np.maximum(self._whole_radius, TINY))
        urges *= heuristics.LOOP_WEIGHT_OF_WIDTH
        urges[free] += np.where(forms.is_lost, 0.0, _shares(forms.influence) + _shares(np.abs(deciding)))
        corners = cells.low.copy()
        corners[free] = np.where(deciding < 0, cells.high[free], cells.low[free])
        widest = max(order.graph.sizes.values()) * (forms.most_generators + 1)
        self._next_batch = int(np.clip(heuristics.LOOP_BATCH_CELLS // widest, 2, 2 * self._batch))
        return cells._replace(bound=np.maximum(cells.bound, bound), urges=urges), corners

    def _try_points(self, points: Floats) -> Search:
        """Offer the best of these points, [input, point], and give up if no box around it can ever be settled."""
        context = self._context
        values = np.nan_to_num(context.problem.goal.value(context.margins_at(points)), nan=np.inf)
        value, point = float(values.min()), points[:, values.argmin()]
        yield None
        if value <= context.query.aim:
            context.offer(point)
        if context.query.is_minimising or not value < self._least_seen / 2:
            return
        self._least_seen = value
        if not context.refutes((yield from context.until_bounds_at(point))):
            context.offer(point)
            self.tally.doubt.note(Undecided("at some input the margin is within rounding of zero"))


def _shares(effects: Floats) -> Floats:
    return effects / np.maximum(effects.sum(axis=0), TINY)


def through_loop(context: Context, order: ForwardOrder) -> Search:
    return drive(_LoopSearch(context, order))
