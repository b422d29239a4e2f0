"""The cases of a model that a few whole values steer, as boxes of inputs. `steering.py` defines the terms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache

import numpy as np

from relucid.core.arrays import Indices
from relucid.core.errors import InputError
from relucid.core.limits import MAX_STEERING_CASES
from relucid.formats.onnx.cutting import CutModel, Handed
from relucid.graph.network import Network
from relucid.graph.varying_part import varying_elements
from relucid.spec.box import Box
from relucid.spec.ends import Ends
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


def pinned_at_zero(box: Box, positions: Indices) -> Box:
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


class RegionCases:
    """The cases of one region. `network` is any case of the model, and `positions` are those of the selectors."""

    def __init__(self, network: Network, region: Region, positions: Indices, shared: SharedImport | None) -> None:
        self._network, self._region, self._positions, self._shared = network, region, positions, shared
        self._integers = set(network.whole_inputs.positions.tolist() if network.whole_inputs else ())
        named = {index for each in region.rest.comparisons() for (name, index), _ in each.terms if name == "X"}
        self._names_selectors = not named.isdisjoint(positions.tolist())
        self._back_depends_on_selectors = cache(self.depends_on_selectors)

    def listed(self) -> list[Case]:
        """The cases in rising order, which certificates rely on."""
        box, values = self._region.box, []
        for position, own in zip(
            self._positions[:, None], case_ranges(self._network, box, self._positions), strict=True
        ):
            ends = {own[0], own[-1]}  # only these cells can be empty
            empty = {value for value in ends if _cell(box, position, (value,), self._integers).is_empty}
            values.append([value for value in own if value not in empty])
        return list(itertools.product(*values))

    def with_backs(self, cases: Iterable[Case]) -> Iterator[tuple[Case, Network | None] | None]:
        """Each case with its back, or None for a case that hands the same tensors to it as an earlier one.

        If a case has no back, importing it alone will either work or say what is wrong.
        """
        seen = set[bytes]()
        for case in cases:
            handed, back = self._cut_at(case)
            if handed and not self._tells_cases_apart(back, handed):
                if (fingerprint := handed.fingerprint) in seen:
                    yield None
                    continue
                seen.add(fingerprint)
            yield case, back

    def cell(self, case: Case) -> Region:
        return replace(self._region, box=_cell(self._region.box, self._positions, case, self._integers))

    def of_back(self, back: Network, case: Case) -> Region | None:
        """A region of the back's inputs that holds all of a case. None if their type cannot hold the handed tensors."""
        assert self._shared
        handed, box = self._shared.model.handed(case), self.cell(case).box
        if not handed.fits(back.element_type):
            return None
        if not self._tells_cases_apart(back, handed):
            box = pinned_at_zero(box, self._positions)
        return replace(self._region, box=_extended(box, handed))

    def depends_on_selectors(self, network: Network) -> bool:
        """Whether the property or a network's outputs read the selectors."""
        if self._names_selectors:
            return True
        is_selector = np.isin(np.arange(network.graph.input_size), self._positions)
        return bool(network.variables["Y"].read(varying_elements(network.graph, is_selector)).any())

    def _cut_at(self, case: Case) -> tuple[Handed | None, Network | None]:
        if self._shared is None:
            return None, None
        try:
            handed = self._shared.model.handed(case)
        except InputError:
            return None, None
        return handed, self._shared.back_for(handed)

    def _tells_cases_apart(self, back: Network | None, handed: Handed) -> bool:
        """Whether the property or the outputs may depend on the selectors in more ways than through `handed`."""
        assert self._shared
        is_read = self._back_depends_on_selectors(back) if back else self._shared.model.back_reads_own_inputs
        return is_read or self._names_selectors or handed.copies_any(self._positions)
