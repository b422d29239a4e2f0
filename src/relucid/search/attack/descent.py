"""Look for a witness by batched gradient descent on the goal's margin. It never proves anything."""

from __future__ import annotations

import itertools
import time
from typing import TYPE_CHECKING

import numpy as np

from relucid.core.arrays import Array
from relucid.core.rounding import INPUT_CLEARANCE
from relucid.ops import Affine
from relucid.ops.maps import Sparse
from relucid.ops.maximum import soft_shares
from relucid.search import heuristics
from relucid.search.attack.gradients import FLOOR, input_gradient, roundings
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
    def __init__(self, context: Context) -> None:
        self.context, problem = context, context.problem
        self.dtype = np.dtype(np.float32 if context.judge.network.element_type == "float32" else np.float64)
        self.low, self.high = (end[:, None].astype(self.dtype) for end in problem.box.outer)
        self.least_stride: Array | float = 0.002
        if problem.decoding:  # every code gets a whole step to be in, and the last moves can still change one
            self.low, self.high = self.low - 0.45, self.high + 0.45
            self.least_stride = 0.3 / np.maximum(self.high - self.low, 1)
        self.random = np.random.default_rng(0)
        self.batch = int(np.clip(heuristics.ATTACK_BATCH_CELLS // problem.graph.column_cost, 12, 128))
        # With few inputs, plain sampling finds what gradients miss.
        affordable = (
            heuristics.ATTACK_BATCH_CELLS // problem.graph.column_cost
            if len(problem.free_inputs) < heuristics.SAMPLING_INPUTS
            else 0
        )
        self.sample_count = int(np.clip(affordable, self.batch, 4096))
        goal = problem.goal
        hard = goal.margins[[bool(problem.comparisons[m].terms) and problem.on_inputs[m] for m in goal.margins]]
        self.constraints = _InputConstraints(context, hard, self.dtype) if len(hard) else None
        is_empty = len(hard) == len(goal.margins) and not goal.gates
        self.objective = goal if is_empty else Gate(True, goal.margins[~np.isin(goal.margins, hard)], goal.gates)
        self.shortfall = 0.0  # a point that beat the aim by this much did not replay

    def starts(self, count: int) -> Array:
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

    def direction(self, points: Array, velocity: Array, energy: Array) -> Array:
        """The steepest step that suits the region's shape, about as long as the region is wide."""
        ball = self.context.problem.ball
        if not ball:
            return (self.high - self.low) * velocity / (energy + FLOOR)
        free = np.where(velocity > 0, points > self.low, points < self.high) * velocity
        return 4 * float(ball.radius) * free / (np.linalg.norm(free, axis=0) + FLOOR)

    def evaluate(self, points: Array) -> dict[int, Array]:
        problem = self.context.problem
        values = problem.graph.evaluate(points)
        scores = np.nan_to_num(problem.goal.value(values[problem.graph.last]), nan=np.inf)
        best = scores.argmin()
        if scores[best] <= (aim := self.context.query.aim) - self.shortfall:
            self.context.offer(points[:, best].astype(np.float64))
            if self.context.query.aim == aim:
                self.shortfall = 1.5 * (aim - float(scores[best])) + FLOOR
        return values

    def descend(self, points: Array, steps: int, handicaps: Array) -> Search:
        """Leaves the best point that it saw in `self.best`."""
        graph, least = self.context.problem.graph, np.inf
        velocity, energy = np.zeros((2, *points.shape), self.dtype)
        stride = 0.08 + 0.32 * self.random.random(len(points.T), np.float32)
        # Each start favours other hidden codes, or all would end in the same roundings.
        emphasis = {
            node.id: self.random.lognormal(0, heuristics.EMPHASIS_SPREAD, (node.size, len(points.T))).astype(self.dtype)
            for node in roundings(graph)[1:-1]
        }
        for step in range(steps):
            remaining = 1 - step / steps
            values = self.evaluate(points)
            scores = self.objective.value(values[graph.last])
            if scores.min() < least or step == steps // 2:
                least, self.best = scores.min(), points[:, scores.argmin()].astype(np.float64)
            weights = np.zeros_like(values[graph.last])
            _distribute(
                self.objective, values[graph.last] + handicaps, np.ones(1, self.dtype), 0.3 * remaining, weights
            )
            gradient = input_gradient(graph, values, weights, 0.4 * remaining**2, emphasis)
            velocity += (1 - heuristics.MOMENTUM) * (gradient - velocity)
            energy += (1 - heuristics.MOMENTUM) * (np.abs(gradient) - energy)
            move = (remaining**2 + self.least_stride) * stride * self.direction(points, velocity, energy)
            points = self.into_region(points - move)
            yield None
        self.evaluate(points)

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
    state, graph = _Attack(context), context.problem.graph
    polisher: Polisher | None = None
    # In seconds. Loading the LP solver, and a first LP, must be earned.
    credit = -0.1 - heuristics.POLISH_SECONDS_PER_WEIGHT * sum(
        node.size * node.op.fan_in for node in graph.nodes if isinstance(node.op, Affine)
    )
    most_steps = heuristics.MOST_STEPS_ON_CODES if context.problem.decoding else heuristics.MOST_STEPS
    for round_number in itertools.count():
        started = time.perf_counter()
        samples = state.starts(state.sample_count)
        margins = state.evaluate(samples)[graph.last]
        # The best samples crowd into one valley, so half of the starts are random.
        ranked = np.argsort(state.objective.value(margins))
        best, others = np.split(ranked, [state.batch // 2])
        chosen = np.append(best, state.random.choice(others, state.batch - len(best), replace=False))
        steps = min(heuristics.FIRST_STEPS << min(round_number, 8), most_steps)
        starts = samples[:, chosen]
        if seeds := [context.seeds.pop() for _ in range(min(len(context.seeds), state.batch // 3))]:
            starts[:, -len(seeds) :] = state.into_region(np.column_stack(seeds).astype(state.dtype))
        yield from state.descend(starts, steps, state.handicaps(margins[:, chosen]))
        context.count("attack rounds")
        context.best_points.append(context.as_input(state.best))
        credit += (time.perf_counter() - started) / 2
        if credit > 0:
            from relucid.search.attack.polish import Polisher

            started, polisher = time.perf_counter(), polisher or Polisher(context)
            yield from polisher.improve(state.best)
            credit -= time.perf_counter() - started
