"""Which searches run on a region, and how they share the time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from relucid.core.errors import InputError, Undecided
from relucid.core.options import Engine
from relucid.core.result import Progress
from relucid.graph.loops import ForwardOrder
from relucid.graph.switches import Switch, switches_of
from relucid.search import heuristics, provers
from relucid.search.attack.rounds import attack
from relucid.search.context import Context, Search, unless_bounds_refute
from relucid.search.runtime_check import checked, hunt
from relucid.search.schedule import Runner, first_of, for_at_most
from relucid.spec.lattice import in_tighter_form, with_integers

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
    attack_delay: float = 0.0  # seconds, in a region that a batch has attacked already

    def search(self, context: Context, left_out: str | None = None) -> Search:
        """`left_out` is FUSED or AS_WRITTEN if another search answers for that execution of a quantized model."""
        search = checked(context, self._search(context), left_out)
        if not (cause := context.judge.network.uncovered):
            yield from search
            return
        yield from for_at_most(min(heuristics.SECONDS_ON_UNCOVERED_GRAPH, context.budget.remaining / 2), search)
        if self.attack and not self.domain:
            yield from hunt(context)
        raise Undecided(f"{cause}. {_WAY_OUT}")

    def _search(self, context: Context) -> Search:
        if (problem := with_integers(context.problem, context.query.is_minimising)) is not context.problem:
            context = replace(context, problem=problem)
        if self.domain:
            if cause := (yield from _why_no_proof(context)):
                raise Undecided(cause)
            yield from provers.by_domain(context, self.domain)
            return
        if self.engine not in ("auto", "bisect", "branch") and not context.problem.graph.is_piecewise_linear:
            raise InputError(
                f"the {self.engine} engine needs a piecewise-linear network, and this one has smooth activations"
                " or products"
            )
        if self._bounds_go_first(context):
            bounds = context.rough_bounds
            if context.refutes(bounds) and context.covers_execution(bounds):
                return
        context, runners = self._runners(context)
        if self.attack and self.engine == "milp":
            yield from itertools.islice(attack(context), heuristics.ATTACK_TURNS_BEFORE_MILP)
        elif self.attack:
            runners.insert(0, self._attacker(context))
        yield from first_of(runners)

    def _runners(self, context: Context) -> tuple[Context, list[Runner]]:
        """All the provers of a region, and the context that they search, whose graph may be restated for them."""
        problem, runners = context.problem, self._provers(context)
        if self.engine in ("auto", "bisect", "branch") and context.judge.network.is_quantized:
            context, runners = self._in_tighter_form(context, runners)
        if self.engine in ("auto", "planet") and (switches := _switches_worth_probing(context)):
            runners[0].search = unless_bounds_refute(context, provers.by_clauses(context, switches, runners[0].search))
        for runner in runners:
            runner.search = self._if_bounded(context, runner.search, is_first=runner is runners[0])
        if self.engine in ("auto", "bisect") and context.ladder.loop and not (problem.decoding or problem.ball):
            runners = _behind_the_loop_engine(context, context.ladder.loop, runners)
        elif self._suits_halving_in_batches(context):
            for runner in runners:
                runner.delay += heuristics.HEAD_START_OF_BATCHES
            runners.append(Runner(provers.in_batches(context), heuristics.BATCHES_WEIGHT))
        if self.engine == "auto":
            runners = self._with_transformer_search(context, runners)
        return context, runners

    def _with_transformer_search(self, context: Context, runners: list[Runner]) -> list[Runner]:
        if (search := provers.transformer_search(context)) is None:
            return runners
        steps = search.search() if search.goes_first else search.search_after_bounds()
        own = Runner(steps, delay=heuristics.PROVER_DELAY)
        if self._leads_with_bisect(context):
            own.weight = heuristics.TRANSFORMER_WEIGHT_BESIDE_BISECT
        elif search.goes_first:
            own.weight = heuristics.TRANSFORMER_WEIGHT
            for runner in runners:  # their first turn is longer than several passes
                runner.delay += search.seconds_per_pass
        return [*runners, own]

    def _bounds_go_first(self, context: Context) -> bool:
        """Whether the ladder's first rung takes far less time than the attack's head start."""
        is_small = len(context.problem.graph.nodes) <= heuristics.FEW_NODES
        is_quick = is_small and context.ladder.costs.column <= heuristics.QUICK_COLUMN and not context.ladder.is_large
        is_plain_decision = self.engine == "auto" and not context.query.is_minimising
        return is_quick and is_plain_decision and len(context.problem.free_inputs) > heuristics.SOME_INPUTS

    def _suits_halving_in_batches(self, context: Context) -> bool:
        """A few inputs, in front of curves or products that the bisection kernel takes slowly or not at all."""
        problem, graph = context.problem, context.problem.graph
        if self.engine not in ("auto", "bisect") or context.query.is_minimising or problem.ball:
            return False
        if graph.is_piecewise_linear or graph.has_steps or context.query.is_counted:
            return False
        has_few_inputs = 0 < len(problem.free_inputs) <= heuristics.MOST_INPUTS_TO_HALVE_IN_BATCHES
        is_wide = max(node.size for node in graph.nodes) >= heuristics.WIDE_NODE
        return has_few_inputs and is_wide and not context.ladder.is_large

    def _in_tighter_form(self, context: Context, runners: list[Runner]) -> tuple[Context, list[Runner]]:
        """A quantized problem with operators that only some engines take, and the provers to run in place of these."""
        problem, journal = context.problem, context.query.journal
        # A search on codes ends by running them, so a table's doubtful entries do it no harm.
        has_tables = journal.claim.has_tables if journal else problem.decoding is not None
        graph = in_tighter_form(problem.graph, has_tables)
        if graph is problem.graph:
            return context, runners
        tighter = replace(context, problem=replace(problem, graph=graph))
        if has_tables or problem.decoding or not self._leads_with_bisect(context):
            return tighter, self._provers(tighter)
        # The bisection kernel is far quicker, but it knows a dynamic quantizer only by its error.
        halving = Runner(provers.by_bisection(tighter), heuristics.SECOND_BISECT_WEIGHT, heuristics.SECOND_BISECT_DELAY)
        return tighter, [*runners, halving]

    def _if_bounded(self, context: Context, search: Search, is_first: bool) -> Search:
        """`search`, if a runtime's rounding has finite bounds in the region. If not, smaller boxes may have them."""
        with closing(search):
            if not (cause := (yield from _why_no_proof(context))):
                yield from search
                return
        context.offer(context.centre)
        runners = []
        if is_first and context.problem.decoding is None:
            if context.lacks_bounds and self.engine in ("auto", "branch"):
                from relucid.search.branch.engine import around_poles

                runners.append(Runner(around_poles(context)))
            if self._can_split_inputs(context):
                runners.append(Runner(self._in_smaller_boxes(context)))
        if not runners:
            raise Undecided(cause)
        yield from first_of(runners)

    def _in_smaller_boxes(self, context: Context) -> Search:
        from relucid.search.bisect.halving import Halving

        def once_bounded(part: Context) -> Search | None:
            is_bounded = part.covers_execution(part.rough_bounds) or part.covers_execution(part.bounds)
            return first_of(self._provers(part)) if is_bounded else None

        yield from Halving(context, None if context.ladder.is_large else once_bounded).search()

    def _can_split_inputs(self, context: Context) -> bool:
        has_some_inputs = len(context.problem.free_inputs) <= heuristics.SOME_INPUTS and not context.problem.ball
        return has_some_inputs and self.engine in ("auto", "bisect")

    def _leads_with_bisect(self, context: Context) -> bool:
        if context.problem.ball:
            return False
        if self.engine == "auto":
            most = heuristics.FEW_INPUTS_OF_LARGE_NETWORKS if context.ladder.is_large else heuristics.FEW_INPUTS
            return len(context.problem.free_inputs) <= most
        return self.engine == "bisect"

    def _attacker(self, context: Context) -> Runner:
        problem, query = context.problem, context.query
        weight, delay = heuristics.ATTACK_WEIGHT, 0.0
        half_life = max(heuristics.ATTACK_HALF_LIFE, heuristics.ATTACK_HALF_LIFE_PER_PRODUCT * problem.graph.products)
        if self._leads_with_bisect(context) and not context.ladder.is_large:
            weight, half_life = heuristics.ATTACK_WEIGHT_BESIDE_BISECT, math.inf
            if query.is_kernel_ready and sum(problem.graph.sizes.values()) <= heuristics.FEW_VALUES:
                delay = heuristics.ATTACK_DELAY_BESIDE_KERNEL
        if problem.decoding:
            weight *= heuristics.ATTACK_BOOST_ON_CODES
        if query.is_minimising or problem.decoding:  # a bracket gains from each better witness, and codes take luck
            half_life = math.inf
        if np.count_nonzero(~problem.on_inputs) > heuristics.MANY_CASES and not context.ladder.is_large:
            delay += heuristics.ATTACK_DELAY_ON_MANY_CASES
        return Runner(
            attack(context),
            weight,
            delay + self.attack_delay,
            can_prove=False,
            least_turns=heuristics.ATTACK_LEAST_TURNS,
            half_life=half_life,
        )

    def _provers(self, context: Context) -> list[Runner]:
        if self.engine == "planet":
            from relucid.search.planet import planet

            return [Runner(planet(context), delay=heuristics.PROVER_DELAY)]
        if self.engine == "star" and context.problem.decoding:  # each linear region is a single input's codes
            return [Runner(provers.by_steps(context))]
        if self.engine == "star":
            from relucid.search.star import star

            return [Runner(star(context), delay=heuristics.PROVER_DELAY)]
        if self.engine == "milp":
            from relucid.search.milp import milp

            return [Runner(milp(context))]
        return self._bisect_first(context) if self._leads_with_bisect(context) else self._branch_first(context)

    def _branch_first(self, context: Context) -> list[Runner]:
        runners = [Runner(provers.by_branching(context), delay=heuristics.PROVER_DELAY)]
        if self.engine == "auto" and self._can_split_inputs(context):
            runners.append(
                Runner(provers.by_bisection(context), heuristics.SECOND_BISECT_WEIGHT, heuristics.SECOND_BISECT_DELAY)
            )
        elif self.engine == "auto" and _has_a_few_wide_inputs(context):
            runners.append(Runner(provers.by_halving(context), heuristics.WIDE_INPUTS_WEIGHT))
        return runners

    def _bisect_first(self, context: Context) -> list[Runner]:
        search, is_kernel_ready = provers.by_bisection(context), context.query.is_kernel_ready
        if self.engine == "bisect" or not is_kernel_ready:  # plain bounds may save loading Numba
            search = unless_bounds_refute(context, search)
        runners = [Runner(search, delay=0.0 if is_kernel_ready else heuristics.COLD_KERNEL_DELAY)]
        if self.engine == "auto" and context.is_tiny and len(context.problem.free_inputs) > heuristics.VERY_FEW_INPUTS:
            runners.append(Runner(provers.by_branching(context), delay=heuristics.TINY_BRANCH_DELAY))
        elif self.engine == "auto" or context.ladder.is_large:  # halving alone cannot settle a margin of zero
            runners.append(
                Runner(provers.by_branching(context), heuristics.SECOND_BRANCH_WEIGHT, heuristics.SECOND_BRANCH_DELAY)
            )
        return runners


def _behind_the_loop_engine(context: Context, loop: ForwardOrder, others: list[Runner]) -> list[Runner]:
    from relucid.search.unrolled import through_loop

    for other in others:
        other.weight *= heuristics.WEIGHT_BESIDE_LOOP
        other.delay += heuristics.LOOP_HEAD_START * len(loop.graph.nodes)
    return [Runner(through_loop(context, loop)), *others]


def _switches_worth_probing(context: Context) -> list[Switch]:
    """None unless the network may encode Booleans."""
    problem = context.problem
    is_small = problem.graph.products <= heuristics.MOST_PRODUCTS_TO_PROBE
    if not (is_small and len(problem.goal.margins)) or context.query.is_minimising:
        return []
    switches = switches_of(problem.graph)
    return switches if len({each.input for each in switches}) > heuristics.FEW_SWITCHES else []


def _has_a_few_wide_inputs(context: Context) -> bool:
    """Such as a picture's brightness and contrast, beside the noise on its pixels. Halving those gains the most."""
    problem, few = context.problem, heuristics.MOST_INPUTS_TO_HALVE_IN_BATCHES
    if problem.ball or problem.graph.has_steps or len(problem.free_inputs) <= few:
        return False
    widths = np.sort(problem.box.outer[1] - problem.box.outer[0])
    return bool(widths[-1] > heuristics.WIDE_INPUT * widths[-1 - few])


def _why_no_proof(context: Context) -> Generator[Progress, None, str | None]:
    """Why no search can cover the runtime's rounding in all of this region at once, if the bounds show that."""
    if not context.needs_finite_noise:
        return None
    for rung in (context.until_rough_bounds, context.until_bounds):
        if context.covers_execution((yield from rung())):
            return None
    return context.why_unbounded(context.bounds)
