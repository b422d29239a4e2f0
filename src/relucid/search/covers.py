"""A union of many regions, such as a patch at every place or a row in every category.

A region around a group of them is searched for a while, and a proof there settles the group. If there is none, the
group is divided. Single regions are decided in batches, the most suspect first. It is sound, and as complete as their
search.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.errors import OutOfTime, Undecided
from relucid.core.result import Progress
from relucid.graph.network import Network
from relucid.search import heuristics
from relucid.search.attack.gradients import input_gradient
from relucid.search.context import Doubt, Query, Search
from relucid.spec.box import Box
from relucid.spec.problem import Problem
from relucid.spec.regions import Region


class _Tangent:
    """The margins of a region as linear functions, by their gradients at one point."""

    def __init__(self, network: Network, region: Region) -> None:
        assert region.cover
        problem, (low, high) = Problem.of(network, region), region.box.outer
        self._point = low / 2 + high / 2 if region.cover.anchor is None else region.cover.anchor
        graph, self._goal = problem.graph, problem.goal
        self._margins = graph.evaluate(self._point[:, None])[graph.last][:, 0]
        self._nearest = np.argsort(self._margins)[: heuristics.MARGINS_THAT_RANK_PARTS]
        values = graph.evaluate(np.repeat(self._point[:, None], len(self._nearest), axis=1))
        weights = (np.arange(len(self._margins))[:, None] == self._nearest).astype(float)
        self._slopes = input_gradient(graph, values, weights, warmth=0.0)  # [input, margin]

    def least_value(self, box: Box) -> float:
        """A guess at the goal's least value in a box."""
        low, high = (end - self._point for end in box.outer)
        margins = self._margins.copy()
        margins[self._nearest] += low @ self._slopes.clip(min=0) + high @ self._slopes.clip(max=0)
        return float(self._goal.value(margins))


@dataclass(frozen=True)
class CoverSearch:
    """`search_of_all` decides regions that have no cover, and `witness_in` gives any witness in one, or None."""

    network: Network
    query: Query
    search_of_all: Callable[[list[Region], Query], Search]
    witness_in: Callable[[Region, Query], Generator[None, None, Floats | None]]

    def search(self, whole: Region) -> Search:
        tangent, doubt = _Tangent(self.network, whole), Doubt()
        largest_batch = int(np.clip(heuristics.BOX_BATCH_CELLS // len(whole.box.low) // 4, *heuristics.BOX_BATCH_RANGE))
        batch, size = list[Region](), min(heuristics.MANY_BOXES, largest_batch)
        stack, settled, total = [whole], 0, _count(whole)
        while stack:
            region = stack.pop()
            if region.cover is None:
                batch.append(region)
            elif (yield from self._is_proved(region, tangent)):
                settled += region.cover.count
            else:
                stack += sorted(region.cover.parts(), key=lambda part: -tangent.least_value(part.box))
            if batch and (len(batch) == size or not stack):
                yield from self._decided(batch, doubt)
                batch, size, settled = (
                    [],
                    min(heuristics.COVER_BATCH_GROWTH * size, largest_batch),
                    settled + len(batch),
                )
            doubt.check()
            yield Progress(settled / total, -math.inf)
        doubt.conclude()

    def _decided(self, regions: list[Region], doubt: Doubt) -> Search:
        self.query.statistics["parts of covers"] += len(regions)
        try:
            with closing(self.search_of_all(regions, self.query)) as search:
                yield from (None for _ in search)
        except Undecided as error:
            doubt.note(error)

    def _is_proved(self, region: Region, tangent: _Tangent) -> Generator[None, None, bool]:
        """Whether a short search of all that is in the region's box finds a proof."""
        assert region.cover
        is_hopeless = region.cover.anchor is not None and tangent.least_value(region.box) <= 0
        if region.cover.count < heuristics.LEAST_PARTS_OF_A_COVER or is_hopeless:
            return False
        self.query.statistics["covers"] += 1
        own, seconds = self.query.apart(), min(region.cover.count, heuristics.MOST_PARTS_THAT_EARN_TIME)
        own.budget.shorten(seconds * heuristics.COVER_SECONDS_PER_PART)
        try:
            with closing(self.witness_in(replace(region, cover=None, integers=()), own)) as search:
                while True:
                    own.budget.check()
                    yield next(search)
        except StopIteration as end:
            self.query.rests_on_tolerances |= own.rests_on_tolerances
            return end.value is None
        except (OutOfTime, Undecided):
            self.query.budget.check()
            return False


def _count(region: Region) -> int:
    return region.cover.count if region.cover else 1
