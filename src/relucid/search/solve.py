"""From a network and the regions of a property to a verdict."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from relucid.basics.errors import OutOfTime, Undecided
from relucid.basics.result import Progress, Result, Verdict, Witness
from relucid.model.formula import FALSE
from relucid.model.network import Network
from relucid.model.regions import Region
from relucid.search.context import Context, Query, Search
from relucid.search.engines import Strategy
from relucid.search.schedule import each_of
from relucid.search.witness import Found

ON_TOLERANCES = " This rests on HiGHS's floating-point tolerances, and was not checked."
_REPLAYS: dict[tuple[str, ...], str] = {
    (): ", as onnxruntime confirms.",
    (
        "fused",
        "as written",
    ): ", as onnxruntime confirms both with its fused integer kernels and as the graph is written.",
    ("fused",): ", as onnxruntime confirms with its fused integer kernels, but not as the graph is written.",
    ("as written",): ", as onnxruntime confirms as the graph is written, but not with its fused integer kernels.",
}


class Wording(NamedTuple):
    """How the closing sentence begins for each verdict."""

    sat: str = "The property is violated: this input has the unwanted behaviour"
    unsat: str = "The property holds: no input in the region has the unwanted behaviour"
    unknown: str = "It is not known whether the property holds"


def semantics(network: Network) -> str:
    if (arithmetic := network.arithmetic) == "quantized":
        return "over the real numbers or in onnxruntime, as written" + " or with fused kernels" * network.covers_fused
    return "over the real numbers" + (
        "" if arithmetic == "real" else f" or in {arithmetic} with any order of summation"
    )


@dataclass(eq=False)
class Job:
    """A search whose state can be read at any time, so that being cut off loses nothing."""

    network: Network
    query: Query
    strategy: Strategy
    on_progress: Callable[[Progress], None] | None
    started: float = field(default_factory=time.perf_counter, init=False)

    def search_of(self, region: Region, query: Query) -> Search:
        return self.strategy.search(Context.of(self.network, region, query))

    def search_of_all(self, regions: list[Region], query: Query) -> Search:
        possible = [region for region in regions if region.rest is not FALSE]
        return each_of((self.search_of(region, query) for region in possible), len(possible))

    def drive(self, search: Search) -> None:
        """Run a search to its end, or to the end of the time."""
        try:
            with np.errstate(all="ignore"), closing(search):
                for progress in search:
                    if self.on_progress and progress:
                        self.on_progress(progress)
                    self.query.budget.check()
        except MemoryError:
            raise Undecided("memory ran out") from None
        finally:
            self.query.crew.dismiss()


@dataclass(eq=False)
class Decision(Job):
    regions: list[Region]
    wording: Wording

    def run(self) -> Result:
        if not self.regions:
            return self._result("unsat", "The property holds, but only because the region is empty: it has no input.")
        try:
            self.drive(self.search_of_all(self.regions, self.query))
        except Found as found:
            how = _REPLAYS[found.witness.replays] if self.network.replay else ", over the real numbers."
            return self._result("sat", self.wording.sat + how, found.witness)
        except OutOfTime:
            return self.stopped()
        except Undecided as doubt:
            return self._without_witness("unknown", f"{self.wording.unknown}: {doubt}.")
        return self._without_witness("unsat", f"{self.wording.unsat}, {semantics(self.network)}.{self.network.caveat}")

    def stopped(self) -> Result:
        return self._without_witness("timed-out", f"{self.wording.unknown}: time ran out.")

    def _without_witness(self, verdict: Verdict, reason: str) -> Result:
        if self.query.witness:
            how = (
                f" over the real numbers; no {self.network.element_type} input was found that shows it in onnxruntime."
            )
            how = _REPLAYS[self.query.witness.replays] if self.query.witness.replays else how
            return self._result("sat", self.wording.sat + how, self.query.witness)
        return self._result(verdict, reason)

    def _result(self, verdict: Verdict, reason: str, witness: Witness | None = None) -> Result:
        is_unchecked = verdict == "unsat" and self.query.rests_on_tolerances
        seconds, reason = (
            time.perf_counter() - self.started,
            self.network.labelled(reason) + ON_TOLERANCES * is_unchecked,
        )
        return Result(
            verdict, reason, seconds, witness, self.network.arithmetic, is_unchecked, dict(self.query.statistics)
        )
