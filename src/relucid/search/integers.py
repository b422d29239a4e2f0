"""Regions in which some inputs are integers, by branch and bound on top of any engine.

A part is searched as if its inputs were real. A proof settles it. A witness is rounded and tried, and if that fails,
the part is split between the two integers next to it. It is sound, and complete if the engine is and the runtime's
type has all the integers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.errors import Undecided
from relucid.core.result import Progress
from relucid.graph.network import Network
from relucid.search import heuristics
from relucid.search.context import Context, Doubt, Query, Search
from relucid.search.runtime_check import is_only_about_reals
from relucid.spec.box import Box
from relucid.spec.problem import Problem
from relucid.spec.regions import Region


@dataclass(frozen=True)
class IntegerSearch:
    """`search_of_all` decides regions that have no integers, and `witness_in` gives any witness in one, or None."""

    network: Network
    query: Query
    search_of_all: Callable[[list[Region], Query], Search]
    witness_in: Callable[[Region, Query], Generator[None, None, Floats | None]]

    def search(self, region: Region) -> Search:
        relaxed, doubt = replace(region, integers=()), Doubt()
        parts, settled = [(region.box, 1.0)], 0.0  # each with its share of the region
        if self.query.journal:
            self.query.journal.on(Problem.of(self.network, relaxed))  # the prover finds the tree by these notes
        while parts:
            box, share = parts.pop()
            try:
                self._check_pins(box, region)
                halves = yield from self._open_halves(replace(relaxed, box=box), region.integers)
            except Undecided as error:
                doubt.note(error)
                halves = []
            doubt.check()
            parts += ((half, share / 2) for half in halves)
            settled += 0 if halves else share
            yield Progress(settled, -math.inf)
        doubt.conclude()

    @np.errstate(over="ignore")
    def _is_fed_exactly(self, value: int) -> bool:
        """Whether the runtime's type has this integer, if what the runtime computes bears on the verdict."""
        return is_only_about_reals(self.network) or float(np.array(float(value), self.network.element_type)) == value

    def _check_pins(self, box: Box, region: Region) -> None:
        """A pinned input is replayed at the nearest value of its type, which is right only for a query's own pins."""
        for index in region.integers:
            if region.box.is_free[index] and not (box.is_free[index] or self._is_fed_exactly(int(box.low[index]))):
                raise Undecided(f"X_{index} may be {box.low[index]}, which {self.network.element_type} does not have")

    def _open_halves(self, part: Region, integers: tuple[int, ...]) -> Generator[None, None, list[Box]]:
        """Settle a part, or else give its halves, with the more promising one last."""
        box = part.box
        ranges = {
            index: range(int(box.low[index]), int(box.high[index]) + 1) for index in integers if box.is_free[index]
        }
        count = math.prod(each.stop - each.start for each in ranges.values())
        is_few = len(ranges) == len(box.free_inputs) and count <= heuristics.MOST_INTEGER_POINTS
        if count == 1 or (is_few and all(map(self._is_fed_exactly, itertools.chain(*ranges.values())))):
            points = (dict(zip(ranges, each, strict=True)) for each in itertools.product(*ranges.values()))
            regions = [replace(part, box=_with_ends(box, point, point)) for point in points] if ranges else [part]
            if self.query.journal and ranges:
                self.query.journal.integer_parts[box] = ranges
            yield from (None for _ in self.search_of_all(regions, self.query))
            return []
        try:
            point = yield from self.witness_in(part, self.query)
        except Undecided:  # the trouble may lie between two integers
            point = box.low.down / 2 + box.high.up / 2
        if point is None:
            return []
        rounded = point.copy()
        rounded[list(integers)] = point[list(integers)].round()
        Context.of(self.network, part, self.query).offer(rounded)
        index = max(ranges, key=lambda each: (abs(point[each] - rounded[each]), ranges[each].stop - ranges[each].start))
        own = ranges[index]
        cut = (own.start + own.stop - 1) // 2 if point[index] == rounded[index] else math.floor(point[index])
        cut = min(max(cut, own.start), own.stop - 2)
        halves = [_with_ends(box, {}, {index: cut}), _with_ends(box, {index: cut + 1}, {})]
        if self.query.journal:
            from relucid.search.proofs.integer_steps import IntegerCut

            self.query.journal.integer_parts[box] = IntegerCut(index, cut, halves)
        return halves if rounded[index] > cut else halves[::-1]


def _with_ends(box: Box, lower: dict[int, int], upper: dict[int, int]) -> Box:
    low, high = ({index: Fraction(end) for index, end in ends.items()} for ends in (lower, upper))
    return Box(box.low.replacing(low), box.high.replacing(high), box.open_lower, box.open_upper)
