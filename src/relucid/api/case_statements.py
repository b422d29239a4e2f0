"""The statement of a query that is decided by cases."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache, partial

from relucid.api.claims import IntervalJudge
from relucid.core.errors import Undecided
from relucid.formats.onnx.cases import Case, RegionCases
from relucid.graph.network import Network
from relucid.search.by_cases import ByCases
from relucid.spec.formula import Property
from relucid.spec.statement import MEMBERS, Statement, Way

_BATCH = 16  # of cases that share one pass of intervals


@dataclass(eq=False)
class CaseStatements:
    """The members of the whole are the cases of each region, but for those that repeat the tensors of an earlier one.

    A case has the way "alone", to the model as it is imported in that case. It may have the way "back", to the part
    that all cases share. A single input also has the way "intervals", which leaves nothing if those refute it.
    """

    job: ByCases  # only what it has loaded is used
    formula: Property
    _backs: dict[Network, Network] = field(default_factory=dict, init=False)  # each in the query's arithmetic
    _judges: dict[Network, IntervalJudge] = field(default_factory=dict, init=False)

    def whole(self) -> Statement:
        ways = {MEMBERS: self._members}
        return Statement(self.job.network, self.formula, own_ways=ways, members_at=self._at, has_own_graph=False)

    def _at(self, point: Sequence[Fraction]) -> Iterator[Statement]:
        selectors = {position: point[position] for position in self.job.positions.tolist()}
        if any(all(map(region.box.contains, selectors, selectors.values())) for region in self.job.regions):
            yield Statement(self.job.network_in(tuple(map(math.trunc, selectors.values()))), self.formula)

    def _members(self) -> Iterator[Statement]:
        job = self.job
        for region in job.regions:
            cases = RegionCases(job.network, region, job.positions, job.shared)
            for back, alike in itertools.groupby(self._new_ones(cases), key=lambda each: each[1]):
                while batch := [case for case, _ in itertools.islice(alike, _BATCH)]:
                    yield from self._of_batch(cases, batch, back)

    def _new_ones(self, cases: RegionCases) -> Iterator[tuple[Case, Network | None]]:
        for new in cases.with_backs(cases.listed()):
            self.job.query.budget.check()
            if new:
                yield new

    def _of_batch(self, cases: RegionCases, batch: list[Case], back: Network | None) -> Iterator[Statement]:
        regions = {case: region for case in batch if back and (region := cases.of_back(back, case))}
        points = {case: region for case, region in regions.items() if not region.box.is_free.any()}

        @cache
        def refuted() -> dict[Case, bool]:
            assert back
            if back not in self._judges:
                self._judges[back] = IntervalJudge(self._in_arithmetic(back))
            return dict(zip(points, self._judges[back].refuted([*points.values()]), strict=True))

        def by_intervals(case: Case) -> list[Statement]:
            if not refuted()[case]:
                raise Undecided("intervals do not rule out a case")
            return []

        def by_back(case: Case) -> list[Statement]:
            assert back
            return [Statement.of_region(self._in_arithmetic(back), regions[case])]

        def alone(case: Case) -> list[Statement]:
            return [Statement.of_region(self.job.network_in(case), cases.cell(case))]

        for case in batch:
            offered = ("intervals", by_intervals, points), ("back", by_back, regions), ("alone", alone, batch)
            ways: dict[str, Way] = {name: partial(way, case) for name, way, fitting in offered if case in fitting}
            yield Statement(self.job.network, self.formula, own_ways=ways, has_own_graph=False)

    def _in_arithmetic(self, back: Network) -> Network:
        assert self.job.shared
        if back not in self._backs:
            self._backs[back] = self.job.shared.in_arithmetic(back, self.job.regions)
        return self._backs[back]
