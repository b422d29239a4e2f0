"""Batched gradient descent through a graph: the one loop of every attack, and its two ways to take a step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Protocol

import numpy as np

from relucid.core.arrays import Array
from relucid.core.tensors import namespace
from relucid.graph.graph import Graph
from relucid.search import heuristics
from relucid.search.attack.gradients import FLOOR, gradient_in_turns, values_in_turns
from relucid.search.attack.region import AttackRegion
from relucid.spec.projection import BallProjection

if TYPE_CHECKING:
    from relucid.domains.predicate import Predicate


class DescentSteps(Protocol):
    def step(self, points: Array, gradient: Array, remaining: float) -> Array:
        """The next points, as [input, start]. `remaining` falls from 1 to 0 in the course of the descent."""


def descend(
    graph: Graph,
    points: Array,
    steps: int,
    weigh: Callable[[Array, float], Array],
    stepper: DescentSteps,
    emphasis: Mapping[int, Array] | None = None,
) -> Iterator[tuple[Array, Array] | None]:
    """The points, [input, start], and the last node's values, [element, start], at first and after each step.

    From those values and the share of the steps that remains, `weigh` gives the weights of the sum to be lowered.
    None is a pause in a long step. The arrays are NumPy's or PyTorch's, as `points` is.
    """
    for step in range(steps + 1):
        values = yield from values_in_turns(graph, points)
        yield points, values[graph.last]
        if step < steps:
            remaining = 1 - step / steps
            weights, warmth = weigh(values[graph.last], remaining), heuristics.GRADIENT_WARMTH * remaining**2
            gradient = yield from gradient_in_turns(graph, values, weights, warmth, emphasis)
            del values  # or two batches of them would be held at once
            points = stepper.step(points, gradient, remaining)


class ProjectedSteps:
    """Projected gradient descent (PGD) with momentum, in a box or in a ball within it."""

    def __init__(self, region: AttackRegion, strides: Array | float) -> None:
        """`strides` has each start's first step, as a share of the region's width."""
        self._region, self._strides = region, strides
        # Running means of the gradient and of its size.
        self._velocity = self._energy = namespace(region.low).zeros_like(region.low)

    def step(self, points: Array, gradient: Array, remaining: float) -> Array:
        gradient = namespace(points).astype(gradient, points.dtype, copy=False)
        self._velocity = self._velocity + (1 - heuristics.MOMENTUM) * (gradient - self._velocity)
        self._energy = self._energy + (1 - heuristics.MOMENTUM) * (abs(gradient) - self._energy)
        strides = (remaining**2 + self._region.least_stride) * self._strides
        return self._region.project(points - strides * self._direction(points))

    def _direction(self, points: Array) -> Array:
        """The steepest ascent that suits the region's shape, about as long as the region is wide."""
        xp, low, high, ball = namespace(points), self._region.low, self._region.high, self._region.ball
        if not ball:
            return (high - low) * self._velocity / (self._energy + FLOOR)
        free = self._velocity * xp.where(self._velocity > 0, points > low, points < high)
        return heuristics.BALL_STRIDE * float(ball.radius) * free / (xp.linalg.vector_norm(free, axis=0) + FLOOR)


class FrankWolfeSteps:
    """Each step goes towards the point of a convex set that is best for the gradient, and so stays in the set."""

    def __init__(self, predicate: Predicate) -> None:
        self._predicate, self._numbers = predicate, itertools.count()

    def step(self, points: Array, gradient: Array, remaining: float) -> Array:
        corners = self._predicate.minimisers(gradient.T)
        if ball := self._predicate.ball:
            corners = BallProjection(ball, "float64")(corners)
        corners = np.where(np.isfinite(corners), corners, points)
        return points + (corners - points) * 2 / (2 + next(self._numbers) ** heuristics.FRANK_WOLFE_DECAY)
