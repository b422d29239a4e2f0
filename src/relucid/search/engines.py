"""Which searches run on a region, and how they share the time."""

from __future__ import annotations

import itertools
import math
import time
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.core.errors import InputError, Undecided
from relucid.core.options import Engine
from relucid.graph.intervals import why_unbounded
from relucid.search import heuristics
from relucid.search.attack.rounds import attack
from relucid.search.context import Context, Search, unless_bounds_refute
from relucid.search.runtime_check import checked, hunt
from relucid.search.schedule import Runner, first_of
from relucid.spec.formula import all_of
from relucid.spec.lattice import with_integers
from relucid.spec.regions import Region

if TYPE_CHECKING:
    from relucid.domains.choice import DomainChoice

_WAY_OUT = (
    "To prove it of the graph alone, use --arithmetic as-written; to prove it of onnxruntime, quantize the model again,"
    " with unsigned weights and with that part left in float"
)


@dataclass(frozen=True)
class Strategy:
    engine: Engine = "auto"
    attack: bool = True
    domain: DomainChoice | None = None  # answers alone, in place of the engine and the attack

    def search(self, context: Context, left_out: str | None = None) -> Search:
        """`left_out` is FUSED or AS_WRITTEN if another search answers for that execution of a quantized model."""
        search = checked(context, self._search(context), left_out)
        if not (cause := context.judge.network.uncovered):
            yield from search
            return
        yield from _for_at_most(min(heuristics.SECONDS_ON_UNCOVERED_GRAPH, context.budget.remaining / 2), search)
        if self.attack and not self.domain:
            yield from hunt(context)
        raise Undecided(f"{cause}. {_WAY_OUT}")

    def _search(self, context: Context) -> Search:
        if (problem := with_integers(context.problem, context.query.is_minimising)) is not context.problem:
            context = replace(context, problem=problem)
        if context.judge.network.arithmetic != "real" and (cause := _why_no_proof(context)):
            if not self.domain:
                context.offer(context.centre)
                if self.attack:
                    yield from _for_at_most(heuristics.ATTACK_SECONDS_WITHOUT_PROOF, attack(context))
            raise Undecided(cause)
        if self.domain:
            yield from _by_domain(context, self.domain)
            return
        if self.engine not in ("auto", "bisect", "branch") and not context.problem.graph.is_piecewise_linear:
            raise InputError(
                f"the {self.engine} engine needs a piecewise-linear network, and this one has smooth activations"
                " or products"
            )
        runners = self._provers(context)
        if self.attack and self.engine == "milp":
            yield from itertools.islice(attack(context), heuristics.ATTACK_TURNS_BEFORE_MILP)
        elif self.attack:
            runners.insert(0, self._attacker(context))
        yield from first_of(runners)

    def _leads_with_bisect(self, context: Context) -> bool:
        if context.problem.ball:
            return False
        if self.engine == "auto":
            return len(context.problem.free_inputs) <= heuristics.FEW_INPUTS
        return self.engine == "bisect"

    def _attacker(self, context: Context) -> Runner:
        problem, query = context.problem, context.query
        weight, delay, half_life = heuristics.ATTACK_WEIGHT, 0.0, heuristics.ATTACK_HALF_LIFE
        if self._leads_with_bisect(context):
            weight, half_life = heuristics.ATTACK_WEIGHT_BESIDE_BISECT, math.inf
            if query.is_kernel_ready and sum(problem.graph.sizes.values()) <= heuristics.FEW_VALUES:
                delay = heuristics.ATTACK_DELAY_BESIDE_KERNEL
        if problem.decoding:
            weight *= heuristics.ATTACK_BOOST_ON_CODES
        if query.is_minimising or problem.decoding:  # a bracket gains from each better witness, and codes take luck
            half_life = math.inf
        if np.count_nonzero(~problem.on_inputs) > heuristics.MANY_CASES:
            delay += heuristics.ATTACK_DELAY_ON_MANY_CASES
        return Runner(attack(context), weight, delay, can_prove=False, half_life=half_life)

    def _provers(self, context: Context) -> list[Runner]:
        """The engines are imported late, so that a query pays only for those that it runs."""
        if self.engine == "planet":
            from relucid.search.planet import planet

            return [Runner(planet(context), delay=heuristics.PROVER_DELAY)]
        if self.engine == "star" and context.problem.decoding:  # each linear region is a single input's codes
            return [Runner(_bisect_steps(context))]
        if self.engine == "star":
            from relucid.search.star import star

            return [Runner(star(context), delay=heuristics.PROVER_DELAY)]
        if self.engine == "milp":
            from relucid.search.milp import milp

            return [Runner(milp(context))]
        return self._bisect_first(context) if self._leads_with_bisect(context) else self._branch_first(context)

    def _branch_first(self, context: Context) -> list[Runner]:
        runners = [Runner(_branch(context), delay=heuristics.PROVER_DELAY)]
        has_some_inputs = len(context.problem.free_inputs) <= heuristics.SOME_INPUTS and not context.problem.ball
        if self.engine == "auto" and has_some_inputs:
            runners.append(Runner(_bisect(context), heuristics.SECOND_BISECT_WEIGHT, heuristics.SECOND_BISECT_DELAY))
        return runners

    def _bisect_first(self, context: Context) -> list[Runner]:
        search, is_kernel_ready = _bisect(context), context.query.is_kernel_ready
        if self.engine == "bisect" or not is_kernel_ready:  # plain bounds may save loading Numba
            search = unless_bounds_refute(context, search)
        runners = [Runner(search, delay=0.0 if is_kernel_ready else heuristics.COLD_KERNEL_DELAY)]
        if self.engine == "auto":
            runners.append(Runner(_branch(context), heuristics.SECOND_BRANCH_WEIGHT, heuristics.SECOND_BRANCH_DELAY))
        return runners


def _by_domain(context: Context, choice: DomainChoice) -> Search:
    from relucid.domains.inputs import InputSet
    from relucid.search.ranges import Bisector

    problem = context.problem
    linear = [problem.comparisons[margin] for margin in problem.goal.margins]
    inputs = InputSet.of_region(Region(problem.box, all_of(linear), None))
    return Bisector(inputs.feeding(problem.graph), choice, context.budget, problem.goal).refuting(inputs.predicate, [])


def _branch(context: Context) -> Search:
    """The `branch` engine, whose modules are imported only for a query that bounds alone do not settle."""

    def search() -> Search:
        from relucid.search.branch.engine import in_rounds

        yield from in_rounds(context)

    return unless_bounds_refute(context, search())


def _bisect_steps(context: Context) -> Search:
    from relucid.search.quantized.cells import cell_search
    from relucid.search.quantized.codes import grid_search

    return grid_search(context) if context.problem.decoding else cell_search(context)


def _bisect(context: Context) -> Search:
    if context.has_coupled and not context.problem.decoding:  # the kernel cannot take the graph
        from relucid.search.bisect.halving import Halving

        yield from Halving(context).search()
    elif context.problem.graph.has_steps:
        yield from _bisect_steps(context)
    else:
        from relucid.search.bisect.engine import bisect

        yield from bisect(context)


def _why_no_proof(context: Context) -> str | None:
    """Why no search can cover the runtime's rounding in this region, if that is plain from the start."""
    precision = context.judge.network.precision

    def is_finite(bounds: Bounds) -> bool:
        return all(np.isfinite(noise).all() for noise in bounds.noise.values())

    # The error terms hold only while the runtime's sums stay finite.
    if not (is_finite(context.rough_bounds) or is_finite(context.bounds)):
        return why_unbounded(context.bounds, precision) or f"{precision} may overflow in this region"
    return None


def _for_at_most(seconds: float, search: Search) -> Search:
    until = time.monotonic() + seconds
    with closing(search):
        for step in search:
            if time.monotonic() > until:
                return
            yield step
