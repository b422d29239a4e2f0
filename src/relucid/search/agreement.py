"""Whether two classifiers can have different top classes in a region.

If each alone keeps one class all over it, they agree, and those two proofs are far cheaper than one on the pair. If one
of them does not, both usually change class on the way to its witness, and seldom at the same point. What is left goes
to a search on the pair. Sound, and as complete as that search.
"""

from __future__ import annotations

from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from relucid.bounding.contenders import possible_winners
from relucid.core.arrays import Floats, Indices
from relucid.core.errors import Undecided
from relucid.graph.network import Network
from relucid.search import heuristics
from relucid.search.context import Context, Search
from relucid.search.schedule import each_of
from relucid.search.solve import Decision
from relucid.spec.formula import Property
from relucid.spec.pair import disagree, not_on_top
from relucid.spec.regions import Region


class _LeavesItsClass(Exception):
    """Ends the searches on both networks alone, once one has another top class at `point`."""

    def __init__(self, point: Floats) -> None:
        self.point = point


@dataclass(eq=False)
class TopClassDecision(Decision):
    """`network` is the pair of `members`. At first, `regions` have only the conditions on inputs."""

    members: list[Network]
    sign: int  # the top class has the highest output times this

    def _search(self) -> Search:
        if len(self.regions) < heuristics.MANY_BOXES and not self.network.uncovered:
            settled = list[Region]()
            yield from each_of((self._apart(region, settled) for region in self.regions), len(self.regions))
            self.regions = [region for region in self.regions if region not in settled]
        self.regions = [self._contest(region) for region in self.regions]
        if self.regions:
            yield from super()._search()

    def _asking(self, region: Region, unwanted: Property) -> Region:
        return region.asking(unwanted, asks_for_the_winner=self.sign > 0)

    def _contest(self, region: Region) -> Region:
        may_win = possible_winners(self.network, region, self.sign, self.query.budget)
        return self._asking(region, disagree(self.network, may_win, self.sign))

    def _tops(self, point: Floats) -> Indices:
        """Each network's top class."""
        return (self.sign * self.network.run(point).reshape(2, -1)).argmax(axis=1)

    def _apart(self, region: Region, settled: list[Region]) -> Search:
        """Search each network alone, and add the region to `settled` if both keep the class of its centre."""
        low, high = region.box.outer
        centre = region.ball.centre if region.ball else low / 2 + high / 2
        top, other_top = self._tops(centre).tolist()
        if top != other_top:
            self._offer(region, centre)
            return
        leaves = self._asking(region, not_on_top(top, self.network.output_shape[1], self.sign))
        try:
            with suppress(Undecided):
                yield from each_of((self._keeps_its_class(each, leaves) for each in self.members), len(self.members))
                settled.append(region)
        except _LeavesItsClass as change:
            yield from self._walk(region, top, centre, change.point)

    def _keeps_its_class(self, member: Network, leaves: Region) -> Search:
        if (point := (yield from self.witness_in(member, leaves, self.query))) is not None:
            raise _LeavesItsClass(point)

    def _walk(self, region: Region, top: int, kept: Floats, left: Floats) -> Generator[None, None, None]:
        """Bisect between a point where both have class `top` and one where some network has not."""
        point = left
        for _ in range(heuristics.HALVINGS_TO_A_BOUNDARY):
            tops = self._tops(point)
            if tops[0] != tops[1]:
                self._offer(region, point)
                return
            if tops[0] != top:
                left = point
            else:
                kept = point
            if np.array_equal(kept, left):
                break
            point = kept / 2 + left / 2
            yield None
        self._offer(region, left)  # they may differ there as the graph is written

    def _offer(self, region: Region, point: Floats) -> None:
        Context.of(self.network, self._contest(region), self.query).offer(point)
