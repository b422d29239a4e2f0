"""From a network and a property to a verdict: the regions, the choice of engines, and the outcome."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from contextlib import closing
from typing import Literal, TypeAlias, get_args

import numpy as np

from relucid.basics.errors import OutOfTime, Undecided
from relucid.basics.result import Progress, Result, Verdict, Witness
from relucid.model.network import Network
from relucid.model.problem import Problem
from relucid.model.regions import Region
from relucid.search.attack import attack
from relucid.search.branch import branch
from relucid.search.context import Context, Query, Search
from relucid.search.schedule import Runner, each_of, first_of
from relucid.search.witness import Found, Judge

Engine: TypeAlias = Literal["auto", "bisect", "branch"]
ENGINES: tuple[Engine, ...] = get_args(Engine)

_FEW_INPUTS = 10  # up to here, splitting inputs beats splitting phases
_SOME_INPUTS = 64  # and up to here it sometimes does

_REASONS = {
    "sat": "The property is violated: this input has the unwanted behaviour, as replaying it in onnxruntime confirms.",
    "sat over the reals": "The property is violated: this input has the unwanted behaviour over the real numbers.",
    "sat only over the reals": (
        "The property is violated over the real numbers, as exact arithmetic confirms; "
        "no {element_type} input was found that shows it in onnxruntime."
    ),
    "unsat": "The property holds: over the real numbers, no input in the region has the unwanted behaviour.",
    "empty": "The property holds, but only because the region is empty: no input meets its constraints.",
    "timed-out": "Time ran out, so it is not known whether the property holds.",
}


def timed_out(seconds: float) -> Result:
    return Result("timed-out", _REASONS["timed-out"], seconds)


def _bisect(context: Context, bound_first: bool) -> Search:
    if bound_first and context.refutes(context.bounds):
        return
    yield None
    from relucid.search.bisect import bisect

    yield from bisect(context)


def _search(context: Context, engine: Engine, use_attack: bool) -> Search:
    inputs = len(context.problem.free_inputs)
    # Loading Numba takes longer than an easy query does, so until it is loaded the cheap methods go first.
    is_cold = "relucid.kernels.explorer" not in sys.modules
    if engine == "bisect" or (engine == "auto" and inputs <= _FEW_INPUTS):
        runners = [Runner(_bisect(context, is_cold or engine == "bisect"), delay=0.04 * is_cold)]
        if engine == "auto":
            runners.append(Runner(branch(context), weight=0.05, delay=2.0))
        attacker = Runner(attack(context), weight=0.1, delay=0.02 * (not is_cold), can_prove=False)
    else:
        runners = [Runner(branch(context), delay=0.01)]
        if engine == "auto" and inputs <= _SOME_INPUTS:
            runners.append(Runner(_bisect(context, False), weight=0.5, delay=0.5))
        attacker = Runner(attack(context), weight=0.4, can_prove=False)
    yield from first_of([attacker, *runners] if use_attack else runners)


def solve(
    network: Network,
    regions: list[Region],
    query: Query,
    engine: Engine,
    use_attack: bool,
    on_progress: Callable[[Progress], None] | None,
) -> Result:
    started = time.perf_counter()

    def result(verdict: Verdict, reason: str, witness: Witness | None = None) -> Result:
        return Result(verdict, reason, time.perf_counter() - started, witness, statistics=dict(query.statistics))

    problems = (Problem.of(network, region) for region in regions)
    searches = (_search(Context(problem, Judge(network, problem), query), engine, use_attack) for problem in problems)
    outcome: tuple[Verdict, str] = "unsat", _REASONS["unsat" if regions else "empty"]
    try:
        with np.errstate(all="ignore"), closing(each_of(searches, len(regions))) as search:
            for progress in search:
                query.budget.check()
                if on_progress and progress:
                    on_progress(progress)
    except Found as found:
        return result("sat", _REASONS["sat" if network.replay else "sat over the reals"], found.witness)
    except OutOfTime:
        outcome = "timed-out", _REASONS["timed-out"]
    except Undecided as doubt:
        outcome = "unknown", f"It is not known whether the property holds: {doubt}."
    except MemoryError:
        outcome = "unknown", "It is not known whether the property holds: memory ran out."
    if query.real_witness:
        return result(
            "sat", _REASONS["sat only over the reals"].format(element_type=network.element_type), query.real_witness
        )
    return result(*outcome)
