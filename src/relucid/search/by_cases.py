"""Deciding a model that a few whole values steer, by cases. `formats/onnx/steering.py` defines the terms."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache

import numpy as np

from relucid.core.arrays import Floats, Indices
from relucid.core.errors import InputError, Undecided
from relucid.core.limits import MAX_STEERING_CASES
from relucid.core.result import Progress, Witness
from relucid.formats.onnx.cutting import CutModel, Handed
from relucid.graph.network import Network
from relucid.graph.varying_part import varying_elements
from relucid.search import heuristics
from relucid.search.boxes.points import unrefuted_points
from relucid.search.context import Context, Doubt, Search
from relucid.search.solve import Decision, Job
from relucid.spec.box import Box
from relucid.spec.ends import Ends
from relucid.spec.formula import FALSE, TRUE
from relucid.spec.regions import Region

Case = tuple[int, ...]


def case_ranges(network: Network, box: Box, positions: Indices) -> list[range]:
    """The whole parts that each selector can have. Those of a few cells that the box only touches may be among them."""
    ranges = [range(math.trunc(box.low[i]), math.trunc(box.high[i]) + 1) for i in positions.tolist()]
    largest = 2 ** (np.finfo(network.element_type).nmant + 1)  # a point holds every whole number up to here
    if max(max(-each.start, each.stop) for each in ranges) > largest:
        raise InputError(f"an input that steers the model must stay within {largest} of zero")
    if math.prod(map(len, ranges)) > MAX_STEERING_CASES:
        raise InputError(f"the inputs that steer the model have more cases than the limit of {MAX_STEERING_CASES}")
    for position, own in zip(positions.tolist(), ranges, strict=True):
        executed = np.dtype(network.element_type).type(float(box.low[position]))
        if not box.is_free[position] and np.trunc(executed) != own.start:
            raise InputError(f"X_{position} steers the model, and has another whole part in {network.element_type}")
    return ranges


def _cell(box: Box, positions: Indices, case: Case, integers: set[int]) -> Box:
    """The part of the box in which the selectors have these whole parts. A cast cuts towards zero."""
    lower, upper = dict[int, Fraction](), dict[int, Fraction]()
    open_lower, open_upper = set(box.open_lower), set(box.open_upper)
    for position, value in zip(positions.tolist(), case, strict=True):
        has_fractions = position not in integers
        below, above = has_fractions and value <= 0, has_fractions and value >= 0  # whether the cell reaches there
        low, high = Fraction(value - below), Fraction(value + above)
        if low > box.low[position]:
            lower[position] = low
            open_lower.discard(position)
        if high < box.high[position]:
            upper[position] = high
            open_upper.discard(position)
        if below and low >= box.low[position]:
            open_lower.add(position)
        if above and high <= box.high[position]:
            open_upper.add(position)
    return Box(box.low.replacing(lower), box.high.replacing(upper), frozenset(open_lower), frozenset(open_upper))


def _pinned(box: Box, positions: Indices) -> Box:
    """The box with these inputs at 0."""
    zeros = dict.fromkeys(positions.tolist(), Fraction(0))
    open_ends = box.open_lower.difference(zeros), box.open_upper.difference(zeros)
    return Box(box.low.replacing(zeros), box.high.replacing(zeros), *open_ends)


def _extended(box: Box, handed: Handed) -> Box:
    """A box of the back's inputs: the model's own, and then the handed tensors."""
    constants, is_copy = Ends.of_floats(handed.constants), handed.copied >= 0
    low, high = (ends.followed_by(ends.take(handed.copied).where(is_copy, constants)) for ends in (box.low, box.high))
    return Box(low, high, box.open_lower, box.open_upper)


@dataclass(frozen=True, eq=False)
class SharedImport:
    """A cut model, and the network of its back for some handed tensors. That is None if the back does not load."""

    model: CutModel
    back_for: Callable[[Handed], Network | None]
    in_arithmetic: Callable[[Network, list[Region]], Network]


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
        self._positions, whole = job.positions, job.network.whole_inputs
        self._integers = set(whole.positions.tolist() if whole else ())
        self._runtime = Context.of(job.network, region, job.query).judge.runtime
        named = {index for each in region.rest.comparisons() for (name, index), _ in each.terms if name == "X"}
        self._names_selectors = not named.isdisjoint(job.positions.tolist())
        self._back_reads_selectors = cache(self._reads_selectors)

    def search(self) -> Search:
        """onnxruntime runs one input of every case before any is proved."""
        waiting, seen = defaultdict[Network | None, list[Case]](list), set[bytes]()
        for case in self._cases():
            yield None
            self._query.statistics["cases"] += 1
            handed, back = self._cut_at(case)
            if handed and not self._tells_cases_apart(back, handed):
                if (fingerprint := handed.fingerprint) in seen:
                    continue
                seen.add(fingerprint)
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

    def _cases(self) -> list[Case]:
        """Neighbouring cases tend to fare alike, so they are shuffled, to come upon a witness sooner."""
        box, values = self._region.box, []
        ranges = case_ranges(self._job.network, box, self._positions)
        for position, own in zip(self._positions[:, None], ranges, strict=True):
            ends = {own[0], own[-1]}  # only these cells can be empty
            empty = {value for value in ends if _cell(box, position, (value,), self._integers).is_empty}
            values.append([value for value in own if value not in empty])
        cases = list(itertools.product(*values))
        return [cases[each] for each in np.random.default_rng(0).permutation(len(cases))]

    def _box_of(self, case: Case) -> Box:
        return _cell(self._region.box, self._positions, case, self._integers)

    def _cut_at(self, case: Case) -> tuple[Handed | None, Network | None]:
        """If a case has no back, importing it alone will either work or say what is wrong."""
        if (shared := self._job.shared) is None:
            return None, None
        try:
            handed = shared.model.handed(case)
        except InputError:
            return None, None
        return handed, shared.back_for(handed)

    def _reads_selectors(self, network: Network) -> bool:
        is_selector = np.isin(np.arange(network.graph.input_size), self._positions)
        return bool(network.variables["Y"].read(varying_elements(network.graph, is_selector)).any())

    def _tells_cases_apart(self, back: Network | None, handed: Handed) -> bool:
        """Whether the property or the outputs may depend on the selectors in more ways than through `handed`."""
        assert self._job.shared
        is_read = self._back_reads_selectors(back) if back else self._job.shared.model.back_reads_own_inputs
        return is_read or self._names_selectors or handed.copies_any(self._positions)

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
            handed, box = shared.model.handed(case), self._box_of(case)
            if not handed.fits(back.element_type):
                return cases
            if not self._tells_cases_apart(back, handed):
                box = _pinned(box, self._positions)
            parts[case] = replace(self._region, box=_extended(box, handed))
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
        cell = replace(self._region, box=self._box_of(case))
        if suspect is not None:
            Context.of(network, cell, query).offer(suspect)
        if not (self._names_selectors or self._reads_selectors(network)):
            pinned = replace(cell, box=_pinned(cell.box, self._positions))
            if not (yield from self._left_by_points(network, [pinned])):
                return
        try:
            for _ in Job(network, query, self._job.strategy, None).search_of_all([cell], query):
                yield None
        except Undecided as error:
            self._doubt.note(error)
