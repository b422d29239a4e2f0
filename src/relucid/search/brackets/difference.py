"""The largest difference between the outputs of two networks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

from relucid.core.errors import Undecided
from relucid.core.result import Witness
from relucid.core.text import text_down, text_up
from relucid.search.brackets.job import Bracketing
from relucid.search.brackets.largest import Largest
from relucid.search.brackets.probing import Probing
from relucid.search.context import Context, Search
from relucid.search.solve import semantics
from relucid.spec.formula import ZERO
from relucid.spec.pair import apart, is_one_network
from relucid.spec.regions import Box, Region


@dataclass(eq=False)
class _DifferenceBracket(Bracketing):
    """The largest difference between the outputs of a pair of networks."""

    regions: list[Region]

    def measuring(self, box: Box) -> Region:
        """Its goal's value is the largest difference negated."""
        return Region(box, apart(self.network, ZERO))

    def describe(self, lower: float, upper: float) -> str:
        if is_one_network(self.network):
            return "The networks compute the same, so they never differ."
        found = f"An input makes the networks differ by {text_down(lower)}; none" if lower else "No input"
        return f"{found} makes them differ by more than {text_up(upper)}, {semantics(self.network)}."


@dataclass(eq=False)
class LargestDifference(_DifferenceBracket, Largest):
    """Over plain boxes."""

    def search(self) -> Search:
        if is_one_network(self.network):
            self._proved = 0.0
        else:
            yield from self.minimise([self.measuring(region.box) for region in self.regions])

    def ends(self) -> tuple[float, float, Witness | None]:
        lower, upper, witness = super().ends()
        return max(0.0, lower), upper, witness


@dataclass(eq=False)
class LargestDifferenceByProbes(_DifferenceBracket, Probing):
    """Over regions with comparisons among their inputs. A size is a tolerance negated."""

    def search(self) -> Search:
        contexts = (
            Context.of(network, self.measuring(region.box), self.query)
            for region in self.regions
            for network in self.network.executions
        )
        start = min(0.0, *(context.proved_value(context.bounds) for context in contexts))
        if not math.isfinite(start):
            raise Undecided("the bounds on the networks' outputs overflow")
        self._lower, self._is_start_safe = start, not self.network.uncovered
        if start < 0:
            yield from self.between(start, 0.0)

    def ends(self) -> tuple[float, float, Witness | None]:
        size, witness = self._nearest
        return max(0.0, -size), 0.0 - self._lower if self._is_start_safe else math.inf, witness

    def regions_at(self, size: float) -> list[Region]:
        unwanted = apart(self.network, -Fraction(size))
        return [region.asking(unwanted, asks_for_the_winner=False) for region in self.regions]

    def size_of(self, witness: Witness, size: float) -> tuple[float, Witness]:
        contexts = (Context.of(self.network, self.measuring(region.box), self.query) for region in self.regions)
        return min(size, self.measured(witness, contexts)), witness
