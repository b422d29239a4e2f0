"""Regions in which some input has no bound: a witness is sought within ever wider fences, beside a proof."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

from relucid.bounding.unbounded import extended_intervals
from relucid.core.arrays import Floats
from relucid.core.errors import Undecided
from relucid.graph.network import Network
from relucid.search import heuristics
from relucid.search.context import Query, Search
from relucid.search.schedule import Runner, each_of, first_of, for_at_most
from relucid.spec.bounded_tail import bounded_tail, largest_input, without_refuted
from relucid.spec.formula import FALSE
from relucid.spec.regions import Region, UnboundedCase, reach_of_constants, stated_limits


@dataclass(frozen=True)
class UnboundedSearch:
    """It is sound, and not complete.

    `search_of_all` decides bounded regions. `witness_in` gives any witness in a region of another network, or None.
    """

    network: Network
    query: Query
    case: UnboundedCase
    search_of_all: Callable[[list[Region], Query], Search]
    witness_in: Callable[[Network, Region, Query], Generator[None, None, Floats | None]]

    def search(self) -> Search:
        reasons: list[str] = []

        def proof() -> Search:
            try:
                yield from self._proof()
            except Undecided as error:
                reasons.append(str(error))
                raise

        try:
            yield from first_of([Runner(proof()), Runner(self._hunt(), delay=heuristics.PROVER_DELAY)])
        except Undecided:
            raise Undecided(f"no witness was found, {reasons[0]}, and {self.case.cause}") from None

    def _proof(self) -> Search:
        """A runtime takes only the finite numbers of its type, so for a proof about it, the widest fence is all."""
        network, formula = self.network, self.case.formula
        if self.query.journal:
            raise Undecided("a search with notes needs a bounded region")
        intervals = extended_intervals(network, stated_limits(formula, network.graph.input_size))
        if (rest := without_refuted(formula, network, intervals)) is not FALSE:
            tail, is_proved = bounded_tail(rest, network, intervals), False
            with suppress(Undecided):
                is_proved = tail is not None and (yield from self.witness_in(*tail, self.query)) is None
            if not is_proved:
                raise Undecided("the network's own bounds give no proof")
        if network.arithmetic != "real":
            widest = self.case.fenced(largest_input(network))
            yield from (None for _ in self.search_of_all(widest, self.query))
        elif network.replay and not network.is_declared:  # then a violation by onnxruntime's rounding counts too
            with suppress(Undecided):
                near = for_at_most(heuristics.SECONDS_IN_A_WIDER_FENCE, self._within(reach_of_constants(formula)))
                yield from (None for _ in near)

    def _hunt(self) -> Search:
        """It never proves anything, so it ends in Undecided."""
        reach = reach_of_constants(self.case.formula)
        first, *wider = (self._within(reach * factor) for factor in heuristics.FENCE_FACTORS)
        searches = [first, *(for_at_most(heuristics.SECONDS_IN_A_WIDER_FENCE, each) for each in wider)]
        yield from (None for _ in each_of(searches, len(searches)))
        raise Undecided("no fence holds a witness")

    def _within(self, reach: Fraction) -> Search:
        yield from self.search_of_all(self.case.fenced(reach), self.query)
