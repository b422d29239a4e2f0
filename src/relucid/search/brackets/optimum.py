"""The largest or the least value of a quantity, over regions that may have conditions and integer inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from relucid.core.errors import Undecided
from relucid.core.result import Witness
from relucid.core.text import text_down, text_up
from relucid.search.brackets.job import Bracketing, narrowest
from relucid.search.brackets.largest import Largest
from relucid.search.brackets.probing import Probing
from relucid.search.context import Context, Search
from relucid.search.solve import semantics
from relucid.spec.formula import ZERO, Expression, Property, all_of, any_of
from relucid.spec.regions import Region


@dataclass(eq=False)
class _Optimum(Bracketing):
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

    def describe(self, lower: float, upper: float) -> str:
        if self.is_negated:
            found, proved = text_up(upper), f"less than {text_down(lower)}"
        else:
            found, proved = text_down(lower), f"more than {text_up(upper)}"
        if self.ends()[2] is None:
            return f"No input that meets the conditions was found; none gives {proved}, {semantics(self.network)}."
        return f"An input gives {found}; none gives {proved}, {semantics(self.network)}."


@dataclass(eq=False)
class OptimumOverBoxes(_Optimum, Largest):
    def search(self) -> Search:
        return self.minimise([self.measuring(region) for region in self.regions])

    def ends(self) -> tuple[float, float, Witness | None]:
        return self.oriented(*super().ends())


@dataclass(eq=False)
class OptimumByProbes(_Optimum, Probing):
    """Over regions with conditions or integers. A size is a value negated."""

    def search(self) -> Search:
        contexts = [
            Context.of(network, self.measuring(region), self.query)
            for region in self.regions
            for network in self.network.executions
        ]
        start = min(context.least_value(context.bounds) for context in contexts)
        end = max(float(context.bounds.high[context.problem.graph.last].min()) for context in contexts)
        if not math.isfinite(end - start):
            raise Undecided("the value has no finite bounds")
        self._lower, self._is_start_safe = start, not self.network.uncovered
        yield from self.between(start, end)

    def ends(self) -> tuple[float, float, Witness | None]:
        size, witness = self._nearest
        return self.oriented(0.0 - size, 0.0 - self._lower if self._is_start_safe else math.inf, witness)

    def regions_at(self, size: float) -> list[Region]:
        return [replace(each, rest=all_of([each.rest, self.reaches(-Fraction(size))])) for each in self.regions]

    def size_of(self, witness: Witness, size: float) -> tuple[float, Witness]:
        point = witness.inputs.ravel().astype(float)
        for region in self.regions:
            context = Context.of(self.network, self.measuring(region), self.query)
            measured = context.judge.measure(point)
            if measured and (measured[0].inputs == witness.inputs).all():
                self.tolerance = max(self.tolerance, narrowest(context, witness, measured[1]))
                return min(size, measured[1]), witness
        return size, witness
