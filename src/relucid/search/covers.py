"""A union of many regions, such as a patch at every place or a row in every category.

A region around a group of them is searched for a while, and a proof there settles the group. If there is none, the
group is divided. Single regions are decided in batches, the most suspect first. It is sound, and as complete as their
search.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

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


def _best_sample(network: Network, region: Region) -> Generator[None, None, Floats | None]:
    """An input of the union with a low goal, by random changes to the best so far. None if none can be drawn."""
    assert region.cover
    if region.cover.redraw is None:
        return None
    problem, random = Problem.of(network, region), np.random.default_rng(0)
    (low, high), graph = (end[:, None] for end in region.box.outer), problem.graph
    count = int(np.clip(heuristics.RANGE_BATCH_CELLS // graph.column_cost, 2, heuristics.COVER_SAMPLES))
    best, is_input_rule = low, problem.on_inputs[:, None]
    for share in heuristics.SHARES_REDRAWN:
        places = np.clip(2 * random.random((len(low), count)) - 0.5, 0, 1)  # many land on faces
        points = np.where(random.random(places.shape) < share, low * (1 - places) + high * places, best)
        region.cover.redraw(points, best, share, random)
        if share < 1:
            points[:, :1] = best
        margins = np.where(is_input_rule, -np.inf, graph.evaluate(points)[graph.last])
        best = points[:, [np.nan_to_num(problem.goal.value(margins), nan=np.inf).argmin()]]
        yield None
    return best[:, 0]


class _Group(NamedTuple):
    region: Region
    suspect: Floats | None = None  # the best sample, or a witness in a cover around it


def _gap(box: Box, point: Floats | None) -> float:
    if point is None:
        return 0.0
    return float(np.abs(point - np.clip(point, *box.outer)).sum())


@dataclass(eq=False)
class CoverSearch:
    """`search_of_all` decides regions that have no cover, and `witness_in` gives any witness in one, or None."""

    network: Network
    query: Query
    search_of_all: Callable[[list[Region], Query], Search]
    witness_in: Callable[[Region, Query], Generator[None, None, Floats | None]]
    _part_seconds: float = field(default=0.0, init=False)  # in the latest batch; no cover is searched before the first
    _cover_seconds: float = field(default=0.0, init=False)  # that the latest search of a cover took

    def search(self, whole: Region) -> Search:
        assert whole.cover
        tangent, doubt = _Tangent(self.network, whole), Doubt()
        largest_batch = int(np.clip(heuristics.COVER_BATCH_CELLS // len(whole.box.low), *heuristics.BOX_BATCH_RANGE))
        batch, size = list[Region](), min(heuristics.MANY_BOXES, largest_batch)
        stack, settled = [_Group(whole, (yield from _best_sample(self.network, whole)))], 0
        while stack:
            group = stack.pop()
            if group.region.cover is None:
                batch.append(group.region)
            elif (parts := (yield from self._open_parts(group, tangent))) is None:
                settled += group.region.cover.count
            else:
                stack += parts
            if batch and (len(batch) == size or not stack):
                yield from self._decided(batch, doubt)
                settled += len(batch)
                batch, size = [], min(heuristics.COVER_BATCH_GROWTH * size, largest_batch)
            doubt.check()
            yield Progress(settled / whole.cover.count, -math.inf)
        doubt.conclude()

    def _decided(self, regions: list[Region], doubt: Doubt) -> Search:
        self.query.statistics["parts of covers"] += len(regions)
        started = time.perf_counter()
        try:
            with closing(self.search_of_all(regions, self.query)) as search:
                yield from (None for _ in search)
        except Undecided as error:
            doubt.note(error)
        self._part_seconds = (time.perf_counter() - started) / len(regions)

    def _open_parts(self, group: _Group, tangent: _Tangent) -> Generator[None, None, list[_Group] | None]:
        """None if the group is proved safe at once. Otherwise its parts, with the most suspect last."""
        (region, suspect), cover = group, group.region.cover
        assert cover
        seconds = min(cover.count * self._part_seconds * heuristics.COVER_SHARE, heuristics.MOST_COVER_SECONDS)
        is_worth_it = cover.count >= heuristics.LEAST_PARTS_OF_A_COVER and seconds > self._cover_seconds
        holds_suspect = suspect is not None and not _gap(region.box, suspect)
        seems_unsafe = cover.anchor is not None and tangent.least_value(region.box) <= 0
        if is_worth_it and not holds_suspect and not seems_unsafe:
            try:
                suspect = yield from self._witness_around(region, seconds)
                if suspect is None:
                    return None
            except (OutOfTime, Undecided):
                self.query.budget.check()
        parts = sorted(cover.parts(), key=lambda part: (_gap(part.box, suspect), tangent.least_value(part.box)))
        return [_Group(part, suspect) for part in reversed(parts)]

    def _witness_around(self, region: Region, seconds: float) -> Generator[None, None, Floats | None]:
        """`witness_in` all that the region's box holds. It raises OutOfTime after so many seconds."""
        self.query.statistics["covers"] += 1
        own, started = self.query.apart(), time.perf_counter()
        own.budget.shorten(seconds)
        try:
            with closing(self.witness_in(replace(region, cover=None, integers=()), own)) as search:
                while True:
                    own.budget.check()
                    yield next(search)
        except StopIteration as end:
            self.query.rests_on_tolerances |= own.rests_on_tolerances
            witness: Floats | None = end.value
            return witness
        finally:
            self._cover_seconds = min(time.perf_counter() - started, seconds)
