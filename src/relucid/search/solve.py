"""From a network and the regions of a property to a verdict."""

from __future__ import annotations

import decimal
import math
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from relucid.core.arrays import Floats
from relucid.core.errors import OutOfTime, Undecided
from relucid.core.result import Progress, Result, Verdict, Witness
from relucid.graph.execution import rounds_by_default
from relucid.graph.network import Network
from relucid.graph.rewriting import over_the_reals
from relucid.search import heuristics
from relucid.search.context import Context, Query, Search
from relucid.search.engines import Strategy
from relucid.search.judging.runtime import AS_WRITTEN, BY_ROUNDING, FUSED
from relucid.search.schedule import each_of
from relucid.search.witness import Found
from relucid.spec.formula import FALSE
from relucid.spec.regions import Region

ON_TOLERANCES = " This rests on HiGHS's floating-point tolerances, and was not checked."
_REPLAYS: dict[tuple[str, ...], str] = {
    (): ", as onnxruntime confirms.",
    (FUSED, AS_WRITTEN): ", as onnxruntime confirms both with its fused integer kernels and as the graph is written.",
    (FUSED,): ", as onnxruntime confirms with its fused integer kernels, but not as the graph is written.",
    (AS_WRITTEN,): ", as onnxruntime confirms as the graph is written, but not with its fused integer kernels.",
    (BY_ROUNDING,): ", as onnxruntime confirms. It may come of rounding: it was not confirmed over the real numbers.",
}
ONLY_OVER_THE_REALS = " To leave rounding out, use --arithmetic real."


class Wording(NamedTuple):
    """How the closing sentence begins for each verdict."""

    sat: str = "The property is violated: this input has the unwanted behaviour"
    unsat: str = "The property holds: no input in the region has the unwanted behaviour"
    unknown: str = "It is not known whether the property holds"


def semantics(network: Network) -> str:
    """What a proof on this network covers, as the end of a sentence."""
    if network.arithmetic == "real":
        return "over the real numbers"
    if network.arithmetic == "as-written":
        return "in the graph as written, with exact integer sums"
    if network.arithmetic == "quantized":
        runtime = "in onnxruntime on this processor, as written or with fused kernels"
        return f"over the real numbers or {runtime}" if network.stands_for_reals else runtime
    return f"over the real numbers or in {network.arithmetic} with any order of summation"


@dataclass(eq=False)
class Job:
    """A search whose state can be read at any time, so that being cut off loses nothing."""

    network: Network
    query: Query
    strategy: Strategy
    on_progress: Callable[[Progress], None] | None
    started: float = field(default_factory=time.perf_counter, init=False)
    progress: Progress | None = field(default=None, init=False)  # the latest

    def search_of(self, region: Region, query: Query) -> Search:
        if region.unbounded:
            from relucid.search.unbounded import UnboundedSearch

            return UnboundedSearch(self.network, query, region.unbounded, self.search_of_all, self.witness_in).search()
        if region.cover:
            from relucid.search.covers import CoverSearch

            witness_in = partial(self.witness_in, self.network.run_by_graph())
            return CoverSearch(self.network, query, self.search_of_all, witness_in).search(region)
        if region.integers:
            from relucid.search.integers import IntegerSearch

            witness_in = partial(self.witness_in, self.network.on_real_inputs())
            return IntegerSearch(self.network, query, self.search_of_all, witness_in).search(region)
        own, *optimised = Context.of_each_execution(self.network, region, query)
        if own.notes and own.cannot_saturate():  # the certificate has a part for the file's own graph too
            own.notes.unsaturated()
            return each_of([], 0)
        if not optimised:
            return self.strategy.search(own)
        as_written = _until_witness(self.strategy.search(own, left_out=FUSED), query)
        return each_of([self.strategy.search(optimised[0], left_out=AS_WRITTEN), as_written], 2)

    def search_of_all(self, regions: list[Region], query: Query) -> Search:
        possible = [region for region in regions if region.rest is not FALSE]
        if not self._suits_batches(possible, query):
            return self._one_by_one(possible, query)
        from relucid.search.boxes.engine import ManyBoxes

        strategy = replace(self.strategy, attack_delay=heuristics.ATTACK_DELAY_AFTER_BATCH)
        later = Job(self.network, query, strategy, None)
        return ManyBoxes(self.network, possible, query, strategy.attack).search(partial(later._one_by_one, query=query))

    def witness_in(self, network: Network, region: Region, query: Query) -> Generator[None, None, Floats | None]:
        """On the way to a query's answer: any witness in a region of a network, or None if it has none."""
        return self.witness_in_any(network, [region], query)

    def witness_in_any(
        self, network: Network, regions: list[Region], query: Query
    ) -> Generator[None, None, Floats | None]:
        own = query.apart()
        own.journal = query.journal if network.graph is self.network.graph else None
        try:
            with closing(Job(network, own, self.strategy, None).search_of_all(regions, own)) as search:
                for _ in search:
                    if own.witness:
                        break
                    yield None
        except Found as found:
            own.witness = found.witness
        query.rests_on_tolerances |= own.rests_on_tolerances
        return own.witness.inputs.ravel().astype(float) if own.witness else None

    def _one_by_one(self, regions: list[Region], query: Query) -> Search:
        return each_of((self.search_of(region, query) for region in regions), len(regions))

    def _suits_batches(self, regions: list[Region], query: Query) -> bool:
        """Batches take only plain boxes."""
        is_plain_decision = not (query.is_minimising or self.strategy.domain)
        if len(regions) < heuristics.MANY_BOXES or not is_plain_decision or self.strategy.engine != "auto":
            return False
        has_one_graph = self.network.optimised is None and not self.network.runs_quantized
        return has_one_graph and not any(each.ball or each.unbounded or each.cover for each in regions)

    def drive(self, search: Search) -> None:
        """Run a search to its end, or to the end of the time."""
        try:
            with np.errstate(all="ignore"), closing(search):
                for progress in search:
                    self.progress = progress or self.progress
                    if self.on_progress and progress:
                        self.on_progress(progress)
                    self.query.budget.check()
        except MemoryError:
            raise Undecided("memory ran out") from None
        finally:
            self.query.helpers.dismiss()


def _until_witness(search: Search, query: Query) -> Search:
    """End `search` once a witness is in reserve, because it can find no better one."""
    with closing(search):
        for step in search:
            if query.witness:
                return
            yield step


@dataclass(eq=False)
class Decision(Job):
    regions: list[Region]
    wording: Wording
    _holds_over_reals: bool = field(default=False, init=False)  # that much is proved, where more is asked for
    _doubt: str = field(default="", init=False)  # why there is no proof, once that is certain

    def run(self) -> Result:
        if not self.regions:
            return self._result("unsat", "The property holds, but only because the region is empty: it has no input.")
        try:
            self.drive(self._search())
        except Found as found:
            return self._with_witness(found.witness)
        except OutOfTime:
            return self.stopped()
        except Undecided as doubt:
            return self._undecided(str(doubt))
        return self._without_witness("unsat", f"{self.wording.unsat}, {semantics(self.network)}.")

    def stopped(self) -> Result:
        if self._doubt:
            return self._undecided(self._doubt)
        if self._holds_over_reals:
            return self._undecided("time ran out", "timed-out")
        if self.network.uncovered:
            return self._undecided(self.network.uncovered)
        return self._without_witness("timed-out", f"{self.wording.unknown}: time ran out.{self._so_far()}")

    def _so_far(self) -> str:
        """A sentence on what the search has proved, if it has any bound."""
        if self.progress is None or not -math.inf < self.progress.bound <= 0:
            return ""
        bound = decimal.Context(prec=3, rounding=decimal.ROUND_FLOOR).create_decimal(self.progress.bound)
        return f" The best bound on the margin is {bound:g}, and a proof needs one above 0."

    def _search(self) -> Search:
        """Where nobody asked for the model's own arithmetic and it gives no proof, the reals are tried too."""
        has_fallback = rounds_by_default(self.network)
        if has_fallback and self.network.arithmetic == "float16":  # its proof is far harder, and may never end
            yield from self._search_over_reals()
        try:
            yield from self.search_of_all(self.regions, self.query)
        except Undecided as doubt:
            self._doubt = str(doubt)
            if has_fallback and self.network.arithmetic != "float16" and not self.query.witness:
                yield from self._search_over_reals()
            raise

    def _search_over_reals(self) -> Search:
        network = replace(self.network, graph=over_the_reals(self.network.graph), arithmetic="real", is_declared=True)
        self.query.journal, journal = None, self.query.journal
        try:
            with suppress(Undecided):
                yield from Job(network, self.query, self.strategy, None).search_of_all(self.regions, self.query)
                self._holds_over_reals = True
        finally:
            self.query.journal = journal

    def _undecided(self, cause: str, verdict: Verdict = "unknown") -> Result:
        reason = f"{self.wording.unknown}: {cause}."
        if self._holds_over_reals:
            reason = (
                f"{self.wording.unknown} in {self.network.arithmetic}: {cause}. Only the proof over the real numbers"
                " succeeded; ask for that with --arithmetic real."
            )
        return self._without_witness(verdict, reason)

    def _without_witness(self, verdict: Verdict, reason: str) -> Result:
        """The result, unless a witness is in reserve after all."""
        return self._with_witness(self.query.witness) if self.query.witness else self._result(verdict, reason)

    def _with_witness(self, witness: Witness) -> Result:
        network, how = self.network, _REPLAYS[witness.replays]
        if network.replay is None:
            how = ", over the real numbers."
        elif witness.exact_inputs:
            how = f" over the real numbers; no {network.element_type} input was found that shows it in onnxruntime."
        elif network.arithmetic == "as-written":
            how = ", as onnxruntime confirms with its optimiser off and with exact integer sums."
        return self._result("sat", self.wording.sat + how, witness)

    def _result(self, verdict: Verdict, reason: str, witness: Witness | None = None) -> Result:
        is_unchecked = verdict == "unsat" and self.query.rests_on_tolerances
        reason = self.network.labelled(reason) + (ON_TOLERANCES if is_unchecked else "")
        seconds, statistics = time.perf_counter() - self.started, dict(self.query.statistics)
        return Result(verdict, reason, seconds, witness, self.arithmetic_of(witness), is_unchecked, statistics)

    def arithmetic_of(self, witness: Witness | None) -> str:
        is_by_rounding = witness is not None and witness.replays == (BY_ROUNDING,)
        return self.network.precision if is_by_rounding else self.network.arithmetic
