"""The attack on a property: rounds of gradient descent on the goal's value. It finds witnesses, and proves nothing."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.errors import Undecided
from relucid.core.tensors import is_out_of_memory, namespace
from relucid.search import heuristics
from relucid.search.attack.descent import ProjectedSteps, descend
from relucid.search.attack.gradients import FLOOR, roundings, values_in_turns
from relucid.search.attack.objective import Objective
from relucid.search.attack.region import AttackRegion
from relucid.search.attack.speed import BatchSizes, is_slow_to_run, with_runtime_convolutions, without_copies
from relucid.search.context import Context, Search
from relucid.spec.problem import Gate

if TYPE_CHECKING:
    from relucid.search.attack.annealing import Annealer
    from relucid.search.attack.polish import Polisher


class _Attack:
    """Points are [input, start] and margins [margin, start], on the query's device and in the type of the inputs."""

    def __init__(self, context: Context) -> None:
        self.context, problem, self.device = context, context.problem, context.query.device
        self.dtype = "float32" if context.judge.network.element_type == "float32" else "float64"
        self.graph = without_copies(problem.graph) if is_slow_to_run(problem.graph) else problem.graph
        self.random = np.random.default_rng(0)
        has_few_inputs = len(problem.free_inputs) < heuristics.SAMPLING_INPUTS
        self.sizes = BatchSizes(self.graph, context.query, self.dtype, has_few_inputs)
        # Steps are projected onto the comparisons among inputs, and descend on the rest of the goal.
        goal = problem.goal
        on_inputs = goal.margins[[bool(problem.comparisons[m].terms) and problem.on_inputs[m] for m in goal.margins]]
        self.region = AttackRegion(problem, context.centre, on_inputs, self.device, self.dtype)
        self.goal = self.objective = Objective(goal, len(problem.comparisons))
        others = goal.margins[~np.isin(goal.margins, on_inputs)]
        if len(on_inputs) and (len(others) or goal.gates):
            self.objective = Objective(Gate(True, others, goal.gates), len(problem.comparisons))
        is_plain_box = not (problem.ball or len(on_inputs))
        self.suits_annealing = is_plain_box and not has_few_inputs and bool(roundings(problem.graph))
        self.shortfall = 0.0  # a point that beat the aim by this much did not replay
        self.has_stepped = False
        self.best: Floats = context.centre  # of the last descent

    def use_runtime_convolutions(self) -> None:
        if self.dtype == "float32" and self.device.is_host:
            self.graph = with_runtime_convolutions(self.graph, self.context.query)

    def on_host(self, point: Array) -> Floats:
        return self.device.get(point).astype(np.float64)

    def offer_best(self, points: Array, scores: Array) -> None:
        """`scores` has the goal's value at each point."""
        scores = namespace(scores).where(scores == scores, scores, math.inf)  # NaN is never the best
        if (least := float(scores.min())) <= (aim := self.context.query.aim) - self.shortfall:
            self.context.offer(self.on_host(points[:, int(scores.argmin())]))
            if self.context.query.aim == aim:
                self.shortfall = heuristics.SHORTFALL_GROWTH * (aim - least) + FLOOR

    def opening(self) -> Search:
        """A single start from the centre, whose first step is as long as the region allows."""
        stride = heuristics.OPENING_STRIDE
        yield from self.descend_from(self.region.project(self.region.centre), heuristics.OPENING_STEPS, stride, 0.0, {})

    def round(self, steps: int) -> Search:
        """Sample, and descend from the best samples, from random ones and from where the proofs are failing."""
        count, seeds, put = self.sizes.starts, self.context.seeds, self.region.put
        samples = self.region.samples(self.sizes.samples, self.random)
        margins = (yield from values_in_turns(self.graph, samples))[self.graph.last]
        self.offer_best(samples, self.goal.value(margins))
        ranked = np.argsort(self.device.get(self.objective.value(margins)))
        best, others = np.split(ranked, [int(count * heuristics.BEST_STARTS_SHARE)])
        chosen = self.device.put(np.append(best, self.random.choice(others, count - len(best), replace=False)), "int64")
        starts = samples[:, chosen]
        if taken := [seeds.pop() for _ in range(min(len(seeds), int(count * heuristics.SEEDED_STARTS_SHARE)))]:
            starts[:, -len(taken) :] = self.region.project(put(np.column_stack(taken)))
        handicaps = put(self.handicaps(self.device.get(margins[:, chosen])))
        shortest, longest = heuristics.STRIDE_RANGE
        strides = put(shortest + (longest - shortest) * self.random.random(count, np.float32))
        emphasis = {
            node.id: put(self.random.lognormal(0, heuristics.EMPHASIS_SPREAD, (node.size, count)))
            for node in roundings(self.graph)[1:-1]
        }
        yield from self.descend_from(starts, steps, strides, handicaps, emphasis)

    def descend_from(
        self, starts: Array, steps: int, strides: Array | float, handicaps: Array | float, emphasis: Mapping[int, Array]
    ) -> Search:
        def weigh(margins: Array, remaining: float) -> Array:
            return self.objective.weights(margins + handicaps, heuristics.GOAL_WARMTH * remaining)

        step, least, best = 0, math.inf, starts[:, 0]
        for reached in descend(self.graph, starts, steps, weigh, ProjectedSteps(self.region, strides), emphasis):
            if reached is None:
                yield None
                continue
            points, margins = reached
            scores = self.objective.value(margins)
            self.offer_best(points, scores if self.goal is self.objective else self.goal.value(margins))
            if (score := float(scores.min())) < least or step == steps // 2:  # early points may break the constraints
                least, best = score, points[:, int(scores.argmin())]
            if step:
                self.has_stepped = True
                yield None
            step += 1
        self.best = self.on_host(best)
        self.context.best_points.append(self.context.as_input(self.best))

    def handicaps(self, margins: Array) -> Array:
        """Offsets that send most starts after one alternative each, rather than all after the nearest."""
        offsets, count = np.zeros_like(margins), margins.shape[1]
        for gate in self.context.problem.goal.gates:
            choices = [choice for choice in gate.choices() if not self.context.has_refuted(choice)] or gate.choices()
            ranked = np.argsort([choice.value(margins).min() for choice in choices])
            chance = min(1, heuristics.ALTERNATIVE_FOCUS / len(choices))
            picks = ranked[self.random.geometric(chance, count) % len(choices) - 1]
            for column in range(count):
                if column % heuristics.NEAREST_ALTERNATIVE_EVERY:
                    for own in choices[picks[column]].post_order():
                        offsets[own.margins, column] = -heuristics.HANDICAP * np.ptp(margins[:, column])
        return offsets

    @cached_property
    def _polisher(self) -> Polisher:
        from relucid.search.attack.polish import Polisher

        return Polisher(self.context)

    def polish(self, _: float) -> Search:
        return self._polisher.improve(self.best)

    @cached_property
    def _annealer(self) -> Annealer:
        from relucid.search.attack.annealing import Annealer

        return Annealer(self.context, self.objective)

    def anneal(self, until: float) -> Search:
        while self._annealer.depths and time.perf_counter() < until:
            for point, margins in self._annealer.run(self.best):
                self.offer_best(point, self.goal.value(margins))
                yield None

    def within_memory(self, steps: int) -> Search:
        """A round, which begins again with a smaller batch whenever memory runs out."""
        while True:
            try:
                return (yield from self.round(steps))
            except Exception as error:
                if not is_out_of_memory(error) or self.sizes.samples == 1:
                    raise
            self.sizes.halve()
            self.context.count("smaller batches")


@dataclass(eq=False)
class _Refinement:
    """Work on a descent's best point. Each descent earns it a `share` of its own time, as `credit` in seconds."""

    search: Callable[[float], Search]  # given the moment at which its credit runs out
    share: float
    credit: float

    def after_descent_of(self, seconds: float) -> Search:
        self.credit += self.share * seconds
        if self.credit > 0:
            started = time.perf_counter()
            yield from self.search(started + self.credit)
            self.credit -= time.perf_counter() - started


def attack(context: Context) -> Search:
    """The attack on one region. It gives up only if memory cannot hold a single start."""
    try:
        state = _Attack(context)
        for _ in _rounds(state):
            if state.has_stepped:  # the first step finds most witnesses, so it waits for no other search
                yield None
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    raise Undecided("memory ran out")


def one_round(context: Context, steps: int) -> Search:
    """A single descent from a batch of starts. Only its pauses depend on the clock."""
    return _Attack(context).within_memory(steps)


def _rounds(state: _Attack) -> Search:
    """Ever longer descents from fresh starts. The best point of each is refined, as time allows."""
    context, graph = state.context, state.context.problem.graph
    polish_cost = heuristics.POLISH_START_SECONDS + heuristics.POLISH_SECONDS_PER_WEIGHT * graph.products
    refinements = [_Refinement(state.polish, heuristics.POLISH_TIME_SHARE, -polish_cost)]
    if state.suits_annealing:
        annealing = _Refinement(state.anneal, heuristics.ANNEALING_TIME_SHARE, -heuristics.ANNEALING_START_SECONDS)
        refinements.insert(0, annealing)
    most_steps = heuristics.MOST_STEPS_ON_CODES if context.problem.decoding else heuristics.MOST_STEPS
    steps = heuristics.FIRST_STEPS
    if is_slow_to_run(graph):
        yield from state.opening()
        state.use_runtime_convolutions()  # only now, since setting them up takes as long as several steps
    while True:
        started = time.perf_counter()
        yield from state.within_memory(steps)
        seconds = time.perf_counter() - started
        steps = min(2 * steps, most_steps)
        state.sizes.widen()
        context.count("attack rounds")
        for refinement in refinements:
            yield from refinement.after_descent_of(seconds)
