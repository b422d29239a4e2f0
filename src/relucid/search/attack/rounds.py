"""The attack on a property: rounds of gradient descent on the goal's value. It finds witnesses, and proves nothing."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.rounding import INPUT_CLEARANCE
from relucid.ops.maps import Sparse
from relucid.ops.maximum import soft_shares
from relucid.search import heuristics
from relucid.search.attack.descent import ProjectedSteps, descend
from relucid.search.attack.gradients import FLOOR, roundings
from relucid.search.context import Context, Search
from relucid.spec.problem import Gate
from relucid.spec.regions import as_safe_rows

if TYPE_CHECKING:
    from relucid.search.attack.polish import Polisher


def _distribute(gate: Gate, margins: Array, weight: Array, warmth: float, into: Array) -> None:
    """Share `weight` among a gate's margins: its worst parts if it needs all, its best if it needs any."""
    parts = np.concatenate([margins[gate.margins], *(child.value(margins)[None] for child in gate.gates)])
    if gate.needs_all:
        shares = soft_shares(parts, warmth * (0.1 * np.abs(parts.max(axis=0)) + 0.3 * parts.std(axis=0)), axis=0)
    else:
        shares = np.arange(len(parts))[:, None] == parts.argmin(axis=0)
    np.add.at(into, gate.margins, shares[: len(gate.margins)] * weight)
    for child, share in zip(gate.gates, shares[len(gate.margins) :], strict=True):
        _distribute(child, margins, share * weight, warmth, into)


class _InputConstraints:
    """The linear constraints among inputs that every witness meets."""

    def __init__(self, context: Context, margins: Array, dtype: np.dtype) -> None:
        problem, magnitudes = context.problem, np.abs(context.problem.box.outer).max(axis=0)
        rows, columns, weights, limits = as_safe_rows([problem.comparisons[m] for m in margins], magnitudes)
        self._map = Sparse(weights.astype(dtype), rows, columns, len(margins), problem.graph.input_size)
        absolute = self._map.with_weights(np.abs(self._map.weights))
        sizes = absolute.apply(magnitudes[:, None])
        self._limits = (limits[:, None] - INPUT_CLEARANCE * sizes).astype(dtype)
        self._norms = np.bincount(rows, weights**2)[:, None].astype(dtype) + FLOOR
        self._touches = self._map.with_weights(np.ones(len(rows), dtype))

    def project(self, points: Array) -> Array:
        """One step towards the polytope: each input moves by the mean of what its broken constraints ask."""
        excess = np.maximum(self._map.apply(points) - self._limits, 0)
        broken = self._touches.apply_transpose((excess > 0).astype(points.dtype))
        return points - 1.5 * self._map.apply_transpose(excess / self._norms) / np.maximum(broken, 1)


class _Attack:
    """Points are [input, start] and margins [margin, start], in the number type of the network's inputs."""

    def __init__(self, context: Context) -> None:
        self.context, problem = context, context.problem
        self.dtype = np.dtype(np.float32 if context.judge.network.element_type == "float32" else np.float64)
        self.low, self.high = (end[:, None].astype(self.dtype) for end in problem.box.outer)
        self.least_stride: Array | float = heuristics.LEAST_STRIDE
        if problem.decoding:  # every code gets a whole step to be in, and the last moves can still change one
            self.low, self.high = self.low - 0.45, self.high + 0.45
            self.least_stride = 0.3 / np.maximum(self.high - self.low, 1)
        self.random = np.random.default_rng(0)
        affordable = heuristics.ATTACK_BATCH_CELLS // problem.graph.column_cost
        self.batch = self.sample_count = int(np.clip(affordable, *heuristics.ATTACK_BATCH_RANGE))
        if len(problem.free_inputs) < heuristics.SAMPLING_INPUTS:
            self.sample_count = int(np.clip(affordable, self.batch, heuristics.MOST_SAMPLES))
        # Steps are projected onto the comparisons among inputs, and descend on the rest of the goal.
        goal = problem.goal
        on_inputs = goal.margins[[bool(problem.comparisons[m].terms) and problem.on_inputs[m] for m in goal.margins]]
        self.constraints = _InputConstraints(context, on_inputs, self.dtype) if len(on_inputs) else None
        others = goal.margins[~np.isin(goal.margins, on_inputs)]
        self.objective = Gate(True, others, goal.gates) if len(others) or goal.gates else goal
        self.shortfall = 0.0  # a point that beat the aim by this much did not replay
        self.best: Floats = context.centre  # of the last descent

    def samples(self, count: int) -> Array:
        """Random points, many of them on faces of the box, and its centre."""
        spread = 2 ** (np.arange(count, dtype=np.float32) % 4)
        places = np.clip((self.random.random((len(self.low), count), np.float32) - 0.5) * spread + 0.5, 0, 1)
        points = (self.low * (1 - places) + self.high * places).astype(self.dtype)
        points[:, 0] = self.context.centre
        return self.into_region(points)

    def into_region(self, points: Array) -> Array:
        points, ball = np.clip(points, self.low, self.high), self.context.problem.ball
        if self.constraints:
            for _ in range(heuristics.PROJECTIONS_PER_STEP):
                points = np.clip(self.constraints.project(points), self.low, self.high)
        return ball.pulled_in(points, self.dtype.name) if ball else points

    def offer_best(self, points: Array, margins: Array) -> None:
        scores = np.nan_to_num(self.context.problem.goal.value(margins), nan=np.inf)
        best = scores.argmin()
        if scores[best] <= (aim := self.context.query.aim) - self.shortfall:
            self.context.offer(points[:, best].astype(np.float64))
            if self.context.query.aim == aim:
                self.shortfall = 1.5 * (aim - float(scores[best])) + FLOOR

    def round(self, steps: int) -> Search:
        """Sample, and descend from the best samples, from random ones and from where the proofs are failing."""
        graph, seeds = self.context.problem.graph, self.context.seeds
        samples = self.samples(self.sample_count)
        margins = graph.evaluate(samples)[graph.last]
        self.offer_best(samples, margins)
        # The best samples crowd into one valley, so half of the starts are random.
        best, others = np.split(np.argsort(self.objective.value(margins)), [self.batch // 2])
        chosen = np.append(best, self.random.choice(others, self.batch - len(best), replace=False))
        starts = samples[:, chosen]
        if taken := [seeds.pop() for _ in range(min(len(seeds), self.batch // 3))]:
            starts[:, -len(taken) :] = self.into_region(np.column_stack(taken).astype(self.dtype))
        yield from self.descend_from(starts, steps, self.handicaps(margins[:, chosen]))

    def descend_from(self, starts: Array, steps: int, handicaps: Array) -> Search:
        problem, count, least = self.context.problem, len(starts.T), np.inf
        shortest, longest = heuristics.STRIDE_RANGE
        strides = shortest + (longest - shortest) * self.random.random(count, np.float32)
        stepper = ProjectedSteps((self.low, self.high), problem.ball, self.into_region, strides, self.least_stride)
        emphasis = {
            node.id: self.random.lognormal(0, heuristics.EMPHASIS_SPREAD, (node.size, count)).astype(self.dtype)
            for node in roundings(problem.graph)[1:-1]
        }

        def weigh(margins: Array, remaining: float) -> Array:
            weights, warmth = np.zeros_like(margins), heuristics.GOAL_WARMTH * remaining
            _distribute(self.objective, margins + handicaps, np.ones(1, self.dtype), warmth, weights)
            return weights

        for step, (points, margins) in enumerate(descend(problem.graph, starts, steps, weigh, stepper, emphasis)):
            self.offer_best(points, margins)
            scores = self.objective.value(margins)
            if scores.min() < least or step == steps // 2:  # early points may still break the input constraints
                least, self.best = scores.min(), points[:, scores.argmin()].astype(np.float64)
            if step:
                yield None

    def handicaps(self, margins: Array) -> Array:
        """Offsets that send most starts after one alternative each, rather than all after the nearest."""
        offsets = np.zeros_like(margins)
        for gate in self.objective.gates:
            choices = [choice for choice in gate.choices() if not self.context.has_refuted(choice)] or gate.choices()
            ranked = np.argsort([choice.value(margins).min() for choice in choices])
            picks = ranked[self.random.geometric(min(1, 2.5 / len(choices)), margins.shape[1]) % len(choices) - 1]
            for column in range(1, margins.shape[1]):
                if column % 4:
                    for own in choices[picks[column]].post_order():
                        offsets[own.margins, column] = -4 * np.ptp(margins[:, column])
        return offsets


def attack(context: Context) -> Search:
    """Ever longer descents from fresh starts. The best point of each is polished by LP, as time allows."""
    state = _Attack(context)
    polisher: Polisher | None = None
    weight_count = sum(node.size * op.fan_in for node, op in context.problem.graph.affine())
    # The seconds that polishing may take. Each descent earns half of its own time.
    credit = -heuristics.POLISH_START_SECONDS - heuristics.POLISH_SECONDS_PER_WEIGHT * weight_count
    most_steps = heuristics.MOST_STEPS_ON_CODES if context.problem.decoding else heuristics.MOST_STEPS
    steps = heuristics.FIRST_STEPS
    while True:
        started = time.perf_counter()
        yield from state.round(steps)
        steps = min(2 * steps, most_steps)
        context.count("attack rounds")
        context.best_points.append(context.as_input(state.best))
        credit += (time.perf_counter() - started) / 2
        if credit > 0:
            from relucid.search.attack.polish import Polisher

            started, polisher = time.perf_counter(), polisher or Polisher(context)
            yield from polisher.improve(state.best)
            credit -= time.perf_counter() - started
