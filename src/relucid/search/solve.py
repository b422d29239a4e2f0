"""From a network and the regions of a property to a verdict."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import closing

import numpy as np

from relucid.basics.errors import OutOfTime, Undecided
from relucid.basics.result import Progress, Result, Verdict, Witness
from relucid.model.network import Network
from relucid.model.problem import Problem
from relucid.model.regions import Region
from relucid.search.context import Context, Query, Search
from relucid.search.engines import Strategy
from relucid.search.schedule import each_of
from relucid.search.witness import Found, Judge

_VIOLATED = "The property is violated: this input has the unwanted behaviour"
_UNKNOWN = "It is not known whether the property holds"
ON_TOLERANCES = " This rests on HiGHS's floating-point tolerances, and was not checked."


def timed_out(seconds: float, arithmetic: str) -> Result:
    return Result("timed-out", f"{_UNKNOWN}: time ran out.", seconds, arithmetic=arithmetic)


def semantics(arithmetic: str) -> str:
    return "over the real numbers" + ("" if arithmetic == "real" else f" and in {arithmetic} with any order of summation")


def context_of(network: Network, region: Region, query: Query) -> Context:
    problem = Problem.of(network, region)
    return Context(problem, Judge(network, problem), query)


def run(search: Search, query: Query, on_progress: Callable[[Progress], None] | None) -> None:
    """Drive a search to its end, or to the end of the time."""
    try:
        with np.errstate(all="ignore"), closing(search):
            for progress in search:
                if on_progress and progress:
                    on_progress(progress)
                query.budget.check()
    except MemoryError:
        raise Undecided("memory ran out") from None


def solve(
    network: Network,
    regions: list[Region],
    query: Query,
    strategy: Strategy,
    on_progress: Callable[[Progress], None] | None,
) -> Result:
    started = time.perf_counter()

    def result(verdict: Verdict, reason: str, witness: Witness | None = None) -> Result:
        unchecked = verdict == "unsat" and query.rests_on_tolerances
        seconds, reason = time.perf_counter() - started, reason + ON_TOLERANCES * unchecked
        return Result(verdict, reason, seconds, witness, network.arithmetic, unchecked, dict(query.statistics))

    if not regions:
        return result("unsat", "The property holds, but only because the region is empty: no input meets its constraints.")
    searches = (strategy.search(context_of(network, region, query)) for region in regions)
    try:
        run(each_of(searches, len(regions)), query, on_progress)
        holds = f"The property holds: {semantics(network.arithmetic)}, no input in the region has the unwanted behaviour."
        outcome = result("unsat", holds)
    except Found as found:
        how = ", as replaying it in onnxruntime confirms." if network.replay else " over the real numbers."
        return result("sat", _VIOLATED + how, found.witness)
    except OutOfTime:
        outcome = result("timed-out", f"{_UNKNOWN}: time ran out.")
    except Undecided as doubt:
        outcome = result("unknown", f"{_UNKNOWN}: {doubt}.")
    if query.witness:
        how = f" over the real numbers; no {network.element_type} input was found that shows it in onnxruntime."
        return result("sat", _VIOLATED + how, query.witness)
    return outcome
