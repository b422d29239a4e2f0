"""Bounds on every node of a graph that ends in margins, by ever costlier rungs. All are sound; none is complete.

1. Intervals on the inner nodes, and back-substitution for the margins alone.
2. On a large graph, parallel planes (a zonotope's bounds) for the units that matter to the margins. They are carried
   forwards while that is cheaper, and else backwards.
3. Back-substitution (CROWN) for every unit that is still open. In an unrolled loop, zonotopes that are carried
   forwards take its place.

Tuned slopes and branching are the engines' own rungs.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np

from relucid.bounding.backsub import Bounds
from relucid.bounding.costs import Costs
from relucid.bounding.means import Means
from relucid.core.arrays import Indices
from relucid.core.budget import Budget
from relucid.graph.graph import INPUT, Graph
from relucid.graph.intervals import Intervals
from relucid.graph.loops import LEAST_STEPS, ForwardOrder, as_loop
from relucid.ops.operator import Interval
from relucid.spec.ball import Ball

if TYPE_CHECKING:  # a small graph needs none of it
    from relucid.bounding.passes import Equipment, Goal

T = TypeVar("T")
Climb: TypeAlias = Generator[str, None, Bounds]  # on a large graph, it says every moment what it is doing

_LARGE_FROM = 4 * 10**9  # multiplications for all units; with fewer, loading Numba takes longer than it saves
_QUICK_MARGINS = 2 * 10**9  # multiplications, which take a moment in NumPy
# A loop is bounded by zonotopes if halving its few inputs makes up for their slack, or if CROWN would take too long.
_INPUTS_TO_HALVE, _STEPS_BEYOND_CROWN = 12, 100
_FEW_MARGINS = 32  # so many are all tightened, even those that intervals settle
_BYTES_PER_ELEMENT = 200  # of all nodes, for the bounds of two rungs and their planes


class Ladder:
    """The rungs for one graph, on any number of regions."""

    def __init__(self, graph: Graph, means: Means, outputs: Indices | None = None) -> None:
        """
        Args:
            outputs: The elements of the last node to tighten, if they are no margins, whose sign is all that counts.
        """
        self.graph, self._means, self._outputs, self.costs = graph, means, outputs, Costs(graph)
        cost = self.costs.backwards() + (0 if outputs is None else len(outputs) * self.costs.column)
        least_steps = LEAST_STEPS if graph.input_size <= _INPUTS_TO_HALVE else _STEPS_BEYOND_CROWN
        self.loop = as_loop(graph, least_steps)
        self.is_large = cost >= _LARGE_FROM and not self.loop
        self.last_node: Interval | None = None  # of the latest rung to reach it; these arrays narrow as it goes on

    @cached_property
    def _equipment(self) -> Equipment:
        from relucid.bounding.passes import Equipment

        return Equipment(self.graph, self.costs, self._means)

    def _start(self, box: Interval, ball: Ball | None) -> Bounds:
        if self.is_large:
            self._means.budget.require(_BYTES_PER_ELEMENT * sum(self.graph.sizes.values()))
        return Bounds.of_inputs(self.graph, box, ball)

    def intervals(self, box: Interval, ball: Ball | None, known: Intervals | None = None) -> Climb:
        bounds = self._start(box, ball)
        for node in self.graph.nodes:
            bounds.advance(node, self._means.budget, inner=False, known=known)
            if self.is_large:
                yield "intervals"
        if not self.is_large or self._is_quick(self._margins(bounds)):
            bounds.tighten(self.graph.last, self._margins(bounds), self._means.budget)
        return bounds

    def parallel_planes(self, rough: Bounds, goal: Goal | None) -> Climb:
        """Only for a large graph. With a `goal`, which maps margins to its value, what matters little is left out."""
        from relucid.bounding.passes import ParallelPass

        bounds = self._start(rough.of(INPUT), rough.ball)
        yield from ParallelPass(self._equipment, bounds, rough, goal).run(self._margins)
        return self._with_quick_margins(bounds)

    def crown(self, box: Interval, ball: Ball | None, known: Intervals | None = None) -> Climb:
        if self.loop and not ball:
            return (yield from self.intervals(box, ball, (yield from self._by_zonotopes(self.loop, box, known))))
        bounds = self._start(box, ball)
        if self.is_large:
            from relucid.bounding.passes import CrownPass

            yield from CrownPass(self._equipment, bounds, known).run(self._margins)
            return self._with_quick_margins(bounds) if ball else bounds  # it uses a ball and its box together
        return self._crown_at_once(bounds, known)

    def _by_zonotopes(
        self, loop: ForwardOrder, box: Interval, known: Intervals | None
    ) -> Generator[str, None, Intervals]:
        """Bounds on the inner nodes of an unrolled loop, within those that are `known`."""
        from relucid.bounding.carried_zonotopes import CarriedZonotopes

        forms, found = CarriedZonotopes(loop, box[0][:, None], box[1][:, None]), Intervals(self.graph, {}, {})
        for node in forms.nodes():
            low, high = (end[:, 0] for end in forms.ends_of(node.id))
            if known and node.id in known.low:
                low, high = np.maximum(low, known.low[node.id]), np.minimum(high, known.high[node.id])
            found.low[node.id], found.high[node.id] = low, high
            if node.id in loop.waists:
                self._means.budget.check()
                yield "zonotopes"
        return found

    def _crown_at_once(self, bounds: Bounds, known: Intervals | None) -> Bounds:
        """For a small graph. Matrix products and balls get planes of their own, whose modules are imported late."""
        budget, ellipsoids, in_ball = self._means.budget, None, None
        if bounds.ball:
            from relucid.bounding.ball_planes import BallPlanes

            in_ball = BallPlanes(bounds, bounds.ball, budget)
        for node in self.graph.nodes:
            if product := bounds.product_worth_ellipsoids(node):
                from relucid.bounding.ellipsoids import Ellipsoids

                ellipsoids = ellipsoids or Ellipsoids(bounds, self._means)
                deque(ellipsoids.offer_planes(node, product), maxlen=0)
            if in_ball:
                for source, elements in bounds.worth_tightening(node):
                    in_ball.tighten(source, elements)
            bounds.advance(node, budget, known=known)
            if in_ball:
                in_ball.add(node)
        bounds.tighten(self.graph.last, self._margins(bounds), budget)
        if in_ball:
            in_ball.tighten(self.graph.last, self._margins(bounds))
        return bounds

    def whole(self, box: Interval, ball: Ball | None) -> Climb:
        """The top rung, by way of those that make it cheaper."""
        known = None
        if self.is_large:
            known = yield from self.parallel_planes((yield from self.intervals(box, ball)), None)
        return (yield from self.crown(box, ball, known))

    def _margins(self, bounds: Bounds) -> Indices:
        """Those to tighten. One whose sign is settled needs no more, and there may be thousands."""
        self.last_node = low, high = bounds.of(self.graph.last)
        if self._outputs is not None:
            return self._outputs
        return np.arange(len(low)) if len(low) <= _FEW_MARGINS else np.flatnonzero((low <= 0) & (high >= 0))

    def _is_quick(self, margins: Indices) -> bool:
        return 2 * len(margins) * self.costs.column <= _QUICK_MARGINS

    def _with_quick_margins(self, bounds: Bounds) -> Bounds:
        if self._is_quick(margins := self._margins(bounds)):
            bounds.tighten(self.graph.last, margins, self._means.budget)
        return bounds


def finished(climb: Generator[T, None, Bounds], on_stage: Callable[[T], None] = lambda stage: None) -> Bounds:
    while True:
        try:
            on_stage(next(climb))
        except StopIteration as end:
            bounds: Bounds = end.value
            return bounds


def back_substitute(
    graph: Graph,
    box: Interval,
    ball: Ball | None,
    budget: Budget,
    *,
    inner: bool = True,
    known: Intervals | None = None,
) -> Bounds:
    """The top rung's bounds, within those that are `known` already. Without `inner`, those of the first rung."""
    ladder = Ladder(graph, Means.on_the_cpu(budget))
    if not inner:
        return finished(ladder.intervals(box, ball, known))
    return finished(ladder.crown(box, ball, known) if known else ladder.whole(box, ball), budget.on_stage)
