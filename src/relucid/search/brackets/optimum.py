"""The largest or the least value of a quantity, over regions that may have conditions and integer inputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.errors import InputError, Undecided
from relucid.core.result import Witness
from relucid.core.text import text_down, text_up
from relucid.search import heuristics
from relucid.search.attack.rounds import attack
from relucid.search.brackets.job import Bracketing
from relucid.search.brackets.largest import Largest
from relucid.search.brackets.probing import Probe, Probing
from relucid.search.context import Context, Search
from relucid.search.schedule import for_at_most
from relucid.search.solve import semantics
from relucid.search.witness import is_second_best
from relucid.spec.box import Box
from relucid.spec.formula import TRUE, ZERO, Expression, Property, any_of
from relucid.spec.regions import Region

NO_INPUT = "no input meets the conditions, so there is no largest or least value"
_ANY_SIZE = 2.0**1000  # a probe of this size asks only for an input that meets the conditions
_LARGE_SIZE = 2.0**24  # one of this size also asks that the value is defined, and still suits an LP


@dataclass(eq=False)
class Optimum(Bracketing):
    """It brackets the largest of `candidates`. With `is_negated`, the number sought is minus that."""

    regions: list[Region]
    candidates: Sequence[Expression]
    is_negated: bool

    def reaches(self, value: Fraction) -> Property:
        return any_of(each >= value for each in self.candidates)

    def measuring(self, region: Region) -> Region:
        """Its goal's value is the largest candidate negated."""
        return Region(region.box, self.reaches(ZERO))

    def oriented(self, lower: float, upper: float, witness: Witness | None) -> tuple[float, float, Witness | None]:
        return (0.0 - upper, 0.0 - lower, witness) if self.is_negated else (lower, upper, witness)

    def slacks_of_room(self) -> float:
        """The tolerance is the caller's own, so it is given up only by degrees."""
        return min(
            heuristics.FIRST_SLACKS_OF_ROOM + self.elapsed / heuristics.SECONDS_PER_SLACK, super().slacks_of_room()
        )

    def describe(self, lower: float, upper: float) -> str:
        if self.is_negated:
            found, proved, has_proof = text_up(upper), f"less than {text_down(lower)}", lower > -math.inf
        else:
            found, proved, has_proof = text_down(lower), f"more than {text_up(upper)}", upper < math.inf
        witnessed = f"An input gives {found}" if self.ends()[2] else "No input was found"
        if not has_proof:
            return f"{witnessed}, and no bound is proved."
        return f"{witnessed}; none gives {proved}, {semantics(self.network)}."


def optimum_for(regions: list[Region]) -> type[Optimum]:
    if not regions:
        raise InputError(NO_INPUT)
    is_boxes = all(each.rest is TRUE and not each.integers for each in regions)
    return _OptimumOverBoxes if is_boxes else _OptimumByProbes


@dataclass(eq=False)
class _OptimumOverBoxes(Optimum, Largest):
    def search(self) -> Search:
        return self.minimise([self.measuring(region) for region in self.regions])

    def ends(self) -> tuple[float, float, Witness | None]:
        return self.oriented(*super().ends())


@dataclass(eq=False)
class _OptimumByProbes(Optimum, Probing):
    """Over regions with conditions or integers. A size is a value negated.

    A proof next to the optimum is the costly step, and bisection would need many. So each probe tries to beat the best
    witness by a stride, which begins at the tolerance, grows while probes succeed, and begins again after a proof.
    """

    least_gap = 1.0
    _stride: float = field(default=0.0, init=False)
    _proved_at_stride: float = field(default=math.nan, init=False)

    def search(self) -> Search:
        start, end = math.inf, -math.inf
        for context in self._measures():
            bounds = yield from context.until_rough_bounds()
            start = min(start, context.proved_value(bounds))
            end = max(end, float(bounds.high[context.problem.graph.last].min()))
        reach = min(math.nextafter(end, math.inf), _ANY_SIZE)
        self._lower, self._is_start_safe = start, not self.network.uncovered
        descend_after, regions = heuristics.FIRST_DESCENT, itertools.cycle(self.regions)
        with closing(self.between(start, reach)) as probing:
            for progress in probing:
                yield progress
                if self.strategy.attack and self.elapsed > descend_after:
                    yield from self._descend_in(next(regions), heuristics.DESCENT_SHARE * self.elapsed)
                    descend_after = 2 * self.elapsed
        if self._lower >= reach:
            raise InputError(NO_INPUT)
        if not math.isfinite(self._nearest[0] - self._lower):
            raise self._doubt or Undecided("the value has no finite bounds")

    def _descend_in(self, region: Region, seconds: float) -> Search:
        """A probe stops at its first witness. This seeks the best: with real inputs, then with the integers held."""
        point = yield from self._best_in(region.box, seconds)
        if point is not None and region.integers:
            low, high = (end.copy() for end in region.box.outer)
            whole = list(region.integers)
            low[whole] = high[whole] = np.rint(point[whole])
            point = yield from self._best_in(region.box.within(low, high), seconds)
        witness = None if point is None else Context.of(self.network, region, self.query).judge.confirm(point)
        if witness and not is_second_best(witness):
            self.note(witness, math.inf)

    def _best_in(self, box: Box, seconds: float) -> Generator[None, None, Floats | None]:
        query = self.query.apart()
        query.tolerance, query.level = self.tolerance, math.inf
        context = Context.of(self.network, Region(box, self.reaches(ZERO)), query, keep_values=True)
        search = self.strategy.search(context) if context.is_tiny else attack(context)  # LPs find what descent misses
        with suppress(Undecided):
            yield from (None for _ in for_at_most(seconds, search))
        return query.witness.inputs.ravel().astype(float) if query.witness else None

    def _measures(self) -> list[Context]:
        return [
            context
            for region in self.regions
            for context in Context.of_each_execution(self.network, self.measuring(region), self.query, True)
        ]

    def ends(self) -> tuple[float, float, Witness | None]:
        size, witness = self._nearest
        return self.oriented(0.0 - size, 0.0 - self._lower if self._is_start_safe else math.inf, witness)

    def regions_at(self, size: float) -> list[Region]:
        if size == -math.inf:
            return []
        if size >= _ANY_SIZE:
            return self.regions
        return [each.asking(self.reaches(-Fraction(size)), asks_for_the_winner=False) for each in self.regions]

    def size_of(self, witness: Witness, size: float) -> tuple[float, Witness]:
        contexts = (Context.of(self.network, self.measuring(each), self.query, True) for each in self.regions)
        known = size if size < _ANY_SIZE else math.inf  # that probe says nothing about the value
        return min(known, self.measured(witness, contexts)), witness

    def open_more(self, probes: dict[float, Probe], reach: float) -> None:
        best, witness = self._nearest
        middle = self._lower / 2 + best / 2
        has_no_value = witness is None and _ANY_SIZE in probes and probes[_ANY_SIZE].is_blocked
        if has_no_value and _LARGE_SIZE not in probes and self._lower < _LARGE_SIZE:
            probes[_LARGE_SIZE] = self.probe(_LARGE_SIZE)
            return
        if witness and all(probe.is_blocked for size, probe in probes.items() if size > middle):
            has_new_proof, self._proved_at_stride = self._lower != self._proved_at_stride, self._lower
            first_stride = heuristics.FIRST_STRIDE_SHARE * self.tolerance
            self._stride = first_stride if has_new_proof else heuristics.STRIDE_GROWTH * self._stride
            size = best - self._stride
            if middle < size < min([best, *(each for each in probes if each > middle)]) and self._stride < _ANY_SIZE:
                probes[size] = self.probe(size)
                return
        super().open_more(probes, reach)
