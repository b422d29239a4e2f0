"""The inputs that a question about slopes ranges over, and pairs of them as witnesses."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import TYPE_CHECKING

import numpy as np

from relucid.core.arrays import Floats, Mask
from relucid.core.result import Witness
from relucid.graph.graph import Graph
from relucid.graph.intervals import propagate
from relucid.graph.network import Network
from relucid.ops.operator import Interval
from relucid.search import heuristics
from relucid.search.witness import Judge
from relucid.spec.ball import Ball
from relucid.spec.box import Box
from relucid.spec.ends import Ends
from relucid.spec.formula import Comparison
from relucid.spec.problem import Problem, with_margins
from relucid.spec.projection import BallProjection
from relucid.spec.regions import Region

if TYPE_CHECKING:
    from relucid.spec.features import Features


@dataclass(frozen=True, eq=False)
class InputSpace:
    """The union of some regions. Bounds cover a convex set around it, which holds the line between any two inputs."""

    network: Network
    regions: list[Region]
    features: Features | None = None

    @cached_property
    def box(self) -> Box:
        boxes = [region.box for region in self.regions]
        if len(boxes) == 1:
            return boxes[0]
        return Box(reduce(Ends.minimum, (box.low for box in boxes)), reduce(Ends.maximum, (box.high for box in boxes)))

    @property
    def ball(self) -> Ball | None:
        return self.regions[0].ball if len(self.regions) == 1 else None

    @cached_property
    def constraints(self) -> list[Comparison]:
        """The comparisons among inputs that every region has."""
        first, *others = (self._comparisons(region) for region in self.regions)
        return [each for each in first if all(each in other for other in others)]

    def _comparisons(self, region: Region) -> list[Comparison]:
        problem = Problem.of(self.network, region)
        return [problem.comparisons[row] for row in problem.goal.margins if problem.comparisons[row].terms]

    def meets_constraints(self, points: Floats) -> Mask:
        """For each of some points, [input, point]. It only guides a search."""
        if not self.constraints:
            return np.ones(points.shape[1], bool)
        return self._margins.evaluate(points)[self._margins.last].max(axis=0) <= 0

    @cached_property
    def _margins(self) -> Graph:
        return with_margins(self.network, self.constraints)

    @cached_property
    def is_whole(self) -> Mask:
        """For each input, whether it takes only whole values."""
        is_whole = np.zeros(self.network.graph.input_size, bool)
        is_whole[list(set.intersection(*(set(region.integers) for region in self.regions)))] = True
        if self.network.whole_inputs:
            is_whole[self.network.whole_inputs.positions] = True
        return is_whole

    @property
    def _dtype(self) -> str:
        return self.network.element_type if self.network.replay else "float64"

    @cached_property
    def _typed(self) -> Interval:
        low, high = self.box.in_type(self._dtype) or self.box.outer
        return low.astype(float), high.astype(float)

    @cached_property
    def outer(self) -> Interval:
        """A box that also holds the value at which a runtime is given a pinned input."""
        return np.minimum(self.box.outer[0], self._typed[0]), np.maximum(self.box.outer[1], self._typed[1])

    def taken(self, points: Floats) -> Floats:
        """Inputs near these points, [input, point], that the runtime takes and that have valid features."""
        points = np.where(self.is_whole[:, None], np.rint(points) + 0.0, points)
        for feature in self.features.members if self.features else ():
            if feature.categories:
                assert self.features
                rows, codes = self.features.positions(feature), np.array(list(feature.categories.values()), float)
                points[rows] = codes[((codes[:, :, None] - points[rows]) ** 2).sum(axis=1).argmin(axis=0)].T
        return np.clip(points.astype(self._dtype).T, *self._typed).T

    def inside(self, points: Floats) -> Floats:
        """`taken`, for points that may lie outside the ball."""
        return self.taken(BallProjection(self.ball, "float64")(points) if self.ball else points)

    def pairs_along(self, point: Floats, direction: Floats) -> tuple[Floats, Floats]:
        """Ever closer pairs of inputs around a point, each as [input, pair]. The second lies in `direction`."""
        (low, high), moves = (end[:, None] for end in self._typed), direction != 0
        if not moves.any():
            return low[:, :0], low[:, :0]
        longest = ((high - low)[moves, 0] / np.abs(direction[moves])).min()
        steps = direction[:, None] * longest * 0.5 ** np.arange(heuristics.PAIR_LENGTHS)
        steps = np.where(self.is_whole[:, None], np.sign(steps) * np.ceil(np.abs(steps)), steps)
        first = self.taken(np.clip(point[:, None] - steps / 2, low - np.minimum(steps, 0), high - np.maximum(steps, 0)))
        second = self.taken(first + steps)
        # In the L-infinity norm, a step that is rounded up in one input would count as longer in all.
        is_too_far = (np.abs(second - first) > np.abs(steps)) & ~self.is_whole[:, None]
        shorter = np.nextafter(second.astype(self._dtype), first.astype(self._dtype))
        second = self.taken(np.where(is_too_far, shorter, second))
        is_inside = self.meets_constraints(first) & self.meets_constraints(second)
        return first[:, is_inside], second[:, is_inside]

    @cached_property
    def _judges(self) -> list[Judge]:
        return [Judge(self.network, Problem.of(self.network, region)) for region in self.regions]

    def _replayed(self, point: Floats) -> Witness | None:
        """An input of the nearest region that has one at or next to this point, with its outputs."""

        def distance(judge: Judge) -> float:
            return float(np.abs(point - np.clip(point, *judge.problem.box.outer)).sum())

        nearest = sorted(self._judges, key=distance)[: heuristics.REGIONS_TRIED_FOR_A_PAIR]
        return next(filter(None, (judge.confirm(point) for judge in nearest)), None)

    def pair(self, first: Floats, second: Floats) -> Witness | None:
        """Two valid inputs at or next to these points, with their outputs. Each has a row in the witness's arrays."""
        a, b = self._replayed(first), self._replayed(second)
        if a is None or b is None:
            return None
        exact = a.exact_inputs and b.exact_inputs and a.exact_inputs + b.exact_inputs
        inputs, outputs = np.stack([a.inputs, b.inputs]), np.stack([a.outputs, b.outputs])
        return replace(a, inputs=inputs, outputs=outputs, exact_inputs=exact, replays=())

    def real_inputs(self, pair: Witness) -> list[Interval]:
        """For each input of a pair, a box around the real one that it stands for."""
        boxes = []
        for point in pair.inputs.reshape(2, -1).astype(float):
            low = high = point
            if pair.exact_inputs:  # they are decimals
                low, high = (np.where(self.is_whole, point, np.nextafter(point, end)) for end in (-np.inf, np.inf))
            is_free, (pin_low, pin_high) = self.box.is_free, self.box.outer
            boxes.append((np.where(is_free, low, pin_low), np.where(is_free, high, pin_high)))
        return boxes

    def real_values(self, graph: Graph, pair: Witness) -> list[Interval]:
        """Bounds on the last node of a graph at each input of a pair."""
        return [propagate(graph, *box).of(graph.last) for box in self.real_inputs(pair)]
