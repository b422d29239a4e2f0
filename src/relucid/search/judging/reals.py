"""A problem at single inputs over the real numbers: by intervals where they tell, and else in rationals."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from relucid.core.arrays import Array, Floats
from relucid.core.errors import Undecided
from relucid.core.result import Witness
from relucid.graph.execution import over_the_reals
from relucid.graph.graph import INPUT, Graph
from relucid.graph.intervals import Intervals, enclose, propagate
from relucid.graph.network import Network
from relucid.graph.rational import substituted
from relucid.spec.formula import Comparison
from relucid.spec.problem import Problem


def margin_of(comparison: Comparison, values: Mapping[str, Sequence[float] | Sequence[Fraction]]) -> Fraction:
    """The exact left side minus the right side, for the values of each variable by its name."""
    return sum((weight * Fraction(values[name][i]) for (name, i), weight in comparison.terms), -comparison.limit)


@dataclass(frozen=True, eq=False)
class OverTheReals:
    network: Network
    problem: Problem

    def in_region(self, point: Sequence[Fraction]) -> tuple[Fraction, ...] | None:
        """The point of the box that is nearest to `point`, or None if that is outside the ball."""
        exact = tuple(self.problem.box.nearest(index, value) for index, value in enumerate(point))
        return exact if self.problem.ball is None or self.problem.ball.contains(exact) else None

    def near(self, point: Array) -> tuple[Fraction, ...] | None:
        """`in_region` for a point of floats."""
        return self.in_region([Fraction(value) for value in point.tolist()])

    def least_values(self, points: Floats) -> Floats:
        """A lower bound on the goal's value at each of these points, [input, point]."""
        return self.problem.goal.value(enclose(self._graph, points, self._noise))

    def least_margins(self, point: tuple[Fraction, ...]) -> Array:
        """Lower bounds on the margins of a quantized network. They are exact if some quantizer is at a tie."""
        low, high = self.enclosure(point).of(self.problem.graph.last)
        if not np.allclose(low, high):
            with suppress(Undecided):
                values = self.problem.graph.evaluate(np.array(point, dtype=object)[:, None])
                return values[self.problem.graph.last][:, 0]
        return low

    @cached_property
    def _graph(self) -> Graph:
        return over_the_reals(self.problem.real_graph)

    @cached_property
    def _noise(self) -> dict[int, Floats]:
        return propagate(self._graph, *self.problem.box.outer).noise

    def witness(self, exact: tuple[Fraction, ...]) -> Witness:
        network, inputs = self.network, np.array(exact, dtype=np.float64)
        outputs = network.variables["Y"].read(network.graph.evaluate(inputs[:, None]))
        return Witness(inputs.reshape(network.input_shape), outputs.reshape(network.output_shape), "real", exact)

    def enclosure(self, point: tuple[Fraction, ...]) -> Intervals:
        nearest = np.array(point, dtype=np.float64)
        return propagate(self._graph, np.nextafter(nearest, -np.inf), np.nextafter(nearest, np.inf))

    def goal_holds(self, point: tuple[Fraction, ...]) -> bool | None:
        """Whether the goal holds at a point, or None if that depends on a margin which has no exact value."""
        problem, enclosure = self.problem, self.enclosure(point)
        met, perhaps = enclosure.high[problem.graph.last] < 0, enclosure.low[problem.graph.last] <= 0
        for row in np.flatnonzero(perhaps & ~met).tolist():
            if problem.goal.holds(met) or not problem.goal.holds(perhaps):
                break
            if (margin := self._exact_margin(point, row, enclosure)) is not None:
                met[row] = perhaps[row] = margin < 0 if problem.strict[row] else margin <= 0
        return problem.goal.holds(met) or (None if problem.goal.holds(perhaps) else False)

    def _exact_margin(self, point: tuple[Fraction, ...], row: int, enclosure: Intervals) -> Fraction | None:
        """One margin in rationals, or None if it depends on an irrational number.

        Saturated units cut most of a network off, so the margin is first written in terms of what is left.
        """
        graph = self._graph
        if self.problem.on_inputs[row]:
            return margin_of(self.problem.comparisons[row], {"X": point})
        phases = {
            node.id: op.phases(enclosure.low[node.sources[0]], enclosure.high[node.sources[0]])
            for node, op in graph.nonlinear()
        }
        try:
            terms, constant = substituted(graph, phases, [((graph.last, row), Fraction(1))])
            values = {INPUT: np.array(point, dtype=object)[:, None]}
            if any(node != INPUT for node, _ in terms):
                values = graph.evaluate(values[INPUT])
        except Undecided:
            return None
        return sum((weight * values[node][index, 0] for (node, index), weight in terms.items()), constant)
