"""From many regions to the few that need a search of their own."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from relucid.core.arrays import Floats, Indices, Mask
from relucid.core.result import Progress
from relucid.graph.graph import INPUT
from relucid.graph.network import Network
from relucid.graph.varying_part import VaryingPart
from relucid.search import heuristics
from relucid.search.boxes.batch import BatchSearch
from relucid.search.boxes.groups import BoxGroup, batch_size, box_groups
from relucid.search.context import Context, Query, Search
from relucid.search.runtime_check import checked, is_only_about_reals, reach_of_rounding
from relucid.spec.formula import TRUE
from relucid.spec.regions import Region


class ManyBoxes:
    """The search of a network that has one execution and no quantizer, on regions that have no ball."""

    def __init__(self, network: Network, regions: list[Region], query: Query, attacks: bool) -> None:
        self._network, self._query, self._attacks, self._count = network, query, attacks, len(regions)
        self._regions = [region for region in regions if region.rest is not TRUE]
        self._open = [region for region in regions if region.rest is TRUE]
        self._spare_pieces = 0 if network.graph.is_piecewise_linear else heuristics.SPARE_PIECES_ON_CURVES
        self._settled = 0  # regions
        self._closest: list[tuple[float, list[Region]]] = []  # the settled boxes that have the least room

    def search(self, search_of_rest: Callable[[list[Region]], Search]) -> Search:
        for group in box_groups(self._network, self._regions, self._query.budget):
            yield from self._of_group(group)
        for _, regions in self._closest:
            for region in regions:
                yield from checked(Context.of(self._network, region, self._query), _proved_already())
        self._query.statistics["regions left by batches"] += len(self._open)
        rest = search_of_rest(self._open)
        try:
            for progress in rest:
                yield progress and self._progress(progress.settled * len(self._open))
        finally:
            rest.close()

    def _progress(self, more: float = 0.0) -> Progress:
        return Progress((self._settled + more) / self._count, -math.inf)

    def _of_group(self, group: BoxGroup) -> Search:
        part = None
        for boxes, is_free in group.batches():
            varies = np.asarray(is_free.any(axis=1))
            varies[0] |= not varies.any()  # a graph has an input
            if part is None or not np.array_equal(part.varies[INPUT], varies):
                part = VaryingPart(group.graph, varies)
            size = batch_size(part.graph, heuristics.BOX_BATCH_CELLS)
            for some in (slice(start, start + size) for start in range(0, len(boxes), size)):
                yield from self._of_batch(group, boxes[some], is_free[:, some], part)

    def _of_batch(self, group: BoxGroup, boxes: Indices, is_free: Mask, part: VaryingPart) -> Search:
        level, offer = self._level(group, boxes), partial(self._offer, group)
        search = BatchSearch(group, boxes, is_free, part, self._query, level, offer)
        yield from (self._progress() for _ in search.bounding(self._spare_pieces))
        if search.was_crowded:  # then the other batches would most likely waste theirs too
            self._spare_pieces = 0
        if self._query.journal:
            for pieces in search.settled_pieces():
                self._query.journal.settled_in_a_batch(*pieces)
        if self._attacks:
            yield from (self._progress() for _ in search.attacking())
        settled = [(search.room[each], group.regions[boxes[each]]) for each in np.flatnonzero(~search.is_open)]
        self._open += (region for box in boxes[search.is_open] for region in group.regions[box])
        self._settled += sum(len(regions) for _, regions in settled)
        self._closest = heapq.nsmallest(heuristics.BOXES_REPLAYED, self._closest + settled, lambda each: each[0])

    def _level(self, group: BoxGroup, boxes: Indices) -> float:
        """The room that a proof over the reals leaves for a runtime's rounding, as seen in a sample of the boxes."""
        if self._network.arithmetic != "real" or is_only_about_reals(self._network):
            return self._query.level
        largest = np.maximum(-group.low[:, boxes], group.high[:, boxes]).max(axis=0).argmax()
        sample = np.append(boxes[:: len(boxes) // heuristics.BOXES_SAMPLED + 1], boxes[largest])
        low, high, limits = group.low[:, sample], group.high[:, sample], np.tile(group.limits[:, sample], 3)
        points = np.hstack([low, low / 2 + high / 2, high])
        reach = reach_of_rounding(group.graph, group.goal, group.on_inputs, points, self._network.precision, limits)
        return max(self._query.level, reach)

    def _offer(self, group: BoxGroup, box: int, point: Floats) -> None:
        for region in group.regions[box]:
            rounded = point.copy()
            rounded[list(region.integers)] = point[list(region.integers)].round()
            Context.of(self._network, region, self._query).offer(rounded)


def _proved_already() -> Search:
    yield None
