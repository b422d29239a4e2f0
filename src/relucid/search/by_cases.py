"""Deciding a model that a few whole values steer, by cases. `formats/onnx/steering.py` defines the terms."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.core.errors import InputError, Undecided
from relucid.core.result import Progress, Witness
from relucid.formats.onnx.cases import Case, RegionCases, SharedImport, pinned_at_zero
from relucid.graph.network import Network
from relucid.search import heuristics
from relucid.search.boxes.points import unrefuted_points
from relucid.search.context import Context, Doubt, Search
from relucid.search.solve import Decision, Job
from relucid.spec.formula import FALSE, TRUE
from relucid.spec.regions import Region


@dataclass(eq=False)
class ByCases(Decision):
    """`network` has the graph of just one case, so only its runtime, which has the user's file, is used.

    Cases that hand the same tensors to the back count as one. The others become regions of the back's inputs, and are
    searched together. Only where that gives no proof is a case imported and searched alone.
    """

    positions: Indices
    network_in: Callable[[Case], Network]
    shared: SharedImport | None

    def _search(self) -> Search:
        doubt = Doubt()
        for region in self.regions:
            if region.rest is not FALSE:
                yield from _CasesOfRegion(self, region, doubt).search()
        doubt.conclude()


class _CasesOfRegion:
    def __init__(self, job: ByCases, region: Region, doubt: Doubt) -> None:
        self._job, self._region, self._doubt, self._query = job, region, doubt, job.query
        self._positions, self._cases = job.positions, RegionCases(job.network, region, job.positions, job.shared)
        self._runtime = Context.of(job.network, region, job.query).judge.runtime

    def search(self) -> Search:
        """onnxruntime runs one input of every case before any is proved."""
        waiting, listed = defaultdict[Network | None, list[Case]](list), self._cases.listed()
        # Neighbouring cases tend to fare alike, so they are shuffled, to come upon a witness sooner.
        for new in self._cases.with_backs(listed[each] for each in np.random.default_rng(0).permutation(len(listed))):
            yield None
            self._query.statistics["cases"] += 1
            if new is None:
                continue
            case, back = new
            if (point := self._suspect(case)) is None:
                waiting[back].append(case)
            else:
                yield from self._search_alone(case, point)
        done, count = 0, sum(map(len, waiting.values()))
        for back, cases in waiting.items():
            size = max(heuristics.CASE_BATCH_INPUTS // back.graph.input_size, 1) if back else 1
            for start in range(0, len(cases), size):
                some = cases[start : start + size]
                left = (yield from self._left_by_back(back, some)) if back else some
                for case in left:
                    yield from self._search_alone(case)
                done += len(some)
                yield Progress(done / count, -math.inf)

    def _suspect(self, case: Case) -> Floats | None:
        """An input of the case, unless onnxruntime runs it and shows no violation."""
        runtime, network = self._runtime, self._job.network
        if runtime.box is None:
            return None
        point = runtime.box[0].astype(float) / 2 + runtime.box[1].astype(float) / 2
        point[self._positions] = case
        inputs = runtime.taken(point)  # in that case, if the box has any such input of this type
        with suppress(InputError):
            outputs = network.run(inputs)
            has_its_shape = outputs.size == math.prod(network.output_shape)
            if has_its_shape and not runtime.shows(Witness(inputs, outputs, network.element_type)):
                return None
        return inputs.astype(float)

    def _left_by_back(self, back: Network, cases: list[Case]) -> Generator[None, None, list[Case]]:
        """The cases that the back does not prove.

        A witness for the back need not be one for the model, since it may give two copies of an input two values.
        """
        shared, parts = self._job.shared, dict[Case, Region]()
        assert shared
        for case in cases:
            if (part := self._cases.of_back(back, case)) is None:
                return cases
            parts[case] = part
            yield None
        network = shared.in_arithmetic(back, list(parts.values()))
        left = yield from self._left_by_points(network, list(parts.values()))
        with suppress(Undecided):
            if not left or (yield from self._job.witness_in_any(network, left, self._query)) is None:
                return []
        return [case for case, part in parts.items() if part in left]

    def _left_by_points(self, network: Network, parts: list[Region]) -> Generator[None, None, list[Region]]:
        """Where each case is a single point, onnxruntime has run it already, so only the proof is left."""
        if self._region.rest is TRUE or any(part.box.is_free.any() for part in parts):
            return parts
        return (yield from unrefuted_points(network, parts, self._query))

    def _search_alone(self, case: Case, suspect: Floats | None = None) -> Search:
        query, network = self._query, self._job.network_in(case)
        query.statistics["cases imported"] += 1
        cell = self._cases.cell(case)
        if suspect is not None:
            Context.of(network, cell, query).offer(suspect)
        if not self._cases.depends_on_selectors(network):
            pinned = replace(cell, box=pinned_at_zero(cell.box, self._positions))
            if not (yield from self._left_by_points(network, [pinned])):
                return
        try:
            for _ in Job(network, query, self._job.strategy, None).search_of_all([cell], query):
                yield None
        except Undecided as error:
            self._doubt.note(error)
