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
from relucid.search.attack.descent import attack
from relucid.search.context import Context, Search, unless_bounds_refute
from relucid.search.runtime_check import checked, hunt
from relucid.search.schedule import Runner, first_of
from relucid.spec.formula import all_of
from relucid.spec.lattice import with_integers
from relucid.spec.regions import Region

if TYPE_CHECKING:
    from relucid.domains.choice import DomainChoice

_FEW_INPUTS = 10  # up to here, splitting inputs beats splitting phases
SOME_INPUTS = 64  # and up to here it sometimes does
_FEW_VALUES = 20_000  # in a graph; with more, one turn of bisection can take minutes
_MANY_CASES = 256  # the attack walks the property in Python, so with more than these the bounds go first
_ATTACK_TURNS_BEFORE_MILP = 300  # HiGHS runs on a thread of its own, and cannot share it
_SECONDS_WITHOUT_PROOF = 0.5  # for the attack, where nothing can be proved
_WAY_OUT = (
    "To prove it of the graph alone, use --arithmetic as-written; to prove it of onnxruntime, quantize the model again,"
    " with unsigned weights and with that part left in float"
)


@dataclass(frozen=True)
class Strategy:
    engine: Engine = "auto"
    attack: bool = True
    domain: DomainChoice | None = None  # answers alone, in place of the engine and the attack

    def search(self, context: Context, covers_fused: bool = True) -> Search:
        """Without `covers_fused`, another search answers for onnxruntime's optimised graph."""
        yield from checked(context, self._search(context), covers_fused)
        if cause := context.judge.network.uncovered:
            yield from hunt(context) if self.attack and not self.domain else ()
            raise Undecided(f"{cause}. {_WAY_OUT}")

    def _search(self, context: Context) -> Search:
        if (problem := with_integers(context.problem, context.query.is_minimising)) is not context.problem:
            context = replace(context, problem=problem)
        if context.judge.network.arithmetic != "real" and (cause := _why_no_proof(context)):
            if not self.domain:
                context.offer(context.centre)
                yield from _for_a_moment(attack(context)) if self.attack else ()
            raise Undecided(cause)
        if self.domain:
            yield from _by_domain(context, self.domain)
            return
        if self.engine not in ("auto", "bisect", "branch") and not context.problem.graph.is_piecewise_linear:
            raise InputError(
                f"the {self.engine} engine needs a piecewise-linear network, and this one has smooth activations"
            )
        provers = self._provers(context)
        if self.engine == "milp":
            yield from itertools.islice(attack(context), _ATTACK_TURNS_BEFORE_MILP if self.attack else 0)
        elif self.attack:
            # The attack goes first, unless the kernel is loaded and likely to be done before it has begun.
            is_quick = context.query.is_kernel_ready and sum(context.problem.graph.sizes.values()) <= _FEW_VALUES
            weight, delay = (0.1, 0.02 * is_quick) if self._leads_with_bisect(context) else (0.4, 0.0)
            weight *= 2 if context.problem.decoding else 1  # close calls there are found sooner than they are proved
            delay += 1.0 * (len(context.problem.comparisons) - context.problem.on_inputs.sum() > _MANY_CASES)
            # Most witnesses come early or not at all. But a bracket gains from each better one, and codes take luck.
            is_steady = context.query.is_minimising or context.problem.decoding or self._leads_with_bisect(context)
            half_life = math.inf if is_steady else 0.5
            provers.insert(0, Runner(attack(context), weight, delay, can_prove=False, half_life=half_life))
        yield from first_of(provers)

    def _leads_with_bisect(self, context: Context) -> bool:
        inputs = len(context.problem.free_inputs)
        return not context.problem.ball and (
            self.engine == "bisect" or (self.engine == "auto" and inputs <= _FEW_INPUTS)
        )

    def _provers(self, context: Context) -> list[Runner]:
        if self.engine == "planet":
            from relucid.search.planet import planet

            return [Runner(planet(context), delay=0.01)]
        if self.engine == "star" and context.problem.decoding:  # each linear region is a single input's codes
            return [Runner(_bisect_steps(context))]
        if self.engine == "star":
            from relucid.search.star import star

            return [Runner(star(context), delay=0.01)]
        if self.engine == "milp":
            from relucid.search.milp import milp

            return [Runner(milp(context))]
        if not self._leads_with_bisect(context):
            has_some_inputs = len(context.problem.free_inputs) <= SOME_INPUTS and not context.problem.ball
            extra = (
                [Runner(_bisect(context), weight=0.5, delay=0.5)] if self.engine == "auto" and has_some_inputs else []
            )
            return [Runner(_branch(context), delay=0.01), *extra]
        # Loading Numba takes longer than an easy query does, so until it is loaded the cheap methods go first.
        bounds_first = self.engine == "bisect" or not context.query.is_kernel_ready
        search = unless_bounds_refute(context, _bisect(context)) if bounds_first else _bisect(context)
        extra = [Runner(_branch(context), weight=0.05, delay=1.0)] if self.engine == "auto" else []
        return [Runner(search, delay=0.0 if context.query.is_kernel_ready else 0.04), *extra]


def _by_domain(context: Context, choice: DomainChoice) -> Search:
    from relucid.domains.inputs import InputSet
    from relucid.search.ranges import Bisector

    problem = context.problem
    linear = [problem.comparisons[margin] for margin in problem.goal.margins]
    inputs = InputSet.of_region(Region(problem.box, all_of(linear), None))
    return Bisector(inputs.feeding(problem.graph), choice, context.budget, problem.goal).refuting(inputs.predicate, [])


def _branch(context: Context) -> Search:
    """Its modules are imported only for a query that bounds alone do not settle."""

    def search() -> Search:
        from relucid.search.branch.engine import in_rounds

        yield from in_rounds(context)

    return unless_bounds_refute(context, search())


def _bisect_steps(context: Context) -> Search:
    from relucid.search.quantized.cells import cell_search
    from relucid.search.quantized.codes import grid_search

    return grid_search(context) if context.problem.decoding else cell_search(context)


def _bisect(context: Context) -> Search:
    if context.problem.graph.has_steps:
        yield from _bisect_steps(context)
        return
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


def _for_a_moment(search: Search) -> Search:
    until = time.monotonic() + _SECONDS_WITHOUT_PROOF
    with closing(search):
        for step in search:
            if time.monotonic() > until:
                return
            yield step
