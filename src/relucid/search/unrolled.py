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
from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.errors import Undecided
from relucid.core.rounding import TINY
from relucid.graph.loops import ForwardOrder
from relucid.search import heuristics
from relucid.search.context import Context, Search
from relucid.search.tree import Tally, drive
from relucid.spec.box import Box


class Cells(NamedTuple):
    """Boxes of inputs. The last axis of each array counts them."""

    low: Floats
    high: Floats
    bound: Floats
    share: Floats
    urges: Floats  # [input, box]: how much halving each input would help

    @staticmethod
    def whole(box: Box) -> Cells:
        low, high = (end[:, None] for end in box.outer)
        return Cells(low, high, np.array([-math.inf]), np.ones(1), (high > low).astype(float))

    def take(self, chosen: Indices) -> Cells:
        return Cells(*(array[..., chosen] for array in self))

    def followed_by(self, other: Cells) -> Cells:
        return Cells(*(np.concatenate(pair, axis=-1) for pair in zip(self, other, strict=True)))

    @property
    def middle(self) -> Floats:
        return self.low / 2 + self.high / 2

    @property
    def radius(self) -> Floats:
        return self.high / 2 - self.low / 2

    def can_split(self) -> Mask:
        return (self.low < self.middle) & (self.middle < self.high)

    def halves(self) -> Cells:
        """Each box's two halves, which share the cut. A box that is too small to halve stays as it is."""
        middle, can_split = self.middle, self.can_split()
        is_axis = can_split & (np.arange(len(middle))[:, None] == np.where(can_split, self.urges, -1).argmax(axis=0))
        is_halved = is_axis.any(axis=0)
        both = self._replace(share=np.where(is_halved, self.share / 2, self.share), urges=self.urges / (1 + is_axis))
        upper = both._replace(low=np.where(is_axis, middle, self.low)).take(np.flatnonzero(is_halved))
        return both._replace(high=np.where(is_axis, middle, self.high)).followed_by(upper)

    def guided_by(self, forms: CarriedZonotopes, whole_radius: Floats, slopes: Floats | None = None) -> Cells:
        """With the urges that a pass over these boxes suggests. `slopes` are a margin's, [free input, box]."""
        urges = heuristics.LOOP_WEIGHT_OF_WIDTH * _shares(self.radius / np.maximum(whole_radius, TINY))
        seen = _shares(forms.influence) + (0.0 if slopes is None else _shares(slopes))
        urges[forms.free_inputs] += np.nan_to_num(seen)
        return self._replace(urges=urges)

    def cut_into(self, most: int) -> Cells:
        """Halve all the boxes for as long as that gives no more than so many."""
        cells = self
        while 2 * len(cells.bound) <= most and cells.can_split().any():
            cells = cells.halves()
        return cells


class _LoopSearch:
    """The open boxes. Each turn halves those with the least bounds until they fill a batch, and bounds that."""

    def __init__(self, context: Context, order: ForwardOrder) -> None:
        self._context, self._order, self.tally = context, order, Tally()
        self._open = Cells.whole(context.problem.box)
        self._whole_radius = self._open.radius
        self._batch = first_batch(order)
        self.settled: list[Cells] = []  # if a certificate is asked for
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
        cells, waiting = (self._open.take(part) for part in np.split(ranked, [self._batch // 2]))
        cells, corners = yield from self._bounded(cells.cut_into(self._batch))
        context.count("boxes", len(cells.bound))
        value, point = self._best_of(np.hstack([cells.middle, corners]))
        if value <= context.query.aim:
            context.offer(point)
        cells = waiting.followed_by(cells)
        is_settled = cells.bound > context.level
        self.tally.settled += float(cells.share[is_settled].sum())
        if context.notes:
            self.settled.append(cells.take(np.flatnonzero(is_settled)))
        self._open = cells.take(np.flatnonzero(~is_settled))
        is_tiny = self._open.radius <= heuristics.LEAST_LOOP_WIDTH * self._whole_radius
        if (is_tiny.all(axis=0) | ~self._open.can_split().any(axis=0)).any():
            raise Undecided("bounds leave open a box of inputs that is too small to halve")
        if not (self.is_empty or context.query.is_minimising) and value < self._least_seen / 2:
            self._least_seen = value
            yield from self._check_not_hopeless(point)

    def _bounded(self, cells: Cells) -> Generator[None, None, tuple[Cells, Floats]]:
        """The boxes with their new bounds, and in each the corner at which the goal's value seems least."""
        forms, turn_ends = CarriedZonotopes(self._order, cells.low, cells.high), 0.0
        for _ in forms.nodes():
            if time.perf_counter() > turn_ends:
                yield None
                turn_ends = time.perf_counter() + heuristics.LOOP_TURN_SECONDS
        last, free = self._order.graph.last, forms.free_inputs
        margins, _ = forms.ends_of(last)
        bound = self._context.problem.goal.value(margins)
        deciding = np.nan_to_num(forms.slopes_of(last)[(margins == bound).argmax(axis=0), :, np.arange(len(bound))].T)
        corners = cells.low.copy()
        corners[free] = np.where(deciding < 0, cells.high[free], cells.low[free])
        self._batch = min(2 * self._batch, _batch_for(forms.most_cells))
        cells = cells.guided_by(forms, self._whole_radius, np.abs(deciding))
        return cells._replace(bound=np.maximum(cells.bound, bound)), corners

    def _best_of(self, points: Floats) -> tuple[float, Floats]:
        """The goal's least value at these points, [input, point], and where that is."""
        values = np.nan_to_num(self._context.problem.goal.value(self._context.margins_at(points)), nan=np.inf)
        return float(values.min()), points[:, values.argmin()]

    def _check_not_hopeless(self, point: Floats) -> Search:
        """If bounds do not refute a single point, they settle no box around it."""
        context = self._context
        if not context.refutes(bounds := (yield from context.until_bounds_at(point))):
            context.offer(point)
            if not context.refutes(bounds):  # the offer may have lowered the level
                self.tally.doubt.note(Undecided("at some input the margin is within rounding of zero"))


def first_batch(order: ForwardOrder) -> int:
    """How many boxes to take before a pass has shown its cost. Each unit of the widest node may get a generator."""
    graph = order.graph
    widest = max((node.size for node in graph.nodes if not node.op.as_affine), default=1)
    cells = max(graph.sizes.values()) * (graph.input_size + 1) + widest * widest
    return min(heuristics.FIRST_LOOP_BATCH, _batch_for(cells))


def _batch_for(cells: int) -> int:
    """A batch that stays in the cache, unless that would be so small that NumPy's calls cost more than its work."""
    affordable = min(heuristics.FIRST_LOOP_BATCH, heuristics.MOST_LOOP_CELLS // cells)
    return max(heuristics.LOOP_BATCH_CELLS // cells, affordable, 2)


def _shares(effects: Floats) -> Floats:
    return effects / np.maximum(effects.sum(axis=0), TINY)


def through_loop(context: Context, order: ForwardOrder) -> Search:
    yield from drive(search := _LoopSearch(context, order))
    if context.notes:
        low, high = np.hstack([each.low for each in search.settled]), np.hstack([each.high for each in search.settled])
        context.notes.halved(low, high, by_forms=True)
