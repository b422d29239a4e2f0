"""Deciding a model that a few whole values steer, one case at a time. `formats/onnx/steering.py` defines the terms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from relucid.core.arrays import Indices
from relucid.core.errors import InputError, Undecided
from relucid.core.limits import MAX_STEERING_CASES
from relucid.core.result import Progress, Witness
from relucid.graph.network import Network
from relucid.search.context import Context, Doubt, Search
from relucid.search.solve import Decision, Job
from relucid.search.witness import Found
from relucid.spec.box import Box
from relucid.spec.formula import FALSE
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


def are_single_runs(region: Region, positions: Indices, read_otherwise: Indices) -> bool:
    """Whether all inputs of one case have the same outputs, and the property cannot tell them apart."""
    free = set(region.box.free_inputs.tolist())
    named = {index for each in region.rest.comparisons() for (name, index), _ in each.terms if name == "X"}
    return free <= set(positions.tolist()) - set(read_otherwise.tolist()) - named


@dataclass(eq=False)
class ByCases(Decision):
    """`network` has the graph of just one case, so only its runtime, which has the user's file, is used."""

    positions: Indices
    network_in: Callable[[Case], Network]

    def _search(self) -> Search:
        doubt = Doubt()
        for region in self.regions:
            if region.rest is not FALSE:
                cases = list(itertools.product(*case_ranges(self.network, region.box, self.positions)))
                is_run = self.network.arithmetic == "onnxruntime"
                yield from self._run_each(region, cases, doubt) if is_run else self._search_each(region, cases, doubt)
        doubt.conclude()

    def _search_each(self, region: Region, cases: list[Case], doubt: Doubt) -> Search:
        whole = self.network.whole_inputs
        integers = set(whole.positions.tolist() if whole else ())
        for number, case in enumerate(cases):
            if (cell := _cell(region.box, self.positions, case, integers)).is_empty:
                continue
            self.query.statistics["cases"] += 1
            job = Job(self.network_in(case), self.query, self.strategy, None)
            try:
                for _ in job.search_of_all([replace(region, box=cell)], self.query):
                    yield Progress(number / len(cases), -math.inf)
            except Undecided as error:
                doubt.note(error)

    def _run_each(self, region: Region, cases: list[Case], doubt: Doubt) -> Search:
        network, runtime = self.network, Context.of(self.network, region, self.query).judge.runtime
        if runtime.box is None:
            raise Undecided(f"the region has no {network.element_type} input")
        # Neighbouring cases tend to fare alike, so a shuffle comes upon a witness sooner.
        for number, chosen in enumerate(np.random.default_rng(0).permutation(len(cases))):
            point = runtime.box[0].astype(float)
            point[self.positions] = cases[chosen]
            inputs = runtime.taken(point)  # in that case, if the box has any such input of this type
            if (outputs := network.run(inputs)).size != math.prod(network.output_shape):
                raise InputError("the model's outputs have another shape in some cases than in others")
            outputs = outputs.reshape(network.output_shape)
            self.query.statistics["cases"] += 1
            if runtime.shows(witness := Witness(inputs.reshape(network.input_shape), outputs, network.element_type)):
                raise Found(witness)
            if not np.isfinite(outputs).all():
                doubt.note(Undecided("in some case the outputs are not finite"))
            yield Progress(number / len(cases), -math.inf)
