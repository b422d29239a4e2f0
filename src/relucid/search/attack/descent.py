"""Batched gradient descent through a graph: the one loop of every attack, and its two ways to take a step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Protocol

import numpy as np

from relucid.core.arrays import Array
from relucid.graph.graph import Graph
from relucid.search import heuristics
from relucid.search.attack.gradients import FLOOR, input_gradient
from relucid.spec.ball import Ball

if TYPE_CHECKING:
    from relucid.domains.predicate import Predicate


class Stepper(Protocol):
    def step(self, points: Array, gradient: Array, remaining: float) -> Array:
        """The next points, as [input, start]. `remaining` falls from 1 to 0 in the course of the descent."""


def descend(
    graph: Graph,
    points: Array,
    steps: int,
    weigh: Callable[[Array, float], Array],
    stepper: Stepper,
    emphasis: Mapping[int, Array] | None = None,
) -> Iterator[tuple[Array, Array]]:
    """The points, [input, start], and the last node's values, [element, start], at first and after each step.

    From those values and the share of the steps that remains, `weigh` gives the weights of the sum to be lowered.
    """
    for step in range(steps):
        remaining, values = 1 - step / steps, graph.evaluate(points)
        yield points, values[graph.last]
        weights, warmth = weigh(values[graph.last], remaining), heuristics.GRADIENT_WARMTH * remaining**2
        points = stepper.step(points, input_gradient(graph, values, weights, warmth, emphasis), remaining)
    yield points, graph.evaluate(points)[graph.last]


class ProjectedSteps:
    """Projected gradient descent (PGD) with momentum, in a box or in a ball within it."""

    def __init__(
        self,
        box: tuple[Array, Array],
        ball: Ball | None,
        project: Callable[[Array], Array],
        strides: Array | float,
        least_stride: Array | float,
    ) -> None:
        """The box's ends are [input, 1]. `strides` has each start's first step, as a share of the region's width."""
        (self._low, self._high), self._ball, self._project = box, ball, project
        self._strides, self._least_stride = strides, least_stride
        self._velocity = self._energy = np.zeros_like(self._low)  # running means of the gradient and of its size

    def step(self, points: Array, gradient: Array, remaining: float) -> Array:
        gradient = gradient.astype(points.dtype, copy=False)
        self._velocity = self._velocity + (1 - heuristics.MOMENTUM) * (gradient - self._velocity)
        self._energy = self._energy + (1 - heuristics.MOMENTUM) * (np.abs(gradient) - self._energy)
        return self._project(points - (remaining**2 + self._least_stride) * self._strides * self._direction(points))

    def _direction(self, points: Array) -> Array:
        """The steepest ascent that suits the region's shape, about as long as the region is wide."""
        if not self._ball:
            return (self._high - self._low) * self._velocity / (self._energy + FLOOR)
        can_move = np.where(self._velocity > 0, points > self._low, points < self._high)
        free = np.where(can_move, self._velocity, 0)
        return 4 * float(self._ball.radius) * free / (np.linalg.norm(free, axis=0) + FLOOR)


class FrankWolfeSteps:
    """Each step goes towards the point of a convex set that is best for the gradient, and so stays in the set."""

    def __init__(self, predicate: Predicate) -> None:
        self._predicate, self._numbers = predicate, itertools.count()

    def step(self, points: Array, gradient: Array, remaining: float) -> Array:
        corners = self._predicate.minimisers(gradient.T)
        if ball := self._predicate.ball:
            corners = ball.pulled_in(corners, "float64")
        corners = np.where(np.isfinite(corners), corners, points)
        return points + (corners - points) * 2 / (2 + next(self._numbers) ** 1.5)
